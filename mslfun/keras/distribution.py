"""Variable access and synchronization under any `tf.distribute` strategy, or the default one."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import keras
import tensorflow as tf

from mslfun._tree_utils import Nest
from mslfun.keras._compat import get_tf_variable

Variable: TypeAlias = keras.Variable | tf.Variable  # noqa: UP040 (`isinstance` needs the union)

type Snapshot = dict[int, list[tuple[tf.Variable, tf.Tensor]]]
"""Maps a variable's key to each device's copy of it and the value of that copy."""


def get_key(variable: Variable) -> int:
    return id(get_tf_variable(variable))


def is_tpu(strategy: tf.distribute.Strategy) -> bool:
    """On a TPU, one trace serves all replicas and accesses one copy of each variable."""
    return isinstance(strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy)


def get_copies(variable: Variable) -> tuple[tf.Variable, ...]:
    """Return the component of `variable` on each local device."""
    variable = get_tf_variable(variable)
    is_distributed = isinstance(variable, tf.distribute.DistributedValues)
    if is_distributed and not is_tpu(variable.distribute_strategy):
        return variable.values
    return (variable,)


def read_variable(variable: Variable) -> tf.Tensor:
    return get_copies(variable)[0].read_value()


def assign_variable(variable: Variable, value: tf.Tensor) -> None:
    for copy in get_copies(variable):
        copy.assign(value, read_value=False)


def take_snapshot(variables: Iterable[Variable]) -> Snapshot:
    return {get_key(v): [(copy, copy.read_value()) for copy in get_copies(v)] for v in variables}


def restore_snapshot(snapshot: Snapshot) -> None:
    for pairs in snapshot.values():
        for copy, value in pairs:
            copy.assign(value, read_value=False)


def merge_call[R](function: Callable[..., R], *args: object) -> R:
    """Wait for all replicas, then call `function` once with per-replica arguments."""
    if tf.distribute.in_cross_replica_context():
        return function(*args)
    return tf.distribute.get_replica_context().merge_call(lambda _, *args: function(*args), args)


def get_replica_index() -> int:
    context = tf.distribute.get_replica_context()
    if context is None or not tf.distribute.has_strategy() or is_tpu(context.strategy):
        return 0
    return int(tf.get_static_value(context.replica_id_in_sync_group) or 0)


def sum_over_replicas[R](values: R) -> R:
    if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
        return values
    return tf.distribute.get_replica_context().all_reduce("SUM", values)


def get_local_values(value: Nest) -> tuple[Nest, ...]:
    """Split a nest of per-replica values into one nest for each local replica."""
    return tf.distribute.get_strategy().experimental_local_results(value)
