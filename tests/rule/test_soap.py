import attrs
import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf

import mslfun
from mslfun.directions._blocks import iterate_eigenbases


def compute_linear_loss(x, gradient):
    return tf.reduce_sum(x * gradient)


def compute_directions(direction, gradients, jit_compile=False, transform_state=lambda x: x):
    """Return d for each of `gradients`, and the direction's final state."""
    method = mslfun.Method(direction, mslfun.Constant(1.0))
    x = tf.zeros_like(gradients[0])
    state = transform_state(mslfun.init(method, x))
    train = mslfun.compile_step(method, compute_linear_loss, jit_compile)
    directions = []
    for gradient in gradients:
        updated, state, _ = train(x, state, gradient)
        directions.append(-updated.numpy())
    return np.array(directions), state.memory[0]


def generate_orthogonal(rng, size):
    return np.linalg.qr(rng.normal(size=(size, size)))[0]


def assert_orthogonal(bases, atol=1e-5):
    products = np.swapaxes(bases, 1, 2) @ np.asarray(bases)
    np.testing.assert_allclose(products - np.eye(bases.shape[1]), 0, atol=atol)


@pytest.mark.parametrize(
    ("block_sizes", "jit_compile"),
    [([3], False), ([3, 3, 2], False), pytest.param([3, 3, 2], True, marks=pytest.mark.slow)],
)
def test_equals_adam_in_the_eigenbases(block_sizes, jit_compile):
    """Gradients U·Sₜ·Vᵀ with diagonal Sₜ have known eigenbases, where Adam acts on Sₜ alone."""
    rng, size = np.random.default_rng(0), sum(block_sizes)
    u, v = (
        scipy.linalg.block_diag(*(generate_orthogonal(rng, n) for n in block_sizes)) for _ in "uv"
    )
    magnitudes = np.resize([9.0, 3.0, 1.0], size)
    singular_values = magnitudes * rng.choice([-1, 1], size=(400, size))
    gradients = [u * row @ v.T for row in singular_values]
    direction = mslfun.Soap(epsilon=1e-3, max_axis=3)
    directions, _ = compute_directions(direction, gradients, jit_compile)
    m = 0.1 * 0.9 ** np.arange(400)[::-1] @ singular_values
    np.testing.assert_allclose(directions[-1], u * (m / (magnitudes + 1e-3)) @ v.T, atol=1e-3)


def test_each_kernel_is_updated_independently():
    """Three kernels share a stack, and all four share a QR."""
    rng = np.random.default_rng(0)
    gradients = [scale * rng.normal(size=(20, 2, 3, 7)) for scale in (1e-9, 1, 1e3)]
    gradients.append(rng.normal(size=(20, 2, 3)))
    direction = mslfun.Soap(max_axis=4)
    result = mslfun.minimize(
        mslfun.Method(direction, mslfun.Constant(1.0)),
        lambda x, step: sum(tf.reduce_sum(x[i] * tf.gather(gradients[i], step)) for i in range(4)),
        [0 * g[0] for g in gradients],
        steps=20,
        batch=lambda step: step,
    )
    for index in 0, 2, 3:
        expected = -compute_directions(direction, gradients[index])[0].sum(0)
        np.testing.assert_allclose(result.params[index], expected, atol=1e-6)


def test_kernels_of_similar_size_add_no_conditional_and_no_qr():
    def count_ops(kernel_count):
        method = mslfun.tuning_free(mslfun.Soap())
        x = [tf.ones((2, 2 + i)) for i in range(kernel_count)]
        train = mslfun.compile_step(method, tf.linalg.global_norm)
        graph = train.get_concrete_function(x, mslfun.init(method, x)).graph.as_graph_def()
        ops = [node.op for function in graph.library.function for node in function.node_def]
        return sum(op.endswith("If") for op in ops), ops.count("Qr")

    assert count_ops(3) == (count_ops(1)[0], 1)


def test_equals_adam_without_rotation():
    gradients = np.random.default_rng(0).normal(size=(10, 4, 5))
    soap, _ = compute_directions(mslfun.Soap(max_axis=1), gradients)
    adam, _ = compute_directions(mslfun.Adam(0.9, mslfun.Soap().beta_2), gradients)
    np.testing.assert_allclose(soap[1:], adam[1:], rtol=1e-12)


