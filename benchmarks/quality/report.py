"""The benchmark's tables, computed from the cached results."""

from collections.abc import Iterator, Sequence
from typing import get_args

from benchmarks.quality.markdown import format_maximum, format_median, format_number, format_table
from benchmarks.quality.msl import MODE_SPECS
from benchmarks.quality.results import Results
from benchmarks.quality.scores import compute_geometric_mean
from benchmarks.quality.soap_report import format_soap_table
from benchmarks.quality.task import Metric

REGRESSION_THRESHOLD = 1.05
_STATISTICS = {"median": format_median, "worst": format_maximum}


def _format_task_name(results: Results, task: str) -> str:
    return task + " (held-out)" * results.tasks[task].held_out


def _format_task_ratios(results: Results, names: Sequence[str]) -> str:
    rows = [
        [task + " (steps)" * (spec.metric == "steps")]
        + [format_number(results.compute_ratio(task, name)) for name in names]
        for task, spec in results.tasks.items()
    ]
    for group, tasks in results.get_task_groups().items():
        for statistic, format_cell in _STATISTICS.items():
            cells = [format_cell(results.compute_ratios(tasks, name)) for name in names]
            rows.append([f"{statistic}, {group}", *cells])
    header = [f"{n} ÷ {results.specs[n].reference}".removesuffix(" ÷ tuned_adam") for n in names]
    return format_table("Metric ÷ tuned Adam's, unless stated", ["task", *header], rows)


def _format_summary(results: Results, title: str, references: dict[str, str]) -> str:
    groups, rows = results.get_task_groups(), []
    for name, reference in references.items():
        ratios = [results.compute_ratios(tasks, name, reference) for tasks in groups.values()]
        if any(ratios):
            cells = [format_cell(r) for r in ratios for format_cell in _STATISTICS.values()]
            label = f"{results.get_label(name)} ÷ {results.get_label(reference)}"
            rows.append([label, str(max(map(len, ratios))), *cells])
    header = [f"{statistic}, {group}" for group in groups for statistic in _STATISTICS]
    return format_table(title, ["ratio", "tasks", *header], rows)


def _format_regressions(ratios: dict[str, float]) -> str:
    """List the tasks whose ratio exceeds `REGRESSION_THRESHOLD`."""
    regressions = {task: r for task, r in ratios.items() if r > REGRESSION_THRESHOLD}
    cells = ", ".join(f"{task} {format_number(r, '.2f')}" for task, r in regressions.items())
    return f"{len(regressions)} of {len(ratios)}{': ' if cells else ''}{cells}" if ratios else ""


def _compute_accuracy_differences(results: Results, name: str) -> dict[str, float]:
    """Return the accuracy minus tuned Adam's by fine-tuning task, in percentage points."""
    differences = {}
    for task in (task for task, spec in results.tasks.items() if spec.family == "fine-tuning"):
        value, reference = (results.compute_mean(task, n, "accuracy") for n in (name, "tuned_adam"))
        if value is not None and reference is not None:
            differences[task] = 100 * (value - reference)
    return differences


def _format_modes(results: Results, names: Sequence[str]) -> str:
    groups = {g: tasks for g, tasks in results.get_task_groups().items() if g != "all"}
    rows = []
    for mode, name in ((m, spec.name) for m, spec in MODE_SPECS.items() if spec.name in names):
        medians = [format_median(results.compute_ratios(tasks, name)) for tasks in groups.values()]
        differences = _compute_accuracy_differences(results, name)
        worst = min(differences, key=differences.__getitem__, default=None)
        accuracy = f"{differences[worst]:+.1f} ({worst}, of {len(differences)})" if worst else ""
        regressions = _format_regressions(results.compute_ratios(results.tasks, name, "adam"))
        rows.append([mode, *medians, accuracy, regressions])
    header = [
        "mode",
        *(f"median ÷ tuned Adam, {group}" for group in groups),
        "worst fine-tuning accuracy − tuned Adam's, points",
        "tasks more than 5% worse than Adam()",
    ]
    return format_table("MSLAdam() by training mode", header, rows)


def _format_default_comparison(results: Results, names: Sequence[str]) -> str:
    mode_names, rows = [spec.name for spec in MODE_SPECS.values()], []
    for name in names:
        if (default := results.specs[name].replaces) and name not in mode_names:
            ratios = results.compute_ratios(results.tasks, name, default)
            label = f"{results.get_label(name)} ÷ {results.get_label(default)}"
            rows.append([label, format_median(ratios), _format_regressions(ratios)])
    header = ["ratio", "median", "tasks more than 5% worse"]
    return format_table("Relative to the default Keras optimizer", header, rows)


