"""The gradient, and four ways to add momentum to it."""

import attrs
import tensorflow as tf

from mslfun import extend
from mslfun._tree_utils import Nest
from mslfun._validation import bool_field
from mslfun.extend import Direction, DirectionInputs, DirectionTraits, Granularity, Schedule
from mslfun.schedules import beta_field


@attrs.frozen
class Gradient(Direction):
    """Steepest descent: d = g.

    >>> method = mslfun.Method(mslfun.Gradient(), mslfun.Constant(0.25))
    >>> float(mslfun.minimize(method, tf.square, 4.0, steps=2).params)
    1.0
    """


@extend.get_traits.dispatch
def _(direction: Gradient) -> DirectionTraits:
    return DirectionTraits(granularity=Granularity.ELEMENTWISE)


@extend.init_direction_state.dispatch
def _(direction: Gradient, params: tf.Tensor) -> tuple[()]:
    return ()


@attrs.frozen
class HeavyBall(Direction):
    """Discounted sum of gradients: d = g + β·d.

    Args:
        beta: β, as a number or a `Ramp`.

    >>> method = mslfun.Method(mslfun.HeavyBall(beta=0.5), mslfun.Constant(0.25))
    >>> float(mslfun.minimize(method, tf.square, 4.0, steps=2).params)
    0.0
    """

    beta: float | Schedule = beta_field()


@extend.compute_direction.dispatch
def _(
    direction: HeavyBall, momentum: tf.Tensor, inputs: DirectionInputs
) -> tuple[tf.Tensor, tf.Tensor]:
    momentum = inputs.gradient + inputs.beta * momentum
    return momentum, momentum


@attrs.frozen
class SGDM(Direction):
    """Moving average of gradients: d = m, with m = (1 − β)·g + β·m.

    Args:
        beta: β, as a number or a `Ramp`.
        nesterov: whether d = (1 − β)·g + β·m, with the updated m, as in Keras's `SGD`.

    >>> method = mslfun.Method(mslfun.SGDM(beta=0.5), mslfun.Constant(0.25))
    >>> float(mslfun.minimize(method, tf.square, 4.0, steps=2).params)
    1.75
    """

    beta: float | Schedule = beta_field()
    nesterov: bool = bool_field(False)


@extend.compute_direction.dispatch
def _(direction: SGDM, momentum: tf.Tensor, inputs: DirectionInputs) -> tuple[tf.Tensor, tf.Tensor]:
    gradient_term = (1 - inputs.beta) * inputs.gradient
    momentum = gradient_term + inputs.beta * momentum
    return gradient_term + inputs.beta * momentum if direction.nesterov else momentum, momentum


@extend.get_traits.dispatch
def _(direction: HeavyBall | SGDM) -> DirectionTraits:
    return DirectionTraits(direction.beta, Granularity.ELEMENTWISE)


@attrs.frozen
class PolyakMomentum(Direction):
    """x ← x + β·z − η·∇f(x), where z is the previous displacement.

    It equals `HeavyBall` while η is constant.

    Args:
        beta: β, as a number or a `Ramp`.

    >>> method = mslfun.Method(mslfun.PolyakMomentum(beta=0.5), mslfun.Constant(0.25))
    >>> float(mslfun.minimize(method, tf.square, 4.0, steps=2).params)
    0.0
    """

    beta: float | Schedule = beta_field()


@attrs.frozen
class Nesterov(Direction):
    """x ← x + β·z − η·∇f(x + β·z), where z is the previous displacement.

    Args:
        beta: β, as a number or a `Ramp`.

    >>> method = mslfun.Method(mslfun.Nesterov(beta=0.5), mslfun.Constant(0.25))
    >>> float(mslfun.minimize(method, tf.square, 4.0, steps=2).params)
    0.5
    """

    beta: float | Schedule = beta_field()


def _scale_displacement(displacement: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
    return beta * displacement


@extend.get_traits.dispatch
def _(direction: PolyakMomentum) -> DirectionTraits:
    return DirectionTraits(
        direction.beta, Granularity.ELEMENTWISE, momentum_term=_scale_displacement
    )


@extend.get_traits.dispatch
def _(direction: Nesterov) -> DirectionTraits:
    return attrs.evolve(extend.get_traits(PolyakMomentum(direction.beta)), look_ahead=True)


@extend.compute_direction.dispatch
def _(
    direction: Gradient | PolyakMomentum | Nesterov, state: Nest, inputs: DirectionInputs
) -> tuple[tf.Tensor, Nest]:
    return inputs.gradient, state


@extend.update_direction_state.dispatch
def _(
    direction: PolyakMomentum | Nesterov,
    state: tf.Tensor,
    inputs: DirectionInputs,
    displacement: tf.Tensor,
) -> tf.Tensor:
    return displacement
