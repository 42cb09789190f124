"""Runs a function on each parameter group, on its device, and with XLA if the group is large."""

import functools
import platform
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import tensorflow as tf

from mslfun._engine.groups import ParameterGroup
from mslfun._engine.layout import Layout
from mslfun._tree_utils import Nest
from mslfun.extend import Granularity

JitMode = bool | Literal["auto"]
type TracedFunction = tf.types.experimental.PolymorphicFunction

_MIN_COMPILED_SIZE = 2**16  # from this size on, fusing the update saves over a tenth of a step
# XLA never frees a compiled function, and a process crashes after a few thousand. So all models
# share them, and any further update runs uncompiled.
_MAX_COMPILED_FUNCTIONS = 64
_compiled_functions: dict[tuple[str, bytes], Callable[..., Nest]] = {}


def trace_function(
    function: Callable[..., Nest], jit_compile: bool | None = None
) -> TracedFunction:
    """Return `function` as a `tf.function` without AutoGraph."""
    # The partial is a new object, which avoids TensorFlow's warning about frequent retracing.
    return tf.function(functools.partial(function), autograph=False, jit_compile=jit_compile)


def should_compile(layout: Layout, members: list[int], mode: JitMode) -> bool:
    """Whether XLA compiles a group's update. Only an elementwise update gains from fusion."""
    if mode == "auto":
        has_apple_gpu = platform.system() == "Darwin" and tf.config.list_physical_devices("GPU")
        has_xla = tf.test.is_built_with_xla() and not has_apple_gpu
        mode = has_xla and layout.count_elements(members) >= _MIN_COMPILED_SIZE
    return mode and layout.get_granularity(members) is Granularity.ELEMENTWISE


def _find_compiled(function: TracedFunction, *args: Nest) -> Callable[..., Nest] | None:
    """Return the process's one copy of this trace, or None if it is new and the cache is full."""
    trace = function.get_concrete_function(*args)
    if trace.captured_inputs:
        return trace
    graph = trace.graph.as_graph_def().SerializeToString(deterministic=True)
    key = str((trace.structured_input_signature, trace.structured_outputs)), graph
    if len(_compiled_functions) < _MAX_COMPILED_FUNCTIONS:
        _compiled_functions.setdefault(key, trace)
    return _compiled_functions.get(key)


def map_groups[R](
    function: Callable[..., R], groups: Sequence[ParameterGroup], *columns: Iterable[Nest]
) -> list[R]:
    """Call `function(group, *row)` for each group, where `row` has one item of each column.

    `function` must receive all its tensors as arguments, so that models can share its compilation.
    """
    compiled = trace_function(function, jit_compile=True)

    def run(group: ParameterGroup, *row: Nest) -> R:
        with tf.device(group.device):
            use_xla = group.jit_compile and not tf.executing_eagerly()
            return ((use_xla and _find_compiled(compiled, group, *row)) or function)(group, *row)

    return [run(*row) for row in zip(groups, *columns, strict=False)]
