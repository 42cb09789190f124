"""A callback that logs the step size and what determined it."""

import keras

from mslfun.extend.types import StepSizeSource
from mslfun.keras.fit import Logs
from mslfun.keras.instrumentation import get_model_updaters


class SearchLogger(keras.callbacks.Callback):
    """Adds the optimizer's diagnostics to the logs of `fit`.

    The keys are `step_size`; the epoch's `trials`, `repairs` and `skips`; and the fraction of its
    steps that each `StepSizeSource` determined: `search_fraction`, `upper_bound_fraction`,
    `lower_bound_fraction` and `learning_rate_fraction`. They reach the progress bar, `History` and
    later callbacks. With several MSL optimizers, each key ends in the optimizer's name.

    >>> model = keras.Sequential([keras.layers.Dense(1)])
    >>> model.compile(mslfun.MSLAdam(), "mse")
    >>> log = model.fit(np.eye(4), np.ones(4), callbacks=[mslfun.SearchLogger()], verbose=0)
    >>> log.history["skips"], log.history["learning_rate_fraction"]
    ([0], [0.0])
    """

    def on_train_begin(self, logs: Logs = None) -> None:
        self._optimizers = [updater.optimizer for updater in get_model_updaters(self.model)]
        if not self._optimizers:
            raise ValueError("SearchLogger needs a model that is compiled with an MSL optimizer.")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._initial_counts = [optimizer.counts for optimizer in self._optimizers]

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.on_epoch_end(0, logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        for optimizer, initial in zip(self._optimizers, self._initial_counts, strict=True):
            counts = {name: total - initial[name] for name, total in optimizer.counts.items()}
            values = {"step_size": float(optimizer.learning_rate.numpy())}
            values |= {name: counts[name] for name in ("trials", "repairs", "skips")}
            for name in map(str.lower, StepSizeSource.__members__):
                values[f"{name}_fraction"] = counts[f"{name}_steps"] / max(counts["steps"], 1)
            suffix = f"_{optimizer.name}" if len(self._optimizers) > 1 else ""
            if logs is not None:
                logs.update({name + suffix: value for name, value in values.items()})
