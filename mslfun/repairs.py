"""Repairs, which change the momentum when d is not a descent direction: ⟨g, d⟩ ≤ 0."""

from typing import Literal

import attrs
import tensorflow as tf

from mslfun import extend
from mslfun._tree_utils import Nest, cast_like
from mslfun._validation import OPEN_UNIT_INTERVAL, float_field, int_field, make_value_error
from mslfun.extend import Direction, MomentumSettings, Repair, RepairTraits


@attrs.frozen
class NoRepair(Repair):
    """Leave d unchanged. `Armijo` takes no step if ⟨g, d⟩ ≤ 0.

    >>> mslfun.Method(mslfun.Gradient(), mslfun.Armijo()).repair
    NoRepair()
    """


@extend.get_traits.dispatch
def _(repair: NoRepair) -> RepairTraits:
    return RepairTraits(max_attempts=0)


@attrs.frozen
class Correct(Repair):
    """Reduce β until ⟨g, d⟩ > 0. The corrected d becomes the momentum; β is restored next step.

    Args:
        damping: the factor on β in each attempt.
        max_attempts: the maximum number of attempts. The last one uses β = 0.

    >>> mslfun.paper.msl_c().repair
    Correct(damping=0.5, max_attempts=60)
    """

    damping: float = float_field(0.5, OPEN_UNIT_INTERVAL)
    max_attempts: int = int_field(60)


@extend.get_traits.dispatch
def _(repair: Correct) -> RepairTraits:
    return RepairTraits(repair.max_attempts)


@extend.repair_momentum.dispatch
def _(repair: Correct, settings: MomentumSettings, is_last_attempt: tf.Tensor) -> MomentumSettings:
    beta = settings.beta * cast_like(repair.damping, settings.beta)
    return MomentumSettings(tf.where(is_last_attempt, tf.zeros_like(beta), beta), settings.restart)


@extend.reset_direction_state.dispatch
def _(repair: NoRepair | Correct, direction: Direction, state: Nest, params: tf.Tensor) -> Nest:
    # These repairs never restart. Returning `state` itself removes the selection from the graph.
    return state


@attrs.frozen
class Restart(Repair):
    """Reset the direction's state and compute d again.

    Args:
        forget: "all" resets the whole state, as in the paper. "momentum" keeps the second moment
            of `Adam` and the other adaptive directions.

    >>> mslfun.tuning_free(mslfun.Adam()).repair
    Restart(forget='momentum')
    """

    forget: Literal["all", "momentum"] = attrs.field(default="all")

    @forget.validator
    def _validate_forget(self, field: object, value: str) -> None:
        if value not in ("all", "momentum"):
            raise make_value_error("Restart", "forget", "'all' or 'momentum'", value)


@extend.repair_momentum.dispatch
def _(repair: Restart, settings: MomentumSettings, is_last_attempt: tf.Tensor) -> MomentumSettings:
    return MomentumSettings(settings.beta, tf.constant(True))
