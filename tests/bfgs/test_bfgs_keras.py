"""`MSLBFGS` under `fit` and `optimizer.minimize`."""

import attrs
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mslfun
from tests.core.helpers import convert_to_bytes
from tests.keras.helpers import TRUE_KERNEL, X, Y, compile_model, make_model, mark_slow

NONLINEAR_Y = np.sin(X[:, :1]) * X[:, 1:2]


def fit_full_batch(model, steps, x=X, y=NONLINEAR_Y):
    data = tf.data.Dataset.from_tensors((x, y)).repeat()
    model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0)
    return float(np.mean((model(x) - y) ** 2))


@pytest.mark.parametrize("jit_compile", [False, mark_slow(True)], ids=["graph", "xla"])
@pytest.mark.slow
def test_saved_model_resumes_exactly(jit_compile, tmp_path):
    optimizer = mslfun.MSLBFGS(max_dense=10 if jit_compile else 2500, pairs=32)
    model = compile_model(make_model(), optimizer, jit_compile=jit_compile)
    checkpoint_loss = fit_full_batch(model, 25)
    model.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    assert fit_full_batch(model, 75) == fit_full_batch(resumed, 75) < checkpoint_loss / 5
    assert convert_to_bytes(model.get_weights()) == convert_to_bytes(resumed.get_weights())


@pytest.mark.slow
def test_fit_after_adam_reduces_the_loss_thirtyfold_on_resampled_points():
    model = compile_model(make_model(), keras.optimizers.Adam(0.01))
    adam_loss = fit_full_batch(model, 100)
    compile_model(model, mslfun.MSLBFGS())
    for x in np.random.default_rng(1).normal(size=(4, 512, 6)).astype("float32"):
        fit_full_batch(model, 60, x, np.sin(x[:, :1]) * x[:, 1:2])
    assert np.mean((model(X) - NONLINEAR_Y) ** 2) < adam_loss / 30


@pytest.mark.slow
def test_converged_run_takes_no_step_until_the_data_changes():
    model = compile_model(keras.Sequential([keras.Input((6,)), layers.Dense(1)]), mslfun.MSLBFGS())
    for y in (Y + NONLINEAR_Y, Y):
        model.fit(X, y, batch_size=len(X), epochs=50, verbose=0)
        weights, trials = model.get_weights(), model.optimizer.counts["trials"]
        expected = np.linalg.lstsq(np.c_[X, np.ones(len(X))], y, rcond=None)[0]
        np.testing.assert_allclose(np.r_[weights[0][:, 0], weights[1]], expected[:, 0], atol=1e-5)
        model.fit(X, y, batch_size=len(X), epochs=5, verbose=0)  # in another order each time
        assert convert_to_bytes(model.get_weights()) == convert_to_bytes(weights)
        assert model.optimizer.counts["trials"] == trials


@pytest.mark.slow
def test_mini_batches_raise_and_a_later_full_batch_fit_succeeds():
    model = compile_model(make_model(), mslfun.MSLBFGS(), jit_compile=True)
    with pytest.raises(ValueError, match=r"batch_size=len\(x\)"):
        model.fit(X, Y, batch_size=64, epochs=100, verbose=0)
    assert model.optimizer.counts["steps"] == 4
    with pytest.raises(ValueError, match="mini-batches"):
        model.fit(X, Y, batch_size=64, verbose=0)
    model.fit(X[:64], Y[:64], batch_size=64, epochs=10, verbose=0)


def test_dropout_raises():
    model = compile_model(make_model(lambda: layers.Dropout(0.1)), mslfun.MSLBFGS())
    with pytest.raises(ValueError, match="dropout"):
        fit_full_batch(model, 5)


@pytest.mark.parametrize("mode", ["eager", "graph", mark_slow("xla")])
def test_custom_loop_solves_a_fixed_loss_and_raises_on_a_changing_one(mode):
    x, optimizer = tf.Variable([3.0, -1.0], dtype=tf.float64), mslfun.MSLBFGS()

    def train_step(target):
        return optimizer.minimize(lambda: tf.reduce_sum(tf.cosh(x - target)), [x])

    train_step = (
        train_step if mode == "eager" else tf.function(train_step, jit_compile=mode == "xla")
    )
    for _ in range(12):
        train_step(np.array(1.5))
    np.testing.assert_allclose(x, 1.5, rtol=1e-6)
    if mode == "xla":  # XLA ignores assertions
        assert np.isnan([train_step(np.array(t)) for t in (2.0, 3.0, 4.0)][-1])
        return
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="mini-batches"):
        [train_step(np.array(t)) for t in (2.0, 3.0, 4.0)]


@pytest.mark.slow
def test_two_replicas_match_one_device(strategy):
    with strategy.scope():
        mirrored = compile_model(make_model(), mslfun.MSLBFGS())
    single_device = compile_model(make_model(), mslfun.MSLBFGS())
    assert fit_full_batch(mirrored, 8) == pytest.approx(fit_full_batch(single_device, 8), rel=1e-3)


def test_options_that_corrupt_the_curvature_raise():
    x = tf.Variable(1.0)
    with pytest.raises(ValueError, match=r"optimizer\.minimize"):
        mslfun.MSLBFGS().apply_gradients([(tf.ones(()), x)])
    for name in ("weight_decay", "clipnorm", "gradient_accumulation_steps"):
        with pytest.raises(ValueError, match=name):
            mslfun.MSLBFGS(**{name: 2})
    with pytest.raises(ValueError, match="weight_decay"):
        mslfun.MSLOptimizer(mslfun.tuning_free(mslfun.BFGS()), weight_decay=0.1)
    with pytest.raises(ValueError, match="constraint"):
        fit_full_batch(compile_model(make_model(kernel_constraint="non_neg"), mslfun.MSLBFGS()), 1)


@pytest.mark.slow
def test_learning_rate_and_scheduler_have_no_effect():
    def fit_weights(optimizer, *callbacks):
        model = compile_model(make_model(), optimizer)
        model.fit(X, NONLINEAR_Y, len(X), 8, verbose=0, callbacks=list(callbacks), shuffle=False)
        return convert_to_bytes(model.get_weights())

    decay = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    assert fit_weights(mslfun.MSLBFGS(1e-3), decay) == fit_weights(mslfun.MSLBFGS())


def test_targets_near_ten_million_reach_the_least_squares_solution():
    model = compile_model(keras.Sequential([keras.Input((6,)), layers.Dense(1)]), mslfun.MSLBFGS())
    fit_full_batch(model, 100, X, 1e7 + 1e5 * Y)
    kernel, bias = model.get_weights()
    np.testing.assert_allclose(bias, 1e7, rtol=1e-5)
    np.testing.assert_allclose(kernel / 1e5, TRUE_KERNEL, atol=1e-3)


def test_custom_rule_with_a_termination_test_keeps_its_learning_rate_and_weight_decay():
    @attrs.frozen
    class TerminatingRule(mslfun.Constant): ...

    @mslfun.extend.get_traits.dispatch
    def _(rule: TerminatingRule):
        status = mslfun.extend.TerminationStatus(*map(tf.constant, (False, False, 0.0)))
        return mslfun.extend.RuleTraits(check_termination=lambda state: status)

    method, x = mslfun.Method(mslfun.Gradient(), TerminatingRule(1.0)), tf.Variable(1.0)
    mslfun.MSLOptimizer(method, 0.125, weight_decay=2.0).minimize(lambda: x * x, [x])
    assert float(x) == 1 - 0.125 * (2 + 2)
