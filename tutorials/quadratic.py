"""Figure 3 of the MSL paper: momentum on an ill-conditioned quadratic.

f(x, y) = ½(x − 1)² + ½κ(y + 1)², from (48, −28). With κ = 100 the curvature in y is 100 times that
in x, so a step size that is stable in y makes little progress in x. Momentum accelerates x, but
makes y oscillate. The methods differ in how they choose the step size.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

import mslfun
from mslfun import paper, plot, problems

INITIAL_POINT = np.array([48.0, -28.0])  # a NumPy array, so the runs are in float64
TARGET_LOSS = 1e-6
OPTIMAL_BETA = (9 / 11) ** 2  # optimal heavy ball's, at κ = 100


def make_methods(kappa: float, beta: float, c: float) -> dict[str, mslfun.Method]:
    """Optimal heavy ball needs κ, ALG-HB and ALG-MAG need the minimum loss, and MSL neither."""
    return {
        "optimal heavy ball": paper.optimal_heavy_ball(kappa),
        "ALG-HB": paper.alg_hb(beta),
        "ALG-MAG": paper.alg_mag(beta),
        "MSL-C": paper.msl_c(beta=beta, c=c),
        "MSL-R": paper.msl_r(beta=beta, c=c),
    }


def run_methods(
    steps: int, kappa: float = 100.0, beta: float = 0.9, c: float = 0.5
) -> dict[str, mslfun.Result]:
    def loss_fn(point: tf.Tensor) -> tf.Tensor:
        return problems.quadratic(point, kappa)

    return {
        name: mslfun.minimize(
            method, loss_fn, INITIAL_POINT, steps=steps, tolerance=1e-7, keep_path=True
        )
        for name, method in make_methods(kappa, beta, c).items()
    }


def count_steps_to_target(result: mslfun.Result) -> float:
    """Return the first step with a loss below `TARGET_LOSS`, or infinity if there is none."""
    (indices,) = np.nonzero(result.history.loss.numpy() < TARGET_LOSS)
    return indices[0] if indices.size else np.inf


def compute_y_variation(result: mslfun.Result) -> float:
    """Return the sum of |Δy| over the steps. It is 27 if y does not oscillate."""
    return np.abs(np.diff(np.asarray(result.path)[:, 1])).sum()


def plot_figure_3(steps: int, output_directory: Path) -> None:
    """The paper gives neither β nor c for this figure, so it is drawn for two values of c.

    With c = 0.5, a step on a quadratic never passes the minimum along its direction. The next d is
    then always a descent direction, so no repair runs and MSL-C equals MSL-R. They differ at 0.1.
    """
    figure, axes_grid = plt.subplots(2, 3, figsize=(12, 6.5), layout="constrained")
    all_runs: dict[str, mslfun.Result] = {}
    for c, (loss_ax, x_ax, y_ax) in zip((0.5, 0.1), axes_grid, strict=True):
        runs = run_methods(steps, c=c)
        plot.curves(runs, ax=loss_ax).set(
            xlim=(0, 200), ylim=(1e-8, 1e6), title=f"β = 0.9, c = {c}"
        )
        for i, ax in enumerate((x_ax, y_ax)):
            coordinates = {name: np.asarray(run.path)[:51, i] for name, run in runs.items()}
            plot.curves(coordinates, ax=ax, log=False).legend().remove()
        x_ax.set(ylabel="x", title="low curvature: optimum x = 1")
        y_ax.set(ylabel="y", title="high curvature: optimum y = −1", ylim=(-35, 35))
        all_runs |= {
            f"{name}, c = {c}" if "MSL" in name else name: run for name, run in runs.items()
        }
        print(f"\nβ = 0.9, c = {c}: steps to f < {TARGET_LOSS}, total variation of y, repairs")
        for name, run in runs.items():
            repair_count = run.history.repaired.numpy().sum()
            step_count, variation = count_steps_to_target(run), compute_y_variation(run)
            print(f"  {name:20}{step_count:6.0f}{variation:8.0f}{repair_count:6}")
    figure.savefig(output_directory / "quadratic-curves.png", dpi=80)

    figure, axes = plt.subplot_mosaic("abde;acfg", figsize=(13, 6), layout="constrained")
    for (name, run), ax in zip(all_runs.items(), map(axes.__getitem__, "abcdefg"), strict=True):
        y_limit = 110 if name == "optimal heavy ball" else 32
        plot.paths(problems.quadratic, run, ax=ax, limits=((-30, 55), (-y_limit, y_limit)))
        ax.set_title(name)
    figure.savefig(output_directory / "quadratic-paths.png", dpi=80)


def plot_sweeps(steps: int, stride: int, output_directory: Path) -> None:
    """Vary κ, β and c one at a time, to show whether the ranking of the methods changes."""
    grids = {
        "kappa": ("κ", [3.0, 10.0, 30.0, 100.0, 300.0, 1000.0, 3000.0]),
        "beta": ("β", [0.1, 0.3, 0.5, OPTIMAL_BETA, 0.81, 0.9, 0.95]),
        "c": ("c", [0.01, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9]),
    }
    figure, axes_grid = plt.subplots(2, 3, figsize=(12, 6.5), layout="constrained")
    # The top row fixes c = 0.5 and the bottom row c = 0.1. In the sweep of c, the rows fix β.
    for row, c, beta in zip(axes_grid, (0.5, 0.1), (0.9, OPTIMAL_BETA), strict=True):
        for ax, (field, (symbol, values)) in zip(row, grids.items(), strict=True):
            values = values[::stride]
            fixed_argument = {"beta": beta} if field == "c" else {"c": c}
            results = [run_methods(steps, **fixed_argument, **{field: value}) for value in values]
            step_counts = {
                name: [count_steps_to_target(runs[name]) for runs in results] for name in results[0]
            }
            plot.sweep(values, step_counts, ax=ax, xlabel=symbol, logx=field == "kappa")
            fixed = {"kappa": 100, "beta": 0.9} | fixed_argument
            title = ", ".join(f"{grids[k][0]} = {v:.4g}" for k, v in fixed.items() if k != field)
            ax.set(ylabel=f"steps to f < {TARGET_LOSS}", title=title)
            if ax is not axes_grid[0, 0]:
                ax.legend().remove()
            print(f"\n{title}\n  {symbol:20}" + "".join(f"{value:8.4g}" for value in values))
            for name, counts in step_counts.items():
                print(f"  {name:20}" + "".join(f"{count:8.0f}" for count in counts))
    figure.savefig(output_directory / "quadratic-sweeps.png", dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="figures", dest="output_directory")
    parser.add_argument("--short", action="store_true", help="fewer steps and settings")
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    steps = 200 if args.short else 5000
    plot_figure_3(steps, args.output_directory)
    plot_sweeps(steps, 6 if args.short else 1, args.output_directory)


if __name__ == "__main__":
    main()
