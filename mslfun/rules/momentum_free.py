"""A step size that is chosen without the momentum, as in the SLS baselines."""

import attrs
import tensorflow as tf

from mslfun import extend
from mslfun._tree_utils import Nest
from mslfun._validation import component_field
from mslfun.directions.momentum import SGDM, Gradient, Nesterov, PolyakMomentum
from mslfun.extend import ScheduleState, StepPlan, StepSizeRule


@attrs.frozen
class MomentumFree(StepSizeRule):
    """Choose η along the direction for β = 0, then step along the direction with momentum.

    The step itself is never evaluated, so it may increase the loss.

    Args:
        rule: the rule that chooses η.

    >>> mslfun.paper.sls_sgdm().rule == mslfun.MomentumFree(mslfun.paper.search())
    True
    """

    rule: StepSizeRule = component_field(StepSizeRule, "Armijo()")


@extend.plan_step.dispatch
def _(rule: MomentumFree, state: Nest, clock: ScheduleState, gradient_norm: tf.Tensor) -> StepPlan:
    plan = extend.plan_step(rule.rule, state, clock, gradient_norm)
    return attrs.evolve(plan, use_momentum=False)


@extend.check_compatibility.dispatch
def _(rule: MomentumFree, direction: SGDM | PolyakMomentum) -> str | None:
    # With β = 0, these directions equal the gradient.
    return extend.check_compatibility(rule.rule, Gradient())


@extend.check_compatibility.dispatch
def _(rule: MomentumFree, direction: Nesterov) -> str:
    return (
        "the momentum determines where the gradient is evaluated, so the search cannot omit it. "
        "Use the inner rule alone, or PolyakMomentum"
    )


def _forward_to_inner_rule(function: Nest) -> None:
    @function.dispatch
    def _(rule: MomentumFree, *args: object) -> Nest:
        return function(rule.rule, *args)


for _function in (
    extend.check_compatibility,
    extend.compute_statistics,
    extend.compute_step_size,
    extend.get_traits,
    extend.init_rule_state,
    extend.update_rule_state,
):
    _forward_to_inner_rule(_function)
