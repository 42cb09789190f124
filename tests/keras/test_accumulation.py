"""Accumulating the gradients of k batches equals training on one batch of k times the size."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from tests.keras.helpers import (
    OPTIMIZERS,
    X,
    Y,
    assert_same_weights,
    compile_and_fit,
    compute_mse,
    compute_relative_mse,
    iterate_batches,
    make_unbuilt_model,
    mark_slow,
    use_dtype_policy,
)

# With noisy targets, the small batches' gradients differ from their mean.
NOISY_Y = Y + np.random.default_rng(0).normal(size=Y.shape)


@pytest.fixture(autouse=True)
def _use_float64():
    with use_dtype_policy("float64"):
        yield


def assert_equals_large_batch(optimizer_class, options=None, weights=np.ones(128)):  # noqa: B008
    """Accumulated batches allow no trials, so the reference is a tape loop, which has none."""
    accumulating = optimizer_class(gradient_accumulation_steps=8, **options or {})
    accumulated_model = compile_and_fit(
        make_unbuilt_model(),
        accumulating,
        y=NOISY_Y,
        sample_weight=weights,
        batch_size=4,
        epochs=18,
    )
    reference, optimizer = make_unbuilt_model(), optimizer_class(total_steps=72, **options or {})

    @tf.function
    def step(x, y, weight):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(weight * (reference(x) - y)[:, 0] ** 2)
        optimizer.apply(
            tape.gradient(loss, reference.trainable_weights), reference.trainable_weights
        )

    for rows in np.tile(np.arange(128), 18).reshape(72, 32):
        step(X[rows], NOISY_Y[rows], weights[rows])
    assert compute_relative_mse(accumulated_model) < 0.5
    assert_same_weights(accumulated_model, reference, 1e-5)
    assert accumulating.counts["steps"] == 72


@pytest.mark.parametrize("optimizer_class", [OPTIMIZERS[0], *map(mark_slow, OPTIMIZERS[1:])])
def test_fit_equals_large_batch(optimizer_class):
    assert_equals_large_batch(optimizer_class)


@pytest.mark.slow
def test_clipping_and_weight_decay_equal_large_batch():
    assert_equals_large_batch(mslfun.MSLAdam, {"global_clipnorm": 1.0, "weight_decay": 0.1})


@pytest.mark.slow
def test_zero_sample_weight_in_last_batch_equals_large_batch():
    weights = np.tile(np.arange(32) < 28, 4).astype("float64")
    assert_equals_large_batch(mslfun.MSLAdam, weights=weights)


@pytest.mark.parametrize("api", ["apply", "minimize"])
@pytest.mark.slow
def test_custom_loop_equals_large_batch(api):
    def train(size, optimizer, api):
        model = keras.Sequential([keras.Input((6,)), make_unbuilt_model()])

        @tf.function
        def step(x, y):
            if api == "minimize":
                optimizer.minimize(lambda: compute_mse(model(x), y), model.trainable_variables)
            else:
                with tf.GradientTape() as tape:
                    loss = compute_mse(model(x), y)
                gradients = tape.gradient(loss, model.trainable_variables)
                optimizer.apply(gradients, model.trainable_variables)

        for x, y in iterate_batches(72 * 32 // size, size):
            step(x, y)
        return model

    accumulated_model = train(8, mslfun.MSLAdam(gradient_accumulation_steps=4), api)
    assert compute_relative_mse(accumulated_model) < 0.1
    assert_same_weights(
        accumulated_model, train(32, mslfun.MSLAdam(), "apply"), 1e-5
    )  # neither has trials


@pytest.mark.filterwarnings("ignore:15 of 240 batches were skipped")
def test_nan_batch_does_not_corrupt_later_steps():
    x = X.copy()
    x[9] = np.nan
    model = compile_and_fit(
        make_unbuilt_model(), mslfun.MSLAdam(gradient_accumulation_steps=2), x, batch_size=4
    )
    assert compute_relative_mse(model) < 0.1
    assert model.optimizer.counts["skips"] == 15
