"""The peak memory of a limited-memory run. It must be the first work of its process, on Linux."""

import resource

import numpy as np
import tensorflow as tf

import mslfun


def measure_memory(size: int = 10**6) -> tuple[int, int]:
    """Return the increase in peak resident memory and the size of the state, in bytes."""
    weights, start = tf.constant(np.logspace(0, 4, size)), tf.ones(size, tf.float64)
    baseline = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result = mslfun.minimize(
        mslfun.tuning_free(mslfun.BFGS()),
        lambda x, weights: tf.reduce_sum(weights * x * x),
        start,
        weights,
        steps=52,  # fills every block, and resets H
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    sizes = (x.shape.num_elements() * x.dtype.size for x in tf.nest.flatten(result.state))
    return 1024 * (peak - baseline), sum(sizes)
