"""Calls of `model.fit` that train on the same batches, with `total_steps` known or unknown."""

from typing import Any

import keras
import tensorflow as tf

from benchmarks.quality.task import Callbacks


def fit_one_epoch(model: keras.Model, batches: tf.data.Dataset, callbacks: Callbacks) -> None:
    model.fit(batches, callbacks=callbacks, shuffle=False, verbose=0)


def fit_unknown_size(model: keras.Model, batches: tf.data.Dataset, callbacks: Callbacks) -> None:
    """Fit on a dataset of unknown cardinality."""
    fit_one_epoch(model, batches.filter(lambda x, y: True), callbacks)


def fit_early_stopping(model: keras.Model, batches: tf.data.Dataset, callbacks: Callbacks) -> None:
    """Request 1000 epochs with `EarlyStopping`, each a tenth of `batches`, and stop after ten."""

    def stop_after_ten_epochs(epoch: int, logs: Any) -> None:
        model.stop_training = epoch == 9

    stopping_callbacks = [
        keras.callbacks.EarlyStopping("loss", patience=1000),
        keras.callbacks.LambdaCallback(on_epoch_end=stop_after_ten_epochs),
    ]
    model.fit(
        batches.repeat(),
        epochs=1000,
        steps_per_epoch=len(batches) // 10,
        callbacks=[*callbacks, *stopping_callbacks],
        shuffle=False,
        verbose=0,
    )


def fit_ten_times(model: keras.Model, batches: tf.data.Dataset, callbacks: Callbacks) -> None:
    batch_count = len(batches) // 10
    for index in range(10):
        fit_one_epoch(model, batches.skip(index * batch_count).take(batch_count), callbacks)
