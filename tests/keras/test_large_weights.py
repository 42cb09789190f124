"""Large weights are updated in place and with XLA, with the same result and little memory."""

import pytest
import tensorflow as tf
from keras import layers

import mslfun
from tests.keras.helpers import (
    COMPILE_MODES,
    X,
    Y,
    assert_all_close,
    compile_model,
    fit_model,
    make_model,
    mark_slow,
    run_python,
)


def make_wide_model():
    return make_model(*[lambda: layers.Dense(260, "tanh")] * 2)


def make_default_optimizer(**options):
    return mslfun.MSLAdam(weight_decay=0.1, global_clipnorm=0.5, **options)


def make_correcting_optimizer(**options):
    rule = mslfun.Armijo(c=0.1)  # large steps, which often require a repair
    return mslfun.MSLOptimizer(mslfun.Method(mslfun.Adam(0.99), rule, mslfun.Correct()), **options)


def make_lookahead_optimizer(**options):
    return mslfun.MSLOptimizer(mslfun.Method(mslfun.Nesterov(0.5), mslfun.Armijo()), **options)


@pytest.mark.parametrize(
    ("make_optimizer", "mode", "device_count"),
    [
        (make_default_optimizer, "graph", 1),
        mark_slow(make_default_optimizer, "xla", 1),
        mark_slow(make_correcting_optimizer, "graph", 1),
        mark_slow(make_lookahead_optimizer, "graph", 1),
        mark_slow(make_default_optimizer, "graph", 2),
    ],
)
def test_compiled_update_equals_uncompiled_update(make_optimizer, mode, device_count, strategy):
    reference = compile_model(make_wide_model(), make_optimizer(jit_update=False))
    fit_model(reference, epochs=2)
    with (strategy if device_count == 2 else tf.distribute.get_strategy()).scope():
        model = compile_model(make_wide_model(), make_optimizer(), **COMPILE_MODES[mode])
    fit_model(model, epochs=2)
    assert model.optimizer.counts == reference.optimizer.counts
    assert make_optimizer is not make_correcting_optimizer or model.optimizer.counts["repairs"]
    assert_all_close(model.get_weights(), reference.get_weights(), 1e-3)


_PEAK_MEMORY_SCRIPT = """
import keras, tensorflow as tf, mslfun

frozen, trained = (keras.layers.Dense(1024, trainable=flag) for flag in (False, True))
model = keras.Sequential([keras.Input((1024,)), frozen, trained])
model.compile(mslfun.MSLAdam(), "mse", jit_compile=False)
x, copies = tf.random.normal((2, 1024)), {}
for step in range(200):
    trials = model.optimizer.counts["trials"]
    tf.config.experimental.reset_memory_stats("CPU:0")
    model.train_on_batch(x, x)
    used = tf.config.experimental.get_memory_info("CPU:0")
    has_searched = model.optimizer.counts["trials"] > trials
    copies[has_searched] = (used["peak"] - used["current"]) / (4 * 1024**2)
    if not has_searched:
        break
assert 0.9 < copies[False] < 1.2 and copies[True] < 2.2, copies
"""


@pytest.mark.slow
def test_only_a_search_needs_a_copy_of_the_weights_beyond_the_gradient():
    # Only oneDNN's allocator counts bytes.
    assert run_python(_PEAK_MEMORY_SCRIPT, TF_ENABLE_ONEDNN_OPTS="1").returncode == 0


def test_later_fits_and_assignments_do_not_retrace():
    passes = []
    model = compile_model(
        make_model(lambda: layers.Lambda(lambda x: passes.append(1) or x, output_shape=(8,)))
    )
    fit_model(model)
    pass_count = len(passes)
    model.optimizer.learning_rate = 1e-4
    fit_model(model, X[:64], Y[:64], epochs=3)
    assert len(passes) == pass_count
