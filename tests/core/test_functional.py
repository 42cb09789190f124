"""`step`, `compile_step` and `update` accept every supported type of parameters and loss."""

import collections

import attrs
import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from mslfun import paper, problems
from tests.core.helpers import QUADRATIC_START, convert_to_bytes, run_steps, take_first_step

METHOD = paper.msl_adam(c=0.1)
Pair = collections.namedtuple("Pair", "x y")


@attrs.frozen
class Record:
    x: object
    y: object


def compute_flat_quadratic(params):
    leaves = [tf.reshape(tf.cast(x, tf.float64), [-1]) for x in tf.nest.flatten(params)]
    return problems.quadratic(tf.concat(leaves, 0))


def run_eagerly(params, steps=5, method=METHOD, loss_fn=compute_flat_quadratic):
    def train_step(params, state):
        return mslfun.step(method, loss_fn, params, state)

    return run_steps(train_step, params, mslfun.init(method, params), [()] * steps)


@pytest.fixture(scope="module")
def expected():
    return run_eagerly(tf.constant(QUADRATIC_START))[0].numpy()


STRUCTURES = {
    "array": lambda x, y: np.array([x, y]),
    "list": lambda x, y: [x, y],
    "dict": lambda x, y: {"a": np.array([[x]]), "b": {"c": (y,)}},
    "namedtuple": Pair,
    "attrs": Record,
    "tf.Variable": lambda x, y: [tf.Variable(x), tf.Variable([y])],
    "keras.Variable": lambda x, y: keras.Variable(np.array([x, y]), dtype="float64"),
    "empty leaf": lambda x, y: [np.zeros(0), np.array([x, y])],
}


@pytest.mark.parametrize("structure", STRUCTURES)
def test_step_preserves_nest_structure(structure, expected):
    params = STRUCTURES[structure](*QUADRATIC_START)
    before = convert_to_bytes(params)
    final, _, _ = run_eagerly(params)
    tf.nest.assert_same_structure(final, params)
    actual = np.concatenate([np.ravel(x) for x in tf.nest.flatten(final)])
    np.testing.assert_allclose(actual, expected, rtol=1e-12)
    assert convert_to_bytes(params) == before


def test_python_floats_become_float32(expected):
    final, _, _ = run_eagerly([48.0, -28.0])
    assert [x.dtype for x in final] == [tf.float32] * 2
    np.testing.assert_allclose(final, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("method", "dtypes", "scalar_dtype", "jit_compile"),
    [
        (METHOD, (tf.float32, tf.float32), tf.float32, True),
        (METHOD, (tf.float64, tf.float64), tf.float64, False),
        (METHOD, (tf.float32, tf.float64), tf.float64, False),
        pytest.param(
            mslfun.tuning_free(mslfun.Adam()),
            (tf.float32, tf.float64),
            tf.float64,
            True,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_compiled_step_traces_once_and_preserves_dtypes(method, dtypes, scalar_dtype, jit_compile):
    params = {
        name: tf.constant([x], t) for name, x, t in zip("ab", QUADRATIC_START, dtypes, strict=True)
    }
    train_step = mslfun.compile_step(method, compute_flat_quadratic, jit_compile)
    final, state, infos = run_steps(train_step, params, mslfun.init(method, params), [()] * 70)
    assert train_step.experimental_get_tracing_count() == 1
    assert (final["a"].dtype, final["b"].dtype) == dtypes
    assert infos[-1].loss.dtype == infos[-1].step_size.dtype == scalar_dtype
    assert infos[-1].loss < infos[0].loss / 10
    assert int(state.clock.step) == 70


def test_graph_has_static_shapes_and_no_python_callback():
    method = paper.msl_sgdm_c()
    train_step = mslfun.compile_step(method, problems.quadratic)
    function = train_step.get_concrete_function(
        tf.constant(QUADRATIC_START), mslfun.init(method, QUADRATIC_START)
    )
    graph = function.graph.as_graph_def()
    ops = [node.op for node in graph.node]
    nested_ops = [node.op for body in graph.library.function for node in body.node_def]
    assert (
        sum(op.endswith("While") for op in ops + nested_ops) == 2
    )  # the correction and the search
    assert not any("PyFunc" in op for op in ops + nested_ops)
    assert all(x.shape.is_fully_defined() for x in function.outputs)


def test_step_is_pure():
    x, state, _ = run_eagerly(tf.constant(QUADRATIC_START))
    before = convert_to_bytes([x, state])
    first, second = (mslfun.step(METHOD, compute_flat_quadratic, x, state) for _ in range(2))
    assert convert_to_bytes(first) == convert_to_bytes(second)
    assert convert_to_bytes([x, state]) == before != convert_to_bytes(first[:2])


def test_update_accepts_explicit_gradients(expected):
    def value_and_grad(x):
        return problems.quadratic(x), (x - [1, -1]) * [1, 100]

    def train_step(x, state):
        return mslfun.update(METHOD, problems.quadratic, value_and_grad, x, state)

    final, _, _ = run_steps(
        train_step, QUADRATIC_START, mslfun.init(METHOD, QUADRATIC_START), [()] * 5
    )
    np.testing.assert_allclose(final, expected, rtol=1e-12)


def test_sparse_and_missing_gradients_are_densified():
    params = {"table": tf.ones((3, 2)), "unused": tf.ones(2)}
    final, _, _ = take_first_step(
        paper.sgd(0.25),
        lambda p, rows: problems.square(tf.gather(p["table"], rows)),
        params,
        [0, 0],
    )
    np.testing.assert_array_equal(final["table"], [[0, 0], [1, 1], [1, 1]])
    np.testing.assert_array_equal(final["unused"], [1, 1])


def test_repeated_tensor_is_two_parameters():
    x = tf.constant(1.0)
    final, _, _ = take_first_step(paper.sgd(1.0), lambda p: p[0] + 3 * p[1], [x, x])
    np.testing.assert_array_equal(final, [0, -2])


def test_loss_may_use_python_control_flow():
    def compute_huber_loss(x):
        if tf.abs(x) > 1:
            return tf.abs(x) - 0.5
        return x * x / 2

    method, x = paper.sls(), tf.constant(5.0)
    final, _, _ = run_steps(
        mslfun.compile_step(method, compute_huber_loss), x, mslfun.init(method, x), [()] * 6
    )
    assert abs(final) < 1e-6


def test_state_may_hold_numpy_arrays():
    x, state, _ = run_eagerly(tf.constant(QUADRATIC_START))
    arrays = tf.nest.map_structure(np.asarray, state)
    assert convert_to_bytes(
        mslfun.step(METHOD, compute_flat_quadratic, x, arrays)
    ) == convert_to_bytes(mslfun.step(METHOD, compute_flat_quadratic, x, state))


@pytest.mark.parametrize(
    "number_type", [int, np.float32, np.int64, np.array, tf.constant, tf.Variable]
)
def test_hyperparameter_accepts_any_number_type(number_type):
    rule = mslfun.Armijo(initial=number_type(4), growth=number_type(2), max_trials=number_type(7))
    assert rule == mslfun.Armijo(initial=4.0, growth=2.0, max_trials=7)
    assert (type(rule.initial), type(rule.max_trials)) == (float, int)
    assert paper.msl_adam(number_type(3), beta=number_type(0)) == paper.msl_adam(3, beta=0.0)


def test_float64_hyperparameters_are_not_rounded_through_float32():
    final, _, _ = take_first_step(paper.sgdm(0.1, beta=0.3), lambda x: x, np.float64(0))
    assert float(final) == -0.1 * (1 - 0.3)
