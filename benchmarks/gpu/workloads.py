"""The models and data of the GPU benchmark."""

import functools
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import keras
import numpy as np
from keras import layers, ops
from numpy.typing import NDArray

from benchmarks.gpu.measurement import Settings
from benchmarks.quality import data
from benchmarks.quality.models import PositionEmbedding

_CONTEXT_LENGTH = 128


@attrs.frozen
class Workload:
    create_model: Callable[[], keras.Model]
    load_data: Callable[[], dict[str, NDArray]]
    settings: Settings
    dtype_policy: str = "mixed_bfloat16"


def name_arrays(split: data.Split) -> dict[str, NDArray]:
    """Return the arrays of `split`, which must fit in bytes, under the names of `measurement`."""
    arrays = (x.astype("uint8") for x in (*split.train, *split.held_out))
    return dict(zip(("x", "y", "held_out_x", "held_out_y"), arrays, strict=True))


@functools.cache
def _load_images() -> dict[str, NDArray]:
    x, y = data.load_fashion_images(data.DEBIAN_FASHION_DIRECTORY)
    return name_arrays(data.split_rows(np.rint(255 * x), y))


@functools.cache
def _load_python_source() -> dict[str, NDArray]:
    """Load disjoint windows of the standard library's source, with the next bytes as targets."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    text = b"".join(x.read_bytes() for x in paths if not {"site-packages", "test"} & {*x.parts})
    size = _CONTEXT_LENGTH + 1
    windows = np.frombuffer(text, "uint8", len(text) // size * size).reshape(-1, size)
    return name_arrays(data.split_rows(windows[:, :-1], windows[:, 1:]))


def create_resnet18() -> keras.Model:
    """Create ResNet-18 with the 3 x 3 stem that is usual for small images."""

    def apply_convolution(x: Any, filters: int, size: int, strides: int) -> Any:
        convolution = layers.Conv2D(filters, size, strides, padding="same", use_bias=False)
        return layers.BatchNormalization(momentum=0.9)(convolution(x))

    inputs = keras.Input((28, 28, 1), dtype="int32")
    x = ops.relu(apply_convolution(layers.Rescaling(1 / 255)(inputs), 64, 3, 1))
    for index in range(8):
        filters = 64 << index // 2
        strides = filters // x.shape[-1]
        branch = ops.relu(apply_convolution(x, filters, 3, strides))
        if strides > 1:
            x = apply_convolution(x, filters, 1, strides)
        x = ops.relu(x + apply_convolution(branch, filters, 3, 1))
    return keras.Model(inputs, layers.Dense(10, dtype="float32")(ops.mean(x, (1, 2))))


def create_gpt(width: int, depth: int = 4) -> keras.Model:
    """Create a causal transformer over bytes, with GPT-2's head size and MLP width."""
    inputs = keras.Input((_CONTEXT_LENGTH,), dtype="int32")
    # A mask that is computed from `inputs` is not exported as a large constant in each layer.
    positions = ops.cumsum(ops.cast(inputs >= 0, "int32"), 1)
    mask = ops.expand_dims(positions, 2) >= ops.expand_dims(positions, 1)
    x = PositionEmbedding()(layers.Embedding(256, width)(inputs))
    for _ in range(depth):
        h = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(width // 64, 64)(h, h, attention_mask=mask)
        x = x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(inputs, layers.Dense(256, dtype="float32")(layers.LayerNormalization()(x)))


WORKLOADS = {
    "resnet18": Workload(
        create_resnet18,
        _load_images,
        Settings("images", 128, 1000, {"adam": 1e-3, "muon": 0.00316}),
    ),
    "transformer_384": Workload(
        functools.partial(create_gpt, 384),
        _load_python_source,
        Settings("source", 64, 1000, {"adam": 0.00316, "muon": 0.00316}),
    ),
    "transformer_768": Workload(
        functools.partial(create_gpt, 768),
        _load_python_source,
        Settings("source", 64, 1000, {"adam": 1e-3, "muon": 0.00316}),
    ),
}
