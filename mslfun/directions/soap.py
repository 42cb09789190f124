"""Adam in the eigenbases of each weight matrix's gradients.

Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", arXiv 2409.11321.
"""

import functools
import math
from collections.abc import Sequence

import attrs
import tensorflow as tf

from mslfun import extend
from mslfun._tree_utils import cast_like, tree_where
from mslfun._validation import DECAY_RATE, bool_field, float_field, int_field
from mslfun.directions._blocks import compute_gram_blocks, iterate_eigenbases, rotate_axis
from mslfun.directions.adaptive import Adam, compute_adam_direction, update_moments
from mslfun.extend import (
    DirectionInputs,
    DirectionScale,
    DirectionTraits,
    Granularity,
    PeriodicUpdate,
    Schedule,
)
from mslfun.schedules import beta_field

_FIRST_STEP_SCALE = 0.2
_THIN_MATRIX_BLOCK_SIZE = 64
# An axis is vocabulary-sized if it exceeds both this length and this multiple of the other axis.
_VOCABULARY_LENGTH, _VOCABULARY_RATIO = 8192, 16


@attrs.frozen
class Soap(Adam):
    """`Adam` on Qₗᵀ·G·Qᵣ, where Qₗ and Qᵣ track the eigenvectors of the averages of GGᵀ and GᵀG.

    A tensor of three or more axes is reshaped to its most nearly square matrix, and a vector gets
    plain Adam. The first five arguments are those of `Adam`.

    Args:
        max_axis: the longest axis that is rotated whole. A longer one is rotated in blocks of at
            most this size, unless it is vocabulary-sized.
        period: the number of steps between updates of the averages of GGᵀ and GᵀG.

    >>> mslfun.tuning_free(mslfun.Soap(max_axis=256)).direction.max_axis
    256
    """

    # All of Adam's fields are repeated, because attrs moves an overridden field to the end.
    beta: float | Schedule = beta_field()
    beta_2: float = float_field(0.9, DECAY_RATE)
    epsilon: float = float_field(1e-8)
    debias: bool = bool_field(True)
    epsilon_inside: bool = bool_field(False)
    max_axis: int = int_field(512)
    period: int = int_field(4)


@attrs.frozen(eq=False)
class Sides:
    """The diagonal blocks for each side of a stack of kernels, or () for an unrotated side."""

    left: tf.Tensor
    right: tf.Tensor


@attrs.frozen(eq=False)
class SoapState:
    """The field names are keys in saved files."""

    eigenbases: Sides
    gram_matrices: Sides
    momentum: tf.Tensor
    second_moment: tf.Tensor


def _get_matrix_shape(shape: tf.TensorShape) -> tuple[int, int]:
    splits = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape))]
    return min(splits, key=max, default=(1, 1))


def _get_block_shapes(direction: Soap, shape: tf.TensorShape) -> list[tuple[int, int] | None]:
    """Return the block count and block size of each side of a kernel, or None if unrotated."""

    def split_axis(length: int, other_length: int) -> tuple[int, int] | None:
        max_size = direction.max_axis
        if length > max_size:
            if length > max(_VOCABULARY_LENGTH, _VOCABULARY_RATIO * other_length):
                return None
            # This limit keeps the state and the cost of a thin matrix proportional to its size.
            max_size = min(max_size, max(other_length, _THIN_MATRIX_BLOCK_SIZE))
        count = math.ceil(length / max_size)
        return (count, math.ceil(length / count)) if length > count else None

    row_count, column_count = _get_matrix_shape(shape)
    return [split_axis(row_count, column_count), split_axis(column_count, row_count)]


def _reshape_to_matrices(stack: tf.Tensor) -> tf.Tensor:
    return tf.reshape(stack, [stack.shape[0], *_get_matrix_shape(stack.shape[1:])])


def _rotate(stack: tf.Tensor, sides: Sides, inverse: bool = False) -> tf.Tensor:
    """Return Aᵀ·X·B for each X in `stack`, or A·X·Bᵀ if `inverse`; A and B are `sides`."""
    if not tf.nest.flatten(sides):
        return stack
    matrices = _reshape_to_matrices(stack)
    for axis, bases in (1, sides.left), (2, sides.right):
        if tf.is_tensor(bases):
            matrices = rotate_axis(matrices, axis, bases, inverse)
    return tf.reshape(matrices, stack.shape)


@extend.init_direction_state.dispatch
def _(direction: Soap, params: tf.Tensor) -> SoapState:
    def make_identity(count: int, size: int) -> tf.Tensor:
        return tf.eye(size, batch_shape=[params.shape[0] * count], dtype=params.dtype)

    shapes = _get_block_shapes(direction, params.shape[1:] if params.shape.rank else params.shape)
    eigenbases = Sides(*(make_identity(*shape) if shape else () for shape in shapes))
    gram_matrices = tf.nest.map_structure(tf.zeros_like, eigenbases)
    return SoapState(eigenbases, gram_matrices, tf.zeros_like(params), tf.zeros_like(params))


