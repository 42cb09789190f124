"""Saves and loads an optimizer's state by name, for every kind of file; see docs/saving.md."""

import functools
import warnings
from collections.abc import Callable, Mapping

import attrs
import keras
import numpy as np
import tensorflow as tf

from mslfun import _migration
from mslfun._checkpoint import Arrays, CheckpointNode
from mslfun._engine.step import init_state
from mslfun._migration import FORMAT, StateMismatchError, check_shapes, select_arrays
from mslfun._tree_utils import Nest, flatten_with_paths
from mslfun.keras import _compat, patches
from mslfun.keras.distribution import assign_variable, read_variable
from mslfun.keras.learning_rate import UNBOUNDED, LearningRateState
from mslfun.keras.state_variables import Counters, PackedVariable
from mslfun.keras.updater import unwrap_optimizer

_FORMAT_1_COUNTERS = {
    **{name: name for name in ("steps", "trials", "repairs", "skips")},
    "skips_in_a_row": "consecutive_nonfinite_count",
    "batches": "batches",
    "start": "start_batch",
    "end": "end_batch",
    "may_stop": "early_stopping",
    "epoch": "batches_per_epoch",
}


def _read(variables: Nest) -> Arrays:
    def read(variable: Nest) -> Nest:
        return variable.read() if isinstance(variable, PackedVariable) else read_variable(variable)

    values = flatten_with_paths(tf.nest.map_structure(read, variables))
    return {name: x.numpy() for name, x in values.items()}


def _assign(variables: Nest, saved: Arrays) -> None:
    """Assign all of `variables`, or else none and raise `StateMismatchError`."""
    targets, expected = flatten_with_paths(variables), {}
    for name, x in targets.items():
        expected[name] = x.initial if isinstance(x, PackedVariable) else x
    check_shapes(saved, leaves := flatten_with_paths(expected))
    values = [tf.constant(np.asarray(saved[name]), x.dtype) for name, x in leaves.items()]
    for name, value in tf.nest.pack_sequence_as(expected, values).items():
        if isinstance(target := targets[name], PackedVariable):
            target.write(value)
        else:
            assign_variable(target, value)


def _migrate_format_1(saved: Arrays) -> Arrays:
    """Convert the scalars. The slots depend on the weights, so they are only marked for later."""
    saved = dict(saved)
    counters: Nest = {new: saved.pop(f"counts.{old}") for old, new in _FORMAT_1_COUNTERS.items()}
    bound, scale = float(saved.pop("ceiling")), float(saved.pop("share", 1))
    rate = LearningRateState(
        max_step_size=bound if bound < UNBOUNDED else 0.0,
        has_max_step_size=bound < UNBOUNDED,
        step_size_scale=scale,
        has_step_size_scale=scale < 1,
        unscaled_step_size=saved["learning_rate"] / scale,
    )
    scalars: Nest = {name: saved.pop(name) for name in ("iterations", "learning_rate")}
    scalars |= {"counters": Counters(**counters), "learning_rate_state": rate}
    arrays = flatten_with_paths(scalars | {"format_1": saved})
    return {name: np.asarray(x) for name, x in arrays.items()}


