"""The line search and termination test for a quasi-Newton direction."""

import enum

import attrs
import tensorflow as tf

from mslfun import extend
from mslfun._tree_utils import cast_like, dot, get_epsilon, tree_where
from mslfun._validation import Interval, float_field, int_field
from mslfun.extend import BacktrackingState, Direction, LineSearchProblem, StepSizeRule

_MAX_FLAT_STEPS = 3
_MAX_FAILURES = 2
_EXPANSION_FACTOR = 10.0
_divide = tf.math.divide_no_nan


@attrs.frozen
class UnitArmijo(StepSizeRule):
    """Backtrack from η = 1 by quadratic interpolation until f(x − η·d) ≤ f(x) − c·η·⟨g, d⟩.

    If the trials do not change f measurably, η grows until they do. A failed search restarts the
    direction. Once a restart gives no reduction, the rule takes no step until the loss changes.
    A step is skipped if the loss has changed since the previous one; three in a row raise an error.

    Args:
        c: the fraction of the predicted reduction that a step must achieve.
        max_trials: the maximum number of loss evaluations in one search.

    >>> mslfun.tuning_free(mslfun.BFGS()).rule
    UnitArmijo(c=0.0001, max_trials=60)
    """

    c: float = float_field(1e-4, Interval(0, 0.5))
    max_trials: int = int_field(60)


@attrs.frozen(eq=False)
class UnitArmijoState:
    """The field names are keys in saved files."""

    mismatch_count: tf.Tensor  # consecutive steps whose loss differed from `expected_loss`
    expected_loss: tf.Tensor  # the loss that the previous step accepted
    failure_count: tf.Tensor  # consecutive failed searches
    flat_step_count: tf.Tensor  # consecutive steps whose slope was below the rounding error
    max_abs_loss: tf.Tensor
    converged_loss: tf.Tensor  # the loss at the last candidate for convergence


class SearchStatus(enum.IntEnum):
    """What the rejected trials of a search show. Backtracking only increases the value."""

    INCONCLUSIVE = 0  # every change in the loss may be noise
    BRACKETED = 1  # the loss increases, and any reduction before that may be noise
    FAILED = 2  # a measurable reduction was predicted, or the loss is not finite
    EXPANDING = 3  # η is growing; a search that ends in this status is on a plateau
    LOSS_CHANGED = 4  # φ(0) is not the loss that the previous step accepted


@extend.check_compatibility.dispatch
def _(rule: UnitArmijo, direction: Direction) -> str | None:
    if extend.get_traits(direction).scale is extend.DirectionScale.NEWTON:
        return None
    return "UnitArmijo requires a quasi-Newton direction. Use BFGS, or Armijo() with this direction"


@extend.init_rule_state.dispatch
def _(rule: UnitArmijo, dtype: tf.DType) -> UnitArmijoState:
    return UnitArmijoState(*(tf.zeros((), dtype) for _ in attrs.fields(UnitArmijoState)))


def _check_termination(state: UnitArmijoState) -> extend.TerminationStatus:
    converged = state.flat_step_count >= _MAX_FLAT_STEPS
    stalled = state.failure_count >= _MAX_FAILURES
    return extend.TerminationStatus(converged, stalled, state.mismatch_count)


@extend.get_traits.dispatch
def _(rule: UnitArmijo) -> extend.RuleTraits:
    return extend.RuleTraits(unit_step=True, check_termination=_check_termination)


@extend.plan_step.dispatch
def _(
    rule: UnitArmijo, state: UnitArmijoState, clock: extend.ScheduleState, gradient_norm: tf.Tensor
) -> extend.StepPlan:
    one = tf.ones_like(gradient_norm)
    min_slope = tf.where(state.failure_count > 0, one * one.dtype.max, 0)  # forces a restart
    return extend.StepPlan(one, min_slope=min_slope)


@extend.compute_statistics.dispatch
def _(rule: UnitArmijo, direction: Direction, update: extend.ProposedUpdate) -> list[tf.Tensor]:
    """Return the squared norms of g·x, the loss's sensitivity, and of d relative to x."""
    x, d = update.inputs.params, update.direction
    return [dot(v, v) for v in (update.inputs.gradient * x, _divide(d, tf.abs(x) + tf.abs(d)))]


