"""Tasks whose surrogate gradient differs from the gradient of the loss value."""

import functools
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops
from numpy.typing import NDArray

from benchmarks.quality import data
from benchmarks.quality.data import Split, split_rows
from benchmarks.quality.models import create_mlp
from benchmarks.quality.task import CROSSENTROPY, SQUARED_ERROR, Task, Tensor

_STATE_COUNT, _DISCOUNT = 50, 0.9


class VectorQuantizer(layers.Layer):
    """Replaces each 4-vector by its nearest code, with a straight-through gradient."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.codes = self.add_weight(shape=(32, 4), initializer="uniform")

    def call(self, x: Tensor) -> Tensor:
        z = ops.reshape(x, (-1, 4))
        nearest = ops.argmin(ops.sum((z[:, None] - self.codes) ** 2, 2), 1)
        code = ops.matmul(ops.one_hot(nearest, 32), self.codes)
        commitment = ops.mean((ops.stop_gradient(code) - z) ** 2)
        self.add_loss(ops.mean((code - ops.stop_gradient(z)) ** 2) + 0.25 * commitment)
        return ops.reshape(z + ops.stop_gradient(code - z), ops.shape(x))


def _create_vq_vae() -> keras.Model:
    return keras.Sequential(
        [
            create_mlp(196, 64, 32),
            VectorQuantizer(),
            create_mlp(32, 64, 196, output_activation="sigmoid"),
        ]
    )


def _create_binary_network() -> keras.Model:
    x = inputs = keras.Input((196,))
    for _ in range(2):
        x = layers.BatchNormalization(momentum=0.9)(layers.Dense(64)(x))
        x = ops.clip(x, -1, 1)
        x = x + ops.stop_gradient(ops.sign(x) - x)
    return keras.Model(inputs, layers.Dense(10)(x))


class DomainCritic(layers.Layer):
    """Classifies the domain, and reverses its gradient for the preceding layers."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.critic = create_mlp(shape[-1], 32, 1)

    def call(self, features: Tensor) -> Tensor:
        reversed_features = 1.3 * ops.stop_gradient(features) - 0.3 * features
        source, target = self.critic(reversed_features[:, 0]), self.critic(reversed_features[:, 1])
        self.add_loss(ops.mean(ops.softplus(source) + ops.softplus(-target)) / 2)
        return features[:, 0]


def _create_domain_network() -> keras.Model:
    features = [layers.Dense(64, "relu"), layers.Dense(32, "tanh")]
    return keras.Sequential([keras.Input((2, 196)), *features, DomainCritic(), layers.Dense(10)])


def _load_domains(data_directory: Path) -> Split:
    """Pair labeled images with unlabeled low-contrast ones. Held-out images are low-contrast."""
    x, y = data.load_pooled_fashion(data_directory)
    low_contrast = 0.2 + 0.6 * np.sqrt(x)
    train = split_rows(np.stack([x, low_contrast[::-1]], 1), y).train
    return Split(train, split_rows(np.stack([low_contrast, low_contrast], 1), y).held_out)


def _create_cyclic_walk() -> tuple[NDArray, NDArray, NDArray]:
    """Return the features, rewards and exact values of a walk of 0 to 3 states on a cycle."""
    angle = 2 * np.pi * np.arange(_STATE_COUNT) / _STATE_COUNT
    transition_matrix = sum(np.roll(np.eye(_STATE_COUNT), k, 1) for k in range(4)) / 4
    rewards = np.sin(3 * angle) + (angle < 1)
    values = np.linalg.solve(np.eye(_STATE_COUNT) - _DISCOUNT * transition_matrix, rewards)
    return np.stack([np.cos(angle), np.sin(angle)], 1).astype("float32"), rewards, values


def _sample_transitions() -> Split:
    features, rewards, _ = _create_cyclic_walk()
    rng = np.random.default_rng(4)
    current = rng.integers(_STATE_COUNT, size=100_000)
    successor = (current + rng.integers(4, size=len(current))) % _STATE_COUNT
    return split_rows(features[np.stack([current, successor], 1)], rewards[current, None])


def _create_value_network() -> keras.Model:
    layer_list = [layers.Dense(64, "relu"), layers.Dense(64, "relu"), layers.Dense(1)]
    return keras.Sequential([keras.Input((2, 2)), *layer_list])


def compute_td_loss(reward: Tensor, values: Tensor) -> Tensor:
    # Keras matches the ranks of a loss's two arguments, so both are reshaped explicitly.
    current, successor = ops.unstack(ops.reshape(values, (-1, 2)), axis=1)
    return ops.square(ops.ravel(reward) + _DISCOUNT * ops.stop_gradient(successor) - current)


def _compute_value_error(model: keras.Model) -> float:
    features, _, values = _create_cyclic_walk()
    predicted = np.array(model(np.stack([features, features], 1)))[:, 0, 0]
    return float(np.sqrt(np.mean((predicted - values) ** 2)))


def create_tasks(data_directory: Path) -> dict[str, Task]:
    load_fashion = functools.cache(lambda: data.load_pooled_fashion(data_directory))
    create_task = functools.partial(Task, noisy=True)
    return {
        "vq_vae": create_task(
            lambda: split_rows(load_fashion()[0], load_fashion()[0]),
            _create_vq_vae,
            SQUARED_ERROR,
            64,
            1500,
        ),
        "td_learning": create_task(
            _sample_transitions,
            _create_value_network,
            compute_td_loss,
            32,
            2000,
            "error",
            compute_score=_compute_value_error,
        ),
        "reversal": create_task(
            lambda: _load_domains(data_directory),
            _create_domain_network,
            CROSSENTROPY,
            64,
            1000,
            "accuracy",
        ),
        "binary_network": create_task(
            lambda: split_rows(*load_fashion()),
            _create_binary_network,
            CROSSENTROPY,
            64,
            1500,
            held_out=True,
        ),
    }
