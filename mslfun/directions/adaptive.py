"""Directions that scale each coordinate by its own past gradients."""

import attrs
import tensorflow as tf

from mslfun import extend
from mslfun._tree_utils import Nest, cast_like
from mslfun._validation import DECAY_RATE, bool_field, float_field
from mslfun.extend import (
    Direction,
    DirectionInputs,
    DirectionScale,
    DirectionTraits,
    Granularity,
    Schedule,
)
from mslfun.repairs import Restart
from mslfun.schedules import beta_field


@attrs.frozen
class Adagrad(Direction):
    """d = g / (√v + ε), with v = v + g².

    Args:
        epsilon: ε.
        epsilon_inside: whether the denominator is √(v + ε).

    >>> method = mslfun.Method(mslfun.Adagrad(), mslfun.Constant(1.0))
    >>> round(float(mslfun.minimize(method, tf.square, 4.0, steps=2).params), 3)
    2.4
    """

    epsilon: float = float_field(1e-8)
    epsilon_inside: bool = bool_field(False)


@attrs.frozen
class RMSprop(Direction):
    """d = g / (√v + ε), with v = β₂·v + (1 − β₂)·g².

    Args:
        beta_2: β₂.
        epsilon: ε.
        epsilon_inside: whether the denominator is √(v + ε).

    >>> method = mslfun.Method(mslfun.RMSprop(beta_2=0.75), mslfun.Constant(1.0))
    >>> float(mslfun.minimize(method, tf.square, 4.0, steps=1).params)
    2.0
    """

    beta_2: float = float_field(0.9, DECAY_RATE)
    epsilon: float = float_field(1e-8)
    epsilon_inside: bool = bool_field(False)


@attrs.frozen
class Adam(Direction):
    """d = m / (√v̂ + ε), with m = β·m + (1 − β)·g, v = β₂·v + (1 − β₂)·g² and v̂ = v / (1 − β₂ᵗ).

    Args:
        beta: β, as a number or a `Ramp`.
        beta_2: β₂.
        epsilon: ε.
        debias: whether m is divided by 1 − βᵗ. Kingma and Ba do so; the MSL paper does not.
        epsilon_inside: whether the denominator is √(v̂ + ε).

    >>> method = mslfun.Method(mslfun.Adam(), mslfun.Constant(1.0))
    >>> round(float(mslfun.minimize(method, tf.square, 4.0, steps=1).params), 3)
    3.0
    """

    beta: float | Schedule = beta_field()
    beta_2: float = float_field(0.999, DECAY_RATE)
    epsilon: float = float_field(1e-8)
    debias: bool = bool_field(True)
    epsilon_inside: bool = bool_field(False)


@attrs.frozen
class AMSGrad(Adam):
    """`Adam` with the running maximum of v in place of v. It takes the arguments of `Adam`.

    >>> method = mslfun.Method(mslfun.AMSGrad(), mslfun.Constant(1.0))
    >>> round(float(mslfun.minimize(method, tf.square, 4.0, steps=1).params), 3)
    3.0
    """


@attrs.frozen
class AdaBound(Direction):
    """Adam with each coordinate's rate clipped to a shrinking interval (Luo et al., 2019).

    d = clip(a / (√v + ε), low, high)·m, with m and v as in `Adam`, a = √(1 − β₂ᵗ) / (1 − βᵗ),
    low = ratio·(1 − 1 / (γ·t + 1)) and high = ratio·(1 + 1 / (γ·t)). A run starts as Adam with the
    step size η, and ends as SGDM with ratio·η.

    Args:
        beta: β, as a number or a `Ramp`.
        beta_2: β₂.
        epsilon: ε.
        ratio: the value to which both ends of the interval converge.
        gamma: γ, the rate at which they converge.

    >>> method = mslfun.Method(mslfun.AdaBound(), mslfun.Constant(1.0))
    >>> round(float(mslfun.minimize(method, tf.square, 4.0, steps=1).params), 3)
    3.0
    """

    beta: float | Schedule = beta_field()
    beta_2: float = float_field(0.999, DECAY_RATE)
    epsilon: float = float_field(1e-8)
    ratio: float = float_field(100.0)
    gamma: float = float_field(1e-3)


# The field names of the state records are keys in saved files.


@attrs.frozen(eq=False)
class SecondMomentState:
    second_moment: tf.Tensor


@attrs.frozen(eq=False)
class AdamState:
    momentum: tf.Tensor
    second_moment: tf.Tensor


@attrs.frozen(eq=False)
class AMSGradState:
    max_second_moment: tf.Tensor
    momentum: tf.Tensor
    second_moment: tf.Tensor


@extend.get_traits.dispatch
def _(direction: Adagrad) -> DirectionTraits:
    return DirectionTraits(None, Granularity.ELEMENTWISE, DirectionScale.DECAYING)


@extend.get_traits.dispatch
def _(direction: RMSprop) -> DirectionTraits:
    return DirectionTraits(None, Granularity.ELEMENTWISE, DirectionScale.NORMALIZED)


@extend.get_traits.dispatch
def _(direction: Adam | AMSGrad) -> DirectionTraits:
    return DirectionTraits(direction.beta, Granularity.ELEMENTWISE, DirectionScale.NORMALIZED)


@extend.get_traits.dispatch
def _(direction: AdaBound) -> DirectionTraits:
    return DirectionTraits(direction.beta, Granularity.ELEMENTWISE)


