"""Test functions and data for experiments with optimizers."""

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from mslfun._tree_utils import cast_like
from mslfun._validation import OPEN_UNIT_INTERVAL, make_value_error, validate_float, validate_int


def quadratic(point: tf.Tensor, kappa: float | tf.Tensor = 100.0) -> tf.Tensor:
    """An ill-conditioned quadratic with its minimum at (1, −1); Figure 3 of Fan et al., "MSL".

    Args:
        point: (x, y), of shape (..., 2).
        kappa: the condition number κ.
    Returns: ½(x − 1)² + ½κ(y + 1)².
    >>> float(mslfun.problems.quadratic(tf.constant([3.0, 0.0]), kappa=10.0))
    7.0
    """
    x, y = tf.unstack(point, 2, axis=-1)
    return (x - 1) ** 2 / 2 + cast_like(kappa, y) * (y + 1) ** 2 / 2


def rosenbrock(point: tf.Tensor) -> tf.Tensor:
    """The Rosenbrock function, whose minimum is at (1, 1).

    Args:
        point: (x, y), of shape (..., 2).
    Returns:
        (1 − x)² + 100(y − x²)².
    >>> float(mslfun.problems.rosenbrock(tf.zeros(2)))
    1.0
    """
    x, y = tf.unstack(point, 2, axis=-1)
    return (1 - x) ** 2 + 100 * (y - x**2) ** 2


def kink(point: tf.Tensor) -> tf.Tensor:
    """A function that is not differentiable at its minimum (0, 0).

    Args:
        point: (x, y), of shape (..., 2).
    Returns:
        |x| + y².
    >>> float(mslfun.problems.kink(tf.constant([-2.0, 3.0])))
    11.0
    """
    x, y = tf.unstack(point, 2, axis=-1)
    return tf.abs(x) + y**2


def square(x: tf.Tensor) -> tf.Tensor:
    """The squared Euclidean norm.

    Args:
        x: a tensor of any shape.
    Returns:
        ‖x‖².
    >>> float(mslfun.problems.square(tf.ones(3)))
    3.0
    """
    return tf.reduce_sum(tf.square(x))


def least_squares(weights: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """The loss of linear regression.

    Args:
        weights: the coefficients, of shape (features,).
        x: the inputs, of shape (rows, features).
        y: the targets, of shape (rows,).
    Returns: Half the mean of (x·weights − y)².
    >>> float(mslfun.problems.least_squares(tf.ones(2), x=[[1.0, 2.0]], y=[1.0]))
    2.0
    """
    predictions = tf.linalg.matvec(cast_like(x, weights), weights)
    return tf.reduce_mean((predictions - cast_like(y, weights)) ** 2) / 2


def logistic(weights: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """The loss of logistic regression.

    Args:
        weights: the coefficients, of shape (features,).
        x: the inputs, of shape (rows, features).
        y: the labels, each −1 or 1.
    Returns: The mean of log(1 + exp(−y·x·weights)).
    >>> round(float(mslfun.problems.logistic(tf.zeros(2), x=[[1.0, 2.0]], y=[1.0])), 3)
    0.693
    """
    logits = tf.linalg.matvec(cast_like(x, weights), weights)
    return tf.reduce_mean(tf.nn.softplus(-cast_like(y, weights) * logits))


def shuffled(rows: int, batch_size: int, epochs: int, seed: int = 0) -> NDArray[np.int64]:
    """Generate mini-batch indices. Each epoch is reshuffled and drops its incomplete batch.

    Args:
        rows: the number of rows in the data set.
        batch_size: the number of rows in a batch.
        epochs: the number of epochs.
        seed: the random seed.
    Returns: Row indices, of shape (steps, batch_size).
    >>> mslfun.problems.shuffled(rows=10, batch_size=4, epochs=3).shape
    (6, 4)
    """
    rows = validate_int("shuffled", "rows", rows)
    epochs = validate_int("shuffled", "epochs", epochs)
    if (batch_size := validate_int("shuffled", "batch_size", batch_size)) > rows:
        raise make_value_error("shuffled", "batch_size", f"at most `rows` ({rows})", batch_size)
    rng, row_count = np.random.default_rng(seed), rows - rows % batch_size
    return np.reshape([rng.permutation(rows)[:row_count] for _ in range(epochs)], (-1, batch_size))


def _normalize(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def separable(
    rows: int = 1000, features: int = 20, margin: float = 0.05, seed: int = 0
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Generate points on the unit sphere that a hyperplane through the origin separates.

    Args:
        rows: the number of points.
        features: the dimension of each point.
        margin: the exact distance from the hyperplane to the nearest point, in (0, 1).
        seed: the random seed.
    Returns: Inputs of shape (rows, features + 1), whose last column is 1, and labels of −1 or 1.
    >>> mslfun.problems.separable(rows=100, features=5, margin=0.1)[0].shape
    (100, 6)
    """
    margin = validate_float("separable", "margin", margin, OPEN_UNIT_INTERVAL)
    rows = validate_int("separable", "rows", rows, minimum=2)
    features = validate_int("separable", "features", features, minimum=2)
    rng = np.random.default_rng(seed)
    normal = _normalize(rng.normal(size=features))
    x = _normalize(rng.normal(size=(rows, features)))
    y = rng.choice(np.array([-1.0, 1.0]), size=rows)
    while (violates_margin := y * (x @ normal) <= margin).any():
        x[violates_margin] = _normalize(x[violates_margin] + y[violates_margin, None] * normal)
    # Two points at ±`margin` along `normal` make `margin` the maximum margin of the data.
    midpoint = np.sqrt(1 - margin**2) * _normalize(x[0] - (x[0] @ normal) * normal)
    x[:2], y[:2] = [midpoint + margin * normal, midpoint - margin * normal], [1, -1]
    return np.column_stack([x, np.ones(rows)]), y
