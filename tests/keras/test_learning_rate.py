"""Reading and assigning `learning_rate`, directly and through callbacks."""

import functools
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.callbacks import LambdaCallback, LearningRateScheduler, ReduceLROnPlateau

import mslfun
from tests.keras.helpers import (
    X,
    Y,
    assert_all_close,
    compile_model,
    compute_mse,
    compute_relative_mse,
    fit_model,
    make_model,
    mark_slow,
    read_values,
)

pytestmark = pytest.mark.filterwarnings("ignore:learning_rate=.* limited")


@functools.cache
def _compile_once(optimizer_class, *args):
    model = compile_model(make_model(), optimizer_class(*args))
    model.optimizer.build(model.trainable_variables)
    variables = model.variables + model.optimizer.variables
    return model, variables, read_values(variables)


def get_new_model(optimizer_class=mslfun.MSLAdam, *args):
    """Return a shared model in its initial state, which saves tracing it again."""
    model, variables, initial_values = _compile_once(optimizer_class, *args)
    for variable, value in zip(variables, initial_values, strict=True):
        variable.assign(value)
    return model


def read_rate(model):
    return float(model.optimizer.learning_rate.numpy())


def record_step_sizes(model, *callbacks, **options):
    sizes = []
    recorder = LambdaCallback(on_train_batch_end=lambda batch, logs: sizes.append(read_rate(model)))
    fit_model(model, callbacks=[recorder, *callbacks], **options)
    return np.array(sizes)


def train_on_batches(model, count):
    for index in range(count):
        rows = slice(index % 8 * 16, index % 8 * 16 + 16)
        model.train_on_batch(X[rows], Y[rows])
    return model


class AssignRate(keras.callbacks.Callback):
    """Assigns `compute_rate(call_count, rate)` in the callback method named `hook`."""

    def __init__(self, hook, compute_rate):
        super().__init__()
        self.call_count, self.compute_rate = 0, compute_rate
        setattr(self, hook, self.assign_rate)

    def assign_rate(self, *args, **kwargs):
        self.model.optimizer.learning_rate = self.compute_rate(
            self.call_count, read_rate(self.model)
        )
        self.call_count += 1


def test_rate_starts_at_adams_default_and_anneals_over_a_fit():
    assert float(mslfun.MSLAdam().learning_rate) == pytest.approx(1e-3)
    model = get_new_model()
    sizes = record_step_sizes(model, epochs=20)
    assert sizes.max() > 0.01
    assert 0 < sizes[-1] < 0.05 * sizes.max()
    assert read_rate(model) > 5 * sizes[-1]


def test_writing_back_the_current_value_has_no_effect():
    expected = record_step_sizes(get_new_model(), epochs=3)
    model = get_new_model()
    per_batch = AssignRate("on_train_batch_begin", lambda _, rate: rate)
    per_epoch = LearningRateScheduler(lambda _, rate: rate)
    assert_all_close([record_step_sizes(model, per_epoch, per_batch, epochs=3)], [expected])
    assert model.optimizer.get_config()["learning_rate"] is None


ASSIGNMENTS = {
    "attribute": lambda optimizer, x: setattr(optimizer, "learning_rate", x),
    "float32": lambda optimizer, x: setattr(optimizer, "learning_rate", np.float32(x)),
    "keyword": lambda optimizer, x: optimizer.learning_rate.assign(value=x),
    "tensor": lambda optimizer, x: optimizer.learning_rate.assign(tf.constant(x, tf.float64)),
    "tf_function": lambda optimizer, x: tf.function(optimizer.learning_rate.assign)(tf.constant(x)),
}


@pytest.mark.parametrize("form", ASSIGNMENTS)
def test_assignment_before_the_first_step_sets_the_bound(form):
    model = get_new_model()
    ASSIGNMENTS[form](model.optimizer, 1e-3)
    assert record_step_sizes(model, epochs=3).max() == np.float32(1e-3)
    assert model.optimizer.get_config()["learning_rate"] == pytest.approx(1e-3)
    model.optimizer.learning_rate = None
    assert record_step_sizes(model, epochs=3).max() > 3e-3


@pytest.mark.parametrize("form", ASSIGNMENTS)
def test_assignment_sets_the_size_of_the_next_step(form):
    """The update is the step size times a direction that the assignment does not affect."""
    directions = []
    for size in (8.01e-4, 8.001e-4, 0.5):
        model = train_on_batches(get_new_model(), 5)
        ASSIGNMENTS[form](model.optimizer, size)
        kernel = model.get_weights()[0]
        train_on_batches(model, 1)
        directions.append((model.get_weights()[0] - kernel) / size)
        assert read_rate(model) == pytest.approx(size)
    assert_all_close(directions[1:], directions[:-1], 1e-3)


