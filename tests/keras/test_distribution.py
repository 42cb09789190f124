"""Several replicas take the same step as one device does on the whole batch."""

import json
import socket

import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from tests.keras.helpers import (
    X,
    Y,
    assert_all_close,
    assert_made_trials,
    compile_model,
    fit_model,
    make_armijo_optimizer,
    make_model,
    make_stochastic_model,
    mark_slow,
    run_python,
)


def make_loss_scaled_optimizer():
    return keras.optimizers.LossScaleOptimizer(mslfun.MSLAdam())


def make_clipped_optimizer():
    return mslfun.MSLAdam(global_clipnorm=0.5, weight_decay=0.1)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        mark_slow(make_clipped_optimizer),
        make_loss_scaled_optimizer,
        mark_slow(make_armijo_optimizer),
        mark_slow(mslfun.MSLSoap),
    ],
)
def test_mirrored_fit_equals_one_device(strategy, make_optimizer):
    reference = compile_model(make_model(kernel_regularizer="l2"), make_optimizer())
    with strategy.scope():
        model = compile_model(make_model(kernel_regularizer="l2"), make_optimizer())
    for each_model in (reference, model):
        fit_model(each_model, epochs=2)
    # In a gradient's null space, SOAP amplifies rounding errors.
    tolerance = 2e-2 if make_optimizer is mslfun.MSLSoap else 1e-4
    assert_all_close(model.get_weights(), reference.get_weights(), tolerance)
    for variable in model.weights + model.optimizer.variables:
        np.testing.assert_array_equal(*variable.value.values)


@pytest.mark.slow
def test_nan_on_one_replica_skips_the_batch_on_all(strategy):
    with strategy.scope():
        model = compile_model(make_stochastic_model())
    x = X.copy()
    x[17] = np.nan
    with pytest.warns(UserWarning, match="2 of 32 batches"):
        fit_model(model, x, epochs=2, batch_size=8)
    assert_made_trials(model.optimizer)
    assert model.optimizer.counts["skips"] == 2
    assert all(np.isfinite(w).all() for w in model.get_weights())


def test_functional_update_across_replicas(strategy):
    method = mslfun.paper.msl_adam()

    def loss(w, x, y):
        return tf.reduce_sum((x @ w - y) ** 2) / 128

    def compute_loss_and_gradient(w, x, y):
        with tf.GradientTape() as tape:
            tape.watch(w)
            value = loss(w, x, y)
        return value, tape.gradient(value, w)

    @tf.function
    def train(w, state, batch):
        def sum_over_replicas(function):
            return lambda w: strategy.reduce("SUM", strategy.run(function, (w, *batch)), None)

        return mslfun.update(
            method, sum_over_replicas(loss), sum_over_replicas(compute_loss_and_gradient), w, state
        )

    data = tf.data.Dataset.from_tensors((X, Y))
    batch = next(iter(strategy.experimental_distribute_dataset(data)))
    w = tf.zeros((6, 1))
    expected, state = mslfun.minimize(method, loss, w, X, Y, steps=5), mslfun.init(method, w)
    for _ in range(5):
        w, state, _ = train(w, state, batch)
    assert_all_close([w], [expected.params], 1e-5)


@pytest.mark.slow
def test_two_workers_equal_one_device(tmp_path):
    script = """
import sys, numpy as np, tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
import mslfun
from tests.keras.helpers import X, Y, compile_model, make_model
with strategy.scope():
    model = mslfun.attach(compile_model(make_model()))
    model.optimizer.build(model.trainable_variables)
train = tf.function(lambda batch: strategy.run(model.train_step, (batch,)))
data = tf.data.Dataset.from_tensors((X, Y)).repeat(6)
for batch in strategy.experimental_distribute_dataset(data):
    train(batch)
np.savez(sys.argv[1], *model.get_weights())
"""
    with socket.socket() as a, socket.socket() as b:
        for sock in (a, b):
            sock.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{sock.getsockname()[1]}" for sock in (a, b)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in (0, 1)]
    workers = [
        run_python(script, tmp_path / f"{i}.npz", wait=False, TF_CONFIG=json.dumps(config))
        for i, config in enumerate(configs)
    ]
    try:
        assert [worker.wait(150) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    reference = compile_model(make_model())
    for _ in range(6):
        reference.train_on_batch(X, Y)
    first, second = (list(np.load(tmp_path / f"{i}.npz").values()) for i in (0, 1))
    assert_all_close(first, second)
    assert_all_close(first, reference.get_weights(), 1e-4)
