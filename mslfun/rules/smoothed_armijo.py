"""The default step-size rule. docs/algorithms/default-rule.md has the pseudocode and ablation."""

import attrs
import tensorflow as tf

from mslfun import extend
from mslfun._tree_utils import cast_like, get_epsilon
from mslfun._validation import NON_NEGATIVE, bool_field, float_field, int_field
from mslfun.extend import Direction, DirectionScale, LineSearchProblem, ScheduleState, StepPlan
from mslfun.extend.types import Info, StepSizeSource
from mslfun.rules import _smoothed_constants as constants
from mslfun.rules._smoothed_constants import RunConstants, get_run_constants

_divide = tf.math.divide_no_nan


@attrs.frozen
class SmoothedArmijo(extend.StepSizeRule):
    """Armijo backtracking with a noise allowance, between two bounds relative to the weights.

    Args:
        total_steps: the steps over which η anneals. `fit` and `minimize` supply it if None.
        max_relative_step: the upper bound on η, relative to the scale of the weights.
        min_relative_step: the lower bound, likewise.
        max_direction_rms: the upper bound decreases once the RMS of d exceeds this.
        noise_tolerance: the allowance in the Armijo condition, relative to the loss's noise.
        max_gradient_ratio: the gradient is clipped to this multiple of its norm's running RMS.
        gradient_weight: the weight of the current gradient beside Adam's momentum.
        strict_search: whether a run of known length anneals later and, if it can re-evaluate a
            deterministic loss, quarters the allowance and raises the upper bound of small weights.

    >>> mslfun.tuning_free(mslfun.Adam()).rule == mslfun.SmoothedArmijo()
    True
    """

    total_steps: int | None = int_field(None)
    max_relative_step: float = float_field(0.045)
    min_relative_step: float = float_field(0.0054, NON_NEGATIVE)
    max_direction_rms: float = float_field(0.4)
    noise_tolerance: float = float_field(0.4)
    max_gradient_ratio: float = float_field(3.0)
    gradient_weight: float = float_field(0.03, NON_NEGATIVE)
    strict_search: bool = bool_field(False)


@attrs.frozen(eq=False)
class RuleState:
    fast_loss_mean: tf.Tensor
    is_loss_random: tf.Tensor  # 1 if the latest trial at η = 0 did not reproduce the loss
    loss_noise: tf.Tensor  # the running mean of |loss − previous_loss|
    lower_bound: tf.Tensor
    mean_squared_gradient_norm: tf.Tensor
    previous_loss: tf.Tensor
    slow_loss_mean: tf.Tensor
    step_size: tf.Tensor  # before the schedule is applied
    upper_bound: tf.Tensor


@extend.get_traits.dispatch
def _(rule: SmoothedArmijo) -> extend.RuleTraits:
    return extend.RuleTraits(needs_trials=False, total_steps=rule.total_steps, average_weights=True)


@extend.check_compatibility.dispatch
def _(rule: SmoothedArmijo, direction: Direction) -> str | None:
    if (traits := extend.get_traits(direction)).scale is DirectionScale.NEWTON:
        return "curvature cannot be estimated from noisy batches. Use tuning_free(BFGS())"
    return traits.momentum_term and "the displacement is not η·d. Use HeavyBall or SGDM"


@extend.init_rule_state.dispatch
def _(rule: SmoothedArmijo, dtype: tf.DType) -> RuleState:
    return RuleState(*(tf.zeros((), dtype) for _ in attrs.fields(RuleState)))


def _needs_warmup(clock: ScheduleState, upper_bound: tf.Tensor) -> tf.Tensor:
    """A low `learning_rate` applies from the first step, as under Adam."""
    return clock.max_step_size >= constants.NO_WARMUP_FRACTION * upper_bound


def _compute_schedule(rule: SmoothedArmijo, state: RuleState, clock: ScheduleState) -> tf.Tensor:
    """Return the factor on η: a warm-up and, if the run's length is fixed, a linear decay."""
    run = get_run_constants(clock, rule.strict_search)
    t, end = cast_like(clock.step - clock.start_step, state.step_size), clock.end_step
    length, total_length = (cast_like(tf.maximum(x, 1), t) for x in (end - clock.start_step, end))
    relative_length = tf.where(clock.has_fixed_length, length / constants.REFERENCE_STEPS, 1)
    warmup = (t + 1) / tf.sqrt(relative_length) / constants.WARMUP_STEPS
    warmup = tf.maximum(warmup, run.min_warmup_factor)
    warmup = tf.where(_needs_warmup(clock, state.upper_bound), warmup, 1)
    peak = (length / total_length) ** constants.STAGE_EXPONENT
    decay = tf.minimum((1 - t / length) / (1 - run.hold_fraction), peak)
    return tf.minimum(warmup, tf.where(clock.has_fixed_length, decay, 1))


