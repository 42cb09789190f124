"""Converts a method's state from format 1, which release 0.1.0 saved, to the current format.

format-1 named arrays -> per-tensor slots -> one function per direction or rule -> current layout

To follow a change of a state record:

- A renamed, moved or dropped field: edit its entry in `_FIELDS`.
- A new field keeps its initial value. To compute it, or any other, add to `_CONVERTERS`.
- A new shape of `Soap`'s slots: edit the end of `_regroup_soap`, which joins per-tensor slots.

The state of a custom component keeps its names, except in the built-in records that it contains.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from mslfun._checkpoint import Arrays
from mslfun._engine.layout import Layout
from mslfun._engine.step import compute_shape_checksum
from mslfun._tree_utils import Nest, flatten_with_paths, get_children
from mslfun.directions.adaptive import AdamState, AMSGradState, SecondMomentState
from mslfun.directions.bfgs import BFGSState
from mslfun.directions.soap import Soap, SoapState
from mslfun.extend import Direction, Granularity, ScheduleState
from mslfun.extend.types import State
from mslfun.rules.armijo import ArmijoState
from mslfun.rules.smoothed_armijo import RuleState as SmoothedArmijoState
from mslfun.rules.smoothed_armijo import SmoothedArmijo
from mslfun.rules.unit_armijo import UnitArmijoState

FORMAT = 2

# For each record, every format-1 field in its format-1 order, and the current fields that get it.
_MOMENTS = {"momentum": "momentum", "square": "second_moment"}
_FIELDS: dict[type, dict[str, str]] = {
    SecondMomentState: {"square": "second_moment"},
    AdamState: _MOMENTS,
    AMSGradState: {"largest": "max_second_moment", **_MOMENTS},
    SoapState: {"bases": "eigenbases", "grams": "gram_matrices", **_MOMENTS},
    BFGSState: {
        "count": "pair_count",
        "scale": "scale",
        "metric": "initial_diagonal",
        "peak": "max_squared_gradient",
        "older": "base_matrix previous_blocks",
        "recent": "current_block",
        "weights": "coefficients",
        "x": "params",
        "gradient": "gradient",
        "product": "previous_direction",
        "new_weights": "pending_coefficients",
        "tau": "tau",
    },
    ScheduleState: {
        "step": "step",
        "start": "start_step",
        "end": "end_step",
        "may_stop": "early_stopping",
        "epoch": "steps_per_epoch",
        "ceiling": "max_step_size",
    },
    ArmijoState: {"first_trial": "initial_step_size"},
    UnitArmijoState: {
        "changes": "mismatch_count",
        "expected": "expected_loss",
        "failures": "failure_count",
        "flat": "flat_step_count",
        "highest": "max_abs_loss",
        "longest": "",
        "settled": "converged_loss",
    },
    SmoothedArmijoState: {
        "base": "step_size upper_bound",
        "blind": "is_loss_random",
        "gradient_square": "mean_squared_gradient_norm",
        "last_loss": "previous_loss",
        "loss_noise": "loss_noise",
        "newer_loss": "fast_loss_mean",
        "older_loss": "slow_loss_mean",
        "path": "",
        "seen": "",
        "slope": "",
        "speed": "",
    },
}
# Each maps a rule's or a parameter group's record, with its fields renamed, to the final one.
_CONVERTERS: dict[type, Callable[[Any], Nest]] = {
    SmoothedArmijoState: lambda x: attrs.evolve(x, is_loss_random=x.is_loss_random > 0),
}


class StateMismatchError(ValueError):
    """The saved state is of another method, or of other parameters."""


def check_format(version: int) -> None:
    if version > FORMAT:
        raise ValueError(
            f"Upgrade mslfun, which reads formats 1 to {FORMAT}. Received: format={version}"
        )


def migrate_fields(cls: type, fields: dict[str, object]) -> dict[str, object]:
    """Convert a component's format-1 config, which omits the fields that had their defaults."""
    if issubclass(cls, SmoothedArmijo):
        kept = attrs.fields_dict(cls).keys() - attrs.fields_dict(SmoothedArmijo) | {"total_steps"}
        return {key: x for key, x in fields.items() if key in kept}
    return {"beta_2": 0.95} | fields if cls is Soap else fields


