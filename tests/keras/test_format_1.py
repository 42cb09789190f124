"""Files of format 1 load completely, and their runs resume."""

import json
import tarfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from mslfun import extend
from tests.keras.saved import make_format_1 as early
from tests.keras.saved import make_release as release

pytestmark = pytest.mark.filterwarnings("error:Skipp")
extend.init_direction_state.dispatch(release.init_user_state)
extend.compute_direction.dispatch(release.compute_user_direction)


def list_cases(table, default_names):
    """Return (module, name) for both archives. All but `default_names` of the release are slow."""
    return [
        pytest.param(
            module,
            name,
            id=f"{module.ARCHIVE.name.partition('.')[0]}-{name}",
            marks=() if module is release and name in default_names else pytest.mark.slow,
        )
        for module in (release, early)
        for name in getattr(module, table)
    ]


@pytest.fixture(scope="session")
def get_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("format_1")
    for module in (release, early):
        with tarfile.open(module.ARCHIVE) as archive:
            archive.extractall(root, filter="data")
    return lambda module, interface, name: root / (interface if module is release else "") / name


def load_model(module, directory, file_name, is_built=True):
    path = str(directory / file_name)
    if file_name == "model.keras":
        return keras.models.load_model(path)
    model = module.make_model(directory.name)
    if is_built:
        model.optimizer.build(model.trainable_variables)
    if file_name == "checkpoint":
        status = tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(path)
    else:
        model.load_weights(path)
    if not is_built:
        model.optimizer.build(model.trainable_variables)
    if file_name == "checkpoint":
        status.assert_consumed()
    return model


def get_state(optimizer):
    optimizer.save_own_variables(state := {})
    return state


def sort_nonzero_slots(arrays):
    """Return the slots' values regardless of their names and their layout."""
    values = np.concatenate([np.ravel(x) for name, x in arrays.items() if "memory." in name])
    return np.sort(values[values != 0])


def assert_resumes(directory, losses, weights):
    """A published method and BFGS repeat their trajectory; the default rule's loss has no jump."""
    expected = json.loads((directory / "resumed.json").read_text())
    if directory.name.startswith(("exact", "paper")):
        norms = expected.get("norms") or [row[0] for row in expected["weights"]]
        tolerance = 1e-7 if "bfgs" in directory.name else 1e-3
        np.testing.assert_allclose(losses, expected["losses"], rtol=tolerance)
        np.testing.assert_allclose([*map(np.linalg.norm, weights)], norms, rtol=tolerance)
    else:
        np.testing.assert_array_less(losses, 1.25 * np.array(expected["losses"]) + 0.005)


@pytest.mark.parametrize(("module", "name"), list_cases("OPTIMIZERS", release.OPTIMIZERS))
def test_every_kind_of_file_gives_the_same_state(get_directory, module, name):
    directory = get_directory(module, "keras", name)
    expected = load_model(module, directory, "model.keras")
    assert int(expected.optimizer.iterations) > 0
    # Keras's own optimizers must be built first, and a `tf.train.Checkpoint` does not contain the
    # members of a `MultiOptimizer`.
    for is_built in [True] if "float16" in name or "multi" in name else [True, False]:
        for file_name in module.FILE_NAMES[1 : 2 if "multi" in name else 3]:
            model = load_model(module, directory, file_name, is_built)
            pairs = zip(model.optimizer.variables, expected.optimizer.variables, strict=True)
            for variable, expected_variable in pairs:
                if file_name != "checkpoint" or "accumulated_loss" not in variable.name:
                    np.testing.assert_array_equal(variable, expected_variable, variable.name)
            np.testing.assert_equal(model.get_weights(), expected.get_weights())


