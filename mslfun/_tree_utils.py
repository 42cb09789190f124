"""Utilities for tensors and nests of tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

Nest = Any
"""Tensors in any structure that `tf.nest` supports: lists, tuples, dicts and attrs records."""


def cast_like(value: object, reference: tf.Tensor) -> tf.Tensor:
    """Convert `value` to the dtype of `reference`, without rounding a float through float32."""
    if tf.is_tensor(value):
        return tf.cast(value, reference.dtype)
    return tf.convert_to_tensor(value, reference.dtype)


def get_epsilon(x: tf.Tensor) -> float:
    """Return the machine epsilon of the dtype of `x`."""
    return float(np.finfo(x.dtype.name).eps)


def dot(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(a * b)


def sum_trees[N](trees: Sequence[N], reference: tf.Tensor) -> N:
    """Add nests of one structure leaf by leaf, in the dtype of `reference`."""
    return tf.nest.map_structure(
        lambda *leaves: tf.add_n([cast_like(leaf, reference) for leaf in leaves]), *trees
    )


def tree_where[N](condition: tf.Tensor, if_true: N, if_false: N) -> N:
    """Select one of two nests of equal shapes by a scalar `condition`."""
    # The v1 op forwards the selected buffer, whereas `tf.where` copies it.
    return tf.nest.map_structure(
        lambda a, b: a if a is b else tf.compat.v1.where(condition, a, b), if_true, if_false
    )


def pack_vector(nest: Nest, dtype: tf.DType) -> tf.Tensor:
    """Concatenate a nest of small tensors into one vector, which has at least one element."""
    leaves = [tf.cast(x, dtype) for x in tf.nest.flatten(nest)] or [tf.zeros((), dtype)]
    if any(x.shape.rank for x in leaves):
        return tf.concat([tf.reshape(x, [-1]) for x in leaves], 0)
    return tf.stack(leaves)


def unpack_vector[N](vector: tf.Tensor, template: N) -> N:
    """Invert `pack_vector`, given a `template` with the same structure, shapes and dtypes."""
    leaves = tf.nest.flatten(template)
    parts = tf.unstack(vector)
    if any(x.shape.rank for x in leaves):
        parts = tf.split(vector, [x.shape.num_elements() for x in leaves])
        parts = [tf.reshape(part, x.shape) for part, x in zip(parts, leaves, strict=True)]
    pairs = zip(parts, leaves, strict=False)
    return tf.nest.pack_sequence_as(template, [cast_like(part, x) for part, x in pairs])


def get_children(nest: Nest) -> dict[str, Nest]:
    """Return the top-level items of `nest` by name, in the order of `tf.nest.flatten`."""
    if attrs.has(type(nest)):
        return attrs.asdict(nest, recurse=False)
    if isinstance(nest, Mapping):
        return {str(key): nest[key] for key in sorted(nest)}
    return dict(zip(getattr(nest, "_fields", map(str, range(len(nest)))), nest, strict=True))


def _list_paths(nest: Nest) -> list[tuple[str, ...]]:
    if not tf.nest.is_nested(nest):
        return [()]
    return [(key, *path) for key, item in get_children(nest).items() for path in _list_paths(item)]


def flatten_with_paths(nest: Nest) -> dict[str, tf.Tensor]:
    """Map the dotted path of each leaf to that leaf, in the order of `tf.nest.flatten`."""
    return dict(zip(map(".".join, _list_paths(nest)), tf.nest.flatten(nest), strict=True))
