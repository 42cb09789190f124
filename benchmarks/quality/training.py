"""Training runs of one optimizer on one task, which share a single compilation."""

import collections
import math
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from benchmarks.quality import loops
from benchmarks.quality.fit_modes import fit_one_epoch
from benchmarks.quality.loops import LoopKind
from benchmarks.quality.schedule import CosineSchedule
from benchmarks.quality.schedule_free import ScheduleFree
from benchmarks.quality.task import BINARY_CROSSENTROPY, CROSSENTROPY, Callbacks, FitFunction, Task

TARGET_LOSS = 1e-4
MAX_EVALUATION_ROWS = 10_000

RunResult = dict[str, float]
# Called as `factory(task, model, **task.optimizer_kwargs)`.
OptimizerFactory = Callable[..., keras.optimizers.Optimizer]


def use_one_thread() -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)


def assign_variables(variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


class TaskContext:
    """The initial weights, batches and evaluation that all optimizers share on a task."""

    def __init__(self, task: Task) -> None:
        random.seed(0)
        self.task, self._model = task, task.create_model()
        self._initial_values = {0: [v.numpy() for v in self._model.variables]}
        self._train = [tf.constant(a) for a in task.load_data().train]
        self._evaluation_rows = {
            name: [tf.constant(a[:MAX_EVALUATION_ROWS]) for a in getattr(task.load_data(), name)]
            for name in ("train", "held_out")
        }
        signature = [tf.TensorSpec((None, *a.shape[1:]), a.dtype) for a in self._train]
        self._evaluate_rows = tf.function(self._compute_metrics, signature, autograph=False)

    def get_initial_values(self, seed: int) -> list[Any]:
        """Return the values of a new model's variables, including its dropout seeds."""
        if seed not in self._initial_values:
            # Keras draws its seeds from `random`. Seeding TensorFlow would drop compiled kernels.
            random.seed(seed)
            self._initial_values[seed] = [v.numpy() for v in self.task.create_model().variables]
        return self._initial_values[seed]

    def create_batches(self, seed: int, step_count: int) -> tf.data.Dataset:
        rows = tf.data.Dataset.from_tensor_slices(self.task.create_batch_indices(seed)[:step_count])
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        return rows.map(lambda i: tuple(tf.gather(a, i) for a in self._train)).with_options(options)

    def _compute_metrics(self, x: tf.Tensor, y: tf.Tensor) -> dict[str, tf.Tensor]:
        loss, output = self.task.loss, self._model(x, training=False)
        assert loss is not None
        metrics = {"loss": tf.reduce_mean(tf.cast(loss(y, output), tf.float64))}
        if loss is CROSSENTROPY or loss is BINARY_CROSSENTROPY:
            label = tf.argmax(output, -1) if loss is CROSSENTROPY else output > 0
            metrics["accuracy"] = tf.reduce_mean(tf.cast(tf.cast(label, y.dtype) == y, tf.float64))
        return metrics

    def evaluate_split(self, model: keras.Model, split_name: str) -> RunResult:
        """Return the loss and accuracy in inference mode on the "train" or "held_out" rows."""
        weights = model.weights
        if isinstance(model.optimizer, ScheduleFree):
            weights = [model.optimizer.compute_average(w) if w.trainable else w for w in weights]
        assign_variables(self._model.weights, weights)
        metrics = self._evaluate_rows(*self._evaluation_rows[split_name])
        return {name: float(value) for name, value in metrics.items()}

    def evaluate_model(self, model: keras.Model) -> RunResult:
        """Return the task's metrics for a trained model."""
        if self.task.compute_score:
            return {self.task.metric: self.task.compute_score(model)}
        result = self.evaluate_split(model, "held_out")
        result["held_out"] = result.pop("loss")
        if not self.task.costly:
            result["train"] = self.evaluate_split(model, "train")["loss"]
        return result


class _ProgressRecorder(keras.callbacks.Callback):
    """Times the training steps, and records the step at which the loss reaches `TARGET_LOSS`."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__()
        self.context, self.step_count = context, 0
        self.metrics = {"seconds": 0.0, "cpu_seconds": 0.0}

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.start_time, self.start_cpu_time = time.perf_counter(), time.process_time()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.metrics["seconds"] += time.perf_counter() - self.start_time
        self.metrics["cpu_seconds"] += time.process_time() - self.start_cpu_time
        self.step_count += self.model.steps_per_execution
        pending = self.context.task.metric == "steps" and "steps" not in self.metrics
        if pending and self.context.evaluate_split(self.model, "train")["loss"] <= TARGET_LOSS:
            self.metrics["steps"] = self.step_count


class Trainer:
    """A compiled model and its optimizers. It uses `fit`, unless there is a `loop` or players.

    Before each run, `model.variables` and `optimizer.variables` are assigned their initial values.
    An optimizer must therefore keep all its state in variables that `build` creates.
    """

    def __init__(
        self, context: TaskContext, factory: OptimizerFactory, loop: LoopKind | None = None
    ) -> None:
        task, players = context.task, loops.get_players(context.task)
        self.context, self.model = context, task.create_model()
        self.optimizers = [factory(task, self.model, **task.optimizer_kwargs) for _ in players]
        self.model.compile(
            self.optimizers[0],
            task.loss,
            jit_compile=task.jit_compile,
            steps_per_execution=task.steps_per_execution,
        )
        self._step_functions = []
        for player, optimizer in zip(players, self.optimizers, strict=True):
            optimizer.build(player.get_weights(self.model))
            if loop or task.players:
                arguments = player, self.model, optimizer, task.jit_compile
                self._step_functions.append(loops.compile_step(loop or "minimize", *arguments))
        self._run_steps = tf.function(self._take_steps, jit_compile=task.jit_compile)
        self._initial_state = [v.numpy() for v in self._get_optimizer_variables()]
        # One step keeps the compilation of `fit` out of the first run's time.
        if not self._step_functions:
            fit_one_epoch(self.model, context.create_batches(0, 1), [])

    def _get_optimizer_variables(self) -> list[keras.Variable]:
        return [variable for optimizer in self.optimizers for variable in optimizer.variables]

    def _take_steps(self, inputs: tf.Tensor, targets: tf.Tensor) -> None:
        """Loop in the graph, because a call from Python takes longer than a small model's step."""
        for index in tf.range(tf.shape(inputs)[0]):
            for run_step in self._step_functions:
                run_step(inputs[index], targets[index])

    def _run_custom_loop(
        self, model: keras.Model, batches: tf.data.Dataset, callbacks: Callbacks
    ) -> None:
        for inputs, targets in batches.batch(model.steps_per_execution):
            for callback in callbacks:
                callback.set_model(model)
                callback.on_train_batch_begin(0)
            self._run_steps(inputs, targets)
            for callback in callbacks:
                callback.on_train_batch_end(0)

    def _compute_counts_per_step(self) -> RunResult:
        """Return each key of `optimizer.counts` divided by "steps", over all players."""
        totals = collections.Counter[str]()
        for optimizer in self.optimizers:
            totals.update(getattr(optimizer, "counts", {}))
        step_count = max(1, totals.pop("steps", 0))
        return {name: float(count / step_count) for name, count in totals.items()}

    def set_learning_rate(self, learning_rate: float, annealed: bool) -> None:
        for optimizer in self.optimizers:
            schedule: CosineSchedule = optimizer._learning_rate
            schedule.peak.assign(learning_rate)
            schedule.annealed.assign(annealed)

    def run_seed(
        self, seed: int, step_fraction: float = 1.0, fit: FitFunction = fit_one_epoch
    ) -> RunResult:
        """Reset the state, train for `step_fraction` of the task's steps, and evaluate.

        The result has the key "steps" only if the training loss reached `TARGET_LOSS`.
        """
        context, recorder = self.context, _ProgressRecorder(self.context)
        assign_variables(self.model.variables, context.get_initial_values(seed))
        assign_variables(self._get_optimizer_variables(), self._initial_state)
        train = self._run_custom_loop if self._step_functions else context.task.fit or fit
        batches = context.create_batches(seed, round(step_fraction * context.task.step_count))
        try:
            train(self.model, batches, [recorder])
            result = context.evaluate_model(self.model)
        except FloatingPointError:  # raised by an MSL optimizer when the run diverges
            result = {"held_out": math.inf, "train": math.inf}
        return result | self._compute_counts_per_step() | recorder.metrics
