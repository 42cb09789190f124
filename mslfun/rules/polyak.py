"""Polyak's step size, which needs a lower bound on the loss and no trials."""

from types import NoneType

import attrs
import tensorflow as tf

from mslfun import extend
from mslfun._tree_utils import Nest, cast_like, dot
from mslfun._validation import POSITIVE, Interval, float_field
from mslfun.directions.adaptive import AdaBound, Adagrad, Adam, RMSprop
from mslfun.directions.momentum import SGDM, PolyakMomentum
from mslfun.extend import (
    Direction,
    LineSearchProblem,
    LineSearchResult,
    ProposedUpdate,
    RuleTraits,
    StepSizeRule,
)
from mslfun.extend.backtracking import MAX_STEP_SIZE


@attrs.frozen
class PolyakStep(StepSizeRule):
    """η = min((f − f*) / (c·‖d‖²), `largest`). No step is taken if f ≤ f*.

    With `PolyakMomentum`, whose previous displacement is z, β·⟨g, z⟩ is added to the numerator.

    Args:
        c: the factor in the denominator.
        largest: the maximum of η, or None for no maximum.
        lower_bound: f*, a lower bound on the loss.

    >>> method = mslfun.Method(mslfun.Gradient(), mslfun.PolyakStep(c=0.5))
    >>> float(mslfun.step(method, tf.square, 3.0, mslfun.init(method, 3.0))[0])
    0.0
    """

    c: float = float_field(1.0)
    largest: float | None = float_field(None, POSITIVE, NoneType)
    lower_bound: float = float_field(0.0, Interval())


@attrs.frozen(eq=False)
class PolyakStatistics:
    squared_direction_norm: tf.Tensor
    momentum_slope: tf.Tensor  # β·⟨g, z⟩


@extend.get_traits.dispatch
def _(rule: PolyakStep) -> RuleTraits:
    return RuleTraits(needs_trials=False)


@extend.check_compatibility.dispatch
def _(rule: PolyakStep, direction: Adagrad | RMSprop | Adam | AdaBound) -> str:
    return (
        "(f − f*) / ‖d‖² is a step size only if d has the scale of the gradient. "
        "Use Gradient, HeavyBall or PolyakMomentum, or the rule Armijo"
    )


@extend.check_compatibility.dispatch
def _(rule: PolyakStep, direction: SGDM) -> str:
    return (
        "d is scaled by 1 − β, so the displacement would be 1 / (1 − β) times too large. "
        "Use HeavyBall, or MomentumFree(PolyakStep())"
    )


@extend.compute_statistics.dispatch
def _(rule: PolyakStep, direction: Direction, update: ProposedUpdate) -> PolyakStatistics:
    return PolyakStatistics(dot(update.direction, update.direction), tf.zeros(()))


@extend.compute_statistics.dispatch
def _(rule: PolyakStep, direction: PolyakMomentum, update: ProposedUpdate) -> PolyakStatistics:
    momentum_slope = dot(update.inputs.gradient, update.momentum_term)
    return PolyakStatistics(dot(update.direction, update.direction), momentum_slope)


@extend.compute_step_size.dispatch
def _(
    rule: PolyakStep,
    direction: Direction,
    state: Nest,
    problem: LineSearchProblem[PolyakStatistics],
) -> LineSearchResult:
    gap = problem.loss - cast_like(rule.lower_bound, problem.loss)
    squared_norm = problem.statistics.squared_direction_norm
    step_size = (gap + problem.statistics.momentum_slope) / (cast_like(rule.c, gap) * squared_norm)
    largest = cast_like(MAX_STEP_SIZE if rule.largest is None else rule.largest, gap)
    step_size = tf.clip_by_value(step_size, -largest, largest)
    return LineSearchResult(tf.where((gap > 0) & (squared_norm > 0), step_size, 0), 0, state)
