"""The direction, against the published formulas on a dense NumPy matrix."""

import attrs
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from benchmarks.smooth.shared_trace import METHOD, minimize_numpy
from tests.keras.helpers import mark_slow


def update_inverse_hessian(inverse, s, y):
    """Apply Urbán, Stefanou and Pons's update, with τ ≥ 0.5 and φ ≤ 2."""
    sy, hy = s @ y, inverse @ y
    b, h = s @ np.linalg.solve(inverse, s) / sy, y @ hy / sy
    a = max(b * h - 1, 1e-12)
    rho = min(1, h * (1 - np.sqrt(a / (1 + a))))
    theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
    sigma = 1 + a * theta
    p, r = abs(sigma) ** (1 / (1 - len(s))), min(1, 1 / b)
    tau = min(r * p, sigma) if theta <= 0 else r * min(p, 1 / theta)
    tau, phi = max(tau, 0.5), min((1 - theta) / sigma, 2)
    v = s / sy - hy / (y @ hy)
    scaled_terms = inverse - np.outer(hy, hy) / (y @ hy) + phi * (y @ hy) * np.outer(v, v)
    return scaled_terms / tau + np.outer(s, s) / sy


@pytest.mark.parametrize(
    ("size", "direction", "reset_interval", "jit_compile"),
    [
        (40, mslfun.BFGS(), np.inf, False),
        mark_slow(150, mslfun.BFGS(), np.inf, True),
        (150, mslfun.BFGS(max_dense=100, pairs=48), 48, False),
    ],
    ids=["small", "dense-xla", "limited"],
)
def test_each_step_matches_the_reference(size, direction, reset_interval, jit_compile):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(2 * size, size)) * np.logspace(-3, 0, size)
    target = rng.normal(size=2 * size)

    def compute_loss(params):
        x = tf.concat([tf.reshape(params[0], [-1]), params[1]], 0)
        return tf.reduce_sum(tf.sqrt(1 + (tf.linalg.matvec(matrix, x) - target) ** 2))

    def compute_gradient(x):
        residual = matrix @ x - target
        return matrix.T @ (residual / np.sqrt(1 + residual**2))

    # Equal magnitudes make the initial H a multiple of the identity.
    start = [np.ones((5, 4)), np.ones(size - 20)]
    options = {"steps": 55, "keep_path": True, "jit_compile": jit_compile}
    result = mslfun.minimize(mslfun.tuning_free(direction), compute_loss, start, **options)
    path = np.concatenate([result.path[0].numpy().reshape(56, -1), result.path[1]], 1)
    step_sizes, gradients = result.history.step_size.numpy(), [*map(compute_gradient, path)]
    np.testing.assert_allclose(np.abs(path[1] - path[0]).max(), 0.1)
    fractions = []  # of η·H·g; below 1 where the trust region limits the step
    for k in range(1, 55):
        s, y = path[k] - path[k - 1], gradients[k] - gradients[k - 1]
        if (k - 1) % reset_interval == 0:
            inverse = s @ y / (y @ y) * np.eye(size)
        inverse = update_inverse_hessian(inverse, s, y)
        actual, expected = path[k] - path[k + 1], step_sizes[k] * inverse @ gradients[k]
        fractions.append(np.linalg.norm(actual) / np.linalg.norm(expected))
        assert np.linalg.norm(actual - fractions[-1] * expected) < 1e-6 * np.linalg.norm(actual), k
    assert max(fractions) < 1 + 1e-6 and np.sum(np.array(fractions) < 1 - 1e-6) <= 4
    assert result.evaluations == 1 + sum(result.history.trials)  # a step costs only its trials


def test_state_size_is_under_a_gigabyte_and_then_linear():
    def count_bytes(size):
        init = tf.function(
            lambda x: mslfun.extend.init_direction_state(mslfun.BFGS(), x), autograph=False
        )
        state = init.get_concrete_function(tf.TensorSpec([size])).structured_outputs
        return sum(x.shape.num_elements() * x.dtype.size for x in tf.nest.flatten(state))

    assert max(map(count_bytes, (2500, 2501, 16_000, 10**5, 340_000, 10**6))) < 1e9
    assert count_bytes(10**7) == pytest.approx(832e7, rel=1e-4)


def test_ascent_direction_restarts_and_dense_matrix_is_symmetric():
    weights = np.array([1.0, 10, 100])
    params, state = np.ones(3), mslfun.init(METHOD, np.ones(3))

    def take_step(params, state):
        return mslfun.step(METHOD, lambda x: tf.reduce_sum(weights * x**4), params, state)

    for _ in range(5):
        params, state, _ = take_step(params, state)
    (memory,) = state.memory
    np.testing.assert_array_equal(memory.base_matrix, np.transpose(memory.base_matrix))
    memory = attrs.evolve(memory, base_matrix=-memory.base_matrix)
    _, state, info = take_step(params, attrs.evolve(state, memory=(memory,)))
    assert info.raw_slope < 0 < info.slope and info.repaired and info.accepted
    assert int(state.memory[0].pair_count) == 0


def test_trust_region_limits_the_growth_of_steps():
    points = []

    def evaluate(x):
        points.append(x[0])
        return np.sum((x - 1e6) ** 2), 2 * (x - 1e6)

    assert minimize_numpy(evaluate, np.ones(2)).converged
    np.testing.assert_allclose(points[:2], [1, 1.1])
    assert 2 < np.max(np.divide(points[1:], points[:-1])) <= 5


def test_incompatible_components_raise():
    with pytest.raises(ValueError, match="noisy batches"):
        mslfun.Method(mslfun.BFGS(), mslfun.SmoothedArmijo())
    with pytest.raises(ValueError, match="quasi-Newton direction"):
        mslfun.Method(mslfun.Adam(), mslfun.UnitArmijo())
    with pytest.raises(TypeError, match="must be a Direction"):
        mslfun.tuning_free(mslfun.BFGS)
