"""Linear algebra on block-diagonal matrices.

`matrices` has the shape (stack size, rows, columns), and `axis` is 1 for the rows or 2 for the
columns. One block-diagonal matrix per item of the stack is stored as a tensor of the shape
(stack size · block count, block size, block size). The last block of an axis is zero-padded.
"""

from collections.abc import Sequence

import tensorflow as tf

_SIZE_BUCKET_WIDTH = 64
_RELATIVE_SHIFT = 1e-6


def _split_axis(matrices: tf.Tensor, axis: int, blocks: tf.Tensor) -> tf.Tensor:
    """Split `axis` into one part for each of `blocks`, and stack the parts like `blocks`."""
    shape, size = matrices.shape.as_list(), blocks.shape[1]
    if shape[axis] == size:
        return matrices
    if padding := -shape[axis] % size:
        matrices = tf.pad(matrices, [(0, padding * (i == axis)) for i in range(3)])
    if axis == 2:
        matrices = tf.transpose(tf.reshape(matrices, [*shape[:2], -1, size]), [0, 2, 1, 3])
    return tf.reshape(matrices, [-1, *shape[1:axis], size, *shape[axis + 1 :]])


def _merge_axis(parts: tf.Tensor, axis: int, shape: list[int]) -> tf.Tensor:
    """Invert `_split_axis` for matrices of `shape`."""
    if parts.shape == shape:
        return parts
    if axis == 2:
        parts = tf.transpose(tf.reshape(parts, [shape[0], -1, *parts.shape[1:]]), [0, 2, 1, 3])
    padded = tf.reshape(parts, [*shape[:axis], -1, *shape[axis + 1 :]])
    return tf.slice(padded, [0, 0, 0], shape)


def rotate_axis(matrices: tf.Tensor, axis: int, bases: tf.Tensor, inverse: bool) -> tf.Tensor:
    """Return Qᵀ·X for `axis` 1 and X·Q for `axis` 2. `inverse` transposes Q."""
    parts = _split_axis(matrices, axis, bases)
    if axis == 1:
        parts = tf.matmul(bases, parts, transpose_a=not inverse)
    else:
        parts = tf.matmul(parts, bases, transpose_b=inverse)
    return _merge_axis(parts, axis, matrices.shape.as_list())


def compute_gram_blocks(matrices: tf.Tensor, axis: int, blocks: tf.Tensor) -> tf.Tensor:
    """Return the diagonal blocks of X·Xᵀ for `axis` 1 or Xᵀ·X for 2, in the shape of `blocks`."""
    parts = _split_axis(matrices, axis, blocks)
    return tf.matmul(parts, parts, transpose_a=axis == 2, transpose_b=axis == 1)


def _iterate_batch(grams: tf.Tensor, bases: tf.Tensor) -> tf.Tensor:
    # A GPU rounds the factors of a float32 product to 10 bits (TF32), which would hide every
    # eigenvalue below about 1e-4 of the largest.
    a, q = tf.cast(grams, tf.float64), tf.cast(bases, tf.float64)
    a = tf.math.divide_no_nan(a, tf.reduce_max(tf.abs(a), (1, 2), keepdims=True))
    # The shift keeps the old vectors in the null space of `grams`.
    return tf.linalg.qr(tf.cast(a @ q + _RELATIVE_SHIFT * q, bases.dtype))[0]


def iterate_eigenbases(grams: Sequence[tf.Tensor], bases: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Return `bases` after one step of orthogonal iteration towards the eigenvectors of `grams`.

    XLA expands each QR into a loop over the columns, which is slow to compile and leaves a GPU
    idle. So blocks of similar size are zero-padded to one size and share one QR.
    """
    buckets: dict[object, list[int]] = {}
    for index, x in enumerate(bases):
        buckets.setdefault((x.dtype, (x.shape[1] - 1) // _SIZE_BUCKET_WIDTH), []).append(index)

    def concatenate(tensors: list[tf.Tensor]) -> tf.Tensor:
        size = max(x.shape[1] for x in tensors)
        return tf.concat([tf.pad(x, [(0, 0), *[(0, size - x.shape[1])] * 2]) for x in tensors], 0)

    results = list(bases)
    for indices in buckets.values():
        batch = _iterate_batch(*(concatenate([x[i] for i in indices]) for x in (grams, bases)))
        start = 0
        for index in indices:
            results[index] = tf.slice(batch, [start, 0, 0], bases[index].shape)
            start += bases[index].shape[0]
    return results
