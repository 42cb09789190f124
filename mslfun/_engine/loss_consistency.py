"""Stops a run whose rule needs the same loss function on every step, if the function changes."""

import tensorflow as tf

from mslfun import extend
from mslfun._tree_utils import Nest
from mslfun.extend import TerminationStatus
from mslfun.method import Method

MAX_LOSS_MISMATCHES = 3
_MESSAGE = (
    "BFGS needs the same loss function on every step, but this one keeps changing, as it does with "
    "mini-batches, dropout or points that are resampled on each step. Pass all the data on every "
    "step, as with `batch_size=len(x)`, remove the dropout, and resample only occasionally. For a "
    "noisy loss, use MSLAdam(), MSLSoap() or tuning_free(Adam())."
)


def requires_fixed_loss(method: Method) -> bool:
    return extend.get_traits(method.rule).check_termination is not None


def get_termination_status(method: Method, rule_state: Nest) -> TerminationStatus | None:
    """Return the rule's termination status, or None if the rule has no termination test."""
    check_termination = extend.get_traits(method.rule).check_termination
    return check_termination and check_termination(rule_state)


def check_loss_unchanged(
    status: TerminationStatus | None, max_mismatches: int = MAX_LOSS_MISMATCHES
) -> None:
    """Raise `ValueError` on the host, where XLA cannot remove the check."""
    if status is not None and status.consecutive_loss_mismatches >= max_mismatches:
        raise ValueError(_MESSAGE)


def assert_loss_unchanged(status: TerminationStatus) -> tf.Tensor:
    """Add an assertion to the graph, and return its condition, because XLA ignores assertions."""
    if tf.executing_eagerly():
        check_loss_unchanged(status)
    is_unchanged = status.consecutive_loss_mismatches < MAX_LOSS_MISMATCHES
    tf.raw_ops.Assert(condition=is_unchanged, data=[tf.constant(_MESSAGE)])
    return is_unchanged
