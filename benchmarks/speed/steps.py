"""Step time relative to Keras's built-in optimizers."""

import keras

import mslfun
from benchmarks.speed.interfaces import INTERFACES, create_fit_timer, create_forward_timer
from benchmarks.speed.timing import Timing, time_interleaved
from benchmarks.speed.workloads import WORKLOADS, Workload

ADAM_AND_MSL = {"Adam()": keras.optimizers.Adam, "MSLAdam()": mslfun.MSLAdam}
COMPARISONS = ("MSLAdam() ÷ Adam", "MSLSGDM() ÷ SGD", "MSLSoap() ÷ Adam", "paper ÷ (Adam + trials)")


def warm_up() -> None:
    """Trace one step, so that later measurements exclude TensorFlow's lazy imports."""
    workload = WORKLOADS["linear"]
    create_fit_timer(workload, workload.compile_model("adam", jit_compile=True))(1)


def time_adam_and_msl(
    workloads: list[Workload], jit_compile: bool, round_count: int
) -> list[Timing]:
    """Return the `fit` timings of `Adam()` and then `MSLAdam()`, for each workload."""
    warm_up()
    timers = [
        create_fit_timer(workload, workload.compile_model(optimizer_class(), jit_compile))
        for workload in workloads
        for optimizer_class in ADAM_AND_MSL.values()
    ]
    return time_interleaved(timers, round_count)


def compare_optimizers(
    workload_name: str, interface: str, jit_compile: bool, round_count: int
) -> list[float]:
    """Return the step time ratio for each of `COMPARISONS`."""
    workload = WORKLOADS[workload_name]
    optimizers = [
        keras.optimizers.Adam(),
        keras.optimizers.SGD(1e-3, 0.9),
        mslfun.MSLAdam(),
        mslfun.MSLSGDM(),
        mslfun.MSLSoap(),
        mslfun.MSLOptimizer(mslfun.paper.msl_adam(500)),
    ]
    models = [workload.compile_model(optimizer, jit_compile) for optimizer in optimizers]
    timers = [INTERFACES[interface](workload, model) for model in models]
    timers.append(create_forward_timer(workload, models[0]))
    adam, sgd, msl_adam, msl_sgdm, msl_soap, paper, forward = time_interleaved(timers, round_count)
    return [
        msl_adam.compute_ratio(adam),
        msl_sgdm.compute_ratio(sgd),
        msl_soap.compute_ratio(adam),
        paper.compute_ratio(adam, forward),
    ]
