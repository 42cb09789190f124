"""The definition of a benchmark task."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import attrs
import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from benchmarks.quality.data import Split

CROSSENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
BINARY_CROSSENTROPY = keras.losses.BinaryCrossentropy(from_logits=True)
SQUARED_ERROR = keras.losses.MeanSquaredError()

type Tensor = Any  # of any Keras backend
LossClosure = Callable[[], Tensor]
Callbacks = list[keras.callbacks.Callback]
FitFunction = Callable[[keras.Model, tf.data.Dataset, Callbacks], None]
Metric = Literal["both", "train", "held_out", "steps", "accuracy", "reward", "error", "cost"]


def _cache_loader(load_data: Callable[[], Split]) -> Callable[[], Split]:
    return functools.cache(load_data)


@attrs.frozen
class Player:
    """The objective and the weights of one optimizer in a custom training loop.

    Attributes:
        create_loss: given `(model, x, y)`, runs what precedes the step, such as a rollout, and
            returns the loss as a function of no arguments.
        layer_name: the layer to train, or None for the whole model.
    """

    create_loss: Callable[[keras.Model, Tensor, Tensor], LossClosure]
    layer_name: str | None = None

    def get_weights(self, model: keras.Model) -> list[keras.Variable]:
        return (model.get_layer(self.layer_name) if self.layer_name else model).trainable_variables


@attrs.frozen
class Task:
    """A model, its data and its step budget.

    Attributes:
        load_data: returns the training and held-out rows.
        create_model: returns a newly initialized model.
        loss: the loss for `model.compile`; None if the task has `players`.
        batch_size: the rows per step.
        step_count: the steps per run, or per fold.
        metric: "both" losses; the "train" loss where tuned Adam overfits; the "held_out" loss
            where the training loss is uninformative; the "steps" to a loss of 1e-4; held-out
            "accuracy"; or the "reward", "error" or "cost" that `compute_score` returns.
        held_out: whether the task is excluded from tuning the default rule.
        has_hidden_layers: False for linear models and factorizations.
        loss_offset: subtracted from a loss before a ratio is computed.
        sort_by_label: whether each epoch is ordered by label.
        prefix_batch_count: this many batches of rows, from the end of the training data, are
            used once at the start of the run and never again.
        fold_count: the runs of `step_count` steps that `fit` makes with one optimizer.
        execution_count: `step_count` divided by `steps_per_execution`.
        optimizer_kwargs: arguments for every optimizer's constructor.
        players: the objectives of a custom training loop. If empty, the task uses `model.fit`.
        fit: the task's own calls of `model.fit`.
        noisy: whether the result is the median of 12 seeds instead of the geometric mean of 3.
        costly: whether to use one seed and three initial rates, and skip the training loss.
    """

    load_data: Callable[[], Split] = attrs.field(converter=_cache_loader)
    create_model: Callable[[], keras.Model]
    loss: Callable[[Tensor, Tensor], Tensor] | None
    batch_size: int
    step_count: int
    metric: Metric = "both"
    held_out: bool = False
    has_hidden_layers: bool = True
    loss_offset: float = 0.0
    sort_by_label: bool = False
    prefix_batch_count: int = 0
    fold_count: int = 1
    execution_count: int = 10
    optimizer_kwargs: dict[str, Any] = attrs.field(factory=dict, eq=False)
    jit_compile: bool = True
    family: str = "supervised"
    compute_score: Callable[[keras.Model], float] | None = None
    players: tuple[Player, ...] = ()
    fit: FitFunction | None = None
    noisy: bool = False
    costly: bool = False

    @property
    def seed_count(self) -> int:
        return 1 if self.costly else 12 if self.noisy else 3

    @property
    def steps_per_execution(self) -> int:
        return self.step_count // (100 if self.metric == "steps" else self.execution_count)

    def create_batch_indices(self, seed: int) -> NDArray:
        """Return the row indices of a run, with shape `(step_count, batch_size)`."""
        rng = np.random.default_rng(seed)
        labels = self.load_data().train[1]
        row_count = len(labels) - self.prefix_batch_count * self.batch_size
        sample_count = self.step_count * self.batch_size
        epochs = [rng.permutation(row_count) for _ in range(-(-sample_count // row_count))]
        if self.sort_by_label:
            epochs = [rows[np.argsort(labels[rows], kind="stable")] for rows in epochs]
        indices = np.concatenate([np.arange(row_count, len(labels)), *epochs])[:sample_count]
        return indices.reshape(self.step_count, self.batch_size).astype("int32")