def test_zeroed_state_equals_initial_state():
    def zero_memory(state):
        return attrs.evolve(state, memory=tf.nest.map_structure(tf.zeros_like, state.memory))

    gradients = np.random.default_rng(0).normal(size=(10, 4, 5))
    expected, _ = compute_directions(mslfun.Soap(), gradients)
    actual, _ = compute_directions(mslfun.Soap(), gradients, transform_state=zero_memory)
    np.testing.assert_array_equal(actual, expected)


def init_state(shape):
    return mslfun.extend.init_direction_state(mslfun.Soap(), tf.zeros((1, *shape)))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((3, 3, 8, 16), [(1, 72), (1, 16)]),
        ((32, 2, 16), [(1, 32), (1, 32)]),
        ((2, 16, 32), [(1, 32), (1, 32)]),
        ((768, 3072), [(2, 384), (6, 512)]),
        ((1031, 512), [(3, 344), (1, 512)]),
        ((1024, 10), [(16, 64), (1, 10)]),
        ((30_000, 8), [(), (1, 8)]),
        ((64, 1), [(1, 64), ()]),
        ((64,), [(), ()]),
    ],
)
def test_block_count_and_size(shape, expected):
    bases = init_state(shape).eigenbases
    assert [np.shape(x)[:2] if len(x) else () for x in (bases.left, bases.right)] == expected


def test_state_of_768_wide_transformer_block_is_under_4_times_the_weights():
    shapes = [(768, 12, 64)] * 3 + [(12, 64, 768), (768, 3072), (3072, 768)]
    state_size = sum(x.shape.num_elements() for s in shapes for x in tf.nest.flatten(init_state(s)))
    assert state_size < 4 * sum(map(np.prod, shapes))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_eigenbases_converge_and_stay_orthogonal_at_any_rank(jit_compile):
    rng, ranks = np.random.default_rng(0), [0, 1, 5, 40]
    factors = [generate_orthogonal(rng, 40)[:, :rank] * 0.9 ** np.arange(rank) for rank in ranks]
    grams = np.array([x @ x.T for x in factors], "float32")
    iterate = tf.function(iterate_eigenbases, jit_compile=jit_compile, autograph=False)
    bases = tf.eye(40, batch_shape=[len(ranks)])
    for _ in range(300):
        (bases,) = iterate([grams], [bases])
        assert_orthogonal(bases)
    diagonalized = np.swapaxes(bases, 1, 2) @ grams @ bases.numpy()
    np.testing.assert_allclose(diagonalized * (1 - np.eye(40)), 0, atol=1e-5)
    np.testing.assert_array_equal(np.abs(bases[0]), np.eye(40))


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_zero_tiny_huge_and_rank_one_gradients_give_finite_directions(jit_compile):
    rank_one = np.outer(np.arange(5.0), np.ones(4)).astype("float32")
    scales = [0.0] * 9 + [1e-25] * 8 + [1.0] * 8 + [1e15] * 8 + [0.0] * 8
    gradients = [rank_one * scale for scale in scales]
    directions, state = compute_directions(mslfun.Soap(max_axis=4), gradients, jit_compile)
    assert np.abs(directions).max() < 10
    for bases in tf.nest.flatten(state.eigenbases):
        assert_orthogonal(bases)


@pytest.mark.optimized
@pytest.mark.parametrize("max_axis", [512, 6])
def test_loss_is_under_half_of_adams_on_correlated_inputs(max_axis):
    rng = np.random.default_rng(0)
    size = min(max_axis, 12)
    mixing = scipy.linalg.block_diag(*(generate_orthogonal(rng, size) for _ in range(12 // size)))
    x = rng.normal(size=(200, 12)) * np.resize(np.logspace(0, -2, size), 12) @ mixing
    y = x @ rng.normal(size=(12, 4))

    def compute_final_loss(direction, steps):
        method, start = mslfun.tuning_free(direction), np.zeros((12, 4))
        result = mslfun.minimize(
            method, lambda w: tf.reduce_mean((x @ w - y) ** 2), start, steps=steps
        )
        return result.history.loss[-1]

    soap_loss = compute_final_loss(mslfun.Soap(max_axis=max_axis), 400)
    assert soap_loss < 0.5 * compute_final_loss(mslfun.Adam(), 400)
