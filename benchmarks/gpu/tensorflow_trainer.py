"""Runs a model's `train_step` under XLA in TensorFlow, as `fit` does on a GPU."""

import functools
import time
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

import mslfun
from benchmarks.gpu.measurement import Batch
from benchmarks.gpu.workloads import Workload
from benchmarks.quality.muon import Muon
from benchmarks.quality.schedule import CosineSchedule
from benchmarks.quality.training import assign_variables

OPTIMIZERS: dict[str, Callable[[CosineSchedule, keras.Model], keras.optimizers.Optimizer]] = {
    "adam": lambda schedule, model: keras.optimizers.Adam(schedule),
    "muon": Muon,
    "msl_adam": lambda schedule, model: mslfun.MSLAdam(),
    "msl_soap": lambda schedule, model: mslfun.MSLSoap(),
}


class _ShortenedSchedule(CosineSchedule):
    """Ends after `fraction` of `step_count`. That is a variable, so all runs share a program."""

    def __init__(self, step_count: int) -> None:
        super().__init__(step_count)
        self.fraction = tf.Variable(1.0, trainable=False)

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return super().__call__(tf.cast(step, tf.float32) / self.fraction)


class TensorFlowTrainer:
    """A `measurement.Trainer` on TensorFlow's current device."""

    def __init__(self, workload: Workload, optimizer_name: str) -> None:
        self.settings, previous_policy = workload.settings, keras.config.dtype_policy()
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(workload.dtype_policy)
        try:
            self.model = model = workload.create_model()
        finally:
            keras.config.set_dtype_policy(previous_policy)
        self.schedule = _ShortenedSchedule(self.settings.step_count)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, dtype="float32")
        model.compile(OPTIMIZERS[optimizer_name](self.schedule, model), loss)
        model.optimizer.build(model.trainable_variables)
        if isinstance(model.optimizer, mslfun.MSLOptimizer):
            mslfun.attach(model)
        jit = functools.partial(tf.function, jit_compile=True, autograph=False)
        self.train_function = jit(lambda x, y: model.train_step((x, y))["loss"])
        self.loss_function = jit(lambda x, y: loss(y, model(x, training=False)))
        data, size = workload.load_data(), self.settings.batch_size
        self.example_batch = self.copy_to_device(data["x"][:size], data["y"][:size])
        self.compile_seconds = 0.0
        self._variables = [*model.variables, *model.optimizer.variables]
        self._initial_values: list[NDArray] = []

    def compile_step(self) -> None:
        """Take one step, which traces and compiles it, and record the time."""
        self._initial_values = [variable.numpy() for variable in self._variables]
        start_time = time.perf_counter()
        self.run_steps([self.example_batch])
        self.compile_seconds = time.perf_counter() - start_time

    def set_run_length(self, fraction: float) -> None:
        """Pass the length of the run to the optimizer, through the callbacks that `fit` calls."""
        self.schedule.fraction.assign(fraction)
        steps = round(fraction * self.settings.step_count)
        callbacks = keras.callbacks.CallbackList(model=self.model, epochs=1, steps=steps)
        callbacks.on_train_begin()
        callbacks.on_epoch_begin(0)

    def reset_state(self, learning_rate: float | None, fraction: float) -> None:
        assign_variables(self._variables, self._initial_values)
        self.model.reset_metrics()
        self.schedule.peak.assign(learning_rate or 0.0)
        self.set_run_length(fraction)

    def copy_to_device(self, x: NDArray, y: NDArray) -> Batch:
        return [tf.identity(array.astype(np.int32)) for array in (x, y)]

    def run_steps(self, batches: Sequence[Batch]) -> float:
        losses = [self.train_function(*batch) for batch in batches]
        return float(losses[-1])

    def compute_loss(self, batch: Batch) -> float:
        return float(self.loss_function(*batch))
