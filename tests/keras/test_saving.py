"""Every kind of file restores an optimizer's state, or else skips all of it with a warning."""

import copy
import pickle

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.optimizers import LossScaleOptimizer, MultiOptimizer, OptimizerMap

import mslfun

pytestmark = pytest.mark.filterwarnings("error:Skipp")
X = np.random.default_rng(0).normal(size=(64, 3)).astype("float32")
Y = X[:, :1] * X[:, 1:2]
WRAPPERS = {
    "none": lambda make: make(),
    "loss_scale": lambda make: LossScaleOptimizer(make(), initial_scale=4.0),
    "multi": lambda make: MultiOptimizer(OptimizerMap(make(), {".*bias": make()})),
    "both": lambda make: LossScaleOptimizer(WRAPPERS["multi"](make), initial_scale=4.0),
}


def make_model(optimizer, is_built=False, seed=0):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh"), layers.Dense(1)])
    model.compile(optimizer, "mse", jit_compile=False)
    if is_built:
        optimizer.build(model.trainable_variables)
    return model


def fit_model(model, **options):
    model.fit(X, Y, batch_size=16, shuffle=False, verbose=0, **options)
    return model


def make_trained_model(optimizer):
    """Take eager steps, which need no trace of `fit`."""
    model = make_model(optimizer)
    for _ in range(2):
        optimizer.apply(
            [tf.sin(v + 1) for v in model.trainable_variables], model.trainable_variables
        )
    return model


def get_values(*owners):
    return [variable.numpy() for owner in owners for variable in owner.variables]


def list_members(optimizer):
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return getattr(optimizer, "optimizers", [optimizer])


@pytest.fixture(scope="module")
def trained_model():
    return fit_model(make_model(mslfun.MSLAdam(beta_1=0.8, use_ema=True)))


def test_keras_files_and_pickle_restore_the_state_and_the_config(trained_model, tmp_path):
    trained_model.save(tmp_path / "model.keras")
    trained_model.save_weights(tmp_path / "model.weights.h5")
    models = [keras.models.load_model(tmp_path / "model.keras")]
    models += [pickle.loads(pickle.dumps(trained_model))]
    for is_built in (True, False):
        models += [model := make_model(mslfun.MSLAdam(beta_1=0.8, use_ema=True), is_built, seed=1)]
        model.load_weights(tmp_path / "model.weights.h5")
        model.optimizer.build(model.trainable_variables)
    for model in models:
        expected = get_values(trained_model, trained_model.optimizer)
        np.testing.assert_equal(get_values(model, model.optimizer), expected)
        assert model.optimizer.get_config() == trained_model.optimizer.get_config()


def test_optimizer_alone_can_be_copied(trained_model):
    optimizer = copy.deepcopy(pickle.loads(pickle.dumps(trained_model.optimizer)))
    optimizer.build(trained_model.trainable_variables)
    np.testing.assert_equal(get_values(optimizer), get_values(trained_model.optimizer))


@pytest.mark.parametrize("is_built", [True, False])
@pytest.mark.parametrize("mode", ["eager", "function", "async"])
def test_tf_checkpoint_restores_the_state(trained_model, tmp_path, mode, is_built):
    checkpoint, path = tf.train.Checkpoint(model=trained_model), str(tmp_path / "checkpoint")
    if mode == "function":
        tf.function(checkpoint.write)(path)
    else:
        checkpoint.write(path, tf.train.CheckpointOptions(enable_async=mode == "async"))
        checkpoint.sync()
    model = make_model(mslfun.MSLAdam(beta_1=0.8, use_ema=True), is_built, seed=1)
    status = tf.train.Checkpoint(model=model).read(path)
    model.optimizer.build(model.trainable_variables)
    expected = get_values(trained_model, trained_model.optimizer)
    np.testing.assert_equal(get_values(model, model.optimizer), expected)
    status.expect_partial()  # the metrics of `fit` do not exist yet


@pytest.mark.slow
def test_trained_model_can_be_exported(trained_model, tmp_path):
    trained_model.export(str(tmp_path / "export"), verbose=False)
    exported = tf.saved_model.load(tmp_path / "export")
    np.testing.assert_allclose(exported.serve(X), trained_model(X), rtol=1e-5)


@pytest.mark.parametrize(
    "make_optimizer", [mslfun.MSLAdam, pytest.param(mslfun.MSLSoap, marks=pytest.mark.slow)]
)
def test_resumed_fit_equals_the_uninterrupted_one(make_optimizer, tmp_path):
    checkpoint = keras.callbacks.ModelCheckpoint(path := str(tmp_path / "{epoch}.keras"))
    expected = fit_model(make_model(make_optimizer()), epochs=12, callbacks=[checkpoint])
    model = fit_model(keras.models.load_model(path.format(epoch=9)), epochs=12, initial_epoch=9)
    np.testing.assert_equal(
        get_values(model, model.optimizer), get_values(expected, expected.optimizer)
    )


