"""The generic functions through which the engine calls components. The bodies are the defaults."""

from typing import Any

import tensorflow as tf

from mslfun._tree_utils import Nest
from mslfun.extend.components import Component, Direction, GenericFunction, Repair, StepSizeRule
from mslfun.extend.traits import DirectionTraits, RepairTraits, RuleTraits
from mslfun.extend.types import (
    DirectionInputs,
    Info,
    LineSearchProblem,
    LineSearchResult,
    MomentumSettings,
    ProposedUpdate,
    ScheduleState,
    StepPlan,
)


def _make_missing_error(function_name: str, component: Component) -> NotImplementedError:
    return NotImplementedError(
        f"{type(component).__name__} does not implement `{function_name}`. "
        f"Register an implementation with `@mslfun.extend.{function_name}.dispatch`."
    )


@GenericFunction
def get_traits(component: Component) -> Any:
    """Return the static properties of a component. A wrapper forwards those of its inner component.

    Args:
        component: a direction, step-size rule or repair.

    Returns:
        A `DirectionTraits`, `RuleTraits` or `RepairTraits`, by default with default fields.

    >>> extend.get_traits(mslfun.Nesterov()).look_ahead
    True
    """
    raise _make_missing_error("get_traits", component)


@get_traits.dispatch
def _(direction: Direction) -> DirectionTraits:
    return DirectionTraits()


@get_traits.dispatch
def _(rule: StepSizeRule) -> RuleTraits:
    return RuleTraits()


@get_traits.dispatch
def _(repair: Repair) -> RepairTraits:
    return RepairTraits()


# Directions


@GenericFunction
def init_direction_state(direction: Direction, params: tf.Tensor) -> Nest:
    """Create a direction's state for one parameter group.

    Args:
        direction: the component to dispatch on.
        params: the group's initial parameters.

    Returns:
        Any nest of tensors. The default is zeros in the shape of `params`.

    >>> extend.init_direction_state(mslfun.Adam(), tf.ones(2)).second_moment.numpy().tolist()
    [0.0, 0.0]
    """
    return tf.zeros_like(params)


@GenericFunction
def compute_direction(
    direction: Direction, state: Nest, inputs: DirectionInputs
) -> tuple[tf.Tensor, Nest]:
    """Compute d for one parameter group. It must be pure: a step may call it more than once.

    Args:
        direction: the component to dispatch on.
        state: the group's state after the previous step.
        inputs: the parameters, the gradient, β and the step number.

    Returns:
        d, in the shape of the parameters, and the state that includes this gradient.

    >>> inputs = extend.DirectionInputs(params=0.0, gradient=2.0, beta=0.5, step=1.0)
    >>> extend.compute_direction(mslfun.SGDM(), 4.0, inputs)
    (3.0, 3.0)
    """
    raise _make_missing_error("compute_direction", direction)


@GenericFunction
def update_direction_state(
    direction: Direction, state: Nest, inputs: DirectionInputs, displacement: tf.Tensor
) -> Nest:
    """Update a direction's state once per step, after the step size is known.

    Args:
        direction: the component to dispatch on.
        state: the state that `compute_direction` returned.
        inputs: the inputs that `compute_direction` received.
        displacement: the change in the parameters.

    Returns:
        The state for the next step. The default is `state`.

    >>> extend.update_direction_state(mslfun.PolyakMomentum(), 4.0, None, displacement=-1.5)
    -1.5
    """
    return state


# Repairs


@GenericFunction
def repair_momentum(
    repair: Repair, settings: MomentumSettings, is_last_attempt: tf.Tensor
) -> MomentumSettings:
    """Choose the next momentum settings to try when d is not a descent direction.

    Args:
        repair: the component to dispatch on.
        settings: the settings that gave d.
        is_last_attempt: whether this call reaches `RepairTraits.max_attempts`.

    Returns:
        The settings with which d is computed again.

    >>> settings = extend.MomentumSettings(tf.constant(0.5), restart=False)
    >>> float(extend.repair_momentum(mslfun.Correct(), settings, False).beta)
    0.25
    """
    raise _make_missing_error("repair_momentum", repair)


