"""Custom training loops that were written for Adam run unchanged."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from tests.keras.helpers import (
    FUNCTION_MODES,
    OPTIMIZERS,
    TRUE_KERNEL,
    X,
    Y,
    compute_mse,
    compute_relative_mse,
    iterate_batches,
    make_dense,
    make_unbuilt_model,
    mark_slow,
)

STEPS = 240
EAGER_AND_GRAPH = [mark_slow("eager"), "graph"]


def build_model(model):
    model(X)
    return model


def compute_gradients(model, x, y, factor=1.0):
    with tf.GradientTape() as tape:
        loss = factor * compute_mse(model(x, training=True), y)
    return tape.gradient(loss, model.trainable_variables)


def train(model, optimizer, gradient_fn=compute_gradients, mode="graph", steps=STEPS):
    @FUNCTION_MODES[mode]
    def step(x, y):
        gradients = gradient_fn(model, x, y)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    for x, y in iterate_batches(steps):
        step(x, y)
    return model


@pytest.mark.optimized
@pytest.mark.parametrize("mode", [*EAGER_AND_GRAPH, mark_slow("xla")])
@pytest.mark.parametrize("optimizer_class", [OPTIMIZERS[0], *map(mark_slow, OPTIMIZERS[1:])])
def test_standard_tape_loop_trains(optimizer_class, mode):
    model, optimizer = make_unbuilt_model(), optimizer_class()
    train(build_model(model) if mode == "xla" else model, optimizer, mode=mode)
    assert compute_relative_mse(model) < 0.1
    assert int(optimizer.iterations) == optimizer.counts["steps"] == STEPS


@pytest.mark.slow
def test_tape_loop_reaches_the_loss_of_minimize():
    noisy_y = Y + np.random.default_rng(0).normal(size=Y.shape).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((X, noisy_y)).batch(16).repeat(25)
    looped, minimized = build_model(make_dense(1)), build_model(make_dense(1))
    first, second = mslfun.MSLAdam(total_steps=200), mslfun.MSLAdam(total_steps=200)

    @tf.function
    def step(x, y):
        first.apply(compute_gradients(looped, x, y), looped.trainable_variables)
        second.minimize(lambda: compute_mse(minimized(x), y), minimized.trainable_variables)

    for x, y in data:
        step(x, y)
    assert compute_mse(looped(X), noisy_y) < 1.05 * compute_mse(minimized(X), noisy_y)


@pytest.mark.parametrize("optimizer_class", [OPTIMIZERS[0], *map(mark_slow, OPTIMIZERS[1:])])
@pytest.mark.slow
def test_two_replicas_equal_one_device(optimizer_class, strategy):
    with strategy.scope():
        model, optimizer = build_model(make_unbuilt_model()), optimizer_class()
        optimizer.build(model.trainable_variables)

    def step_replica(x, y):
        optimizer.apply(compute_gradients(model, x, y, 1 / 2), model.trainable_variables)

    step = tf.function(lambda batch: strategy.run(step_replica, batch))
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(32).repeat(3)
    for batch in strategy.experimental_distribute_dataset(data):
        step(batch)
    reference = train(make_unbuilt_model(), optimizer_class(), steps=12)
    assert compute_relative_mse(model) == pytest.approx(compute_relative_mse(reference), rel=0.02)
    assert compute_relative_mse(model) < compute_relative_mse(make_unbuilt_model())
    for variable in model.trainable_variables:
        np.testing.assert_array_equal(*strategy.experimental_local_results(variable.value))


@pytest.mark.parametrize(
    "make_second", [mark_slow(mslfun.MSLSGDM), lambda: keras.optimizers.Adam(0.02)]
)
@pytest.mark.slow
def test_two_optimizers_with_concurrent_tapes(make_second):
    models, optimizers = (
        [make_unbuilt_model(), make_unbuilt_model()],
        [mslfun.MSLAdam(), make_second()],
    )

    @tf.function
    def step(x, y):
        with tf.GradientTape() as first, tf.GradientTape() as second:
            losses = [1000 * compute_mse(models[0](x), y), compute_mse(models[1](x), y)]
        triples = zip((first, second), losses, models, strict=True)
        gradients = [
            tape.gradient(loss, model.trainable_variables) for tape, loss, model in triples
        ]
        for optimizer, grads, model in zip(optimizers, gradients, models, strict=True):
            optimizer.apply(grads, model.trainable_variables)

    for x, y in iterate_batches(STEPS):
        step(x, y)
    assert max(map(compute_relative_mse, models)) < 0.1


@pytest.mark.slow
def test_two_optimizers_share_one_gradient_call():
    model, optimizers = build_model(make_unbuilt_model()), [mslfun.MSLAdam(), mslfun.MSLAdam()]

    @tf.function
    def step(x, y):
        pairs = list(zip(compute_gradients(model, x, y), model.trainable_variables, strict=True))
        optimizers[0].apply_gradients(pairs[:2])
        optimizers[1].apply_gradients(pairs[2:])

    for x, y in iterate_batches(STEPS):
        step(x, y)
    assert compute_relative_mse(model) < 0.1


@pytest.mark.parametrize("mode", EAGER_AND_GRAPH)
@pytest.mark.parametrize("shape", [(), mark_slow((3, 2))])
def test_variable_initialized_to_zero(shape, mode):
    image, optimizer = tf.Variable(tf.zeros(shape)), mslfun.MSLAdam()

    @FUNCTION_MODES[mode]
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((image - 0.7) ** 2)
        optimizer.apply_gradients([(tape.gradient(loss, image), image)])
        image.assign(tf.clip_by_value(image, 0.0, 1.0))

    for _ in range(500):
        step()
    np.testing.assert_allclose(image, 0.7, atol=0.05)


@pytest.mark.slow
def test_module_that_creates_variables_in_the_first_step():
    class Linear(tf.Module):
        def __call__(self, x, training=False):
            if not hasattr(self, "w"):
                self.w, self.b = tf.Variable(tf.fill((6, 1), 0.1)), tf.Variable(0.0)
            return x @ self.w + self.b

    assert compute_relative_mse(train(Linear(), mslfun.MSLAdam(), steps=800)) < 0.05


def test_gradients_from_numpy():
    w, optimizer = keras.Variable(np.full((6, 1), 0.1, "float32")), mslfun.MSLAdam()
    for _ in range(1000):
        optimizer.apply([2 * X.T @ (X @ w.numpy() - Y) / len(Y)], [w])
    np.testing.assert_allclose(w.numpy(), TRUE_KERNEL, atol=0.1)


@pytest.mark.parametrize("mode", EAGER_AND_GRAPH)
def test_gradients_from_another_function(mode):
    model = train(
        build_model(make_unbuilt_model()), mslfun.MSLAdam(), tf.function(compute_gradients), mode
    )
    assert compute_relative_mse(model) < 0.1


def test_steps_inside_a_while_loop():
    model, optimizer = build_model(make_unbuilt_model()), mslfun.MSLAdam()
    optimizer.build(model.trainable_variables)

    @tf.function
    def run(data):
        for x, y in data:
            optimizer.apply(compute_gradients(model, x, y))

    run(tf.data.Dataset.from_tensor_slices((X, Y)).batch(32).repeat(STEPS // 4))
    assert compute_relative_mse(model) < 0.1


def clip_gradients(model, x, y):
    return tf.clip_by_global_norm(compute_gradients(model, x, y), 0.1)[0]


def scale_loss_manually(model, x, y):
    return [g / 1024 for g in compute_gradients(model, x, y, 1024.0)]


def sum_over_tapes(model, x, y):
    halves = [compute_gradients(model, x[i::2], y[i::2]) for i in range(2)]
    return [a + b for a, b in zip(*halves, strict=True)]


def negate_reward_gradients(model, x, y):
    return [-g for g in compute_gradients(model, x, y, -1.0)]


def differentiate_per_row_losses(model, x, y):
    with tf.GradientTape() as tape:
        losses = keras.losses.mean_squared_error(y, model(x))
    return tape.gradient(losses, model.trainable_variables)


def differentiate_second_loss(model, x, y):
    gradients = compute_gradients(model, x, y)
    compute_gradients(model, x, y, float("nan"))
    return gradients


@pytest.mark.parametrize(
    "gradient_fn",
    [
        mark_slow(clip_gradients),
        scale_loss_manually,
        mark_slow(sum_over_tapes),
        negate_reward_gradients,
        mark_slow(differentiate_per_row_losses),
        differentiate_second_loss,
    ],
)
def test_gradients_that_differ_from_the_last_tape_result(gradient_fn):
    assert compute_relative_mse(train(make_unbuilt_model(), mslfun.MSLAdam(), gradient_fn)) < 0.1


def test_edited_gradients_under_a_low_bound_equal_adam():
    def edit_gradients(model, x, y):
        first, second, third, fourth = compute_gradients(model, x, y)
        return [tf.clip_by_value(first, -0.1, 0.1), 0 * second, 100 * third, fourth]

    initial_weights = build_model(make_unbuilt_model()).get_weights()
    actual, expected = (
        train(
            make_unbuilt_model(), optimizer_class(1e-5, epsilon=1e-12), edit_gradients, steps=4
        ).get_weights()
        for optimizer_class in (mslfun.MSLAdam, keras.optimizers.Adam)
    )
    for a, b, initial in zip(actual, expected, initial_weights, strict=True):
        np.testing.assert_allclose((a - initial) / 1e-5, (b - initial) / 1e-5, atol=0.05)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_variable_without_gradient_is_unchanged():
    def omit_first_gradient(model, x, y):
        return [None, *compute_gradients(model, x, y)[1:]]

    model = build_model(make_unbuilt_model())
    kernel = model.get_weights()[0]
    train(model, mslfun.MSLAdam(), omit_first_gradient, steps=200)
    np.testing.assert_array_equal(model.get_weights()[0], kernel)
    baseline = build_model(make_unbuilt_model())
    train(baseline, keras.optimizers.Adam(), omit_first_gradient, steps=200)
    assert compute_relative_mse(model) < compute_relative_mse(baseline)


@pytest.mark.parametrize("mode", EAGER_AND_GRAPH)
def test_indexed_slices_with_repeated_rows(mode):
    table, optimizer = tf.Variable(tf.fill((6, 2), 0.5)), mslfun.MSLAdam()

    @FUNCTION_MODES[mode]
    def step():
        with tf.GradientTape() as tape:
            loss = compute_mse(tf.gather(table, [1, 1, 4]), [[0.0], [2.0], [0.0]])
        gradient = tape.gradient(loss, table)
        assert isinstance(gradient, tf.IndexedSlices)
        optimizer.apply([gradient], [table])

    for _ in range(500):
        step()
    np.testing.assert_allclose(table.numpy()[[1, 4], 0], [1, 0], atol=0.05)
    np.testing.assert_array_equal(table.numpy()[[0, 2, 3, 5]], 0.5)


@pytest.mark.parametrize("mode", EAGER_AND_GRAPH)
def test_loss_scale_that_overflows_and_grows(mode):
    mixed_layers = [make_dense(16, "relu", dtype="mixed_float16"), make_dense(1, dtype="float32")]
    scaler = keras.optimizers.LossScaleOptimizer(mslfun.MSLAdam(), 2.0**20, 10)

    def compute_scaled_gradients(model, x, y):
        with tf.GradientTape() as tape:
            loss = scaler.scale_loss(compute_mse(model(x), y))
        return tape.gradient(loss, model.trainable_variables)

    assert (
        compute_relative_mse(
            train(
                keras.Sequential(mixed_layers), scaler, compute_scaled_gradients, mode, steps=STEPS
            )
        )
        < 0.1
    )
    assert scaler.inner_optimizer.counts["steps"] < STEPS


def test_nonfinite_gradient_is_skipped():
    model, optimizer = build_model(make_unbuilt_model()), mslfun.MSLAdam()
    before = model.get_weights()
    optimizer.apply([w * np.nan for w in before], model.trainable_variables)
    np.testing.assert_equal(model.get_weights(), before)
    assert optimizer.counts["skips"] == 1


@pytest.mark.slow
def test_apply_needs_no_variables_after_build():
    model, optimizer = build_model(make_unbuilt_model()), mslfun.MSLAdam()
    optimizer.build(model.trainable_variables)
    step = tf.function(lambda x, y: optimizer.apply(compute_gradients(model, x, y)))
    for x, y in iterate_batches(STEPS):
        step(x, y)
    assert compute_relative_mse(model) < 0.1


@pytest.mark.parametrize("mode", EAGER_AND_GRAPH)
def test_train_step_can_be_called_directly(mode):
    model = make_unbuilt_model()
    model.compile(mslfun.MSLAdam(), "mse", metrics=["mae"])
    step = FUNCTION_MODES[mode](model.train_step)
    logs = [step(batch) for batch in iterate_batches(STEPS)]
    assert set(logs[-1]) == {"loss", "mae"}
    assert compute_relative_mse(model) < 0.1


@pytest.mark.parametrize("mode", EAGER_AND_GRAPH)
def test_armijo_raises_in_a_tape_loop_and_suggests_minimize(mode):
    model = build_model(make_unbuilt_model())
    before = model.get_weights()
    with pytest.raises((RuntimeError, ValueError), match="minimize"):
        train(model, mslfun.MSLOptimizer(mslfun.paper.msl_adam()), mode=mode)
    np.testing.assert_equal(model.get_weights(), before)


def test_ragged_target_trains():
    x, optimizer = tf.Variable([1.0, 2.0]), mslfun.MSLAdam()
    with tf.GradientTape() as tape:
        ragged = tf.RaggedTensor.from_row_lengths(x * x, [2, 0])
    optimizer.apply([tape.gradient(ragged, x)], [x])
    assert all(x < [1, 2])
