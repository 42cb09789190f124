"""Generative adversarial networks. A row of data is a noise vector and a real sample."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops
from numpy.typing import NDArray

from benchmarks.quality import data
from benchmarks.quality.data import split_rows
from benchmarks.quality.models import create_mlp
from benchmarks.quality.task import LossClosure, Player, Task, Tensor

_NOISE_SIZE, _ROW_COUNT = 8, 50_000


def _compose_gan(generator: keras.Model, critic: keras.Model) -> keras.Model:
    generator.name, critic.name = "generator", "critic"
    noise = keras.Input((_NOISE_SIZE,))
    return keras.Model(noise, critic(generator(noise)))


def _create_dense_gan() -> keras.Model:
    return _compose_gan(create_mlp(_NOISE_SIZE, 64, 64, 2), create_mlp(2, 64, 64, 1))


def _create_convolutional_gan() -> keras.Model:
    generator = [
        keras.Input((_NOISE_SIZE,)),
        layers.Dense(4 * 4 * 16, use_bias=False),
        layers.Reshape((4, 4, 16)),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.Conv2D(4, 3, padding="same", activation="tanh"),  # four pixels per position
        layers.Flatten(),
    ]
    critic = [
        keras.Input((64,)),
        layers.Reshape((4, 4, 4)),
        layers.Conv2D(16, 2, activation="leaky_relu"),
        layers.Conv2D(32, 2, activation="leaky_relu"),
        layers.Flatten(),
        layers.Dense(1),
    ]
    return _compose_gan(keras.Sequential(generator), keras.Sequential(critic))


def _sample_gaussian() -> NDArray:
    return np.random.default_rng(3).normal(size=(_ROW_COUNT, 2)) @ [[1, 0.5], [0, 0.5]] + [2, -1]


def _sample_ring() -> NDArray:
    rng = np.random.default_rng(3)
    angle = rng.integers(8, size=_ROW_COUNT) * np.pi / 4
    return 2 * np.stack([np.cos(angle), np.sin(angle)], 1) + 0.2 * rng.normal(size=(_ROW_COUNT, 2))


def _load_digit_blocks() -> NDArray:
    blocks = data.load_digits()[0].reshape(-1, 4, 2, 4, 2).transpose(0, 1, 3, 2, 4)
    return np.resize(2 * blocks - 1, (_ROW_COUNT, 64))


def _sample_noise(row_count: int, seed: int) -> NDArray:
    return np.random.default_rng(seed).normal(size=(row_count, _NOISE_SIZE)).astype("float32")


def compute_sliced_wasserstein(real: NDArray, fake: NDArray) -> float:
    """Return the sliced Wasserstein distance interpolated two samples of equal size."""
    axes = np.random.default_rng(0).normal(size=(real.shape[1], 64))
    axes /= np.linalg.norm(axes, axis=0)
    return float(np.sqrt(np.mean((np.sort(real @ axes, 0) - np.sort(fake @ axes, 0)) ** 2)))


def create_wasserstein_critic_loss(model: keras.Model, noise: Tensor, real: Tensor) -> LossClosure:
    critic, fake = model.get_layer("critic"), model.get_layer("generator")(noise)
    interpolated = fake + ops.sigmoid(1.7 * ops.flip(noise[:, :1], 0)) * (real - fake)

    def compute_loss() -> Tensor:
        gradient_norm = ops.sqrt(ops.sum(ops.grad(critic)(interpolated) ** 2, 1) + 1e-12)
        return ops.mean(critic(fake) - critic(real)) + ops.mean((gradient_norm - 1) ** 2)

    return compute_loss


def create_wasserstein_generator_loss(
    model: keras.Model, noise: Tensor, real: Tensor
) -> LossClosure:
    return lambda: -ops.mean(model(noise, training=True))


def create_logistic_critic_loss(model: keras.Model, noise: Tensor, real: Tensor) -> LossClosure:
    critic, fake = model.get_layer("critic"), model.get_layer("generator")(noise, training=True)
    return lambda: ops.mean(ops.softplus(critic(fake)) + ops.softplus(-critic(real)))


def create_logistic_generator_loss(model: keras.Model, noise: Tensor, real: Tensor) -> LossClosure:
    return lambda: ops.mean(ops.softplus(-model(noise, training=True)))


def _create_gan_task(
    load_samples: Callable[[], NDArray], create_model: Callable[[], keras.Model], **kwargs: Any
) -> Task:
    def compute_error(model: keras.Model) -> float:
        fake = np.array(model.get_layer("generator")(_sample_noise(5000, 1)))
        return compute_sliced_wasserstein(load_samples()[:5000], fake)

    return Task(
        lambda: split_rows(_sample_noise(_ROW_COUNT, 0), load_samples()),
        create_model,
        loss=None,
        metric="error",
        compute_score=compute_error,
        noisy=True,
        **kwargs,
    )


def create_tasks(data_directory: Path) -> dict[str, Task]:
    wasserstein = (
        Player(create_wasserstein_critic_loss, "critic"),
        Player(create_wasserstein_generator_loss, "generator"),
    )
    logistic = (
        Player(create_logistic_critic_loss, "critic"),
        Player(create_logistic_generator_loss, "generator"),
    )
    create_ring_task = functools.partial(
        _create_gan_task, _sample_ring, _create_dense_gan, batch_size=64, players=logistic
    )
    return {
        "wgan_gp": _create_gan_task(
            _sample_gaussian, _create_dense_gan, batch_size=64, step_count=2000, players=wasserstein
        ),
        "dcgan": _create_gan_task(
            _load_digit_blocks,
            _create_convolutional_gan,
            batch_size=32,
            step_count=1500,
            players=logistic,
        ),
        "ring_gan_4000": create_ring_task(step_count=4000),
        "ring_gan": create_ring_task(step_count=2000, held_out=True),
    }
