"""Figures 1, 2, 4 and 5 of the MSL paper: logistic regression on separable data.

A hyperplane separates the two classes, so the same weights drive the loss of every batch to 0. A
stochastic line search assumes this interpolation property. The curvature tends to 0 with the loss,
so the step size can grow without bound.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from matplotlib.axes import Axes
from numpy.typing import NDArray

import mslfun
from mslfun import paper, plot, problems

ROW_COUNT, BATCH_SIZE = 800, 128
BATCHES_PER_EPOCH = ROW_COUNT / BATCH_SIZE  # the paper's n/b
STEP_SIZE_GRID = (1.0, 0.1, 0.05, 0.01)  # the paper's grid for constant step sizes

Curves = NDArray[np.float64]  # the training loss, of shape (runs, epochs + 1)


def compute_batch_loss(
    w: tf.Tensor, x: tf.Tensor, y: tf.Tensor, batch_indices: tf.Tensor, i: tf.Tensor
) -> tf.Tensor:
    return problems.logistic(w, tf.gather(x, batch_indices[i]), tf.gather(y, batch_indices[i]))


@functools.cache
def compile_run(
    method: mslfun.Method, steps: int, jit_compile: bool
) -> Callable[..., mslfun.Result]:
    """Compile one run per method. The data and the batch indices are its arguments."""
    return mslfun.compile_minimize(
        method,
        compute_batch_loss,
        steps=steps,
        batch=lambda i: i,
        keep_path=True,
        jit_compile=jit_compile,
    )


@attrs.define
class Experiment:
    """One data set, and runs on it that differ in the order of the batches."""

    margin: float
    epochs: int = 200
    run_count: int = 5
    jit_compile: bool = True
    cached_curves: dict[mslfun.Method, Curves] = attrs.field(factory=dict)

    def train(self, method: mslfun.Method, seed: int) -> tuple[mslfun.Result, NDArray[np.float64]]:
        """Return one run, and its loss on all training rows after each epoch."""
        x, y = (array[:ROW_COUNT] for array in problems.separable(margin=self.margin))
        batch_indices = problems.shuffled(ROW_COUNT, BATCH_SIZE, self.epochs, seed)
        run = compile_run(method, len(batch_indices), self.jit_compile)
        result = run(np.zeros(x.shape[1]), x, y, batch_indices)
        # A stalled run ends early, so its last iterate is repeated.
        steps = np.minimum(np.arange(self.epochs + 1) * (ROW_COUNT // BATCH_SIZE), result.steps)
        logits = np.asarray(result.path)[steps] @ x.T
        return result, np.logaddexp(0, -y * logits).mean(axis=1)

    def compute_curves(self, method: mslfun.Method) -> Curves:
        # A method is a frozen record, so it is hashable.
        if method not in self.cached_curves:
            self.cached_curves[method] = np.array(
                [self.train(method, i)[1] for i in range(self.run_count)]
            )
        return self.cached_curves[method]

    def sweep_search(
        self, make_method: Callable[..., mslfun.Method], argument: str, values: Sequence[float]
    ) -> list[Curves]:
        """Return the curves of a line search for each value of one argument."""
        return [
            self.compute_curves(make_method(BATCHES_PER_EPOCH, **{argument: x})) for x in values
        ]

    def tune_step_size(self, make_method: Callable[[float], mslfun.Method]) -> tuple[float, Curves]:
        """Return the step size of the grid with the lowest final loss, and its curves."""
        best = min(
            STEP_SIZE_GRID, key=lambda size: self.compute_curves(make_method(size))[:, -1].mean()
        )
        return best, self.compute_curves(make_method(best))


def format_axes(ax: Axes, title: str, ylabel: str) -> None:
    """Limit the y axis to 1e-12, because some losses reach 1e-200."""
    values = np.concatenate([line.get_ydata() for line in ax.lines])
    lowest, highest = np.nanmin(values), np.nanmax(values)
    ax.set(title=title, ylabel=ylabel, ylim=(max(lowest / 10, 1e-12), 3 * highest))
    ax.legend(fontsize="small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.17))


def plot_comparison(ax: Axes, title: str, curves: dict[str, Curves]) -> None:
    format_axes(plot.curves(curves, ax=ax, xlabel="epoch"), title, "training loss")
    print(f"\n{title}: final loss (mean, deviation), epochs to 1e-4, epochs with an increase")
    for name, rows in curves.items():
        (indices,) = np.nonzero(rows.mean(axis=0) < 1e-4)
        epochs = indices[0] if indices.size else "never"
        final, increase_fraction = rows[:, -1], np.mean(np.diff(rows) > 0)
        print(
            f"  {name:32}{final.mean():9.1e}{final.std():9.1e}{epochs:>7}{increase_fraction:6.0%}"
        )


def plot_sensitivity(
    ax: Axes,
    title: str,
    setting: str,
    values: Sequence[float],
    curves: dict[str, list[Curves]],
) -> None:
    """Plot the lowest training loss of each method against one hyperparameter."""
    lowest = {name: np.min(rows, axis=2) for name, rows in curves.items()}
    plot.sweep(values, lowest, ax=ax, xlabel=setting, logx=setting != "β")
    format_axes(ax, title, "lowest training loss")
    print(f"\n{title}: mean lowest loss\n  {setting:32}" + "".join(f"{v:9g}" for v in values))
    for name, rows in lowest.items():
        print(f"  {name:32}" + "".join(f"{loss:9.1e}" for loss in rows.mean(axis=1)))


def plot_figure_1(experiment: Experiment, axes: Sequence[Axes], betas: Sequence[float]) -> None:
    """A step size that ignores the momentum fails as β grows."""
    searches = {
        "MSL-SGDM-C": paper.msl_sgdm_c,
        "MSL-SGDM-R": paper.msl_sgdm_r,
        "SLS + Polyak momentum": paper.sls_polyak,
        "MSL-Adam": paper.msl_adam,
    }
    sweep_curves = {
        name: experiment.sweep_search(make_method, "beta", betas)
        for name, make_method in searches.items()
    }
    plot_sensitivity(axes[0], "1a: momentum", "β", betas, sweep_curves)
    polyak = zip(betas, sweep_curves["SLS + Polyak momentum"], strict=True)
    plot_comparison(
        axes[1], "1b: SLS + Polyak momentum", {f"β = {beta}": rows for beta, rows in polyak}
    )
    # η₀ bounds every step size of ALG-SMAG, but is only the first trial of MSL.
    initial_step_sizes = (0.1, 10.0, 1000.0)
    curves = {
        f"ALG-SMAG ({s:g})": experiment.compute_curves(paper.alg_smag(largest=s))
        for s in initial_step_sizes
    }
    msl = experiment.sweep_search(paper.msl_sgdm_c, "initial", initial_step_sizes)
    curves |= {f"MSL-SGDM-C ({s:g})": rows for s, rows in zip(initial_step_sizes, msl, strict=True)}
    plot_comparison(axes[2], "1c: η₀ in brackets", curves)


def plot_figure_2(experiment: Experiment, axes: Sequence[Axes]) -> None:
    """The correction halves β until ⟨g, d⟩ is positive."""
    history = experiment.train(paper.msl_sgdm_c(BATCHES_PER_EPOCH), seed=0)[0].history
    raw_slope, slope, beta = (x.numpy() for x in (history.raw_slope, history.slope, history.beta))
    panels = [
        ("2: before the correction", "sign of ⟨g, d⟩", np.sign(raw_slope), "linear"),
        ("2: the damped momentum", "β", beta, "linear"),
        ("2: after the correction", "⟨g, d⟩", slope, "log"),
    ]
    for ax, (title, label, values, scale) in zip(axes, panels, strict=True):
        ax.plot(values, ".", markersize=3, color=plot.COLOURS[0])
        ax.set(title=title, xlabel="step", ylabel=label, yscale=scale)
    axes[0].set_yticks([-1, 1])
    print(
        f"\n2: of {len(raw_slope)} steps, "
        f"{(raw_slope < 0).sum()} have ⟨g, d⟩ < 0 before the correction "
        f"and {(slope < 0).sum()} after it; the minimum β is {beta.min():.2g}; "
        f"{history.trials.numpy().mean():.2f} trials per step"
    )


def plot_figure_4(
    experiment: Experiment, axes: Sequence[Axes], step_sizes: Sequence[float]
) -> None:
    """Compare MSL-SGDM with its baselines, and vary the initial step size."""
    size, sgdm = experiment.tune_step_size(paper.sgdm)
    max_step_size, smag = experiment.tune_step_size(lambda size: paper.alg_smag(largest=size))
    curves = {
        "MSL-SGDM-C": experiment.compute_curves(paper.msl_sgdm_c(BATCHES_PER_EPOCH)),
        "MSL-SGDM-R": experiment.compute_curves(paper.msl_sgdm_r(BATCHES_PER_EPOCH)),
        "SLS": experiment.compute_curves(paper.sls(BATCHES_PER_EPOCH)),
        "SLS-SGDM": experiment.compute_curves(paper.sls_sgdm(BATCHES_PER_EPOCH)),
        f"SGDM ({size:g})": sgdm,
        f"ALG-SMAG ({max_step_size:g})": smag,
    }
    plot_comparison(axes[0], "4a: SGDM and its baselines", curves)
    constant = [experiment.compute_curves(paper.sgdm(size)) for size in step_sizes]
    panels = [("4b", "MSL-SGDM-C", paper.msl_sgdm_c), ("4c", "MSL-SGDM-R", paper.msl_sgdm_r)]
    for ax, (number, name, make_method) in zip(axes[1:], panels, strict=True):
        msl = experiment.sweep_search(make_method, "initial", step_sizes)
        sweep_curves = {name: msl, "SGDM": constant}
        plot_sensitivity(
            ax, f"{number}: {name} and SGDM", "first trial or step size", step_sizes, sweep_curves
        )


def plot_figure_5(
    experiment: Experiment, axes: Sequence[Axes], step_sizes: Sequence[float]
) -> None:
    """Compare MSL-Adam with its baselines, and vary the initial step size."""
    curves = {
        "MSL-Adam": experiment.compute_curves(paper.msl_adam(BATCHES_PER_EPOCH)),
        "SLS-Adam": experiment.compute_curves(paper.sls_adam(BATCHES_PER_EPOCH)),
        "SLS-Amsgrad": experiment.compute_curves(paper.sls_amsgrad(BATCHES_PER_EPOCH)),
        "SLS-Adagrad": experiment.compute_curves(paper.sls_adagrad(BATCHES_PER_EPOCH)),
    }
    constants = {"Adam": paper.adam, "Adagrad": paper.adagrad, "AdaBound": paper.adabound}
    for name, make_method in constants.items():
        size, rows = experiment.tune_step_size(make_method)
        curves[f"{name} ({size:g})"] = rows
    plot_comparison(axes[0], "5a: Adam and its baselines", curves)
    msl = {"MSL-Adam": experiment.sweep_search(paper.msl_adam, "initial", step_sizes)}
    adam = {"Adam": [experiment.compute_curves(paper.adam(s)) for s in step_sizes]}
    sls = {"SLS-Adam": experiment.sweep_search(paper.sls_adam, "initial", step_sizes)}
    plot_sensitivity(
        axes[1], "5b: MSL-Adam and Adam", "first trial or step size", step_sizes, msl | adam
    )
    plot_sensitivity(axes[2], "5c: MSL-Adam and SLS-Adam", "first trial", step_sizes, msl | sls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="figures", dest="output_directory")
    parser.add_argument("--short", action="store_true", help="fewer epochs, runs and settings")
    parser.add_argument("--margins", type=float, nargs="+", default=[0.05], help="between 0 and 1")
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    betas = [0.5, 0.9] if args.short else [0.1, 0.5, 0.7, 0.9, 0.95, 0.99]
    step_sizes = [0.1, 1.0] if args.short else [0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0]
    for margin in args.margins:
        print(f"\n=== margin {margin} ===")
        experiment = (
            Experiment(margin, epochs=3, run_count=2, jit_compile=False)
            if args.short
            else Experiment(margin)
        )
        figures = {n: plt.subplots(1, 3, figsize=(13, 4.5), layout="constrained") for n in "1245"}
        plot_figure_1(experiment, figures["1"][1], betas)
        plot_figure_2(experiment, figures["2"][1])
        plot_figure_4(experiment, figures["4"][1], step_sizes)
        plot_figure_5(experiment, figures["5"][1], step_sizes)
        for number, (figure, _) in figures.items():
            figure.savefig(args.output_directory / f"logistic-{margin}-figure{number}.png", dpi=80)
            plt.close(figure)


if __name__ == "__main__":
    main()
