"""Reinforcement learning. For a policy gradient, a row holds one episode's random numbers."""

import functools
from collections.abc import Callable
from pathlib import Path

import attrs
import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from benchmarks.quality.data import Split, split_rows
from benchmarks.quality.families import ddpg
from benchmarks.quality.models import create_mlp
from benchmarks.quality.task import LossClosure, Player, Task, Tensor

_DISCOUNT, _ACTION_STDDEV = 0.99, 0.5

# Actions, rewards and next states, given states, policy outputs and uniform noise in (0, 1).
Transition = tuple[Tensor, Tensor, Tensor]


def _step_cart_pole(state: Tensor, output: Tensor, noise: Tensor) -> Transition:
    """Step a cart-pole (Barto et al., 1983). A terminal state is absorbing, with zero reward."""
    x, velocity, angle, angular_velocity = ops.unstack(state, axis=1)
    upright = ops.cast(ops.logical_and(ops.abs(x) < 2.4, ops.abs(angle) < 0.2095), "float32")
    action = ops.cast(noise < ops.sigmoid(output), "float32")
    sin, cos = ops.sin(angle), ops.cos(angle)
    acceleration = (20 * action - 10 + 0.05 * angular_velocity**2 * sin) / 1.1
    angular_accel = (9.8 * sin - cos * acceleration) / (2 / 3 - 0.05 * cos**2 / 1.1)
    acceleration -= 0.05 * angular_accel * cos / 1.1
    derivative = ops.stack([velocity, acceleration, angular_velocity, angular_accel], 1)
    return action, upright, state + 0.02 * upright[:, None] * derivative


def _step_point_mass(state: Tensor, output: Tensor, noise: Tensor) -> Transition:
    """Step a point mass with a Gaussian policy, rewarded for proximity to `goal`."""
    x, velocity, goal, wind = ops.unstack(state, axis=1)
    action = output + _ACTION_STDDEV * 2**0.5 * ops.erfinv(2 * noise - 1)
    velocity = velocity + 0.2 * (ops.clip(action, -2, 2) + 0.5 * wind)
    reward = ops.exp(-4 * (x - goal) ** 2)
    return action, reward, ops.stack([x + 0.2 * velocity, velocity, goal, wind], 1)


@attrs.frozen
class Environment:
    step_fn: Callable[[Tensor, Tensor, Tensor], Transition]
    horizon: int
    initial_range: float  # the maximum absolute value in an initial state

    def sample_noise(self, episode_count: int, seed: int) -> NDArray:
        rng = np.random.default_rng(seed)
        return rng.uniform(1e-4, 1 - 1e-4, (episode_count, 4 + self.horizon)).astype("float32")

    def create_split(self) -> Split:
        return split_rows(self.sample_noise(10_000, 0), np.zeros((10_000, 1)))

    def run_episodes(self, model: keras.Model, noise: Tensor) -> tuple[Tensor, ...]:
        """Return states, actions, rewards and discounted returns, indexed by [time, episode]."""

        def run_step(state: Tensor, draw: Tensor) -> tuple[Tensor, Tensor]:
            action, reward, next_state = self.step_fn(
                state[:, :4], model(state[:, :4])[:, 0], draw[:, 0]
            )
            outcome = [action[:, None], reward[:, None]]
            output = ops.concatenate([state[:, :4], *outcome], 1)
            return ops.concatenate([next_state, *outcome], 1), output

        # `ops.scan` requires the carry, the inputs and the outputs to have the same shape.
        initial_state = ops.pad(self.initial_range * (2 * noise[:, :4] - 1), [(0, 0), (0, 2)])
        draws = ops.repeat(ops.transpose(noise[:, 4:])[..., None], 6, 2)
        trajectory = ops.stop_gradient(ops.scan(run_step, initial_state, draws)[1])
        time = np.arange(self.horizon)
        discounts = np.triu(_DISCOUNT ** (time - time[:, None])).astype("float32")
        return (
            trajectory[..., :4],
            trajectory[..., 4],
            trajectory[..., 5],
            ops.matmul(discounts, trajectory[..., 5]),
        )

    def compute_mean_reward(self, model: keras.Model) -> float:
        """Return the mean total reward of 256 held-out episodes."""
        noise = ops.convert_to_tensor(self.sample_noise(256, 1))
        return float(ops.sum(self.run_episodes(model, noise)[2])) / 256


