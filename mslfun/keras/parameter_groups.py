"""Converts an optimizer's weights to the `ParameterGroup`s that `run_step` takes, and back."""

from collections.abc import Sequence

import tensorflow as tf

from mslfun._engine.groups import ParameterGroup
from mslfun._engine.xla import should_compile
from mslfun._tree_utils import cast_like
from mslfun.keras import _compat
from mslfun.keras.distribution import get_copies


class WeightGroups:
    """The parameter groups that contain the weights at `indices` in `optimizer`'s weight list.

    A group's members are the indices of the weights that it joins into one tensor. A member that
    is not in `indices` gets a gradient of 0, and is not assigned.
    """

    def __init__(self, optimizer: _compat.Optimizer, indices: Sequence[int]) -> None:
        self._optimizer, self._variables = optimizer, optimizer.updater.variables
        self._layout, self._indices = self._variables.layout, dict.fromkeys(indices)
        groups = enumerate(self._layout.groups)
        self._groups = {index: members for index, members in groups if {*members} & {*indices}}
        self.weights = [self._variables.weights[i] for i in indices]
        self.device_count = len(get_copies(self.weights[0]))
        self._jit_mode = optimizer.jit_update
        if self._jit_mode == "auto" and (tf.executing_eagerly() or not _compat.is_xla_allowed()):
            self._jit_mode = False

    def _get_device_variable(self, index: int, device_index: int) -> tf.Variable:
        return get_copies(self._variables.weights[index])[device_index]

    def _join_gradients(self, members: list[int], gradients: list[tf.Tensor]) -> tf.Tensor:
        layout, unselected = self._layout, (i for i in members if i not in self._indices)
        zeros = {i: tf.zeros(layout.shapes[i], layout.dtypes[i]) for i in unselected}
        return layout.join(members, dict(zip(self._indices, gradients, strict=True)) | zeros)

    def _mask_weight_decay(
        self, members: list[int], weight_decay: tf.Tensor | None
    ) -> tf.Tensor | None:
        mask = [self._optimizer.uses_weight_decay(self._variables.weights[i]) for i in members]
        if all(mask) or not any(mask):
            return weight_decay if all(mask) else None
        return weight_decay * cast_like(
            tf.constant(self._layout.broadcast(members, mask)), weight_decay
        )

    def read_groups(
        self,
        raw_gradients: list[tf.Tensor],
        clipped_gradients: list[tf.Tensor],
        weight_decay: tf.Tensor | None,
        device_index: int,
    ) -> list[ParameterGroup]:
        """Return the groups on one device. `clipped_gradients` is empty if nothing clips them."""
        layout, groups = self._layout, []
        for index, members in self._groups.items():
            params = self._get_device_variable(members[0], device_index)
            state = self._variables.memory[index]
            # A tf.distribute variable cannot be an argument of an XLA function that models share.
            is_local = not hasattr(params, "distribute_strategy")
            with tf.device(device_name := params.device if is_local else ""):
                if layout.is_joined(members):
                    values = {
                        i: self._get_device_variable(i, device_index).value() for i in members
                    }
                    params = layout.join(members, values)
                group = ParameterGroup(
                    params,
                    self._join_gradients(members, raw_gradients),
                    tf.nest.map_structure(lambda v: get_copies(v)[device_index], state),
                    layout.get_granularity(members),
                    self._join_gradients(members, clipped_gradients) if clipped_gradients else None,
                    self._mask_weight_decay(members, weight_decay),
                    device_name,
                    is_local and should_compile(layout, members, self._jit_mode),
                )
            groups.append(group)
        return groups

    def write_weights(self, values: Sequence[tf.Tensor], device_index: int) -> None:
        """Assign one value per group on one device. `()` marks a group that is already updated."""
        for members, value in zip(self._groups.values(), values, strict=True):
            for i, x in self._layout.split(members, value).items() if tf.is_tensor(value) else ():
                if i in self._indices:
                    self._get_device_variable(i, device_index).assign(x, read_value=False)
