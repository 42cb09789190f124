"""Process-wide settings of TensorFlow, and other versions and backends of Keras."""

import keras
import pytest

import mslfun
from mslfun.keras import _compat
from tests.keras.helpers import run_python

_PROCESS_WIDE_SETTINGS = """
import keras, numpy as np, tensorflow as tf
from tests.keras.helpers import *

tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})

def train_with_adam():
    model = compile_model(make_stochastic_model(), "adam")
    fit_model(model)
    return model.get_weights()

def uses_xla():
    x, optimizer = tf.Variable(tf.ones((300, 300))), mslfun.MSLAdam()
    step = tf.function(lambda: optimizer.minimize(lambda: tf.reduce_sum(x * x), [x]))
    return has_xla_call(step.get_concrete_function())

unpatched_weights = train_with_adam()
assert uses_xla()
assert_all_close(train_with_adam(), unpatched_weights)

tf.config.experimental.enable_op_determinism()
assert not uses_xla()

tf.debugging.enable_check_numerics()
assert_loss_decreases(compile_model(make_model()))
x = tf.Variable(1.0)
mslfun.MSLAdam().apply([tf.ones(())], [x])  # the loss is unknown
assert x < 1
"""


def test_other_optimizers_op_determinism_and_check_numerics():
    """One process serves all three, because each changes global state."""
    assert run_python(_PROCESS_WIDE_SETTINGS).returncode == 0


@pytest.mark.parametrize("name", ["_apply_weight_decay", "_flatten_layers"])
def test_missing_private_method_raises_with_the_keras_version(name, monkeypatch):
    for owner in {*keras.optimizers.SGD.__mro__, *keras.Model.__mro__}:
        if name in vars(owner):
            monkeypatch.delattr(owner, name)
    _compat.check_keras.cache_clear()
    with pytest.raises(RuntimeError, match=f"Keras {keras.__version__}.*{name}"):
        mslfun.MSLAdam()


def test_missing_private_attribute_raises_with_the_keras_version(monkeypatch):
    def build(self, variables, original=keras.optimizers.SGD.build):
        original(self, variables)
        del vars(self)["_accumulated_gradients"]

    monkeypatch.setattr(keras.optimizers.SGD, "build", build)
    _compat.check_keras.cache_clear()
    with pytest.raises(RuntimeError, match=f"Keras {keras.__version__}.*_accumulated_gradients"):
        mslfun.MSLAdam()


@pytest.mark.slow
def test_other_backend_raises():
    script = """
import mslfun, pytest
with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
    mslfun.MSLAdam()
"""
    pytest.importorskip("jax")
    assert run_python(script, KERAS_BACKEND="jax").returncode == 0