@pytest.mark.parametrize("factor", [0.1, 0.5, 0.51, 2.0])
def test_later_steps_are_scaled_by_the_same_ratio(factor):
    class Halving(mslfun.extend.StepSizeRule): ...

    @mslfun.extend.compute_step_size.dispatch
    def _(rule: Halving, direction: mslfun.extend.Direction, state: object, problem: object):
        size = 0.5 ** tf.cast(problem.clock.step, tf.float32)
        return mslfun.extend.LineSearchResult(size, 0, state)

    x = tf.Variable(0.0)
    optimizer, sizes = mslfun.MSLOptimizer(mslfun.Method(mslfun.Gradient(), Halving())), []
    for step in range(5):
        if step == 1:
            optimizer.learning_rate.assign(optimizer.learning_rate * factor)
        x.assign(0.0)
        optimizer.minimize(lambda: -x, [x])
        sizes.append(float(x))
    np.testing.assert_allclose(sizes, [1, factor, factor / 4, factor / 8, factor / 16], rtol=1e-6)


def test_constructor_bound_limits_an_assignment_with_a_warning():
    model = train_on_batches(get_new_model(mslfun.MSLAdam, 1e-5), 2)
    model.optimizer.learning_rate = 1e-6
    assert_all_close(record_step_sizes(model) / 1e-6, [1] * 8, 1e-5)
    with pytest.warns(UserWarning, match=r"learning_rate=0\.01 is limited to 1e-05"):
        model.optimizer.learning_rate = 1e-2
    assert_all_close(record_step_sizes(model) / 1e-5, [1] * 8, 1e-5)


def test_scheduler_replaces_the_constructor_bound_from_epoch_0():
    scheduler = LearningRateScheduler(lambda epoch, _: 1e-5 * (epoch + 1))
    sizes = record_step_sizes(get_new_model(mslfun.MSLAdam, 1e-5), scheduler, epochs=3)
    np.testing.assert_allclose(sizes, np.repeat([1e-5, 2e-5, 3e-5], 8), rtol=1e-5)


@pytest.mark.slow
def test_reduce_on_plateau_persists_over_later_epochs():
    plateau = ReduceLROnPlateau("loss", 0.1, 1, min_delta=100, cooldown=100)
    sizes = record_step_sizes(get_new_model(), plateau, epochs=10)
    unscaled = record_step_sizes(get_new_model(), epochs=10)
    assert sizes[16] == pytest.approx(0.1 * sizes[15])
    assert sizes[24:].mean() < 0.3 * unscaled[24:].mean()


