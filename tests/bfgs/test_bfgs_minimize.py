"""`minimize` with `BFGS`, as a replacement for `scipy.optimize.minimize`."""

import math

import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize

import mslfun
from benchmarks.smooth.classic import PROBLEMS
from benchmarks.smooth.libraries import TF
from benchmarks.smooth.shared_trace import METHOD
from tests.bfgs.helpers import ROSENBROCK_START, compute_rosenbrock
from tests.core.helpers import convert_to_bytes
from tests.keras.helpers import mark_slow, run_python


@pytest.mark.parametrize(
    "name", ["gaussian_process_fit", *map(mark_slow, ["bard", "logistic_fit", "curve_fit"])]
)
def test_result_matches_scipy(name):
    problem = PROBLEMS[name]

    @tf.function(autograph=False)
    def differentiate(x):
        loss = problem.loss(TF, x)
        return loss, tf.convert_to_tensor(tf.gradients(loss, x)[0])

    def evaluate(x):
        return [value.numpy() for value in differentiate(x)]

    expected = optimize.minimize(evaluate, problem.start, jac=True, method="BFGS", tol=1e-9)
    result = mslfun.minimize(METHOD, lambda x: problem.loss(TF, x), problem.start)
    assert result.converged and result.evaluations < 2 * expected.nfev
    np.testing.assert_allclose(result.params, expected.x, rtol=1e-5, atol=1e-7)
    loss, gradient = evaluate(result.params)
    np.testing.assert_allclose(result.loss, loss)
    np.testing.assert_allclose(result.gradient_norm, np.linalg.norm(gradient))


def test_float32_run_returns_aux_and_counts_every_evaluation():
    call_count = tf.Variable(0.0)

    def compute_loss(p):
        call_count.assign_add(1)
        return 3 + compute_rosenbrock([p["a"], p["b"]]), {"sum": p["a"] + p["b"]}

    result = mslfun.minimize(METHOD, compute_loss, {"a": -1.2, "b": 1.0}, has_aux=True)
    assert result.reason == "converged" and result.evaluations == call_count.numpy() < 80
    np.testing.assert_allclose([result.loss, result.aux["sum"]], [3, 2], rtol=1e-4)
    assert "converged=True" in repr(result) and "params={a: " in repr(result)


def test_callback_observes_the_same_run_and_can_stop_it():
    results, max_steps = [], math.inf

    def record(result):
        results.append(result)
        return result.steps >= max_steps

    expected = mslfun.minimize(METHOD, compute_rosenbrock, ROSENBROCK_START, keep_path=True)
    solve = mslfun.compile_minimize(
        METHOD, compute_rosenbrock, keep_path=True, callback=record, every=10
    )
    result = solve(ROSENBROCK_START)
    assert convert_to_bytes(result.path) == convert_to_bytes(expected.path)
    assert convert_to_bytes(result.history) == convert_to_bytes(expected.history)
    assert [x.steps for x in results] == [*range(10, expected.steps, 10), expected.steps]
    assert results[0].loss == expected.history.loss[10]
    max_steps = 20
    assert (solve(ROSENBROCK_START).reason, results[-1].steps) == ("callback", 20)


@pytest.mark.parametrize("jit_compile", [False, mark_slow(True)])
def test_run_with_a_large_state_equals_one_that_copies_it(monkeypatch, jit_compile):
    """Such a run is one chunk, and updates its history in place."""
    method = mslfun.tuning_free(mslfun.BFGS(max_dense=1, pairs=48))
    weights = np.logspace(0, 3, 200)
    arguments = method, lambda x: tf.reduce_sum(weights * x * x), np.ones(200)
    expected = mslfun.minimize(*arguments, steps=60)
    monkeypatch.setattr("mslfun.directions.bfgs._MAX_COPIED_SIZE", 0)
    monkeypatch.setattr("mslfun.minimization._LARGE_PARAMETER_COUNT", 0)
    result = mslfun.minimize(*arguments, steps=60, jit_compile=jit_compile)
    np.testing.assert_allclose(result.history.loss, expected.history.loss, rtol=1e-6)


def minimize_shifting_loss(period, **options):
    def compute_loss(x, index):
        return compute_rosenbrock(x - tf.cast(tf.minimum(index // period, 5), x.dtype) / 10)

    return mslfun.minimize(METHOD, compute_loss, ROSENBROCK_START, batch=lambda i: i, **options)


def test_batch_may_change_occasionally():
    result = minimize_shifting_loss(15)
    assert result.converged
    np.testing.assert_allclose(result.params, 1.5, rtol=1e-7)


@pytest.mark.slow
def test_mini_batches_raise_under_xla():
    with pytest.raises(ValueError, match="mini-batches"):
        minimize_shifting_loss(1, jit_compile=True)


def test_mini_batches_raise_in_a_custom_loop():
    train_step = mslfun.compile_step(METHOD, lambda x, shift: compute_rosenbrock(x) + shift)
    params, state = tf.constant(ROSENBROCK_START), mslfun.init(METHOD, ROSENBROCK_START)
    with pytest.raises(tf.errors.InvalidArgumentError, match="mini-batches"):
        for shift in np.arange(5.0):
            params, state, _ = train_step(params, state, np.array(shift))


@pytest.mark.parametrize(
    ("loss_fn", "params", "message"),
    [
        (lambda x: np.sum(x**2), ROSENBROCK_START, "TensorFlow ops"),
        (optimize.rosen, ROSENBROCK_START, "jac=True"),
        (lambda x: math.exp(x[0]), ROSENBROCK_START, "TensorFlow ops"),
        (lambda x: x.numpy().sum(), ROSENBROCK_START, "TensorFlow ops"),
        (lambda x: tf.reduce_sum((x - 1) ** 2), [1.0, 2.0], r"np\.array\(params\)"),
        (lambda x: tf.reduce_sum(0.5 * x), [1.0, 2.0], r"np\.array\(params\)"),
    ],
)
def test_loss_written_for_scipy_raises_with_the_remedy(loss_fn, params, message):
    with pytest.raises(TypeError, match=message):
        mslfun.minimize(METHOD, loss_fn, params)


@pytest.mark.parametrize(
    ("method", "bounds"), [(METHOD, (-np.inf, [0.5, np.inf])), mark_slow(mslfun.paper.sls(), None)]
)
def test_finite_run_passes_check_numerics(method, bounds):
    tf.debugging.enable_check_numerics()
    try:
        result = mslfun.minimize(method, compute_rosenbrock, np.zeros(2), bounds=bounds, steps=60)
    finally:
        tf.debugging.disable_check_numerics()
    assert result.loss < 0.5


@pytest.mark.slow
def test_numpy_behavior_is_supported():
    run_python("""
import numpy as np, scipy.optimize, tensorflow as tf, mslfun
tf.experimental.numpy.experimental_enable_numpy_behavior()
for dtype, upper in [("float32", np.inf), ("float64", 0.5)]:
    result = mslfun.minimize(
        mslfun.tuning_free(mslfun.BFGS()),
        lambda x: tf.reduce_sum(tf.cosh(x - 1)),
        np.zeros(2, dtype),
        bounds=None if upper == np.inf else (0, upper),
    )
    assert result.converged and np.allclose(result.params, min(upper, 1), atol=1e-3)
""")
