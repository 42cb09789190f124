"""Runs one case under Keras's Adam and under an MSL optimizer, and compares the results."""

import re

import keras
import numpy as np
from training_script import run_case

import mslfun

# Regular expressions for the errors that Keras raises under Adam. Any other error is a failure.
KNOWN_ADAM_ERRORS = []


class NoBaseline(Exception):
    """Adam raises a known error or does not reduce the loss, so there is nothing to compare."""


def compare_with_adam(case, mirrored_strategy):
    try:
        adam_reduction, adam_logs = run_case(case, keras.optimizers.Adam, mirrored_strategy)
    except Exception as error:
        if any(re.search(pattern, str(error)) for pattern in KNOWN_ADAM_ERRORS):
            raise NoBaseline(f"Adam raises {error!r:.300}") from error
        raise AssertionError(f"Adam raises an unlisted error: {error!r}") from error
    if not adam_reduction > 0:
        raise NoBaseline(f"Adam increases the loss by {-adam_reduction:.3g}")
    reduction, logs = run_case(case, getattr(mslfun, case["optimizer"]), mirrored_strategy)
    # With a MultiOptimizer, `learning_rate_{name}` contains the name of the optimizer.
    keys, adam_keys = (
        [re.sub("(?<=learning_rate).*", "", k) for k in x] for x in (logs, adam_logs)
    )
    assert keys == adam_keys, f"log keys are {keys}, but {adam_keys} under Adam"
    for (key, values), adam_values in zip(logs.items(), adam_logs.values(), strict=True):
        assert np.isfinite(values).all() or not np.isfinite(adam_values).all(), (key, values)
    assert min(logs["loss"]) > 0, f"logged losses are {logs['loss']}"
    assert reduction > adam_reduction / 2, (
        f"the loss decreases by {reduction:.3g}, but by {adam_reduction:.3g} under Adam"
    )
