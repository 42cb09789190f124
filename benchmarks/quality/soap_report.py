"""The table that compares `MSLSoap()` at half the steps with tuned Adam."""

import math

from benchmarks.quality.markdown import format_median, format_table
from benchmarks.quality.results import Results

HALF_STEPS = "msl_soap_half"


def _format_column(results: Results, tasks: list[str]) -> list[str]:
    tasks = [task for task in tasks if results.tasks[task].family == "supervised"]
    train = results.compute_ratios(tasks, HALF_STEPS, metric="train")
    reached = [task for task, ratio in train.items() if ratio <= 1]
    generalization_tasks = [task for task in tasks if results.tasks[task].metric != "train"]
    large_batch_tasks = [task for task in train if results.tasks[task].batch_size >= 128]

    def format_time(metric: str) -> str:
        """A run that does not reach tuned Adam's loss has an infinite time."""
        ratios = results.compute_ratios(large_batch_tasks, HALF_STEPS, metric=metric)
        return format_median({t: r if t in reached else math.inf for t, r in ratios.items()})

    return [
        f"{len(reached)} of {len(train)} ({len(reached) / len(train):.0%})" if train else "",
        format_median(results.compute_ratios(generalization_tasks, HALF_STEPS, metric="held_out")),
        format_time("seconds"),
        format_time("cpu_seconds"),
        format_median(results.compute_ratios(tasks, "msl_soap", "muon")),
    ]


def format_soap_table(results: Results) -> str:
    labels = [
        "tasks on which half the steps reach tuned Adam's training loss",
        "held-out loss at half the steps ÷ tuned Adam's, median",
        "wall time to that loss ÷ one tuned Adam run's, batch ≥ 128, median",
        "the same in CPU time",
        "metric at equal steps ÷ tuned Muon's, median",
    ]
    groups = results.get_task_groups()
    columns = [_format_column(results, tasks) for tasks in groups.values()]
    return format_table("MSLSoap()", ["measure", *groups], zip(labels, *columns, strict=True))
