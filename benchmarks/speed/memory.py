"""Peak memory, and the growth of time and memory in a long run. Use one process per call."""

import resource
import time

import keras

import mslfun
from benchmarks.speed.interfaces import create_fit_timer, create_repeated_dataset
from benchmarks.speed.steps import ADAM_AND_MSL, warm_up
from benchmarks.speed.workloads import WORKLOADS, Workload


def get_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux reports KiB


def count_weights(workload: Workload) -> int:
    return workload.create_model().count_params()


def measure_peak_bytes(workload: Workload, optimizer_name: str, jit_compile: bool) -> int:
    """Return the increase in peak memory from creating the model and taking its first steps."""
    warm_up()
    initial_bytes = get_peak_bytes()
    model = workload.compile_model(ADAM_AND_MSL[optimizer_name](), jit_compile)
    create_fit_timer(workload, model)(5)
    return get_peak_bytes() - initial_bytes


def measure_long_run(
    epoch_count: int = 10, steps_per_epoch: int = 10_000
) -> list[tuple[float, int]]:
    """Return the duration in seconds and the peak memory in bytes of each epoch of one `fit`."""
    workload, start_times, epochs = WORKLOADS["small_mlp"], [], []
    model = workload.compile_model(mslfun.MSLAdam(), jit_compile=True)
    model.steps_per_execution = 100
    recorder = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: start_times.append(time.perf_counter()),
        on_epoch_end=lambda epoch, logs: epochs.append(
            (time.perf_counter() - start_times[-1], get_peak_bytes())
        ),
    )
    model.fit(
        create_repeated_dataset(workload, model),
        epochs=epoch_count,
        steps_per_epoch=steps_per_epoch,
        callbacks=[recorder],
        verbose=0,
    )
    return epochs
