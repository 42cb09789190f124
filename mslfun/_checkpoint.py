"""A node of a `tf.train.Checkpoint` whose arrays are known by name and checked when restored.

TensorFlow restores variables one by one and ignores those that do not match, so state that is
checked or migrated as a whole needs the `Trackable` protocol.
"""

import functools
import io
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

type Arrays = dict[str, NDArray]


class _Receiver(tf.train.experimental.PythonState):
    """Passes one saved variable, of any shape and dtype, to `on_restore`."""

    def __init__(self, on_restore: Callable[[NDArray], None]) -> None:
        self._on_restore = on_restore

    def serialize(self) -> str:
        return ""

    def deserialize(self, value: NDArray) -> None:
        self._on_restore(np.asarray(value))


class CheckpointNode(tf.Module):
    """Saves `get_state()`, and passes the restored arrays to `set_state`.

    Args:
        set_format_1_state: receives the node's children, which is how format 1 stored the state.
        is_state: whether the child of this name belongs to the state.
        children: variables that are saved as usual.
    """

    def __init__(
        self,
        get_state: Callable[[], Arrays],
        set_state: Callable[[Arrays], None],
        set_format_1_state: Callable[[Arrays], None],
        is_state: Callable[[str], bool] = lambda name: True,
        children: Mapping[str, tf.Variable] | None = None,
    ) -> None:
        super().__init__()
        self._get_state, self._set_state = get_state, set_state
        self._set_format_1_state, self._is_state = set_format_1_state, is_state
        # Not assigned as attributes, which a tf.Module would track as children.
        self.__dict__.update(_children=dict(children or {}), _received={}, _receivers=[])

    def _trackable_children(self, *args: object, **kwargs: object) -> dict[str, tf.Variable]:
        return dict(self._children)

    def _lookup_dependency(self, name: str, *args: object) -> object:
        if not self._is_state(name):
            return self._children.get(name)
        self._received[name] = None
        self._receivers.append(_Receiver(functools.partial(self._receive, name)))
        return self._receivers[-1]  # TensorFlow keeps only a weak reference

    def _receive(self, name: str, value: NDArray) -> None:
        """TensorFlow looks up every child before it restores the first."""
        self._received[name] = value
        if all(value is not None for value in self._received.values()):
            self._set_format_1_state({key: self._received.pop(key) for key in [*self._received]})

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        def encode() -> NDArray:
            np.savez(buffer := io.BytesIO(), allow_pickle=False, **self._get_state())
            return np.frombuffer(buffer.getbuffer(), np.uint8)

        return {"npz": tf.numpy_function(encode, [], tf.uint8)}

    def _restore_from_tensors(self, tensors: dict[str, tf.Tensor]) -> None:
        def decode(content: NDArray) -> None:
            self._set_state(dict(np.load(io.BytesIO(content))))

        tf.numpy_function(decode, [tensors["npz"]], [])

    def _copy_trackable_to_cpu(self, object_map: dict[object, tf.Module]) -> None:
        """Take the snapshot that an asynchronous checkpoint writes."""
        snapshot = self._get_state()
        copy = object_map.setdefault(self, CheckpointNode(dict, self._set_state, self._set_state))
        copy._get_state = lambda: snapshot
