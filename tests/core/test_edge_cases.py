"""Non-finite values, failed searches and extreme step step_sizes."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import mslfun
from mslfun import paper, problems
from tests.core.helpers import convert_to_bytes, run_steps, take_first_step

X = tf.constant([1.0, -2.0])


@pytest.mark.parametrize("nonfinite", [np.nan, np.inf, -np.inf])
def test_nonfinite_trial_is_rejected(nonfinite):
    def loss_fn(x):
        return tf.where(tf.abs(x) < 2, x * x, nonfinite)

    x, _, info = take_first_step(paper.sls(initial=8.0), loss_fn, 1.0)
    assert (float(x), float(info.step_size), int(info.trials)) == (0, 0.5, 5)


def compute_corruptible_loss(x, offset, radicand):
    """A non-finite `offset` affects only the loss, and `radicand` = 0 only the gradient."""
    return problems.square(x) + offset + tf.sqrt(radicand + (x[0] - tf.stop_gradient(x[0])))


@pytest.mark.parametrize(
    ("method", "jit_compile"),
    [
        (paper.msl_adam(c=0.9), False),
        (paper.msl_sgdm_c(c=0.9), True),
        (paper.alg_mag(), False),
        (paper.nesterov(), False),
        (mslfun.tuning_free(mslfun.Adam()), False),
    ],
    ids=["msl_adam", "msl_sgdm_c", "alg_mag", "nesterov", "tuning_free"],
)
def test_nonfinite_batch_is_skipped(method, jit_compile):
    train_step = mslfun.compile_step(method, compute_corruptible_loss, jit_compile)
    valid_batch, *invalid_batches = np.float32([(0, 1), (np.nan, 1), (np.inf, 1), (0, 0)])
    for warmup_steps in (0, 3):
        x, state, _ = run_steps(train_step, X, mslfun.init(method, X), [valid_batch] * warmup_steps)
        for batch in invalid_batches:
            *after, info = train_step(x, state, *batch)
            assert convert_to_bytes(after) == convert_to_bytes([x, state])
            assert info.skipped and not info.accepted
            assert info.step_size == 0 and info.trials == 0
        updated, _, info = train_step(*after, *valid_batch)
        assert (
            info.accepted and not info.skipped and convert_to_bytes(updated) != convert_to_bytes(x)
        )


def compute_loss_with_scaled_gradient(x, sign):
    """‖x‖², whose gradient is multiplied by `sign`."""
    square = problems.square(x)
    return tf.stop_gradient(square) + sign * (square - tf.stop_gradient(square))


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_failed_search_keeps_params_and_next_batch_trains(jit_compile):
    method, start = paper.msl_sgdm_r(), tf.constant([1.0, -2.0, -0.0])
    train_step = mslfun.compile_step(method, compute_loss_with_scaled_gradient, jit_compile)
    x, state, infos = run_steps(
        train_step, start, mslfun.init(method, start), [[tf.constant(-1.0)]] * 50
    )
    assert convert_to_bytes(x) == convert_to_bytes(start)
    for info in infos:
        assert not info.accepted and not info.skipped and info.step_size == 0 < info.trials
    _, _, infos = run_steps(train_step, x, state, [[tf.constant(1.0)]] * 2)
    assert infos[0].step_size == 1 and infos[1].loss < infos[0].loss


def test_search_resumes_after_max_trials():
    method = mslfun.Method(mslfun.Gradient(), mslfun.Armijo(initial=64.0, max_trials=3))
    history = mslfun.minimize(method, problems.square, X, steps=3).history
    assert history.trials.numpy().tolist() == [3, 3, 2]
    assert history.step_size.numpy().tolist() == [0, 0, 0.5]


def test_non_descent_direction_updates_only_momentum():
    method = mslfun.Method(mslfun.SGDM(0.9), mslfun.Armijo())
    train_step = functools.partial(mslfun.step, method, lambda x, sign: sign * x)
    _, _, infos = run_steps(train_step, 0.0, mslfun.init(method, 0.0), [[3.0]] + [[-1.0]] * 3)
    assert [bool(info.accepted) for info in infos] == [True, False, False, True]


@pytest.mark.parametrize("repair", [mslfun.Correct(), mslfun.Restart()], ids=repr)
def test_zero_slope_is_repaired(repair):
    method = mslfun.Method(mslfun.HeavyBall(0.5), mslfun.Armijo(), repair)
    train_step = functools.partial(mslfun.step, method, lambda x, slope: slope * x)
    _, _, (_, info) = run_steps(train_step, 0.0, mslfun.init(method, 0.0), [[2.0], [-1.0]])
    assert info.raw_slope == 0 and info.repaired and info.slope > 0 and info.accepted


def test_last_correction_sets_beta_to_zero():
    method = mslfun.Method(mslfun.HeavyBall(), mslfun.Armijo(), mslfun.Correct(max_attempts=3))
    train_step = functools.partial(mslfun.step, method, lambda x, slope: slope * x)
    _, _, (_, info) = run_steps(train_step, 0.0, mslfun.init(method, 0.0), [[100.0], [-1.0]])
    assert (float(info.beta), float(info.slope)) == (0, 1)


def test_zero_gradient_keeps_params_and_step_size():
    scales = np.float32([0] * 50 + [1])
    result = mslfun.minimize(
        paper.msl_sgdm_c(initial=0.125),
        lambda x, i: tf.gather(scales, i) * problems.square(x),
        X,
        steps=51,
        batch=lambda i: i,
    )
    assert result.history.step_size.numpy().tolist() == [0] * 50 + [0.125]
    assert result.history.trials.numpy().tolist() == [0] * 50 + [1]
    assert not result.history.repaired.numpy().any()


def compute_linear_then_quadratic_loss(x, i):
    return tf.where(i < 200, -1e-15 * x[0], problems.square(x[1]))


def test_step_size_does_not_overflow():
    result = mslfun.minimize(
        paper.sls(), compute_linear_then_quadratic_loss, X, steps=203, batch=lambda i: i
    )
    step_sizes = result.history.step_size.numpy()
    assert np.isfinite(step_sizes).all() and step_sizes[199] > 1e29
    assert abs(result.params[1]) < 1


def compute_stiff_then_quadratic_loss(x, i):
    return tf.where(i < 3, 1e150 * x[0] ** 2, x[1] ** 2)


def test_step_size_recovers_from_minimum():
    start = np.array([1e-75, 1e-30])
    result = mslfun.minimize(
        paper.sls(), compute_stiff_then_quadratic_loss, start, steps=300, batch=lambda i: i
    )
    assert result.history.step_size.numpy().max() > 0.1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_initial_step_size_below_rounding_error_grows(dtype):
    start = dtype([1.001, -1])
    result = mslfun.minimize(paper.sls(initial=1e-25), problems.quadratic, start, steps=150)
    assert problems.quadratic(result.params) < 1e-12


def test_polyak_step_is_zero_below_lower_bound_or_at_zero_gradient():
    for method, x in [(paper.sps(lower_bound=6.0), X), (paper.sps(lower_bound=-1.0), 0 * X)]:
        updated, _, info = take_first_step(method, problems.square, x)
        assert convert_to_bytes(updated) == convert_to_bytes(x)
        assert not info.accepted and info.step_size == 0