def _compute_clip_factor(rule: SmoothedArmijo, state: RuleState, norm: tf.Tensor) -> tf.Tensor:
    max_norm = rule.max_gradient_ratio * tf.sqrt(state.mean_squared_gradient_norm)
    return tf.where((max_norm > 0) & (norm > max_norm), _divide(max_norm, norm), 1)


def _is_search_due(clock: ScheduleState, source: tf.Tensor) -> tf.Tensor:
    late_interval = tf.gather(cast_like(constants.LATE_INTERVALS, clock.step), source)
    interval = tf.where(
        clock.step >= constants.EARLY_STEPS, late_interval, constants.EARLY_INTERVAL
    )
    initial_steps = constants.INITIAL_SEARCH_STEPS
    run_limit = (clock.end_step - clock.step) // constants.INITIAL_SEARCH_RATIO
    is_run_start = clock.step - clock.start_step < tf.minimum(run_limit, initial_steps)
    has_run_ended = clock.step == clock.end_step  # the upper bound falls once annealing is over
    is_periodic = (clock.step % interval == 0) | (clock.step < initial_steps)
    return is_periodic | is_run_start | has_run_ended


@extend.plan_step.dispatch
def _(rule: SmoothedArmijo, state: RuleState, clock: ScheduleState, norm: tf.Tensor) -> StepPlan:
    run = get_run_constants(clock, rule.strict_search)
    step_size = state.step_size * _compute_schedule(rule, state, clock)
    source = StepSizeSource.SEARCH.value
    source = tf.where(
        state.step_size <= state.lower_bound, StepSizeSource.LOWER_BOUND.value, source
    )
    source = tf.where(state.step_size < state.upper_bound, source, StepSizeSource.UPPER_BOUND.value)
    window = cast_like(clock.step - clock.start_step, norm) * run.window_factor
    # While `learning_rate` limits the step size, the direction is exactly Adam's.
    is_unlimited = cast_like(step_size < clock.max_step_size, norm)
    return StepPlan(
        step_size,
        should_search=_is_search_due(clock, source),
        gradient_scale=_compute_clip_factor(rule, state, norm),
        min_slope=-_divide(state.loss_noise, state.step_size),
        gradient_weight=is_unlimited * rule.gradient_weight * run.gradient_weight_factor,
        second_moment_window=is_unlimited * tf.minimum(window, constants.MAX_WINDOW) + 1,
        step_size_source=source,
    )


