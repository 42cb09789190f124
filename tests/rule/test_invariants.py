"""Invariants of the default rule, and the inequality that its accepted step satisfies."""

import attrs
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from mslfun import StepSizeSource, extend
from tests.rule.digits_problem import DEFAULT_METHOD, Problem

# Its bounds are so far apart that the search sets most steps.
SEARCHING_METHOD = attrs.evolve(
    DEFAULT_METHOD, rule=mslfun.SmoothedArmijo(max_relative_step=1.0, min_relative_step=0.0)
)
EQUIVALENT_PROBLEMS = {
    "positive loss offset": Problem(loss_offset=100.0),
    "negative loss offset": Problem(loss_offset=-5.0),
    "loss that crosses zero": Problem(loss_offset=-0.05),
    "large loss scale": Problem(loss_scale=1e6),
    "small loss scale": Problem(loss_scale=1e-3),
    "large bias": Problem(output_bias=1e4),
    "idle embedding table": Problem(idle_row_count=8000),
}


def compute_mean_step_size(problem, method):
    return np.exp(np.mean(np.log(problem.solve(method)[1].step_size)))


@pytest.mark.parametrize("name", EQUIVALENT_PROBLEMS)
@pytest.mark.parametrize(
    "method",
    [pytest.param(DEFAULT_METHOD, marks=pytest.mark.slow), SEARCHING_METHOD],
    ids=["default", "searching"],
)
def test_step_size_is_invariant(name, method):
    expected = compute_mean_step_size(Problem(), method)
    actual = compute_mean_step_size(EQUIVALENT_PROBLEMS[name], method)
    assert actual == pytest.approx(expected, rel=0.15)


def test_sgdm_displacement_is_invariant_to_loss_scale():
    method = mslfun.tuning_free(mslfun.SGDM())
    expected = compute_mean_step_size(Problem(), method)
    actual = 1e6 * compute_mean_step_size(Problem(loss_scale=1e6), method)
    assert actual == pytest.approx(expected, rel=0.15)


def test_search_sets_step_size_when_upper_bound_is_too_large():
    problem = Problem(input_scale=1e4, weight_scale=1e-4)
    error, history = problem.solve()
    assert np.mean(history.step_size_source == StepSizeSource.SEARCH) > 0.9
    no_search = attrs.evolve(DEFAULT_METHOD, rule=mslfun.SmoothedArmijo(noise_tolerance=1e12))
    assert error < 0.1 * problem.solve(no_search)[0]


def run_search(
    phi, slope, loss_noise, progress=0.0, step=1000, rule=DEFAULT_METHOD.rule, weight=1.0
):
    """Search along `phi` for one `weight`, at a step whose schedule factor is 1."""
    direction = DEFAULT_METHOD.direction
    initial = mslfun.init(mslfun.tuning_free(direction, total_steps=10_000), np.ones(()))
    one = tf.ones((), tf.float64)
    values = {
        "step_size": 1,
        "upper_bound": 1,
        "loss_noise": loss_noise,
        "slow_loss_mean": progress,
    }
    state = attrs.evolve(initial.rule, **{name: value * one for name, value in values.items()})
    update = extend.ProposedUpdate(
        extend.DirectionInputs(weight * one, slope * one, None, one), 0.3 * one
    )
    statistics = extend.compute_statistics(rule, direction, update)
    clock = attrs.evolve(initial.clock, step=initial.clock.step + step)
    problem = extend.LineSearchProblem(phi(0 * one), slope * one, statistics, phi, clock)
    result = extend.compute_step_size(rule, direction, state, problem)
    return result.step_size, result.state


SCALAR_FUNCTIONS = {  # each has φ′(0) = −1
    "quadratic": lambda scale: lambda h: (h - scale) ** 2 / (2 * scale) - 7,
    "exponential": lambda scale: lambda h: scale * tf.exp(-h / scale),
    "sine": lambda scale: lambda h: -scale * tf.sin(h / scale),
    "absolute value": lambda scale: lambda h: tf.abs(h - scale),
}


SOAP_RULE = mslfun.tuning_free(mslfun.Soap()).rule


@pytest.mark.parametrize("name", SCALAR_FUNCTIONS)
@pytest.mark.parametrize(
    ("rule", "tolerance"), [(DEFAULT_METHOD.rule, 0.4), (SOAP_RULE, 0.1)], ids=["adam", "soap"]
)
def test_accepted_step_is_largest_that_satisfies_inequality(name, rule, tolerance):
    rng, sources = np.random.default_rng(0), set()
    for scale, noise, progress in 10 ** rng.uniform([-4, -6, -6], [0, -2, -2], (25, 3)):
        phi = SCALAR_FUNCTIONS[name](scale)
        size, state = run_search(phi, 1.0, noise, progress, rule=rule)
        allowance = tolerance * (noise + 1.5 * progress)
        excess = [phi(h) - (phi(0 * h) - h + allowance) for h in (size, size / 0.7)]
        assert state.lower_bound <= size <= state.upper_bound
        assert excess[0] <= 0 or size == state.lower_bound
        assert excess[1] > 0 or size in (state.lower_bound, state.upper_bound)
        sources.add((bool(size == state.lower_bound), bool(size == state.upper_bound)))
    # The lower bound, the search and, except under the strict search, the upper bound set a step.
    assert len(sources) >= (2 if rule.strict_search else 3)


def test_strict_search_raises_upper_bound_only_for_small_weights():
    """A multiple of the bound would diverge where large steps make the weights grow."""
    for weight, expected_ratio in (0.06, 3.5), (1.0, 1.0):
        default, strict = (
            run_search(lambda h: -h, 1.0, 1.0, rule=rule, weight=weight)[1].upper_bound
            for rule in (DEFAULT_METHOD.rule, SOAP_RULE)
        )
        np.testing.assert_allclose(strict / default, expected_ratio)


def test_search_goes_below_lower_bound_until_loss_is_finite():
    size, state = run_search(lambda h: tf.math.log(1 - h / 1e-6), 1e6, loss_noise=1.0)
    assert 0 < size < 1e-6 < state.lower_bound
    assert state.step_size == size


def test_trial_at_zero_detects_random_loss():
    def phi(h):
        return 1 - h + tf.random.uniform((), dtype=tf.float64)

    assert run_search(phi, 1.0, loss_noise=0.3, step=1024)[1].is_loss_random
    assert not run_search(lambda h: 1 - h, 1.0, loss_noise=0.3, step=1024)[1].is_loss_random
