"""`mslfun.paper` against Keras, optax, and NumPy written from the formulas."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from mslfun import paper, problems
from tests.core import numpy_reference as reference
from tests.core.helpers import QUADRATIC_START, make_noisy_logistic

STEP_COUNT = 25
INPUTS, LABELS, BATCH_INDICES = make_noisy_logistic(STEP_COUNT)
PROBLEM = reference.make_logistic_problem(INPUTS, LABELS, BATCH_INDICES)
INITIAL_WEIGHTS = np.array([0.3, -0.2, 0.1, 0.5])


def compute_path(method, loss_fn=problems.logistic, x=INITIAL_WEIGHTS, batches=None):
    """Return the iterates of eager steps, which cost less than a trace."""
    state, path = mslfun.init(method, x), [x]
    for batch in batches or zip(INPUTS[BATCH_INDICES], LABELS[BATCH_INDICES], strict=True):
        x, state, _ = mslfun.step(method, loss_fn, x, state, *batch)
        path.append(x)
    return np.array(path)


def compute_gradient(k, x):
    return PROBLEM(k)[1](np.asarray(x))


assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-12)
optimizers = keras.optimizers
# Keras adds ε to √v before it debiases v, so the two Adams agree only as ε tends to 0.
KERAS_CASES = {
    "sgd": (paper.sgd(0.25), lambda: optimizers.SGD(0.25)),
    "sgdm": (paper.sgdm(0.25, 0.75), lambda: optimizers.SGD(0.25 * 0.25, 0.75)),
    "heavy_ball": (paper.heavy_ball(0.25, 0.75), lambda: optimizers.SGD(0.25, 0.75)),
    "rmsprop": (paper.rmsprop(0.125), lambda: optimizers.RMSprop(0.125, epsilon=1e-8)),
    "adagrad": (
        mslfun.Method(mslfun.Adagrad(0.01, epsilon_inside=True), mslfun.Constant(0.25)),
        lambda: optimizers.Adagrad(0.25, initial_accumulator_value=0, epsilon=0.01),
    ),
    "amsgrad": (
        mslfun.Method(mslfun.AMSGrad(0.75, 0.5, 1e-30), mslfun.Constant(0.25)),
        lambda: optimizers.Adam(0.25, 0.75, 0.5, epsilon=1e-30, amsgrad=True),
    ),
}


@pytest.mark.parametrize("name", KERAS_CASES)
def test_method_matches_keras(name):
    method, constructor = KERAS_CASES[name]
    optimizer, x, expected = (
        constructor(),
        keras.Variable(INITIAL_WEIGHTS, dtype="float64"),
        [INITIAL_WEIGHTS],
    )
    for k in range(STEP_COUNT):
        optimizer.apply([tf.constant(compute_gradient(k, x))], [x])
        expected.append(x.numpy())
    np.testing.assert_allclose(compute_path(method), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("method", "constructor"),
    [
        (paper.adam(0.1), lambda optax: optax.adam(0.1)),
        (paper.lecture_adam(0.1, 0.25), lambda optax: optax.adam(0.1, 0.25, eps=0, eps_root=1e-8)),
        (
            mslfun.Method(mslfun.RMSprop(0.8, 0.01), mslfun.Constant(0.1)),
            lambda optax: optax.rmsprop(0.1, 0.8, 0.01, eps_in_sqrt=False),
        ),
        (
            paper.sps(c=1, largest=3, lower_bound=0.01),
            lambda optax: optax.polyak_sgd(max_learning_rate=3.0, f_min=0.01),
        ),
    ],
    ids=["adam", "lecture_adam", "RMSprop", "sps"],
)
def test_method_matches_optax(method, constructor):
    jax, optax = pytest.importorskip("jax", "0.9"), pytest.importorskip("optax")
    with jax.enable_x64():
        optimizer = optax.with_extra_args_support(constructor(optax))
        state, expected, update = (
            optimizer.init(INITIAL_WEIGHTS),
            [INITIAL_WEIGHTS],
            jax.jit(optimizer.update),
        )
        for k in range(STEP_COUNT):
            x = expected[-1]
            displacement, state = update(compute_gradient(k, x), state, x, value=PROBLEM(k)[0](x))
            expected.append(x + np.asarray(displacement))
    assert_close(compute_path(method), expected)


@pytest.mark.parametrize(
    ("name", "kind", "repair"),
    [
        ("msl_c", "heavy_ball", "correct"),
        ("msl_r", "heavy_ball", "restart"),
        ("msl_sgdm_c", "sgdm", "correct"),
        ("msl_sgdm_r", "sgdm", "restart"),
        ("msl_adam", "adam", "restart"),
    ],
)
def test_msl_defaults_match_reference(name, kind, repair):
    log = reference.run_msl(
        PROBLEM, INITIAL_WEIGHTS, STEP_COUNT, kind, repair, 0.9, 0.5, 2 ** (128 / 800), 1.0
    )
    assert any(row["repaired"] for row in log)
    assert_close(compute_path(getattr(paper, name)(800 / 128))[1:], [row["x"] for row in log])


@pytest.mark.parametrize("kind", ["gradient", "polyak", "sgdm", "adagrad", "amsgrad", "adam"])
def test_sls_matches_reference(kind):
    constructor = getattr(paper, "sls" if kind == "gradient" else f"sls_{kind}")
    expected = reference.run_sls(
        PROBLEM, INITIAL_WEIGHTS, STEP_COUNT, kind, 0.9, 0.3, 2 ** (1 / 4), 8.0
    )
    assert_close(compute_path(constructor(4, c=0.3, initial=8)), expected)


def test_alg_hb_matches_formula_with_negative_step_sizes():
    # Polyak-type steps are chaotic, so rounding errors limit the comparison to 10 steps.
    (f, g), path, z, step_sizes = (
        reference.get_quadratic_batch(0),
        [QUADRATIC_START],
        np.zeros(2),
        [],
    )
    for _ in range(10):
        x = path[-1]
        step_sizes.append((f(x) + 0.81 * g(x) @ z) / (g(x) @ g(x)))
        z = 0.81 * z - step_sizes[-1] * g(x)
        path.append(x + z)
    assert min(step_sizes) < 0
    assert_close(
        compute_path(paper.alg_hb(0.81), problems.quadratic, QUADRATIC_START, [()] * 10), path
    )


@pytest.mark.parametrize(
    ("method", "beta", "c", "largest", "bound"),
    [
        (paper.alg_mag(0.8, lower_bound=0.05), 0.8, 1.0, np.inf, 0.05),
        (paper.alg_smag(largest=2.0), 0.9, 0.5, 2.0, 0.0),
        (paper.sps(), 0.0, 0.5, np.inf, 0.0),
    ],
    ids=["alg_mag", "alg_smag", "sps"],
)
def test_polyak_step_matches_formula(method, beta, c, largest, bound):
    path, d = [INITIAL_WEIGHTS], np.zeros(4)
    for k in range(10):
        x = path[-1]
        d = compute_gradient(k, x) + beta * d
        path.append(x - min((PROBLEM(k)[0](x) - bound) / (c * d @ d), largest) * d)
    assert_close(compute_path(method)[:11], path)


@pytest.mark.parametrize("cap", [1.0, 0.6])
@pytest.mark.parametrize(
    ("constructor", "look_ahead"), [(paper.heavy_ball, 0), (paper.nesterov, 1)]
)
def test_momentum_schedule_matches_formula(constructor, look_ahead, cap):
    path, z = [INITIAL_WEIGHTS], np.zeros(4)
    for t in range(1, STEP_COUNT + 1):
        beta = min((t - 1) / (t + 2), cap)
        z = beta * z - 0.1 * compute_gradient(t - 1, path[-1] + look_ahead * beta * z)
        path.append(path[-1] + z)
    assert_close(compute_path(constructor(0.1, mslfun.Ramp(cap))), path)


def test_adagrad_matches_formula():
    path, v = [INITIAL_WEIGHTS], 0
    for k in range(STEP_COUNT):
        g = compute_gradient(k, path[-1])
        v = v + g**2
        path.append(path[-1] - 0.3 * g / (np.sqrt(v) + 1e-8))
    assert_close(compute_path(paper.adagrad(0.3)), path)


@pytest.mark.parametrize(("size", "final", "bound"), [(1e-4, 0.1, "low"), (1.0, 0.1, "high")])
def test_adabound_matches_formula(size, final, bound):
    path, m, v, clipped = [INITIAL_WEIGHTS], 0, 0, {"low": [], "high": []}
    for t in range(1, STEP_COUNT + 1):
        g = compute_gradient(t - 1, path[-1])
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        rate = size * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) / (np.sqrt(v) + 1e-8)
        low, high = final * (1 - 1 / (1e-3 * t + 1)), final * (1 + 1 / (1e-3 * t))
        clipped["low"].append(rate < low)
        clipped["high"].append(rate > high)
        path.append(path[-1] - np.clip(rate, low, high) * m)
    assert 0 < np.mean(clipped[bound]) < 1
    assert_close(compute_path(paper.adabound(size, final=final)), path)


def test_optimal_heavy_ball_hyperparameters():
    method = paper.optimal_heavy_ball()
    assert (method.direction.beta, method.rule.size) == pytest.approx((81 / 121, 4 / 121))
    assert paper.optimal_heavy_ball(100, curvature=10).rule.size == pytest.approx(40 / 121)
