"""Converts a `Method` to JSON and back. Only classes that are already imported can be rebuilt."""

from collections.abc import Iterator

import attrs

from mslfun._migration import FORMAT, check_format, migrate_fields
from mslfun.extend.components import Component, Schedule
from mslfun.keras.distribution import Variable
from mslfun.method import Method


def _get_name(cls: type) -> str:
    is_built_in = cls.__module__.startswith("mslfun.")
    return cls.__name__ if is_built_in else f"{cls.__module__}.{cls.__qualname__}"


def _list_classes(*roots: type) -> Iterator[type]:
    """Yield `roots` and their subclasses. Of two with one name, the newer comes last."""
    for root in roots:
        yield root
        yield from _list_classes(*root.__subclasses__())


def serialize(value: object) -> object:
    """Store every field, so that a change of a default does not alter a saved method."""
    cls: type = type(value)
    if not attrs.has(cls):
        return float(value) if isinstance(value, Variable) else value
    fields = {x.alias: serialize(getattr(value, x.name)) for x in attrs.fields(cls) if x.init}
    return {"format": FORMAT, "component": _get_name(cls), "fields": fields}


def deserialize(saved: object) -> object:
    if not isinstance(saved, dict) or "fields" not in saved:
        return saved
    check_format(version := saved.get("format", 1))
    name = saved["part" if version == 1 else "component"]
    classes = {_get_name(cls): cls for cls in _list_classes(Method, Component, Schedule)}
    if name not in classes:
        raise ValueError(f"Import the saved optimizer's class first. Received: component={name!r}")
    fields = migrate_fields(classes[name], saved["fields"]) if version == 1 else saved["fields"]
    return classes[name](**{key: deserialize(value) for key, value in fields.items()})
