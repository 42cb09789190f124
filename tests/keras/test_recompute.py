"""A block that is recomputed in the backward pass trains as the plain block does."""

import functools

import keras
import pytest
import tensorflow as tf

import mslfun
from tests.keras.helpers import (
    assert_same_weights,
    compile_and_fit,
    make_dense,
    make_unbuilt_model,
    mark_slow,
    use_dtype_policy,
)

RULES = {"default": mslfun.MSLAdam, "paper": lambda: mslfun.MSLOptimizer(mslfun.paper.msl_adam())}


class Residual(keras.layers.Layer):
    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.inner = wrap, make_dense(16, "tanh")

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        return x + self.wrap(lambda x: self.inner(x))(x)


def train(rule, wrap):
    with use_dtype_policy("float64"):
        model = keras.Sequential(
            [keras.Input((6,)), make_unbuilt_model(Residual(wrap), Residual(wrap))]
        )
        return compile_and_fit(model, RULES[rule](), epochs=5)


@functools.cache
def train_reference(rule):
    return train(rule, lambda block: block)


@pytest.mark.parametrize("rule", ["default", mark_slow("paper")])
@pytest.mark.parametrize("wrap", [tf.recompute_grad, mark_slow(keras.remat)])
def test_recomputation_changes_neither_weights_nor_counts(wrap, rule):
    model = train(rule, wrap)
    assert model.optimizer.counts == train_reference(rule).optimizer.counts
    assert_same_weights(model, train_reference(rule), 1e-6)
