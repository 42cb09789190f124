"""The measurements, on any runtime. This module runs on Python 3.12 without TensorFlow."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from benchmarks.time_to_loss.search import find_shortest_run

AGREEMENT_STEP_COUNT = 6  # includes two of Soap's refreshes
PROFILE_STEP_COUNT = 132
EVALUATION_BATCH_COUNT = 32

type Record = dict[str, Any]
type Batch = Sequence[Any]  # the inputs and the targets, on the device


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a model is trained.

    Attributes:
        data_name: the data set.
        batch_size: the rows per step.
        step_count: the steps of Adam's run.
        rates: the best known peak learning rate of each optimizer that needs one.
    """

    data_name: str
    batch_size: int
    step_count: int
    rates: dict[str, float]


class Trainer(Protocol):
    """A model and an optimizer whose training step is compiled."""

    compile_seconds: float

    def reset_state(self, learning_rate: float | None, fraction: float) -> None:
        """Prepare a new run that anneals over `fraction` of Adam's steps."""

    def copy_to_device(self, x: NDArray, y: NDArray) -> Batch: ...

    def run_steps(self, batches: Sequence[Batch]) -> float:
        """Train on `batches`, wait for the device, and return the run's mean training loss."""

    def compute_loss(self, batch: Batch) -> float:
        """Return the loss in inference mode."""


def _create_batches(
    trainer: Trainer, x: NDArray, y: NDArray, batch_size: int, batch_count: int
) -> list[Batch]:
    rng, epoch_count = np.random.default_rng(0), math.ceil(batch_count * batch_size / len(x))
    order = np.concatenate([rng.permutation(len(x)) for _ in range(epoch_count)])
    indices = order[: batch_count * batch_size].reshape(batch_count, batch_size)
    return [trainer.copy_to_device(x[rows], y[rows]) for rows in indices]


def _time_steps(trainer: Trainer, batches: Sequence[Batch]) -> tuple[float, float]:
    start_time = time.perf_counter()
    loss = trainer.run_steps(batches)
    return time.perf_counter() - start_time, loss


def _find_best_rate(get_loss: Callable[[float], float], initial_rate: float) -> float:
    """Move from `initial_rate` by factors of √10 until neither neighbor has a lower loss."""
    index = round(2 * math.log10(initial_rate))
    while True:
        rates = {i: float(f"{10 ** (i / 2):.3g}") for i in (index, index - 1, index + 1)}
        losses = {i: np.nan_to_num(get_loss(rate), nan=math.inf) for i, rate in rates.items()}
        if (best_index := min(losses, key=losses.__getitem__)) == index:
            return rates[index]
        index = best_index


def profile_first_steps(
    trainers: Mapping[str, Trainer],
    settings: Settings,
    data: Mapping[str, NDArray],
    step_count: int,
) -> Iterator[Record]:
    """Yield each optimizer's compile time, and the time and loss of each of its first steps."""
    for name, trainer in trainers.items():
        batches = _create_batches(trainer, data["x"], data["y"], settings.batch_size, step_count)
        trainer.reset_state(settings.rates.get(name), 1.0)
        seconds, losses = zip(*(_time_steps(trainer, [batch]) for batch in batches), strict=True)
        yield {
            "optimizer": name,
            "compile_seconds": trainer.compile_seconds,
            "step_seconds": seconds,
            "losses": losses[:AGREEMENT_STEP_COUNT],
        }


def measure_time_to_loss(
    trainers: Mapping[str, Trainer], settings: Settings, data: Mapping[str, NDArray], sweep: bool
) -> Iterator[Record]:
    """Yield tuned Adam's run, and each other optimizer's shortest run that reaches its loss.

    `sweep` searches for the best rates, starting at `settings.rates`.
    """
    create_batches = functools.partial(_create_batches, trainers["adam"])
    batches = create_batches(data["x"], data["y"], settings.batch_size, settings.step_count)
    held_out = create_batches(
        data["held_out_x"], data["held_out_y"], settings.batch_size, EVALUATION_BATCH_COUNT
    )
    runs: dict[tuple[str, float | None, float], Record] = {}

    def get_run(name: str, rate: float | None, fraction: float) -> Record:
        if (key := (name, rate, fraction)) not in runs:
            trainer, step_count = trainers[name], round(fraction * settings.step_count)
            trainer.reset_state(rate, fraction)
            seconds, _ = _time_steps(trainer, batches[:step_count])
            loss = float(np.mean([trainer.compute_loss(batch) for batch in held_out]))
            runs[key] = {"rate": rate, "fraction": fraction, "step_count": step_count}
            runs[key] |= {"seconds": seconds, "held_out": loss}
        return runs[key]

    def select_rate(name: str, fraction: float) -> float | None:
        if (rate := settings.rates.get(name)) and sweep:
            return _find_best_rate(lambda x: get_run(name, x, fraction)["held_out"], rate)
        return rate

    adam = get_run("adam", select_rate("adam", 1.0), 1.0)
    for name in trainers:
        run = adam
        if name != "adam":
            get_fraction_run = functools.partial(get_run, name, select_rate(name, 0.5))
            run = find_shortest_run(get_fraction_run, adam["held_out"], 0.5)
        all_runs = [x for (optimizer_name, *_), x in runs.items() if optimizer_name == name]
        yield {"optimizer": name, **run, "all_runs": all_runs}
