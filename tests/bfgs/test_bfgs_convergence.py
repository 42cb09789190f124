"""`BFGS` reports convergence only at a minimum, in any units."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize

import mslfun
from benchmarks.smooth.classic import PROBLEMS
from benchmarks.smooth.libraries import TF
from benchmarks.smooth.shared_trace import METHOD, add_gradient, minimize_numpy


def assert_matches_least_squares(compute_residuals, start, truth):
    expected = optimize.least_squares(compute_residuals, truth, method="lm", x_scale="jac")
    result = minimize_numpy(add_gradient(compute_residuals), np.array(start, float))
    assert result.converged
    assert result.loss == pytest.approx(2 * expected.cost, rel=1e-6)


@pytest.mark.parametrize("factor", [1e9, 1e10, 1e11])
@pytest.mark.parametrize("energy", [6e4, 6.8e4, 8e4])
def test_arrhenius_fit_matches_least_squares(factor, energy):
    temperatures = np.linspace(300, 400, 30)
    rates = (
        1e10 * np.exp(-7e4 / 8.314 / temperatures) * np.random.default_rng(0).normal(1, 0.02, 30)
    )
    assert_matches_least_squares(
        lambda p: p[0] * np.exp(-p[1] / 8.314 / temperatures) / rates - 1,
        [factor, energy],
        [1e10, 7e4],
    )


def test_growth_curve_fit_avoids_the_plateau_where_the_model_is_zero():
    def predict(p):
        return p[0] / (1 + np.exp(p[1] - p[2] * np.arange(1, 16))) ** (1 / p[3])

    truth = [700, 5.3, 0.76, 1.28]
    observed = predict(truth) + np.random.default_rng(0).normal(0, 20, 15)
    assert_matches_least_squares(lambda p: predict(p) - observed, [100, 10, 1, 1], truth)


@pytest.mark.parametrize("time_unit", [1e-4, 1, 1e4])
def test_rate_that_starts_at_zero_is_found_in_any_unit(time_unit):
    times = np.linspace(0, 5, 20) * time_unit
    observed = 3 * np.exp(-0.7 * times / time_unit) + np.random.default_rng(0).normal(0, 0.01, 20)
    truth = [3, 0.7 / time_unit]
    assert_matches_least_squares(lambda p: p[0] * np.exp(-p[1] * times) - observed, [1, 0], truth)


def test_trajectory_is_independent_of_units():
    evaluate = add_gradient(lambda x: np.array([10 * (x[1] - x[0] ** 2), 1 - x[0], 1]))
    units, start = 2.0 ** np.array([40, -30]), np.array([-1.2, 1])
    expected = minimize_numpy(evaluate, start)
    result = minimize_numpy(
        lambda x: (evaluate(x / units)[0], evaluate(x / units)[1] / units), start * units
    )
    np.testing.assert_allclose(result.history.loss, expected.history.loss, rtol=1e-12)
    assert result.converged and result.evaluations == expected.evaluations


@pytest.mark.parametrize("target", [1e7, -1e12])
def test_float32_minimum_far_from_the_start(target):
    result = minimize_numpy(
        lambda x: (np.sum((x - target) ** 2), 2 * (x - target)), np.zeros(3, "float32")
    )
    assert result.converged
    np.testing.assert_allclose(result.params, target, rtol=1e-6)


@pytest.mark.parametrize(
    ("size", "dtype"), [(3, "float32"), pytest.param(200, "float64", marks=pytest.mark.slow)]
)
def test_regressions_whose_features_span_eight_decades(size, dtype):
    rng = np.random.default_rng(0)
    for start_scale in [0, 1, 1e-6] * 3:
        scales = np.append(1, 10 ** rng.uniform(-4, 4, size - 1))
        features = np.c_[np.ones(3 * size + 20), rng.normal(1, 1, (3 * size + 20, size - 1))]
        targets = 1e7 + 1e4 * (features @ rng.normal(size=size) + rng.normal(size=len(features)))
        matrix, y = (features * scales).astype(dtype), targets.astype(dtype)
        result = minimize_numpy(
            lambda x, a=matrix, y=y: (np.sum((a @ x - y) ** 2), 2 * (a @ x - y) @ a),
            (start_scale * rng.normal(size=size)).astype(dtype),
        )
        assert result.converged
        assert result.loss == pytest.approx(np.linalg.lstsq(features, targets)[1][0], rel=1e-2)


def test_peak_whose_parameters_span_fifteen_decades():
    def predict(p):
        return p[0] / (1 + ((np.linspace(0.99e9, 1.01e9, 101) - p[1]) / p[2]) ** 2)

    truth = np.array([2e-6, 1.001e9, 3e6])
    observed = predict(truth) + np.random.default_rng(0).normal(0, 1e-9, 101)
    result = minimize_numpy(
        add_gradient(lambda p: predict(p) - observed), np.array([1e-6, 1e9, 2e6])
    )
    assert result.converged
    np.testing.assert_allclose(result.params, truth, rtol=1e-3)


def test_float32_poisson_regression_with_a_large_feature():
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(500), rng.normal(size=500), rng.normal(5e4, 1.5e4, 500)].astype("float32")
    y = rng.poisson(np.exp(x @ [0.5, 0.4, 1e-5])).astype("float32")
    expected = np.zeros(3)
    for _ in range(30):  # Newton's method
        mean = np.exp(x @ expected)
        expected -= np.linalg.solve(x.T * mean @ x, x.T @ (mean - y))
    result = minimize_numpy(
        lambda w: (np.sum(np.exp(x @ w) - y * (x @ w)), (np.exp(x @ w) - y) @ x),
        np.zeros(3, "float32"),
    )
    assert result.converged
    np.testing.assert_allclose(result.params, expected, rtol=0.02)


def test_start_on_a_plateau_is_left_or_reported():
    def evaluate_well(x):
        well = np.exp(-np.sum((x - 10) ** 2))
        return 1 - well, 2 * (x - 10) * well

    result = minimize_numpy(evaluate_well, np.array([1.0, 1.0]))
    assert not result.converged or result.loss < 1e-12
    result = minimize_numpy(lambda x: (1 + np.exp(-x).sum(), -np.exp(-x)), np.array([50.0, 50.0]))
    assert result.reason == "stalled" and result.steps < 20


def test_region_of_nonfinite_loss_is_avoided_and_is_not_a_minimum():
    def solve(start, weight):
        return minimize_numpy(lambda x: (np.sum(x - weight * np.log(x)), 1 - weight / x), start)

    start = np.array([0.05, 30.0])
    result = solve(start, 1e-3)
    assert result.converged
    np.testing.assert_allclose(result.params, 1e-3, rtol=1e-6)
    assert solve(start, 0).reason == "stalled"
    assert solve(-start, 1).reason == "non_finite"


def test_wrong_gradient_stalls():
    result = minimize_numpy(lambda x: (x @ x, -2 * x), np.ones(2))
    assert (result.reason, result.steps, result.loss) == ("stalled", 2, 2.0)


def test_one_parameter_from_any_start():
    solve = mslfun.compile_minimize(METHOD, lambda x, a: tf.sqrt(1 + (x - a) ** 2))
    for start, expected in [(3.0, 3.0), (0.0, 1e4), (5.0, 0.0), (1e9, 1e9 + 2), (1e-30, 1.0)]:
        result = solve(np.float64(start), np.array(expected))
        assert result.converged and float(result.params) == pytest.approx(expected, abs=1e-6)


@pytest.mark.optimized
def test_meyer_badly_scaled():
    problem = PROBLEMS["meyer"]
    result = mslfun.minimize(METHOD, lambda x: problem.loss(TF, x), problem.start)
    assert result.converged and result.loss == pytest.approx(87.9458, rel=1e-5)


def test_powell_badly_scaled_in_float32():
    problem = PROBLEMS["powell_badly_scaled"]
    result = mslfun.minimize(METHOD, lambda x: problem.loss(TF, x), np.float32(problem.start))
    assert result.loss < 1e-4  # a direction that is too short levels off at 0.135
