"""Grouping of parameter tensors does not change results."""

import numpy as np
import pytest
import tensorflow as tf

import mslfun


class OverridingAdam(mslfun.Adam):
    """Overrides `compute_direction`, so it does not inherit ELEMENTWISE granularity."""


@mslfun.extend.compute_direction.dispatch
def _(direction: OverridingAdam, state, inputs):
    return mslfun.extend.compute_direction(mslfun.Adam(debias=False), state, inputs)


class InheritingAdam(mslfun.Adam):
    pass


def test_concatenation_matches_separate_tensors():
    rng = np.random.default_rng(0)
    params = [rng.normal(size=shape) for shape in ((3, 2), (), (200, 200), (0,), (4,))]
    params.append(np.float32([1, 2]))

    def loss_fn(params):
        return sum(tf.cast(tf.reduce_sum((x - i) ** 4), tf.float64) for i, x in enumerate(params))

    def run_direction(direction):
        method = mslfun.Method(direction, mslfun.Armijo(), mslfun.Restart())
        current, state = params, mslfun.init(method, params)
        for _ in range(4):
            current, state, _ = mslfun.step(method, loss_fn, current, state)
        return current, len(state.memory)

    concatenated, group_count = run_direction(InheritingAdam(debias=False))
    separate, tensor_count = run_direction(OverridingAdam(debias=False))
    assert (group_count, tensor_count) == (3, 6)
    for a, b in zip(concatenated, separate, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6)


def test_state_for_other_shapes_of_equal_size_raises():
    method = mslfun.paper.msl_adam()
    state = mslfun.init(method, [tf.ones((2, 3)), tf.ones(3)])
    with pytest.raises(ValueError, match="`state` does not match"):
        mslfun.step(method, lambda p: tf.reduce_sum(p[0]), [tf.ones((3, 2)), tf.ones(3)], state)
