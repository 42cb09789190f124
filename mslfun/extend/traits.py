"""Static properties of components, which `get_traits` returns."""

import enum
from collections.abc import Callable

import attrs
import tensorflow as tf

from mslfun._tree_utils import Nest
from mslfun.extend.components import Schedule
from mslfun.extend.types import TerminationStatus


class Granularity(enum.Enum):
    """How the parameter tensors are grouped before `compute_direction` receives them.

    Attributes:
        ELEMENTWISE: small tensors are concatenated into one vector, and XLA compiles the update
            of each large tensor.
        PER_TENSOR: each tensor is passed alone, in its own shape.
        STACKED: tensors of equal shape and dtype are stacked along a new first axis.
        GLOBAL: all tensors are concatenated into one vector.

    >>> extend.get_traits(mslfun.Adam()).granularity
    <Granularity.ELEMENTWISE: 1>
    """

    ELEMENTWISE = enum.auto()
    PER_TENSOR = enum.auto()
    STACKED = enum.auto()
    GLOBAL = enum.auto()


class DirectionScale(enum.Enum):
    """The magnitude of a direction d, from which a rule derives the range of the step size.

    Attributes:
        GRADIENT: d is proportional to the gradient, as in SGD.
        NORMALIZED: the elements of d are of order 1 at any scale of the loss, as in Adam.
        WHITENED: as NORMALIZED, and the gradient is also decorrelated, as in SOAP.
        DECAYING: the elements of d are of order 1/√t at step t, as in Adagrad.
        NEWTON: d estimates the displacement to the minimum, so the step size is near 1.

    >>> extend.get_traits(mslfun.Adam()).scale
    <DirectionScale.NORMALIZED: 2>
    """

    GRADIENT = enum.auto()
    NORMALIZED = enum.auto()
    WHITENED = enum.auto()
    DECAYING = enum.auto()
    NEWTON = enum.auto()


@attrs.frozen(eq=False)
class PeriodicUpdate:
    """An update of a direction's state that runs only on some steps, after the parameter update.

    Args:
        condition: maps the step, a float tensor that counts from 1, to a boolean tensor.
        update_fn: maps one parameter group's state and `DirectionInputs` to its new state.
        joint: whether `update_fn` instead maps the lists of those, for all groups on one device,
            to a list of states. It can then batch an op that is costly to compile or launch.

    >>> halve = extend.PeriodicUpdate(lambda step: step % 10 == 0, lambda state, inputs: state / 2)
    >>> halve.condition(20.0), halve.update_fn(3.0, None)
    (True, 1.5)
    """

    condition: Callable[[tf.Tensor], tf.Tensor]
    update_fn: Callable[[Nest, Nest], Nest]
    joint: bool = False


@attrs.frozen(eq=False)
class DirectionTraits:
    """The static properties of a `Direction`.

    Args:
        beta: the momentum coefficient, or None if there is none. `compute_direction` receives its
            value, after any repair, as `inputs.beta`.
        granularity: a `Granularity`, or a function from a parameter's shape to one.
        scale: the magnitude of d.
        momentum_term: maps the state and β to the term m of x ← x + m − η·d, if there is one.
        look_ahead: whether the gradient is evaluated at x + m.
        periodic_updates: run in order up to the first whose condition is false, on the parameter
            groups that are not `ELEMENTWISE`.

    >>> extend.get_traits(mslfun.SGDM(0.8)).beta
    0.8
    """

    beta: float | Schedule | None = None
    granularity: Granularity | Callable[[tf.TensorShape], Granularity] = Granularity.PER_TENSOR
    scale: DirectionScale = DirectionScale.GRADIENT
    momentum_term: Callable[[Nest, tf.Tensor], tf.Tensor] | None = None
    look_ahead: bool = False
    periodic_updates: tuple[PeriodicUpdate, ...] = ()


@attrs.frozen(eq=False)
class RuleTraits:
    """The static properties of a `StepSizeRule`.

    Args:
        needs_trials: whether the rule must re-evaluate a deterministic loss. If so, a loss that
            draws random numbers raises `ValueError`.
        total_steps: the run's length, which overrides the one that `fit` or `minimize` supplies.
        average_weights: whether Keras's `fit` averages the weights when it cannot anneal.
        unit_step: whether the step size must stay near 1, so that `learning_rate` has no effect.
        check_termination: maps the rule's state to a `TerminationStatus`, for a rule that needs
            the same loss function on every step. `minimize` stops on it.

    >>> extend.get_traits(mslfun.SmoothedArmijo(total_steps=500)).total_steps
    500
    """

    needs_trials: bool = True
    total_steps: int | None = None
    average_weights: bool = False
    unit_step: bool = False
    check_termination: Callable[[Nest], TerminationStatus] | None = None


@attrs.frozen(eq=False)
class RepairTraits:
    """The static properties of a `Repair`.

    Args:
        max_attempts: the maximum number of calls of `repair_momentum` in one step.

    >>> extend.get_traits(mslfun.Correct(max_attempts=5)).max_attempts
    5
    """

    max_attempts: int = 1
