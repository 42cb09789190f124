"""Fine-tuning of published checkpoints: in full, with a frozen backbone, and with LoRA.

keras-hub, from the `benchmarks` extra, downloads the checkpoints from Hugging Face on first use.
"""

import csv
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import keras
import numpy as np
from keras import layers, ops

from benchmarks.quality import data
from benchmarks.quality.data import Rows, Split
from benchmarks.quality.models import create_mlp
from benchmarks.quality.task import CROSSENTROPY, Task

RESNET = "timm/resnet18.a1_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
_TOKEN_COUNT, _IMAGE_SIZE, _LORA_RANK = 16, 32, 8

TuningMode = Literal["full", "lora"]


def _load_images(data_directory: Path) -> Split:
    def load_rows(split_name: str, count: int) -> Rows:
        x, y = (a[:count] for a in data.load_fashion_images(data_directory, split_name))
        x = np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)]).repeat(3, 3)
        return (x - np.float32(0.45)) / np.float32(0.225), y.astype("int32")

    return Split(load_rows("train", 2400), load_rows("t10k", 2000))


def _load_intents(data_directory: Path, checkpoint: str, count: int) -> Split:
    """Load the Banking77 queries of `count` intents, truncated or padded to 16 tokens."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Padding, Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(hf_hub_download(checkpoint, "tokenizer.json"))
    tokenizer.padding, tokenizer.truncation = Padding(length=_TOKEN_COUNT), Truncation(_TOKEN_COUNT)
    encode_batch = tokenizer.compile().encode_batch

    def load_rows(split_name: str) -> Rows:
        with (data_directory / f"banking77_{split_name}.csv").open(newline="") as file:
            texts, names = zip(*list(csv.reader(file))[1:], strict=True)
        labels = np.unique(names, return_inverse=True)[1].astype("int32")
        ids = np.array([encoding.ids for encoding in encode_batch(list(texts))], "int32")
        return ids[labels < count], labels[labels < count]

    return Split(load_rows("train"), load_rows("test"))


def _load_backbone(checkpoint: str, mode: TuningMode) -> keras.Model:
    import keras_hub

    options = {"image_shape": (_IMAGE_SIZE, _IMAGE_SIZE, 3)} if checkpoint == RESNET else {}
    backbone = keras_hub.models.Backbone.from_preset(f"hf://{checkpoint}", **options)
    for layer in backbone._flatten_layers(include_self=False):
        adapted = isinstance(layer, layers.Conv2D) or layer.name in ("query", "value")
        if mode == "lora" and adapted:
            layer.enable_lora(_LORA_RANK)
    for weight in backbone.trainable_weights:
        unused = "pooled_dense" in weight.path  # the encoders use mean pooling
        weight.trainable = not unused and (mode == "full" or "lora" in weight.path)
    return backbone


def _create_image_encoder(mode: TuningMode) -> keras.Model:
    images = keras.Input((_IMAGE_SIZE, _IMAGE_SIZE, 3))
    return keras.Model(
        images, layers.GlobalAveragePooling2D()(_load_backbone(RESNET, mode)(images))
    )


def _create_text_encoder(checkpoint: str, mode: TuningMode) -> keras.Model:
    encoder, ids = _load_backbone(checkpoint, mode), keras.Input((_TOKEN_COUNT,), dtype="int32")
    mask = ops.cast(ids > 0, "int32")
    inputs = {"token_ids": ids, "segment_ids": ids * 0, "padding_mask": mask}
    output = encoder({name: inputs[name] for name in encoder.input})
    states = output["sequence_output"] if isinstance(output, dict) else output
    weights = ops.cast(mask, "float32")[..., None]
    return keras.Model(ids, ops.sum(states * weights, 1) / ops.sum(weights, 1))


def _add_head(encoder: keras.Model, class_count: int) -> keras.Model:
    return keras.Model(encoder.input, layers.Dense(class_count)(encoder.output))


def _encode_split(rows: Split, encoder: keras.Model) -> Split:
    """Replace the inputs with the outputs of the frozen backbone `encoder`."""
    parts = (rows.train, rows.held_out)
    return Split(*((encoder.predict(x, batch_size=100, verbose=0), y) for x, y in parts))


def create_tasks(data_directory: Path) -> dict[str, Task]:
    load_images = functools.partial(_load_images, data_directory)
    load_intents = functools.partial(_load_intents, data_directory, MINILM, 30)

    def bind_resnet(mode: TuningMode) -> Callable[[], keras.Model]:
        return lambda: _add_head(_create_image_encoder(mode), 10)

    def bind_text_model(
        checkpoint: str, mode: TuningMode, class_count: int
    ) -> Callable[[], keras.Model]:
        return lambda: _add_head(_create_text_encoder(checkpoint, mode), class_count)

    create_head_task = functools.partial(
        Task, loss=CROSSENTROPY, metric="accuracy", has_hidden_layers=False
    )
    create_backbone_task = functools.partial(
        Task, loss=CROSSENTROPY, metric="accuracy", costly=True, jit_compile=False
    )
    return {
        "resnet18_full": create_backbone_task(
            load_images, bind_resnet("full"), batch_size=16, step_count=150
        ),
        "resnet18_frozen": create_head_task(
            lambda: _encode_split(load_images(), _create_image_encoder("full")),
            lambda: create_mlp(512, 10),
            batch_size=32,
            step_count=400,
        ),
        "minilm_full": create_backbone_task(
            load_intents, bind_text_model(MINILM, "full", 30), batch_size=8, step_count=120
        ),
        "minilm_lora": create_backbone_task(
            load_intents, bind_text_model(MINILM, "lora", 30), batch_size=8, step_count=120
        ),
        "resnet18_lora": create_backbone_task(
            load_images, bind_resnet("lora"), batch_size=16, step_count=150, held_out=True
        ),
        "minilm_frozen": create_head_task(
            lambda: _encode_split(load_intents(), _create_text_encoder(MINILM, "full")),
            lambda: create_mlp(384, 30),
            batch_size=32,
            step_count=400,
            held_out=True,
        ),
        "distilbert_full": create_backbone_task(
            functools.partial(_load_intents, data_directory, DISTILBERT, 15),
            bind_text_model(DISTILBERT, "full", 15),
            batch_size=8,
            step_count=80,
            held_out=True,
        ),
    }
