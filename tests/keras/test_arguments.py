"""The optimizers' arguments and attributes, checked against Keras's own optimizers."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from tests.keras.helpers import (
    OPTIMIZERS,
    X,
    Y,
    assert_all_close,
    compile_model,
    fit_model,
    make_model,
    mark_slow,
)

pytestmark = pytest.mark.filterwarnings("ignore:learning_rate=.* limited")

LOW_BOUND = 1e-7


def record_updates(optimizer, before_step=lambda optimizer, step: None, initial=0.0):
    """Return six updates on fixed gradients, in units of `LOW_BOUND`."""
    x, updates = tf.Variable([initial, initial], dtype=tf.float64), []
    for step, gradient in enumerate(np.random.default_rng(0).uniform(1, 2, (6, 2))):
        before_step(optimizer, step)
        before = x.numpy()
        optimizer.apply([tf.constant(gradient)], [x])
        updates.append((x.numpy() - before) / LOW_BOUND)
    return np.array(updates)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_positional_arguments_are_in_keras_order(name):
    keras_class = getattr(keras.optimizers, name)
    values = {"learning_rate": 0.5, "beta_1": 0.1, "beta_2": 0.2, "epsilon": 0.3, "amsgrad": True}
    values |= {"weight_decay": 0.4, "clipvalue": 0.6, "use_ema": True, "ema_momentum": 0.7}
    values |= {"ema_overwrite_frequency": 3, "loss_scale_factor": 4.0, "name": "custom"}
    values |= {"gradient_accumulation_steps": 5}
    args = [values.get(key) for key in inspect.signature(keras_class).parameters][:-1]
    config = getattr(mslfun, f"MSL{name}")(*args).get_config()
    assert config.items() >= keras_class(*args).get_config().items()


@pytest.mark.parametrize(
    "options",
    [
        {"beta_1": 0.7, "beta_2": 0.9, "amsgrad": True, "clipnorm": 0.3, "weight_decay": 20.0},
        {"clipvalue": 0.1, "use_ema": True, "ema_momentum": 0.5, "loss_scale_factor": 8.0},
        mark_slow({"global_clipnorm": 0.5, "gradient_accumulation_steps": 2}),
    ],
    ids="-".join,
)
def test_fit_under_a_low_bound_equals_adam(options):
    updates = []
    for optimizer_class in (mslfun.MSLAdam, keras.optimizers.Adam):
        optimizer = optimizer_class(1e-5, epsilon=1e-12, **options)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        model = compile_model(make_model(bias_initializer="ones"), optimizer)
        before = model.get_weights()
        fit_model(model, epochs=2, steps_per_epoch=4)
        updates.append([(a - b) / 1e-5 for a, b in zip(model.get_weights(), before, strict=True)])
    assert_all_close(*updates, 0.05)


def test_msl_adamw_has_the_default_decay_of_adamw():
    optimizer = mslfun.MSLAdamW(LOW_BOUND)
    restored = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(optimizer))
    actual = record_updates(restored, initial=1000.0)
    expected = record_updates(keras.optimizers.AdamW(LOW_BOUND, beta_2=0.99), initial=1000.0)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    with pytest.raises(ValueError, match="MSLAdamW: `weight_decay`"):
        mslfun.MSLAdamW(weight_decay=None)


@pytest.mark.parametrize("nesterov", [False, True])
def test_msl_sgdm_equals_sgd_times_one_minus_momentum(nesterov):
    optimizer = mslfun.MSLSGDM.from_config(mslfun.MSLSGDM(LOW_BOUND, 0.8, nesterov).get_config())
    expected = record_updates(keras.optimizers.SGD(LOW_BOUND, 0.8, nesterov))
    np.testing.assert_allclose(record_updates(optimizer), (1 - 0.8) * expected, rtol=1e-3)


@pytest.mark.parametrize("name", ["beta_1", mark_slow("beta_2")])
def test_assigned_decay_rate_acts_as_under_adam(name):
    def assign_rate(optimizer, step):
        setattr(optimizer, name, 0.9 - 0.1 * step)

    actual = record_updates(mslfun.MSLAdam(LOW_BOUND), assign_rate)
    expected = record_updates(keras.optimizers.Adam(LOW_BOUND, beta_2=0.99), assign_rate)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("variable_class", [tf.Variable, mark_slow(keras.Variable)])
def test_variable_arguments_are_read_on_each_step(variable_class):
    def assign_values(optimizer, step):
        optimizer.beta_1.assign(0.9 - 0.1 * step)
        optimizer.weight_decay.assign(float(step))

    optimizer, adam = (
        cls(LOW_BOUND, variable_class(0.9), 0.99, weight_decay=variable_class(0.0))
        for cls in (mslfun.MSLAdam, keras.optimizers.Adam)
    )
    actual, expected = (record_updates(x, assign_values, initial=1.0) for x in (optimizer, adam))
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    assert optimizer.get_config()["beta_1"] == pytest.approx(0.4)


def test_epsilon_is_added_after_bias_correction():
    """Keras adds it before, which would make this first step 16 times smaller."""
    w = tf.Variable([0.0])
    mslfun.MSLAdam(1e-5, epsilon=1.0).minimize(lambda: tf.reduce_sum((w - 0.5) ** 2), [w])
    assert w.numpy() == pytest.approx(1e-5 / 2, rel=1e-3)
    assert mslfun.MSLAdam().get_config()["epsilon"] == 1e-8


@pytest.mark.parametrize("learning_rate", [None, 1e-5])
def test_zeroing_all_variables_equals_a_new_optimizer(learning_rate):
    model = compile_model(make_model(), mslfun.MSLAdam(learning_rate))
    initial_weights = model.get_weights()
    expected = fit_model(model, epochs=2)
    model.optimizer.learning_rate = 1e-6
    model.set_weights(initial_weights)
    for variable in model.optimizer.variables:
        variable.assign(tf.zeros_like(variable))
    assert fit_model(model, epochs=2) == expected


INVALID_VALUES = {
    "total_steps": [True, 2.5, 0],
    "weight_decay": [float("nan"), -0.1, "high"],
    "jit_update": ["yes"],
    "learning_rate": [-1.0, True, float("nan"), "fast"],
    "repair": ["unknown"],
    "epsilon": [0, float("nan"), "small"],
    "amsgrad": ["no"],
    "nesterov": ["no"],
    "beta_1": [1.0],
    "beta_2": [1.0, -0.1],
    "momentum": [1.5],
    "max_axis": [-1],
}


@pytest.mark.parametrize("optimizer_class", [*OPTIMIZERS, mslfun.MSLAdamW])
def test_error_names_the_class_the_argument_and_the_value(optimizer_class):
    for name in INVALID_VALUES.keys() & optimizer_class().get_config().keys():
        for value in INVALID_VALUES[name]:
            message = f"{optimizer_class.__name__}: `{name}`.*Received: {name}={value!r}"
            with pytest.raises(ValueError, match=message):
                optimizer_class(**{name: value})


def test_numpy_scalars_and_ints_equal_python_floats():
    config = mslfun.MSLAdam(1, np.float32(0.5), total_steps=np.int64(10)).get_config()
    assert config == mslfun.MSLAdam(1.0, 0.5, total_steps=10).get_config()


def test_method_of_another_type_raises():
    with pytest.raises(TypeError, match=r"mslfun\.Method"):
        mslfun.MSLOptimizer(1e-3)


def test_half_precision_weights_raise():
    with pytest.raises(TypeError, match="mixed_"):
        compile_model(make_model(dtype="float16")).train_on_batch(X, Y)


def test_assigning_a_read_only_argument_raises():
    with pytest.raises(AttributeError, match="MSLAdam: `amsgrad`"):
        mslfun.MSLAdam().amsgrad = True


def test_overriding_update_step_raises():
    class MaskedAdam(mslfun.MSLAdam):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(0 * gradient, variable, learning_rate)

    with pytest.raises(TypeError, match="MaskedAdam overrides `update_step`"):
        MaskedAdam()
