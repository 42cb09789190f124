"""The baseline optimizers that MSL is compared with."""

import functools
from typing import Any

import keras
from keras.optimizers import Optimizer

from benchmarks.quality.muon import Muon
from benchmarks.quality.optimizer_spec import OptimizerSpec
from benchmarks.quality.prodigy import Prodigy
from benchmarks.quality.schedule import CosineSchedule
from benchmarks.quality.schedule_free import ScheduleFree
from benchmarks.quality.task import Task

# The center of each sweep. A sweep extends its grid, so a poor value only costs extra runs.
_ADAM_INITIAL_RATES = {
    **dict.fromkeys(["deep_tanh", "steps_50000", "outliers", "sorted"], 3e-3),
    **dict.fromkeys(["factorisation", "unscaled", "steps_100", "rare_positives"], 3e-2),
    **dict.fromkeys(["logistic_zeros", "full_batch", "digits", "shifted_loss"], 0.1),
    **dict.fromkeys(["large_targets", "mushrooms"], 3.0),
    "linear_zeros": 0.3,
    "separable": 100.0,
    "fine_tune": 3e-4,
    "deep_siren": 1e-4,
    **dict.fromkeys(["siren", "wgan_gp", "dcgan", "ring_gan", "ring_gan_4000", "deep_relu"], 1e-3),
    **dict.fromkeys(["deep_regression", "actor_critic", "ddpg", "noisy_labels"], 3e-3),
    **dict.fromkeys(["minilm_lora", "resnet18_lora", "large_transformer"], 3e-3),
    "resnet18_full": 1e-3,
    **dict.fromkeys(["minilm_full", "distilbert_full"], 3e-4),
}
_SGD_INITIAL_RATES = {
    **dict.fromkeys(["autoencoder", "factorisation", "digits", "lstm"], 1.0),
    **dict.fromkeys(["batch_4", "deep_tanh", "steps_50000", "outliers", "sorted", "siren"], 1e-2),
    **dict.fromkeys(["fine_tune", "negative_loss", "deep_siren"], 3e-3),
    **dict.fromkeys(["separable", "mushrooms"], 100.0),
    "unscaled": 1e-6,
}


def _get_adam_rate(task_name: str) -> float:
    return _ADAM_INITIAL_RATES.get(task_name, 1e-2)


def _get_sgd_rate(task_name: str) -> float:
    return _SGD_INITIAL_RATES.get(task_name, 0.1)


def _create_schedule(task: Task, **kwargs: Any) -> CosineSchedule:
    return CosineSchedule(task.step_count, cycle_count=task.fold_count, **kwargs)


def create_adam(task: Task, model: keras.Model, **kwargs: Any) -> Optimizer:
    return keras.optimizers.Adam(_create_schedule(task), **kwargs)


def create_adamw(task: Task, model: keras.Model, **kwargs: Any) -> Optimizer:
    return keras.optimizers.AdamW(_create_schedule(task), **kwargs)


def create_prodigy(task: Task, model: keras.Model, **kwargs: Any) -> Optimizer:
    return Prodigy(_create_schedule(task, warmup_fraction=0), **kwargs)


def create_sgd(task: Task, model: keras.Model, **kwargs: Any) -> Optimizer:
    return keras.optimizers.SGD(_create_schedule(task), momentum=0.9, **kwargs)


def create_muon(task: Task, model: keras.Model, **kwargs: Any) -> Optimizer:
    return Muon(_create_schedule(task), model, **kwargs)


def create_schedule_free(task: Task, model: keras.Model, **kwargs: Any) -> Optimizer:
    return ScheduleFree(_create_schedule(task, decays=False), **kwargs)


_create_tuned = functools.partial(OptimizerSpec, get_initial_rate=_get_adam_rate)
_create_constant = functools.partial(OptimizerSpec, annealed=False)

BASELINES = [
    _create_tuned("tuned_adam", "tuned Adam", create_adam),
    _create_constant("adam", "Adam()", create_adam, learning_rate=1e-3),
    _create_constant("adamw", "AdamW()", create_adamw, learning_rate=1e-3),
    OptimizerSpec("prodigy", "Prodigy", create_prodigy),
    _create_tuned("tuned_sgd", "tuned SGD", create_sgd, get_initial_rate=_get_sgd_rate),
    _create_constant("sgd", "SGD(momentum=0.9)", create_sgd, learning_rate=1e-2),
    _create_constant(
        "nesterov",
        "SGD(momentum=0.9, nesterov=True)",
        functools.partial(create_sgd, nesterov=True),
        learning_rate=1e-2,
    ),
    _create_tuned("schedule_free", "tuned Schedule-Free", create_schedule_free),
    _create_tuned("muon", "tuned Muon", create_muon, requires_hidden_layers=True),
]