def select_arrays(saved: Arrays, prefix: str) -> Arrays:
    """Return the arrays whose names start with `prefix`, without that prefix."""
    return {name.removeprefix(prefix): x for name, x in saved.items() if name.startswith(prefix)}


def check_shapes(saved: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Raise `StateMismatchError` unless both have the same names, and shapes where one is given."""
    missing, unknown = sorted(expected.keys() - saved), sorted(saved.keys() - expected)
    problems = [f"missing keys {missing}"] * bool(missing)
    problems += [f"unknown keys {unknown}"] * bool(unknown)
    problems += [
        f"expected shape {tuple(x.shape)} for {name!r}, found {saved[name].shape}"
        for name, x in expected.items()
        if name in saved and x is not None and tuple(x.shape) != saved[name].shape
    ]
    if problems:
        raise StateMismatchError("; ".join(problems[:3]))


def _list_renames(state: Nest, old: str = "", new: str = "") -> Iterator[tuple[str, str]]:
    """Yield each format-1 name in its order, with a current name, or "" if it is dropped."""
    if not tf.nest.is_nested(state):
        yield old[1:], new[1:]
        return
    children = get_children(state)
    for old_field in (fields := _FIELDS.get(type(state), {})) or children:
        if not (new_fields := fields[old_field].split() if fields else [old_field]):
            yield f"{old}.{old_field}"[1:], ""
        for field in new_fields:
            yield from _list_renames(children[field], f"{old}.{old_field}", f"{new}.{field}")


def _list_soap_groups(direction: Soap, params: Sequence[Any]) -> list[tuple[list[int], list[str]]]:
    """Return the members and the slot names of each of `Soap`'s parameter groups in format 1."""
    scalar_layout = Layout(direction, [tf.zeros(())])
    is_elementwise = scalar_layout.get_granularity([0]) is Granularity.ELEMENTWISE
    groups: dict[object, tuple[list[int], list[str]]] = {}
    for index, x in enumerate(params):
        shape = list(x.shape)
        splits = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape))]
        sizes = zip(("left", "right"), min(splits, key=max, default=(1, 1)), strict=True)
        sides = [side for side, size in sizes if 1 < size <= direction.max_axis]
        names = [f"{field}.{side}" for field in ("bases", "grams") for side in sides]
        is_concatenated = is_elementwise and not sides and math.prod(shape) <= 2**15
        key = tf.as_dtype(x.dtype).name if is_concatenated else index
        groups.setdefault(key, ([], [*names, *_MOMENTS]))[0].append(index)
    return list(groups.values())


def _regroup_soap(saved: Arrays, direction: Soap, params: Sequence[Any], state: Nest) -> Arrays:
    """Move `Soap`'s slots from their format-1 parameter groups to the current ones."""
    groups, memory = _list_soap_groups(direction, params), select_arrays(saved, "memory.")
    check_shapes(memory, {f"{i}.{x}": None for i, (_, names) in enumerate(groups) for x in names})
    slots: dict[int, Arrays] = {}
    for number, (members, _) in enumerate(groups):
        group = select_arrays(memory, f"{number}.")
        ends = np.cumsum([math.prod(params[index].shape) for index in members])
        expected = params[members[0]] if len(members) == 1 else tf.TensorSpec([ends[-1]])
        check_shapes(group, dict.fromkeys(group) | dict.fromkeys(_MOMENTS, expected))
        parts = {name: np.split(group[name].ravel(), ends[:-1]) for name in _MOMENTS}
        for position, index in enumerate(members):
            moments = {name: parts[name][position].reshape(params[index].shape) for name in parts}
            slots[index] = group | moments
    layout = Layout(direction, params)
    saved = {name: x for name, x in saved.items() if not name.startswith("memory.")}
    for number, (members, initial) in enumerate(zip(layout.groups, state["memory"], strict=False)):
        # An axis above `max_axis` was not rotated, so its blocks start from the identity.
        leaves = flatten_with_paths(initial)
        group = {old: leaves[new] for old, new in _list_renames(initial)}
        for name in slots[members[0]]:
            group[name] = layout.join(members, {index: slots[index][name] for index in members})
        saved |= {f"memory.{number}.{name}": np.asarray(x) for name, x in group.items()}
    return saved


