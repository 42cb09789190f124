"""The model architectures of the benchmark."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import keras
from keras import layers, ops


def create_mlp(
    *widths: int,
    activation: str = "relu",
    output_activation: str | None = None,
    **dense_kwargs: Any,
) -> keras.Model:
    hidden = [layers.Dense(width, activation, **dense_kwargs) for width in widths[1:-1]]
    output = layers.Dense(widths[-1], output_activation, **dense_kwargs)
    return keras.Sequential([keras.Input(widths[:1]), *hidden, output])


def _apply_convolution(x: Any, filters: int, strides: int = 1) -> Any:
    x = layers.Conv2D(filters, 3, strides, padding="same", use_bias=False)(x)
    return layers.BatchNormalization(momentum=0.9)(x)


def create_cnn(image_size: int = 14, filters: Sequence[int] = (8, 16)) -> keras.Model:
    inputs = keras.Input((image_size * image_size,))
    x = layers.Reshape((image_size, image_size, 1))(inputs)
    for filter_count in filters:
        x = ops.relu(_apply_convolution(x, filter_count, strides=2))
    x = layers.Dense(64, "relu")(layers.Flatten()(x))
    return keras.Model(inputs, layers.Dense(10)(layers.Dropout(0.25)(x)))


def create_resnet() -> keras.Model:
    inputs = keras.Input((196,))
    x = layers.Reshape((14, 14, 1))(inputs)
    for filters in (8, 16):
        x = ops.relu(_apply_convolution(x, filters, strides=2))
        x = ops.relu(x + _apply_convolution(ops.relu(_apply_convolution(x, filters)), filters))
    x = layers.Dropout(0.1)(layers.GlobalAveragePooling2D()(x))
    return keras.Model(inputs, layers.Dense(10)(x))


class PositionEmbedding(layers.Layer):
    """Adds a learned vector to each position."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape=shape[1:], initializer="uniform")

    def call(self, x: Any) -> Any:
        return x + self.table


def _apply_transformer_blocks(x: Any, depth: int, causal: bool) -> Any:
    width = x.shape[-1]
    x = PositionEmbedding()(x)
    for _ in range(depth):
        h = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, width // 2)(h, h, use_causal_mask=causal)
        h = layers.Dense(2 * width, "relu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(h)
    return layers.LayerNormalization()(x)


def create_transformer(length: int = 16, width: int = 32, depth: int = 2) -> keras.Model:
    inputs = keras.Input((length,), dtype="int32")
    x = _apply_transformer_blocks(layers.Embedding(65, width)(inputs), depth, causal=True)
    return keras.Model(inputs, layers.Dense(65)(x))


def create_row_transformer(image_size: int = 14, width: int = 32, depth: int = 1) -> keras.Model:
    """Classify an image from patches of two scanlines each."""
    inputs = keras.Input((image_size * image_size,))
    patches = layers.Reshape((image_size // 2, 2 * image_size))(inputs)
    x = _apply_transformer_blocks(layers.Dense(width)(patches), depth, causal=False)
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


def create_lstm(length: int = 16, width: int = 48) -> keras.Model:
    layer_list = [
        layers.Embedding(65, 16),
        layers.LSTM(width, return_sequences=True),
        layers.Dense(65),
    ]
    return keras.Sequential([keras.Input((length,), dtype="int32"), *layer_list])


def create_next_token_model(vocabulary_size: int, length: int, width: int = 8) -> keras.Model:
    layer_list = [
        layers.Embedding(vocabulary_size, width),
        layers.Flatten(),
        layers.Dense(64, "relu"),
    ]
    return keras.Sequential([keras.Input((length,), dtype="int32"), *layer_list, layers.Dense(65)])


def create_factorization_model(row_count: int = 1500, rank: int = 8) -> keras.Model:
    pairs = keras.Input((2,), dtype="int32")
    factors = layers.Embedding(row_count, rank)(pairs)
    return keras.Model(pairs, ops.sum(factors[:, 0] * factors[:, 1], 1, keepdims=True))


def create_siren(*widths: int) -> keras.Model:
    """Create a sine network (Sitzmann et al., 2020), which requires a small step size."""
    x = inputs = keras.Input(widths[:1])
    for index, (fan_in, width) in enumerate(pairwise(widths)):
        bound = (6 / fan_in) ** 0.5 / 30 if index else 1 / fan_in
        initializer = keras.initializers.RandomUniform(-bound, bound)
        x = layers.Dense(width, kernel_initializer=initializer)(x)
        x = ops.sin(30 * x) if index < len(widths) - 2 else x
    return keras.Model(inputs, x)
