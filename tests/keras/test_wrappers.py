"""MSL optimizers inside `LossScaleOptimizer` and `MultiOptimizer`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer, MultiOptimizer, OptimizerMap

import mslfun
from tests.keras.helpers import (
    FUNCTION_MODES,
    assert_loss_decreases,
    assert_made_trials,
    compile_and_fit,
    compile_model,
    compute_relative_mse,
    make_model,
    make_unbuilt_model,
    mark_slow,
    use_dtype_policy,
)


def test_each_member_of_a_multi_optimizer_searches():
    biases, kernels = mslfun.MSLAdam(), mslfun.MSLAdam()
    optimizer = MultiOptimizer(OptimizerMap(kernels, {".*bias": biases}))
    assert_loss_decreases(compile_model(make_model(), optimizer))
    assert_made_trials(biases)
    assert_made_trials(kernels)


@pytest.mark.parametrize("other_class", [mark_slow(mslfun.MSLSGDM), keras.optimizers.Adam])
def test_multi_optimizer_that_selects_members_by_a_function(other_class):
    kernels, biases = mslfun.MSLAdam(), other_class()
    optimizer = MultiOptimizer(lambda v: biases if "bias" in v.path else kernels)
    assert compute_relative_mse(compile_and_fit(make_unbuilt_model(), optimizer)) < 0.1
    assert kernels.counts["steps"] == int(biases.iterations) == 60


def test_member_without_trainable_weights_skips_nothing_under_loss_scaling():
    frozen, trained = mslfun.MSLAdam(), mslfun.MSLAdam()
    with use_dtype_policy("mixed_float16"):
        model = make_model(name="frozen", trainable=False)
        compile_model(model, MultiOptimizer(OptimizerMap(trained, {".*frozen.*": frozen})))
        assert isinstance(model.optimizer, LossScaleOptimizer)
        assert_loss_decreases(model, factor=0.6, epochs=12)
    assert frozen.counts["skips"] == frozen.counts["steps"] == 0
    assert trained.counts["steps"] + trained.counts["skips"] == 96


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("is_multi", [False, True])
def test_rule_receives_the_unscaled_loss_in_a_tape_loop(mode, is_multi):
    class LossAsStepSize(mslfun.extend.StepSizeRule): ...

    @mslfun.extend.compute_step_size.dispatch
    def _(rule: LossAsStepSize, direction: mslfun.extend.Direction, state: object, problem: object):
        return mslfun.extend.LineSearchResult(problem.loss, 0, state)

    x = keras.Variable(0.5)
    inner = mslfun.MSLOptimizer(mslfun.Method(mslfun.Gradient(), LossAsStepSize()))
    wrapped = MultiOptimizer(lambda _: inner) if is_multi else inner
    optimizer = LossScaleOptimizer(wrapped, initial_scale=1000.0)

    @FUNCTION_MODES[mode]
    def step():
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(x * x)
        optimizer.apply([tape.gradient(loss, x)], [x])

    step()
    np.testing.assert_allclose(x.numpy(), 0.5 - 0.25 * 1.0, rtol=1e-6)
