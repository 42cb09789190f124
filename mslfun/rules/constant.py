"""A constant step size."""

import attrs
import tensorflow as tf

from mslfun import extend
from mslfun._tree_utils import Nest, cast_like
from mslfun._validation import float_field
from mslfun.extend import (
    Direction,
    LineSearchProblem,
    LineSearchResult,
    RuleTraits,
    ScheduleState,
    StepPlan,
    StepSizeRule,
)


@attrs.frozen
class Constant(StepSizeRule):
    """Use the same η on every step.

    Args:
        size: η.

    >>> method = mslfun.Method(mslfun.Gradient(), mslfun.Constant(0.25))
    >>> float(mslfun.step(method, tf.square, 3.0, mslfun.init(method, 3.0))[0])
    1.5
    """

    size: float = float_field()


@extend.get_traits.dispatch
def _(rule: Constant) -> RuleTraits:
    return RuleTraits(needs_trials=False)


@extend.plan_step.dispatch
def _(rule: Constant, state: Nest, clock: ScheduleState, gradient_norm: tf.Tensor) -> StepPlan:
    return StepPlan(cast_like(rule.size, gradient_norm))


@extend.compute_step_size.dispatch
def _(
    rule: Constant, direction: Direction, state: Nest, problem: LineSearchProblem[Nest]
) -> LineSearchResult:
    return LineSearchResult(rule.size, 0, state)
