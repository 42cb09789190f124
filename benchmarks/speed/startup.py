"""The time and memory of tracing and compiling."""

import functools
import statistics
import time
from collections.abc import Sequence

import attrs

import mslfun
from benchmarks.quality import models
from benchmarks.speed.memory import get_peak_bytes
from benchmarks.speed.steps import ADAM_AND_MSL, warm_up
from benchmarks.speed.workloads import Workload

TRANSFORMER = Workload(functools.partial(models.create_transformer, 32, 64, 3), vocabulary_size=65)
_SMALL_MLP = Workload(functools.partial(models.create_mlp, 20, 32, 32, 3))
_OPTIMIZERS = ADAM_AND_MSL | {"MSLSoap()": mslfun.MSLSoap}


@attrs.frozen
class FitCost:
    cpu_seconds: float
    peak_bytes: int  # the increase in the process's peak memory


def _measure_fit(
    workload: Workload, optimizer_name: str, jit_compile: bool, step_count: int
) -> FitCost:
    initial_bytes = get_peak_bytes()
    model = workload.compile_model(_OPTIMIZERS[optimizer_name](), jit_compile)
    x, y = workload.generate_data(model, step_count)
    start_time = time.process_time()
    model.fit(x, y, workload.batch_size, verbose=0)
    return FitCost(time.process_time() - start_time, get_peak_bytes() - initial_bytes)


def measure_first_steps(
    workload: Workload, jit_settings: Sequence[bool], optimizer_names: Sequence[str]
) -> list[FitCost]:
    """Measure a one-step `fit` for each value of `jit_compile` and each optimizer."""
    warm_up()
    return [_measure_fit(workload, n, jit, 1) for jit in jit_settings for n in optimizer_names]


def time_repeated_fits(round_count: int = 3, step_count: int = 100) -> dict[str, float]:
    """Return the median CPU seconds to fit a new model, excluding each optimizer's first fit."""
    seconds: dict[str, list[float]] = {name: [] for name in _OPTIMIZERS}
    for _ in range(1 + round_count):
        for name, samples in seconds.items():
            samples.append(_measure_fit(_SMALL_MLP, name, False, step_count).cpu_seconds)
    return {name: statistics.median(samples[1:]) for name, samples in seconds.items()}
