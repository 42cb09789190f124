"""The summary plot: each optimizer's metric on each task, relative to tuned Adam's."""

from pathlib import Path
from statistics import median

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from benchmarks.quality.results import Results

MIN_RATIO, MAX_RATIO = 0.7, 2.0
# Okabe and Ito's colors, each with a distinct marker for color-blind readers.
STYLES = {
    "adam": ("#777777", "x"),
    "muon": ("#D55E00", "^"),
    "prodigy": ("#E69F00", "s"),
    "msl_adam": ("#0072B2", "o"),
    "msl_soap": ("#009E73", "D"),
}


def save_plot(results: Results, path: Path) -> None:
    groups = {name: tasks for name, tasks in results.get_task_groups().items() if name != "all"}
    if not groups:
        raise ValueError("The plot requires a task whose metric is not 'steps'.")
    sizes = [len(tasks) for tasks in groups.values()]
    figure = Figure(figsize=(8, 2.2 + 0.2 * sum(sizes)), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=sizes)[:, 0]
    names = results.filter_available(STYLES)
    handles: dict[str, Artist] = {}
    for axes, (group, tasks) in zip(panels, groups.items(), strict=True):
        for row in range(0, len(tasks), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="#F2F2F2", linewidth=0)
        axes.axvline(1, color="black", linewidth=1)
        for index, name in enumerate(names):
            color, marker = STYLES[name]
            ratios = results.compute_ratios(tasks, name)
            x = np.array(list(ratios.values()))
            y = np.array([tasks.index(t) for t in ratios]) + 0.13 * (index - (len(names) - 1) / 2)
            clipped = np.clip(x, MIN_RATIO, MAX_RATIO)
            for mask, shape in ((x == clipped, marker), (x > MAX_RATIO, ">"), (x < MIN_RATIO, "<")):
                (line,) = axes.plot(clipped[mask], y[mask], shape, color=color, markersize=5.5)
                handles.setdefault(name, line)
        axes.set_yticks(range(len(tasks)), [task.replace("_", " ") for task in tasks])
        axes.set(
            xscale="log", xlim=(MIN_RATIO / 1.02, MAX_RATIO * 1.02), ylim=(len(tasks) - 0.5, -0.5)
        )
        axes.set_title(f"Tasks: {group}", loc="left", fontsize=10, fontweight="bold")
        axes.grid(axis="x", color="#DDDDDD")
        axes.tick_params(axis="y", length=0)
    ticks = [0.8, 0.9, 1, 1.1, 1.25, 1.5]
    panels[-1].set_xticks(
        [MIN_RATIO, *ticks, MAX_RATIO], [f"≤ {MIN_RATIO:g}", *map(str, ticks), f"≥ {MAX_RATIO:g}"]
    )
    panels[-1].minorticks_off()
    panels[-1].set_xlabel("metric ÷ that of Adam with a tuned rate (lower is better)")
    all_tasks = [task for tasks in groups.values() for task in tasks]
    ratios_by_name = {name: results.compute_ratios(all_tasks, name).values() for name in names}
    labels = {
        n: f"{results.get_label(n)}: median {median(r):.2f}" for n, r in ratios_by_name.items() if r
    }
    figure.legend(
        [handles[name] for name in labels],
        list(labels.values()),
        loc="outside upper center",
        ncols=2,
        frameon=False,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
