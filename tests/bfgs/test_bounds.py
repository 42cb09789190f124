"""`minimize` within box bounds."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize

import mslfun
from benchmarks.smooth.bounded import BOUNDED_PROBLEMS
from benchmarks.smooth.shared_trace import METHOD
from mslfun import paper
from tests.bfgs.helpers import ROSENBROCK_START, compute_rosenbrock
from tests.keras.helpers import mark_slow


@pytest.mark.parametrize("name", ["decay_fit", "correlated_bvls", mark_slow("deblurring")])
def test_bfgs_matches_l_bfgs_b_and_evaluates_only_feasible_points(name):
    problem, points = BOUNDED_PROBLEMS[name](), []

    def evaluate(x):
        points.append(x)
        return problem.loss_and_gradient(x)

    bounds = problem.lower, problem.upper
    result = mslfun.minimize(METHOD, evaluate, problem.start, bounds=bounds, jac=True)
    expected = optimize.minimize(
        problem.loss_and_gradient, problem.start, jac=True, bounds=optimize.Bounds(*bounds), tol=0
    )
    assert result.converged and result.loss == pytest.approx(expected.fun, rel=1e-9)
    assert result.evaluations == len(points) < 1.5 * expected.nfev
    np.testing.assert_array_equal(np.clip(points, *bounds), points)
    np.testing.assert_array_equal(result.params == 0, expected.x == 0)
    assert result.gradient_norm < 1e-3 * np.linalg.norm(expected.jac)


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(paper.msl_c(), id="armijo"),
        pytest.param(mslfun.Method(mslfun.Nesterov(), mslfun.Constant(0.01)), id="nesterov"),
        pytest.param(mslfun.tuning_free(mslfun.Adam()), id="adam"),
        pytest.param(mslfun.tuning_free(mslfun.Soap()), id="soap", marks=pytest.mark.slow),
    ],
)
def test_other_directions_match_bounded_least_squares(method):
    rng = np.random.default_rng(0)
    matrix, target = rng.normal(size=(12, 6)), 3 * rng.normal(size=12)

    def compute_loss(x):
        x = tf.reshape(x, [-1])
        with tf.control_dependencies([tf.Assert(tf.reduce_all((x >= 0) & (x <= 0.5)), [x])]):
            return tf.reduce_sum((tf.linalg.matvec(matrix, tf.identity(x)) - target) ** 2)

    result = mslfun.minimize(method, compute_loss, np.ones((2, 3)), bounds=(0, 0.5))
    expected = optimize.lsq_linear(matrix, target, (0, 0.5), "bvls").x
    np.testing.assert_allclose(np.ravel(result.params), expected, atol=2e-3)


def test_armijo_tests_the_reduction_along_the_projected_path():
    method = mslfun.Method(mslfun.Gradient(), mslfun.Armijo(initial=100.0))
    result = mslfun.minimize(
        method, tf.reduce_sum, np.linspace(0.01, 1, 50), bounds=(0, None), tolerance=0
    )
    assert (result.reason, result.steps, result.loss) == ("tolerance", 2, 0)


@pytest.mark.parametrize("jit_compile", [False, mark_slow(True)])
def test_nested_bounds_clip_the_start_and_fix_a_parameter(jit_compile):
    start = {"rates": np.float32([5, -5, 0]), "pair": (np.float64(0), np.float64(0))}
    lower = {"rates": [-np.inf, 0.7, None], "pair": (2, -np.inf)}
    upper = {"rates": np.array([0.1, 9, 9]), "pair": 2}
    result = mslfun.minimize(
        METHOD,
        lambda p: sum(tf.reduce_sum(tf.cast(x - 0.5, "float64") ** 2) for x in tf.nest.flatten(p)),
        start,
        bounds=(lower, upper),
        keep_path=True,
        jit_compile=jit_compile,
    )
    path = np.float64(result.path["rates"])
    assert result.converged and path[:, 0].max() <= 0.1 and path[:, 1].min() >= 0.7
    np.testing.assert_allclose(path[[0, -1]], [[0.1, 0.7, 0], [0.1, 0.7, 0.5]], atol=1e-6)
    np.testing.assert_allclose(result.params["pair"], [2, 0.5], atol=1e-6)


def test_infinite_gradient_at_an_active_bound():
    result = mslfun.minimize(
        METHOD, lambda x: tf.sqrt(x[0]) + (x[1] - 3) ** 2, np.ones(2), bounds=(0, np.inf)
    )
    assert result.converged
    np.testing.assert_allclose(result.params, [0, 3], rtol=1e-7)


@pytest.mark.slow
def test_inactive_bounds_do_not_change_the_trajectory():
    unbounded, bounded = (
        mslfun.minimize(METHOD, compute_rosenbrock, ROSENBROCK_START, bounds=bounds, steps=20)
        for bounds in (None, (-100, 100))
    )
    np.testing.assert_allclose(bounded.history.loss, unbounded.history.loss, rtol=1e-6)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        (({"a": 0, "b": [0, 3]}, 2), r"params\[b\]\[1\].*lower=3, upper=2"),
        ((np.nan, 1), r"params\[a\].*lower=nan"),
        (({"a": 0}, 1), r"expected the keys \['a', 'b'\]"),
        ((0, {"a": 1, "b": [1, 2, 3]}), r"params\[b\].*shape \(2,\)"),
        (("low", 1), "must be numbers"),
        ([(0, 1), (0, 1)], r"zip\(\*pairs\)"),
        ([[0, 1], [2, 3]], r"zip\(\*pairs\)"),
        (1.0, r"\(lower, upper\)"),
    ],
)
def test_invalid_bounds_raise(bounds, message):
    with pytest.raises(ValueError, match=message):
        mslfun.minimize(METHOD, lambda p: p["a"], {"a": 1.0, "b": np.ones(2)}, bounds=bounds)
