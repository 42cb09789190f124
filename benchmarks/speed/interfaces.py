"""A `Timer` for each training interface. A Keras optimizer uses the closest equivalent."""

import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import mslfun
from benchmarks.speed.timing import Measurement, Timer
from benchmarks.speed.workloads import LOSS, Workload
from mslfun.extend import get_traits

_BATCH_COUNT = 16
_MINIMIZE_STEPS = 160


def _uses_msl(model: keras.Model) -> bool:
    return isinstance(model.optimizer, mslfun.MSLOptimizer)


def _count_trials(model: keras.Model) -> int:
    return model.optimizer.counts["trials"] if _uses_msl(model) else 0


def _create_step_timer(run_step: Callable[[int], Any], count_trials: Callable[[], int]) -> Timer:
    def measure_steps(step_count: int) -> Measurement:
        start_time = time.perf_counter()
        run_step(0)
        first_step_seconds, initial_trials = time.perf_counter() - start_time, count_trials()
        start_time = time.perf_counter()
        for index in range(1, step_count + 1):
            run_step(index % _BATCH_COUNT)
        seconds, trial_count = time.perf_counter() - start_time, count_trials() - initial_trials
        return Measurement(first_step_seconds, seconds / step_count, trial_count / step_count)

    return measure_steps


def _create_batches(workload: Workload, model: keras.Model) -> list[tuple[tf.Tensor, tf.Tensor]]:
    x, y = workload.generate_data(model, _BATCH_COUNT)
    return list(zip(tf.split(x, _BATCH_COUNT), tf.split(y, _BATCH_COUNT), strict=True))


def create_repeated_dataset(workload: Workload, model: keras.Model) -> tf.data.Dataset:
    dataset = tf.data.Dataset.from_tensor_slices(workload.generate_data(model, _BATCH_COUNT))
    return dataset.batch(workload.batch_size, drop_remainder=True).cache().repeat()


def create_fit_timer(workload: Workload, model: keras.Model) -> Timer:
    """Time `fit` between batch callbacks, because its teardown time varies."""
    dataset = create_repeated_dataset(workload, model)

    def measure_steps(step_count: int) -> Measurement:
        initial_trials, times = _count_trials(model), [time.perf_counter()]
        recorder = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: times.append(time.perf_counter())
        )
        model.fit(
            dataset, steps_per_epoch=step_count + 1, callbacks=[recorder], verbose=0, shuffle=False
        )
        trials = (_count_trials(model) - initial_trials) / (step_count + 1)
        return Measurement(times[1] - times[0], (times[-1] - times[1]) / step_count, trials)

    return measure_steps


def create_train_on_batch_timer(workload: Workload, model: keras.Model) -> Timer:
    batches = _create_batches(workload, model)
    return _create_step_timer(
        lambda index: model.train_on_batch(*batches[index]), lambda: _count_trials(model)
    )


