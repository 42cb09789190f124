"""Every trial of a search uses the same random numbers as the gradient."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from mslfun import paper, problems

METHOD = paper.msl_sgdm_c()


def compute_dropout_loss(x, seed):
    return problems.square(tf.nn.experimental.stateless_dropout(x, 0.5, seed))


@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_stateless_seed_gives_one_mask_per_step(jit_compile):
    method = paper.sls(c=0.3, initial=10.0)
    train_step = mslfun.compile_step(method, compute_dropout_loss, jit_compile)
    masks = set()
    for i in range(5):
        x = np.arange(1.0, 41.0)
        updated, _, info = train_step(x, mslfun.init(method, x), tf.constant([7, i]))
        kept = updated.numpy() != x
        masks.add(kept.tobytes())
        # With this mask the loss is 4·‖x[kept]‖², so the Armijo condition requires η ≤ 0.175.
        np.testing.assert_allclose(info.loss, 4 * x[kept] @ x[kept])
        assert (float(info.step_size), int(info.trials)) == (10 / 64, 7)
    assert len(masks) == 5


def test_batch_function_may_generate_seed():
    def generate_seed(i):
        return tf.random.uniform([2], maxval=2**30, dtype=tf.int32)

    method = paper.sls(c=0.3, initial=10.0)
    result = mslfun.minimize(
        method, compute_dropout_loss, np.ones(200), steps=4, batch=generate_seed
    )
    assert result.history.step_size.numpy().tolist() == [10 / 64] * 4


def make_keras_dropout():
    layer = keras.layers.Dropout(0.5, seed=0)
    return lambda x: layer(x, training=True)


def make_generator_noise():
    generator = tf.random.Generator.from_seed(0)
    return lambda x: x + generator.normal([3])


@pytest.mark.parametrize(
    "make_noise_fn",
    [
        lambda: lambda x: tf.nn.dropout(x, 0.5),
        lambda: tf.function(lambda x: x + tf.random.normal([3])),
        make_generator_noise,
        make_keras_dropout,
    ],
    ids=["tf.nn.dropout", "nested function", "tf.random.Generator", "keras.layers.Dropout"],
)
def test_search_rejects_stateful_randomness(make_noise_fn):
    add_noise = make_noise_fn()
    with pytest.raises(ValueError, match="stateless"):
        mslfun.minimize(METHOD, lambda x: problems.square(add_noise(x)), tf.ones(3), steps=2)


def test_rule_without_trials_accepts_stateful_randomness():
    def loss_fn(x):
        return problems.square(tf.nn.dropout(x, 0.1))

    result = mslfun.minimize(paper.sgd(0.1), loss_fn, tf.ones(3), steps=50)
    assert np.abs(result.params).max() < 0.1