CALLBACKS = {
    "plateau": lambda: ReduceLROnPlateau("loss", 0.5, 4, min_delta=100),
    "scaling": lambda: LearningRateScheduler(lambda _, rate: 0.95 * rate),
    "delayed_scaling": lambda: LearningRateScheduler(lambda i, rate: rate * 0.9 ** (i > 2)),
    "growth": lambda: LearningRateScheduler(lambda _, rate: 1.1 * rate),
    "constant": lambda: LearningRateScheduler(lambda *_: 1e-3),
    "step_decay": lambda: LearningRateScheduler(lambda i, _: 1e-2 * 0.5 ** (i // 4)),
    "warm_up_from_0": lambda: LearningRateScheduler(lambda i, _: 1e-3 * min(i, 5)),
    "batch_scaling": lambda: AssignRate("on_train_batch_begin", lambda _, rate: 0.995 * rate),
    "batch_end_scaling": lambda: AssignRate("on_train_batch_end", lambda _, rate: 0.995 * rate),
    "batch_warm_up": lambda: AssignRate("on_train_batch_begin", lambda i, _: 1e-4 * min(i, 30)),
}
FAST_CALLBACKS = "plateau", "warm_up_from_0"


@pytest.mark.parametrize("name", [x if x in FAST_CALLBACKS else mark_slow(x) for x in CALLBACKS])
def test_callback_ends_no_worse_than_under_adam(name):
    errors = []
    for optimizer_class in (mslfun.MSLAdam, keras.optimizers.Adam):
        model = get_new_model(optimizer_class)
        for _ in range(2):
            fit_model(model, epochs=10, callbacks=[CALLBACKS[name]()])
            errors.append(compute_relative_mse(model))
    # A high rate in epoch 0 is only a bound, so the rule's warm-up delays the first, short fit.
    tolerances = [1.25 if name == "step_decay" else 1.1, 1.1]
    assert np.all(np.divide(errors[:2], errors[2:]) < tolerances), errors


def test_scheduler_that_scales_the_initial_rate_does_not_stall_sgdm():
    errors = []
    for optimizer in (mslfun.MSLSGDM(), keras.optimizers.SGD(momentum=0.9)):
        model = compile_model(make_model(), optimizer)
        fit_model(model, epochs=10, callbacks=[CALLBACKS["scaling"]()])
        errors.append(compute_relative_mse(model))
    assert errors[0] < 1.5 * errors[1], errors  # the warm-up takes 12 of the 80 steps


def test_tenth_of_the_rate_after_a_fit_is_not_a_tenth_of_its_last_step():
    model = get_new_model()
    first = record_step_sizes(model, epochs=10)
    model.optimizer.learning_rate = model.optimizer.learning_rate / 10
    second = record_step_sizes(model, epochs=10)
    assert 0.01 * first.max() < np.median(second) < 0.2 * first.max()


def test_reduction_in_the_last_epoch_does_not_stall_the_next_fit():
    model = get_new_model()
    halve = AssignRate("on_epoch_end", lambda epoch, rate: rate / 2 if epoch == 9 else rate)
    first = record_step_sizes(model, halve, epochs=10)
    assert np.median(record_step_sizes(model, epochs=10)) > 0.05 * first.max()


def test_scaling_inside_a_traced_loop_ends_no_worse_than_under_adam():
    def train(optimizer):
        model = make_model()

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = compute_mse(model(X), Y)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            optimizer.learning_rate.assign(optimizer.learning_rate * 0.999)

        for _ in range(200):
            step()
        return compute_relative_mse(model)

    assert train(mslfun.MSLAdam()) < train(keras.optimizers.Adam())


def test_schedule_is_a_bound_and_is_serialized():
    schedule = keras.optimizers.schedules.ExponentialDecay(1e-5, 4, 0.5)
    optimizer = mslfun.MSLAdam.from_config(mslfun.MSLAdam(schedule).get_config())
    sizes = record_step_sizes(compile_model(make_model(), optimizer))
    np.testing.assert_allclose(sizes, 1e-5 * 0.5 ** (np.arange(8) / 4), rtol=1e-5)


def test_constant_bound_that_limits_most_steps_warns_once():
    model = compile_model(make_model(), mslfun.MSLAdam(1e-5))
    with pytest.warns(UserWarning, match="learning_rate=1e-05 limited 8 of 8 steps"):
        history = fit_model(model, callbacks=[mslfun.SearchLogger()])
    assert history["learning_rate_fraction"] == [1]
    with warnings.catch_warnings(action="error", category=UserWarning):
        fit_model(model)
        fit_model(get_new_model(mslfun.MSLAdam, 10.0))


def test_fit_with_early_stopping_does_not_anneal_over_its_epochs():
    stop = keras.callbacks.EarlyStopping("loss", min_delta=1e9, patience=5)
    sizes = record_step_sizes(get_new_model(), stop, epochs=100_000)
    expected = read_rate(train_on_batches(get_new_model(), len(sizes)))
    assert 0.8 * expected < sizes[-1] < 1.8 * expected  # averaging allows up to 1.5 times the step


def test_tape_loop_does_not_keep_the_annealed_step_size_of_an_interrupted_fit():
    model = get_new_model()
    stop = LambdaCallback(
        on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", batch == 125)
    )
    sizes = record_step_sizes(model, stop, batch_size=1)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = compute_mse(model(X), Y)
        weights = model.trainable_weights
        model.optimizer.apply(tape.gradient(loss, weights), weights)

    for _ in range(20):
        step()
    assert sizes[-1] < 0.1 * sizes.max() and read_rate(model) > 5 * sizes[-1]


def test_step_size_has_no_spike_after_total_steps():
    method = mslfun.tuning_free(mslfun.Adam(), total_steps=97)
    result = mslfun.minimize(method, lambda w: compute_mse(X @ w, Y), tf.ones((6, 1)), steps=130)
    sizes = result.history.step_size.numpy()
    assert sizes[97:104].max() < 1.5 * sizes[104:].max()


def test_total_steps_overrides_the_fit_and_training_continues_after_it():
    model = compile_model(make_model(), mslfun.MSLAdam(total_steps=80))
    tenth = AssignRate("on_epoch_end", lambda epoch, rate: rate / 10 if epoch == 9 else rate)
    sizes = record_step_sizes(model, tenth, epochs=15)
    assert sizes[78] < 0.1 * sizes.max()
    assert sizes[80] > 0.01 * sizes.max()
    assert sizes[-1] > 0.002 * sizes.max()


def test_step_size_anneals_whether_or_not_steps_per_execution_rounds_the_epoch_up():
    """Keras completes the last 32 steps of an epoch unless the data ends."""
    model = compile_model(make_model(), steps_per_execution=32)
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(16).repeat()
    for epochs, step_count, is_infinite in [(5, 10, 1), (5, 40, 1), (1, 40, 1), (1, 40, 0)]:
        options = {"x": data, "steps_per_epoch": step_count}
        options = options if is_infinite else {"x": data.take(step_count)}
        sizes = record_step_sizes(model, y=None, epochs=epochs, **options)
        assert sizes[-1] < 0.04 * read_rate(model)  # which is now the size without annealing
