"""The phases of a step that operate on parameter tensors.

`propose_direction` applies the repair, `sum_statistics` reduces the direction to the rule's
scalars, `compute_trial_point` gives the search its points, and `apply_update` takes the step.
"""

import functools
from collections.abc import Sequence
from itertools import chain, repeat

import attrs
import tensorflow as tf

from mslfun import extend
from mslfun._engine.groups import (
    ParameterGroup,
    assign_variables,
    drop_variables,
    merge_variables,
    read_variables,
)
from mslfun._engine.xla import map_groups
from mslfun._tree_utils import Nest, cast_like, dot, sum_trees, tree_where
from mslfun.extend import DirectionInputs, Granularity, MomentumSettings, PeriodicUpdate, StepPlan
from mslfun.method import Method


@attrs.frozen(eq=False)
class StepSettings:
    """The scalars that all parameter groups share."""

    momentum: MomentumSettings
    step: tf.Tensor  # counts from 1
    gradient_scale: tf.Tensor | None
    adam_adjustments: tuple[tf.Tensor | None, ...]  # `gradient_weight`, `second_moment_window`


@attrs.frozen(eq=False)
class SlopeInfo:
    """The outcome of the repair. The fields are those of `Info`."""

    momentum: MomentumSettings
    slope: tf.Tensor
    raw_slope: tf.Tensor
    repaired: tf.Tensor


@attrs.frozen(eq=False)
class DirectionResult:
    """The result of `compute_direction` for one group."""

    direction: tf.Tensor
    state: Nest  # kept only for a GLOBAL group, whose direction is too costly to compute twice


@attrs.frozen(eq=False)
class Proposal:
    """The direction along which the rule searches."""

    settings: StepSettings
    slope: tf.Tensor
    results: list[DirectionResult]


def compute_norm(
    groups: Sequence[ParameterGroup], tensors: Sequence[tf.Tensor], reference: tf.Tensor
) -> tf.Tensor:
    """Return the Euclidean norm of `tensors`, one per group, in the dtype of `reference`."""
    half_squares = []
    for group, tensor in zip(groups, tensors, strict=True):
        with tf.device(group.device):
            half_squares.append(tf.nn.l2_loss(tensor))
    return tf.sqrt(2 * sum_trees(half_squares, reference))


def _make_inputs(method: Method, group: ParameterGroup, settings: StepSettings) -> DirectionInputs:
    x = group.params
    g = group.gradient if group.clipped_gradient is None else group.clipped_gradient
    if settings.gradient_scale is not None:
        g = cast_like(settings.gradient_scale, g) * g
    has_beta = extend.get_traits(method.direction).beta is not None
    beta = cast_like(settings.momentum.beta, x) if has_beta else None
    weight, window = (None if a is None else cast_like(a, x) for a in settings.adam_adjustments)
    step = cast_like(settings.step, x)
    return DirectionInputs(x, g, beta, step, weight, window, group.unprojected_gradient)


def _apply_restart(method: Method, group: ParameterGroup, settings: StepSettings) -> Nest:
    """Return the group's state, which is reset if the repair asked for a restart."""
    reset = extend.reset_direction_state(method.repair, method.direction, group.state, group.params)
    return tree_where(settings.momentum.restart, reset, group.state)


def _compute_momentum_term(method: Method, state: Nest, beta: tf.Tensor, x: tf.Tensor) -> Nest:
    compute = extend.get_traits(method.direction).momentum_term
    return compute and compute(state, cast_like(beta, x))


def _make_result(group: ParameterGroup, direction: tf.Tensor, state: Nest) -> DirectionResult:
    return DirectionResult(direction, state if group.granularity is Granularity.GLOBAL else ())


def _compute_direction(
    method: Method, group: ParameterGroup, state: Nest, inputs: DirectionInputs
) -> tuple[tf.Tensor, Nest]:
    """Call `compute_direction`, and set d to 0 where a bound is active or blocks it."""
    d, state = extend.compute_direction(method.direction, state, inputs)
    if group.bounds:
        is_free = tf.equal(group.gradient, group.unprojected_gradient)
        d = group.bounds.project(group.params, tf.where(is_free, d, tf.zeros_like(d)))
    return d, state


def _compute_slope(
    method: Method, group: ParameterGroup, settings: StepSettings
) -> tuple[tf.Tensor, DirectionResult]:
    state, inputs = _apply_restart(method, group, settings), _make_inputs(method, group, settings)
    d, state = _compute_direction(method, group, state, inputs)
    return dot(group.gradient, d), _make_result(group, d, state)


