"""Time to tuned Adam's held-out loss. Results are cached, so a run can be resumed."""

import argparse
import math
from pathlib import Path
from statistics import median

from benchmarks.quality.cache import RESULTS_DIRECTORY
from benchmarks.quality.markdown import format_number, format_table
from benchmarks.quality.training import RunResult, TaskContext, use_one_thread
from benchmarks.speed.steps import warm_up
from benchmarks.time_to_loss.runner import compare_optimizers
from benchmarks.time_to_loss.tasks import KNOWN_RESULTS, create_tasks


def format_report(results: dict[str, dict[str, RunResult]]) -> str:
    """Format the runs by task and optimizer. Each task's first run is tuned Adam's."""
    rows, ratios = [], list[list[float]]()
    for task_name, runs in results.items():
        adam, *others = runs.values()
        ratios.append([])
        rows.append([task_name, f"{adam['held_out']:.3f}"])
        for run in others:
            if run["held_out"] <= adam["held_out"]:
                ratios[-1].append(run["seconds"] / run["adam_seconds"])
                rows[-1].append(f"{ratios[-1][-1]:.2f} ({run['fraction']:.0%})")
            else:
                ratios[-1].append(math.inf)
                rows[-1].append(f"loss {run['held_out'] / adam['held_out'] - 1:.1%} higher")
    medians = [format_number(median(column), ".2f") for column in zip(*ratios, strict=True)]
    title = "Time to tuned Adam's loss ÷ Adam's time (fraction of Adam's steps)"
    return format_table(title, ["", *runs], [*rows, ["median", "", *medians]])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.time_to_loss", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the public data sets")
    parser.add_argument(
        "--results", type=Path, default=RESULTS_DIRECTORY / "time_to_loss", help="the cache"
    )
    parser.add_argument("--tasks", nargs="+", choices=KNOWN_RESULTS, default=list(KNOWN_RESULTS))
    parser.add_argument("--sweep", action="store_true", help="search for the baselines' rates")
    options = parser.parse_args()
    use_one_thread()
    warm_up()
    tasks = create_tasks(options.data)
    results = {
        name: compare_optimizers(TaskContext(tasks[name]), options.results / name, options.sweep)
        for name in options.tasks
    }
    print(format_report(results))


if __name__ == "__main__":
    main()
