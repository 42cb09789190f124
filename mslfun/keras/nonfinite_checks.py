"""Stops a run that skips too many batches, or whose loss changes although the rule forbids it."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from mslfun._engine import loss_consistency
from mslfun._tree_utils import Nest
from mslfun.keras.state_variables import Counters
from mslfun.keras.updater import Updater

MAX_SKIPS = 50
_MESSAGE = (
    "{} batches were skipped because their loss or gradient was NaN or infinite. The likely cause "
    "is NaN in the inputs or targets. The skipped batches did not change the weights."
)


def format_skips(counters: Counters) -> str:
    skips = counters.skips - counters.overflows
    return _MESSAGE.format(f"{skips} of {skips + counters.steps}")


def has_frequent_skips(counters: Counters, min_count: int = MAX_SKIPS) -> bool:
    """Whether over a tenth of the batches were skipped, not counting loss-scale overflows."""
    skips = counters.skips - counters.overflows
    return (skips >= min_count) & (10 * skips > skips + counters.steps)


def _should_stop(counters: Counters) -> bool:
    # Requiring a current skip lets training continue once the data has been corrected.
    count = counters.consecutive_nonfinite_count
    return (count >= MAX_SKIPS) | ((count > 0) & has_frequent_skips(counters))


def check_on_host(updaters: Iterable[Updater]) -> None:
    for updater in updaters:
        updater.variables.check_loss_unchanged()
        if _should_stop(counters := updater.variables.read_counters_on_host()):
            raise FloatingPointError(format_skips(counters))


def guard_result(result: Nest, updaters: Sequence[Updater]) -> Nest:
    """Check a custom training loop. XLA ignores assertions, so `result` also becomes NaN."""
    if tf.executing_eagerly():
        check_on_host(updaters)
        return result
    is_valid = ~tf.reduce_any([_should_stop(x.variables.counters.read()) for x in updaters])
    tf.raw_ops.Assert(condition=is_valid, data=[tf.constant(_MESSAGE.format("Too many"))])
    for status in filter(None, (x.variables.get_termination_status() for x in updaters)):
        is_valid &= loss_consistency.assert_loss_unchanged(status)

    def invalidate(x: Nest) -> Nest:
        is_float = isinstance(x, tf.Tensor) and x.dtype.is_floating
        # sqrt(-1), because a NaN constant would trigger `tf.debugging.enable_check_numerics`.
        return x + tf.sqrt(tf.cast(is_valid, x.dtype) - 1) if is_float else x

    return tf.nest.map_structure(invalidate, result)