def _format_task_groups(results: Results, names: Sequence[str]) -> Iterator[str]:
    header = ["task", "family", "metric", *map(results.get_label, names)]
    for group, tasks in results.get_task_groups().items():
        rows = [
            [task, results.tasks[task].family, results.tasks[task].metric.replace("_", "-")]
            + [format_number(results.compute_ratio(task, n, "tuned_adam"), ".2f") for n in names]
            for task in tasks
            if results.get_runs(task, "tuned_adam")
        ]
        if group != "all":
            yield format_table(f"Metric ÷ tuned Adam's: {group} tasks", header, rows)


def _format_step_counts(results: Results, names: Sequence[str]) -> str:
    tasks = [name for name, task in results.tasks.items() if task.metric == "steps"]

    def format_cell(task: str, name: str) -> str:
        runs = results.get_runs(task, name)
        if not runs:
            return ""
        reached_count = sum("steps" in run for run in runs)
        if reached_count < len(runs):
            return f"reached in {reached_count} of {len(runs)} runs"
        ratio = results.compute_ratio(task, name, "tuned_adam")
        steps = format_number(compute_geometric_mean(run["steps"] for run in runs), ".0f")
        return steps if ratio is None else f"{steps} ({format_number(ratio, '.2f')})"

    header = ["", *(_format_task_name(results, task) for task in tasks)]
    rows = [[results.get_label(name), *(format_cell(t, name) for t in tasks)] for name in names]
    return format_table("Steps to a training loss of 1e-4 (÷ tuned Adam's)", header, rows)


def _format_learning_rates(results: Results, names: Sequence[str]) -> str:
    names = [name for name in names if results.specs[name].get_initial_rate]
    rows = [
        [task, *(format_number(results.get_entry(task, n).get_selected_rate(), "g") for n in names)]
        for task in results.tasks
    ]
    return format_table("Tuned learning rates", ["task", *map(results.get_label, names)], rows)


def _format_counts(results: Results, names: Sequence[str]) -> str:
    rows = []
    for name in names:
        tasks = [task for task in results.tasks if results.get_runs(task, name)]
        keys = {key for task in tasks for run in results.get_runs(task, name) for key in run}
        for key in sorted(keys - {*get_args(Metric), "seconds", "cpu_seconds"}):
            means = {task: results.compute_mean(task, name, key) or 0 for task in tasks}
            label = f"{results.get_label(name)}: {key}"
            rows.append([label, format_median(means), format_maximum(means)])
    return format_table("optimizer.counts per step", ["", "median", "maximum"], rows)


def _format_fine_tuning(results: Results, names: Sequence[str]) -> str:
    tasks = [name for name, task in results.tasks.items() if task.family == "fine-tuning"]
    names = [name for name in names if any(results.get_runs(task, name) for task in tasks)]
    differences = {n: _compute_accuracy_differences(results, n) for n in names if n != "tuned_adam"}

    def format_cell(task: str, name: str) -> str:
        accuracy = format_number(results.compute_mean(task, name, "accuracy"), ".1%")
        difference = differences.get(name, {}).get(task)
        return accuracy if difference is None else f"{accuracy} ({difference:+.1f})"

    rows = [[_format_task_name(results, t), *(format_cell(t, n) for n in names)] for t in tasks]
    title = "Held-out accuracy after fine-tuning (minus tuned Adam's, in points)"
    return format_table(title, ["", *map(results.get_label, names)], rows)


def format_compact_report(results: Results, names: Sequence[str]) -> str:
    """Format the ratio on each task and the summary tables, for the optimizers `names`."""
    names = results.filter_available(names)
    formatters = (
        _format_task_ratios,
        _format_modes,
        _format_default_comparison,
        _format_fine_tuning,
        _format_counts,
    )
    return "\n\n".join(filter(None, (formatter(results, names) for formatter in formatters)))


def format_full_report(results: Results) -> str:
    """Format every table, for all optimizers that have results."""
    names = results.filter_available(results.specs)
    main_names = [name for name in names if not results.specs[name].is_study]
    compared = {name: "tuned_adam" for name in main_names if name != "tuned_adam"}
    studies = {name: results.specs[name].reference for name in names if name not in main_names}
    tables = [
        _format_modes(results, names),
        _format_summary(results, "Metric ÷ tuned Adam's", compared),
        _format_default_comparison(results, names),
        _format_fine_tuning(results, names),
        *_format_task_groups(results, list(compared)),
        _format_step_counts(results, main_names),
        _format_learning_rates(results, main_names),
        _format_counts(results, main_names),
        _format_summary(results, "Studies", studies),
        format_soap_table(results),
    ]
    return "\n\n".join(filter(None, tables))
