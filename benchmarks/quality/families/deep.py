"""Very deep networks with no residual connections and no normalization."""

from pathlib import Path

from benchmarks.quality import data
from benchmarks.quality.data import split_rows
from benchmarks.quality.models import create_mlp
from benchmarks.quality.task import CROSSENTROPY, SQUARED_ERROR, Task


def create_tasks(data_directory: Path) -> dict[str, Task]:
    return {
        "deep_relu": Task(
            lambda: split_rows(*data.load_pooled_fashion(data_directory)),
            lambda: create_mlp(196, *[32] * 30, 10),
            CROSSENTROPY,
            64,
            1500,
            noisy=True,
        ),
        "deep_regression": Task(
            lambda: split_rows(*data.load_uci(data_directory, "concrete")),
            lambda: create_mlp(8, *[32] * 24, 1, kernel_initializer="he_normal"),
            SQUARED_ERROR,
            32,
            1000,
            "train",
            noisy=True,
            held_out=True,
        ),
    }
