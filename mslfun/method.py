"""A method: a direction, a step-size rule and a repair."""

import attrs

from mslfun._validation import component_field
from mslfun.extend import Direction, Repair, StepSizeRule, check_compatibility
from mslfun.repairs import NoRepair


@attrs.frozen
class Method:
    """An optimization method that takes steps x ← x − η·d.

    Args:
        direction: computes d from the gradients.
        rule: chooses the step size η.
        repair: changes the momentum when d is not a descent direction.

    Raises:
        ValueError: if `rule` is not compatible with `direction`.

    >>> method = mslfun.Method(mslfun.SGDM(), mslfun.Armijo(), mslfun.Correct())
    >>> method.direction.beta
    0.9
    """

    direction: Direction = component_field(Direction, "Adam()")
    rule: StepSizeRule = component_field(StepSizeRule, "Armijo()")
    repair: Repair = component_field(Repair, "Restart()", default=attrs.Factory(NoRepair))

    def __attrs_post_init__(self) -> None:
        if reason := check_compatibility(self.rule, self.direction):
            raise ValueError(
                f"`rule` is not compatible with `direction`: {reason}. Received: "
                f"rule={type(self.rule).__name__}, direction={type(self.direction).__name__}"
            )


def validate_method(method: object) -> None:
    if not isinstance(method, Method):
        raise TypeError(
            "`method` must be a mslfun.Method, such as mslfun.tuning_free(mslfun.Adam()) for "
            "mini-batches or mslfun.tuning_free(mslfun.BFGS()) for a smooth loss. "
            f"Received: method={method!r}"
        )
