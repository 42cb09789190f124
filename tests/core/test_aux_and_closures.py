"""A loss function may return auxiliary outputs, and may close over any object."""

import collections
import types

import numpy as np
import pytest
import tensorflow as tf

import mslfun
from mslfun import paper

INITIAL_PARAMS = tf.constant([3.0, -1.0])


def compute_loss(w, target):
    return tf.reduce_sum((w - target) ** 2 * [1.0, 5.0])


def compute_loss_and_aux(w, target):
    return compute_loss(w, target), {"params": w, "size": tf.size(w)}


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_step_returns_aux_of_initial_params(mode):
    method = paper.msl_adam()
    arguments = INITIAL_PARAMS, mslfun.init(method, INITIAL_PARAMS), tf.ones(2)
    if mode == "eager":
        outputs = mslfun.step(method, compute_loss_and_aux, *arguments, has_aux=True)
    else:
        step = mslfun.compile_step(
            method, compute_loss_and_aux, jit_compile=mode == "xla", has_aux=True
        )
        outputs = step(*arguments)
    params, _, info, aux = outputs
    expected, _, expected_info = mslfun.step(method, compute_loss, *arguments)
    np.testing.assert_allclose(params, expected, rtol=1e-5)
    assert info.trials == expected_info.trials > 0
    np.testing.assert_array_equal(aux["params"], INITIAL_PARAMS)
    assert aux["size"] == 2


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_minimize_returns_aux_of_last_step(jit_compile):
    options = {"steps": 4, "keep_path": True, "has_aux": True, "jit_compile": jit_compile}
    result = mslfun.minimize(
        paper.msl_adam(), compute_loss_and_aux, INITIAL_PARAMS, tf.ones(2), **options
    )
    np.testing.assert_array_equal(result.aux["params"], result.path[-2])


def test_aux_without_has_aux_raises():
    method = paper.msl_c()
    with pytest.raises((TypeError, ValueError), match="has_aux"):
        mslfun.step(
            method,
            compute_loss_and_aux,
            INITIAL_PARAMS,
            mslfun.init(method, INITIAL_PARAMS),
            tf.ones(2),
        )


@pytest.mark.parametrize(
    "constructor",
    [list]
    + [
        pytest.param(cls, marks=pytest.mark.slow)
        for cls in (collections.deque, bytearray, np.array, collections.UserList)
    ],
)
def test_minimize_reads_current_closure_values(constructor):
    settings = types.SimpleNamespace(targets=constructor([1]))

    def loss_fn(w):
        return compute_loss(w, float(settings.targets[0]))

    for target in (1, 2):
        settings.targets[0] = target
        result = mslfun.minimize(paper.sls(), loss_fn, INITIAL_PARAMS, steps=100)
        np.testing.assert_allclose(result.params, target, atol=1e-3)


def test_compile_minimize_traces_once_for_new_arguments():
    traces = []

    def loss_fn(w, target):
        traces.append(None)
        return compute_loss(w, target)

    solve = mslfun.compile_minimize(paper.sls(), loss_fn, steps=200, tolerance=1e-4)
    np.testing.assert_allclose(solve(INITIAL_PARAMS, tf.ones(2)).params, 1, atol=1e-3)
    traces.clear()
    result = solve(-INITIAL_PARAMS, tf.fill((2,), 2.0))
    np.testing.assert_allclose(result.params, 2, atol=1e-3)
    assert result.reason == "tolerance"
    assert not traces


@pytest.mark.parametrize("constructor", [paper.sls_adam, paper.sls_amsgrad])
def test_sls_baselines_debias_only_second_moment(constructor):
    params, _, info = mslfun.step(
        constructor(),
        compute_loss,
        INITIAL_PARAMS,
        mslfun.init(constructor(), INITIAL_PARAMS),
        tf.ones(2),
    )
    np.testing.assert_allclose(INITIAL_PARAMS - params, 0.1 * info.step_size * [1, -1], rtol=1e-4)
