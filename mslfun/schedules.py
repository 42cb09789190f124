"""Schedules for the momentum coefficient β."""

from typing import Any

import attrs
import tensorflow as tf

from mslfun._tree_utils import cast_like
from mslfun._validation import CLOSED_UNIT_INTERVAL, DECAY_RATE, float_field
from mslfun.extend import Direction, Schedule, get_traits


@attrs.frozen
class Ramp(Schedule):
    """Nesterov's schedule β = min((t − 1) / (t + 2), `cap`), with the step t counted from 1.

    Args:
        cap: the maximum of β.

    >>> float(mslfun.Ramp(cap=0.9)(tf.constant(4.0)))
    0.5
    """

    cap: float = float_field(1.0, CLOSED_UNIT_INTERVAL)

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return tf.minimum((step - 1) / (step + 2), cast_like(self.cap, step))


def beta_field(default: float = 0.9) -> Any:
    """Return an attrs field for a momentum coefficient: a number or a `Schedule`."""
    return float_field(default, DECAY_RATE, Schedule)


def compute_beta(direction: Direction, step: tf.Tensor) -> tf.Tensor:
    """Return the β of `direction` at `step`, or 0 if it has no momentum."""
    beta = get_traits(direction).beta
    if isinstance(beta, Schedule):
        return beta(step)
    return cast_like(0.0 if beta is None else beta, step)
