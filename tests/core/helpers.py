"""Problems and training loops that the tests of the functional API share."""

import numpy as np
import tensorflow as tf

import mslfun
from mslfun import problems

QUADRATIC_START = np.array([48.0, -28.0])


def make_noisy_logistic(step_count, seed=0):
    """Return inputs, labels and batch indices on which momentum often gives no descent."""
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(40, 4))
    labels = np.sign(inputs @ rng.normal(size=4) + rng.normal(size=40))
    return inputs, labels, problems.shuffled(40, 10, step_count, seed)[:step_count]


def run_steps(train_step, params, state, batches):
    """Return the final parameters, the final state and the `Info` of every step."""
    infos = []
    for batch in batches:
        params, state, info = train_step(params, state, *batch)
        infos.append(info)
    return params, state, infos


def take_first_step(method, loss_fn, params, *batch):
    return mslfun.step(method, loss_fn, params, mslfun.init(method, params), *batch)


def convert_to_bytes(nest):
    """Return the bytes of each leaf, for bitwise comparison."""
    return [np.asarray(x).tobytes() for x in tf.nest.flatten(nest)]
