"""Runs each suite of problems, and yields the lines of its Markdown table."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from scipy import optimize

import mslfun
from benchmarks.smooth import solvers
from benchmarks.smooth.bounded import BOUNDED_PROBLEMS
from benchmarks.smooth.classic import PROBLEMS
from benchmarks.smooth.networks import NETWORKS
from benchmarks.smooth.nist import read_regression
from benchmarks.smooth.shared_trace import METHOD, add_gradient, minimize_numpy
from benchmarks.smooth.solvers import MSLFUN, SOLVERS, Recorder

_LARGE_NETWORK_SIZE = 20_000
_MAX_SCIPY_BFGS_SIZE = 5000  # each of its steps multiplies two n × n matrices


def _format_row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _format_header(*cells: str) -> list[str]:
    return ["", _format_row(*cells), "|---" * len(cells) + "|"]


def _count_evaluations(runs: Sequence[Recorder]) -> tuple[list[float], list[str]]:
    """Return each run's evaluations until it nears the least loss of any run, and a row's cells."""
    least = np.nanmin([loss for run in runs for _, loss in run.losses])
    target = least + 1e-6 * abs(least) + 1e-8 * min(1, runs[0].losses[0][1] - least)
    counts = [next((n for n, loss in run.losses if loss <= target), np.inf) for run in runs]
    cells = [
        f"{n if n < np.inf else '–'} ({run.losses[-1][0]})" + "*" * (run.converged is False)
        for n, run in zip(counts, runs, strict=True)
    ]
    return counts, [f"{least:.6g}", *cells]


def _summarize_counts(counts: list[list[float]], *padding: str) -> Iterator[str]:
    table = np.array(counts)
    yield _format_row("solved", *padding, *np.isfinite(table).sum(0))
    masks = (np.isfinite(table[:, 0] + column) for column in table.T)
    medians = (np.median(table[mask, 0] / table[mask, i]) for i, mask in enumerate(masks))
    yield _format_row("median of mslfun ÷ solver", *padding, *(f"{x:.2f}" for x in medians))


def run_classic(names: Sequence[str], solver_names: Sequence[str]) -> Iterator[str]:
    yield from _format_header("problem", "least loss", *solver_names)
    table = []
    for name in names:
        runs = [Recorder() for _ in solver_names]
        for solver_name, recorder in zip(solver_names, runs, strict=True):
            SOLVERS[solver_name](PROBLEMS[name].loss, PROBLEMS[name].start, recorder)
        counts, cells = _count_evaluations(runs)
        table.append(counts)
        yield _format_row(name, *cells)
    yield from _summarize_counts(table, "")


def run_bounded(names: Sequence[str]) -> Iterator[str]:
    """Both solvers call the same NumPy function; L-BFGS-B has 10 pairs and no tolerances."""
    yield from _format_header("problem", "parameters", "active", "least loss", MSLFUN, "L-BFGS-B")
    table = []
    for name in names:
        problem, runs = BOUNDED_PROBLEMS[name](), [Recorder(), Recorder()]
        function, bounds = problem.loss_and_gradient, (problem.lower, problem.upper)
        result = mslfun.minimize(METHOD, function, problem.start, bounds=bounds, jac=True)
        runs[0].record_result(result)
        options = {"bounds": optimize.Bounds(*bounds), "method": "L-BFGS-B", "tol": 0}
        solvers.minimize_with_scipy(function, problem.start, runs[1], **options)
        counts, cells = _count_evaluations(runs)
        table.append(counts)
        x = result.params.numpy()
        yield _format_row(name, len(x), np.sum((x == bounds[0]) | (x == bounds[1])), *cells)
    yield from _summarize_counts(table, "", "", "")


def run_nist(paths: Sequence[Path]) -> Iterator[str]:
    """Every solver has its default settings. A cell is the evaluation count from each start."""
    scipy_methods = "BFGS", "L-BFGS-B"
    yield from _format_header("dataset", MSLFUN, *(f"SciPy {name}" for name in scipy_methods))
    solved_counts, false_count = np.zeros(3, int), 0
    for regression in map(read_regression, paths):
        function = add_gradient(regression.compute_residuals)
        cells = []
        for start in regression.starts:
            result = minimize_numpy(function, start)
            others = [optimize.minimize(function, start, jac=True, method=x) for x in scipy_methods]
            runs = [(result.loss, result.evaluations), *((x.fun, x.nfev) for x in others)]
            is_solved = [regression.is_solved(loss) for loss, _ in runs]
            solved_counts += is_solved
            false_count += result.converged != is_solved[0]
            cells.append([str(n) if regression.is_solved(loss) else "–" for loss, n in runs])
        yield _format_row(regression.name, *map(", ".join, zip(*cells, strict=True)))
    yield _format_row(f"solved, of {2 * len(paths)}", *solved_counts)
    yield _format_row("`converged` is wrong", false_count, "", "")


def run_networks(
    names: Sequence[str], solver_names: Sequence[str], timeout: float, seed: int
) -> Iterator[str]:
    """A cell is a solver's least error within `timeout`, which includes its XLA compilation."""
    tf.function(tf.square, jit_compile=True)(1.0)  # excludes XLA's startup from the first run
    yield from _format_header("network", "weights", *solver_names, "time ratio", "error ratio")
    for name in names:
        network, curves = NETWORKS[name], {}
        start = network.init_params(seed)
        for solver_name in solver_names:
            if solver_name != "SciPy BFGS" or len(start) <= _MAX_SCIPY_BFGS_SIZE:
                recorder = Recorder(timeout * (2 if len(start) > _LARGE_NETWORK_SIZE else 1))
                SOLVERS[solver_name](network.compute_loss, start, recorder, jit=True)
                iterates = [(0, start), *recorder.iterates]
                curves[solver_name] = [(network.compute_error(x), t) for t, x in iterates]
        target, baseline_time = min(min(curves[key]) for key in curves if key != MSLFUN)
        match_time = next((t for error, t in curves[MSLFUN] if error <= target), np.inf)
        time_ratio = match_time / baseline_time if baseline_time else np.inf
        errors = [f"{min(curves[key])[0]:.1e}" if key in curves else "–" for key in solver_names]
        ratios = (f"{x:.2g}" for x in (time_ratio, min(curves[MSLFUN])[0] / target))
        yield _format_row(name + " (held out)" * network.is_held_out, len(start), *errors, *ratios)
