"""Aggregation and comparison of run results."""

import math
import statistics
from collections.abc import Iterable, Sequence

from benchmarks.quality.task import Task
from benchmarks.quality.training import RunResult


def get_metric_names(task: Task) -> tuple[str, ...]:
    return ("train", "held_out") if task.metric == "both" else (task.metric,)


def compute_cost(task: Task, run: RunResult, metric: str) -> float:
    """Convert `metric` to a positive cost to minimize; inf if it is missing or not finite."""
    if metric in ("accuracy", "reward"):
        return 1 / run[metric] if run.get(metric, 0) > 0 else math.inf
    value = run.get(metric, math.inf) - (task.loss_offset if metric in ("train", "held_out") else 0)
    return max(value, 1e-30) if math.isfinite(value) else math.inf


def compute_geometric_mean(values: Iterable[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, values)))


def aggregate_costs(task: Task, runs: Sequence[RunResult], metric: str) -> float:
    """Return the median cost over seeds if `task.noisy`, or else the geometric mean."""
    costs = [compute_cost(task, run, metric) for run in runs]
    return statistics.median(costs) if task.noisy else compute_geometric_mean(costs)


def compute_ratio(
    task: Task,
    runs: Sequence[RunResult],
    reference_runs: Sequence[RunResult],
    metric: str | None = None,
) -> float:
    """Divide the cost of `runs` by that of `reference_runs`, on the seeds that both have.

    If `metric` is None, return the largest ratio of the task's metrics. NaN means both failed.
    """
    if metric is None:
        return max(compute_ratio(task, runs, reference_runs, m) for m in get_metric_names(task))
    seed_count = min(len(runs), len(reference_runs))
    reference_cost = aggregate_costs(task, reference_runs[:seed_count], metric)
    return aggregate_costs(task, runs[:seed_count], metric) / reference_cost
