"""The search for a run's length. `benchmarks.gpu` imports it where TensorFlow is missing."""

from collections.abc import Callable

STEP_FRACTIONS = 0.2, 0.3, 0.4, 0.5, 0.7, 1.0  # of Adam's steps


def find_shortest_run(
    get_run: Callable[[float], dict[str, float]], target_loss: float, initial_fraction: float
) -> dict[str, float]:
    """Return the shortest run that reaches `target_loss`, or the longest if none does."""
    index = STEP_FRACTIONS.index(initial_fraction)
    while index > 0 and get_run(STEP_FRACTIONS[index])["held_out"] <= target_loss:
        index -= 1
    last_index = len(STEP_FRACTIONS) - 1
    while index < last_index and not get_run(STEP_FRACTIONS[index])["held_out"] <= target_loss:
        index += 1
    return get_run(STEP_FRACTIONS[index])
