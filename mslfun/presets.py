"""The default method for each direction."""

from mslfun.extend import Direction, DirectionScale, StepSizeRule, get_traits
from mslfun.method import Method
from mslfun.repairs import Restart
from mslfun.rules.smoothed_armijo import SmoothedArmijo
from mslfun.rules.unit_armijo import UnitArmijo


def tuning_free(direction: Direction, total_steps: int | None = None) -> Method:
    """Combine `direction` with the default step-size rule and a momentum restart.

    Args:
        direction: any direction whose update is η·d. That of `MSLAdam()` is `Adam(beta_2=0.99)`.
        total_steps: the number of steps over which the step size anneals. `fit` and `minimize`
            supply it if it is None. `BFGS` ignores it.

    Returns:
        A `Method` whose rule is `UnitArmijo` for `BFGS`, and `SmoothedArmijo` otherwise.

    >>> result = mslfun.minimize(mslfun.tuning_free(mslfun.Adam()), tf.square, 3.0)
    >>> bool(abs(result.params) < 1e-2)
    True
    """
    Method(direction, StepSizeRule())  # validates the type of `direction`
    if (scale := get_traits(direction).scale) is DirectionScale.NEWTON:
        return Method(direction, UnitArmijo(), Restart())
    rule = SmoothedArmijo(total_steps, strict_search=scale is DirectionScale.WHITENED)
    return Method(direction, rule, Restart(forget="momentum"))
