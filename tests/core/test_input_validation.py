"""Invalid input raises an error that names the argument and the value received."""

import numpy as np
import pytest
import tensorflow as tf

import mslfun
from mslfun import paper, problems
from tests.core.helpers import take_first_step

METHOD = paper.msl_adam()
X = tf.ones(2)


@pytest.mark.parametrize(
    ("constructor", "field", "values"),
    [
        (mslfun.SGDM, "beta", [-0.1, 1, 1.5, np.nan, "0.9", None, [0.9], np.ones(2) / 2]),
        (mslfun.HeavyBall, "beta", [1]),
        (mslfun.Nesterov, "beta", [1]),
        (mslfun.Adam, "beta", [1]),
        (mslfun.Adam, "beta_2", [1, -1]),
        (mslfun.Adam, "epsilon", [0]),
        (mslfun.RMSprop, "beta_2", [1]),
        (mslfun.Adagrad, "epsilon", [0]),
        (mslfun.AdaBound, "ratio", [0]),
        (mslfun.Ramp, "cap", [1.1]),
        (mslfun.Armijo, "c", [0, 1, -0.5, np.nan]),
        (mslfun.Armijo, "initial", [0, np.inf]),
        (mslfun.Armijo, "growth", [0.9]),
        (mslfun.Armijo, "shrink", [1, 2]),
        (mslfun.Armijo, "max_trials", [0, 2.5, np.inf, None]),
        (mslfun.Constant, "size", [0, -1]),
        (mslfun.PolyakStep, "c", [0]),
        (mslfun.PolyakStep, "largest", [0]),
        (mslfun.PolyakStep, "lower_bound", [-np.inf, None]),
        (mslfun.Correct, "damping", [1]),
        (mslfun.Restart, "forget", ["nothing"]),
        (paper.msl_adam, "batches_per_epoch", [0, 0.5, np.inf]),
        (paper.optimal_heavy_ball, "kappa", [0.5, np.inf]),
        (paper.optimal_heavy_ball, "curvature", [0]),
        (paper.adabound, "final", [0]),
        (problems.separable, "margin", [0, 1]),
        (problems.separable, "rows", [1]),
        (problems.separable, "features", [1]),
    ],
)
def test_out_of_range_hyperparameter_raises(constructor, field, values):
    for value in values:
        with pytest.raises(ValueError, match=f"`{field}` must be .* Received: {field}="):
            constructor(**{field: value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mslfun.Method(mslfun.Adam, mslfun.Armijo()), r"`direction`.*mslfun.Adam\(\)"),
        (lambda: mslfun.Method(mslfun.Adam(), mslfun.Restart()), r"`rule`.*mslfun.Armijo\(\)"),
        (lambda: mslfun.Method(mslfun.Adam(), mslfun.Armijo(), "restart"), "`repair`"),
        (lambda: mslfun.MomentumFree(0.1), "`rule`"),
        (lambda: mslfun.init(mslfun.Adam(), X), "`method` must be a mslfun.Method"),
        (lambda: mslfun.compile_step(paper.msl_adam, problems.square), "`method`"),
        (lambda: mslfun.minimize("adam", problems.square, X), "`method`"),
        (lambda: mslfun.step(METHOD, problems.square, X, None), "`state`.*mslfun.init"),
    ],
)
def test_argument_of_wrong_type_raises(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize(
    ("direction", "rule", "advice"),
    [
        (mslfun.PolyakMomentum(), mslfun.Armijo(), "MomentumFree"),
        (mslfun.Nesterov(), mslfun.MomentumFree(mslfun.Armijo()), "inner rule alone"),
        (mslfun.Adam(), mslfun.PolyakStep(), "Armijo"),
        (mslfun.RMSprop(), mslfun.MomentumFree(mslfun.PolyakStep()), "Armijo"),
    ],
)
def test_incompatible_direction_and_rule_raise(direction, rule, advice):
    received = f"rule={type(rule).__name__}, direction={type(direction).__name__}"
    with pytest.raises(ValueError, match=f"not compatible .*{advice}.* Received: {received}"):
        mslfun.Method(direction, rule)


@pytest.mark.parametrize(
    "params", [True, [1.0, tf.constant(2)], tf.ones(2, tf.float16), np.ones(2, complex)], ids=str
)
def test_non_float_params_raise(params):
    with pytest.raises(TypeError, match=r"`params` must be float32 or float64.*tf.cast"):
        mslfun.minimize(METHOD, problems.square, params)


@pytest.mark.parametrize("params", [None, {"w": X, "b": None}], ids=["bare", "nested"])
def test_none_in_params_raises(params):
    with pytest.raises(TypeError, match=r"`params`.*None"):
        mslfun.init(METHOD, params)


@pytest.mark.parametrize("params", [[], {}, np.zeros((0, 3))], ids=str)
def test_empty_params_raise(params):
    with pytest.raises(ValueError, match="`params` is empty"):
        mslfun.init(METHOD, params)


def test_params_without_static_shape_raise():
    with pytest.raises(ValueError, match="`params` need static shapes"):
        tf.function(lambda x: mslfun.init(METHOD, x)).get_concrete_function(tf.TensorSpec([None]))


@pytest.mark.parametrize("run", [take_first_step, mslfun.minimize])
@pytest.mark.parametrize(
    ("loss_fn", "error", "message"),
    [
        (tf.square, ValueError, "float scalar.*tf.reduce_mean"),
        (tf.argmax, ValueError, "float scalar.* returned int64"),
        (lambda x: (x[0], x[1]), TypeError, "scalar tensor.* returned a tuple"),
        (lambda x: None, TypeError, "scalar tensor.* returned a NoneType"),
        (lambda x: tf.constant(1.0), ValueError, "no gradient with respect to `params`"),
    ],
)
def test_invalid_loss_raises(run, loss_fn, error, message):
    with pytest.raises(error, match=message):
        run(METHOD, loss_fn, X)


@pytest.mark.parametrize(
    ("method", "params"),
    [
        (METHOD, tf.ones(3)),
        (METHOD, tf.ones(1)),
        (METHOD, [X, X]),
        (METHOD, tf.ones(2, tf.float64)),
        (paper.msl_sgdm_c(), X),
        (paper.adam(), X),
    ],
)
def test_mismatched_state_raises(method, params):
    state = mslfun.init(method, params)
    for train_step in (
        mslfun.compile_step(METHOD, problems.square),
        lambda *args: mslfun.step(METHOD, problems.square, *args),
    ):
        with pytest.raises(ValueError, match=r"`state` does not match .*mslfun.init"):
            train_step(X, state)


def test_mismatched_gradient_count_raises():
    with pytest.raises(ValueError, match=r"Expected 1 gradients.* Received 2"):
        mslfun.update(METHOD, problems.square, lambda x: (x[0], [x, x]), X, mslfun.init(METHOD, X))


@pytest.mark.parametrize(
    ("name", "value"), [("steps", 0), ("steps", 2.5), ("tolerance", -1), ("tolerance", np.nan)]
)
def test_invalid_minimize_argument_raises(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        mslfun.minimize(METHOD, problems.square, X, **{name: value})


def test_minimize_inside_tf_function_raises():
    with pytest.raises(RuntimeError, match=r"use `mslfun.step`"):
        tf.function(lambda: mslfun.minimize(METHOD, problems.square, X).params)()


def test_unimplemented_generic_function_raises():
    class Unimplemented(mslfun.extend.Direction):
        pass

    with pytest.raises(
        NotImplementedError, match=r"Unimplemented.*mslfun.extend.compute_direction.dispatch"
    ):
        take_first_step(mslfun.Method(Unimplemented(), mslfun.Armijo()), problems.square, X)


@pytest.mark.parametrize(("integers", "floats"), [(3, 3.0), (np.array([3]), np.array([3.0]))])
def test_integer_params_equal_float_params(integers, floats):
    method = mslfun.paper.sgd(0.25)
    actual, expected = (
        mslfun.step(method, mslfun.problems.square, x, mslfun.init(method, x))[0]
        for x in (integers, floats)
    )
    np.testing.assert_array_equal(actual, expected, strict=True)
