"""`minimize`'s termination reasons, results and tracing."""

import logging

import attrs
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from mslfun import paper, problems
from tests.core.helpers import QUADRATIC_START, make_noisy_logistic, run_steps

METHOD = paper.msl_c(c=0.1)


@pytest.mark.parametrize(
    "jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["graph", "xla"]
)
def test_steps_match_a_python_loop(jit_compile):
    inputs, labels, order = make_noisy_logistic(25)
    result = mslfun.minimize(
        METHOD,
        problems.logistic,
        np.zeros(4),
        steps=25,
        batch=lambda i: (tf.gather(inputs[order], i), tf.gather(labels[order], i)),
        jit_compile=jit_compile,
    )
    expected_params, state, infos = run_steps(
        mslfun.compile_step(METHOD, problems.logistic),
        np.zeros(4),
        mslfun.init(METHOD, np.zeros(4)),
        zip(inputs[order], labels[order], strict=True),
    )
    assert (result.reason, result.steps, result.path) == ("steps", 25, None)
    np.testing.assert_allclose(result.params, expected_params, rtol=1e-9)
    np.testing.assert_allclose(result.state.memory, state.memory, rtol=1e-9)
    for name in attrs.fields_dict(mslfun.Info):
        column = getattr(result.history, name)
        expected = tf.stack([getattr(info, name) for info in infos])
        assert column.dtype == expected.dtype
        np.testing.assert_allclose(column, expected, rtol=1e-9, err_msg=name)


def test_tolerance_holds_at_the_returned_parameters():
    """Adam's first step has the size 1, however small the gradient is."""
    result = mslfun.minimize(paper.adam(1.0), tf.square, 1e-4, tolerance=1e-3)
    assert result.converged and result.params == np.float32(1e-4)
    assert result.gradient_norm == pytest.approx(2e-4)


@pytest.mark.parametrize(
    "jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["graph", "xla"]
)
def test_tolerance_ends_the_run_and_truncates_the_history_and_path(jit_compile):
    start = {"x": QUADRATIC_START[0], "y": QUADRATIC_START[1]}
    result = mslfun.minimize(
        METHOD,
        lambda p: problems.quadratic([p["x"], p["y"]]),
        start,
        tolerance=1e-3,
        keep_path=True,
        jit_compile=jit_compile,
    )
    norms, path = result.history.gradient_norm.numpy(), np.stack(list(result.path.values()), 1)
    assert result.reason == "tolerance"
    assert len(norms) == result.steps == len(path) - 1 < 200
    assert norms[-1] <= 1e-3 < norms[:-1].min()
    np.testing.assert_array_equal(path[[0, -1]], [QUADRATIC_START, list(result.params.values())])
    np.testing.assert_allclose(problems.quadratic(path[:-1]), result.history.loss, rtol=1e-9)


def test_run_without_updates_stalls():
    result = mslfun.minimize(METHOD, problems.quadratic, np.array([1.0, -1.0]))
    assert (result.reason, result.steps) == ("stalled", 100)


def test_overflow_ends_the_run():
    result = mslfun.minimize(paper.sgd(1e3), problems.square, 1.0)
    assert result.reason == "non_finite"
    assert result.history.skipped.numpy().tolist() == [False] * (result.steps - 1) + [True]


def test_one_nonfinite_batch_is_skipped_and_a_hundred_end_the_run():
    def run_minimize(scales):
        return mslfun.minimize(
            paper.sgd(0.25),
            lambda x, scales, i: scales[i] * x * x,
            1.0,
            np.float32(scales),
            steps=120,
            batch=lambda i: i,
        )

    one_nan = run_minimize([np.nan] + [1] * 119)
    assert (one_nan.reason, int(one_nan.state.clock.step)) == ("steps", 119)
    all_nan = run_minimize([1] + [np.nan] * 119)
    assert (all_nan.reason, all_nan.steps, float(all_nan.params)) == ("non_finite", 101, 0.5)


def test_steps_sets_the_schedule_length_unless_total_steps_is_given():
    def run_minimize(total_steps):
        method = mslfun.tuning_free(mslfun.Adam(), total_steps)
        return mslfun.minimize(method, problems.quadratic, QUADRATIC_START, steps=30)

    assert [int(run_minimize(total).state.clock.end_step) for total in (None, 500)] == [30, 500]


def test_repeated_calls_log_no_retracing_warning(caplog, monkeypatch):
    monkeypatch.setattr(tf.get_logger(), "propagate", True)
    with caplog.at_level(logging.WARNING, "tensorflow"):
        for steps in range(1, 8):
            mslfun.minimize(paper.sgd(), problems.square, 1.0, steps=steps)
    assert "retracing" not in caplog.text


def test_result_describes_the_final_parameters():
    result = mslfun.minimize(paper.sgd(0.25), tf.square, 4.0, steps=2)
    assert (result.loss, result.gradient_norm, result.evaluations) == (1.0, 2.0, 3)
    assert not result.converged
