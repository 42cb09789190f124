"""Re-evaluates a training step's loss by running the step's own code up to `tape.gradient`.

Each trial first restores the variables that the original pass wrote, so it uses the same seeds,
moving statistics and RNN states.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from mslfun._engine.loss_evaluation import get_enclosing_graphs
from mslfun._tree_utils import Nest
from mslfun.keras import _compat, distribution, patches
from mslfun.keras.distribution import Snapshot, Variable, restore_snapshot


def get_current_graph() -> tf.Graph | None:
    return next(get_enclosing_graphs(), None)


def sum_loss(target: Nest) -> tf.Tensor:
    """Return the scalar that `tape.gradient(target, ...)` differentiates, in at least float32."""
    terms = [x if x.shape.rank == 0 else tf.reduce_sum(x) for x in tf.nest.flatten(target)]
    terms = [tf.cast(x, tf.float32) if x.dtype.size < 4 else x for x in terms]
    return sum((tf.cast(x, terms[0].dtype) for x in terms[1:]), terms[0])


@dataclasses.dataclass(frozen=True)  # a strategy would traverse an attrs record as a nest
class Replay:
    """What one replica needs to reach the loss of an update again."""

    step_fn: Callable[[], object]
    model: keras.Model | None
    initial_values: Snapshot  # of the non-trainable variables that the step writes
    earlier_updates: list[Snapshot]  # the weights before each earlier update of the step
    gradient_index: int  # the number of `tape.gradient` calls before the one for this loss


class _LossReached(BaseException):
    """Unwinds a replayed step. `except Exception` in the user's code does not catch it."""


class _Replayer(patches.Observer):
    """Stops a step at one `tape.gradient` call, and replaces earlier updates by their results."""

    def __init__(self, gradient_index: int, update_results: list[Snapshot]) -> None:
        self._remaining_calls, self._update_results = gradient_index, iter(update_results)

    def on_gradient(self, proceed: patches.Proceed, target: Nest, sources: Nest) -> Nest:
        if self._remaining_calls == 0:
            raise _LossReached(sum_loss(target))
        self._remaining_calls -= 1
        return proceed()

    def on_apply(self, *_: object) -> None:
        distribution.merge_call(restore_snapshot, next(self._update_results))


@contextlib.contextmanager
def open_trials(replays: Nest, weights: list[Variable]) -> Iterator[Callable[[], tf.Tensor]]:
    """Yield a function that returns the loss at the current values of `weights`.

    Call it across replicas, with a `Replay` for each. On exit, all variables are restored.
    """
    strategy = tf.distribute.get_strategy()
    first: Replay = distribution.get_local_values(replays)[0]
    current = distribution.take_snapshot(weights)
    updates = [{k: v for k, v in x.items() if k not in current} for x in first.earlier_updates]
    initial: Snapshot = {}
    for snapshot in (*reversed(updates), first.initial_values):
        initial |= snapshot
    current = {k: [(v, v.read_value()) for v, _ in pairs] for k, pairs in initial.items()} | current
    update_results = [{key: current[key] for key in update} for update in updates]

    def run_until_loss(replay: Replay) -> tf.Tensor:
        replayer = _Replayer(replay.gradient_index, update_results)
        try:
            with patches.observe(replayer), tf.summary.record_if(False):
                replay.step_fn()
        except _LossReached as reached:
            return reached.args[0]
        raise RuntimeError(
            "The training step computed fewer gradients when it was run again on the same batch. "
            "Base such branches on a Keras variable or a callback, not on Python state."
        )

    def evaluate_loss() -> tf.Tensor:
        restore_snapshot(initial)
        with _compat.preserve_layer_tensors(first.model):
            return strategy.reduce("SUM", strategy.run(run_until_loss, (replays,)), axis=None)

    try:
        yield evaluate_loss
    finally:
        restore_snapshot(current)
