"""A small regression problem, and models and assertions for the tests of the Keras optimizers."""

import contextlib
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mslfun

_rng = np.random.default_rng(0)
X = _rng.normal(size=(128, 6)).astype("float32")
TRUE_KERNEL = _rng.normal(size=(6, 1))
Y = (X @ TRUE_KERNEL).astype("float32")

OPTIMIZERS = [mslfun.MSLAdam, mslfun.MSLSGDM, mslfun.MSLSoap]
COMPILE_MODES = {
    "graph": {"jit_compile": False},
    "xla": {"jit_compile": True},
    "eager": {"run_eagerly": True},
}
FUNCTION_MODES = {"eager": lambda f: f, "graph": tf.function, "xla": tf.function(jit_compile=True)}


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def make_dense(units, activation=None, **options):
    """Return a seeded layer, whose initial weights do not depend on when it is built."""
    initializer = keras.initializers.GlorotUniform(seed=units)
    return layers.Dense(units, activation, kernel_initializer=initializer, **options)


def make_model(*layer_factories, seed=0, **first_layer_options):
    keras.utils.set_random_seed(seed)
    hidden = [layers.Dense(8, "tanh", **first_layer_options), *(f() for f in layer_factories)]
    return keras.Sequential([keras.Input((6,)), *hidden, layers.Dense(1)])


def make_stochastic_model():
    return make_model(layers.BatchNormalization, lambda: layers.Dropout(0.3))


def make_unbuilt_model(*hidden_layers):
    return keras.Sequential([make_dense(16, "relu"), *hidden_layers, make_dense(1)])


def make_armijo_optimizer(direction=None, initial=64.0):
    """Return an optimizer that makes several trials in its first step."""
    rule = mslfun.Armijo(initial=initial)
    return mslfun.MSLOptimizer(mslfun.Method(direction or mslfun.SGDM(), rule, mslfun.Restart()))


def compile_model(model, optimizer=None, loss="mse", **options):
    model.compile(optimizer or mslfun.MSLAdam(), loss, **options)
    return model


def fit_model(model, x=X, y=Y, **options):
    """Fit in a fixed order, by default for one epoch of 8 batches, and return the history."""
    defaults = {"epochs": 1, "verbose": 0, "shuffle": False}
    if y is not None or isinstance(x, np.ndarray):
        defaults["batch_size"] = 16
    return model.fit(x, y, **defaults | options).history


def compile_and_fit(model, optimizer, x=X, y=Y, jit_compile=False, build=True, **options):
    """Train by default for 15 epochs of 4 batches, and return the model."""
    if build and not model.built:
        model.build(x.shape)
    compile_model(model, optimizer, jit_compile=jit_compile)
    fit_model(model, x, y, **{"batch_size": 32, "epochs": 15} | options)
    return model


def iterate_batches(count, size=32):
    for index in range(count):
        start = index * size % len(X)
        yield tf.constant(X[start : start + size]), tf.constant(Y[start : start + size])


def compute_mse(predicted, y):
    return tf.reduce_mean((predicted - tf.cast(y, predicted.dtype)) ** 2)


def compute_relative_mse(model):
    """Return the model's mean squared error on (X, Y), divided by the variance of Y."""
    return float(compute_mse(tf.cast(model(X), tf.float32), Y)) / Y.var()


def read_values(variables):
    return [np.array(variable.numpy()) for variable in variables]


def get_saved_state(optimizer):
    """Return the optimizer's state by name, as it is written to a file."""
    optimizer.save_own_variables(state := {})
    return state


def list_graph_nodes(concrete_function):
    """Return the nodes of a traced function and of the functions that it calls."""
    graph = concrete_function.graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def has_xla_call(concrete_function):
    attributes = [node.attr for node in list_graph_nodes(concrete_function)]
    return any("_XlaMustCompile" in x and x["_XlaMustCompile"].b for x in attributes)


def assert_all_close(actual, expected, tolerance=0.0):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def assert_same_weights(model, reference, tolerance):
    assert_all_close(model.get_weights(), reference.get_weights(), tolerance)


def assert_made_trials(optimizer):
    assert optimizer.counts["trials"] > 4


def assert_loss_decreases(model, x=X, y=Y, factor=0.25, epochs=8, **options):
    losses = fit_model(model, x, y, epochs=epochs, **options)["loss"]
    assert losses[-1] < factor * losses[0], losses


@contextlib.contextmanager
def use_dtype_policy(policy):
    keras.config.set_floatx("float64" if policy == "float64" else "float32")
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_floatx("float32")
        keras.config.set_dtype_policy("float32")


def run_python(script, *args, wait=True, **environment):
    """Run `script` in a new process that can import mslfun and `tests.keras.helpers`."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    command = [sys.executable, "-c", script, *map(str, args)]
    if wait:
        return subprocess.run(command, env=environment, check=True, timeout=600)
    return subprocess.Popen(command, env=environment)
