"""Computes the results that are missing from the cache."""

import functools
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmarks.quality.loops import LoopKind
from benchmarks.quality.optimizer_spec import OptimizerSpec
from benchmarks.quality.sweep import find_best_rate
from benchmarks.quality.task import Task
from benchmarks.quality.training import OptimizerFactory, RunResult, TaskContext, Trainer


def _log_message(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)


def run_jobs(
    task_name: str,
    task: Task,
    specs: Sequence[OptimizerSpec],
    results_directory: Path,
    seed_count: int | None = None,
    force: bool = False,
) -> list[str]:
    """Run each of `specs` on `task`, and return the jobs that raised an exception."""
    get_context = functools.cache(lambda: TaskContext(task))

    @functools.lru_cache(maxsize=1)
    def get_trainer(factory: OptimizerFactory, loop: LoopKind | None) -> Trainer:
        return Trainer(get_context(), factory, loop)

    def get_run(spec: OptimizerSpec, learning_rate: float | None, seed: int) -> RunResult:
        entry = spec.get_cache_entry(results_directory, task_name)
        if (result := entry.get_run(learning_rate, seed)) is None:
            trainer = get_trainer(spec.factory, spec.loop)
            if learning_rate is not None:
                trainer.set_learning_rate(learning_rate, spec.annealed)
            result = trainer.run_seed(seed, spec.step_fraction, spec.fit)
            entry.save_run(learning_rate, seed, result)
            metrics = " ".join(f"{key}={value:.4g}" for key, value in result.items())
            _log_message(f"{task_name} {spec.name} rate={learning_rate} seed={seed} {metrics}")
        return result

    def run_job(spec: OptimizerSpec) -> None:
        entry = spec.get_cache_entry(results_directory, task_name)
        if force:
            entry.delete_file()
        learning_rate = spec.learning_rate
        if spec.get_initial_rate:
            initial_rate = spec.get_initial_rate(task_name)
            learning_rate = find_best_rate(task, functools.partial(get_run, spec), initial_rate)
        entry.select_rate(learning_rate)
        default_count = 1 if spec.is_study and not task.noisy else task.seed_count
        for seed in range(seed_count or default_count):
            get_run(spec, learning_rate, seed)

    # Specs that share a compilation run consecutively, because only one trainer is cached.
    trainer_keys = [(spec.factory, spec.loop) for spec in specs]
    failed_jobs = []
    for spec in sorted(specs, key=lambda spec: trainer_keys.index((spec.factory, spec.loop))):
        try:
            if spec.supports_task(task):
                run_job(spec)
        except Exception:
            failed_jobs.append(f"{spec.name} on {task_name}")
            _log_message(f"{failed_jobs[-1]} failed:\n{traceback.format_exc()}")
    return failed_jobs
