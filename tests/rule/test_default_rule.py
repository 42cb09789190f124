"""The default rule on inputs that break step-size rules, compared with Adam at Keras's rate."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from tests.rule.digits_problem import DEFAULT_METHOD, Problem

ADAM = mslfun.Method(mslfun.Adam(epsilon=1e-7), mslfun.Constant(1e-3))
PROBLEMS = {
    "plain": Problem(),
    "zero initialization": Problem(weight_scale=0.0),
    "tiny initialization": Problem(weight_scale=1e-6),
    "outliers": Problem(has_outliers=True),
    "sorted by class": Problem(is_sorted=True),
    "large loss scale": Problem(loss_scale=1e6),
    "small loss scale": Problem(loss_scale=1e-6),
    "large loss offset": Problem(loss_offset=1000.0),
    "unscaled inputs": Problem(input_scale=255.0),
    "unscaled targets": Problem(target_scale=1e4),
    "batch of one": Problem(batch_size=1),
    "30 steps": Problem(step_count=30),
    "20,000 steps": Problem(step_count=20_000),
}
SLOW = pytest.mark.slow


def pass_step(step):
    return (step,)


def run_tape_loop(optimizer, loss_fn, variables, step_count):
    optimizer.build(variables)

    @tf.function
    def train():
        for step in tf.range(step_count):
            with tf.GradientTape() as tape:
                loss = loss_fn(step)
            optimizer.apply(tape.gradient(loss, variables), variables)

    train()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=SLOW) if "20,000" in name else name for name in PROBLEMS]
)
def test_error_within_5_percent_of_adam(name):
    assert PROBLEMS[name].solve()[0] < 1.05 * PROBLEMS[name].solve(ADAM)[0]


@pytest.mark.parametrize("name", ["plain", "outliers", "large loss scale", "unscaled targets"])
def test_sgdm_error_within_10_percent_of_adam(name):
    error = PROBLEMS[name].solve(mslfun.tuning_free(mslfun.SGDM()))[0]
    assert error < 1.1 * PROBLEMS[name].solve(ADAM)[0]


def test_adagrad_error_within_20_percent_of_default():
    error = Problem().solve(mslfun.tuning_free(mslfun.Adagrad()))[0]
    assert error < 1.2 * Problem().solve()[0]


def test_trials_are_infrequent_and_step_size_anneals():
    history = Problem().solve()[1]
    assert 32 / 600 < np.mean(history.trials) < 0.35
    assert history.step_size[-1] < 0.01 * np.max(history.step_size)


def test_upward_drift_of_loss_does_not_stall():
    def loss_fn(x, step):
        t = tf.cast(step, tf.float32)
        return tf.reduce_sum((x - tf.sin(t / 200 + tf.range(8.0))) ** 2) + t

    result = mslfun.minimize(DEFAULT_METHOD, loss_fn, tf.zeros(8), steps=1500, batch=pass_step)
    assert np.min(result.history.step_size[100:1000]) > 1e-4


def test_searched_steps_stay_where_loss_is_finite():
    def barrier(x):
        return tf.reduce_sum(1000 * x - tf.math.log(x))

    result = mslfun.minimize(DEFAULT_METHOD, barrier, tf.constant([0.05, 2.0]), steps=32)
    assert not np.any(result.history.skipped)
    assert result.history.loss[-1] < result.history.loss[0]


def test_run_recovers_from_zero_gradients():
    def loss_fn(x, step):
        is_active = ((step >= 50) & (step < 100)) | (step >= 400)
        return tf.cast(is_active, tf.float32) * tf.reduce_sum((x - 5) ** 2)

    result = mslfun.minimize(DEFAULT_METHOD, loss_fn, tf.zeros(3), steps=1500, batch=pass_step)
    np.testing.assert_allclose(result.params, 5, rtol=0.02)


def test_unbounded_loss_moves_weights_at_bounded_rate():
    result = mslfun.minimize(DEFAULT_METHOD, tf.reduce_sum, -tf.ones(20), steps=50)
    assert 1.1 < -np.mean(result.params) < 20


def test_constant_loss_with_nonzero_gradient_trains():
    def surrogate(x):
        value = tf.reduce_sum((x - 1) ** 2)
        return value - tf.stop_gradient(value)

    result = mslfun.minimize(DEFAULT_METHOD, surrogate, tf.fill([4], 0.8), steps=500)
    np.testing.assert_allclose(result.params, 1, atol=0.01)


def test_large_weight_does_not_prevent_convergence_of_others():
    t, line = tf.linspace(0.0, 1.0, 100), tf.Variable([0.0, 1000.0])

    def compute_error(step):
        return tf.reduce_mean((line[0] * t + line[1] - (0.3 * t + 1000.1)) ** 2)

    run_tape_loop(mslfun.MSLAdam(), compute_error, [line], 2000)
    assert compute_error(0) < 1e-4  # initially 0.07


@SLOW
def test_hard_task_after_easy_task_beats_adam_in_tape_loop():
    x = np.random.default_rng(0).normal(size=(38, 64, 8)).astype("float32")
    easy, hard = 0.1 * x[..., 0], 2 * np.sin(2 * x[..., 3]) * x[..., 4] + x[..., 5] * x[..., 6]

    def compute_final_error(optimizer):
        rng, shapes = np.random.default_rng(0), [(8, 32), (32,), (32, 32), (32,)]
        w = [tf.Variable(np.float32(rng.normal(size=s) / s[0] ** 0.5)) for s in shapes]

        def compute_error(step):
            hidden = tf.tanh(tf.tanh(tf.gather(x, step % 38) @ w[0] + w[1]) @ w[2])
            y = tf.gather(tf.where(tf.reduce_all(step < 1200), easy, hard), step % 38)
            return tf.reduce_mean((tf.linalg.matvec(hidden, w[3]) - y) ** 2)

        run_tape_loop(optimizer, compute_error, w, 2400)
        return compute_error(1200 + np.arange(38))

    assert compute_final_error(mslfun.MSLAdam()) < compute_final_error(keras.optimizers.Adam())


@pytest.mark.slow
def test_fit_on_new_task_after_solved_task_keeps_relus_active():
    rng = np.random.default_rng(0)
    hidden = [keras.layers.Dense(32, "relu"), keras.layers.Dense(32, "relu")]
    model = keras.Sequential([keras.Input((8,)), *hidden, keras.layers.Dense(4)])
    crossentropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(mslfun.MSLAdam(), crossentropy, steps_per_execution=100)
    labels, x = rng.integers(4, size=96_000), rng.normal(size=(96_000, 8))
    model.fit(3 * rng.normal(size=(4, 8))[labels] + x / 2, labels, verbose=0)
    x, y = x[:48_000], (np.sin(x[:48_000]) @ rng.normal(size=(8, 4))).argmax(1)
    model.fit(x, y, verbose=0)
    assert crossentropy(y, model(x)) < 0.45  # chance is 1.39; Adam() reaches 0.3 to 0.4
