"""Runs exported steps through JAX's runtime, on Python 3.12 and without TensorFlow."""

import functools
import gzip
import json
import re
import time
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from jax.extend import backend
from numpy.typing import NDArray

from benchmarks.gpu.measurement import Batch, Record


def _mark_aliases(module: str, output_indices: Mapping[int, int]) -> str:
    """Let XLA write each variable's new value into its old buffer, as TensorFlow does."""

    def mark_argument(match: re.Match[str]) -> str:
        index = output_indices.get(int(match[1]))
        return match[0] if index is None else f"{match[0]} {{tf.aliasing_output = {index} : i32}}"

    def mark_signature(match: re.Match[str]) -> str:
        return re.sub(r"%arg(\d+): tensor<[^>]*>", mark_argument, match[0])

    return re.sub(r"func\.func (public )?@main\(.*", mark_signature, module, count=1)


@functools.cache
def _sample_normal(name: str, shape: tuple[int, ...]) -> NDArray:
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)


def _create_array(name: str, description: Record) -> jax.Array:
    shape, value = tuple(description["shape"]), description.get("value")
    if value is None:
        value = description["mean"] + description["std"] * _sample_normal(name, shape)
    with jax.enable_x64():  # step counters are int64
        return jax.device_put(np.full(shape, value, description["dtype"]))


class _Program:
    def __init__(self, path: Path) -> None:
        exported = json.loads(gzip.decompress(path.read_bytes()))
        self.arguments, self.overrides = exported["arguments"], exported["overrides"]
        self._output_indices = {int(i): x for i, x in exported["output_indices"].items()}
        module = _mark_aliases(exported["module"], self._output_indices)
        options, start_time = backend.get_compile_options(1, 1), time.perf_counter()
        self._executable = backend.get_backend().compile_and_load(
            module, jax.devices()[:1], options
        )
        self.compile_seconds = time.perf_counter() - start_time

    def run_batches(self, state: dict[str, jax.Array], batches: Sequence[Batch]) -> float:
        """Call the program on each batch, update `state`, and return the last result."""
        size = len(batches[0])
        arguments = [*batches[0], *(state[name] for name in self.arguments)]
        for batch in batches:
            arguments[:size] = batch
            outputs = self._executable.execute(arguments)
            for argument_index, output_index in self._output_indices.items():
                arguments[argument_index] = outputs[output_index]
        state.update(zip(self.arguments, arguments[size:], strict=True))
        return float(outputs[0])


class JaxTrainer:
    """A `measurement.Trainer` on JAX's default device."""

    def __init__(self, step: _Program, evaluation: _Program) -> None:
        self._step, self._evaluation, self.compile_seconds = step, evaluation, step.compile_seconds
        self._state: dict[str, jax.Array] = {}

    def reset_state(self, learning_rate: float | None, fraction: float) -> None:
        arguments = self._evaluation.arguments | self._step.arguments
        arguments |= self._step.overrides[str(fraction)]
        if learning_rate:
            arguments["learning_rate"] = arguments["learning_rate"] | {"value": learning_rate}
        self._state = {name: _create_array(name, x) for name, x in arguments.items()}
        jax.block_until_ready(self._state)

    def copy_to_device(self, x: NDArray, y: NDArray) -> Batch:
        return [jax.device_put(array.astype(np.int32)) for array in (x, y)]

    def run_steps(self, batches: Sequence[Batch]) -> float:
        return self._step.run_batches(self._state, batches)

    def compute_loss(self, batch: Batch) -> float:
        return self._evaluation.run_batches(self._state, [batch])


def load_trainers(
    directory: Path, workload_names: Sequence[str], optimizer_names: Sequence[str]
) -> dict[str, dict[str, JaxTrainer]]:
    """Compile the programs in `directory` in parallel. Return them by workload and optimizer."""
    keys = [(name, stem) for name in workload_names for stem in (*optimizer_names, "evaluation")]
    paths = [directory / name / f"{stem}.json.gz" for name, stem in keys]
    with ThreadPoolExecutor() as pool:
        programs = dict(zip(keys, pool.map(_Program, paths), strict=True))
    return {
        name: {
            x: JaxTrainer(programs[name, x], programs[name, "evaluation"]) for x in optimizer_names
        }
        for name in workload_names
    }
