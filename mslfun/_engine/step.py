"""The sequence of one step. Callers differ only in the `StepInputs` that they pass."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Sequence

import attrs
import tensorflow as tf

from mslfun import extend
from mslfun._engine import phases
from mslfun._engine.groups import ParameterGroup, read_variables
from mslfun._engine.input_validation import get_scalar_dtype
from mslfun._engine.layout import Layout
from mslfun._engine.loss_evaluation import LossEvaluator, reject_random_loss
from mslfun._engine.phases import DirectionResult, SlopeInfo, StepSettings
from mslfun._tree_utils import cast_like, pack_vector, tree_where, unpack_vector
from mslfun.extend import (
    LineSearchProblem,
    LineSearchResult,
    MomentumSettings,
    ScheduleState,
    StepPlan,
)
from mslfun.extend.types import Info, State, StepSizeSource
from mslfun.method import Method
from mslfun.schedules import compute_beta


@attrs.frozen(eq=False)
class StepInputs:
    """Everything that a step knows about the problem.

    Attributes:
        groups: the parameters, their gradients and the direction's state.
        loss: the batch's loss, or None if only the gradients are known.
        evaluator: re-evaluates the loss, or None if that is impossible.
        no_trials_reason: why `evaluator` is None, for the error of a rule that needs trials.
        mirrored_groups: other devices' copies of `groups`, which take the same step.
        scale_step_size: maps the rule's step size to the one that is applied, before the latter is
            limited to `clock.max_step_size`. It is called once per step, outside any branch.
    """

    groups: list[ParameterGroup]
    loss: tf.Tensor | None
    evaluator: LossEvaluator | None
    no_trials_reason: str = ""
    mirrored_groups: Sequence[ParameterGroup] = ()
    scale_step_size: Callable[[tf.Tensor], tf.Tensor] = lambda step_size: step_size


def apply_total_steps(method: Method, clock: ScheduleState) -> ScheduleState:
    """Override the run's length in `clock` by the rule's own `total_steps`, if it has one."""
    if not (total_steps := extend.get_traits(method.rule).total_steps):
        return clock
    start, end = cast_like(0, clock.step), cast_like(total_steps, clock.step)
    return attrs.evolve(clock, start_step=start, end_step=end, early_stopping=tf.constant(False))


def compute_shape_checksum(params: Sequence[tf.Tensor]) -> int:
    return zlib.crc32(str([x.shape.as_list() for x in params]).encode()) % 2**24


def init_state(method: Method, params: list[tf.Tensor], step_count: int = 0) -> State:
    """Return the state before a run of `step_count` steps; 0 means that the length is unknown."""
    dtype, zero = get_scalar_dtype(params), tf.constant(0, tf.int64)
    groups = Layout(method.direction, params).pack(params)
    end_step, unbounded = cast_like(step_count, zero), tf.constant(dtype.max, dtype)
    clock = ScheduleState(zero, zero, end_step, tf.constant(False), zero, unbounded)
    state = State(
        apply_total_steps(method, clock),
        extend.init_rule_state(method.rule, dtype),
        tuple(extend.init_direction_state(method.direction, x) for x in groups),
        tf.zeros((0, compute_shape_checksum(params))),
    )
    return tf.nest.map_structure(
        lambda x: tf.convert_to_tensor(x, dtype_hint=dtype if isinstance(x, float) else None), state
    )


def _get_step_number(clock: ScheduleState) -> tf.Tensor:
    return cast_like(clock.step + 1, clock.max_step_size)


def compute_gradient_point(
    method: Method, group_params: list[tf.Tensor], state: State
) -> list[tf.Tensor]:
    """Return, for each group, the parameters at which the next gradient must be evaluated."""
    beta = compute_beta(method.direction, _get_step_number(state.clock))
    pairs = zip(group_params, state.memory, strict=True)
    return [
        phases.compute_lookahead_point(method, x, group_state, beta) for x, group_state in pairs
    ]


def _plan_step(
    method: Method, state: State, gradient_norm: tf.Tensor
) -> tuple[StepPlan, StepSettings]:
    plan = extend.plan_step(method.rule, state.rule, state.clock, gradient_norm)
    step = _get_step_number(state.clock)
    momentum = MomentumSettings(compute_beta(method.direction, step), tf.constant(False))
    adjustments = plan.gradient_weight, plan.second_moment_window
    return plan, StepSettings(momentum, step, plan.gradient_scale, adjustments)


def _run_search(
    method: Method, inputs: StepInputs, state: State, norm: tf.Tensor, is_finite: tf.Tensor
) -> tuple[SlopeInfo, LineSearchResult, list[DirectionResult]]:
    """Repair the direction, and let the rule choose the step size along it."""
    groups, evaluator = read_variables(inputs.groups), inputs.evaluator
    plan, settings = _plan_step(method, state, norm)
    can_repair = is_finite & (norm > 0)
    slope_info, proposal = phases.propose_direction(method, groups, settings, plan, can_repair)
    problem = LineSearchProblem(
        inputs.loss,
        tf.where(is_finite, proposal.slope, 0),
        phases.sum_statistics(method, groups, proposal),
        None,
        state.clock,
        no_trials_reason=inputs.no_trials_reason,
    )

    def phi(step_size: tf.Tensor) -> tf.Tensor:
        beta, step_size = settings.momentum.beta, cast_like(step_size, norm)
        point = phases.compute_trial_point(method, groups, proposal, beta, step_size)
        return cast_like(evaluate(point), norm)

    if groups[0].bounds:
        predict = functools.partial(phases.predict_projected_reduction, method, groups, proposal)
        problem = attrs.evolve(problem, projected_reduction=predict)
    with contextlib.ExitStack() as stack:
        if evaluator:
            evaluate = stack.enter_context(evaluator.open_context())
            problem = attrs.evolve(problem, phi=phi, loss_rtol=evaluator.loss_rtol)
            if extend.get_traits(method.rule).needs_trials:
                problem = reject_random_loss(problem, evaluator)
        result = extend.compute_step_size(method.rule, method.direction, state.rule, problem)
    dtypes = LineSearchResult(norm, tf.constant(0), state.rule)
    result = tf.nest.map_structure(cast_like, result, dtypes)
    return slope_info, result, proposal.results if plan.use_momentum else []


def run_step(
    method: Method, inputs: StepInputs, read_state: Callable[[], State]
) -> tuple[list[tf.Tensor], State, Info]:
    """Take one step.

    Args:
        method: the method to run.
        inputs: the problem.
        read_state: returns a `State`, of which only `clock` and `rule` are used.

    Returns:
        The new parameters of the groups and then of their mirrors, the new state, and the step's
        `Info`. Each value that was assigned to a variable is replaced by ().
    """
    state, groups = read_state(), inputs.groups
    clock, zero = state.clock, tf.zeros_like(state.clock.max_step_size)

    # 1. Check the batch. Clipping can hide an infinite gradient, so the raw one is checked too.
    norm = raw_norm = phases.compute_norm(groups, [group.gradient for group in groups], zero)
    if groups[0].clipped_gradient is not None:
        norm = phases.compute_norm(groups, [group.clipped_gradient for group in groups], zero)
    is_finite = tf.math.is_finite(raw_norm if norm is raw_norm else raw_norm + norm)
    if inputs.loss is not None:
        is_finite &= tf.math.is_finite(inputs.loss)

    # 2. Plan.
    plan, settings = _plan_step(method, state, norm)

    # 3. Search, if the plan says so.
    if plan.should_search is None:
        slope_info, result, directions = _run_search(method, inputs, state, norm, is_finite)
    else:
        # Each tensor that enters or leaves a branch costs an op on every step. So the branch reads
        # the state itself, and returns one vector.
        def search() -> tf.Tensor:
            return pack_vector(
                _run_search(method, inputs, read_state(), norm, is_finite)[:2], zero.dtype
            )

        planned = (
            SlopeInfo(settings.momentum, zero, zero, tf.constant(False)),
            LineSearchResult(cast_like(plan.step_size, zero), tf.constant(0), state.rule),
        )
        vector = tf.cond(plan.should_search, search, lambda: pack_vector(planned, zero.dtype))
        (slope_info, result), directions = unpack_vector(vector, planned), []

    # 4. Update the parameters.
    scaled_step_size = inputs.scale_step_size(result.step_size)
    step_size = tf.minimum(scaled_step_size, clock.max_step_size)
    accepted = is_finite & (tf.abs(step_size) > 0)  # a Polyak step may be negative
    step_size = tree_where(accepted, step_size, zero)
    params, memory = phases.apply_update(
        method,
        [*groups, *inputs.mirrored_groups],
        attrs.evolve(settings, momentum=slope_info.momentum),
        step_size,
        is_finite,
        directions,
    )

    # 5. Update the rule's state.
    info = Info(
        loss=inputs.loss,
        gradient_norm=norm,
        step_size=step_size,
        slope=slope_info.slope,
        raw_slope=slope_info.raw_slope,
        beta=slope_info.momentum.beta,
        trials=result.trials,
        repaired=slope_info.repaired,
        accepted=accepted,
        skipped=~is_finite,
        step_size_source=tf.where(
            scaled_step_size >= clock.max_step_size,
            StepSizeSource.LEARNING_RATE.value,
            plan.step_size_source,
        ),
    )
    rule_state = extend.update_rule_state(method.rule, result.state, clock, info)
    rule_state = tree_where(is_finite, rule_state, state.rule)
    clock = attrs.evolve(clock, step=clock.step + cast_like(is_finite, clock.step))
    return params, State(clock, rule_state, tuple(memory), state.shapes), info
