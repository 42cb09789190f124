"""The base classes of a method's components, and multiple dispatch on them.

A component is a frozen record of hyperparameters. Its behaviour is defined by the implementations
registered for it with `@function.dispatch`. Dispatch runs only while TensorFlow traces.
"""

import functools
import inspect
import typing
from collections.abc import Callable

import attrs
import plum
import tensorflow as tf


class Component:
    """Base class of the types that generic functions dispatch on."""

    __slots__ = ()


@attrs.frozen
class Direction(Component):
    """Computes the d of x ← x − η·d from gradients. A subclass implements `compute_direction`.

    >>> class Sign(extend.Direction): ...
    >>> @extend.compute_direction.dispatch
    ... def _(direction: Sign, state, inputs):
    ...     return tf.sign(inputs.gradient), state
    >>> method = mslfun.Method(Sign(), mslfun.Constant(1.0))
    >>> float(mslfun.step(method, tf.square, 3.0, mslfun.init(method, 3.0))[0])
    2.0
    """


@attrs.frozen
class StepSizeRule(Component):
    """Chooses the η of x ← x − η·d. A subclass implements `compute_step_size`.

    >>> class Tenth(extend.StepSizeRule): ...
    >>> @extend.compute_step_size.dispatch
    ... def _(rule: Tenth, direction, state, problem):
    ...     return extend.LineSearchResult(0.1, trials=0, state=state)
    >>> method = mslfun.Method(mslfun.Gradient(), Tenth())
    >>> float(mslfun.step(method, tf.square, 5.0, mslfun.init(method, 5.0))[0])
    4.0
    """


@attrs.frozen
class Repair(Component):
    """Changes the momentum if d is not a descent direction; see `repair_momentum`.

    >>> class DropMomentum(extend.Repair): ...
    >>> @extend.repair_momentum.dispatch
    ... def _(repair: DropMomentum, settings, is_last_attempt):
    ...     return extend.MomentumSettings(0 * settings.beta, settings.restart)
    >>> extend.repair_momentum(DropMomentum(), extend.MomentumSettings(0.9, False), True).beta
    0.0
    """


@attrs.frozen
class Schedule:
    """A momentum coefficient β that depends on the step. A subclass implements `__call__`.

    >>> class RunningMean(extend.Schedule):
    ...     def __call__(self, step):
    ...         return 1 - 1 / step
    >>> mslfun.SGDM(RunningMean()).beta(4.0)
    0.75
    """

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        """Return β at `step`, a float tensor that counts from 1."""
        raise NotImplementedError


def _get_annotations(function: Callable[..., object]) -> list[object]:
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return [parameter.annotation for parameter in parameters]


class GenericFunction[**P, R]:
    """A function that dispatches on the types of its leading `Component` arguments."""

    def __init__(self, default: Callable[P, R]) -> None:
        functools.update_wrapper(self, default)
        annotations = _get_annotations(default)
        self._bases = [x for x in annotations if isinstance(x, type) and issubclass(x, Component)]
        self._resolve, self._registered_types = plum.Function(default), set[object]()
        self.dispatch(default)

    def dispatch[F: Callable[..., object]](self, implementation: F) -> F:
        """Register `implementation` for the component types in its annotations."""
        untyped = inspect.Parameter.empty, typing.Any, object
        annotations = [*_get_annotations(implementation), *[object] * len(self._bases)]
        pairs = zip(annotations, self._bases, strict=False)
        types = [base if annotation in untyped else annotation for annotation, base in pairs]
        self._resolve.register(lambda *components: implementation, plum.Signature(*types))
        self._registered_types.update(typing.get_args(types[0]) or types[:1])
        return implementation

    def find_implementing_class(self, component: Component) -> type:
        """Return the class of `component`, or its nearest base, that has an implementation."""
        return next(cls for cls in type(component).__mro__ if cls in self._registered_types)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        implementation = typing.cast(Callable[P, R], self._resolve(*args[: len(self._bases)]))
        return implementation(*args, **kwargs)