@extend.init_direction_state.dispatch
def _(direction: Adagrad | RMSprop, params: tf.Tensor) -> SecondMomentState:
    return SecondMomentState(tf.zeros_like(params))


@extend.init_direction_state.dispatch
def _(direction: Adam | AdaBound, params: tf.Tensor) -> AdamState:
    return AdamState(tf.zeros_like(params), tf.zeros_like(params))


@extend.init_direction_state.dispatch
def _(direction: AMSGrad, params: tf.Tensor) -> AMSGradState:
    return AMSGradState(tf.zeros_like(params), tf.zeros_like(params), tf.zeros_like(params))


@extend.reset_direction_state.dispatch
def _(repair: Restart, direction: Adagrad | RMSprop, state: Nest, params: tf.Tensor) -> Nest:
    return extend.init_direction_state(direction, params) if repair.forget == "all" else state


@extend.reset_direction_state.dispatch
def _(repair: Restart, direction: Adam | AdaBound, state: Nest, params: tf.Tensor) -> Nest:
    initial = extend.init_direction_state(direction, params)
    return initial if repair.forget == "all" else attrs.evolve(state, momentum=initial.momentum)


def _update_average(average: tf.Tensor, value: tf.Tensor, decay: tf.Tensor | float) -> tf.Tensor:
    decay = cast_like(decay, value)
    return decay * average + (1 - decay) * value


def _compute_denominator(direction: Adagrad | RMSprop | Adam, v: tf.Tensor) -> tf.Tensor:
    epsilon = cast_like(direction.epsilon, v)
    return tf.sqrt(v + epsilon) if direction.epsilon_inside else tf.sqrt(v) + epsilon


def update_moments(direction: Adam | AdaBound, state: Nest, inputs: DirectionInputs) -> Nest:
    """Return `state` with this gradient added to its `momentum` and `second_moment`."""
    g, decay = inputs.gradient, cast_like(direction.beta_2, inputs.gradient)
    weight = 1 - decay
    if inputs.second_moment_window is not None:
        # The weights of all gradients still sum to 1 − β₂ᵗ, so the bias correction is unchanged.
        weight = tf.clip_by_value(1 / inputs.second_moment_window, weight / 10, weight)
        decay += tf.math.divide_no_nan(1 - decay - weight, 1 - decay ** (inputs.step - 1))
    momentum = _update_average(state.momentum, g, inputs.beta)
    second_moment = decay * state.second_moment + weight * (g * g)
    return attrs.evolve(state, momentum=momentum, second_moment=second_moment)


def compute_adam_direction(
    direction: Adam, m: tf.Tensor, v: tf.Tensor, inputs: DirectionInputs
) -> tf.Tensor:
    """Return Adam's d from the updated momentum `m` and second moment `v`."""
    v = v * (1 / (1 - cast_like(direction.beta_2, v) ** inputs.step))
    debias = 1 / (1 - inputs.beta**inputs.step) if direction.debias else 1.0
    if inputs.gradient_weight is not None:
        m = m * ((1 - inputs.gradient_weight) * debias) + inputs.gradient_weight * inputs.gradient
    elif direction.debias:
        m = m * debias
    return m / _compute_denominator(direction, v)


@extend.compute_direction.dispatch
def _(direction: Adagrad, state: Nest, inputs: DirectionInputs) -> tuple[tf.Tensor, Nest]:
    v = state.second_moment + inputs.gradient * inputs.gradient
    return inputs.gradient / _compute_denominator(direction, v), SecondMomentState(v)


@extend.compute_direction.dispatch
def _(direction: RMSprop, state: Nest, inputs: DirectionInputs) -> tuple[tf.Tensor, Nest]:
    v = _update_average(state.second_moment, inputs.gradient * inputs.gradient, direction.beta_2)
    return inputs.gradient / _compute_denominator(direction, v), SecondMomentState(v)


@extend.compute_direction.dispatch
def _(direction: Adam, state: Nest, inputs: DirectionInputs) -> tuple[tf.Tensor, Nest]:
    state = update_moments(direction, state, inputs)
    return compute_adam_direction(direction, state.momentum, state.second_moment, inputs), state


@extend.compute_direction.dispatch
def _(direction: AMSGrad, state: Nest, inputs: DirectionInputs) -> tuple[tf.Tensor, Nest]:
    state = update_moments(direction, state, inputs)
    v = tf.maximum(state.max_second_moment, state.second_moment)
    d = compute_adam_direction(direction, state.momentum, v, inputs)
    return d, attrs.evolve(state, max_second_moment=v)


@extend.compute_direction.dispatch
def _(direction: AdaBound, state: Nest, inputs: DirectionInputs) -> tuple[tf.Tensor, Nest]:
    state, t = update_moments(direction, state, inputs), inputs.step
    ratio, gamma_t = cast_like(direction.ratio, t), cast_like(direction.gamma, t) * t
    a = tf.sqrt(1 - cast_like(direction.beta_2, t) ** t) / (1 - inputs.beta**t)
    rate = a / (tf.sqrt(state.second_moment) + cast_like(direction.epsilon, t))
    rate = tf.clip_by_value(rate, ratio * gamma_t / (gamma_t + 1), ratio * (1 + 1 / gamma_t))
    return rate * state.momentum, state