class SavedState:
    """Converts an optimizer's variables to named arrays and back."""

    def __init__(self, optimizer: _compat.Optimizer) -> None:
        self._optimizer, self._variables = optimizer, optimizer.updater.variables
        self._learning_rate = optimizer.updater.learning_rate
        self._scalars = {
            "counters": self._variables.counters,
            "iterations": optimizer.applied_batches,
            "learning_rate": self._learning_rate.variable,
            "learning_rate_state": self._learning_rate.state,
        }
        self._pending_slots: Arrays = {}  # loaded before the optimizer was built
        self._scalars_before_load: Arrays = {}  # restored if those slots do not match
        self._node = CheckpointNode(self.save, self.load, self._load_positional)

    def replace_children(self, children: dict[str, object]) -> dict[str, object]:
        """Replace the variables among the optimizer's `tf.train.Checkpoint` children by a node."""
        kept = {k: x for k, x in children.items() if k not in _compat.VARIABLE_ATTRIBUTES}
        return kept | {"_variables": self._node}

    def _get_slots(self) -> Nest:
        """Return the variables that `build` creates."""
        if not self._variables.weights:
            return {}
        slots = self._optimizer.get_keras_slots()
        slots |= {"accumulated_losses": self._variables.accumulated_loss}
        slots |= {"rule": self._variables.rule, "memory": self._variables.memory}
        return tf.nest.map_structure(lambda x: () if x is None else x, slots)

    def save(self) -> Arrays:
        arrays = _read(self._scalars | self._get_slots()) | self._pending_slots
        average = flatten_with_paths({"averaging": self._optimizer.weight_average.get_state()})
        return arrays | average | {"format": np.asarray(FORMAT)}

    def load(self, store: Mapping[str, np.ndarray]) -> None:
        """Load the state, or else warn. An unbuilt optimizer keeps the slots until it is built."""
        saved = {name: np.asarray(store[name]) for name in list(store.keys())}
        if (version := saved.pop("format", None)) is None:
            return self._warn("it is of another kind of optimizer") if saved else None
        _migration.check_format(int(version))
        try:
            saved = _migrate_format_1(saved) if version == 1 else saved
        except KeyError as error:
            return self._warn(f"missing key {error}")
        average = select_arrays(saved, "averaging.")
        scalars = {k: x for k, x in saved.items() if k.partition(".")[0] in self._scalars}
        slots = {k: saved[k] for k in saved.keys() - scalars if not k.startswith("averaging.")}
        previous, bound = _read(self._scalars), float(self._learning_rate.read_bound())
        try:
            _assign(self._scalars, scalars)
            saved_bound = float(self._learning_rate.read_bound())
            self._optimizer.weight_average.set_state(average)
            if not self._variables.weights:
                self._pending_slots, self._scalars_before_load = slots, previous
            elif slots or scalars["iterations"]:
                self._load_slots(slots)
            else:  # the saved optimizer was never built
                _assign(self._scalars, previous)
        except StateMismatchError as error:
            _assign(self._scalars, previous)
            return self._warn(error)
        self._limit_bound(min(bound, saved_bound))

    def _limit_bound(self, bound: float) -> None:
        rate = self._learning_rate
        if bound < rate.read_bound():
            state = attrs.evolve(rate.state.read(), max_step_size=bound, has_max_step_size=True)
            rate.state.write(state)
        rate.publish(min(float(read_variable(rate.variable)), bound))

    def load_pending_slots(self) -> None:
        """Load the slots that `load` kept, now that the optimizer is built."""
        slots, self._pending_slots = self._pending_slots, {}
        try:
            if slots:
                self._load_slots(slots)
        except StateMismatchError as error:
            _assign(self._scalars, self._scalars_before_load)
            self._warn(error)

    def _load_slots(self, saved: Arrays) -> None:
        slots, method, weights = self._get_slots(), self._optimizer.method, self._variables.weights
        if old := select_arrays(saved, "format_1."):
            initial = init_state(method, [tf.zeros(v.shape, v.dtype) for v in weights])
            state = slots | {"rule": initial.rule, "memory": initial.memory}
            if "0" in old:  # from `_load_positional`
                arrays = [old[str(index)] for index in range(len(old))]
                names = [
                    k for x in ("average", "accumulator") for k in flatten_with_paths({x: slots[x]})
                ]
                old = _migration.name_positional_state(
                    arrays[len(names) :], state, weights, method.direction
                )
                old |= dict(zip(names, arrays, strict=False))
            if slots["accumulator"]:  # only some kinds of format-1 file have their sum and count
                old.setdefault("accumulated_losses", np.zeros(2))
            saved = _migration.migrate_state(old, state, weights, method.direction)
        _assign(slots, saved)

    def _load_positional(self, saved: Arrays) -> None:
        """Load a format-1 `tf.train.Checkpoint`, which lists the optimizer's variables in order."""
        iterations, learning_rate, *rest = (saved[name] for name in sorted(saved, key=int))
        if (
            len(rest) < 2
            or rest[0].shape != (len(_FORMAT_1_COUNTERS),)
            or rest[0].dtype.kind != "i"
        ):
            return self._warn("it is of another kind of optimizer")
        counts, limit, *slots = rest  # a negative limit is minus a scale factor
        named = {f"counts.{name}": x for name, x in zip(_FORMAT_1_COUNTERS, counts, strict=True)}
        named |= {"ceiling": np.inf, "share": -limit} if limit < 0 else {"ceiling": limit}
        named |= {"format": 1, "iterations": iterations, "learning_rate": learning_rate}
        self.load(named | {str(index): x for index, x in enumerate(slots)})

    def _warn(self, reason: object) -> None:
        self._optimizer.weight_average.set_state({})
        warnings.warn(
            f"Skipped the saved state of optimizer {self._optimizer.name!r}, which does not match "
            f"its method or its trainable weights: {reason}. The model's weights were loaded.",
            stacklevel=3,
        )


def _load_wrapper_variables(
    proceed: Callable[[], None], wrapper: keras.Optimizer, store: Mapping[str, np.ndarray]
) -> None:
    """Load only a wrapper's own variables. Each inner optimizer then loads its state by name.

    Keras would first assign the inner variables by position, checking only their count.
    """
    members = unwrap_optimizer(wrapper)
    if not any(isinstance(member, _compat.Optimizer) for member in members):
        return proceed()
    names = list(store.keys())
    if "format" in names and len(members) == 1:  # saved without the wrapper
        return members[0].load_own_variables(store)
    variables = _compat.get_own_variables(wrapper)
    values = [np.asarray(store[str(i)]) for i in range(len(variables)) if str(i) in names]
    # If the saved wrapper was unbuilt, a learning rate is at the index of the loss scale.
    if [x.shape for x in values] == [()] * len(variables) and all(x >= 1 for x in values[3:]):
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


@functools.cache
def patch_wrappers() -> None:
    for wrapper in keras.optimizers.LossScaleOptimizer, keras.optimizers.MultiOptimizer:
        patches.patch_method(wrapper, "load_own_variables", _load_wrapper_variables)