@GenericFunction
def reset_direction_state(
    repair: Repair, direction: Direction, state: Nest, params: tf.Tensor
) -> Nest:
    """Apply a restart to one parameter group's state.

    Implement it for `Restart` and a direction to keep part of the state, such as a second moment.

    Args:
        repair: the repair that requested the restart.
        direction: the direction that owns the state.
        state: the group's state after the previous step.
        params: the group's parameters.

    Returns:
        The state after the restart. The default is `init_direction_state(direction, params)`.

    >>> one = tf.ones(())
    >>> float(extend.reset_direction_state(mslfun.Restart(), mslfun.SGDM(), one, one))
    0.0
    """
    return init_direction_state(direction, params)


# Step-size rules


@GenericFunction
def init_rule_state(rule: StepSizeRule, dtype: tf.DType) -> Nest:
    """Create a rule's state.

    Args:
        rule: the component to dispatch on.
        dtype: float64 if any parameter is float64, and otherwise float32.

    Returns:
        A nest of small tensors. The default is `()`.

    >>> float(extend.init_rule_state(mslfun.Armijo(initial=4.0), tf.float32).initial_step_size)
    4.0
    """
    return ()


@GenericFunction
def plan_step(
    rule: StepSizeRule, state: Nest, clock: ScheduleState, gradient_norm: tf.Tensor
) -> StepPlan:
    """Decide whether this step searches, before the direction is computed.

    Args:
        rule: the component to dispatch on.
        state: the rule's state.
        clock: the position of this step in the run.
        gradient_norm: the Euclidean norm of this step's gradient.

    Returns:
        A `StepPlan`. The default searches on every step.

    >>> method = mslfun.tuning_free(mslfun.Adam())
    >>> state = mslfun.init(method, 0.0)
    >>> bool(extend.plan_step(method.rule, state.rule, state.clock, tf.ones(())).should_search)
    True
    """
    return StepPlan(tf.zeros_like(gradient_norm))


@GenericFunction
def compute_statistics(rule: StepSizeRule, direction: Direction, update: ProposedUpdate) -> Nest:
    """Reduce one parameter group to the scalars that `compute_step_size` needs.

    Args:
        rule: the component to dispatch on.
        direction: the method's direction.
        update: the group's parameters, gradient and d.

    Returns:
        A nest of scalars, whose sum over the groups is `problem.statistics`. The default is `()`.

    >>> update = extend.ProposedUpdate(extend.DirectionInputs(0.0, 3.0, None, 1.0), direction=3.0)
    >>> statistics = extend.compute_statistics(mslfun.PolyakStep(), mslfun.Gradient(), update)
    >>> float(statistics.squared_direction_norm)
    9.0
    """
    return ()


@GenericFunction
def compute_step_size(
    rule: StepSizeRule, direction: Direction, state: Nest, problem: LineSearchProblem[Nest]
) -> LineSearchResult:
    """Choose the step size η.

    Args:
        rule: the component to dispatch on.
        direction: the method's direction.
        state: the rule's state.
        problem: the loss as a function of η.

    Returns:
        A `LineSearchResult` with η, the number of trials and the rule's new state.

    >>> method = mslfun.paper.sls()
    >>> state = mslfun.init(method, 3.0)
    >>> phi = lambda step_size: (3 - 6 * step_size) ** 2
    >>> problem = extend.LineSearchProblem(tf.constant(9.0), 36.0, (), phi, state.clock)
    >>> result = extend.compute_step_size(method.rule, method.direction, state.rule, problem)
    >>> float(result.step_size)
    0.5
    """
    raise _make_missing_error("compute_step_size", rule)


@GenericFunction
def update_rule_state(rule: StepSizeRule, state: Nest, clock: ScheduleState, info: Info) -> Nest:
    """Update a rule's state at the end of every step that was not skipped.

    Args:
        rule: the component to dispatch on.
        state: the rule's state, after the search if this step had one.
        clock: the position of this step in the run.
        info: the diagnostics of this step.

    Returns:
        The state for the next step. The default is `state`.

    >>> extend.update_rule_state(mslfun.Constant(0.1), (), None, None)
    ()
    """
    return state


@GenericFunction
def check_compatibility(rule: StepSizeRule, direction: Direction) -> str | None:
    """Check that a rule can be combined with a direction. `Method` calls it.

    Args:
        rule: the method's step-size rule.
        direction: the method's direction.

    Returns:
        None if they are compatible, which is the default, and otherwise the reason why not.

    >>> extend.check_compatibility(mslfun.Armijo(), mslfun.Adam()) is None
    True
    """
    return None
