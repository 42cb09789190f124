"""Holds a nest of tensors in variables, so that a checkpoint can save it."""

import functools

import numpy as np
import tensorflow as tf

from mslfun import _migration
from mslfun._checkpoint import Arrays, CheckpointNode
from mslfun._tree_utils import Nest, flatten_with_paths, get_children
from mslfun.extend.types import State


def _list_subnests(nest: Nest, prefix: str = "") -> dict[str, Nest]:
    """Return `nest` and everything in it, down to each `State`, by the prefix of its leaves."""
    subnests = {prefix: nest}
    if tf.nest.is_nested(nest) and not isinstance(nest, State):
        for name, child in get_children(nest).items():
            subnests |= _list_subnests(child, f"{prefix}{name}.")
    return subnests


class Variables(tf.Module):
    """A nest of tensors, such as `(params, state)`, held in variables and saved by name.

    A `tf.train.Checkpoint` does not look inside records, so a `State` needs this to be saved.
    Restoring raises `ValueError` if the saved `State` is of another method or other parameters.

    Args:
        nest: the initial values, which fix the structure, shapes and dtypes.

    >>> variables = mslfun.Variables({"x": tf.ones(())})
    >>> variables.assign({"x": 2.0})
    >>> float(variables.read()["x"])
    2.0
    """

    def __init__(self, nest: Nest) -> None:
        super().__init__()
        held = {k: tf.Variable(x, trainable=False) for k, x in flatten_with_paths(nest).items()}
        self.held = held
        # Closed over, because a tf.Module would turn its lists and dicts into other types.
        packed = tf.nest.pack_sequence_as(nest, list(held.values()))
        self._get_nest = lambda: packed
        prefixes = tuple(k for k, x in _list_subnests(packed).items() if isinstance(x, State))
        node = CheckpointNode(
            lambda: {k: x.numpy() for k, x in held.items() if k.startswith(prefixes)},
            self._restore_states,
            functools.partial(self._restore_states, is_format_1=True),
            lambda name: name.startswith(prefixes),
            {name: x for name, x in held.items() if not name.startswith(prefixes)},
        )
        self._get_checkpoint_node = lambda: node

    def read(self) -> Nest:
        """Return the nest, as tensors."""
        return tf.nest.map_structure(tf.convert_to_tensor, self._get_nest())

    def assign(self, nest: Nest) -> None:
        """Assign the values of `nest`, which must have the structure of the initial one."""
        tf.nest.map_structure(lambda variable, x: variable.assign(x), self._get_nest(), nest)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: object) -> Nest:
        children = super()._trackable_children(save_type, **kwargs)
        return children | (
            {"held": self._get_checkpoint_node()} if save_type == "checkpoint" else {}
        )

    def _restore_states(self, saved: Arrays, is_format_1: bool = False) -> None:
        subnests = _list_subnests(self._get_nest())
        for prefix, state in subnests.items():
            if isinstance(state, State):
                arrays = _migration.select_arrays(saved, prefix)
                if is_format_1:
                    initial = tf.nest.map_structure(tf.convert_to_tensor, state)
                    arrays = _migration.migrate_functional_state(arrays, initial, subnests.values())
                _migration.check_shapes(arrays, variables := flatten_with_paths(state))
                for name, variable in variables.items():
                    variable.assign(np.asarray(arrays[name], variable.dtype.as_numpy_dtype))
