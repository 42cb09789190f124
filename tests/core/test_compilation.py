"""`compile_step` and `minimize` match eager steps, also if XLA compiles the update."""

import functools
import pickle

import attrs
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from mslfun import paper, problems
from tests.core.helpers import run_steps


@pytest.mark.parametrize(
    "method",
    [mslfun.tuning_free(mslfun.Adam()), pytest.param(paper.msl_c(), marks=pytest.mark.slow)],
)
def test_large_params_match_eager_steps(method):
    rng = np.random.default_rng(0)
    params, curvature = list(rng.normal(size=(3, 2**17))), rng.uniform(1, 100, 2**17)

    def loss_fn(params):
        return tf.reduce_sum(curvature * tf.stack(params) ** 2)

    def compute_final_params(train_step):
        return run_steps(train_step, params, mslfun.init(method, params), [()] * 6)[0]

    expected = compute_final_params(functools.partial(mslfun.step, method, loss_fn))
    np.testing.assert_allclose(
        compute_final_params(mslfun.compile_step(method, loss_fn)), expected, atol=1e-9
    )


def test_methods_with_different_epsilon_do_not_share_compiled_update():
    x = tf.ones(2**17)
    for epsilon in (1.0, 2.0):
        method = mslfun.Method(mslfun.Adagrad(epsilon), mslfun.Constant(1.0))
        actual = mslfun.minimize(method, problems.square, x, steps=1).params
        np.testing.assert_allclose(actual, 1 - 2 / (2 + epsilon), rtol=1e-6)


@attrs.frozen
class SignInNumPy(mslfun.extend.Direction):
    pass


@mslfun.extend.compute_direction.dispatch
def _(direction: SignInNumPy, state, inputs):
    sign = tf.numpy_function(np.sign, [inputs.gradient], tf.float32)
    return tf.reshape(sign, inputs.params.shape), state


def test_per_tensor_direction_does_not_need_xla():
    x = tf.ones(2**18)
    method = mslfun.Method(SignInNumPy(), mslfun.Constant(0.25))
    assert np.all(mslfun.minimize(method, problems.square, x, steps=2).params == 0.5)


def test_compiled_step_on_large_params_is_differentiable():
    x, scale = tf.ones(2**18), tf.Variable(1.0)
    method = paper.sgd(0.25)
    train_step = mslfun.compile_step(method, lambda x: scale * problems.square(x))
    with tf.GradientTape() as tape:
        actual = train_step(x, mslfun.init(method, x))[0][0]
    assert (float(actual), float(tape.gradient(actual, scale))) == (0.5, -0.5)


def test_compiled_step_can_be_pickled():
    method = paper.sgd(0.25)
    train_step = pickle.loads(pickle.dumps(mslfun.compile_step(method, problems.square)))
    assert float(train_step(1.0, mslfun.init(method, 1.0))[0]) == 0.5
