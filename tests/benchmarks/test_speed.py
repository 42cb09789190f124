"""The speed benchmark's ratios and trial counts. No test depends on a measured time."""

import pytest

import mslfun
from benchmarks.speed.interfaces import INTERFACES
from benchmarks.speed.timing import Measurement, time_interleaved
from benchmarks.speed.workloads import WORKLOADS


def test_timers_are_interleaved_and_the_ratio_accounts_for_trials():
    calls = []

    def create_timer(name, step_seconds, trials_per_step=0):
        def measure_steps(step_count):
            calls.append((name, step_count))
            return Measurement(len(calls), step_seconds, trials_per_step)

        return measure_steps

    timers = [create_timer("adam", 4e-3), create_timer("msl", 9e-3, 2), create_timer("pass", 1e-3)]
    adam, msl, forward_pass = time_interleaved(timers, round_count=2)
    assert calls == [(name, n) for n in (50, 32, 32) for name in ("adam", "msl", "pass")]
    assert (adam.first_step_seconds, msl.first_step_seconds) == (1, 2)
    assert msl.compute_ratio(adam) == pytest.approx(2.25)
    assert msl.compute_ratio(adam, forward_pass) == pytest.approx(1.5)


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.slow
def test_interface_counts_trials(interface):
    method = mslfun.Method(mslfun.Gradient(), mslfun.Armijo(initial=1e-2, growth=1))
    workload = WORKLOADS["linear"]
    model = workload.compile_model(mslfun.MSLOptimizer(method, jit_update=False), False)
    assert INTERFACES[interface](workload, model)(4).trials_per_step == 1
