"""The hooks of `fit` and `train_on_batch` for a model that has an MSL optimizer."""

import itertools
import math
import warnings
from collections.abc import Iterator

import keras
import tensorflow as tf
from keras import callbacks

from mslfun._engine.loss_consistency import MAX_LOSS_MISMATCHES
from mslfun._tree_utils import Nest
from mslfun.keras import averaging, instrumentation, nonfinite_checks
from mslfun.keras.instrumentation import get_model_updaters
from mslfun.keras.learning_rate import UNBOUNDED
from mslfun.keras.patches import Proceed
from mslfun.keras.state_variables import Counters
from mslfun.keras.updater import Updater, get_updaters, unwrap_optimizer

type Logs = dict[str, float] | None


def _uses_msl_optimizer(model: object) -> bool:
    """A `MultiOptimizer` that has no members yet may get an MSL optimizer when it is built."""
    optimizers = instrumentation.get_optimizers(model) if isinstance(model, keras.Model) else []
    return bool(get_updaters(optimizers)) or not all(map(unwrap_optimizer, optimizers))


def make_train_function(proceed: Proceed, model: keras.Model, force: bool = False) -> Nest:
    """Make Keras compile the instrumented step, and check the skip counts periodically."""
    if (model.train_function is not None and not force) or not _uses_msl_optimizer(model):
        return proceed()
    is_default_step = getattr(model.train_step, "__func__", None) is keras.Model.train_step
    if is_default_step and model.built and model.trainable_weights and not model.optimizer.built:
        with model.distribute_strategy.scope():  # creating variables in a trace costs a retrace
            model.optimizer.build(model.trainable_weights)
    instance_step = vars(model).get("train_step")
    vars(model)["train_step"] = averaging.add_update(
        instrumentation.instrument_train_step(model), model
    )
    try:
        proceed()
    finally:
        del vars(model)["train_step"]
        if instance_step is not None:
            vars(model)["train_step"] = instance_step
    function, updaters, calls = model.train_function, get_model_updaters(model), itertools.count()
    interval = max(1, nonfinite_checks.MAX_SKIPS // model.steps_per_execution)

    def train_function(iterator: Iterator[object]) -> Logs:
        # Check before the call, so that a callback such as `TerminateOnNaN` can stop the run first.
        if next(calls) % interval == 0 and tf.executing_eagerly():
            nonfinite_checks.check_on_host(updaters or get_model_updaters(model))
        logs = function(iterator)
        for updater in updaters if tf.executing_eagerly() else ():
            updater.variables.check_loss_unchanged()
        return logs

    model.train_function = train_function
    return train_function


def on_train_begin(proceed: Proceed, group: callbacks.CallbackList, logs: Logs = None) -> None:
    """Insert mslfun's callbacks before all others."""
    if _uses_msl_optimizer(model := getattr(group, "model", None)):
        own_types = FitCallback, averaging.AveragingCallback
        others = [callback for callback in group.callbacks if not isinstance(callback, own_types)]
        group.callbacks = [*(own_type(others) for own_type in own_types), *others]
        for callback in group.callbacks[: len(own_types)]:
            callback.set_model(model)
            callback.set_params(getattr(group, "params", None) or {})
    proceed()


def _count_since(earlier: dict[Updater, Counters]) -> dict[Updater, Counters]:
    return {x: x.variables.read_counters_on_host() - counters for x, counters in earlier.items()}


class FitCallback(callbacks.Callback):
    """Passes the length of a `fit` to the optimizers, and reports skips and a limiting bound."""

    def __init__(self, others: list[callbacks.Callback]) -> None:
        super().__init__()
        self.early_stopping = any(isinstance(c, callbacks.EarlyStopping) for c in others)
        self.terminates_on_nan = any(isinstance(c, callbacks.TerminateOnNaN) for c in others)
        self.fit_start: dict[Updater, Counters] = {}
        self.epoch_start: dict[Updater, Counters] = {}
        self.initial_bounds: dict[Updater, float] = {}

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        for updater in get_model_updaters(self.model):
            counters = self.epoch_start[updater] = updater.variables.read_counters_on_host()
            if updater not in self.fit_start:
                self.fit_start[updater] = counters
                self.initial_bounds[updater] = float(updater.learning_rate.read_bound())
            self._set_run_length(updater, counters, epoch)

    def _set_run_length(self, updater: Updater, counters: Counters, epoch: int) -> None:
        """Set the run's first and last batch anew in each epoch, so that a resumed fit agrees."""
        measured = counters.batches_per_epoch if epoch else 0
        length = self.params.get("steps") or measured
        steps_per_call = self.model.steps_per_execution
        # Keras rounds `steps_per_epoch` up to a multiple of `steps_per_execution`.
        if measured == math.ceil(length / steps_per_call) * steps_per_call:
            length = measured
        if not (length and self.params.get("epochs")):
            updater.variables.set_counters(
                start_batch=0, end_batch=0, batches_per_epoch=0, early_stopping=True
            )
            return
        epochs, batch_index = self.params["epochs"] - epoch, counters.batches
        end, tolerance = batch_index + epochs * length, length + epochs * (steps_per_call - 1)
        is_same_run = epoch > 0 and batch_index < counters.end_batch
        is_same_run &= abs(end - counters.end_batch) <= tolerance
        updater.variables.set_counters(
            start_batch=counters.start_batch if is_same_run else batch_index,
            end_batch=end,
            batches_per_epoch=length,
            early_stopping=self.early_stopping,
        )

    def _report_nan_loss(self, logs: Logs) -> None:
        """Skipped batches do not reach the metrics, where Adam would have reported NaN."""
        for updater, counts in _count_since(self.epoch_start).items():
            is_nan = counts.skips and (self.terminates_on_nan or not counts.steps)
            if is_nan and logs and "loss" in logs and not updater.has_dynamic_loss_scale:
                logs["loss"] = math.nan

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self.terminates_on_nan:
            self._report_nan_loss(logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        for updater, counts in _count_since(self.epoch_start).items():
            updater.variables.set_counters(batches_per_epoch=counts.batches)
        self._report_nan_loss(logs)
        self._check_skips(has_ended=False)

    def _check_skips(self, has_ended: bool) -> None:
        for counts in () if self.terminates_on_nan else _count_since(self.fit_start).values():
            min_count = min(2, counts.steps + 1) if has_ended else nonfinite_checks.MAX_SKIPS
            if nonfinite_checks.has_frequent_skips(counts, min_count):
                raise FloatingPointError(nonfinite_checks.format_skips(counts))

    def on_train_end(self, logs: Logs = None) -> None:
        totals = _count_since(self.fit_start)
        for updater, counts in totals.items():
            if self.early_stopping:  # later steps outside `fit` have no averaging and no end
                updater.variables.set_counters(start_batch=0, end_batch=0, early_stopping=False)
            updater.learning_rate.publish_planned_step_size()
            if counts.steps > 1:  # even a fit of two steps must raise if its batches differ
                updater.variables.check_loss_unchanged(min(counts.steps - 1, MAX_LOSS_MISMATCHES))
        self._check_skips(has_ended=True)
        for updater, counts in totals.items():
            if counts.skips > counts.overflows:
                warnings.warn(nonfinite_checks.format_skips(counts), stacklevel=2)
            rate, bound = updater.learning_rate, self.initial_bounds[updater]
            is_constant = (
                rate.schedule is None and 0 < bound == float(rate.read_bound()) < UNBOUNDED
            )
            if (
                is_constant
                and 2 * counts.learning_rate_steps > counts.steps
                and not rate.has_warned
            ):
                rate.has_warned = True
                warnings.warn(
                    f"learning_rate={bound:g} limited {counts.learning_rate_steps} of "
                    f"{counts.steps} steps. Omit it to let the optimizer find the step size.",
                    stacklevel=2,
                )
