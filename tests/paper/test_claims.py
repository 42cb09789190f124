"""The paper's claims that docs/benchmarks/reproduction.md confirms."""

import functools

import numpy as np
import pytest

from mslfun import paper

pytest.importorskip("matplotlib")
from tutorials import logistic, quadratic

BATCHES_PER_EPOCH = logistic.BATCHES_PER_EPOCH
BEST_STEP_SIZE = max(logistic.STEP_SIZE_GRID)  # for every method with a constant step size
INITIAL_STEP_SIZES = (0.01, 100.0)


def mark_slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


@functools.cache
def run_quadratic(beta, c):
    return quadratic.run_methods(400, beta=beta, c=c)


def count_steps(beta, c):
    runs = run_quadratic(beta, c)
    return {name: quadratic.count_steps_to_target(run) for name, run in runs.items()}


@pytest.mark.parametrize("c", [0.5, mark_slow(0.1)])
def test_adaptive_methods_oscillate_less_than_optimal_heavy_ball(c):
    variations = {
        name: quadratic.compute_y_variation(run) for name, run in run_quadratic(0.9, c).items()
    }
    assert variations.pop("optimal heavy ball") > 10 * max(variations.values())


@pytest.mark.parametrize("c", [0.5, mark_slow(0.1)])
@pytest.mark.parametrize("beta", [mark_slow(0.81), 0.9])
def test_msl_needs_fewer_steps_than_alg_mag_for_large_beta(beta, c):
    steps = count_steps(beta, c)
    assert 2 * max(steps["MSL-C"], steps["MSL-R"]) < steps["ALG-MAG"]


@pytest.mark.slow
def test_msl_needs_more_steps_than_alg_mag_for_small_beta():
    steps = count_steps(0.1, 0.5)
    assert min(steps["MSL-C"], steps["MSL-R"]) > steps["ALG-MAG"]


def test_quadratic_needs_repairs_only_for_small_c():
    for c, is_repaired in [(0.5, False), (0.1, True)]:
        runs = run_quadratic(0.9, c)
        assert runs["MSL-C"].history.repaired.numpy().any() == is_repaired
        assert np.array_equal(runs["MSL-C"].path, runs["MSL-R"].path) != is_repaired


@pytest.fixture(scope="module")
def experiment():
    return logistic.Experiment(margin=0.05, epochs=100, run_count=1, jit_compile=False)


@pytest.fixture(scope="module")
def compute_final_loss(experiment):
    return lambda method: experiment.compute_curves(method)[0, -1]


def test_correction_makes_every_slope_positive(experiment):
    history = experiment.train(paper.msl_sgdm_c(BATCHES_PER_EPOCH), seed=0)[0].history
    is_ascent = history.raw_slope.numpy() < 0
    assert is_ascent.mean() > 0.1 and (history.slope.numpy() > 0).all()
    np.testing.assert_array_equal(history.beta.numpy() < 0.9, is_ascent)
    assert history.trials.numpy().mean() < 1.3


def test_msl_sgdm_reaches_lower_loss_than_baselines(compute_final_loss):
    baselines = (
        paper.sls(BATCHES_PER_EPOCH),
        paper.sls_sgdm(BATCHES_PER_EPOCH),
        paper.sgdm(BEST_STEP_SIZE),
        paper.alg_smag(largest=BEST_STEP_SIZE),
    )
    msl = paper.msl_sgdm_c(BATCHES_PER_EPOCH), paper.msl_sgdm_r(BATCHES_PER_EPOCH)
    assert max(map(compute_final_loss, msl)) < min(map(compute_final_loss, baselines))


@pytest.mark.slow
def test_msl_adam_reaches_lower_loss_than_baselines(compute_final_loss):
    baselines = [
        make_method(BATCHES_PER_EPOCH)
        for make_method in (paper.sls_adam, paper.sls_amsgrad, paper.sls_adagrad)
    ]
    baselines += [
        make_method(BEST_STEP_SIZE) for make_method in (paper.adam, paper.adagrad, paper.adabound)
    ]
    assert 10 * compute_final_loss(paper.msl_adam(BATCHES_PER_EPOCH)) < min(
        map(compute_final_loss, baselines)
    )


@pytest.mark.parametrize(
    "make_method", [paper.msl_sgdm_c, mark_slow(paper.msl_sgdm_r), mark_slow(paper.msl_adam)]
)
def test_msl_converges_for_any_initial_step_size_or_beta(make_method, compute_final_loss):
    assert all(
        compute_final_loss(make_method(BATCHES_PER_EPOCH, initial=size)) < 5e-3
        for size in INITIAL_STEP_SIZES
    )
    assert all(
        compute_final_loss(make_method(BATCHES_PER_EPOCH, beta)) < 5e-3 for beta in (0.1, 0.99)
    )


@pytest.mark.parametrize(
    "make_method",
    [paper.sgdm, mark_slow(paper.adam), mark_slow(lambda s: paper.alg_smag(largest=s))],
)
def test_baselines_depend_on_step_size(make_method, compute_final_loss):
    small, large = (compute_final_loss(make_method(size)) for size in INITIAL_STEP_SIZES)
    assert small > 0.01 and small > 100 * large
