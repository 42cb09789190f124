"""Regression tasks with an extreme bias, corrupt batches, a loss offset or a distant optimum."""

import functools
from pathlib import Path

import attrs
import keras
import numpy as np
from keras import layers, ops

from benchmarks.quality import data
from benchmarks.quality.data import Split, split_rows
from benchmarks.quality.models import create_mlp
from benchmarks.quality.task import SQUARED_ERROR, Task, Tensor

_TARGET_MEAN, _LOSS_OFFSET = 1e5, -10.0
_CORRUPT_BATCH_COUNT, _CORRUPT_TARGET, _BATCH_SIZE = 3, -999, 64


def _load_offset_targets(data_directory: Path) -> Split:
    x, y = data.load_uci(data_directory, "concrete")
    return split_rows(x, y + _TARGET_MEAN)


def _create_large_bias_model() -> keras.Model:
    output = layers.Dense(1, bias_initializer=keras.initializers.Constant(_TARGET_MEAN))
    return keras.Sequential([create_mlp(8, 64, 64, output_activation="relu"), output])


def _load_corrupt_targets(data_directory: Path) -> Split:
    """Corrupt the last training rows, which `Task.prefix_batch_count` makes the first batches."""
    split = split_rows(*data.load_uci(data_directory, "protein"))
    split.train[1][-_CORRUPT_BATCH_COUNT * _BATCH_SIZE :] = _CORRUPT_TARGET
    return split


def compute_offset_loss(y: Tensor, predicted: Tensor) -> Tensor:
    return ops.square(y - predicted) + _LOSS_OFFSET


def _generate_linear_data() -> Split:
    """Sample a linear model with coefficients of standard deviation 10 and unit noise."""
    rng = np.random.default_rng(5)
    x = rng.normal(size=(10_000, 20))
    return split_rows(x, x @ rng.normal(0, 10, (20, 1)) + rng.normal(size=(len(x), 1)))


def create_tasks(data_directory: Path) -> dict[str, Task]:
    create_task = functools.partial(Task, loss=SQUARED_ERROR, batch_size=32, step_count=1500)
    create_regressor = functools.partial(create_mlp, 9, 64, 64, 1)
    large_bias = create_task(lambda: _load_offset_targets(data_directory), _create_large_bias_model)
    return {
        "large_bias": large_bias,
        "large_bias_accumulation": attrs.evolve(
            large_bias,
            batch_size=16,
            step_count=3000,
            optimizer_kwargs={"gradient_accumulation_steps": 2},
        ),
        "corrupt_batches": create_task(
            lambda: _load_corrupt_targets(data_directory),
            create_regressor,
            batch_size=_BATCH_SIZE,
            prefix_batch_count=_CORRUPT_BATCH_COUNT,
        ),
        "loss_offset": create_task(
            lambda: split_rows(*data.load_uci(data_directory, "protein")),
            create_regressor,
            loss=compute_offset_loss,
            loss_offset=_LOSS_OFFSET,
            batch_size=_BATCH_SIZE,
        ),
        "linear_zeros": create_task(
            _generate_linear_data,
            lambda: create_mlp(20, 1, kernel_initializer="zeros"),
            has_hidden_layers=False,
        ),
    }
