"""The line search of the MSL paper."""

import attrs
import tensorflow as tf

from mslfun import extend
from mslfun._tree_utils import cast_like, get_epsilon
from mslfun._validation import OPEN_UNIT_INTERVAL, Interval, bool_field, float_field, int_field
from mslfun.extend import (
    BacktrackingState,
    Direction,
    LineSearchProblem,
    LineSearchResult,
    ScheduleState,
    StepPlan,
    StepSizeRule,
)
from mslfun.extend.backtracking import MAX_STEP_SIZE, MIN_STEP_SIZE


@attrs.frozen
class Armijo(StepSizeRule):
    """Reduce η until f(x − η·d) ≤ f(x) − c·η·⟨g, d⟩ on the current batch.

    The search takes no step if ⟨g, d⟩ ≤ 0, if the required reduction falls below the rounding error
    of f, or after `max_trials`. In the last case the next search continues where this one stopped.
    If the first trial was too small to change f, the next search starts at η / `shrink`.

    Args:
        c: the fraction of the predicted reduction that a step must achieve.
        initial: the first η of the first search.
        growth: each later search starts at `growth` times the last accepted η.
        shrink: the factor on η after a rejected trial.
        max_trials: the maximum number of loss evaluations in one search.
        per_epoch: whether `growth` is spread over an epoch, whose length `fit` supplies.

    >>> method = mslfun.Method(mslfun.Gradient(), mslfun.Armijo(c=0.1, initial=4.0))
    >>> float(mslfun.step(method, tf.square, 3.0, mslfun.init(method, 3.0))[2].step_size)
    0.5
    """

    c: float = float_field(0.5, OPEN_UNIT_INTERVAL)
    initial: float = float_field(1.0)
    growth: float = float_field(2.0, Interval(1, includes_low=True))
    shrink: float = float_field(0.5, OPEN_UNIT_INTERVAL)
    max_trials: int = int_field(100)
    per_epoch: bool = bool_field(False)


@attrs.frozen(eq=False)
class ArmijoState:
    initial_step_size: tf.Tensor  # of the next search


def _get_initial_step_size(state: ArmijoState) -> tf.Tensor:
    return tf.clip_by_value(state.initial_step_size, MIN_STEP_SIZE, MAX_STEP_SIZE)


@extend.init_rule_state.dispatch
def _(rule: Armijo, dtype: tf.DType) -> ArmijoState:
    return ArmijoState(tf.convert_to_tensor(rule.initial, dtype))


@extend.check_compatibility.dispatch
def _(rule: Armijo, direction: Direction) -> str | None:
    traits = extend.get_traits(direction)
    if traits.momentum_term is None or traits.look_ahead:
        return None
    return (
        "the displacement does not vanish with the step size, so the search may accept no trial. "
        "Use HeavyBall, or MomentumFree(Armijo()) to search along the gradient"
    )


@extend.plan_step.dispatch
def _(rule: Armijo, state: ArmijoState, clock: ScheduleState, gradient_norm: tf.Tensor) -> StepPlan:
    return StepPlan(_get_initial_step_size(state))


@extend.compute_step_size.dispatch
def _(
    rule: Armijo, direction: Direction, state: ArmijoState, problem: LineSearchProblem[tuple[()]]
) -> LineSearchResult:
    phi, loss, slope = problem.phi, problem.loss, problem.slope
    c, shrink, growth = (cast_like(value, loss) for value in (rule.c, rule.shrink, rule.growth))
    if rule.per_epoch:
        growth **= 1 / cast_like(tf.maximum(problem.clock.steps_per_epoch, 1), growth)
    rounding_error = 8 * get_epsilon(loss) * tf.abs(loss)

    def update_search(search: BacktrackingState) -> BacktrackingState:
        """`status` is whether the first trial failed because it was too small to change f."""
        is_accepted = search.loss <= loss - c * problem.predict_reduction(search.step_size)
        is_unchanged = tf.abs(search.loss - loss) <= rounding_error
        next_step_size = shrink * search.step_size
        return attrs.evolve(
            search,
            step_size=next_step_size,
            accepted_step_size=tf.where(is_accepted, search.step_size, 0),
            active=~is_accepted & (loss - c * next_step_size * slope < loss),
            status=search.status | ((search.evaluation_count == 1) & is_unchanged),
        )

    initial = _get_initial_step_size(state)
    first = tf.minimum(initial, problem.clock.max_step_size)
    search = extend.run_backtracking_search(
        phi, update_search, first, (slope > 0) & (first > 0), rule.max_trials, tf.constant(False)
    )
    accepted = search.accepted_step_size
    retry = tf.where(
        search.active, search.step_size, tf.where(search.status, initial / shrink, initial)
    )
    state = ArmijoState(tf.where(accepted > 0, growth * accepted, retry))
    return LineSearchResult(accepted, search.evaluation_count, state)