@pytest.mark.parametrize("name", [x for x in release.OPTIMIZERS if "multi" not in x])
def test_no_saved_value_is_lost(get_directory, name):
    directory = get_directory(release, "keras", name)
    optimizer = load_model(release, directory, "model.keras").optimizer
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    with h5py.File(directory / "model.weights.h5") as file:
        group = file["optimizer/vars" if inner is optimizer else "optimizer/inner_optimizer/vars"]
        old = {key: np.array(value) for key, value in group.items()}
    new = get_state(inner)
    if "memory" in "".join(old):
        assert np.isin(sort_nonzero_slots(old), sort_nonzero_slots(new)).all()
    for key in old:
        if key.startswith(("average.", "accumula", "iterations")):
            np.testing.assert_array_equal(new[key], old[key])
    assert inner.counts["steps"] == old["counts.steps"]
    if "rule.base" in old:
        assert new["rule.step_size"] == old["rule.base"]
        assert new["rule.loss_noise"] == old["rule.loss_noise"]
        assert new["rule.is_loss_random"] == 0
    if inner is not optimizer:
        assert float(optimizer.dynamic_scale) == 128
    if "scheduler" in name:
        assert new["learning_rate_state.step_size_scale"] == pytest.approx(0.5)
    expected = release.make_model(name).optimizer
    assert inner.method == getattr(expected, "inner_optimizer", expected).method
    assert inner.get_config()["learning_rate"] == pytest.approx(0.002 if "bound" in name else None)


@pytest.mark.parametrize(
    ("module", "name"), list_cases("OPTIMIZERS", ["adam", "exact_soap", "exact_bfgs_limited"])
)
def test_fit_resumes(get_directory, module, name):
    directory = get_directory(module, "keras", name)
    model = load_model(module, directory, "model.keras")
    losses = module.fit_model(name, model, initial_epoch=module.SAVED_EPOCH)
    assert_resumes(directory, losses, model.get_weights())


@pytest.mark.parametrize(
    ("module", "name"), list_cases("METHODS", ["soap", "exact_bfgs_dense", "exact_user"])
)
def test_functional_run_resumes(get_directory, module, name):
    directory = get_directory(module, "functional", name)
    variables = mslfun.Variables(module.init_run(name))
    tf.train.Checkpoint(run=variables).read(str(directory / "checkpoint")).assert_consumed()
    assert variables.read()[1].clock.step == module.SAVED_STEP
    steps = range(module.SAVED_STEP, module.STEP_COUNT)
    (params, _), losses = module.take_steps(name, variables.read(), steps)
    assert_resumes(directory, losses, tf.nest.flatten(params))


def test_state_that_was_saved_without_its_params_loads(get_directory):
    directory, run = (
        get_directory(release, "functional", "exact_soap"),
        release.init_run("exact_soap"),
    )
    alone, with_params = mslfun.Variables(run[1]), mslfun.Variables(run)
    tf.train.Checkpoint(run=alone).read(str(directory / "state_only")).assert_consumed()
    tf.train.Checkpoint(run=with_params).read(str(directory / "checkpoint"))
    tf.nest.map_structure(np.testing.assert_array_equal, alone.read(), with_params.read()[1])


@pytest.mark.parametrize("file_name", release.FILE_NAMES[1:])
@pytest.mark.parametrize("optimizer", [lambda: mslfun.MSLAdam(amsgrad=True), mslfun.MSLSGDM])
def test_state_of_another_method_is_skipped(get_directory, file_name, optimizer):
    model, path = (
        release.make_model("adam"),
        str(get_directory(release, "keras", "adam") / file_name),
    )
    model.compile(optimizer(), "mse")
    model.optimizer.build(model.trainable_variables)
    expected = get_state(model.optimizer)
    load = (
        tf.train.Checkpoint(model=model).read if file_name == "checkpoint" else model.load_weights
    )
    with pytest.warns(UserWarning, match="Skipped the saved state"):
        load(path)
    np.testing.assert_equal(get_state(model.optimizer), expected)


def test_state_that_waits_for_build_survives_another_save(get_directory, tmp_path):
    directory = get_directory(release, "keras", "soap")
    model, copy = release.make_model("soap"), release.make_model("soap")
    model.load_weights(directory / "model.weights.h5")
    model.save_weights(tmp_path / "copy.weights.h5")
    copy.load_weights(tmp_path / "copy.weights.h5")
    copy.optimizer.build(copy.trainable_variables)
    expected = load_model(release, directory, "model.keras")
    np.testing.assert_equal(get_state(copy.optimizer), get_state(expected.optimizer))


@pytest.mark.parametrize("name", ["msl_adam", "msl_soap"])
def test_oldest_files_load(name):
    model = keras.models.load_model(Path(__file__).parent / "saved" / f"format_1_{name}.keras")
    assert model.optimizer.counts["steps"] == 16
    assert sort_nonzero_slots(get_state(model.optimizer)).size > model.count_params()
