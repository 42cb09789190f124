"""Compare MSL with tuned and tuning-free baselines. Results are cached, so a run can resume."""

import argparse
import functools
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.quality import plot, registry, report
from benchmarks.quality.cache import RESULTS_DIRECTORY
from benchmarks.quality.registry import OPTIMIZER_GROUPS, OPTIMIZERS
from benchmarks.quality.results import Results
from benchmarks.quality.tasks import create_tasks, group_tasks


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="data set directory; unused with --report-only")
    add("--results", type=Path, default=RESULTS_DIRECTORY, metavar="DIR", help="cache directory")
    add("--tasks", metavar="A,B", help="tasks, families, design, held-out, quick or no-download")
    add(
        "--optimizers",
        "--contenders",
        metavar="A,B",
        help=f"any of {', '.join([*OPTIMIZER_GROUPS, *OPTIMIZERS])}; reports only these",
    )
    add("--seeds", type=int, metavar="N", help="default: 3; 12 on noisy tasks; 1 on costly tasks")
    add("--workers", type=int, default=1, metavar="N", help="parallel tasks; use 1 for timings")
    add("--force", action="store_true", help="delete the selected results and recompute them")
    add("--report-only", action="store_true", help="report cached results without training")
    add("--plot", type=Path, metavar="PATH", help="save the summary plot to PATH")
    return parser


def _select_names(
    selection: str | None, names: Sequence[str], groups: dict[str, list[str]]
) -> list[str]:
    """Expand a comma-separated `selection` of names and groups. None selects all `names`."""
    if selection is None:
        return list(names)
    selected = [name for item in selection.split(",") for name in groups.get(item, [item])]
    if unknown := [name for name in selected if name not in names]:
        expected = ", ".join([*groups, *names])
        _create_parser().error(f"unknown name {unknown[0]!r}; expected one of {expected}")
    return list(dict.fromkeys(selected))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _create_parser()
    options = parser.parse_args(arguments)
    if not options.report_only and not (options.data and options.data.is_dir()):
        parser.error(f"--data must be an existing directory. Received: --data={options.data}")
    if options.seeds is not None and options.seeds < 1:
        parser.error(f"--seeds must be at least 1. Received: --seeds={options.seeds}")
    all_tasks = create_tasks(options.data or Path())
    task_names = _select_names(options.tasks, list(all_tasks), group_tasks(all_tasks))
    groups = {group: [spec.name for spec in specs] for group, specs in OPTIMIZER_GROUPS.items()}
    names = _select_names(options.optimizers, list(OPTIMIZERS), groups)

    failed_jobs: list[str] = []
    if not options.report_only:
        # One process per task: XLA never unloads a kernel, and memory maps are limited.
        # The fork server imports TensorFlow once, which takes as long as several runs.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([plot.__name__, registry.__name__])
        run_task = functools.partial(registry.run_task, optimizer_names=names, options=options)
        with ProcessPoolExecutor(options.workers, context, max_tasks_per_child=1) as pool:
            failed_jobs = [job for jobs in pool.map(run_task, task_names) for job in jobs]
    tasks = {name: all_tasks[name] for name in task_names}
    results = Results(options.results, tasks, OPTIMIZERS.values(), options.seeds)
    if options.optimizers:
        text = report.format_compact_report(results, names)
    else:
        text = report.format_full_report(results)
    print(text or "There are no results to compare yet.")
    if options.plot:
        plot.save_plot(results, options.plot)
    if failed_jobs:
        sys.exit(f"These jobs raised an exception: {', '.join(failed_jobs)}.")


if __name__ == "__main__":
    main()
