"""Interleaved timing, so that all measurements see the same machine load."""

import statistics
from collections.abc import Callable

import attrs

_WARMUP_STEPS = 50
_ROUND_SECONDS = 0.12
_STEP_MULTIPLE = 16  # a multiple of the line search interval


@attrs.frozen
class Measurement:
    first_step_seconds: float
    step_seconds: float  # the mean of the remaining steps
    trials_per_step: float = 0


Timer = Callable[[int], Measurement]
"""Takes one initial step followed by the given number of steps."""


@attrs.frozen
class Timing:
    first_step_seconds: float  # includes tracing and compiling
    measurements: list[Measurement]

    @property
    def step_seconds(self) -> float:
        return statistics.median(m.step_seconds for m in self.measurements)

    def compute_ratio(self, baseline: Timing, forward_pass: Timing | None = None) -> float:
        """Return the median step time ratio, adding one `forward_pass` per trial to `baseline`."""
        ratios = []
        for index, measurement in enumerate(self.measurements):
            trial_seconds = forward_pass.measurements[index].step_seconds if forward_pass else 0
            expected_seconds = baseline.measurements[index].step_seconds
            expected_seconds += measurement.trials_per_step * trial_seconds
            ratios.append(measurement.step_seconds / expected_seconds)
        return statistics.median(ratios)


def time_interleaved(timers: list[Timer], round_count: int) -> list[Timing]:
    """Warm up each timer, and then call all of them in turn `round_count` times."""
    warmups = [timer(_WARMUP_STEPS) for timer in timers]
    timings = [Timing(warmup.first_step_seconds, []) for warmup in warmups]
    block_count = max(1, round(_ROUND_SECONDS / warmups[0].step_seconds / _STEP_MULTIPLE))
    for _ in range(round_count):
        for timer, timing in zip(timers, timings, strict=True):
            timing.measurements.append(timer(block_count * _STEP_MULTIPLE))
    return timings
