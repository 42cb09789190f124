import math
from types import SimpleNamespace

import attrs
import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from benchmarks.quality import baselines, data
from benchmarks.quality.families import adversarial, ddpg, physics, reinforcement, stages
from benchmarks.quality.scores import compute_ratio
from benchmarks.quality.tasks import QUICK_TASKS, create_tasks
from benchmarks.quality.training import TaskContext, Trainer

TASKS = create_tasks(None)


def test_families_have_design_and_held_out_tasks():
    for family in {task.family for task in TASKS.values()} - {"robustness"}:
        assert {task.held_out for task in TASKS.values() if task.family == family} == {True, False}
    assert not any(TASKS[name].held_out for name in QUICK_TASKS)


def test_noisy_task_uses_the_median_over_seeds():
    runs, baseline = ([{"reward": r} for r in rewards] for rewards in ((200, 1, 100), (50, 60, 40)))
    assert compute_ratio(TASKS["reinforce"], runs, baseline) == pytest.approx(0.5)
    assert compute_ratio(TASKS["reinforce"], [{"train": math.inf}], baseline) == math.inf


def test_sliced_wasserstein_distance_of_a_translation():
    x = np.random.default_rng(0).normal(size=(500, 1))
    assert adversarial.compute_sliced_wasserstein(x, x[::-1] + 3) == pytest.approx(3)


def test_physics_network_outputs_its_derivatives():
    layer, x = physics.DifferentiatedNetwork(1, 5, 5, 1), tf.constant([[-0.7], [0.4]])
    with tf.GradientTape() as tape:
        tape.watch(x)
        u = layer(x)
    np.testing.assert_allclose(tape.batch_jacobian(u, x)[:, :2, 0], u[:, 1:], atol=1e-5)


def test_td_loss_pairs_each_reward_with_its_states():
    values, rewards = np.array([[[1.0], [10.0]], [[3.0], [0.0]]]), np.array([[2.0], [5.0]])
    model = keras.Sequential([keras.Input((2, 1)), keras.layers.Identity()])
    model.compile(loss=TASKS["td_learning"].loss)
    assert model.evaluate(values, rewards, verbose=0) == pytest.approx((10**2 + 2**2) / 2)


def test_cart_pole_rewards_only_a_stabilizing_policy():
    compute_reward = reinforcement.CART_POLE.compute_mean_reward
    assert compute_reward(lambda state: state[:, :1] * 0) < 30
    assert compute_reward(lambda state: 100 * (state[:, 2:3] + state[:, 3:] / 2)) > 190


def test_replay_buffer_holds_consecutive_transitions():
    agent, rng = ddpg.Agent(), np.random.default_rng(0)
    for _ in range(3):
        agent.collect_transition(rng.random((1, 4), "float32"))
    uniform = np.float32([[0.01], [0.5], [0.99]])
    observation, _, reward, successor = map(np.array, agent.sample_transitions(uniform))
    np.testing.assert_array_equal(observation[1:], successor[:-1])
    assert len(set(reward.ravel())) == 3 and reward.max() < 0


def test_noisy_digits_have_wrong_labels_except_in_the_held_out_set():
    labels = {x.astype("float32").tobytes(): y for x, y in zip(*data.load_digits(), strict=True)}
    split, validation = stages.load_noisy_digits()
    error_rates = [
        np.mean([labels[x.tobytes()] != y for x, y in zip(*rows, strict=True)])
        for rows in (split.train, validation, split.held_out)
    ]
    assert error_rates == [0.2, 0.2, 0]


def test_cross_validation_restores_weights_and_omits_one_fold_per_fit():
    rows, fits = np.arange(10, dtype="float32")[:, None], []
    split = data.Split((rows[:8], rows[:8]), (rows[8:], rows[8:]))
    weights = [0]

    def fit(batches, **kwargs):
        fits.append((weights[0], set(range(10)) - {int(v) for x, _ in batches for v in x[:, 0]}))
        weights[0] += 1

    model = SimpleNamespace(
        fit=fit, get_weights=weights.copy, set_weights=lambda w: weights.__setitem__(0, w[0])
    )
    batches = tf.data.Dataset.from_tensors(split.train).repeat(10)
    stages.create_cross_validation_fit(lambda: split)(model, batches, [])
    assert fits == [(0, {2 * fold, 2 * fold + 1}) for fold in range(5)]


def test_head_is_trained_before_the_other_layers():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    model.optimizer.build(model.trainable_variables)
    history = [model.get_weights()]
    recorder = keras.callbacks.LambdaCallback(
        on_train_end=lambda logs: history.append(model.get_weights())
    )
    batches = tf.data.Dataset.from_tensors(([[1.0]], [[5.0]])).repeat(2)
    stages.fit_head_then_all(model, batches, [recorder])
    changed = [[not np.array_equal(w[i], history[0][i]) for i in (0, 2)] for w in history[1:]]
    assert changed == [[False, True], [True, True]]


def test_custom_loops_match_fit_for_a_baseline():
    context = TaskContext(attrs.evolve(TASKS["poisson"], step_count=20, jit_compile=False))
    errors = []
    for loop in (None, "tape", "gradients"):
        trainer = Trainer(context, baselines.create_adam, loop)
        trainer.set_learning_rate(0.01, annealed=True)
        errors.append(trainer.run_seed(0)["error"])
    assert errors[1:] == pytest.approx(errors[:1] * 2, rel=1e-3)


@pytest.mark.parametrize("loop", ["minimize", "tape"])
@pytest.mark.slow
def test_default_learns_a_policy(loop):
    trainer = Trainer(TaskContext(TASKS["reinforce"]), lambda task, model: mslfun.MSLAdam(), loop)
    run = trainer.run_seed(0)
    assert run["reward"] > 100
    assert (run["trials"] > 0) == (loop == "minimize")
