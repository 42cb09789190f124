"""A `fit` that cannot anneal exposes the running average of the weights."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.callbacks import BackupAndRestore, EarlyStopping, LambdaCallback, ModelCheckpoint

import mslfun

_rng = np.random.default_rng(0)
X = _rng.normal(size=(160, 4)).astype("float32")
Y = (X[:, :1] - X[:, 1:2] + _rng.normal(size=(160, 1))).astype("float32")
STEPS_PER_EPOCH = 10


def make_model(optimizer=None, input_layer=True, **options):
    keras.utils.set_random_seed(0)
    stack = [
        layers.Dense(3, use_bias=False, kernel_constraint=options.pop("constraint", None)),
        layers.BatchNormalization(momentum=options.pop("momentum", 0.9)),
        layers.Dense(1),
    ]
    model = keras.Sequential([keras.Input((4,)), *stack] if input_layer else stack)
    model.compile(optimizer or mslfun.MSLAdam(), "mse", **{"jit_compile": False} | options)
    return model


def fit_model(model, *callbacks, epochs=3, early_stopping=True, **options):
    callbacks = [*callbacks, *[EarlyStopping("loss", patience=99)] * early_stopping]
    options |= {"batch_size": 16, "shuffle": False, "verbose": 0}
    return model.fit(X, Y, epochs=epochs, callbacks=callbacks, **options).history


def get_vector(model):
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()])


class WeightRecorder(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.batch_starts, self.iterates, self.epoch_ends = [], [], []

    def on_train_batch_begin(self, batch, logs=None):
        if self.model.built:
            self.batch_starts.append(get_vector(self.model))

    def on_train_batch_end(self, batch, logs=None):
        self.iterates.append(get_vector(self.model))

    def on_epoch_end(self, epoch, logs=None):
        self.epoch_ends.append(get_vector(self.model))


def compute_average(iterates, steps_per_epoch=STEPS_PER_EPOCH):
    """Apply the weight 16/(t + 16) step by step, to the iterate that ends each block of 7 steps."""
    average = 0
    for t in range(len(iterates)):
        epoch_start = t - t % steps_per_epoch
        index = epoch_start + min(t % steps_per_epoch // 7 * 7 + 6, steps_per_epoch - 1)
        average += 16 / (t + 16) * (iterates[index].astype("float64") - average)
    return average


def assert_is_average(model, iterates, **options):
    """Runs this short keep the moving statistics of their last step."""
    is_trainable = np.concatenate([np.full(np.prod(v.shape), v.trainable) for v in model.weights])
    expected = np.where(is_trainable, compute_average(iterates, **options), iterates[-1])
    np.testing.assert_allclose(get_vector(model), expected, atol=2e-6)
    assert np.abs(get_vector(model) - iterates[-1]).max() > 1e-4


@pytest.fixture(scope="module")
def shared_model():
    model = make_model()
    model.optimizer.build(model.trainable_variables)
    variables = model.variables + model.optimizer.variables
    return model, [(variable, variable.numpy()) for variable in variables]


@pytest.fixture
def reset_model(shared_model):
    """A function that resets one model and its optimizer, so that the tests share its traces."""

    def reset():
        for variable, value in shared_model[1]:
            variable.assign(value)
        return shared_model[0]

    return reset


def test_validation_and_callbacks_see_the_average_and_training_does_not(reset_model):
    model, recorder = reset_model(), WeightRecorder()
    history = fit_model(model, recorder, epochs=8, validation_data=(X, Y))
    assert_is_average(model, recorder.iterates)
    np.testing.assert_array_equal(recorder.epoch_ends[-1], get_vector(model))
    np.testing.assert_allclose(history["val_loss"][-1], np.mean((model(X) - Y) ** 2), rtol=1e-5)
    np.testing.assert_array_equal(recorder.batch_starts[1:], recorder.iterates[:-1])


def test_early_stopping_restores_the_best_average(reset_model):
    model, recorder = reset_model(), WeightRecorder()
    stopping = EarlyStopping("loss", mode="max", patience=2, restore_best_weights=True)
    fit_model(model, stopping, recorder, epochs=20, early_stopping=False)
    assert stopping.best_epoch < stopping.stopped_epoch
    assert_is_average(model, recorder.iterates[: STEPS_PER_EPOCH * (stopping.best_epoch + 1)])


def test_data_of_unknown_length_is_averaged_on_an_unbuilt_model():
    model, recorder = make_model(input_layer=False), WeightRecorder()
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(16).repeat(4).filter(lambda *_: True)
    model.fit(batches, callbacks=[recorder], shuffle=False, verbose=0)
    assert_is_average(model, recorder.iterates, steps_per_epoch=40)


def test_reset_optimizer_repeats_its_results_with_and_without_early_stopping(reset_model):
    results = []
    for early_stopping in (True, False, True, True, False):
        fit_model(model := reset_model(), early_stopping=early_stopping)
        results.append(get_vector(model))
    np.testing.assert_array_equal([results[2], results[3]], [results[0]] * 2)
    np.testing.assert_array_equal(results[4], results[1])


@pytest.mark.parametrize(
    ("make_optimizer", "early_stopping"),
    [
        (mslfun.MSLAdam, False),
        (lambda: mslfun.MSLOptimizer(mslfun.paper.adam()), True),
        pytest.param(lambda: mslfun.MSLAdam(total_steps=30), True, marks=pytest.mark.slow),
        pytest.param(lambda: mslfun.MSLAdam(use_ema=True), True, marks=pytest.mark.slow),
    ],
    ids=["annealed", "paper", "total_steps", "use_ema"],
)
def test_other_fits_allocate_no_average(make_optimizer, early_stopping):
    model, recorder = make_model(make_optimizer()), WeightRecorder()
    fit_model(model, recorder, early_stopping=early_stopping)
    np.testing.assert_array_equal(recorder.epoch_ends[-1], recorder.iterates[-1])
    assert not model.optimizer.weight_average.weights


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_epoch_begin"])
def test_weights_that_a_callback_assigns_restart_the_average(reset_model, hook):
    model, recorder = reset_model(), WeightRecorder()
    assigned = [weight + 0.5 for weight in model.get_weights()]

    def assign_weights(epoch, logs):
        if len(recorder.iterates) == 2 * STEPS_PER_EPOCH:
            model.set_weights(assigned)

    fit_model(model, LambdaCallback(**{hook: assign_weights}), recorder, epochs=5)
    np.testing.assert_array_equal(
        recorder.batch_starts[20], np.concatenate([*map(np.ravel, assigned)])
    )
    assert_is_average(model, recorder.iterates[20:])


def test_second_fit_continues_from_the_iterate_unless_it_anneals(reset_model):
    model, first, second, third = reset_model(), *(WeightRecorder() for _ in range(3))
    fit_model(model, first)
    fit_model(model, second)
    np.testing.assert_array_equal(second.batch_starts[0], first.iterates[-1])
    assert_is_average(model, first.iterates + second.iterates)
    fit_model(model, third, early_stopping=False)
    np.testing.assert_array_equal(third.batch_starts[0], second.epoch_ends[-1])


def test_custom_loop_that_runs_callbacks_keeps_its_own_weights(reset_model):
    fit_model(model := reset_model())
    callbacks = keras.callbacks.CallbackList([EarlyStopping("loss")], model=model)
    callbacks.on_train_begin()
    callbacks.on_epoch_begin(0)
    callbacks.on_train_batch_begin(0)
    model.layers[-1].bias.assign([7.0])
    callbacks.on_epoch_end(0, {"loss": 1.0})
    callbacks.on_train_end()
    assert float(model.layers[-1].bias[0]) == 7


@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_epoch_begin"])
def test_interrupted_fit_resumes_exactly(reset_model, hook):
    fit_model(model := reset_model(), epochs=4)
    expected = get_vector(model)

    def interrupt(index, logs):
        if model.optimizer.counts["steps"] == 2 * STEPS_PER_EPOCH:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit_model(reset_model(), LambdaCallback(**{hook: interrupt}), epochs=4)
    fit_model(model, epochs=4, initial_epoch=2)
    np.testing.assert_array_equal(get_vector(model), expected)


def test_checkpoint_holds_the_average_and_resumes_exactly(reset_model, tmp_path):
    model, recorder, path = reset_model(), WeightRecorder(), str(tmp_path / "{epoch}.keras")
    fit_model(model, ModelCheckpoint(path), recorder, epochs=4)
    loaded = keras.models.load_model(path.format(epoch=2))
    np.testing.assert_array_equal(get_vector(loaded), recorder.epoch_ends[1])
    fit_model(loaded, epochs=4, initial_epoch=2)
    np.testing.assert_array_equal(get_vector(loaded), recorder.epoch_ends[3])

    def interrupt(epoch, logs):
        if epoch == 3:
            raise KeyboardInterrupt

    backup = BackupAndRestore(str(tmp_path / "backup"))
    with pytest.raises(KeyboardInterrupt):
        fit_model(reset_model(), backup, LambdaCallback(on_epoch_begin=interrupt), epochs=4)
    fit_model(loaded, backup, epochs=4)
    np.testing.assert_array_equal(get_vector(loaded), recorder.epoch_ends[3])


@pytest.mark.parametrize(
    "options",
    [
        {"steps_per_execution": 10},
        pytest.param({"steps_per_execution": 5, "jit_compile": True}, marks=pytest.mark.slow),
        pytest.param({"run_eagerly": True}, marks=pytest.mark.slow),
    ],
    ids=["steps_per_execution", "xla", "eager"],
)
def test_every_execution_mode_gives_the_same_average(reset_model, options):
    fit_model(expected := reset_model())
    fit_model(model := make_model(**options))
    np.testing.assert_allclose(get_vector(model), get_vector(expected), atol=2e-5)


@pytest.mark.slow
def test_every_replica_receives_the_average(strategy):
    with strategy.scope():
        model, recorder = make_model(), WeightRecorder()
    fit_model(model, recorder)
    assert_is_average(model, recorder.iterates)
    for weight in model.weights:
        np.testing.assert_array_equal(*weight.value.values)


@pytest.mark.slow
def test_moving_statistics_are_averaged_once_the_run_is_long():
    model, recorder = make_model(momentum=0.0), WeightRecorder()
    fit_model(model, recorder, epochs=15)
    np.testing.assert_allclose(get_vector(model), compute_average(recorder.iterates), atol=1e-5)


@pytest.mark.slow
def test_average_satisfies_the_constraints():
    fit_model(model := make_model(constraint=keras.constraints.UnitNorm()), epochs=8)
    np.testing.assert_allclose(np.linalg.norm(model.layers[0].kernel, axis=0), 1, atol=1e-6)


class TwoPlayerModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.players = [keras.Sequential([keras.Input((4,)), layers.Dense(1)]) for _ in range(2)]
        self.optimizers = [mslfun.MSLAdam(), keras.optimizers.Adam(0.01)]

    def train_step(self, data):
        for player, optimizer in zip(self.players, self.optimizers, strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((sum(p(data[0]) for p in self.players) - data[1]) ** 2)
            optimizer.apply(tape.gradient(loss, player.weights), player.weights)
        return {"loss": loss}


@pytest.mark.slow
def test_model_with_several_optimizers_has_one_average():
    model, recorder = TwoPlayerModel(), WeightRecorder()
    model.compile(jit_compile=False)
    fit_model(model, recorder)
    assert_is_average(model, recorder.iterates)
