"""The benchmark of the time to tuned Adam's held-out loss."""

import keras
import numpy as np
import pytest

from benchmarks.quality import baselines
from benchmarks.quality.data import split_rows
from benchmarks.quality.task import SQUARED_ERROR, Task
from benchmarks.quality.training import TaskContext
from benchmarks.time_to_loss import runner, search
from benchmarks.time_to_loss.__main__ import format_report


@pytest.mark.parametrize("initial_fraction", [0.2, 0.4, 1.0])
@pytest.mark.parametrize(("target_loss", "expected"), [(9, 0.2), (2.1, 0.5), (2, 0.5), (0.5, 1.0)])
def test_finds_shortest_run_that_reaches_target_loss(initial_fraction, target_loss, expected):
    def get_run(fraction):
        return {"held_out": 1 / fraction, "fraction": fraction}

    assert search.find_shortest_run(get_run, target_loss, initial_fraction)["fraction"] == expected


def test_report_gives_no_time_for_run_above_target_loss():
    runs = {
        "tuned Adam": {"held_out": 2.0},
        "reached": {"held_out": 1.9, "seconds": 20, "adam_seconds": 80, "fraction": 0.2},
        "missed": {"held_out": 2.2, "seconds": 10, "adam_seconds": 80, "fraction": 1},
    }
    text = " ".join(format_report({"model": runs}).split())
    assert "| model | 2.000 | 0.25 (20%) | loss 10.0% higher |" in text
    assert "| median | | 0.25 | ∞ |" in text


def test_shortened_run_anneals_over_its_own_length():
    x = np.random.default_rng(0).normal(size=(500, 3)).astype("float32")
    task = Task(
        lambda: split_rows(x, x[:, :1]),
        lambda: keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]),
        SQUARED_ERROR,
        batch_size=16,
        step_count=320,
    )
    optimizers = []

    def create_adam(task, model):
        optimizers.append(baselines.create_adam(task, model))
        return optimizers[0]

    run = runner.time_run(TaskContext(task), create_adam, 0.1, 0.5)
    assert int(optimizers[0].iterations) == 160 and float(optimizers[0].learning_rate) < 1e-4
    assert run["held_out"] < 1e-4
    assert 0.1 < run["seconds"] / run["adam_seconds"] < 3