@pytest.mark.parametrize(
    "key", ["rule.loss_noise", "counters.trials", "memory.0.momentum", "average.0", "iterations"]
)
@pytest.mark.parametrize("change", ["missing", "unknown"])
def test_missing_or_unknown_key_skips_the_whole_state(trained_model, tmp_path, key, change):
    trained_model.save_weights(path := tmp_path / "model.weights.h5")
    with h5py.File(path, "r+") as file:
        group = file["optimizer/vars"]
        group.pop(key) if change == "missing" else group.copy(key, f"{key}_2")
    model = make_model(mslfun.MSLAdam(use_ema=True), is_built=True, seed=1)
    expected = get_values(trained_model, model.optimizer)
    with pytest.warns(UserWarning, match=f"{change} keys.*{key}"):
        model.load_weights(path)
    np.testing.assert_equal(get_values(model, model.optimizer), expected)


@pytest.mark.parametrize("is_built", [False, True])
def test_skipped_state_leaves_no_bound_scale_or_count(is_built):
    saved, store = mslfun.MSLAdam(1e-5), {}
    saved.apply([tf.ones(2)], [tf.Variable(tf.ones(2))])
    saved.learning_rate = 1e-7
    saved.save_own_variables(store)
    optimizer, expected, weights = mslfun.MSLAdam(), mslfun.MSLAdam(), [tf.Variable(tf.ones(3))]
    expected.build(weights)
    if is_built:
        optimizer.build(weights)
    with pytest.warns(UserWarning, match="Skipped the saved state"):
        optimizer.load_own_variables(store)
        optimizer.build(weights)
    np.testing.assert_equal(get_values(optimizer), get_values(expected))


def test_later_format_raises():
    with pytest.raises(ValueError, match=r"Upgrade mslfun.*format=3"):
        mslfun.MSLAdam().load_own_variables({"format": np.array(3)})


def test_model_that_was_never_trained_loads_without_a_warning(tmp_path):
    make_model(WRAPPERS["loss_scale"](lambda: mslfun.MSLAdam(0.01))).save(tmp_path / "model.keras")
    expected = make_model(WRAPPERS["loss_scale"](lambda: mslfun.MSLAdam(0.01)), is_built=True)
    optimizer = keras.models.load_model(tmp_path / "model.keras").optimizer
    np.testing.assert_equal(get_values(optimizer), get_values(expected.optimizer))


@pytest.fixture(scope="module", params=WRAPPERS)
def wrapped(request):
    wrap = WRAPPERS[request.param]
    return wrap, make_trained_model(wrap(lambda: mslfun.MSLAdam(0.1)))


def test_wrapped_optimizer_is_restored(wrapped, tmp_path):
    wrapped[1].save(tmp_path / "model.keras")
    optimizer = keras.models.load_model(tmp_path / "model.keras").optimizer
    np.testing.assert_equal(get_values(optimizer), get_values(wrapped[1].optimizer))


def test_model_loads_after_a_layer_was_frozen(wrapped, tmp_path):
    wrap, trained = wrapped
    trained.layers[0].trainable = False
    trained.save(tmp_path / "model.keras")
    trained.layers[0].trainable = True
    with pytest.warns(UserWarning, match="Skipped the saved state"):
        model = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_equal(get_values(model), get_values(trained))
    assert {member.counts["steps"] for member in list_members(model.optimizer)} == {0}

    model = make_model(wrap(lambda: mslfun.MSLAdam(1e-5)), seed=1)
    model.layers[0].trainable = False
    with pytest.warns(UserWarning, match="Skipped the saved state"):
        model.load_weights(tmp_path / "model.keras")
        model.optimizer.build(model.trainable_variables)
    np.testing.assert_equal(get_values(model), get_values(trained))
    assert {member.counts["steps"] for member in list_members(model.optimizer)} == {0}


@pytest.mark.parametrize("bound", [1e-5, 0.5])
def test_lower_of_two_bounds_holds(wrapped, tmp_path, bound):
    wrap, trained = wrapped
    trained.save_weights(tmp_path / "model.weights.h5")
    model = make_model(wrap(lambda: mslfun.MSLAdam(bound)), is_built=True)
    model.load_weights(tmp_path / "model.weights.h5")
    for member in list_members(model.optimizer):
        assert member.counts["steps"] == 2
        assert float(member.updater.learning_rate.read_bound()) == pytest.approx(min(bound, 0.1))


def test_float32_file_loads_under_a_loss_scale_optimizer(trained_model, tmp_path):
    trained_model.save_weights(tmp_path / "model.weights.h5")
    model = make_model(LossScaleOptimizer(mslfun.MSLAdam(use_ema=True)), is_built=True)
    model.load_weights(tmp_path / "model.weights.h5")
    inner_optimizer = model.optimizer.inner_optimizer
    np.testing.assert_equal(get_values(inner_optimizer), get_values(trained_model.optimizer))


def test_momentum_schedule_of_a_preset_is_serialized():
    config = mslfun.MSLAdam(beta_1=mslfun.Ramp(0.8)).get_config()
    assert mslfun.MSLAdam.from_config(config).method.direction.beta == mslfun.Ramp(0.8)


def test_config_stores_every_field_of_any_method():
    method = mslfun.Method(mslfun.HeavyBall(mslfun.Ramp(0.9)), mslfun.Armijo(0.1), mslfun.Correct())
    config = keras.saving.serialize_keras_object(mslfun.MSLOptimizer(method, 0.5))
    assert keras.saving.deserialize_keras_object(config).method == method
    repair_fields = config["config"]["method"]["fields"]["repair"]["fields"]
    assert repair_fields["max_attempts"] == mslfun.Correct().max_attempts
