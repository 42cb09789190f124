"""`compute_covariance`, against finite differences and SciPy's `curve_fit`."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import differentiate, optimize

import mslfun

TIMES = np.linspace(0, 5e6, 200)
OBSERVED = 3e9 * np.exp(-7e-7 * TIMES) + np.random.default_rng(0).normal(0, 1e6, 200)


def compute_squared_error(params, times):
    return tf.reduce_sum((params[0] * tf.exp(-params[1] * times) + params[2] - OBSERVED) ** 2)


def test_least_squares_covariance_matches_curve_fit():
    params, expected = optimize.curve_fit(
        lambda t, a, k, c: a * np.exp(-k * t) + c, TIMES, OBSERVED, [3e9, 7e-7, 1e5]
    )
    covariance = mslfun.compute_covariance(compute_squared_error, params, TIMES, residual_count=200)
    np.testing.assert_allclose(covariance, expected, rtol=1e-3)


def test_parameter_at_a_bound_is_held_fixed():
    params, expected = optimize.curve_fit(
        lambda t, a, k: a * np.exp(-k * t), TIMES, OBSERVED, [3e9, 7e-7]
    )
    covariance = mslfun.compute_covariance(
        compute_squared_error, np.append(params, 0), TIMES, residual_count=200, bounds=(0, np.inf)
    )
    np.testing.assert_allclose(covariance[:2, :2], expected, rtol=1e-3)
    assert np.isnan(covariance[2]).all() and np.isnan(covariance[:, 2]).all()


def test_likelihood_covariance_matches_finite_differences():
    rng = np.random.default_rng(0)
    features, counts = np.c_[np.ones(50), rng.normal(size=(50, 2))], rng.poisson(3, 50) * 1.0

    def compute_loss(params):
        log_rates = params["bias"] + tf.linalg.matvec(features[:, 1:], params["kernel"])
        return tf.reduce_sum(tf.exp(log_rates) - counts * log_rates)

    def compute_numpy_loss(x):
        log_rates = np.einsum("ij,j...->...i", features, x)
        return np.sum(np.exp(log_rates) - counts * log_rates, -1)

    x = optimize.minimize(compute_numpy_loss, np.zeros(3)).x
    covariance = mslfun.compute_covariance(compute_loss, {"kernel": x[1:], "bias": x[0]})
    expected = np.linalg.inv(differentiate.hessian(compute_numpy_loss, x).ddf)
    np.testing.assert_allclose(covariance, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("loss_fn", "options", "message"),
    [
        (lambda x: (x[0] + x[1]) ** 2, {}, "not positive definite"),
        (lambda x: x[0] ** 2, {}, "not positive definite"),
        (lambda x: x[0] ** 2 - x[1] ** 2, {}, "not positive definite"),
        (lambda x: tf.reduce_sum(x * x), {"residual_count": 2}, "at least 3"),
    ],
)
def test_undefined_covariance_raises(loss_fn, options, message):
    with pytest.raises(ValueError, match=message):
        mslfun.compute_covariance(loss_fn, np.zeros(2), **options)
