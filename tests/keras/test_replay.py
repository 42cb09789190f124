"""Trials reproduce the forward pass of the gradient, and have no side effects."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mslfun
from tests.keras.helpers import (
    COMPILE_MODES,
    X,
    Y,
    assert_all_close,
    assert_made_trials,
    compile_model,
    fit_model,
    make_armijo_optimizer,
    make_stochastic_model,
    mark_slow,
    read_values,
)


def make_stateful_model():
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((6,), batch_size=16),
            layers.Reshape((3, 2, 1)),
            layers.RandomFlip(),
            layers.Reshape((3, 2)),
            layers.SimpleRNN(4, stateful=True, dropout=0.2),
            layers.BatchNormalization(),
            layers.Dropout(0.3),
            layers.Dense(1),
        ]
    )


def record_states(**mode):
    """Return the logs and non-trainable state after a step with trials, and after SGD(0)."""
    results = []
    for optimizer in (make_armijo_optimizer(), keras.optimizers.SGD(0.0)):
        model = compile_model(make_stateful_model(), optimizer, metrics=["mae"], **mode)
        logs = model.train_on_batch(X[:16], Y[:16])
        state = [*model.non_trainable_variables, *model.layers[3].states, *model.metrics_variables]
        results.append([*logs, *read_values(state)])
        if isinstance(optimizer, mslfun.MSLOptimizer):
            assert optimizer.counts["trials"] > 2
    return results


@pytest.mark.parametrize("mode", ["graph", mark_slow("eager"), mark_slow("xla")])
def test_trials_leave_non_trainable_state_unchanged(mode):
    assert_all_close(*record_states(**COMPILE_MODES[mode]), tolerance=1e-6 if mode == "xla" else 0)


class LossRatio(mslfun.extend.StepSizeRule):
    """Uses 1e-3·φ(0) / loss as the step size."""


@mslfun.extend.compute_step_size.dispatch
def _(
    rule: LossRatio,
    direction: mslfun.extend.Direction,
    state: object,
    problem: mslfun.extend.LineSearchProblem,
):
    return mslfun.extend.LineSearchResult(
        1e-3 * (problem.phi(0 * problem.loss) / problem.loss), tf.constant(1), state
    )


@pytest.mark.parametrize("mode", ["graph", mark_slow("eager"), mark_slow("xla")])
def test_trial_at_zero_equals_the_loss(mode):
    optimizer = mslfun.MSLOptimizer(mslfun.Method(mslfun.Gradient(), LossRatio()))
    model = compile_model(make_stateful_model(), optimizer, **COMPILE_MODES[mode])
    for start in (0, 16, 32):
        model.train_on_batch(X[start : start + 16], Y[start : start + 16])
        assert optimizer.learning_rate.numpy() == pytest.approx(1e-3, rel=1e-6)


@pytest.mark.parametrize(
    ("method", "mode"),
    [
        (mslfun.tuning_free(mslfun.Adam(), 64), "graph"),
        mark_slow(mslfun.tuning_free(mslfun.SGDM(), 64), "xla"),
        mark_slow(mslfun.paper.msl_sgdm_c(8, c=0.1), "graph"),
        mark_slow(mslfun.paper.msl_adam(8), "eager"),
        (mslfun.Method(mslfun.Nesterov(), mslfun.Armijo()), "graph"),
    ],
)
def test_keras_and_functional_api_give_the_same_weights(method, mode):
    dense = layers.Dense(3, "tanh", dtype="float64")
    model = keras.Sequential([keras.Input((6,), dtype="float64"), dense])
    x, y = X.astype("float64"), np.tanh(X[:, :3]).astype("float64")
    params = model.get_weights()
    state = mslfun.init(method, params)
    train = mslfun.compile_step(
        method, lambda p, x, y: tf.reduce_mean((tf.tanh(x @ p[0] + p[1]) - y) ** 2)
    )
    loss = keras.losses.MeanSquaredError(dtype="float64")
    compile_model(model, mslfun.MSLOptimizer(method), loss, **COMPILE_MODES[mode])
    for step in range(64 if mode != "eager" else 16):
        rows = slice(step % 8 * 16, step % 8 * 16 + 16)
        params, state, _ = train(params, state, x[rows], y[rows])
        model.train_on_batch(x[rows], y[rows])
    assert_all_close(model.get_weights(), params, 1e-5)


def test_fit_supplies_batches_per_epoch_to_paper_methods():
    results = []
    for batch_count in (None, 8):
        model = compile_model(
            make_stochastic_model(), mslfun.MSLOptimizer(mslfun.paper.msl_sgdm_r(batch_count))
        )
        fit_model(model, epochs=2)
        results.append(model.get_weights())
    assert_all_close(*results, 1e-4)


@pytest.mark.parametrize("mode", ["graph", mark_slow("xla")])
def test_trials_write_no_summaries_and_the_step_is_traced_once(mode, tmp_path):
    writer, passes = tf.summary.create_file_writer(str(tmp_path)), []

    class SummaryLayer(layers.Layer):
        def call(self, x, training=False):
            passes.append(training)
            if training and mode == "graph":
                with writer.as_default():
                    tf.summary.write("mean", tf.reduce_mean(x), step=0)
            return x

    model = keras.Sequential([keras.Input((6,)), layers.Dense(1), SummaryLayer()])
    compile_model(model, **COMPILE_MODES[mode])
    fit_model(model)
    fit_model(model, epochs=2)
    writer.close()
    events = tf.data.TFRecordDataset([str(path) for path in tmp_path.iterdir()])
    assert sum(b"mean" in event.numpy() for event in events) == (24 if mode == "graph" else 0)
    assert sum(passes) == 2  # the gradient pass and the search's loop
    assert_made_trials(model.optimizer)
