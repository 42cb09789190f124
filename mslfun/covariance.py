"""The covariance of fitted parameters, from the exact Hessian of the loss."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from mslfun._engine import input_validation
from mslfun._engine.xla import trace_function
from mslfun._tree_utils import Nest, pack_vector, unpack_vector
from mslfun._validation import validate_int


def compute_covariance(
    loss_fn: Callable[..., Nest],
    params: Nest,
    *args: object,
    residual_count: int | None = None,
    bounds: tuple[Nest, Nest] | None = None,
) -> np.ndarray:
    """Estimate the covariance of `params`, which must minimize `loss_fn(params, *args)`.

    Args:
        loss_fn: returns a negative log-likelihood, whose inverse Hessian H⁻¹ is the covariance.
        params: the fitted parameters, such as `Result.params`.
        *args: further arguments of `loss_fn`.
        residual_count: if given, the loss is instead the sum or mean of this many squared residuals
            of unknown variance, and the covariance is 2·loss·H⁻¹ / (residuals − free parameters).
        bounds: as in `minimize`. A parameter at a bound is held fixed; its row and column are NaN.

    Returns:
        A float64 matrix over the elements of `params`, in the order of `tf.nest.flatten`.

    >>> mslfun.compute_covariance(lambda x: (x - 1) ** 2 / 8, 1.0).tolist()
    [[4.0]]
    """
    leaves = input_validation.flatten_params(params)
    template, x = tf.nest.pack_sequence_as(params, leaves), pack_vector(leaves, tf.float64)

    @trace_function
    def compute_row(x: tf.Tensor, index: tf.Tensor, args: Nest) -> tuple[tf.Tensor, tf.Tensor]:
        loss = input_validation.with_autograph(loss_fn)(unpack_vector(x, template), *args)
        loss = input_validation.convert_loss(loss, tf.float64)
        input_validation.check_gradient_path(loss, [x])
        (gradient,) = input_validation.convert_gradients(tf.gradients(loss, x), [x])
        return loss, tf.gradients(gradient[index], x, unconnected_gradients="zero")[0]

    is_free = np.ones(len(x), bool)
    if boxes := input_validation.convert_bounds(bounds, params):
        is_inside = [(b.lower < y) & (y < b.upper) for b, y in zip(boxes, leaves, strict=True)]
        is_free = pack_vector(is_inside, tf.bool).numpy()
    covariance, free = np.full((len(x), len(x)), np.nan), np.flatnonzero(is_free)
    if residual_count is not None:
        validate_int("compute_covariance", "residual_count", residual_count, len(free) + 1)
    if not len(free):
        return covariance
    losses, rows = zip(*(compute_row(x, tf.constant(i), args) for i in free), strict=True)
    hessian = np.array(rows)[:, free]
    # With a unit diagonal, the rank test does not depend on the parameters' units.
    scale = np.sqrt(np.abs(np.diag(hessian))) + np.finfo(float).tiny ** 0.5
    eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(hessian / np.outer(scale, scale)))
    epsilon = max(np.finfo(leaf.dtype.name).eps for leaf in leaves)
    if not (np.isfinite(hessian).all() and eigenvalues[0] > 4 * epsilon * eigenvalues[-1]):
        raise ValueError(
            "The Hessian is not positive definite: `params` is not a minimum, or the data do not "
            f"determine every parameter. Its least scaled eigenvalue is {eigenvalues[0]:.2g}."
        )
    factor = 1 if residual_count is None else 2 * float(losses[0]) / (residual_count - len(free))
    vectors /= scale[:, None]
    covariance[np.ix_(free, free)] = factor * (vectors / eigenvalues) @ vectors.T
    return covariance
