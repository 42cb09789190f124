"""Time mslfun against Keras's Adam and optax. Requires an otherwise idle machine."""

import argparse
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.quality.markdown import format_table
from benchmarks.speed import memory, solver, startup, steps
from benchmarks.speed.interfaces import INTERFACES
from benchmarks.speed.workloads import TENFOLD_PAIRS, WORKLOADS

_INTERFACE_WORKLOADS = ["small_mlp", "cnn", "wide_mlp"]
_JIT_SETTINGS = (False, True)


def _run_in_subprocess(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` in a new process, so that measurements share no heap or cache."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _benchmark_fit(options: argparse.Namespace) -> str:
    rows, ratios = [], []
    for name in options.models or WORKLOADS:
        row = [name + " *" * WORKLOADS[name].held_out]
        for jit_compile in _JIT_SETTINGS:
            arguments = [WORKLOADS[name]], jit_compile, options.rounds
            adam, msl = _run_in_subprocess(steps.time_adam_and_msl, *arguments)
            ratios.append(msl.compute_ratio(adam))
            first_steps = f"{adam.first_step_seconds:.1f}, {msl.first_step_seconds:.1f}"
            row += [f"{adam.step_seconds * 1e3:.3g}", f"{ratios[-1]:.2f}", first_steps]
        rows.append(row)
    columns = ["Adam, ms", "ratio", "first step, s"]
    header = ["model", *columns, *(f"XLA: {column}" for column in columns)]
    summary = f"Geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}."
    return f"{format_table('`fit`: MSLAdam() ÷ Adam()', header, rows)}\n\n{summary}"


def _benchmark_interfaces(options: argparse.Namespace) -> str:
    def measure_cells(name: str, interface: str) -> list[str]:
        ratios = (
            _run_in_subprocess(steps.compare_optimizers, name, interface, jit, options.rounds)
            for jit in _JIT_SETTINGS
        )
        return [f"{graph:.2f} / {xla:.2f}" for graph, xla in zip(*ratios, strict=True)]

    rows = [
        [name, interface, *measure_cells(name, interface)]
        for name in options.models or _INTERFACE_WORKLOADS
        for interface in INTERFACES
    ]
    header = ["model", "interface", *steps.COMPARISONS]
    return format_table("Step time by optimizer and interface, without / with XLA", header, rows)


def _benchmark_minimize(options: argparse.Namespace) -> str:
    header = ["problem", "steps", "optax, µs per evaluation", "ratio"]
    rows = _run_in_subprocess(solver.compare_with_optax, options.rounds)
    return format_table("`compile_minimize` with XLA ÷ optax", header, rows)


def _benchmark_tenfold(options: argparse.Namespace) -> str:
    rows = []
    for dimension, pair in TENFOLD_PAIRS.items():
        timings = _run_in_subprocess(steps.time_adam_and_msl, pair, False, options.rounds)
        for index, name in enumerate(steps.ADAM_AND_MSL):
            small, large = timings[index::2]
            small_bytes, large_bytes = (
                _run_in_subprocess(memory.measure_peak_bytes, workload, name, False)
                for workload in pair
            )
            first_step_ratio = large.first_step_seconds / small.first_step_seconds
            ratios = large.compute_ratio(small), first_step_ratio, large_bytes / small_bytes
            rows.append([dimension, name, *(f"{ratio:.1f}" for ratio in ratios)])
    header = ["dimension", "optimizer", "step", "first step", "memory"]
    return format_table("Cost ratio at ten times the size", header, rows)


def _benchmark_growth(options: argparse.Namespace) -> str:
    workload = WORKLOADS["huge_mlp"]
    weight_bytes = 4 * _run_in_subprocess(memory.count_weights, workload)

    def measure_extra_copies(jit_compile: bool) -> str:
        adam_bytes, msl_bytes = (
            _run_in_subprocess(memory.measure_peak_bytes, workload, name, jit_compile)
            for name in steps.ADAM_AND_MSL
        )
        return f"{(msl_bytes - adam_bytes) / weight_bytes:.1f}"

    epochs = _run_in_subprocess(memory.measure_long_run)
    (early_seconds, early_bytes), (late_seconds, late_bytes) = epochs[1], epochs[-1]
    time_ratio = late_seconds / early_seconds
    rows = [
        ["peak memory above Adam's, in copies of 5e7 weights", measure_extra_copies(False)],
        ["the same with XLA", measure_extra_copies(True)],
        ["time of steps 90,000 to 100,000 ÷ steps 10,000 to 20,000", f"{time_ratio:.2f}"],
        ["growth of peak memory between them, MB", f"{(late_bytes - early_bytes) / 1e6:.0f}"],
    ]
    return format_table("Memory and long runs", ["measure", "value"], rows)


def _benchmark_startup(options: argparse.Namespace) -> str:
    rows = []

    def add_row(measure: str, name: str, adam: float, msl: float, digits: int = 1) -> None:
        rows.append([measure, name, *(f"{x:.{digits}f}" for x in (adam, msl)), f"{msl / adam:.2f}"])

    # Peak memory is per process, so each optimizer runs in a separate one.
    names = "Adam()", "MSLSoap()"
    (adam,), (soap,) = (
        _run_in_subprocess(startup.measure_first_steps, WORKLOADS["500_variables"], [False], [name])
        for name in names
    )
    add_row("500 variables: first step, s", "MSLSoap()", adam.cpu_seconds, soap.cpu_seconds)
    megabytes = adam.peak_bytes / 1e6, soap.peak_bytes / 1e6
    add_row("500 variables: peak memory, MB", "MSLSoap()", *megabytes, digits=0)
    costs = _run_in_subprocess(
        startup.measure_first_steps, startup.TRANSFORMER, _JIT_SETTINGS, names
    )
    for jit_compile, adam, soap in zip(_JIT_SETTINGS, costs[::2], costs[1::2], strict=True):
        measure = f"transformer: first step{' with XLA' * jit_compile}, s"
        add_row(measure, "MSLSoap()", adam.cpu_seconds, soap.cpu_seconds)
    seconds = _run_in_subprocess(startup.time_repeated_fits)
    for name in "MSLAdam()", "MSLSoap()":
        add_row("a new small model's fit, s", name, seconds["Adam()"], seconds[name], digits=2)
    header = ["measure", "optimizer", "Adam()", "MSL", "ratio"]
    return format_table("Tracing and compiling, in CPU seconds", header, rows)


BENCHMARKS = {
    "fit": _benchmark_fit,
    "interfaces": _benchmark_interfaces,
    "minimize": _benchmark_minimize,
    "tenfold": _benchmark_tenfold,
    "growth": _benchmark_growth,
    "start": _benchmark_startup,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS), help="default: all")
    add("--models", nargs="+", choices=WORKLOADS, help="default: all for fit, three for interfaces")
    add("--rounds", type=int, default=7, help="timed repetitions of each measurement")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1. Received: --rounds={options.rounds}")
    for name in options.parts:
        print(BENCHMARKS[name](options), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
