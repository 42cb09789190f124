"""A read-only view of the cached results."""

import functools
import math
from collections.abc import Iterable
from pathlib import Path

from benchmarks.quality import scores
from benchmarks.quality.optimizer_spec import OptimizerSpec
from benchmarks.quality.task import Task


class Results:
    """Runs and ratios by task and optimizer name, limited to the first `seed_count` seeds."""

    def __init__(
        self,
        results_directory: Path,
        tasks: dict[str, Task],
        specs: Iterable[OptimizerSpec],
        seed_count: int | None = None,
    ) -> None:
        self.tasks, self.specs = tasks, {spec.name: spec for spec in specs}
        self.get_entry = lambda task, name: self.specs[name].get_cache_entry(
            results_directory, task
        )
        self.get_runs = functools.cache(
            lambda task, name: self.get_entry(task, name).get_selected_runs()[:seed_count]
        )

    def filter_available(self, names: Iterable[str]) -> list[str]:
        """Return the optimizers among `names` that have at least one run."""
        return [name for name in names if any(self.get_runs(task, name) for task in self.tasks)]

    def get_label(self, name: str) -> str:
        return self.specs[name].label

    def get_task_groups(self) -> dict[str, list[str]]:
        """Group the tasks whose metric is not "steps" into "held-out", "design" and "all"."""
        names = [name for name, task in self.tasks.items() if task.metric != "steps"]
        held_out = [name for name in names if self.tasks[name].held_out]
        design = [name for name in names if name not in held_out]
        groups = {"held-out": held_out, "design": design, "all": design and held_out and names}
        return {group: members for group, members in groups.items() if members}

    def compute_ratio(
        self, task: str, name: str, reference: str | None = None, metric: str | None = None
    ) -> float | None:
        """Return the cost of optimizer `name` ÷ that of `reference`; None if either has no run."""
        runs = self.get_runs(task, name)
        reference_runs = self.get_runs(task, reference or self.specs[name].reference)
        if not runs or not reference_runs:
            return None
        return scores.compute_ratio(self.tasks[task], runs, reference_runs, metric)

    def compute_ratios(
        self,
        tasks: Iterable[str],
        name: str,
        reference: str | None = None,
        metric: str | None = None,
    ) -> dict[str, float]:
        """Return the ratio by task, omitting tasks with no runs or where both optimizers failed."""
        ratios = {task: self.compute_ratio(task, name, reference, metric) for task in tasks}
        return {task: r for task, r in ratios.items() if r is not None and not math.isnan(r)}

    def compute_mean(self, task: str, name: str, metric: str) -> float | None:
        """Return the mean over seeds, or None if there is no run. A missing `metric` is 0."""
        runs = self.get_runs(task, name)
        return sum(run.get(metric, 0) for run in runs) / len(runs) if runs else None
