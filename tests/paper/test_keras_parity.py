"""Every method of `mslfun.paper` gives the same weights under `fit` as through `step`."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from mslfun import paper
from tests.core.helpers import make_noisy_logistic, run_steps

METHODS = {
    name: constructor()
    for name, constructor in inspect.getmembers(paper, inspect.isfunction)
    if constructor.__module__ == paper.__name__
    and inspect.signature(constructor).return_annotation is mslfun.Method
}
# One method of each family is traced. The others run eagerly, which is faster for five steps.
TRACED = {"msl_adam", "msl_sgdm_c", "sls_polyak", "alg_hb", "nesterov", "adabound"}


def loss_fn(kernel, x, y):
    return tf.reduce_mean((x @ kernel - y) ** 2)


@pytest.mark.parametrize("name", METHODS)
def test_fit_matches_step(name):
    method, (inputs, labels, _) = METHODS[name], make_noisy_logistic(1)
    x, y = np.float32(inputs), np.float32(labels[:, None])
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, use_bias=False)])
    (initial,) = model.get_weights()
    optimizer = mslfun.MSLOptimizer(method, jit_update=False)
    model.compile(optimizer, "mse", run_eagerly=name not in TRACED)
    model.fit(x, y, batch_size=8, shuffle=False, verbose=0)

    # `fit` infers `batches_per_epoch`, whereas `step` needs it as an argument.
    if "batches_per_epoch" in inspect.signature(getattr(paper, name)).parameters:
        method = getattr(paper, name)(batches_per_epoch=5)
    expected, _, _ = run_steps(
        lambda *args: mslfun.step(method, loss_fn, *args),
        initial,
        mslfun.init(method, initial),
        zip(np.split(x, 5), np.split(y, 5), strict=True),
    )
    assert np.abs(expected - initial).max() > 1e-3
    np.testing.assert_allclose(model.get_weights()[0], expected, atol=2e-5)
