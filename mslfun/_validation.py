"""Argument validation. Each error names the parameter and the value received."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import tensorflow as tf


@attrs.frozen
class Interval:
    """A range of real numbers, open at both ends by default."""

    low: float = -math.inf
    high: float = math.inf
    includes_low: bool = False
    includes_high: bool = False

    def __contains__(self, value: float) -> bool:
        is_low, is_high = value == self.low, value == self.high
        is_included_end = (self.includes_low and is_low) or (self.includes_high and is_high)
        return self.low < value < self.high or is_included_end

    def __str__(self) -> str:
        left, right = "[" if self.includes_low else "(", "]" if self.includes_high else ")"
        return f"{left}{self.low:g}, {self.high:g}{right}"


POSITIVE = Interval(0)
NON_NEGATIVE = Interval(0, includes_low=True)
NON_NEGATIVE_OR_INFINITE = Interval(0, includes_low=True, includes_high=True)
OPEN_UNIT_INTERVAL = Interval(0, 1)
CLOSED_UNIT_INTERVAL = Interval(0, 1, includes_low=True, includes_high=True)
DECAY_RATE = Interval(0, 1, includes_low=True)


def _convert_to_python(value: object) -> object:
    """Convert a NumPy scalar, eager tensor or variable to a number; return others unchanged."""
    if tf.is_symbolic_tensor(value) or getattr(value, "shape", None) != ():
        return value
    return np.asarray(value).item()


def _convert_to_float(value: object) -> float:
    """Return `value` as a float, or NaN if it is a bool or not a real number."""
    value = _convert_to_python(value)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return float(value) if is_number else math.nan  # type: ignore[arg-type]


def make_value_error(owner: str, name: str, expected: str, value: object) -> ValueError:
    """Return the error for the argument `name` of the class or function `owner`."""
    return ValueError(f"{owner}: `{name}` must be {expected}. Received: {name}={value!r}")


def validate_float(owner: str, name: str, value: object, interval: Interval) -> float:
    if (number := _convert_to_float(value)) not in interval:
        raise make_value_error(owner, name, f"a number in {interval}", value)
    return number


def validate_int(owner: str, name: str, value: object, minimum: int = 1) -> int:
    if not ((number := _convert_to_float(value)).is_integer() and number >= minimum):
        raise make_value_error(owner, name, f"an integer of at least {minimum}", value)
    return int(number)


def validate_bool(owner: str, name: str, value: object) -> bool:
    if (converted := _convert_to_python(value)) not in (True, False):
        raise make_value_error(owner, name, "True or False", value)
    return bool(converted)


def _make_field(default: object, validate: Callable[..., object], *other_types: type) -> Any:
    def convert(value: object, instance: object, field: attrs.Attribute) -> object:
        if isinstance(value, other_types) or tf.is_symbolic_tensor(value):
            return value
        return validate(type(instance).__name__, field.name, value)

    converter: Any = attrs.Converter(convert, takes_self=True, takes_field=True)
    return attrs.field(default=default, converter=converter)


def float_field(
    default: object = attrs.NOTHING, interval: Interval = POSITIVE, *other_types: type
) -> Any:
    """Return an attrs field for a float in `interval`, or an instance of `other_types`."""
    return _make_field(default, functools.partial(validate_float, interval=interval), *other_types)


def int_field(default: int | None) -> Any:
    """Return an attrs field for a positive int, or for None if that is the default."""
    return _make_field(default, validate_int, *([type(None)] if default is None else []))


def bool_field(default: bool) -> Any:
    """Return an attrs field for a bool."""
    return _make_field(default, validate_bool)


def component_field(base: type, example: str, default: object = attrs.NOTHING) -> Any:
    """Return an attrs field for an instance of `base`. Its error message suggests `example`."""

    def validate(instance: object, field: attrs.Attribute, value: object) -> None:
        if not isinstance(value, base):
            raise TypeError(
                f"{type(instance).__name__}: `{field.name}` must be a {base.__name__}, "
                f"such as mslfun.{example}. Received: {field.name}={value!r}"
            )

    return attrs.field(default=default, validator=validate)
