import attrs
import keras
import numpy as np
import pytest
from keras import layers

import mslfun
from benchmarks.quality import ablations, baselines, fit_modes, runner
from benchmarks.quality.data import split_rows
from benchmarks.quality.registry import OPTIMIZERS
from benchmarks.quality.task import CROSSENTROPY, Task
from benchmarks.quality.training import TaskContext, Trainer


def load_data():
    x = np.random.default_rng(0).normal(size=(200, 4))
    return split_rows(x, x[:, :3].argmax(1))


def create_model():
    hidden = [layers.Dense(8), layers.BatchNormalization(momentum=0.5), layers.Dropout(0.3)]
    return keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(3)])


TASK = Task(load_data, create_model, CROSSENTROPY, 16, 20, jit_compile=False)


def get_losses(run):
    return run["train"], run["held_out"]


@pytest.fixture(scope="module")
def context():
    return TaskContext(TASK)


@pytest.fixture(scope="module")
def adam_trainer(context):
    return Trainer(context, baselines.create_adam)


@pytest.mark.parametrize(
    "name", ["tuned_adam", "prodigy", pytest.param("msl_adam", marks=pytest.mark.slow)]
)
def test_reused_model_equals_a_new_model(context, name):
    trainer = Trainer(context, OPTIMIZERS[name].factory)
    previous_run = trainer.run_seed(0, fit=fit_modes.fit_early_stopping)
    actual = get_losses(trainer.run_seed(1))

    keras.utils.set_random_seed(1)
    model, split = create_model(), load_data()
    model.compile(OPTIMIZERS[name].factory(TASK, model), CROSSENTROPY, jit_compile=False)
    x, y = (a[TASK.create_batch_indices(1).ravel()] for a in split.train)
    model.fit(x, y, batch_size=TASK.batch_size, shuffle=False, verbose=0)
    expected = [float(CROSSENTROPY(y, model(x))) for x, y in (split.train, split.held_out)]

    assert actual == pytest.approx(expected, rel=1e-4)
    assert get_losses(previous_run) != pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("name", ["fit_unknown_size", "fit_early_stopping", "fit_ten_times"])
def test_fit_modes_share_batches_and_trace(adam_trainer, name, monkeypatch):
    adam_trainer.set_learning_rate(0.01, annealed=False)
    expected = get_losses(adam_trainer.run_seed(0))
    monkeypatch.setattr(adam_trainer.model, "compute_loss", None)  # a new trace would call it
    assert get_losses(adam_trainer.run_seed(0, fit=getattr(fit_modes, name))) == expected


def test_floating_point_error_counts_as_divergence(adam_trainer):
    def fit(model, batches, callbacks):
        raise FloatingPointError

    assert get_losses(adam_trainer.run_seed(0, fit=fit)) == (np.inf, np.inf)


def test_counts_are_recorded_per_step(adam_trainer, monkeypatch):
    counts = {"steps": 20, "trials": 30, "bounded": 5}
    monkeypatch.setattr(adam_trainer.optimizers[0], "counts", counts, raising=False)
    run = adam_trainer.run_seed(0)
    assert (run["trials"], run["bounded"], run.get("steps")) == (1.5, 0.25, None)


def test_prefix_rows_form_the_first_batches_and_do_not_recur():
    indices = attrs.evolve(TASK, prefix_batch_count=2).create_batch_indices(0)
    assert set(indices[:2].ravel()) == set(range(128, 160))
    assert set(indices[2:].ravel()) == set(range(128))


def test_steps_are_recorded_only_if_the_target_loss_is_reached():
    def create_linear_model():
        return keras.Sequential([keras.Input((4,)), layers.Dense(3)])

    def load_separable():
        labels = np.arange(60) % 3
        return split_rows(np.eye(4)[labels], labels)

    task = Task(load_separable, create_linear_model, CROSSENTROPY, 16, 100, "steps")
    trainer = Trainer(TaskContext(attrs.evolve(task, jit_compile=False)), baselines.create_adam)
    trainer.set_learning_rate(1.0, annealed=False)
    step_count = trainer.run_seed(0, step_fraction=0.3)["steps"]
    assert trainer.run_seed(0, step_fraction=step_count / 100)["train"] <= 1e-4
    shorter_run = trainer.run_seed(0, step_fraction=(step_count - 1) / 100)
    assert shorter_run["train"] > 1e-4
    assert "steps" not in shorter_run


def test_runs_resume_from_the_cache_unless_forced(adam_trainer, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(runner, "Trainer", lambda context, factory, loop: adam_trainer)

    def count_runs(**options):
        assert runner.run_jobs("toy", TASK, [OPTIMIZERS["adam"]], tmp_path, **options) == []
        return capsys.readouterr().err.count("toy adam")

    assert count_runs(seed_count=1) == 1
    assert count_runs() == 2
    assert count_runs() == 0
    assert count_runs(seed_count=2, force=True) == 2
    assert len(OPTIMIZERS["adam"].get_cache_entry(tmp_path, "toy").get_selected_runs()) == 2


def test_fit_modes_of_one_optimizer_share_a_trainer(adam_trainer, tmp_path, monkeypatch):
    loops = []
    monkeypatch.setattr(runner, "Trainer", lambda _, __, loop: loops.append(loop) or adam_trainer)
    specs = [OPTIMIZERS[name] for name in ("msl_adam", "tape", "early_stopping", "unknown_size")]
    assert runner.run_jobs("toy", TASK, specs, tmp_path, seed_count=1) == []
    assert loops == [None, "tape"]


def test_ablations_start_from_the_default_method():
    assert mslfun.MSLAdam().method == ablations.DEFAULT_METHOD
