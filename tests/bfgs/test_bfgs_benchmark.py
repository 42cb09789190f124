"""The problems and tables of `benchmarks.smooth`."""

import numpy as np
import pytest
import tensorflow as tf

pytest.importorskip("optax")

from benchmarks.smooth import tables
from benchmarks.smooth.bounded import BOUNDED_PROBLEMS
from benchmarks.smooth.libraries import TF
from benchmarks.smooth.networks import NETWORKS
from benchmarks.smooth.solvers import SOLVERS


def test_network_derivatives_match_automatic_differentiation():
    network, points = NETWORKS["poisson"], tf.constant(np.random.default_rng(0).normal(size=(5, 2)))
    layers = network._split_layers(TF, tf.constant(network.init_params(0)))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(points)
        u = network._predict(TF, layers, points)
        first = tf.unstack(tape.gradient(u, points), axis=1)
    second = [tape.gradient(d, points)[:, i] for i, d in enumerate(first)]
    actual = np.squeeze(network._predict_derivatives(TF, layers, points))
    np.testing.assert_allclose(actual, [u[:, 0], *first, *second], atol=1e-12)


@pytest.mark.parametrize("name", BOUNDED_PROBLEMS)
def test_bounded_gradient_matches_finite_differences(name):
    problem, rng = BOUNDED_PROBLEMS[name](), np.random.default_rng(0)
    x, direction = rng.uniform(0.001, 0.01, (2, len(problem.start)))
    x += problem.start
    before, after = (problem.loss_and_gradient(x + h * direction)[0] for h in (-1e-5, 1e-5))
    slope = problem.loss_and_gradient(x)[1] @ direction
    assert slope == pytest.approx((after - before) / 2e-5, rel=1e-4)


@pytest.mark.slow
def test_every_solver_solves_an_easy_problem():
    assert "| solved |  | 1 | 1 | 1 | 1 | 1 |" in tables.run_classic(["beale"], [*SOLVERS])
    assert "| solved |  |  |  | 1 | 1 |" in tables.run_bounded(["product"])


@pytest.mark.slow
def test_nist_table_compares_with_the_certified_loss(tmp_path):
    # The model is b1·x^b2. At x = 1, the best fit of the responses 2 ± 0.5 leaves a loss of 0.5.
    header = [""] * 40 + ["b1 = 1 3 2 0", "b2 = 1 4 3 0", "Residual Sum of Squares: 0.5"]
    (path := tmp_path / "DanWood.dat").write_text(
        "\n".join([*header, *[""] * 17, "1.5 1", "2.5 1", "16 2"])
    )
    *_, solved_row, wrong_row = tables.run_nist([path])
    assert solved_row.startswith("| solved, of 2 | 2 |") and "| 0 |" in wrong_row
