"""Standard supervised tasks."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import keras
from keras import ops
from numpy.typing import NDArray

from benchmarks.quality import data, models
from benchmarks.quality.data import Split, split_rows
from benchmarks.quality.models import create_mlp
from benchmarks.quality.task import BINARY_CROSSENTROPY, CROSSENTROPY, SQUARED_ERROR, Task, Tensor


def compute_gaussian_nll(y: Tensor, predicted: Tensor) -> Tensor:
    """Negative log-likelihood of y / 20, without its constant. Its minimum is negative."""
    mean, log_scale = predicted[:, :1], predicted[:, 1:]
    return log_scale + 0.5 * ops.square((y / 20 - mean) * ops.exp(-log_scale))


def compute_shifted_loss(y: Tensor, predicted: Tensor) -> Tensor:
    return 1000 + ops.square(y - predicted)


def create_tasks(data_directory: Path) -> dict[str, Task]:
    load_fashion = functools.cache(lambda: data.load_pooled_fashion(data_directory))

    def bind_images(row_count: int | None = None) -> Callable[[], Split]:
        return lambda: split_rows(*load_fashion(), row_count)

    def bind_uci(name: str, scaled: bool = True) -> Callable[[], Split]:
        return lambda: split_rows(*data.load_uci(data_directory, name, scaled))

    def bind_libsvm(name: str) -> Callable[[], Split]:
        return lambda: split_rows(*data.load_libsvm(data_directory, name))

    def load_text() -> Split:
        return split_rows(*data.load_shakespeare(data_directory, 16))

    def load_bigrams() -> Split:
        x, y = data.load_shakespeare(data_directory, 4)
        return split_rows(x[:, :-1] * 65 + x[:, 1:], y[:, -1])

    def generate_separable() -> Split:
        from mslfun import problems

        x, y = problems.separable(rows=1000, features=20, margin=0.05, seed=0)
        return split_rows(x, (y > 0).astype(float)[:, None])

    def load_large_targets() -> Split:
        x, y = data.load_uci(data_directory, "concrete", scaled=False)
        return split_rows(data.standardize_columns(x), y)

    @functools.cache
    def pretrain_weights() -> list[NDArray]:
        keras.utils.set_random_seed(100)
        model = create_mlp(196, 128, 64, 10)
        model.compile("adam", CROSSENTROPY, steps_per_execution=50)
        x, y = bind_images()().train
        model.fit(x[1000:], y[1000:], batch_size=128, epochs=8, verbose=0)
        return model.get_weights()

    def create_pretrained_model() -> keras.Model:
        model = create_mlp(196, 128, 64, 10)
        model.set_weights(pretrain_weights())
        return model

    def load_darkened_images() -> Split:
        x, y = load_fashion()
        return split_rows(x**2, y, 1000)

    def bind_zero_model(feature_count: int) -> Callable[[], keras.Model]:
        return lambda: create_mlp(feature_count, 1, kernel_initializer="zeros")

    def bind_mlp(*widths: int, **options: Any) -> Callable[[], keras.Model]:
        return lambda: create_mlp(*widths, **options)

    create_linear_task = functools.partial(Task, has_hidden_layers=False)
    create_regressor = bind_mlp(9, 64, 64, 1)
    design = {
        "mlp": Task(bind_images(), bind_mlp(196, 128, 10), CROSSENTROPY, 128, 2000),
        "wide_mlp": Task(bind_images(), bind_mlp(196, 512, 256, 10), CROSSENTROPY, 64, 500),
        "deep_tanh": Task(
            bind_images(), bind_mlp(196, *[32] * 10, 10, activation="tanh"), CROSSENTROPY, 64, 1500
        ),
        "cnn": Task(bind_images(), models.create_cnn, CROSSENTROPY, 32, 1000),
        "transformer": Task(load_text, models.create_transformer, CROSSENTROPY, 16, 800),
        "autoencoder": Task(
            lambda: split_rows(load_fashion()[0], load_fashion()[0]),
            bind_mlp(196, 64, 16, 64, 196, output_activation="sigmoid"),
            SQUARED_ERROR,
            128,
            1500,
        ),
        "factorisation": create_linear_task(
            lambda: split_rows(*data.generate_ratings()),
            models.create_factorization_model,
            SQUARED_ERROR,
            256,
            2000,
        ),
        "regression": Task(bind_uci("protein"), create_regressor, SQUARED_ERROR, 128, 3000),
        "unscaled": Task(
            bind_uci("concrete", scaled=False), bind_mlp(8, 64, 64, 1), SQUARED_ERROR, 32, 2000
        ),
        "large_targets": create_linear_task(
            load_large_targets, bind_mlp(8, 1), SQUARED_ERROR, 32, 500
        ),
        "logistic_zeros": create_linear_task(
            bind_libsvm("a9a"), bind_zero_model(123), BINARY_CROSSENTROPY, 128, 1500
        ),
        "separable": create_linear_task(
            generate_separable, bind_zero_model(21), BINARY_CROSSENTROPY, 128, 1200, "steps"
        ),
        "batch_4": Task(bind_images(), bind_mlp(196, 64, 10), CROSSENTROPY, 4, 5000),
        "full_batch": Task(
            bind_uci("concrete"), bind_mlp(8, 32, 32, 1), SQUARED_ERROR, 824, 500, "train"
        ),
        "steps_50000": Task(bind_uci("protein"), bind_mlp(9, 32, 32, 1), SQUARED_ERROR, 32, 50_000),
        "steps_100": Task(bind_images(), bind_mlp(196, 128, 64, 10), CROSSENTROPY, 128, 100),
        "fine_tune": Task(
            load_darkened_images, create_pretrained_model, CROSSENTROPY, 32, 200, "held_out"
        ),
        "outliers": Task(
            lambda: data.split_with_outliers(data.load_uci(data_directory, "protein")),
            create_regressor,
            SQUARED_ERROR,
            64,
            2000,
            "held_out",
        ),
        "sorted": Task(
            bind_images(2000),
            bind_mlp(196, 64, 10),
            CROSSENTROPY,
            50,
            2000,
            "train",
            sort_by_label=True,
        ),
        "siren": Task(
            lambda: split_rows(*data.load_photograph()),
            lambda: models.create_siren(2, 64, 64, 64, 3),
            SQUARED_ERROR,
            128,
            1000,
        ),
        "deep_siren": Task(
            lambda: split_rows(*data.load_photograph()),
            lambda: models.create_siren(2, *[64] * 10, 3),
            SQUARED_ERROR,
            64,
            1000,
        ),
    }
    held_out = {
        "large_transformer": Task(
            lambda: split_rows(*data.load_shakespeare(data_directory, 32)),
            lambda: models.create_transformer(32, width=192, depth=4),
            CROSSENTROPY,
            12,
            320,
            "held_out",
            jit_compile=False,
            costly=True,
        ),
        "resnet": Task(bind_images(), models.create_resnet, CROSSENTROPY, 32, 600),
        "lstm": Task(load_text, models.create_lstm, CROSSENTROPY, 16, 800),
        "row_transformer": Task(
            bind_images(), models.create_row_transformer, CROSSENTROPY, 32, 1000
        ),
        "batch_2000": Task(bind_uci("protein"), create_regressor, SQUARED_ERROR, 2000, 400),
        "rare_positives": create_linear_task(
            bind_libsvm("w8a"), bind_mlp(300, 1), BINARY_CROSSENTROPY, 64, 2000
        ),
        "mushrooms": create_linear_task(
            bind_libsvm("mushrooms"), bind_mlp(112, 1), BINARY_CROSSENTROPY, 64, 2000, "steps"
        ),
        "digits": Task(
            lambda: split_rows(*data.load_digits()),
            bind_mlp(64, 64, 10),
            CROSSENTROPY,
            64,
            3000,
            "steps",
        ),
        "embedding": Task(
            load_bigrams,
            lambda: models.create_next_token_model(65 * 65, 3),
            CROSSENTROPY,
            128,
            1500,
        ),
        "negative_loss": Task(
            bind_uci("protein"),
            bind_mlp(9, 64, 64, 2),
            compute_gaussian_nll,
            64,
            2000,
            loss_offset=-4.0,
        ),
        "shifted_loss": Task(
            bind_uci("concrete"),
            bind_mlp(8, 16, 1, activation="tanh"),
            compute_shifted_loss,
            824,
            500,
            "train",
            loss_offset=1e3,
        ),
    }
    return design | {name: attrs.evolve(t, held_out=True) for name, t in held_out.items()}
