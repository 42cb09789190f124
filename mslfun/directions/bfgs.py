"""A quasi-Newton direction with the self-scaled Broyden update of arXiv 2405.04230.

H is a scaled base matrix plus one rank-two term for each recent step. A whole block of terms is
merged into the base at once, so that most steps only read the largest tensor.
"""

import functools

import attrs
import tensorflow as tf

from mslfun import extend
from mslfun._tree_utils import cast_like, dot
from mslfun._validation import int_field
from mslfun.extend import Direction, DirectionInputs, DirectionScale, DirectionTraits, Granularity
from mslfun.repairs import Restart

_BLOCK_SIZE = 16
_MAX_SMALL_SIZE = 128  # up to this parameter count, the block size is 1 and units are individual
_TARGET_ELEMENT_COUNT = 2**25  # of the limited-memory form
_MAX_COPIED_SIZE = 2**22  # a tensor with more elements is updated in place
_MAX_BRANCHES = 16  # of that update, because each takes time to compile
_OUTLIER_RATIO = 10.0  # the ratio to the median beyond which a parameter has its own magnitude
_FIRST_STEP_NORM = 0.1  # step norms are relative: max |s| / magnitude
_RESTART_STEP_NORM = 1e-3
_MAX_STEP_GROWTH = 4.0

_divide = tf.math.divide_no_nan


@attrs.frozen
class BFGS(Direction):
    """d = H·g, where H estimates the inverse Hessian of a smooth, deterministic loss.

    H is float64 for parameters of any dtype. It starts as the squared magnitudes of the parameters,
    and d is limited to a trust region relative to those, so their units do not affect the result.

    Args:
        max_dense: the largest parameter count for which H is a dense matrix. Above it, H is stored
            as two vectors per step, and is reset after `pairs` steps.
        pairs: rounded up to a multiple of 16. None selects 48 to 1024 by the parameter count.

    >>> rosenbrock = lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    >>> result = mslfun.minimize(mslfun.tuning_free(mslfun.BFGS()), rosenbrock, np.zeros(2))
    >>> result.converged, result.params.numpy().round(8).tolist()
    (True, [1.0, 1.0])
    """

    max_dense: int = int_field(2500)
    pairs: int | None = int_field(None)


@attrs.frozen(eq=False)
class BFGSState:
    """H and the previous iterate. The field names are keys in saved files."""

    pair_count: tf.Tensor  # of pairs (s, y) in H; 0 means that H is not initialized
    scale: tf.Tensor
    initial_diagonal: tf.Tensor  # the initial H, up to `scale`
    max_squared_gradient: tf.Tensor
    base_matrix: tf.Tensor  # dense form: H before the current block; () in the limited form
    previous_blocks: tf.Tensor  # limited form: the completed blocks; () in the dense form
    current_block: tf.Tensor  # v and s of each step of this block
    coefficients: tf.Tensor  # by block and step, the 2 × 2 matrix that combines those two vectors
    params: tf.Tensor
    gradient: tf.Tensor
    previous_direction: tf.Tensor  # H·`gradient`
    magnitudes: tf.Tensor  # the unit of each parameter; 0 until it is estimated
    max_step_norm: tf.Tensor
    # The latest update of H. It is applied only if the search accepts a step.
    pending_pair: tf.Tensor
    pending_coefficients: tf.Tensor
    tau: tf.Tensor

    @property
    def block_size(self) -> int:
        return self.coefficients.shape[1]


@extend.get_traits.dispatch
def _(direction: BFGS) -> DirectionTraits:
    return DirectionTraits(granularity=Granularity.GLOBAL, scale=DirectionScale.NEWTON)


