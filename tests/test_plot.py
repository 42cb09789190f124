"""The artists that `mslfun.plot` adds to the axes."""

import runpy
import sys

import attrs
import keras
import numpy as np
import pytest

import mslfun
from mslfun import paper, plot, problems

pyplot = pytest.importorskip("matplotlib.pyplot")
pytestmark = pytest.mark.usefixtures("close_figures")


@pytest.fixture(scope="module")
def result():
    start = np.array([48.0, -28.0])
    return mslfun.minimize(paper.msl_c(c=0.1), problems.quadratic, start, steps=20, keep_path=True)


@pytest.fixture
def history():
    history = keras.callbacks.History()
    history.history = {
        "loss": [3.0, 2.0, 1.0],
        "step_size": [0.1, 0.2, 0.3],
        "trials": [5, 1, 2],
        "repairs": [0, 4, 0],
    }
    return history


def get_band_edges(ax, x):
    """Return the lower and upper edge of the first band at `x`."""
    points = ax.collections[0].get_paths()[0].vertices
    return sorted(set(points[points[:, 0] == x, 1]))


@pytest.mark.parametrize(
    "select", [lambda run: run, lambda run: run.history], ids=["all", "history"]
)
def test_curves_count_steps_from_0_and_epochs_from_1(select, result, history):
    ax = plot.curves(select(result))
    np.testing.assert_array_equal(ax.lines[0].get_data(), [range(20), result.history.loss])
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_yscale()) == ("step", "loss", "log")
    ax = plot.curves(select(history), "step_size", log=False)
    np.testing.assert_array_equal(ax.lines[0].get_data(), [[1, 2, 3], [0.1, 0.2, 0.3]])
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_yscale()) == ("epoch", "step size", "linear")


def test_history_without_a_loss_key_is_one_run():
    (line,) = plot.curves({"g_loss": [3.0, 2.0], "d_loss": [1.0, 1.0]}, "g_loss").lines
    np.testing.assert_array_equal(line.get_data(), [[1, 2], [3, 2]])


def test_curves_differ_in_colour_and_line_style_across_calls(result):
    _, existing = pyplot.subplots()
    plot.curves({"a": result, "b": [1, 2]}, ax=existing)
    assert plot.curves({"c": result}, ax=existing) is existing
    assert [text.get_text() for text in existing.get_legend().get_texts()] == ["a", "b", "c"]
    assert len({line.get_color() for line in existing.lines}) == 3
    assert len({line.get_linestyle() for line in existing.lines}) == 3


def test_repetitions_give_mean_and_band_up_to_shortest(history):
    ax = plot.curves([history, {"loss": [5.0, 2.0]}], log=False)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), [4, 2])
    assert get_band_edges(ax, 1) == [3, 5]


def test_band_is_positive_on_logarithmic_axis():
    rows = np.array([[1e-3], [1e-3], [3.0]])
    assert get_band_edges(plot.curves(rows), 0)[0] == 1e-3
    assert get_band_edges(plot.curves(rows, log=False), 0)[0] < 0


@pytest.mark.filterwarnings("error")
def test_nonfinite_loss_ends_curve():
    ax = plot.curves([[1.0, 1e200, np.inf], [1.0, 1.0, 1.0]])
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), [1, 5e199, np.nan])


def test_paths_are_drawn_over_contours(result):
    ax = plot.paths(problems.quadratic, {"run": result, "line": [[0, 0], [60, 1]]})
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), result.path)
    assert ax.get_xlim()[0] < 0 and ax.get_xlim()[1] > 60
    contours = ax.collections[0]
    points = contours.get_paths()[-1].vertices
    np.testing.assert_allclose(problems.quadratic(points), contours.levels[-1], rtol=1e-3)


def test_path_accepts_nest_of_two_scalars():
    run = mslfun.minimize(paper.sgd(0.25), problems.kink, [1.0, 2.0], steps=1, keep_path=True)
    ax = plot.paths(problems.kink, run, limits=((-1, 2), (-3, 3)))
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[1, 2], [0.75, 1]])
    assert ax.get_ylim() == (-3, 3)


def test_sweep_accepts_numbers_runs_and_repetitions(result, history):
    scores = {"repeats": [[1, 3], [history, history]], "runs": [result, history], "plain": (7, 8)}
    ax = plot.sweep([0.1, 10], scores, xlabel="rate")
    expected = [[2, 1], [result.history.loss[-1], 1], [7, 8]]
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines], expected)
    assert get_band_edges(ax, 0.1) == [1, 3]
    assert (ax.get_xlabel(), ax.get_xscale()) == ("rate", "log")


def test_diagnostics_accumulate_trials_and_repairs(result, history):
    size, trials, repairs = (ax.lines[0].get_ydata() for ax in plot.diagnostics(result))
    np.testing.assert_array_equal(size, result.history.step_size)
    assert trials[-1] == result.history.trials.numpy().sum()
    assert repairs[-1] == result.history.repaired.numpy().sum() > 0
    _, existing = pyplot.subplots(1, 3)
    assert plot.diagnostics({"fit": history}, axes=existing) is existing
    assert [list(ax.lines[0].get_ydata()) for ax in existing[1:]] == [[5, 6, 8], [0, 4, 4]]


def test_invalid_arguments_raise(result):
    result_without_path = attrs.evolve(result, path=None)
    for draw, message in [
        (lambda: plot.diagnostics({"loss": [1.0]}), "SearchLogger"),
        (lambda: plot.curves(result, "accuracy"), "step_size.*Received: field='accuracy'"),
        (lambda: plot.paths(problems.kink, result_without_path), "keep_path=True"),
        (lambda: plot.paths(problems.kink, np.ones((4, 3))), r"shape` must be \(steps, 2\)"),
        (lambda: plot.sweep([1, 2], {"short": [1]}), "'short'.* must be of length 2"),
        (lambda: plot.diagnostics(result, axes=[]), "three axes"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw()


def test_matplotlib_is_imported_only_to_draw(monkeypatch):
    for name in [name for name in sys.modules if name.split(".")[0] == "matplotlib"]:
        monkeypatch.setitem(sys.modules, name, None)
    module = runpy.run_path(plot.__file__)
    with pytest.raises(ImportError, match=r"needs matplotlib.*extra `plot`"):
        module["curves"]([1.0])