@extend.update_rule_state.dispatch
def _(rule: SmoothedArmijo, state: RuleState, clock: ScheduleState, info: Info) -> RuleState:
    def update_mean(mean: tf.Tensor, value: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
        return mean + tf.minimum(weight, 1) * (value - mean)

    loss = state.previous_loss if info.loss is None else info.loss
    norm = _compute_clip_factor(rule, state, info.gradient_norm) * info.gradient_norm
    t, change = cast_like(clock.step + 1, norm), tf.abs(loss - state.previous_loss)
    weight = tf.maximum(constants.SLOW_RATE / t, constants.MIN_MEAN_WEIGHT)
    return attrs.evolve(
        state,
        previous_loss=loss,
        loss_noise=update_mean(state.loss_noise, tf.where(t > 1, change, 0), weight),
        mean_squared_gradient_norm=update_mean(state.mean_squared_gradient_norm, norm**2, weight),
        slow_loss_mean=update_mean(state.slow_loss_mean, loss, constants.SLOW_RATE / t),
        fast_loss_mean=update_mean(state.fast_loss_mean, loss, constants.FAST_RATE / t),
    )


@extend.compute_statistics.dispatch
def _(rule: SmoothedArmijo, direction: Direction, update: extend.ProposedUpdate) -> list[tf.Tensor]:
    """Return the count of d ≠ 0, Σd², Σ|g| and Σ|g|·log(x² + s²), estimated from a sample."""
    stride = 2 * (update.direction.shape.num_elements() // constants.SAMPLE_SIZE) + 1
    tensors = update.inputs.params, update.inputs.gradient, update.direction
    x, g, d = (tf.abs(tf.reshape(tensor, [-1])[::stride]) for tensor in tensors)
    terms = tf.sign(d), d * d, g, g * tf.math.log(x * x + constants.MIN_WEIGHT_SCALE**2)
    return [stride * tf.reduce_sum(term) for term in terms]


def _compute_bounds(
    rule: SmoothedArmijo,
    direction: Direction,
    state: RuleState,
    problem: LineSearchProblem,
    run: RunConstants,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the lower and upper bounds on η."""
    count, squared_norm, gradient_sum, log_sum = problem.statistics
    count, clock, t = tf.maximum(count, 1), problem.clock, cast_like(problem.clock.step + 1, count)
    min_square = constants.MIN_WEIGHT_SCALE**2
    mean_square = tf.where(gradient_sum > 0, tf.exp(log_sum / gradient_sum), min_square)  # of x
    length = tf.maximum(clock.step, constants.MIN_RUN_LENGTH)
    length = cast_like(tf.where(clock.has_fixed_length, clock.end_step, length), t)
    length_factor = (length / constants.REFERENCE_STEPS) ** constants.LENGTH_EXPONENT
    typical_size = {  # of an element of d
        DirectionScale.GRADIENT: tf.sqrt(state.mean_squared_gradient_norm / count),
        DirectionScale.DECAYING: tf.sqrt(1 / t),
    }.get(extend.get_traits(direction).scale, tf.ones_like(t))

    weight_scale = tf.maximum(tf.sqrt(mean_square), run.min_upper_bound_weight_scale)
    upper = rule.max_relative_step * length_factor * weight_scale
    upper *= run.upper_bound_factor
    upper *= tf.minimum(constants.UPPER_BOUND_WEIGHT_COUNT / count, 1) ** 0.25
    direction_rms = tf.sqrt(squared_norm / count)
    upper = _divide(upper, tf.maximum(direction_rms / rule.max_direction_rms, typical_size))

    lower = tf.clip_by_value(mean_square - min_square, 0, constants.MAX_LOWER_BOUND_WEIGHT_SCALE**2)
    lower *= tf.minimum(constants.LOWER_BOUND_WEIGHT_COUNT / count, 1)
    lower = _divide(rule.min_relative_step * length_factor * tf.sqrt(lower), typical_size)
    return tf.clip_by_value(lower, constants.MIN_BOUND_RATIO * upper, upper), upper


@extend.compute_step_size.dispatch
def _(
    rule: SmoothedArmijo, direction: Direction, state: RuleState, problem: LineSearchProblem
) -> extend.LineSearchResult:
    is_strict = rule.strict_search and problem.has_trials and state.is_loss_random == 0
    clock, run = problem.clock, get_run_constants(problem.clock, is_strict)
    lower, upper = _compute_bounds(rule, direction, state, problem, run)
    loss = problem.loss if problem.has_loss else state.previous_loss
    progress = tf.maximum(state.slow_loss_mean - state.fast_loss_mean, 0)
    allowance = run.noise_factor * state.loss_noise + run.progress_factor * progress
    rounding = tf.where(state.loss_noise > 0, 4 * get_epsilon(loss) * abs(loss), loss.dtype.max)
    allowance = rule.noise_tolerance * allowance + rounding

    default = tf.where(
        _needs_warmup(clock, upper), run.initial_fraction * upper, clock.max_step_size
    )
    first = constants.INCREASE_FACTOR * upper * _divide(state.step_size, state.upper_bound)
    first = tf.clip_by_value(tf.where(first > 0, first, default), lower, upper)

    def update_search(search: extend.BacktrackingState) -> extend.BacktrackingState:
        size, is_finite = search.step_size, search.loss <= loss.dtype.max
        differs = tf.abs(search.loss - loss) > constants.RANDOM_LOSS_THRESHOLD * allowance
        is_random = tf.where(size == 0, differs, search.status)
        shortfall = size * problem.slope - tf.where(~is_random, loss - search.loss, 0)
        active = (size == 0) | ~is_finite | ((shortfall > allowance) & (size > lower))
        smaller = tf.maximum(constants.DECREASE_FACTOR * size, lower)
        smaller = tf.where(is_finite, smaller, constants.NONFINITE_DECREASE_FACTOR * size)
        size = tf.where(size > 0, smaller, first)
        return attrs.evolve(search, step_size=size, active=active, status=is_random)

    # When the step count is a power of two, a trial at 0 tests that the loss is deterministic.
    start = tf.where(tf.bitwise.bitwise_and(clock.step, clock.step - 1) > 0, first, 0)
    phi = problem.phi if problem.has_trials else lambda _: loss
    max_steps = constants.MAX_TRIALS if problem.has_trials else 1
    active, is_random = (first > 0) & tf.math.is_finite(loss), state.is_loss_random > 0
    search = extend.run_backtracking_search(phi, update_search, start, active, max_steps, is_random)
    size, trials = search.step_size, search.evaluation_count * int(problem.has_trials)
    # One batch lowers later steps by one factor at most, unless a trial's loss was not finite.
    later_size = tf.where(size < lower, size, tf.maximum(size, constants.DECREASE_FACTOR * first))
    state = attrs.evolve(state, lower_bound=lower, step_size=later_size, upper_bound=upper)
    state = attrs.evolve(state, is_loss_random=search.status)
    return extend.LineSearchResult(size * _compute_schedule(rule, state, clock), trials, state)
