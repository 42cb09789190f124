import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.quality import baselines, models
from benchmarks.quality.prodigy import Prodigy
from benchmarks.quality.schedule import CosineSchedule
from benchmarks.quality.schedule_free import ScheduleFree
from benchmarks.quality.tasks import create_tasks

INITIAL_WEIGHTS = [np.linspace(-1, 2, 6, dtype="float32").reshape(2, 3), np.float32([0.5, -3])]


def compute_gradient(x):
    return x + 0.1 * x**3 - 1


def run_keras(optimizer, steps):
    weights = [keras.Variable(x) for x in INITIAL_WEIGHTS]
    optimizer.build(weights)
    step = tf.function(
        lambda: optimizer.apply([compute_gradient(w.value) for w in weights], weights)
    )
    for _ in range(steps):
        step()
        yield weights


def run_optax(optimizer, steps):
    import jax

    @jax.jit
    def step(weights, state):
        updates, state = optimizer.update([compute_gradient(w) for w in weights], state, weights)
        return [w + update for w, update in zip(weights, updates, strict=True)], state

    weights, state = INITIAL_WEIGHTS, optimizer.init(INITIAL_WEIGHTS)
    for _ in range(steps):
        weights, state = step(weights, state)
        yield weights, state


def flatten_weights(weights):
    return np.concatenate([np.ravel(w) for w in weights])


def test_prodigy_matches_optax():
    optax = pytest.importorskip("optax")
    reference = optax.contrib.prodigy(optax.cosine_decay_schedule(1.0, 120))
    optimizer = Prodigy(CosineSchedule(120, warmup_fraction=0))
    iterates = zip(run_keras(optimizer, 120), run_optax(reference, 120), strict=True)
    for actual, (expected, state) in iterates:
        np.testing.assert_allclose(flatten_weights(actual), flatten_weights(expected), atol=2e-3)
        np.testing.assert_allclose(optimizer.distance, state.estim_lr, rtol=2e-3)
    assert state.estim_lr > 0.1


def test_published_schedule_free_matches_optax():
    optax = pytest.importorskip("optax")
    reference = optax.contrib.schedule_free_adamw(0.05)
    optimizer = ScheduleFree(0.05)
    iterates = zip(run_keras(optimizer, 30), run_optax(reference, 30), strict=True)
    for actual, (expected, state) in iterates:
        mean = optax.contrib.schedule_free_eval_params(state, expected)
        np.testing.assert_allclose(
            flatten_weights(map(optimizer.compute_average, actual)),
            flatten_weights(mean),
            atol=1e-4,
        )


def test_schedule_warms_up_and_anneals_unless_constant():
    schedule = CosineSchedule(200)
    schedule.peak.assign(3.0)
    steps = tf.constant([0, 9, 10, 105, 200])
    np.testing.assert_allclose(schedule(steps), [0.3, 3, 3, 1.5, 0], atol=1e-6)
    schedule.annealed.assign(False)
    np.testing.assert_allclose(schedule(steps), 3)


def test_schedule_restarts_for_each_cycle():
    schedule = CosineSchedule(200, cycle_count=2)
    steps = tf.constant([10, 105, 200, 210, 305, 400, 410], tf.int64)
    np.testing.assert_allclose(schedule(steps), [1, 0.5, 0.1, 1, 0.5, 0, 0], atol=1e-6)


def test_muon_updates_hidden_kernels_of_any_rank(tmp_path):
    model = models.create_transformer(depth=1)
    optimizer = baselines.create_muon(create_tasks(tmp_path)["transformer"], model)
    shapes = [w.shape for w in model.trainable_weights if not optimizer._should_use_adamw(w)]
    assert shapes == [*[(32, 2, 16)] * 3, (2, 16, 32), (32, 64), (64, 32)]
