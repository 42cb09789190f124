"""Models to time, with random data: the cost of a step does not depend on the values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import keras
import numpy as np
from keras import layers

from benchmarks.quality import models
from benchmarks.quality.models import create_mlp

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@attrs.frozen
class Workload:
    """A model, with integer inputs if `vocabulary_size` is set. `held_out` ones are unprofiled."""

    create_model: Callable[[], keras.Model]
    batch_size: int = 32
    vocabulary_size: int = 0
    held_out: bool = False

    def compile_model(self, optimizer: Any, jit_compile: bool) -> keras.Model:
        keras.utils.set_random_seed(0)
        model = self.create_model()
        model.compile(optimizer, LOSS, jit_compile=jit_compile)
        return model

    def generate_data(self, model: keras.Model, batch_count: int) -> tuple[Any, Any]:
        rng, row_count = np.random.default_rng(0), batch_count * self.batch_size
        shape = (row_count, *model.input_shape[1:])
        x = (
            rng.integers(self.vocabulary_size, size=shape)
            if self.vocabulary_size
            else rng.normal(size=shape)
        )
        y = rng.integers(model.output_shape[-1], size=(row_count, *model.output_shape[1:-1]))
        return x.astype("int32" if self.vocabulary_size else "float32"), y.astype("int32")


def create_residual_network(block_count: int, width: int = 32) -> keras.Model:
    x = inputs = keras.Input((width,))
    for _ in range(block_count):
        x = x + 0.1 * layers.Dense(width, "tanh")(x)
    return keras.Model(inputs, layers.Dense(10)(x))


def create_frozen_backbone() -> keras.Model:
    backbone = create_mlp(512, 1024, 1024, 512)
    backbone.trainable = False
    return keras.Sequential([keras.Input((512,)), backbone, layers.Dense(10)])


def create_bag_of_words(vocabulary_size: int = 100_000) -> keras.Model:
    layer_list = [
        layers.Embedding(vocabulary_size, 64),
        layers.GlobalAveragePooling1D(),
        layers.Dense(10),
    ]
    return keras.Sequential([keras.Input((32,), dtype="int32"), *layer_list])


def create_convolutional_gru() -> keras.Model:
    layer_list = [layers.Conv1D(32, 5, 2, activation="relu"), layers.GRU(64), layers.Dense(10)]
    return keras.Sequential([keras.Input((48, 8)), *layer_list])


def create_depthwise_cnn() -> keras.Model:
    layer_list = [layers.Conv2D(16, 3, 2), layers.SeparableConv2D(64, 3, activation="relu")]
    layer_list += [layers.LayerNormalization(), layers.Flatten(), layers.Dense(64, "gelu")]
    return keras.Sequential([keras.Input((24, 24, 3)), *layer_list, layers.Dense(10)])


WORKLOADS = {
    "linear": Workload(partial(create_mlp, 100, 10)),
    "small_mlp": Workload(partial(create_mlp, 196, 128, 10)),
    "wide_mlp": Workload(partial(create_mlp, 784, 2048, 2048, 10)),
    "huge_mlp": Workload(partial(create_mlp, 4096, 6144, 4096, 10)),
    "500_variables": Workload(partial(create_residual_network, 249)),
    "40_matrices": Workload(partial(create_residual_network, 40, 384)),
    "cnn": Workload(partial(models.create_cnn, 28, (16, 32))),
    "transformer": Workload(partial(models.create_transformer, 32, 64), 16, vocabulary_size=65),
    "lstm": Workload(partial(models.create_lstm, 32, 128), 16, vocabulary_size=65),
    "embedding": Workload(create_bag_of_words, vocabulary_size=100_000),
    "frozen_backbone": Workload(create_frozen_backbone),
    "resnet": Workload(models.create_resnet, 64, held_out=True),
    "gru": Workload(create_convolutional_gru, held_out=True),
    "large_batch_mlp": Workload(partial(create_mlp, 256, 512, 512, 10), 512, held_out=True),
    "depthwise_cnn": Workload(create_depthwise_cnn, held_out=True),
    "deep_mlp": Workload(partial(create_mlp, 300, *[384] * 8, 100), 64),
}

TENFOLD_PAIRS = {
    "weights": [Workload(partial(create_mlp, 1024, width, 10)) for width in (1024, 10_240)],
    "variables": [
        Workload(partial(create_residual_network, block_count)) for block_count in (24, 249)
    ],
}