def propose_direction(
    method: Method,
    groups: Sequence[ParameterGroup],
    settings: StepSettings,
    plan: StepPlan,
    can_repair: tf.Tensor,
) -> tuple[SlopeInfo, Proposal]:
    """Compute the direction, and repair it while its slope is at most `plan.min_slope`."""
    max_attempts = extend.get_traits(method.repair).max_attempts
    min_slope = cast_like(plan.min_slope, settings.step)

    def evaluate(
        momentum: MomentumSettings, scale: tf.Tensor | None
    ) -> tuple[tf.Tensor, list[DirectionResult]]:
        column = repeat(attrs.evolve(settings, momentum=momentum, gradient_scale=scale))
        outputs = map_groups(functools.partial(_compute_slope, method), groups, column)
        return sum_trees([slope for slope, _ in outputs], min_slope), [x for _, x in outputs]

    # Iteration 0 computes the unrepaired direction, so the direction is traced only once.
    def should_continue(iteration: tf.Tensor, info: SlopeInfo, results: Nest) -> tf.Tensor:
        needs_repair = can_repair & (info.slope <= min_slope)
        return (iteration == 0) | (needs_repair & (iteration <= max_attempts))

    def iterate(iteration: tf.Tensor, info: SlopeInfo, results: Nest) -> tuple[Nest, ...]:
        is_repair, momentum = iteration > 0, info.momentum
        if max_attempts:
            repaired = extend.repair_momentum(method.repair, momentum, iteration == max_attempts)
            repaired = tf.nest.map_structure(cast_like, repaired, momentum)
            momentum = tree_where(is_repair, repaired, momentum)
        # If the gradient's scale were loop-invariant, XLA would move the terms that depend on it
        # out of the loop, each into a temporary buffer of the size of the weights.
        scale = settings.gradient_scale
        slope, results = evaluate(
            momentum, scale if scale is None else tf.where(iteration >= 0, scale, 0)
        )
        raw_slope = tree_where(is_repair, info.raw_slope, slope)
        return iteration + 1, SlopeInfo(momentum, slope, raw_slope, is_repair), results

    placeholders = [_make_result(group, group.params, group.state) for group in groups]
    start = tf.constant(0), SlopeInfo(settings.momentum, min_slope, min_slope, False), placeholders
    loop = functools.partial(tf.while_loop, should_continue, iterate, start)
    _, info, results = loop() if max_attempts else iterate(*start)

    momentum, slope = info.momentum, info.slope
    if not plan.use_momentum:
        momentum = MomentumSettings(tf.zeros_like(momentum.beta), momentum.restart)
        slope, results = evaluate(momentum, settings.gradient_scale)
    return info, Proposal(attrs.evolve(settings, momentum=momentum), slope, results)


def sum_statistics(method: Method, groups: Sequence[ParameterGroup], proposal: Proposal) -> Nest:
    """Return the sum of `compute_statistics` over the groups."""
    settings, statistics = proposal.settings, []
    for group, result in zip(groups, proposal.results, strict=True):
        with tf.device(group.device):
            state, beta = _apply_restart(method, group, settings), settings.momentum.beta
            update = extend.ProposedUpdate(
                _make_inputs(method, group, settings),
                result.direction,
                _compute_momentum_term(method, state, beta, group.params),
            )
            statistics.append(extend.compute_statistics(method.rule, method.direction, update))
    return sum_trees(statistics, proposal.slope)


def compute_lookahead_point(
    method: Method, params: tf.Tensor, state: Nest, beta: tf.Tensor
) -> tf.Tensor:
    """Return the point at which one group's gradient is evaluated and its line search starts."""
    if not extend.get_traits(method.direction).look_ahead:
        return params
    return params + _compute_momentum_term(method, state, beta, params)


def compute_trial_point(
    method: Method,
    groups: Sequence[ParameterGroup],
    proposal: Proposal,
    unrepaired_beta: tf.Tensor,
    step_size: tf.Tensor,
) -> list[tf.Tensor]:
    """Return x − `step_size`·d for each group, clipped to its bounds."""
    point = []
    for group, result in zip(groups, proposal.results, strict=True):
        with tf.device(group.device):
            x = compute_lookahead_point(method, group.params, group.state, unrepaired_beta)
            x -= cast_like(step_size, x) * result.direction
            point.append(group.bounds.clip(x) if group.bounds else x)
    return point


