"""The tasks by name, and their groups."""

from pathlib import Path

import attrs

from benchmarks.quality.families import (
    adversarial,
    deep,
    fine_tuning,
    physics,
    reinforcement,
    robustness,
    stages,
    supervised,
    surrogate,
)
from benchmarks.quality.task import Task

FAMILIES = {
    "supervised": supervised,
    "fine-tuning": fine_tuning,
    "reinforcement": reinforcement,
    "adversarial": adversarial,
    "surrogate": surrogate,
    "deep": deep,
    "physics": physics,
    "stages": stages,
    "robustness": robustness,
}
# Design tasks of every family that needs no download.
QUICK_TASKS = [
    *("mlp", "cnn", "autoencoder", "unscaled", "large_targets", "separable", "full_batch"),
    *("outliers", "sorted", "deep_siren", "reinforce", "wgan_gp", "vq_vae", "deep_relu"),
    *("poisson", "one_more_epoch", "large_bias"),
]


def create_tasks(data_directory: Path) -> dict[str, Task]:
    """Create every task. Each reads its data from `data_directory` on first use."""
    return {
        name: attrs.evolve(task, family=family)
        for family, module in FAMILIES.items()
        for name, task in module.create_tasks(data_directory).items()
    }


def group_tasks(tasks: dict[str, Task]) -> dict[str, list[str]]:
    """Return the task names of each group that `--tasks` accepts."""
    return {
        "design": [name for name, task in tasks.items() if not task.held_out],
        "held-out": [name for name, task in tasks.items() if task.held_out],
        "quick": QUICK_TASKS,
        "no-download": [name for name, task in tasks.items() if task.family != "fine-tuning"],
    } | {
        family: [name for name, task in tasks.items() if task.family == family]
        for family in FAMILIES
    }
