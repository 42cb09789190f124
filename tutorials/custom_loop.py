"""Custom training loops: one with a Keras optimizer, then a functional one with a checkpoint.

The functional API keeps no state between calls. A step takes the parameters and a state and returns
new ones, so a checkpoint needs only those two.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import mslfun
from mslfun import extend

Params = dict[str, tf.Tensor]
Run = tuple[Params, mslfun.State]

DIGITS = load_digits()
IMAGES, LABELS = (DIGITS.data / 16).astype("float32"), DIGITS.target
TRAINING_ROW_COUNT, BATCH_SIZE = 1500, 50


# 1. The Keras loop is the same as for Adam. `total_steps` lets the step size anneal.


def train_keras_model(optimizer: keras.optimizers.Optimizer, batch_indices: np.ndarray) -> float:
    """Train a Keras model, and return its test accuracy."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential([layers.Dense(128, "relu"), layers.Dropout(0.2), layers.Dense(10)])
    crossentropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    @tf.function
    def train_step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = crossentropy(y, model(x, training=True))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    for indices in batch_indices:
        train_step(IMAGES[indices], LABELS[indices])
    return np.mean(
        np.argmax(model(IMAGES[TRAINING_ROW_COUNT:]), axis=1) == LABELS[TRAINING_ROW_COUNT:]
    )


# 2. In the functional API, the model is a function of a nest of tensors.


def init_params() -> Params:
    return {
        "hidden": tf.random.stateless_normal([64, 128], [0, 0], stddev=64**-0.5),
        "bias": tf.zeros(128),
        "output": tf.random.stateless_normal([128, 10], [0, 1], stddev=128**-0.5),
    }


def compute_features(params: Params, x: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(x @ params["hidden"] + params["bias"])


def loss_fn(params: Params, x: tf.Tensor, y: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    # A search evaluates the loss several times. The seed comes with the batch, so that every
    # evaluation uses the same dropout mask.
    hidden = tf.nn.experimental.stateless_dropout(compute_features(params, x), 0.2, seed)
    logits = hidden @ params["output"]
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))


def compute_accuracy(params: Params) -> float:
    logits = compute_features(params, IMAGES[TRAINING_ROW_COUNT:]) @ params["output"]
    return np.mean(np.argmax(logits, axis=1) == LABELS[TRAINING_ROW_COUNT:])


# 3. The loop. The batch and the seed depend only on the step number, so a run can be resumed.


def run_steps(
    train_step: Callable[..., Any], run: Run, batch_indices: np.ndarray, steps: range
) -> tuple[Run, list[mslfun.Info]]:
    (params, state), infos = run, []
    for i in steps:
        x, y, seed = IMAGES[batch_indices[i]], LABELS[batch_indices[i]], tf.constant([1, i])
        params, state, info = train_step(params, state, x, y, seed)
        infos.append(info)
    return (params, state), infos


def train_with_checkpoint(
    method: mslfun.Method, batch_indices: np.ndarray
) -> tuple[Params, mslfun.Info]:
    """Train, save halfway, and check that the restored run reaches identical weights."""
    train_step = mslfun.compile_step(method, loss_fn)
    initial = init_params(), mslfun.init(method, init_params())
    first_half, second_half = (
        range(len(batch_indices) // 2),
        range(len(batch_indices) // 2, len(batch_indices)),
    )
    halfway, first_infos = run_steps(train_step, initial, batch_indices, first_half)
    (params, _), second_infos = run_steps(train_step, halfway, batch_indices, second_half)

    # 4. A checkpoint saves only variables, so `Variables` copies the nest into variables.
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        checkpoint_path = tf.train.Checkpoint(run=mslfun.Variables(halfway)).save(
            f"{checkpoint_directory}/run"
        )
        restored = mslfun.Variables(initial)
        tf.train.Checkpoint(run=restored).restore(checkpoint_path).assert_consumed()
    (resumed, _), _ = run_steps(train_step, restored.read(), batch_indices, second_half)
    is_identical = all(np.array_equal(params[name], resumed[name]) for name in params)
    print(f"  the resumed run has {'identical' if is_identical else 'DIFFERENT'} weights")
    return params, tf.nest.map_structure(
        lambda *column: tf.stack(column), *first_infos, *second_infos
    )


# 5. A custom direction is a record and an implementation of `compute_direction`. It declares β in
# its traits and reads it from `inputs`, so that a repair can reduce it.


@attrs.frozen
class QuasiHyperbolic(extend.Direction):
    """A weighted mean of the gradient and its moving average m: d = (1 − ν)·g + ν·m."""

    beta: float = 0.9
    nu: float = 0.7


@extend.get_traits.dispatch
def _(direction: QuasiHyperbolic) -> extend.DirectionTraits:
    return extend.DirectionTraits(beta=direction.beta)


@extend.compute_direction.dispatch
def _(
    direction: QuasiHyperbolic, momentum: tf.Tensor, inputs: extend.DirectionInputs
) -> tuple[tf.Tensor, tf.Tensor]:
    momentum = inputs.beta * momentum + (1 - inputs.beta) * inputs.gradient
    return (1 - direction.nu) * inputs.gradient + direction.nu * momentum, momentum


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="figures", dest="output_directory")
    parser.add_argument("--short", action="store_true", help="one epoch")
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)

    batch_indices = mslfun.problems.shuffled(
        TRAINING_ROW_COUNT, BATCH_SIZE, epochs=1 if args.short else 20
    )
    for optimizer in (keras.optimizers.Adam(), mslfun.MSLAdam(total_steps=len(batch_indices))):
        accuracy = train_keras_model(optimizer, batch_indices)
        print(f"Keras loop, {type(optimizer).__name__}: test accuracy {accuracy:.3f}")

    methods = {
        "Adam": mslfun.tuning_free(mslfun.Adam(), total_steps=len(batch_indices)),
        "quasi-hyperbolic": mslfun.tuning_free(QuasiHyperbolic(), total_steps=len(batch_indices)),
    }
    histories = {}
    for name, method in methods.items():
        print(name)
        params, histories[name] = train_with_checkpoint(method, batch_indices)
        print(f"  test accuracy {compute_accuracy(params):.3f}")

    figure, (loss_ax, *search_axes) = plt.subplots(1, 4, figsize=(13, 3.2), layout="constrained")
    mslfun.plot.curves(histories, ax=loss_ax).set_ylabel("batch loss")
    mslfun.plot.diagnostics(histories, axes=search_axes)
    figure.savefig(args.output_directory / "custom-loop.png", dpi=80)


if __name__ == "__main__":
    main()
