"""Plots of runs. A run is a `Result`, a Keras `History`, or the `history` of either."""

from __future__ import annotations  # matplotlib is optional, so `Axes` must not be evaluated

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, NDArray

from mslfun._tree_utils import flatten_with_paths
from mslfun._validation import make_value_error
from mslfun.extend.types import Info
from mslfun.minimization import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Run = Any

# Okabe and Ito's palette without its yellow. Line styles and markers also distinguish the curves.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
_KERAS_LOG_KEYS = {"repaired": "repairs", "skipped": "skips"}
_AXIS_LABELS = _KERAS_LOG_KEYS | {"step_size": "step size"}


def style(index: int) -> dict[str, Any]:
    """Return the line style of a curve.

    Args:
        index: the index of the curve on its axes.
    Returns: Keyword arguments for `Axes.plot`.
    >>> mslfun.plot.style(0)
    {'color': '#0072B2', 'linestyle': '-'}
    """
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}


def _create_axes(column_count: int = 1, figsize: tuple[float, float] | None = None) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("mslfun.plot needs matplotlib: install the extra `plot`.") from error
    return pyplot.subplots(1, column_count, figsize=figsize, layout="constrained")[1]


def _is_run(value: Any) -> bool:
    return isinstance(value, Info | Mapping) or hasattr(value, "history")


def _get_series(run: Run, field: str) -> tuple[NDArray[np.float64], str]:
    """Return one field of a run, or a plain sequence, and the unit of its index."""
    if not _is_run(run):
        return np.asarray(run, float), "step"
    log: Any = getattr(run, "history", run)
    log, unit = (flatten_with_paths(log), "step") if isinstance(log, Info) else (log, "epoch")
    if (key := _KERAS_LOG_KEYS.get(field, field) if unit == "epoch" else field) not in log:
        hint = " (mslfun.SearchLogger() logs more)" if unit == "epoch" else ""
        raise make_value_error("plot", "field", f"one of {sorted(log)}{hint}", field)
    return np.asarray(log[key], np.float64), unit


def _label_runs(runs: Any, field: str = "loss") -> Mapping[str | None, Any]:
    """A dict maps labels to runs, unless it is the `history` of one Keras run."""
    return runs if isinstance(runs, Mapping) and not {"loss", field} & {*runs} else {None: runs}


def _plot_mean(ax: Axes, x: ArrayLike, rows: NDArray[np.float64], log: bool, **line: Any) -> None:
    """Plot the mean of `rows`, with a band of one standard deviation if there are several."""
    rows, line = np.where(np.isfinite(rows), rows, np.nan), line | style(len(ax.lines))
    with np.errstate(over="ignore"):
        mean, deviation = rows.mean(axis=0), rows.std(axis=0)
    ax.plot(x, mean, **line)
    if len(rows) > 1:  # a logarithmic axis cannot show 0, so the band ends at the lowest row
        low = np.maximum(mean - deviation, rows.min(axis=0)) if log else mean - deviation
        ax.fill_between(x, low, mean + deviation, color=line["color"], alpha=0.2, linewidth=0)


def _format_axes(ax: Axes, log: bool, has_legend: bool, **properties: Any) -> Axes:
    ax.set(**properties)
    ax.grid(alpha=0.25)
    if log:
        ax.set_yscale("log", nonpositive="mask")
    if has_legend:
        ax.legend(fontsize="small")
    return ax


def curves(
    runs: Any,
    field: str = "loss",
    *,
    ax: Axes | None = None,
    log: bool = True,
    xlabel: str | None = None,
) -> Axes:
    """Plot a field against the step or epoch. Repetitions give a mean and standard deviation.

    Args:
        runs: a run, a sequence of numbers or a list of repetitions; or a dict of those by label.
        field: a field of `Info`, or a key of the Keras logs.
        ax: the axes to draw on, or None for new ones.
        log: whether the y axis is logarithmic.
        xlabel: the label of the x axis. The default is "step" or "epoch".
    Returns: The axes.
    >>> len(mslfun.plot.curves({"fast": [1.0, 0.1], "slow": [1.0, 0.5]}).lines)
    2
    """
    ax, labelled, unit = ax or _create_axes(), _label_runs(runs, field), "step"
    for label, run in labelled.items():
        is_repeated = not _is_run(run) and len(run) and (_is_run(run[0]) or np.ndim(run[0]))
        series = [_get_series(x, field) for x in (run if is_repeated else [run])]
        length, unit = min(len(row) for row, _ in series), series[0][1]
        x = np.arange(length) + (unit == "epoch")  # Keras counts epochs from 1
        _plot_mean(ax, x, np.stack([row[:length] for row, _ in series]), log, label=label)
    ax.locator_params(axis="x", integer=True)
    ylabel = _AXIS_LABELS.get(field, field)
    return _format_axes(ax, log, None not in labelled, xlabel=xlabel or unit, ylabel=ylabel)


def _get_path(run: Any) -> NDArray[np.floating]:
    if isinstance(run, Result):
        if run.path is None:
            raise ValueError("The run has no path: call `minimize` with keep_path=True.")
        run = np.hstack([np.reshape(x, (run.steps + 1, -1)) for x in tf.nest.flatten(run.path)])
    if (path := np.asarray(run)).shape[1:] != (2,):
        raise make_value_error("paths", "path.shape", "(steps, 2)", path.shape)
    return path if path.dtype == np.float32 else path.astype(float)


