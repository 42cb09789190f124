"""Groups parameter tensors, because each group costs ops and compile time.

A direction's state is stored per group, so the grouping is part of the saved-state format.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from mslfun import extend
from mslfun.extend import Direction, Granularity

_MAX_CONCATENATED_SIZE = 2**15


def _get_granularity(direction: Direction, shape: tf.TensorShape) -> Granularity:
    """A subclass does not inherit ELEMENTWISE if it overrides how the direction is computed."""
    granularity = extend.get_traits(direction).granularity
    granularity = granularity(shape) if callable(granularity) else granularity
    declaring_class = extend.get_traits.find_implementing_class(direction)
    functions = extend.init_direction_state, extend.compute_direction, extend.update_direction_state
    is_overridden = not all(
        issubclass(declaring_class, function.find_implementing_class(direction))
        for function in functions
    )
    is_invalid = is_overridden and granularity is Granularity.ELEMENTWISE
    return Granularity.PER_TENSOR if is_invalid else granularity


class Layout:
    """Converts between parameter tensors and parameter groups.

    Attributes:
        groups: for each group, the indices of its tensors, called its members.
    """

    def __init__(self, direction: Direction, params: Sequence[tf.Tensor]) -> None:
        self.shapes = [tf.TensorShape(x.shape) for x in params]
        self.dtypes = [tf.as_dtype(x.dtype) for x in params]
        self._granularities = [_get_granularity(direction, shape) for shape in self.shapes]
        groups: dict[object, list[int]] = {}
        for index in range(len(params)):
            groups.setdefault(self._get_group_key(index), []).append(index)
        self.groups = list(groups.values())

    def _get_group_key(self, index: int) -> object:
        shape, dtype_name = self.shapes[index], self.dtypes[index].name
        match self._granularities[index]:
            case Granularity.GLOBAL:
                return Granularity.GLOBAL
            case Granularity.STACKED:
                return dtype_name, *shape
            case Granularity.ELEMENTWISE if shape.num_elements() <= _MAX_CONCATENATED_SIZE:
                return dtype_name
        return index

    def get_granularity(self, members: list[int]) -> Granularity:
        return self._granularities[members[0]]

    def count_elements(self, members: list[int]) -> int:
        return sum(self.shapes[i].num_elements() for i in members)

    def is_joined(self, members: list[int]) -> bool:
        """Whether the group is a new tensor, as opposed to its only member in its own shape."""
        is_reshaped = self.get_granularity(members) in (Granularity.GLOBAL, Granularity.STACKED)
        return is_reshaped or len(members) > 1

    def join(
        self, members: list[int], tensors: Sequence[tf.Tensor] | Mapping[int, tf.Tensor]
    ) -> tf.Tensor:
        """Return one group, made of `tensors[i]` for each of its members."""
        if not self.is_joined(members):
            return tensors[members[0]]
        if self.get_granularity(members) is Granularity.STACKED:
            return tf.stack([tensors[i] for i in members])
        flat_shape = tf.constant([-1])
        dtype = max((self.dtypes[i] for i in members), key=lambda dtype: dtype.size)
        parts = [tf.cast(tensors[i], dtype) for i in members]
        return tf.concat([x if x.shape.rank == 1 else tf.reshape(x, flat_shape) for x in parts], 0)

    def split(self, members: list[int], group: tf.Tensor) -> dict[int, tf.Tensor]:
        """Invert `join`, and return the tensors by index."""
        if not self.is_joined(members):
            return {members[0]: group}
        if self.get_granularity(members) is Granularity.STACKED:
            return dict(zip(members, tf.unstack(group), strict=True))
        parts = tf.split(group, [self.shapes[i].num_elements() for i in members])
        return {
            i: tf.cast(
                x if self.shapes[i].rank == 1 else tf.reshape(x, self.shapes[i]), self.dtypes[i]
            )
            for i, x in zip(members, parts, strict=True)
        }

    def broadcast(self, members: list[int], values: Sequence[float]) -> np.ndarray:
        """Expand one value per member to an array that broadcasts against a joined group."""
        if self.get_granularity(members) is Granularity.STACKED:
            return np.reshape(values, [-1] + [1] * self.shapes[members[0]].rank)
        return np.repeat(values, [self.shapes[i].num_elements() for i in members])

    def pack(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [self.join(members, tensors) for members in self.groups]

    def unpack(self, groups: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        tensors: dict[int, tf.Tensor] = {}
        for members, group in zip(self.groups, groups, strict=True):
            tensors |= self.split(members, group)
        return [tensors[i] for i in range(len(self.shapes))]