@extend.compute_step_size.dispatch
def _(
    rule: UnitArmijo,
    direction: Direction,
    state: UnitArmijoState,
    problem: LineSearchProblem[list[tf.Tensor]],
) -> extend.LineSearchResult:
    loss, slope, epsilon = problem.loss, problem.slope, get_epsilon(problem.loss)
    sensitivity, relative_norm = (tf.sqrt(tf.minimum(x, x.dtype.max)) for x in problem.statistics)
    max_abs_loss, one = tf.maximum(state.max_abs_loss, tf.abs(loss)), tf.ones_like(loss)
    # The last term ends a run whose minimum is 0 at 0, where relative errors never accumulate.
    rounding = 2 * epsilon * (tf.abs(loss) + sensitivity + epsilon**3 * tf.minimum(max_abs_loss, 1))
    noise = rounding / epsilon**0.5  # cancellation may corrupt the last half of the digits

    def is_expected(value: tf.Tensor, rtol: float) -> tf.Tensor:
        return tf.abs(value - state.expected_loss) <= rtol * tf.abs(loss) + 4 * rounding

    termination = _check_termination(state)
    has_ended = termination.converged | termination.stalled
    is_terminated = has_ended & is_expected(loss, 0)
    is_flat = (problem.predict_reduction(one) <= rounding) & (slope >= -rounding)
    flat_step_count = tf.where(is_flat, tf.where(~has_ended, state.flat_step_count, 0) + 1, 0)

    # d may be far too short, so flat steps end with a search for a measurable change.
    should_expand = flat_step_count >= _MAX_FLAT_STEPS
    measurable = _divide(4 * tf.sqrt(rounding), tf.sqrt(tf.abs(slope)))
    first = tf.where(should_expand, measurable / tf.maximum(measurable * relative_norm, 1), 1)
    # The first d has no curvature information. Do not let it predict more than the whole loss.
    limit = tf.where((problem.clock.step == 0) & (loss > 0), tf.maximum(loss, 1e-9 * slope), slope)
    first = tf.where(limit < slope, _divide(limit, slope), first)
    should_search = (slope > 0) & (first > 0) & ~is_terminated
    inconclusive, bracketed, failed, expanding, loss_changed = map(int, SearchStatus)

    def update_search(search: BacktrackingState) -> BacktrackingState:
        size, change = search.step_size, search.loss - loss
        is_expanding = search.status == expanding
        predicted, is_finite = problem.predict_reduction(size), tf.math.is_finite(search.loss)
        required = tf.where(is_flat, -rounding, rule.c * predicted)
        is_accepted = search.loss < loss - tf.where(is_expanding, 2 * rounding, required)

        fraction = _divide(predicted, 2 * (change + predicted))  # the parabola's minimizer over η
        smaller = size * tf.clip_by_value(fraction, 0.1, 0.5)
        status = tf.where(change > noise, bracketed, inconclusive)
        status = tf.where(is_finite & (fraction * predicted <= noise), status, failed)
        status = tf.maximum(status, search.status)
        can_shrink = ~is_expanding & (smaller * slope > rounding)
        status = tf.where(~can_shrink & (status == inconclusive), expanding, status)

        larger = _EXPANSION_FACTOR * tf.where(is_expanding, size, first)
        is_at_bounds = tf.equal(problem.predict_reduction(larger), predicted)
        is_bracketed = is_expanding & is_finite & ((change > noise) | is_at_bounds)
        status = tf.where(is_bracketed, bracketed, status)
        is_active = ~is_accepted & (can_shrink | ((status == expanding) & is_finite))
        trial = tf.where(can_shrink, smaller, larger), is_active, status

        is_same = is_expected(search.loss, problem.loss_rtol)
        check = first, is_same & should_search, tf.where(is_same, search.status, loss_changed)
        next_size, is_active, status = tree_where(size == 0, check, trial)
        search = attrs.evolve(search, accepted_step_size=tf.where(is_accepted, size, 0))
        return attrs.evolve(search, step_size=next_size, active=is_active, status=status)

    # A trial may round differently from the gradient's forward pass, so φ(0) decides a mismatch.
    should_check = (problem.clock.step > 0) & ~is_expected(loss, problem.loss_rtol)
    start = tf.where(~should_check, first, 0), should_check | should_search, rule.max_trials
    status = tf.where(should_expand & should_search, expanding, inconclusive)
    search = extend.run_backtracking_search(problem.phi, update_search, *start, status)

    has_moved, has_changed = search.accepted_step_size > 0, search.status == loss_changed
    has_no_step, final_loss = ~has_moved & ~has_changed, tf.where(has_moved, search.loss, loss)
    is_plateau = (search.status == expanding) & (tf.abs(loss) > rounding)
    # H may describe only the steepest directions, so a restart must confirm each candidate.
    is_confirmed = (tf.abs(state.converged_loss - loss) <= noise) & (state.converged_loss != 0)
    is_minimum = is_flat | is_confirmed | (should_search & (search.status < failed))
    is_candidate = has_no_step & (is_minimum | is_plateau)
    is_final = is_candidate & (is_confirmed | (loss == 0))
    is_converged = is_final & ~is_plateau
    failure_count = tf.where(~is_candidate, state.failure_count, cast_like(is_final, loss)) + 1
    flat_step_count = tf.where(has_moved & ~should_expand, flat_step_count, 0)
    new_state = UnitArmijoState(
        mismatch_count=tf.where(has_changed, state.mismatch_count + 1, 0),
        expected_loss=final_loss,
        failure_count=tf.where(has_no_step & ~is_converged, failure_count, 0),
        flat_step_count=tf.where(~is_converged, flat_step_count, _MAX_FLAT_STEPS),
        max_abs_loss=max_abs_loss,
        converged_loss=tf.where(is_candidate, loss, state.converged_loss),
    )
    new_state = tree_where(is_terminated, state, new_state)
    return extend.LineSearchResult(search.accepted_step_size, search.evaluation_count, new_state)
