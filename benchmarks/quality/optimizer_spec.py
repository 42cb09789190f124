"""The specification of a benchmarked optimizer."""

from collections.abc import Callable
from pathlib import Path

import attrs

from benchmarks.quality.cache import CacheEntry
from benchmarks.quality.fit_modes import fit_one_epoch
from benchmarks.quality.loops import LoopKind
from benchmarks.quality.task import FitFunction, Task
from benchmarks.quality.training import OptimizerFactory


@attrs.frozen
class OptimizerSpec:
    """An optimizer and its training mode.

    Attributes:
        name: the name on the command line and in the cache.
        label: the name in reports.
        factory: creates the optimizer. Specs with equal `factory` and `loop` share a compilation.
        learning_rate: the fixed peak of a baseline's `CosineSchedule`.
        get_initial_rate: maps a task name to the center of a learning-rate sweep.
        annealed: False keeps a baseline's learning rate constant.
        step_fraction: the fraction of the task's steps to train for.
        fit: calls `model.fit`.
        loop: a custom training loop to use instead of `fit`.
        requires_hidden_layers: whether linear models are skipped.
        is_study: whether stable tasks use one seed, and the results get a separate table.
        reference: the optimizer in the denominator of this one's ratios.
        replaces: the default Keras optimizer that this one must not be worse than.
        version: a hash of the source code, which invalidates stale results.
    """

    name: str
    label: str
    factory: OptimizerFactory
    learning_rate: float | None = None
    get_initial_rate: Callable[[str], float] | None = None
    annealed: bool = True
    step_fraction: float = 1.0
    fit: FitFunction = fit_one_epoch
    loop: LoopKind | None = None
    requires_hidden_layers: bool = False
    is_study: bool = False
    reference: str = "tuned_adam"
    replaces: str | None = None
    version: str = ""

    def supports_task(self, task: Task) -> bool:
        """Return False if this spec's mode conflicts with the task's own `fit` or `players`."""
        if self.step_fraction < 1 and task.family != "supervised":
            return False
        if self.fit is not fit_one_epoch and (task.fit or task.players):
            return False
        if self.loop and task.fit:
            return False
        return task.has_hidden_layers or not self.requires_hidden_layers

    def get_cache_entry(self, results_directory: Path, task_name: str) -> CacheEntry:
        return CacheEntry(results_directory, task_name, self.name, self.version)
