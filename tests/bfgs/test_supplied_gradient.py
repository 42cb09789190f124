"""`jac=True`, and the error for a loss that hides a part of its gradient."""

import numpy as np
import pytest
import tensorflow as tf

import mslfun
from benchmarks.smooth.shared_trace import METHOD, minimize_numpy

SGD = mslfun.paper.sgd(0.25)


@pytest.mark.parametrize("method", [METHOD, mslfun.paper.sls()], ids=["bfgs", "armijo"])
def test_numpy_function_receives_nests_and_arguments_and_may_modify_them(method):
    def evaluate(params, target, name):
        params[name] -= target
        return np.sum(params["w"] ** 2) + params["b"] ** 2, {k: 2 * x for k, x in params.items()}

    start, target = {"w": np.zeros(2), "b": 1.0}, np.array([3.0, 4.0])
    result = mslfun.minimize(method, evaluate, start, target, "w", jac=True, tolerance=1e-6)
    assert result.converged
    np.testing.assert_allclose([*result.params["w"], result.params["b"]], [3, 4, 0], atol=1e-6)


def test_function_may_use_tensorflow_ops():
    result = minimize_numpy(lambda x: (tf.reduce_sum(tf.cosh(x - 2)), tf.sinh(x - 2)), np.ones(2))
    np.testing.assert_allclose(result.params, 2)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (np.sum, TypeError, r"\(loss, gradient\)"),
        (lambda x: (x, x), TypeError, "scalar"),
        (lambda x: (1.0, np.ones(3)), ValueError, r"shape \(2,\)"),
        (lambda x: {}["simulator"], KeyError, "simulator"),
    ],
)
def test_errors_keep_their_type(function, error, message):
    with pytest.raises(error, match=message):
        minimize_numpy(function, np.ones(2))


@pytest.mark.parametrize("options", [{"jit_compile": True}, {"has_aux": True}, {"jac": np.cos}])
def test_invalid_jac_raises(options):
    with pytest.raises(ValueError, match="`jac` must be"):
        mslfun.compile_minimize(METHOD, np.sin, **{"jac": True} | options)


def simulate(x):
    return tf.ensure_shape(tf.numpy_function(np.sin, [x], x.dtype), x.shape)


@tf.custom_gradient
def simulate_with_gradient(x):
    return simulate(x), lambda upstream: upstream * tf.cos(x)


@pytest.mark.parametrize(
    "term",
    [
        simulate,
        tf.function(simulate),
        lambda x: tf.cond(x > 0, lambda: simulate(x), lambda: x),
        lambda x: tf.reduce_sum(tf.map_fn(simulate, x * tf.ones(2))),
    ],
    ids=["direct", "function", "cond", "loop"],
)
def test_op_without_gradient_is_named(term):
    with pytest.raises(ValueError, match=r"tf\.numpy_function \(op PyFunc"):
        mslfun.minimize(METHOD, lambda x: term(x) + 1e-3 * x * x, 1.0)


def test_numpy_function_off_the_gradient_path_is_allowed():
    split = tf.function(lambda x, data: (x * x, simulate(data), simulate(x)))

    def compute_loss(x):
        index = tf.numpy_function(lambda x: np.int32(x > 0), [x], tf.int32)
        square, constant, _ = split(x, tf.zeros(()))
        constant += tf.stop_gradient(simulate(x)) + tf.cast(simulate(x) > 0, x.dtype)
        return tf.gather([0.0, 1.0], tf.reshape(index, ())) * square + constant

    result = mslfun.minimize(
        SGD, lambda x: compute_loss(x) + simulate_with_gradient(x), 1.0, steps=1
    )
    assert float(result.params) == pytest.approx(1 - 0.25 * (2 + np.cos(1)))
