"""Six models that Adam trains for about a minute on one core."""

import functools
from collections.abc import Callable
from pathlib import Path

import attrs
import keras
import numpy as np
from keras import layers

from benchmarks.quality import data, models
from benchmarks.quality.data import Split, split_rows
from benchmarks.quality.task import CROSSENTROPY, Task


@attrs.frozen
class KnownResults:
    """The results of earlier searches on a task, or estimates of them, at which searches start.

    Attributes:
        adam_rate: Adam's best peak learning rate.
        muon_rate: Muon's best peak learning rate.
        muon_fraction: the fraction of Adam's steps that Muon needs.
        soap_fraction: the fraction of Adam's steps that `MSLSoap` needs.
    """

    adam_rate: float
    muon_rate: float
    muon_fraction: float
    soap_fraction: float


KNOWN_RESULTS = {
    "transformer": KnownResults(0.01, 0.01, 0.7, 0.5),
    "cnn": KnownResults(0.01, 0.01, 1.0, 1.0),
    "lstm": KnownResults(0.0316, 0.01, 0.3, 0.4),
    "image_transformer": KnownResults(0.00316, 0.00316, 0.4, 0.5),
    "wide_mlp": KnownResults(0.01, 0.01, 0.7, 1.0),
    "transformer_768": KnownResults(0.001, 0.001, 0.5, 0.5),
}


def _create_wide_mlp() -> keras.Model:
    stack = [layers.Embedding(65, 16), layers.Flatten(), models.create_mlp(128, 384, 384, 65)]
    return keras.Sequential([keras.Input((8,), dtype="int32"), *stack])


def _limit_held_out(split: Split, row_count: int) -> Split:
    x, y = split.held_out
    return Split(split.train, (x[:row_count], y[:row_count]))


def _create_task(
    load_data: Callable[[], Split],
    create_model: Callable[[], keras.Model],
    batch_size: int,
    step_count: int,
) -> Task:
    return Task(
        load_data, create_model, CROSSENTROPY, batch_size, step_count, "held_out", costly=True
    )


def create_tasks(data_directory: Path) -> dict[str, Task]:
    def load_text(held_out_row_count: int = 2000) -> Split:
        split = split_rows(*data.load_shakespeare(data_directory, 32))
        return _limit_held_out(split, held_out_row_count)

    def load_contexts() -> Split:
        """Eight characters and the next. Each window lies within one row, so none leaks."""
        split = load_text(2667)
        parts = (x for x, _ in (split.train, split.held_out))
        windows = (np.lib.stride_tricks.sliding_window_view(x, 9, 1).reshape(-1, 9) for x in parts)
        return _limit_held_out(Split(*((rows[:, :-1], rows[:, -1]) for rows in windows)), 64_000)

    def load_images() -> Split:
        x, y = data.load_fashion_images(data_directory)
        return _limit_held_out(split_rows(x.reshape(-1, 784), y), 4000)

    bind = functools.partial
    return {
        "transformer": _create_task(
            load_text, bind(models.create_transformer, 32, 64, 3), 32, 2000
        ),
        "cnn": _create_task(load_images, bind(models.create_cnn, 28, (32, 64, 64)), 128, 2000),
        "lstm": _create_task(load_text, bind(models.create_lstm, 32, 128), 32, 4000),
        "image_transformer": _create_task(
            load_images, bind(models.create_row_transformer, 28, 64, 2), 72, 2400
        ),
        "wide_mlp": _create_task(load_contexts, _create_wide_mlp, 1024, 3000),
        "transformer_768": _create_task(
            bind(load_text, 250), bind(models.create_transformer, 32, 768, 1), 16, 300
        ),
    }
