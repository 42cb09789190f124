"""`optimizer.minimize` in custom training loops."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from tests.keras.helpers import (
    FUNCTION_MODES,
    X,
    Y,
    assert_all_close,
    compile_model,
    compute_mse,
    fit_model,
    iterate_batches,
    make_armijo_optimizer,
    make_stochastic_model,
    make_unbuilt_model,
    mark_slow,
    read_values,
)

MODES = [mark_slow("eager"), "graph", mark_slow("xla")]


@pytest.mark.parametrize("mode", MODES)
def test_minimize_equals_fit(mode):
    model, optimizer = make_stochastic_model(), make_armijo_optimizer()

    @FUNCTION_MODES[mode]
    def train(x, y):
        def loss():
            return tf.reduce_mean((model(x, training=True) - y) ** 2)

        return optimizer.minimize(loss, model.trainable_variables)

    losses = [train(X, Y) for _ in range(4)]
    reference = compile_model(
        make_stochastic_model(), make_armijo_optimizer(), jit_compile=mode == "xla"
    )
    assert_all_close(losses, fit_model(reference, batch_size=len(X), epochs=4)["loss"], 1e-5)
    assert_all_close(read_values(model.variables), read_values(reference.variables), 1e-5)
    assert optimizer.counts["trials"] > 6


@pytest.mark.slow
def test_tf_variables_converge():
    x, optimizer = tf.Variable([3.0, -2.0]), mslfun.MSLAdam(total_steps=600)
    train = tf.function(lambda: optimizer.minimize(lambda: tf.reduce_sum((x - 1) ** 2), x))
    for _ in range(600):
        train()
    np.testing.assert_allclose(x.numpy(), 1, atol=1e-2)


@pytest.mark.parametrize("mode", MODES)
def test_loop_that_skips_every_batch_stops(mode):
    x, optimizer = tf.Variable(0.0), mslfun.MSLAdam()
    train = FUNCTION_MODES[mode](lambda: optimizer.minimize(lambda: tf.sqrt(x), [x]))
    assert [float(train()) for _ in range(49)] == [0.0] * 49
    if mode == "xla":
        assert np.isnan(train())
    else:
        with pytest.raises((FloatingPointError, tf.errors.InvalidArgumentError), match="NaN"):
            train()


def test_invalid_arguments_raise():
    x = tf.Variable([1.0, 2.0])
    with pytest.raises(ValueError, match="scalar"):
        mslfun.MSLAdam().minimize(lambda: x * x, [x])
    with pytest.raises(TypeError, match="function"):
        mslfun.MSLAdam().minimize(tf.reduce_sum(x), [x])
    with pytest.raises(ValueError, match="empty"):
        mslfun.MSLAdam().minimize(lambda: tf.reduce_sum(x), [])


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize(
    "make_optimizer",
    [mslfun.MSLAdam, lambda: mslfun.MSLOptimizer(mslfun.paper.msl_c())],
    ids=["default", "paper"],
)
def test_aux_is_evaluated_before_the_step(make_optimizer, mode):
    model, optimizer = keras.Sequential([keras.Input((6,)), make_unbuilt_model()]), make_optimizer()

    @FUNCTION_MODES[mode]
    def step(x, y):
        def loss():
            predicted = model(x)
            return compute_mse(predicted, y), {"predicted": predicted, "rows": tf.shape(x)[0]}

        return optimizer.minimize(loss, model.trainable_variables, has_aux=True)

    for x, y in iterate_batches(3):
        expected = model(x)
        loss, aux = step(x, y)
        np.testing.assert_allclose(aux["predicted"], expected, atol=1e-5)
        assert float(loss) == pytest.approx(float(compute_mse(expected, y)), rel=1e-5)
        assert aux["rows"] == 32
        assert np.any(model(x) != expected)
