"""A batch whose loss or gradient is not finite is skipped, and never silently."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer

import mslfun
from tests.keras.helpers import (
    COMPILE_MODES,
    FUNCTION_MODES,
    X,
    Y,
    assert_all_close,
    compile_model,
    fit_model,
    make_model,
    make_stochastic_model,
    mark_slow,
    read_values,
)

STOP_ERRORS = FloatingPointError, tf.errors.InvalidArgumentError


def corrupt_rows(*rows, value=np.nan, data=X):
    data = data.copy()
    data[list(rows), 0] = value
    return data


@pytest.fixture(scope="module")
def model():
    return compile_model(make_model())


@pytest.mark.parametrize("mode", ["graph", mark_slow("xla"), mark_slow("eager")])
def test_nonfinite_batch_changes_no_variable_and_is_counted(mode):
    model, reference = (
        compile_model(make_stochastic_model(), mslfun.MSLAdam(), **COMPILE_MODES[mode])
        for _ in range(2)
    )
    for value in (np.nan, np.inf):
        before = read_values(model.variables)
        assert not np.isfinite(model.train_on_batch(X[:16] * value, Y[:16]))
        assert_all_close(read_values(model.variables), before)
        model.train_on_batch(X[:16], Y[:16])
        reference.train_on_batch(X[:16], Y[:16])
    assert_all_close(read_values(model.variables), read_values(reference.variables))
    assert model.optimizer.counts == reference.optimizer.counts | {"skips": 2}


@pytest.mark.slow
def test_nan_batch_under_loss_scaling_keeps_the_moving_statistics():
    optimizer = mslfun.MSLAdam()
    model = compile_model(make_stochastic_model(), LossScaleOptimizer(optimizer))
    before = read_values(model.variables)
    model.train_on_batch(X[:16] * np.nan, Y[:16])
    assert_all_close(read_values(model.variables), before)
    assert optimizer.counts["skips"] == 1
    with pytest.raises(FloatingPointError, match="NaN or infinite"):
        fit_model(model, corrupt_rows(0, 20), epochs=2)


def test_rare_skips_warn_with_their_count(model):
    with pytest.warns(UserWarning, match="3 of 48 batches were skipped"):
        fit_model(model, corrupt_rows(20), epochs=3, batch_size=8)


@pytest.mark.parametrize("epochs", [2, 1000])
@pytest.mark.parametrize("rows", [(20,), range(0, 128, 14), range(128)], ids=len)
def test_skipping_over_a_tenth_of_the_batches_raises(model, rows, epochs):
    skips = model.optimizer.counts["skips"]
    with pytest.raises(FloatingPointError, match="NaN in the inputs"):
        fit_model(model, corrupt_rows(*rows), epochs=epochs)
    assert model.optimizer.counts["skips"] - skips <= 60
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert np.isfinite(fit_model(model, epochs=8)["loss"]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_terminate_on_nan_stops_at_the_first_nonfinite_batch(model, value):
    steps, y = model.optimizer.counts["steps"], corrupt_rows(40, value=value, data=Y)
    with pytest.warns(UserWarning, match="1 of 3 batches"):
        history = fit_model(model, y=y, epochs=3, callbacks=[keras.callbacks.TerminateOnNaN()])
    assert np.isnan(history["loss"]).tolist() == [True]
    assert model.optimizer.counts["steps"] == steps + 2
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def make_tape_step(optimizer, mode="graph"):
    x = tf.Variable([1.0, 2.0])

    @FUNCTION_MODES[mode]
    def step(factor):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(factor * tf.reduce_sum(x * x))
        optimizer.apply([tape.gradient(loss, x)], [x])

    return lambda factor: step(tf.constant(factor))


@pytest.mark.parametrize("period", [1, 3])
@pytest.mark.parametrize(
    ("wrap", "mode"),
    [(lambda x: x, "graph"), (LossScaleOptimizer, "graph"), mark_slow(LossScaleOptimizer, "eager")],
    ids=["plain", "loss_scale", "loss_scale_eager"],
)
def test_tape_loop_stops_at_the_50th_frequent_skip(wrap, mode, period):
    optimizer = mslfun.MSLAdam()
    step = make_tape_step(wrap(optimizer), mode)
    for index in range(49 * period):
        step(1.0 if index % period else np.nan)
    assert optimizer.counts["skips"] == 49
    with pytest.raises(STOP_ERRORS, match="NaN in the inputs"):
        step(np.nan)


def test_loss_scale_overflows_are_not_reported_as_nan_inputs():
    optimizer = mslfun.MSLAdam()
    model = make_model(dtype="mixed_float16")
    compile_model(model, LossScaleOptimizer(optimizer, initial_scale=2.0**24))
    with warnings.catch_warnings(action="error", category=UserWarning):
        fit_model(model, epochs=2)
    assert optimizer.counts["skips"] > 2
    assert optimizer.counts["skips"] + optimizer.counts["steps"] == 16
