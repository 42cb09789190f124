"""On random problems, every step that `Armijo` accepts satisfies the Armijo condition."""

import numpy as np
import pytest
import tensorflow as tf

import mslfun


def loss_fn(x, matrix, target):
    """A nonconvex loss that differs between batches."""
    residual = tf.linalg.matvec(matrix, x) - target
    return tf.reduce_mean(residual**2) + tf.reduce_sum(tf.sin(3 * x))


def compute_loss(x, matrix, target):
    return np.mean((matrix @ x - target) ** 2) + np.sin(3 * x).sum()


def compute_gradient(x, matrix, target):
    return 2 * matrix.T @ (matrix @ x - target) / len(target) + 3 * np.cos(3 * x)


def compute_batch_loss(x, matrices, targets, i):
    return loss_fn(x, matrices[i], targets[i])


CASES = [
    pytest.param(direction, repair, marks=[pytest.mark.slow] * ((i, j) != (0, 0)))
    for i, direction in enumerate([mslfun.HeavyBall, mslfun.SGDM, mslfun.Adam])
    for j, repair in enumerate([mslfun.Correct, mslfun.Restart, mslfun.NoRepair])
]


@pytest.mark.parametrize(("direction", "repair"), CASES)
def test_accepted_step_is_first_to_satisfy_armijo_condition(direction, repair):
    ascent_count = backtrack_count = 0
    for seed in range(12):
        rng = np.random.default_rng(seed)
        c, shrink, growth = rng.uniform([0.01, 0.2, 1.0], [0.95, 0.8, 4.0])
        rule = mslfun.Armijo(c, 10 ** rng.uniform(-3, 3), growth, shrink)
        method = mslfun.Method(direction(rng.uniform(0, 0.99)), rule, repair())
        data = rng.normal(size=(30, 3, 5)) * 10 ** rng.uniform(-1, 1, 5), rng.normal(size=(30, 3))
        result = mslfun.minimize(
            method,
            compute_batch_loss,
            rng.normal(size=5),
            *data,
            steps=30,
            batch=lambda i: (i,),
            keep_path=True,
        )
        path, history = result.path.numpy(), tf.nest.map_structure(np.asarray, result.history)
        for k, batch in enumerate(zip(*data, strict=True)):
            x, displacement = path[k], path[k + 1] - path[k]
            if not history.accepted[k]:
                assert repair is mslfun.NoRepair and not displacement.any()
                continue
            # The displacement is −η·d, so this is η·⟨g, d⟩, computed without the library.
            predicted = -compute_gradient(x, *batch) @ displacement
            assert predicted > 0
            assert (
                compute_loss(x + displacement, *batch)
                <= compute_loss(x, *batch) - c * predicted + 1e-12
            )
            if history.trials[k] > 1:
                rejected_loss = compute_loss(x + displacement / shrink, *batch)
                assert rejected_loss > compute_loss(x, *batch) - c * predicted / shrink - 1e-12
        ascent_count += (history.raw_slope <= 0).sum()
        backtrack_count += (history.trials > 1).sum()
    assert ascent_count > 10 and backtrack_count > 10