CART_POLE = Environment(_step_cart_pole, 200, 0.05)
POINT_MASS = Environment(_step_point_mass, 30, 1.0)


def _apply_policy(model: keras.Model, states: Tensor) -> Tensor:
    return ops.reshape(model(ops.reshape(states, (-1, 4))), (*states.shape[:2], -1))


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return ops.sum(values * mask) / ops.sum(mask)


def _compute_nll(actions: Tensor, logits: Tensor) -> Tensor:
    return ops.softplus((1 - 2 * actions) * logits)


def create_reinforce_loss(model: keras.Model, noise: Tensor, _: Tensor) -> LossClosure:
    """−log π times the standardized return: a loss with no lower bound."""
    states, actions, mask, returns = CART_POLE.run_episodes(model, noise)
    centered = returns - _compute_masked_mean(returns, mask)
    advantage = centered / ops.sqrt(_compute_masked_mean(centered**2, mask) + 1e-8)
    return lambda: _compute_masked_mean(
        _compute_nll(actions, _apply_policy(model, states)[..., 0]) * advantage, mask
    )


def create_raw_returns_loss(model: keras.Model, noise: Tensor, _: Tensor) -> LossClosure:
    """No baseline: a noisy gradient, and a loss that rises as the policy improves."""
    states, actions, mask, returns = CART_POLE.run_episodes(model, noise)
    return lambda: _compute_masked_mean(
        _compute_nll(actions, _apply_policy(model, states)[..., 0]) * returns,
        mask,
    )


def create_actor_critic_loss(model: keras.Model, noise: Tensor, _: Tensor) -> LossClosure:
    """The advantage is under `stop_gradient`, so the update is not the gradient of the loss."""
    states, actions, mask, returns = CART_POLE.run_episodes(model, noise)

    def compute_loss() -> Tensor:
        logits, values = ops.unstack(_apply_policy(model, states), axis=2)
        advantage = returns / 20 - values
        actor = _compute_nll(actions, logits) * ops.stop_gradient(advantage)
        return _compute_masked_mean(actor + 0.1 * advantage**2, mask)

    return compute_loss


def create_gaussian_policy_loss(model: keras.Model, noise: Tensor, _: Tensor) -> LossClosure:
    states, actions, _, returns = POINT_MASS.run_episodes(model, noise)
    advantage = returns - ops.mean(returns, 1, keepdims=True)
    return lambda: ops.mean((actions - _apply_policy(model, states)[..., 0]) ** 2 * advantage)


def create_tasks(data_directory: Path) -> dict[str, Task]:
    create_task = functools.partial(Task, loss=None, metric="reward", noisy=True)
    create_cart_pole_task = functools.partial(
        create_task,
        CART_POLE.create_split,
        compute_score=CART_POLE.compute_mean_reward,
        batch_size=4,
    )
    return {
        "reinforce": create_cart_pole_task(
            lambda: create_mlp(4, 32, 1), step_count=200, players=(Player(create_reinforce_loss),)
        ),
        "actor_critic": create_cart_pole_task(
            lambda: create_mlp(4, 64, 64, 2, activation="tanh"),
            step_count=300,
            players=(Player(create_actor_critic_loss),),
        ),
        "point_mass": create_task(
            POINT_MASS.create_split,
            lambda: create_mlp(4, 32, 32, 1, activation="tanh"),
            batch_size=16,
            step_count=500,
            compute_score=POINT_MASS.compute_mean_reward,
            players=(Player(create_gaussian_policy_loss),),
        ),
        "ddpg": ddpg.create_task(),
        "raw_returns": create_cart_pole_task(
            lambda: create_mlp(4, 48, 48, 1),
            step_count=400,
            players=(Player(create_raw_returns_loss),),
            held_out=True,
        ),
    }
