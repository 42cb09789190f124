"""The optimizer specifications by name, and the entry point of a worker process."""

import argparse

from benchmarks.quality import msl
from benchmarks.quality.baselines import BASELINES
from benchmarks.quality.runner import run_jobs
from benchmarks.quality.tasks import create_tasks
from benchmarks.quality.training import use_one_thread

OPTIMIZER_GROUPS = {
    "baselines": BASELINES,
    "msl": msl.MSL_SPECS,
    "modes": list(msl.MODE_SPECS.values()),
    "studies": msl.STUDY_SPECS,
    "ablations": msl.ABLATION_SPECS,
}
OPTIMIZERS = {spec.name: spec for specs in OPTIMIZER_GROUPS.values() for spec in specs}


def run_task(task_name: str, optimizer_names: list[str], options: argparse.Namespace) -> list[str]:
    """Run the optimizers on one task, and return the jobs that raised an exception."""
    use_one_thread()
    task = create_tasks(options.data)[task_name]
    specs = [OPTIMIZERS[name] for name in optimizer_names]
    return run_jobs(task_name, task, specs, options.results, options.seeds, options.force)
