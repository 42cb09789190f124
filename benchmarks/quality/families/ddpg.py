"""DDPG (Lillicrap et al., 2016) on a pendulum, with one update per environment step.

A row of data holds four uniform random numbers. Column 0 selects a transition from the replay
buffer. In the first row of a batch, the other columns give the exploration noise and the initial
state of an episode.
"""

import keras
import numpy as np
from keras import layers, ops

from benchmarks.quality.data import Split, split_rows
from benchmarks.quality.models import create_mlp
from benchmarks.quality.task import LossClosure, Player, Task, Tensor

EPISODE_LENGTH, EPISODE_COUNT = 200, 15
_MAX_TORQUE, _DISCOUNT, _TARGET_UPDATE_RATE = 2.0, 0.99, 0.02


def step_pendulum(state: Tensor, torque: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next states and the costs of Pendulum-v1. A state is (angle, angular velocity)."""
    angle, velocity = state[:, :1], state[:, 1:]
    deviation = ops.arctan2(ops.sin(angle), ops.cos(angle))
    cost = deviation**2 + 0.1 * velocity**2 + 0.001 * torque**2
    velocity = ops.clip(velocity + 0.05 * (15 * ops.sin(angle) + 3 * torque), -8, 8)
    return ops.concatenate([angle + 0.05 * velocity, velocity], 1), cost


def _encode_state(state: Tensor) -> Tensor:
    return ops.stack([ops.cos(state[:, 0]), ops.sin(state[:, 0]), state[:, 1]], 1)


def _compute_initial_state(uniform: Tensor) -> Tensor:
    return (2 * uniform - 1) * np.array([np.pi, 1], "float32")


def _create_actor(name: str) -> keras.Model:
    initializer = keras.initializers.RandomUniform(-0.003, 0.003)
    hidden = create_mlp(3, 64, 64, output_activation="relu")
    output = layers.Dense(1, "tanh", kernel_initializer=initializer)
    return keras.Sequential([hidden, output, layers.Rescaling(_MAX_TORQUE)], name=name)


def _create_critic(name: str) -> keras.Model:
    return keras.Sequential([create_mlp(4, 64, 64, 1)], name=name)


def _compute_value(critic: keras.Model, observation: Tensor, torque: Tensor) -> Tensor:
    return critic(ops.concatenate([observation, torque], 1))


class Agent(keras.Model):
    """The networks, environment and replay buffer. All state is in `variables`."""

    def __init__(self) -> None:
        super().__init__()
        self.actor, self.target_actor = _create_actor("actor"), _create_actor("target_actor")
        self.critic, self.target_critic = _create_critic("critic"), _create_critic("target_critic")
        self.target_actor.set_weights(self.actor.get_weights())
        self.target_critic.set_weights(self.critic.get_weights())
        self.step_index = self.add_weight((), "zeros", "int32", trainable=False)
        self.state = self.add_weight((1, 2), "zeros", trainable=False)
        self.exploration_noise = self.add_weight((), "zeros", trainable=False)
        capacity = EPISODE_LENGTH * EPISODE_COUNT
        self.replay_buffer = self.add_weight((capacity, 8), "zeros", trainable=False)
        self.built = True

    def call(self, initial_state: Tensor) -> Tensor:
        """Return the total cost of one episode from each initial state."""

        def run_step(index: Tensor, carry: Tensor) -> Tensor:
            state, cost = step_pendulum(carry[:, :2], self.actor(_encode_state(carry)))
            return ops.concatenate([state, carry[:, 2:] + cost], 1)

        carry = ops.pad(initial_state, [(0, 0), (0, 1)])  # the last column is the total cost
        return ops.fori_loop(0, EPISODE_LENGTH, run_step, carry)[:, 2]

    def update_targets(self) -> None:
        targets = self.target_actor.weights + self.target_critic.weights
        for target, weight in zip(targets, self.actor.weights + self.critic.weights, strict=True):
            target.assign(target + _TARGET_UPDATE_RATE * (weight - target))

    def collect_transition(self, uniform: Tensor) -> None:
        """Act with Ornstein-Uhlenbeck noise, and append the transition to the replay buffer."""
        index = ops.copy(self.step_index.value)
        is_first_step = ops.equal(index % EPISODE_LENGTH, 0)
        state = ops.where(is_first_step, _compute_initial_state(uniform[:1, 2:]), self.state.value)
        normal = 2**0.5 * ops.erfinv(2 * uniform[0, 1] - 1)
        noise = (1 - 0.0015) * self.exploration_noise.value + 0.02 * normal
        torque = ops.clip(self.actor(_encode_state(state)) + noise, -_MAX_TORQUE, _MAX_TORQUE)
        next_state, cost = step_pendulum(state, torque)
        row = ops.concatenate([_encode_state(state), torque, -cost, _encode_state(next_state)], 1)
        offset = index * np.array([1, 0], "int32")
        self.replay_buffer.assign(ops.slice_update(self.replay_buffer.value, offset, row))
        self.exploration_noise.assign(noise)
        self.state.assign(next_state)
        self.step_index.assign(index + 1)

    def sample_transitions(self, uniform: Tensor) -> list[Tensor]:
        """Return observations, torques, rewards and next observations."""
        indices = ops.cast(uniform[:, 0] * ops.cast(self.step_index.value, "float32"), "int32")
        return ops.split(ops.take(self.replay_buffer.value, indices, 0), [3, 4, 5], 1)


def create_critic_loss(agent: Agent, uniform: Tensor, _: Tensor) -> LossClosure:
    agent.update_targets()
    agent.collect_transition(uniform)
    observation, torque, reward, successor = agent.sample_transitions(uniform)
    next_value = _compute_value(agent.target_critic, successor, agent.target_actor(successor))
    target = reward + _DISCOUNT * next_value
    return lambda: ops.mean(ops.square(target - _compute_value(agent.critic, observation, torque)))


def create_actor_loss(agent: Agent, uniform: Tensor, _: Tensor) -> LossClosure:
    observation = agent.sample_transitions(uniform)[0]
    return lambda: -ops.mean(_compute_value(agent.critic, observation, agent.actor(observation)))


def compute_episode_cost(agent: Agent) -> float:
    """Return the negated mean return of 64 episodes without exploration noise."""
    uniform = np.random.default_rng(1).random((64, 2), "float32")
    return float(np.mean(agent.predict_on_batch(_compute_initial_state(uniform))))


def _sample_rows() -> Split:
    uniform = np.random.default_rng(0).uniform(1e-5, 1 - 1e-5, (100_000, 4))
    return split_rows(uniform, np.zeros((len(uniform), 1)))


def create_task() -> Task:
    return Task(
        _sample_rows,
        Agent,
        loss=None,
        batch_size=64,
        step_count=EPISODE_LENGTH * EPISODE_COUNT,
        metric="cost",
        compute_score=compute_episode_cost,
        players=(Player(create_critic_loss, "critic"), Player(create_actor_loss, "actor")),
        noisy=True,
    )