def migrate_state(
    saved: Arrays, state: dict[str, Nest], params: Sequence[Any], direction: Direction | None
) -> Arrays:
    """Return the format-1 arrays `saved` under the names, and in the layout, of `state`.

    Args:
        saved: the arrays that are named after the fields of a format-1 `State`.
        state: the initial values of `rule`, `memory` and any other fields of a current `State`.
        params: anything with the shape and dtype of each parameter.
        direction: needed only if it is `Soap`, whose parameter groups have changed.

    Raises:
        StateMismatchError: if a key is missing or unknown.
    """
    saved = {name: x for name, x in saved.items() if not name.startswith("anchors.")}
    if isinstance(direction, Soap):
        saved = _regroup_soap(saved, direction, params, state)
    renames = list(_list_renames(state))
    check_shapes(saved, dict.fromkeys(old for old, _ in renames))
    values = flatten_with_paths(state) | {new: saved[old] for old, new in renames if new}
    state = tf.nest.pack_sequence_as(state, list(values.values()))

    def convert(record: Nest) -> Nest:
        return _CONVERTERS[type(record)](record) if type(record) in _CONVERTERS else record

    state |= {"rule": convert(state["rule"]), "memory": [*map(convert, state["memory"])]}
    return {name: np.asarray(x) for name, x in flatten_with_paths(state).items()}


def migrate_functional_state(saved: Arrays, state: State, nests: Iterable[Nest]) -> Arrays:
    """Migrate a `State` whose method is unknown, and whose parameters may be one of `nests`."""
    if not isinstance(next(iter(state.memory), None), SoapState):
        return migrate_state(saved, get_children(state), [], None)
    max_axis = max((len(x) for name, x in saved.items() if ".bases." in name), default=2)
    # Without the parameters, each format-1 group stands for one.
    numbers = range(sum(name.endswith(".square") for name in saved))
    params = [saved[f"memory.{number}.square"] for number in numbers]
    for leaves in map(tf.nest.flatten, nests):
        if compute_shape_checksum(leaves) == state.shapes.shape[1]:
            params = leaves
    return migrate_state(saved, get_children(state), params, Soap(max_axis=max_axis))


def name_positional_state(
    arrays: list[np.ndarray], state: dict[str, Nest], params: Sequence[Any], direction: Direction
) -> Arrays:
    """Name a Keras optimizer's format-1 variables: the packed rule, any anchors, and the slots."""
    names = list(dict(_list_renames({"memory": state["memory"]})))
    if isinstance(direction, Soap):
        groups = enumerate(_list_soap_groups(direction, params))
        names = [f"memory.{number}.{name}" for number, (_, slots) in groups for name in slots]
    # Only the default rule had anchors, one for each group.
    anchor_count = len({name.split(".")[1] for name in names}) or len(arrays) - 1
    anchor_count *= isinstance(state["rule"], SmoothedArmijoState)
    if len(arrays) != (count := 1 + anchor_count + len(names)):
        raise StateMismatchError(f"expected {count} variables, found {len(arrays)}")
    saved = dict(zip(names, arrays[1 + anchor_count :], strict=True))
    leaves, vector = flatten_with_paths(state), np.ravel(arrays[0])
    for old, new in dict(_list_renames({"rule": state["rule"]})).items():
        shape = np.shape(leaves.get(new, 0))
        value, vector = np.split(vector, [math.prod(shape)])
        saved |= {old: value.reshape(shape)} if value.size == math.prod(shape) else {}
    # A rule without state has a vector of one element.
    return saved | ({"rule": vector} if vector.size and tf.nest.flatten(state["rule"]) else {})
