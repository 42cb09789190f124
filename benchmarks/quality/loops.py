"""Custom training steps, which differ in the optimizer's access to the loss."""

from collections.abc import Callable
from typing import Literal

import keras
import tensorflow as tf
from keras import ops

from benchmarks.quality.task import LossClosure, Player, Task, Tensor

# "minimize" can re-evaluate the loss, "tape" exposes its value, and "gradients" does neither.
LoopKind = Literal["minimize", "tape", "gradients"]
StepFunction = Callable[[Tensor, Tensor], None]


def get_players(task: Task) -> tuple[Player, ...]:
    """Return `task.players`, or one player that minimizes the same loss as `fit`."""

    def create_supervised_loss(model: keras.Model, x: Tensor, y: Tensor) -> LossClosure:
        loss = task.loss
        assert loss is not None
        return lambda: ops.mean(loss(y, model(x, training=True))) + sum(model.losses)

    return task.players or (Player(create_supervised_loss),)


def compile_step(
    loop: LoopKind,
    player: Player,
    model: keras.Model,
    optimizer: keras.optimizers.Optimizer,
    jit_compile: bool,
) -> StepFunction:
    """Compile one player's step. An optimizer without `minimize` uses the tape loop instead."""
    weights = player.get_weights(model)
    compile_function = tf.function(jit_compile=jit_compile, autograph=False)

    def compute_gradients(x: Tensor, y: Tensor) -> list[Tensor]:
        loss_fn = player.create_loss(model, x, y)
        with tf.GradientTape() as tape:
            loss = loss_fn()
        return tape.gradient(loss, weights)

    def apply_gradients(gradients: list[Tensor]) -> None:
        optimizer.apply_gradients(zip(gradients, weights, strict=True))

    def minimize_loss(x: Tensor, y: Tensor) -> None:
        optimizer.minimize(player.create_loss(model, x, y), weights)

    if loop == "gradients":
        compute, apply = compile_function(compute_gradients), compile_function(apply_gradients)
        return lambda x, y: apply(compute(x, y))
    if loop == "minimize" and hasattr(optimizer, "minimize"):
        return compile_function(minimize_loss)
    return compile_function(lambda x, y: apply_gradients(compute_gradients(x, y)))
