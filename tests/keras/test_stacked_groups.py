"""`MSLSoap` stacks kernels of equal shape into one parameter group."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from tests.keras.helpers import (
    compute_mse,
    iterate_batches,
    list_graph_nodes,
    use_dtype_policy,
)


def make_deep_model(depth, device=lambda index: contextlib.nullcontext()):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(6, "tanh") for _ in range(depth)]
    for index, layer in enumerate(layers):
        with device(index):
            layer.build((None, 6))
    return keras.Sequential([keras.Input((6,)), *layers])


def make_step(model, optimizer):
    def step(x, y):
        optimizer.minimize(lambda: compute_mse(model(x), y), model.trainable_weights)

    optimizer.build(model.trainable_weights)
    return step


def trace_step(model, optimizer):
    return tf.function(make_step(model, optimizer)).get_concrete_function(*next(iterate_batches(1)))


@pytest.mark.optimized
@pytest.mark.slow
def test_traced_step_equals_eager_step():
    def train(decorator):
        model = make_deep_model(5)
        optimizer = mslfun.MSLSoap(weight_decay=0.5, global_clipnorm=0.1)
        optimizer.exclude_from_weight_decay([layer.kernel for layer in model.layers[1:3]])
        step = decorator(make_step(model, optimizer))
        for index, (x, y) in enumerate(iterate_batches(7)):
            step(x, y * np.nan if index == 2 else y)
        return [*model.weights, *optimizer.variables]

    with use_dtype_policy("float64"):
        traced, eager = train(tf.function), train(lambda step: step)
    for a, b in zip(traced, eager, strict=True):
        assert (a.name, a.shape) == (b.name, b.shape)
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-6, atol=1e-8, err_msg=a.name)


def test_more_kernels_of_one_shape_add_no_ops():
    def count_sqrt_ops(depth):
        nodes = list_graph_nodes(trace_step(make_deep_model(depth), mslfun.MSLSoap()))
        return sum(node.op == "Sqrt" for node in nodes)

    assert count_sqrt_ops(2) == count_sqrt_ops(6)


def test_each_device_factorizes_its_own_kernels():
    layers = [keras.layers.Dense(5), keras.layers.Dense(1)]  # equal shapes would share a device
    for index, (layer, width) in enumerate(zip(layers, (6, 5), strict=True)):
        with tf.device(f"CPU:{index}"):
            layer.build((None, width))
    model = keras.Sequential([keras.Input((6,)), *layers])
    nodes = list_graph_nodes(trace_step(model, mslfun.MSLSoap()))
    assert sorted(node.device[-5:] for node in nodes if node.op == "Qr") == ["CPU:0", "CPU:1"]