def _create_train_step(
    model: keras.Model, use_minimize: bool = True
) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    weights, optimizer = model.trainable_weights, model.optimizer
    optimizer.build(weights)

    def train_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        if _uses_msl(model) and (use_minimize or get_traits(optimizer.method.rule).needs_trials):
            return optimizer.minimize(lambda: LOSS(y, model(x, training=True)), weights)
        with tf.GradientTape() as tape:
            loss = LOSS(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    return train_step


def create_closure_timer(
    workload: Workload, model: keras.Model, use_minimize: bool = True
) -> Timer:
    """Time `optimizer.minimize` in a `tf.function`. A Keras optimizer uses a tape and `apply`."""
    batches = _create_batches(workload, model)
    train_step = tf.function(
        _create_train_step(model, use_minimize), jit_compile=model.jit_compile, autograph=False
    )
    return _create_step_timer(lambda i: train_step(*batches[i]), lambda: _count_trials(model))


def create_tape_timer(workload: Workload, model: keras.Model) -> Timer:
    """Time a tape and `apply` in a `tf.function`, or `minimize` if the rule requires trials."""
    return create_closure_timer(workload, model, use_minimize=False)


def _convert_to_functional(
    model: keras.Model,
) -> tuple[mslfun.Method, Callable[..., tf.Tensor], list[tf.Tensor]]:
    """Return the method, a stateless loss function and the parameters of `model`."""

    def compute_loss(params: Any, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        non_trainable = model.non_trainable_variables
        return LOSS(y, model.stateless_call(params, non_trainable, x, training=True)[0])

    params = [*map(tf.convert_to_tensor, model.trainable_variables)]
    return model.optimizer.method, compute_loss, params


def create_compile_step_timer(workload: Workload, model: keras.Model) -> Timer:
    if not _uses_msl(model):
        return create_closure_timer(workload, model)
    batches = _create_batches(workload, model)
    method, compute_loss, params = _convert_to_functional(model)
    state, trial_counts = mslfun.init(method, params), []
    train_step = mslfun.compile_step(method, compute_loss, model.jit_compile)

    def run_step(index: int) -> None:
        nonlocal params, state
        params, state, info = train_step(params, state, *batches[index])
        trial_counts.append(info.trials)

    return _create_step_timer(run_step, lambda: sum(map(int, trial_counts)))


def _create_batch_getter(workload: Workload, model: keras.Model) -> Callable[[tf.Tensor], Any]:
    x, y = map(tf.stack, zip(*_create_batches(workload, model), strict=True))
    return lambda index: (x[index % _BATCH_COUNT], y[index % _BATCH_COUNT])


def _create_loop_timer(run_loop: Callable[[], Any]) -> Timer:
    """Time `run_loop`, which takes a fixed number of steps and returns the trials of each."""

    def measure_steps(step_count: int) -> Measurement:
        start_time = time.perf_counter()
        trial_counts = np.asarray(run_loop())
        seconds = time.perf_counter() - start_time
        return Measurement(seconds, seconds / len(trial_counts), trial_counts.mean())

    return measure_steps


def _create_graph_loop_timer(
    run_step: Callable[..., tf.Tensor], get_batch: Any, step_count: int, jit_compile: bool
) -> Timer:
    @tf.function(jit_compile=jit_compile)
    def compute_losses() -> tf.Tensor:
        options = {"fn_output_signature": tf.float32, "parallel_iterations": 1}
        return tf.map_fn(lambda i: run_step(*get_batch(i)), tf.range(step_count), **options)

    return _create_loop_timer(lambda: np.zeros_like(compute_losses()))


def create_minimize_timer(workload: Workload, model: keras.Model) -> Timer:
    """Time a complete run with its initial searches. A Keras optimizer uses a compiled loop."""
    get_batch = _create_batch_getter(workload, model)
    if not _uses_msl(model):
        train_step = _create_train_step(model)
        return _create_graph_loop_timer(train_step, get_batch, _MINIMIZE_STEPS, model.jit_compile)
    method, compute_loss, params = _convert_to_functional(model)
    minimize = mslfun.compile_minimize(
        method, compute_loss, steps=_MINIMIZE_STEPS, batch=get_batch, jit_compile=model.jit_compile
    )
    return _create_loop_timer(lambda: minimize(params).history.trials)


def create_forward_timer(workload: Workload, model: keras.Model) -> Timer:
    """Time the forward pass and loss in a compiled loop, since a trial has no Python overhead."""

    def compute_loss(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return LOSS(y, model(x, training=True))

    get_batch = _create_batch_getter(workload, model)
    return _create_graph_loop_timer(compute_loss, get_batch, 4 * _BATCH_COUNT, model.jit_compile)


INTERFACES: dict[str, Callable[[Workload, keras.Model], Timer]] = {
    "fit": create_fit_timer,
    "train_on_batch": create_train_on_batch_timer,
    "tape": create_tape_timer,
    "closure": create_closure_timer,
    "compile_step": create_compile_step_timer,
    "minimize": create_minimize_timer,
}
