"""Overridden `train_step` methods, in the style of the Keras guides."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import mslfun
from tests.keras.helpers import (
    X,
    Y,
    assert_all_close,
    assert_loss_decreases,
    assert_made_trials,
    compile_model,
    fit_model,
    make_armijo_optimizer,
    make_model,
    mark_slow,
)


class CustomStepModel(keras.Model):
    """A model whose `train_step` is `step(model, x, y)`."""

    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)

    def train_step(self, data):
        self.metrics[0].update_state(self.step(self, *data))
        return {"loss": self.metrics[0].result()}


def take_step(optimizer, loss_fn, weights):
    with tf.GradientTape() as tape:
        loss = loss_fn()
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
    return loss


def compute_mse(a, b):
    return ops.mean(ops.square(a - b))


@pytest.mark.slow
def test_variational_autoencoder():
    seeds = keras.random.SeedGenerator(1)

    def step(model, x, y):
        def loss():
            mean, log_variance = ops.split(model.encoder(x), 2, axis=1)
            z = mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=seeds)
            divergence = ops.mean(mean**2 + ops.exp(log_variance) - log_variance - 1)
            return compute_mse(model.decoder(z), x) + 0.01 * divergence

        return take_step(model.optimizer, loss, model.trainable_weights)

    model = compile_model(CustomStepModel(step, encoder=layers.Dense(12), decoder=layers.Dense(6)))
    model.decoder(model.encoder(X)[:, :6])
    assert_loss_decreases(model)
    assert_made_trials(model.optimizer)


@pytest.mark.slow
def test_distillation_through_compute_loss():
    teacher = make_model(seed=1)
    teacher.trainable = False

    class Distiller(keras.Model):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = teacher, make_model()

        def call(self, x):
            return self.student(x)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return compute_mse(self.teacher(x, training=False), y_pred)

    model, before = compile_model(Distiller()), teacher.get_weights()
    assert_loss_decreases(model)
    assert_made_trials(model.optimizer)
    assert_all_close(teacher.get_weights(), before)


def test_physics_informed_network_with_inner_tape():
    def step(model, x, y):
        def loss():
            with tf.GradientTape() as inner:
                inner.watch(x)
                u = model.network(x)
            return compute_mse(inner.gradient(u, x), 0.5)

        return take_step(model.optimizer, loss, model.trainable_weights[:-1])

    model = compile_model(CustomStepModel(step, network=make_model()))
    assert_loss_decreases(model)
    assert_made_trials(model.optimizer)


@pytest.mark.parametrize(
    ("critic_steps", "generator_optimizer_class"),
    [mark_slow(1, mslfun.MSLAdam), (2, keras.optimizers.Adam)],
)
def test_gan_with_several_updates_and_optimizers(critic_steps, generator_optimizer_class):
    seeds = keras.random.SeedGenerator(1)

    def step(model, x, y):
        def generate_samples():
            return model.generator(keras.random.normal((16, 6), seed=seeds))

        def critic_loss():
            real = model.critic(ops.tile(y / 4 + 2, (1, 6)))
            return compute_mse(real, 1.0) + compute_mse(
                model.critic(ops.tile(generate_samples(), (1, 6))), 0.0
            )

        def generator_loss():
            return compute_mse(model.critic(ops.tile(generate_samples(), (1, 6))), 1.0)

        for _ in range(critic_steps):
            take_step(model.critic_optimizer, critic_loss, model.critic.trainable_weights)
        return take_step(
            model.generator_optimizer, generator_loss, model.generator.trainable_weights
        )

    model = CustomStepModel(step, generator=make_model(), critic=make_model(seed=1))
    model.compile()
    generator_optimizer = (
        mslfun.MSLAdam()
        if generator_optimizer_class is mslfun.MSLAdam
        else generator_optimizer_class(0.01, 0.5)
    )
    model.critic_optimizer, model.generator_optimizer = (
        mslfun.MSLAdam(beta_1=0.5),
        generator_optimizer,
    )
    fit_model(model, epochs=40)
    assert_made_trials(model.critic_optimizer)
    assert model.critic_optimizer.counts["steps"] == 320 * critic_steps
    assert int(seeds.state.numpy()[1]) == 320 * (critic_steps + 1)
    assert np.mean(model.generator(X)) == pytest.approx(np.mean(Y) / 4 + 2, abs=0.5)


def test_each_of_several_updates_searches_its_own_loss():
    def step(model, x, y):
        for half in (slice(8), slice(8, 16)):
            loss = take_step(
                model.optimizer,
                lambda half=half: compute_mse(model.network(x[half]), y[half]),
                model.trainable_weights,
            )
        return loss

    model, reference = (
        compile_model(CustomStepModel(step, network=make_model()), make_armijo_optimizer()),
        compile_model(make_model(), make_armijo_optimizer()),
    )
    fit_model(model)
    fit_model(reference, batch_size=8)
    assert_all_close(model.network.get_weights(), reference.get_weights(), 1e-5)


def test_step_in_tf_function_with_edited_gradients():
    class ClippingModel(keras.Sequential):
        @tf.function
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = compute_mse(self(data[0]), data[1])
            clipped, _ = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 1.0)
            if loss > 0:  # needs AutoGraph
                loss += 0.0
            self.optimizer.apply(clipped, self.trainable_weights)
            self.metrics[0].update_state(loss)
            return {"loss": loss}

    model = compile_model(ClippingModel(make_model().layers))
    assert_loss_decreases(model)
    assert_made_trials(model.optimizer)


def test_update_inside_while_loop_trains_without_trials():
    def step(model, x, y):
        def body(i, _):
            weights = model.trainable_weights
            return i + 1, take_step(
                model.optimizer, lambda: compute_mse(model.network(x), y), weights
            )

        return tf.while_loop(lambda i, _: i < 2, body, (0, 0.0))[1]

    assert_loss_decreases(compile_model(CustomStepModel(step, network=make_model())))
    with pytest.raises(ValueError, match=r"inside tf\.cond.*use MSLAdam"):
        fit_model(
            compile_model(CustomStepModel(step, network=make_model()), make_armijo_optimizer())
        )


class UnseededNoise(layers.Layer):
    def call(self, x):
        return x + 0.1 * tf.random.normal(tf.shape(x))


@pytest.mark.parametrize("eager", [False, mark_slow(True)])
def test_tf_random_trains_by_default_and_raises_under_armijo(eager):
    assert_loss_decreases(compile_model(make_model(UnseededNoise), run_eagerly=eager))
    model = compile_model(make_model(UnseededNoise), make_armijo_optimizer(), run_eagerly=eager)
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"(?s)tf\.random.*SeedGenerator"):
        fit_model(model)
    assert_all_close(model.get_weights(), before)


@pytest.mark.slow
def test_attached_train_step_equals_train_on_batch():
    model, reference = compile_model(make_model()), compile_model(make_model())
    train_step = tf.function(mslfun.attach(model).train_step)
    for _ in range(5):
        train_step((X[:16], Y[:16]))
        reference.train_on_batch(X[:16], Y[:16])
    assert_all_close(model.get_weights(), reference.get_weights(), 1e-6)
