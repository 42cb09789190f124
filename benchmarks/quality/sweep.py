"""Grid search for a baseline's learning rate. Grid index k is the rate 10^(k/2)."""

import math
from collections.abc import Callable

from benchmarks.quality.scores import aggregate_costs, get_metric_names
from benchmarks.quality.task import Task
from benchmarks.quality.training import RunResult

MAX_INDEX_DISTANCE = 16  # from the initial rate
NOISY_SEED_COUNT = 4


def _index_to_rate(index: int) -> float:
    return float(f"{10 ** (index / 2):.3g}")


def _compute_relative_costs(task: Task, grid: dict[int, list[RunResult]]) -> dict[int, float]:
    """Return for each index the maximum over metrics of its cost ÷ the grid's lowest cost."""
    metrics = get_metric_names(task)
    if task.metric == "steps" and not any("steps" in runs[0] for runs in grid.values()):
        metrics = ("train",)
    costs = {k: [aggregate_costs(task, runs, name) for name in metrics] for k, runs in grid.items()}
    minima = [min(column) for column in zip(*costs.values(), strict=True)]
    return {
        k: max(c / minimum if c < math.inf else c for c, minimum in zip(row, minima, strict=True))
        for k, row in costs.items()
    }


def find_best_rate(
    task: Task, get_run: Callable[[float, int], RunResult], initial_rate: float
) -> float:
    """Return the best rate of a grid that is extended until its best rate is an interior point.

    The grid starts with five rates around `initial_rate`, or three if the task is costly or noisy.
    Each rate runs on seed 0, or on the first `NOISY_SEED_COUNT` seeds if `task.noisy`.
    """

    def get_runs(index: int) -> list[RunResult]:
        seeds = range(NOISY_SEED_COUNT if task.noisy else 1)
        return [get_run(_index_to_rate(index), seed) for seed in seeds]

    center, radius = round(2 * math.log10(initial_rate)), 1 if task.costly or task.noisy else 2
    grid = {k: get_runs(k) for k in range(center - radius, center + radius + 1)}
    while True:
        costs = _compute_relative_costs(task, grid)
        best_index = min(grid, key=lambda k: (costs[k], abs(k - center)))
        if best_index == min(grid) or costs[best_index] == math.inf:
            next_index = min(grid) - 1
        elif best_index == max(grid):
            next_index = best_index + 1
        else:
            return _index_to_rate(best_index)
        if abs(next_index - center) > MAX_INDEX_DISTANCE:
            raise RuntimeError(
                f"No best rate within {MAX_INDEX_DISTANCE // 2} decades of `initial_rate`. "
                f"Received: initial_rate={initial_rate:g}"
            )
        grid[next_index] = get_runs(next_index)