@extend.compute_direction.dispatch
def _(direction: Soap, state: SoapState, inputs: DirectionInputs) -> tuple[tf.Tensor, SoapState]:
    # The first step ignores the eigenbases, so that a zeroed state equals the initial one.
    g, is_first = inputs.gradient, inputs.step == 1
    # Both moments are stored in the rotated space, which saves two matrix products per step.
    rotated = attrs.evolve(inputs, gradient=tree_where(is_first, g, _rotate(g, state.eigenbases)))
    state = update_moments(direction, state, rotated)
    d = compute_adam_direction(direction, state.momentum, state.second_moment, rotated)
    # The first d is not rotated, so the loss has much more curvature along it than along others.
    d *= tf.where(is_first, cast_like(_FIRST_STEP_SCALE, d), 1)
    return tree_where(is_first, d, _rotate(d, state.eigenbases, inverse=True)), state


def _update_gram_matrices(direction: Soap, state: SoapState, inputs: DirectionInputs) -> SoapState:
    g = _reshape_to_matrices(inputs.gradient)
    decay = cast_like(direction.beta_2, g) ** direction.period

    def update_side(gram: tf.Tensor, axis: int) -> tf.Tensor:
        return tf.nest.map_structure(
            lambda x: decay * x + (1 - decay) * compute_gram_blocks(g, axis, x), gram
        )

    left, right = state.gram_matrices.left, state.gram_matrices.right
    return attrs.evolve(state, gram_matrices=Sides(update_side(left, 1), update_side(right, 2)))


def _change_eigenbases(
    direction: Soap, state: SoapState, inputs: DirectionInputs, old_bases: Sides, new_bases: Sides
) -> SoapState:
    """Return `state` with `new_bases`, and with both moments expressed in them."""
    changes = tf.nest.map_structure(
        lambda old, new: tf.matmul(old, new, transpose_a=True), old_bases, new_bases
    )
    m = _rotate(state.momentum, changes)
    v = _rotate(state.second_moment, tf.nest.map_structure(tf.square, changes))
    # This v ignores the correlations that the new basis exposes, so raise it until |d| <= 1.
    t = inputs.step
    ratio = (1 - cast_like(direction.beta_2, t) ** t) / (1 - inputs.beta**t) ** 2
    return SoapState(new_bases, state.gram_matrices, m, tf.maximum(v, ratio * m * m))


def _refresh_eigenbases(
    direction: Soap, states: Sequence[SoapState], inputs: Sequence[DirectionInputs]
) -> list[SoapState]:
    def reset_if_first(bases: tf.Tensor) -> tf.Tensor:
        identity = tf.linalg.diag(tf.ones(bases.shape[:2], bases.dtype))
        return tree_where(inputs[0].step == 1, identity, bases)

    old_bases = tf.nest.map_structure(reset_if_first, [state.eigenbases for state in states])
    grams = tf.nest.flatten([state.gram_matrices for state in states])
    iterated = iterate_eigenbases(grams, tf.nest.flatten(old_bases))
    rows = zip(
        states, inputs, old_bases, tf.nest.pack_sequence_as(old_bases, iterated), strict=True
    )
    return [_change_eigenbases(direction, *row) for row in rows]


@extend.get_traits.dispatch
def _(direction: Soap) -> DirectionTraits:
    def get_granularity(shape: tf.TensorShape) -> Granularity:
        is_rotated = shape.rank > 2 or any(_get_block_shapes(direction, shape))
        return Granularity.STACKED if is_rotated else Granularity.ELEMENTWISE

    def is_refresh_due(step: tf.Tensor) -> tf.Tensor:
        """The interval is `period` times a power of two, and about an eighth of `step`."""
        exponent = tf.floor(tf.math.log(step / (4 * direction.period) * 1.001) / math.log(2))
        return (step - 1) % (direction.period * 2 ** tf.clip_by_value(exponent, 0, 6)) == 0

    periodic_updates = (
        PeriodicUpdate(
            lambda step: (step - 1) % direction.period == 0,
            functools.partial(_update_gram_matrices, direction),
        ),
        PeriodicUpdate(
            is_refresh_due, functools.partial(_refresh_eigenbases, direction), joint=True
        ),
    )
    return DirectionTraits(
        direction.beta,
        get_granularity,
        DirectionScale.WHITENED,
        periodic_updates=periodic_updates,
    )