def predict_projected_reduction(
    method: Method, groups: Sequence[ParameterGroup], proposal: Proposal, step_size: tf.Tensor
) -> tf.Tensor:
    """Return ⟨g, x − clip(x − `step_size`·d)⟩, or 0 if that is negative."""
    terms = []
    for group, result in zip(groups, proposal.results, strict=True):
        assert group.bounds
        x = compute_lookahead_point(
            method, group.params, group.state, proposal.settings.momentum.beta
        )
        # Clip the step itself, which may be below the rounding error of x.
        x, step = group.bounds.clip(x), cast_like(step_size, x) * result.direction
        step = tf.clip_by_value(step, x - group.bounds.upper, x - group.bounds.lower)
        terms.append(dot(group.gradient, step))
    return tf.maximum(sum_trees(terms, proposal.slope), 0)


def _update_group(
    method: Method,
    group: ParameterGroup,
    settings: StepSettings,
    step_size: tf.Tensor,
    result: DirectionResult | None,
) -> Nest:
    targets, group = (group.params, group.state), read_variables(group)
    x, inputs = group.params, _make_inputs(method, group, settings)
    state = _apply_restart(method, group, settings)
    momentum_term = _compute_momentum_term(method, state, settings.momentum.beta, x)
    if result is None:
        d, state = _compute_direction(method, group, state, inputs)
    else:
        d, state = result.direction, result.state
    if group.weight_decay is not None:
        d += cast_like(group.weight_decay, x) * x
    displacement = cast_like(-step_size, x) * d
    updated = x + displacement
    if momentum_term is not None:
        updated, displacement = (x + momentum_term) + displacement, momentum_term + displacement
    if group.bounds:
        updated = group.bounds.clip(updated)
        displacement = updated - x
    updated, displacement = tree_where(
        tf.not_equal(step_size, 0), (updated, displacement), (x, tf.zeros_like(x))
    )
    state = extend.update_direction_state(method.direction, state, inputs, displacement)
    return assign_variables(targets, (updated, state))


def _run_periodic_updates(
    method: Method,
    updates: Sequence[PeriodicUpdate],
    groups: Sequence[ParameterGroup],
    settings: StepSettings,
) -> list[Nest]:
    """Return each group's state after `updates`, up to the first whose condition is false."""
    unchanged = drop_variables([group.state for group in groups])
    if not updates or all(group.granularity is Granularity.ELEMENTWISE for group in groups):
        return unchanged

    def run() -> list[Nest]:
        update, updated = updates[0], list(groups)
        indices = [i for i, x in enumerate(groups) if x.granularity is not Granularity.ELEMENTWISE]
        for device in dict.fromkeys(groups[i].device for i in indices):
            with tf.device(device):
                local = {
                    i: read_variables(groups[i]) for i in indices if groups[i].device == device
                }
                states = [x.state for x in local.values()]
                inputs = [_make_inputs(method, x, settings) for x in local.values()]
                fn = update.update_fn if update.joint else functools.partial(map, update.update_fn)
                for i, state in zip(local, fn(states, inputs), strict=True):
                    state = assign_variables(groups[i].state, state)
                    state = merge_variables(groups[i].state, state)
                    updated[i] = attrs.evolve(groups[i], state=state)
        return _run_periodic_updates(method, updates[1:], updated, settings)

    return tf.cond(updates[0].condition(settings.step), run, lambda: unchanged)


def apply_update(
    method: Method,
    groups: Sequence[ParameterGroup],
    settings: StepSettings,
    step_size: tf.Tensor,
    is_finite: tf.Tensor,
    results: Sequence[DirectionResult],
) -> tuple[list[tf.Tensor], list[Nest]]:
    """Return each group's new parameters and state, with () for those assigned in place.

    Nothing changes unless `is_finite`. `results` are those of a search in this step, if any.
    """
    reusable = (
        result if group.granularity is Granularity.GLOBAL else None
        for group, result in zip(groups, results, strict=False)
    )

    def update() -> tuple[list[tf.Tensor], list[Nest]]:
        columns = repeat(settings), repeat(step_size), chain(reusable, repeat(None))
        outputs = map_groups(functools.partial(_update_group, method), groups, *columns)
        updated = [
            attrs.evolve(group, state=merge_variables(group.state, state))
            for group, (_, state) in zip(groups, outputs, strict=True)
        ]
        periodic_updates = extend.get_traits(method.direction).periodic_updates
        states = _run_periodic_updates(method, periodic_updates, updated, settings)
        return [params for params, _ in outputs], states

    unchanged = [group.params for group in groups], [group.state for group in groups]
    return tf.cond(is_finite, update, lambda: drop_variables(unchanged))
