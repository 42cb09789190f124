import math

import attrs
import pytest

from benchmarks.quality.scores import compute_ratio
from benchmarks.quality.sweep import find_best_rate
from benchmarks.quality.task import Task


def create_task(metric="both", loss_offset=0.0):
    return Task(lambda: None, None, None, 1, 100, metric, loss_offset=loss_offset)


def compute_loss(rate, best_rate):
    return 1 + math.log10(rate / best_rate) ** 2


@pytest.mark.parametrize(("best_rate", "run_count"), [(1e-2, 5), (1e-3, 6), (1e-5, 10), (1.0, 8)])
def test_grid_extends_until_the_best_rate_is_interior(best_rate, run_count):
    evaluated_rates = []

    def get_run(rate, seed):
        evaluated_rates.append(rate)
        return {"train": compute_loss(rate, best_rate)}

    assert find_best_rate(create_task("train"), get_run, 1e-2) == best_rate
    assert len(evaluated_rates) == len(set(evaluated_rates)) == run_count
    assert min(evaluated_rates) < best_rate < max(evaluated_rates)


@pytest.mark.parametrize(
    ("metric", "best_rate"), [("train", 0.1), ("held_out", 1e-3), ("both", 1e-2)]
)
def test_metric_selects_the_rate(metric, best_rate):
    def get_run(rate, seed):
        return {"train": compute_loss(rate, 0.1), "held_out": compute_loss(rate, 1e-3)}

    assert find_best_rate(create_task(metric), get_run, 3e-2) == best_rate


def test_grid_extends_downward_if_all_rates_diverge():
    def get_run(rate, seed):
        return {"train": math.nan if rate > 2e-6 else compute_loss(rate, 1e-6)}

    assert find_best_rate(create_task("train"), get_run, 1e-2) == 1e-6


def test_steps_metric_falls_back_to_the_loss_until_the_target_is_reached():
    def get_run(rate, seed):
        return {"train": 1 / rate} | ({"steps": compute_loss(rate, 100)} if rate >= 10 else {})

    assert find_best_rate(create_task("steps"), get_run, 1e-2) == 100


def test_sweep_without_a_minimum_raises():
    with pytest.raises(RuntimeError, match="No best rate"):
        find_best_rate(create_task("train"), lambda rate, seed: {"train": 1 / rate}, 1.0)


def test_noisy_task_is_tuned_on_the_median_of_four_seeds():
    seeds = set()

    def get_run(rate, seed):
        seeds.add(seed)
        return {"train": 100 * compute_loss(rate, 1e-3) if seed == 0 else compute_loss(rate, 1e-2)}

    assert find_best_rate(attrs.evolve(create_task("train"), noisy=True), get_run, 1e-2) == 1e-2
    assert seeds == {0, 1, 2, 3}


def test_ratio_is_the_largest_over_metrics_on_shared_seeds_after_the_offset():
    runs = [{"train": 11, "held_out": 12}, {"train": 11, "held_out": 18}]
    reference_runs = [{"train": 12, "held_out": 12}] * 2 + [{"train": 99, "held_out": 99}]
    assert compute_ratio(
        create_task(loss_offset=10), runs, reference_runs, "train"
    ) == pytest.approx(0.5)
    assert compute_ratio(create_task(loss_offset=10), runs, reference_runs) == pytest.approx(2)
    assert compute_ratio(create_task("train"), [{"train": math.nan}], reference_runs) == math.inf
