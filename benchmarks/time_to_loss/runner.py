"""Timed calls of `fit` on one thread, each on a new model, so that the time includes tracing."""

import functools
import time
from pathlib import Path
from statistics import fmean

import attrs
import keras
import tensorflow as tf

import mslfun
from benchmarks.quality import baselines, msl
from benchmarks.quality.cache import CacheEntry
from benchmarks.quality.sweep import find_best_rate
from benchmarks.quality.training import OptimizerFactory, RunResult, TaskContext, assign_variables
from benchmarks.time_to_loss.search import find_shortest_run
from benchmarks.time_to_loss.tasks import KNOWN_RESULTS

_ADAM_SAMPLE_INTERVAL = 20
_FACTORIES: dict[str, OptimizerFactory] = {
    "adam": baselines.create_adam,
    "muon": baselines.create_muon,
    "soap": lambda task, model: mslfun.MSLSoap(),
}


def _compile_model(
    context: TaskContext, factory: OptimizerFactory, learning_rate: float | None, step_count: int
) -> keras.Model:
    task = attrs.evolve(context.task, step_count=step_count)
    model = task.create_model()
    assign_variables(model.variables, context.get_initial_values(0))
    model.compile(factory(task, model), task.loss, jit_compile=False)
    if learning_rate:
        model.optimizer._learning_rate.peak.assign(learning_rate)
    return model


class _AdamTimer(keras.callbacks.Callback):
    """Times Adam's steps on a second model during a run, so that the machine's load cancels."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__()
        self._step_count = context.task.step_count
        self._adam_model = _compile_model(context, baselines.create_adam, 1e-4, self._step_count)
        batches = context.create_batches(0, self._step_count)
        start_time = time.process_time()
        self._adam_model.fit(batches.take(1), shuffle=False, verbose=0)
        self._first_step_seconds = time.process_time() - start_time
        self._iterator = iter(tf.distribute.get_strategy().experimental_distribute_dataset(batches))
        self._adam_model.train_function(self._iterator)
        self.step_seconds: list[float] = []

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        if batch % _ADAM_SAMPLE_INTERVAL == 0:
            start_time = time.process_time()
            self._adam_model.train_function(self._iterator)
            self.step_seconds.append(time.process_time() - start_time)

    def estimate_run_seconds(self) -> float:
        """Return the time of Adam's whole run under the sampled load."""
        return self._first_step_seconds + (self._step_count - 1) * fmean(self.step_seconds)


def time_run(
    context: TaskContext, factory: OptimizerFactory, learning_rate: float | None, fraction: float
) -> RunResult:
    """Train for `fraction` of the task's steps, and return the CPU time and the held-out loss."""
    step_count, timer = round(fraction * context.task.step_count), _AdamTimer(context)
    model = _compile_model(context, factory, learning_rate, step_count)
    batches = context.create_batches(0, step_count)
    start_time = time.process_time()
    model.fit(batches, shuffle=False, verbose=0, callbacks=[timer])
    seconds = time.process_time() - start_time - sum(timer.step_seconds)
    return {
        "fraction": fraction,
        "seconds": seconds,
        "adam_seconds": timer.estimate_run_seconds(),
        "held_out": model.evaluate(*context.task.load_data().held_out, batch_size=250, verbose=0),
    }


def get_cached_run(
    context: TaskContext, directory: Path, name: str, learning_rate: float | None, fraction: float
) -> RunResult:
    """Return the run of the optimizer `name` from the cache in `directory`, or train and add it."""
    version = "" if learning_rate else msl.compute_version("directions/*.py", "presets.py")
    entry = CacheEntry(directory.parent, directory.name, f"{name}_{fraction}", version)
    if (run := entry.get_run(learning_rate, 0)) is None:
        run = time_run(context, _FACTORIES[name], learning_rate, fraction)
        entry.save_run(learning_rate, 0, run)
    return run


def compare_optimizers(context: TaskContext, directory: Path, sweep: bool) -> dict[str, RunResult]:
    """Return tuned Adam's run, and each other optimizer's shortest run that reaches its loss.

    Args:
        context: the task.
        directory: the task's cache. Its name is the task's key in `KNOWN_RESULTS`.
        sweep: whether to search for the baselines' rates instead of using the known ones.
    """
    known = KNOWN_RESULTS[directory.name]
    get_run = functools.partial(get_cached_run, context, directory)

    def select_rate(name: str, known_rate: float, fraction: float) -> float:
        if not sweep:
            return known_rate
        return find_best_rate(
            context.task, lambda rate, seed: get_run(name, rate, fraction), known_rate
        )

    adam = get_run("adam", select_rate("adam", known.adam_rate, 1.0), 1.0)
    get_muon_run = functools.partial(get_run, "muon", select_rate("muon", known.muon_rate, 0.5))
    get_soap_run = functools.partial(get_run, "soap", None)
    return {
        "tuned Adam": adam,
        "tuned Muon": find_shortest_run(get_muon_run, adam["held_out"], known.muon_fraction),
        "MSLSoap()": find_shortest_run(get_soap_run, adam["held_out"], known.soap_fraction),
    }
