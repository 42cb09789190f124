"""A run that is saved and restored continues bit for bit."""

import numpy as np
import pytest
import tensorflow as tf

import mslfun
from mslfun import paper, problems
from tests.core.helpers import convert_to_bytes, make_noisy_logistic, run_steps

METHODS = {
    "msl_adam": paper.msl_adam(4, c=0.1),
    "sls_polyak": paper.sls_polyak(4),
    "sgd": paper.sgd(),
    "tuning_free": mslfun.tuning_free(mslfun.Adam(), total_steps=90),
}


def loss_fn(params, x, y):
    return problems.logistic(params["w"] * params["gain"][0], x, y)


@pytest.mark.parametrize("name", METHODS)
def test_resuming_is_bit_identical(name, tmp_path):
    method, (inputs, labels, order) = METHODS[name], make_noisy_logistic(90)
    batches = list(zip(inputs[order], labels[order], strict=True))
    params = {"w": tf.fill([4], 0.1), "gain": (tf.constant(1.0),)}
    start = params, mslfun.init(method, params)
    train = mslfun.compile_step(method, loss_fn)
    *halfway, _ = run_steps(train, *start, batches[:61])
    variables = mslfun.Variables(start)
    variables.assign(tuple(halfway))
    path = tf.train.Checkpoint(run=variables).save(tmp_path / "run")

    restored = mslfun.Variables(start)
    tf.train.Checkpoint(run=restored).restore(path).assert_consumed()
    resumed = run_steps(train, *restored.read(), batches[61:])
    assert convert_to_bytes(resumed) == convert_to_bytes(run_steps(train, *halfway, batches[61:]))
    assert convert_to_bytes(resumed[0]) != convert_to_bytes(halfway[0])
    assert train.experimental_get_tracing_count() == 1


def test_what_was_read_does_not_change_with_the_variables():
    variables = mslfun.Variables({"x": tf.ones(2)})
    before = variables.read()
    tf.function(lambda: variables.assign({"x": 2 * variables.read()["x"]}))()
    np.testing.assert_array_equal([before["x"], variables.read()["x"]], [[1, 1], [2, 2]])


@pytest.mark.parametrize(
    "nest",
    [tf.constant([1.0, 2.0]), {"a.b": 1.0, "a/b": 2.0}, {3: 1.0, 4: [2.0]}],
    ids=["bare tensor", "odd names", "int keys"],
)
def test_any_nest_is_saved(nest, tmp_path):
    path = tf.train.Checkpoint(run=mslfun.Variables(nest)).save(tmp_path / "run")
    restored = mslfun.Variables(tf.nest.map_structure(tf.zeros_like, nest))
    tf.train.Checkpoint(run=restored).restore(path).assert_consumed()
    np.testing.assert_array_equal(np.ravel(tf.nest.flatten(restored.read())), [1, 2])


def test_checkpoint_of_other_shapes_raises(tmp_path):
    path = tf.train.Checkpoint(run=mslfun.Variables([tf.ones(2)])).save(tmp_path / "run")
    with pytest.raises(ValueError, match="shape"):
        tf.train.Checkpoint(run=mslfun.Variables([tf.ones(3)])).restore(path).expect_partial()


@pytest.mark.parametrize(
    ("method", "size", "message"),
    [
        (paper.sgd(), 2, "unknown keys"),
        (paper.msl_adam(), 2, "missing keys"),
        (paper.adam(), 3, "shape"),
    ],
)
def test_state_of_another_method_or_other_params_raises(method, size, message, tmp_path):
    saved = mslfun.Variables(mslfun.init(paper.adam(), tf.ones(2)))
    path = tf.train.Checkpoint(run=saved).write(str(tmp_path / "run"))
    with pytest.raises(ValueError, match=message):
        tf.train.Checkpoint(run=mslfun.Variables(mslfun.init(method, tf.ones(size)))).read(path)


def test_params_are_restored_without_the_state(tmp_path):
    params = tf.constant([1.0, 2.0])
    saved = mslfun.Variables({"params": params, "state": mslfun.init(paper.adam(), params)})
    path = tf.train.Checkpoint(run=saved).write(str(tmp_path / "run"))
    restored = mslfun.Variables({"params": tf.zeros(2)})
    tf.train.Checkpoint(run=restored).read(path).expect_partial()
    np.testing.assert_array_equal(restored.read()["params"], params)


def test_variables_are_part_of_a_saved_model(tmp_path):
    variables = mslfun.Variables(mslfun.init(paper.adam(), tf.ones(2)))
    variables.get_step = tf.function(lambda: variables.read().clock.step, input_signature=[])
    variables.held["clock.step"].assign(5)
    tf.saved_model.save(variables, tmp_path)
    assert tf.saved_model.load(tmp_path).get_step() == 5