def paths(
    loss_fn: Callable[[tf.Tensor], tf.Tensor],
    runs: Any,
    *,
    ax: Axes | None = None,
    limits: tuple[tuple[float, float], tuple[float, float]] | None = None,
) -> Axes:
    """Plot the iterates of 2-D runs over the contours of their loss.

    Args:
        loss_fn: maps one point, of shape (2,), to the loss.
        runs: a `Result` with a path or an array of shape (steps, 2); or a dict of those by label.
        ax: the axes to draw on, or None for new ones.
        limits: the ranges of x and y. The default covers every path.
    Returns: The axes.
    >>> len(mslfun.plot.paths(mslfun.problems.rosenbrock, [[0.0, 0.0], [1.0, 1.0]]).lines)
    1
    """
    labelled = {label: _get_path(run) for label, run in _label_runs(runs).items()}
    points = np.concatenate(list(labelled.values()))
    if limits is None:
        points = points[np.isfinite(points).all(axis=1)]
        margin = np.where(np.ptp(points, axis=0) > 0, 0.08 * np.ptp(points, axis=0), 1)
        (x0, y0), (x1, y1) = points.min(axis=0) - margin, points.max(axis=0) + margin
        limits = (x0, x1), (y0, y1)
    grid = np.stack(np.meshgrid(*(np.linspace(*span, 120) for span in limits)), axis=-1)
    evaluate = tf.function(functools.partial(tf.vectorized_map, loss_fn, warn=False))
    losses = np.reshape(evaluate(grid.reshape(-1, 2).astype(points.dtype)), grid.shape[:2])
    # Quantiles space the contours evenly over the axes, at any steepness of the loss.
    levels = np.unique(np.nanquantile(losses, np.linspace(0.04, 0.98, 12) ** 2))
    ax = ax or _create_axes()
    ax.contour(grid[..., 0], grid[..., 1], losses, levels, colors="0.75", linewidths=0.7)
    for index, (label, path) in enumerate(labelled.items()):
        ax.plot(*path.T, label=label, linewidth=1.2, marker=".", markersize=3, **style(index))
    ax.set(xlim=limits[0], ylim=limits[1], xlabel="x", ylabel="y")
    if None not in labelled:
        ax.legend(fontsize="small")
    return ax


def _get_scores(entry: Any) -> Any:
    if isinstance(entry, list | tuple):
        return [_get_scores(x) for x in entry]
    return _get_series(entry, "loss")[0][-1] if _is_run(entry) else entry


def sweep(
    values: Sequence[float],
    scores: Mapping[str, ArrayLike],
    *,
    ax: Axes | None = None,
    xlabel: str = "setting",
    ylabel: str = "loss",
    logx: bool = True,
    log: bool = True,
) -> Axes:
    """Plot scores against a hyperparameter. Repetitions give a mean and standard deviation.

    Args:
        values: the values of the hyperparameter.
        scores: for each label and value, a number, a run (its final loss) or a list of repetitions.
        ax: the axes to draw on, or None for new ones.
        xlabel: the label of the x axis.
        ylabel: the label of the y axis.
        logx: whether the x axis is logarithmic.
        log: whether the y axis is logarithmic.
    Returns: The axes.
    >>> mslfun.plot.sweep([0.01, 0.1], {"Adam": [0.3, 0.2]}, xlabel="rate").get_xlabel()
    'rate'
    """
    ax, count = ax or _create_axes(), len(values)
    for label, entries in scores.items():
        if (table := np.asarray(_get_scores(entries), float)).shape[:1] != (count,):
            raise make_value_error("sweep", f"scores[{label!r}]", f"of length {count}", entries)
        line = {"label": label, "marker": "os^DvPX"[len(ax.lines) % 7], "markersize": 4}
        _plot_mean(ax, values, table.reshape(count, -1).T, log, **line)
    xscale = "log" if logx else "linear"
    return _format_axes(ax, log, True, xscale=xscale, xlabel=xlabel, ylabel=ylabel)


def diagnostics(runs: Any, *, axes: Sequence[Axes] | None = None) -> Sequence[Axes]:
    """Plot the step size, and the cumulative numbers of trials and repairs.

    Args:
        runs: a run, or a dict of runs by label. A Keras run needs `mslfun.SearchLogger()`.
        axes: three axes to draw on, or None for new ones.
    Returns: The three axes.
    >>> result = mslfun.minimize(mslfun.paper.sls(), tf.square, 3.0, steps=2)
    >>> [ax.get_ylabel() for ax in mslfun.plot.diagnostics(result)]
    ['step size', 'cumulative trials', 'cumulative repairs']
    """
    if len(axes := _create_axes(3, (11, 3.2)) if axes is None else axes) != 3:
        raise make_value_error("diagnostics", "axes", "three axes", axes)
    curves(runs, "step_size", ax=axes[0])
    for ax, field, name in (axes[1], "trials", "trials"), (axes[2], "repaired", "repairs"):
        for label, run in _label_runs(runs).items():
            counts, unit = _get_series(run, field)
            x = np.arange(len(counts)) + (unit == "epoch")
            ax.plot(x, np.cumsum(counts), label=label, **style(len(ax.lines)))
            _format_axes(ax, False, False, xlabel=unit, ylabel=f"cumulative {name}")
        ax.locator_params(integer=True)
    return axes
