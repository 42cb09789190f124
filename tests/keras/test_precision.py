"""Mixed precision, quantization, and weights with non-finite values."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from tests.keras.helpers import (
    X,
    Y,
    assert_loss_decreases,
    assert_made_trials,
    assert_same_weights,
    compile_and_fit,
    compile_model,
    compute_relative_mse,
    list_graph_nodes,
    make_dense,
    make_stochastic_model,
    make_unbuilt_model,
    mark_slow,
    use_dtype_policy,
)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.slow
def test_rounding_error_does_not_disable_trials(policy, jit_compile):
    """The search still makes trials in later epochs, and the model trains."""
    with use_dtype_policy(policy):
        model = make_unbuilt_model(keras.layers.LayerNormalization(), make_dense(12, "gelu"))
        optimizer = mslfun.MSLAdam()
        logger = [mslfun.SearchLogger()]
        compile_and_fit(model, optimizer, jit_compile=jit_compile, callbacks=logger, epochs=20)
    assert sum(model.history.history["trials"][3:]) > 0
    assert compute_relative_mse(model) < 0.1


class MaskedSoftmax(keras.layers.Layer):
    """Masks its last logit by adding `fill`, which is stored in a non-trainable weight."""

    def __init__(self, fill):
        super().__init__()
        mask = keras.initializers.Constant(np.array([0.0] * 15 + [fill], "float32"))
        self.mask = self.add_weight(shape=(16,), initializer=mask, trainable=False)

    def call(self, x):
        return x * (1 + keras.ops.softmax(x + self.mask))


@pytest.mark.parametrize(
    "make_optimizer",
    [
        mark_slow(mslfun.MSLAdam),
        lambda: mslfun.MSLAdam(gradient_accumulation_steps=2),
        mark_slow(lambda: keras.optimizers.LossScaleOptimizer(mslfun.MSLAdam())),
    ],
    ids=["plain", "accumulation", "loss_scale"],
)
@pytest.mark.slow
def test_infinite_mask_equals_finite_mask(make_optimizer):
    infinite, finite = (
        compile_and_fit(
            make_unbuilt_model(MaskedSoftmax(fill), keras.layers.BatchNormalization()),
            make_optimizer(),
            epochs=4,
        )
        for fill in (-np.inf, -1e9)
    )
    losses = infinite.history.history["loss"]
    assert 0 < losses[-1] < losses[0]
    assert losses == pytest.approx(finite.history.history["loss"])
    assert np.any(infinite.layers[2].moving_mean.numpy())
    assert_same_weights(infinite.layers[2], finite.layers[2], 1e-6)


@pytest.mark.parametrize("accumulation", [None, mark_slow(2)])
@pytest.mark.slow
def test_skipped_batch_leaves_float8_statistics_unchanged(accumulation):
    model = keras.Sequential([keras.Input((6,)), make_dense(16, "relu"), make_dense(1)])
    model.quantize("float8")
    compile_and_fit(model, mslfun.MSLAdam(gradient_accumulation_steps=accumulation), epochs=1)
    histories = [v.numpy() for v in model.weights if v.name.endswith("amax_history")]
    assert all(history.any() for history in histories)
    before = model.get_weights()
    for _ in range(2):
        model.train_on_batch(X[:32] * np.nan, Y[:32])
    np.testing.assert_equal(model.get_weights(), before)
    model.fit(X, Y, epochs=30, verbose=0)
    assert compute_relative_mse(model) < 0.2


@pytest.mark.slow
def test_frozen_int8_kernels_are_never_written():
    model = keras.Sequential([keras.Input((6,)), make_dense(16, "relu"), make_dense(1)])
    model.layers[0].quantize("int8")
    model.layers[0].enable_lora(2)
    assert compute_relative_mse(compile_and_fit(model, mslfun.MSLAdam())) < 0.2

    step = tf.function(lambda x, y: model.train_function([(x, y)]))
    nodes = list_graph_nodes(step.get_concrete_function(tf.constant(X), tf.constant(Y)))
    written = {node.attr["dtype"].type for node in nodes if node.op == "AssignVariableOp"}
    assert tf.float32.as_datatype_enum in written
    assert tf.int8.as_datatype_enum not in written


def test_complex_weight_raises_with_its_name():
    with pytest.raises(TypeError, match=r"(?s)phase.*complex64|complex64.*phase"):
        mslfun.MSLAdam().build([tf.Variable(tf.ones(2, tf.complex64), name="phase")])


@pytest.mark.parametrize("make_optimizer", [mslfun.MSLAdam, mark_slow(mslfun.MSLSoap)])
@pytest.mark.parametrize(
    "policy", [mark_slow("float64"), mark_slow("mixed_float16"), "mixed_bfloat16"]
)
def test_dtype_policy_trains(policy, make_optimizer):
    keras.config.set_dtype_policy(policy)
    try:
        optimizer = make_optimizer()
        assert_loss_decreases(compile_model(make_stochastic_model(), optimizer), factor=0.5)
    finally:
        keras.config.set_dtype_policy("float32")
    assert_made_trials(optimizer)
    (rule_state,) = (v for v in optimizer.variables if v.name == "rule")
    assert rule_state.dtype == ("float64" if policy == "float64" else "float32")
    assert optimizer.counts["steps"] + optimizer.counts["skips"] == 64
