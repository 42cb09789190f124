"""Runs that `EarlyStopping` ends, and runs that call `fit` several times with one optimizer."""

import functools
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from benchmarks.quality import data
from benchmarks.quality.data import Rows, Split, split_rows
from benchmarks.quality.fit_modes import fit_one_epoch
from benchmarks.quality.models import create_mlp
from benchmarks.quality.task import CROSSENTROPY, SQUARED_ERROR, Callbacks, FitFunction, Task

_FOLD_COUNT = 5


def create_early_stopping_fit(load_validation: Callable[[], Rows], patience: int) -> FitFunction:
    """Request 1000 epochs of `steps_per_execution` steps, and restore the best weights."""
    load_validation = functools.cache(load_validation)

    def fit(model: keras.Model, batches: tf.data.Dataset, callbacks: Callbacks) -> None:
        stopping = keras.callbacks.EarlyStopping(patience=patience, restore_best_weights=True)
        model.fit(
            batches.repeat(),
            epochs=1000,
            steps_per_epoch=model.steps_per_execution,
            validation_data=tf.data.Dataset.from_tensors(load_validation()),
            callbacks=[*callbacks, stopping],
            shuffle=False,
            verbose=0,
        )

    return fit


def create_staged_fit(*boundaries: int) -> FitFunction:
    """Call `fit` once per stage. `boundaries` are the stages' ends, in tenths of the batches."""

    def fit(model: keras.Model, batches: tf.data.Dataset, callbacks: Callbacks) -> None:
        for start, end in pairwise(len(batches) // 10 * n for n in (0, *boundaries)):
            fit_one_epoch(model, batches.skip(start).take(end - start), callbacks)

    return fit


@functools.lru_cache(maxsize=1)
def _compile_alias(model: keras.Model) -> keras.Model:
    """Return a model with the same layers and optimizer, but its own training function."""
    alias = keras.Sequential([keras.Input(model.input_shape[1:]), *model.layers])
    alias.compile(
        model.optimizer,
        model.loss,
        jit_compile=model.jit_compile,
        steps_per_execution=model.steps_per_execution,
    )
    return alias


def fit_head_then_all(model: keras.Model, batches: tf.data.Dataset, callbacks: Callbacks) -> None:
    """Train the last layer on half of `batches`, and then all layers on the other half.

    The first stage uses an alias, because recompiling `model` would retrace it in every run.
    """
    batch_count = len(batches) // 2
    try:
        for layer in model.layers[:-1]:
            layer.trainable = False
        fit_one_epoch(_compile_alias(model), batches.take(batch_count), callbacks)
    finally:
        for layer in model.layers[:-1]:
            layer.trainable = True
    fit_one_epoch(model, batches.skip(batch_count), callbacks)


def create_cross_validation_fit(load_data: Callable[[], Split]) -> FitFunction:
    """Train each fold from the same initial weights. The last fold is the task's own split."""

    def fit(model: keras.Model, batches: tf.data.Dataset, callbacks: Callbacks) -> None:
        split, initial_weights = load_data(), model.get_weights()
        x, y = map(np.concatenate, zip(split.train, split.held_out, strict=True))
        folds = np.arange(len(x)) * _FOLD_COUNT // len(x)
        shape = len(batches), batches.element_spec[0].shape[0]
        for fold in range(_FOLD_COUNT - 1):
            rows = np.random.default_rng(fold).choice(np.flatnonzero(folds != fold), shape)
            fit_one_epoch(model, tf.data.Dataset.from_tensor_slices((x[rows], y[rows])), callbacks)
            model.set_weights(initial_weights)
        fit_one_epoch(model, batches, callbacks)

    return fit


def load_noisy_digits() -> tuple[Split, Rows]:
    """Return 800 training and 797 held-out digits, and 200 validation digits.

    20% of the training and validation labels are wrong. The held-out labels are correct.
    """
    rng = np.random.default_rng(6)
    x, y = data.load_digits()
    order = rng.permutation(len(x))
    x, y = x[order].astype("float32"), y[order].astype("int32")
    y[:1000:5] = (y[:1000:5] + rng.integers(1, 10, 200)) % 10
    return Split((x[:800], y[:800]), (x[1000:], y[1000:])), (x[800:1000], y[800:1000])


def create_tasks(data_directory: Path) -> dict[str, Task]:
    @functools.cache
    def load_images() -> Split:
        return split_rows(*data.load_pooled_fashion(data_directory))

    @functools.cache
    def load_protein() -> Split:
        return split_rows(*data.load_uci(data_directory, "protein"))

    @functools.cache
    def load_concrete() -> Split:
        return split_rows(*data.load_uci(data_directory, "concrete"))

    def stop_on_held_out(load_data: Callable[[], Split]) -> FitFunction:
        def load_validation() -> Rows:
            x, y = load_data().held_out
            return x[-2000:], y[-2000:]

        return create_early_stopping_fit(load_validation, patience=3)

    create_image_task = functools.partial(
        Task, load_images, lambda: create_mlp(196, 64, 64, 10), CROSSENTROPY, 64
    )
    create_protein_task = functools.partial(
        Task, load_protein, lambda: create_mlp(9, 48, 48, 1), SQUARED_ERROR, 64
    )
    return {
        "stopped_images": create_image_task(4000, "held_out", fit=stop_on_held_out(load_images)),
        "one_more_epoch": create_protein_task(3000, fit=create_staged_fit(9, 10)),
        "noisy_labels": Task(
            lambda: load_noisy_digits()[0],
            lambda: create_mlp(64, 128, 128, 10),
            CROSSENTROPY,
            batch_size=32,
            step_count=500,
            metric="accuracy",
            execution_count=20,
            fit=create_early_stopping_fit(lambda: load_noisy_digits()[1], patience=5),
            noisy=True,
        ),
        "head_then_all": create_image_task(2000, fit=fit_head_then_all),
        "cross_validation": Task(
            load_concrete,
            lambda: create_mlp(8, 64, 64, 1),
            SQUARED_ERROR,
            batch_size=32,
            step_count=600,
            fold_count=_FOLD_COUNT,
            fit=create_cross_validation_fit(load_concrete),
        ),
        "stopped_regression": create_protein_task(
            5000, "held_out", fit=stop_on_held_out(load_protein), held_out=True
        ),
        "three_stages": create_image_task(2000, fit=create_staged_fit(2, 8, 10), held_out=True),
    }