@extend.init_direction_state.dispatch
def _(direction: BFGS, params: tf.Tensor) -> BFGSState:
    n = params.shape[0]
    block_count, block_size, base_shape = 1, 1 if n <= _MAX_SMALL_SIZE else _BLOCK_SIZE, [n, n]
    if n > direction.max_dense:
        pair_count = direction.pairs or min(max(_TARGET_ELEMENT_COUNT // (2 * n), 48), 1024)
        block_count, block_size = -(-pair_count // _BLOCK_SIZE), _BLOCK_SIZE
        base_shape = [max(block_count - 1, 1), 2 * _BLOCK_SIZE, n]
    shapes = [(), [n], base_shape, [2 * block_size, n], [block_count, block_size, 2, 2]]
    shapes += [[n], [n], [n], [n], (), [2, n], [2, 2], ()]
    # TensorFlow would copy constant zeros three times while it tries to fold them.
    zero = tf.cast(params[0] < params[0], tf.float64)
    scale, squares, base, *others = (tf.fill(shape, zero) for shape in shapes)
    bases = ((), base) if n > direction.max_dense else (base, ())
    return BFGSState(tf.zeros((), tf.int64), scale, squares + 1, squares, *bases, *others)


@extend.reset_direction_state.dispatch
def _(repair: Restart, direction: BFGS, state: BFGSState, params: tf.Tensor) -> BFGSState:
    """Restart from 1 / max g², which also corrects a magnitude that was far too small."""
    squares, largest = state.max_squared_gradient, tf.reduce_max(state.max_squared_gradient)
    largest = tf.maximum(largest, 1e-200)
    diagonal = largest / tf.where(squares > 1e-100 * largest, squares, largest)
    zero, params = tf.zeros_like(state.pair_count), cast_like(params, state.params)
    return attrs.evolve(state, pair_count=zero, initial_diagonal=diagonal, params=params)


def _compute_positive_median(x: tf.Tensor, default: tf.Tensor | int) -> tf.Tensor:
    median = tf.gather(tf.sort(x, direction="DESCENDING"), tf.math.count_nonzero(x) // 2)
    return tf.where(median > 0, median, default)


def _update_magnitudes(state: BFGSState, x: tf.Tensor, g: tf.Tensor) -> BFGSState:
    """Estimate the parameters' units on the first step, and increase them as x grows."""
    # A large problem is usually a network, whose random weights say nothing about their units.
    x = tf.abs(x)
    minimum = x if x.shape[0] <= _MAX_SMALL_SIZE else x / _OUTLIER_RATIO

    def estimate() -> tuple[tf.Tensor, tf.Tensor]:
        median, slopes = _compute_positive_median(x, 1), tf.abs(g)
        guess = tf.where(x > 0, x, median) if minimum is x else tf.maximum(minimum, median)
        # Reduce a guess that would make the loss much more sensitive to one parameter.
        default = _compute_positive_median(guess * slopes, 0)
        limit = _OUTLIER_RATIO * _compute_positive_median(x * slopes, default)
        reduced = guess * _divide(limit, tf.maximum(guess * slopes, limit))
        magnitudes = tf.minimum(guess, tf.maximum(x, reduced))
        return magnitudes, tf.where(state.pair_count == 0, magnitudes**2, state.initial_diagonal)

    magnitudes, diagonal = tf.cond(
        tf.reduce_min(state.magnitudes) > 0,
        lambda: (tf.maximum(state.magnitudes, minimum), state.initial_diagonal),
        estimate,
    )
    return attrs.evolve(state, magnitudes=magnitudes, initial_diagonal=diagonal)


def _multiply_terms(vectors: tf.Tensor, coefficients: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    products = tf.reshape(tf.linalg.matvec(vectors, g), [-1, 1, 2])
    return tf.matmul(tf.reshape(tf.reduce_sum(coefficients * products, -1), [1, -1]), vectors)[0]


def _multiply(state: BFGSState, g: tf.Tensor) -> tf.Tensor:
    """Return H·g."""
    block_count, base = state.pair_count // state.block_size, state.initial_diagonal * g
    if tf.is_tensor(state.base_matrix):
        base = tf.where(block_count > 0, tf.linalg.matvec(state.base_matrix, g), base)
        return state.scale * base + _multiply_terms(state.current_block, state.coefficients[0], g)

    def add_block(i: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return i + 1, total + _multiply_terms(state.previous_blocks[i], state.coefficients[i], g)

    # With a slice in place of `gather`, XLA would compile again for each value of the index.
    current = _multiply_terms(state.current_block, tf.gather(state.coefficients, block_count), g)
    start = cast_like(0, block_count), state.scale * base + current
    return tf.while_loop(lambda i, _: i < block_count, add_block, start, parallel_iterations=1)[1]


def _compute_self_scaling(b: tf.Tensor, h: tf.Tensor, n: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Return τ and φ, given b = ⟨s, H⁻¹s⟩ / ⟨s, y⟩ and h = ⟨y, Hy⟩ / ⟨s, y⟩."""
    a = tf.maximum(b * h - 1, 1e-12)
    rho = tf.minimum(h / (1 + a + tf.sqrt(a * (1 + a))), 1)  # h·(1 − √(a / (1 + a)))
    theta = tf.maximum((rho - 1) / a, tf.minimum(1 / rho, (1 - b) / b))
    sigma = tf.maximum(1 + a * theta, rho)  # the two are equal at the least θ, up to rounding
    p, r = sigma ** (-1 / max(n - 1, 1)), tf.minimum(1 / b, 1)
    tau = tf.where(theta <= 0, tf.minimum(r * p, sigma), r * p / tf.maximum(p * theta, 1))
    # Without these limits, more steps overshoot, and rounding errors can make H indefinite.
    return tf.maximum(tau, 0.5), tf.minimum((1 - theta) / sigma, 2)


@extend.compute_direction.dispatch
def _(direction: BFGS, state: BFGSState, inputs: DirectionInputs) -> tuple[tf.Tensor, BFGSState]:
    x, g = tf.cast(inputs.params, tf.float64), tf.cast(inputs.gradient, tf.float64)
    state, is_first = _update_magnitudes(state, x, g), state.pair_count == 0
    has_bounds = inputs.unprojected_gradient is not None
    gradient = cast_like(inputs.unprojected_gradient, g) if has_bounds else g
    s, y = tf.where(inputs.step > 1, x - state.params, 0), gradient - state.gradient
    if has_bounds:  # estimate the inverse of the free parameters' Hessian
        is_free = tf.equal(g, gradient)
        y = tf.where(is_free | tf.not_equal(s, 0), y, 0)

    def compute_norm(step: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(_divide(tf.abs(step), state.magnitudes))

    sy, step_norm = dot(s, y), compute_norm(s)
    is_convex = sy > 1e-12 * tf.reduce_sum(tf.abs(s * y))
    max_step_norm = tf.maximum(state.max_step_norm, step_norm)

    # Scale the initial H by the first pair, or for a short step until there is one.
    length = tf.where(
        max_step_norm > 0, tf.maximum(step_norm, _RESTART_STEP_NORM), _FIRST_STEP_NORM
    )
    h0_g, h0_y = state.initial_diagonal * g, state.initial_diagonal * y
    scale = tf.where(is_convex, _divide(sy, dot(y, h0_y)), _divide(length, compute_norm(h0_g)))
    scale = tf.where(is_first, scale, state.scale)
    hg = tf.where(is_first, scale * h0_g, _multiply(state, g))
    should_multiply = has_bounds or state.block_size == 1
    hy = _multiply(state, y) if should_multiply else hg - state.previous_direction
    hy = tf.where(is_first, scale * h0_y, hy)

    # s is parallel to the previous direction, which gives ⟨s, H⁻¹s⟩ without an inverse.
    previous = tf.where(is_free, state.gradient, 0) if has_bounds else state.gradient
    shs = _divide(dot(s, previous) ** 2, dot(state.previous_direction, previous))
    shs = tf.where(is_first, dot(s, _divide(s, scale * state.initial_diagonal)), shs)
    yhy = dot(y, hy)
    is_usable = is_convex & (yhy > 0)
    sy, yhy, shs = tf.unstack(tf.where(is_usable, tf.stack([sy, yhy, shs]), 1))
    tau, phi = _compute_self_scaling(tf.where(shs > 0, shs, sy) / sy, yhy / sy, x.shape[0])
    if has_bounds:  # an active bound deflects s, so only ⟨y, Hy⟩ is known
        tau = tf.where(tf.reduce_all(is_free), tau, tf.clip_by_value(yhy / sy, 0.5, 1))
        phi = tf.where(tf.reduce_all(is_free), phi, 1)
    # The basis is (v, s), not (Hy, s), in which a small v with a large φ would be rounded away.
    cross = yhy / (sy * tau)
    coefficients = tf.stack([(phi - 1) * yhy / tau, cross, cross, (1 - cross) / sy])
    is_usable &= tf.reduce_all(tf.math.is_finite(coefficients))
    coefficients = tf.reshape(tf.where(is_usable, coefficients, 0), [2, 2])
    # Where the curvature is negative, a search that only backtracks needs a longer d.
    tau = tf.where(is_usable, tau, tf.where(~is_convex & (step_norm > 0), cast_like(0.5, tau), 1))
    pair = tf.where(is_usable, tf.stack([s / sy - hy / yhy, s]), 0)
    d = hg / tau + _multiply_terms(pair, coefficients, g)
    d = tf.where(is_free, d, 0) if has_bounds else d

    squares = tf.maximum(state.max_squared_gradient, g * g)
    state = attrs.evolve(state, params=x, gradient=gradient, previous_direction=d, scale=scale)
    state = attrs.evolve(state, max_squared_gradient=squares, max_step_norm=max_step_norm)
    state = attrs.evolve(state, pending_pair=pair, pending_coefficients=coefficients, tau=tau)
    radius = tf.maximum(_MAX_STEP_GROWTH * max_step_norm, _FIRST_STEP_NORM)
    return cast_like(d * (radius / tf.maximum(compute_norm(d), radius)), inputs.params), state


def _replace_rows(tensor: tf.Tensor, index: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Return `tensor`, with `rows` in place of its `index`-th slice of that many rows."""
    count = rows.shape[0]
    starts = range(0, tensor.shape[0], count)
    if tensor.shape.num_elements() <= _MAX_COPIED_SIZE or len(starts) > _MAX_BRANCHES:
        indices = count * index + tf.range(count, dtype=index.dtype)
        return tf.tensor_scatter_nd_update(tensor, indices[:, None], rows)
    # Unlike a scatter, this op reuses its input's buffer on a CPU. XLA needs constant indices.
    update = functools.partial(tf.raw_ops.TensorStridedSliceUpdate, input=tensor, value=rows)
    branches = [functools.partial(update, begin=[i], end=[i + count], strides=[1]) for i in starts]
    return tf.switch_case(tf.cast(index, tf.int32), branches)


def _merge_block(state: BFGSState) -> BFGSState:
    """Move the full current block into the base, or reset H if the limited form is full."""
    block_count, block = state.pair_count // state.block_size, state.current_block
    if tf.is_tensor(state.previous_blocks):
        index = tf.minimum(block_count, state.previous_blocks.shape[0]) - 1
        blocks = _replace_rows(state.previous_blocks, index, block[None])
        pair_count = tf.where(block_count < state.coefficients.shape[0], state.pair_count, 0)
        return attrs.evolve(state, pair_count=pair_count, previous_blocks=blocks)
    weighted = state.coefficients[0] @ tf.reshape(block, [state.block_size, 2, -1])
    base = tf.cond(
        block_count > 1, lambda: state.base_matrix, lambda: tf.linalg.diag(state.initial_diagonal)
    )
    h = state.scale * base + tf.matmul(block, tf.reshape(weighted, block.shape), transpose_a=True)
    # Each step multiplies H's asymmetric rounding error by 1 / τ, and no pair corrects it.
    h = tf.cond(block_count % state.block_size == 0, lambda: (h + tf.transpose(h)) / 2, lambda: h)
    zeros = tf.zeros_like(state.coefficients)
    return attrs.evolve(state, scale=cast_like(1, h), base_matrix=h, coefficients=zeros)


@extend.update_direction_state.dispatch
def _(
    direction: BFGS, state: BFGSState, inputs: DirectionInputs, displacement: tf.Tensor
) -> BFGSState:
    has_moved, block_size = tf.reduce_any(tf.not_equal(displacement, 0)), state.block_size
    has_pair = has_moved & tf.reduce_any(tf.not_equal(state.pending_coefficients, 0))
    tau, capacity = tf.where(has_moved, state.tau, 1), state.coefficients.shape[0] * block_size
    indices = tf.reshape(tf.range(capacity, dtype=tf.int64), [-1, block_size, 1, 1])
    age = state.pair_count % capacity - indices
    newest = tf.where(has_pair & (age == 0), state.pending_coefficients, 0)
    block = _replace_rows(state.current_block, state.pair_count % block_size, state.pending_pair)
    state = attrs.evolve(
        state,
        pair_count=state.pair_count + cast_like(has_pair, state.pair_count),
        scale=state.scale / tau,
        current_block=block,
        coefficients=tf.where(age > 0, state.coefficients / tau, newest),
    )
    is_full = has_pair & (state.pair_count % block_size == 0)
    return tf.cond(is_full, lambda: _merge_block(state), lambda: state)
