"""Each direction with each repair takes the same steps as an independent NumPy implementation."""

import numpy as np
import pytest

import mslfun
from mslfun import problems
from tests.core import numpy_reference as reference
from tests.core.helpers import QUADRATIC_START, make_noisy_logistic

DIRECTIONS = {
    "heavy_ball": mslfun.HeavyBall(0.9),
    "sgdm": mslfun.SGDM(0.9),
    "adam": mslfun.Adam(0.9, debias=False),
}
REPAIRS = {
    "correct": mslfun.Correct(),
    "restart": mslfun.Restart(),
    "none": mslfun.NoRepair(),
    "restart_momentum": mslfun.Restart(forget="momentum"),
}
PAIRS = [(kind, repair) for kind in DIRECTIONS for repair in ("correct", "restart", "none")]
STEP_COUNT = 40


def assert_same_steps(train_step, method, x, batches, expected):
    assert sum(row["raw_slope"] <= 0 for row in expected) >= 1, "the case must need a repair"
    state = mslfun.init(method, x)
    for k, (batch, row) in enumerate(zip(batches, expected, strict=True)):
        x, state, info = train_step(x, state, *batch)
        for name, value in row.items():
            actual = x if name == "x" else getattr(info, name)
            np.testing.assert_allclose(actual, value, rtol=1e-8, err_msg=f"{name} at step {k}")


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("kind", "repair"), [*PAIRS, ("adam", "restart_momentum")])
def test_minibatch_steps_match_reference(kind, repair, jit_compile):
    inputs, labels, batch_indices = make_noisy_logistic(STEP_COUNT)
    method = mslfun.Method(DIRECTIONS[kind], mslfun.Armijo(c=0.1, growth=1.5), REPAIRS[repair])
    problem = reference.make_logistic_problem(inputs, labels, batch_indices)
    expected = reference.run_msl(problem, np.zeros(4), STEP_COUNT, kind, repair, c=0.1, growth=1.5)
    train_step = mslfun.compile_step(method, problems.logistic, jit_compile)
    batches = [(inputs[rows], labels[rows]) for rows in batch_indices]
    assert_same_steps(train_step, method, np.zeros(4), batches, expected)
    assert train_step.experimental_get_tracing_count() == 1


@pytest.mark.parametrize(("kind", "repair"), PAIRS)
def test_eager_steps_on_quadratic_match_reference(kind, repair):
    method = mslfun.Method(DIRECTIONS[kind], mslfun.Armijo(c=0.1), REPAIRS[repair])
    expected = reference.run_msl(
        reference.get_quadratic_batch, QUADRATIC_START, 20, kind, repair, c=0.1
    )

    def train_step(x, state):
        return mslfun.step(method, problems.quadratic, x, state)

    assert_same_steps(train_step, method, QUADRATIC_START, [()] * 20, expected)
