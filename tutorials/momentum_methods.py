"""Textbook momentum methods on six small problems, compared with MSL at its defaults.

Gradient descent, heavy ball, Nesterov and Adam each need a step size per problem, from 0.001 to 2.
The values are those of a lecture whose slides run from "Polyak Momentum/Heavy Ball" through
"Nesterov Momentum/Acceleration" to "Adam"; they name no author or course. The slides do not define
their quadratic, quadratic loss or toy network, and give an initial point only for x², so this
script chooses those.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from matplotlib.axes import Axes

import mslfun
from mslfun import paper, plot, problems

RAMP = mslfun.Ramp()  # β = (t − 1) / (t + 2); mslfun.Ramp(cap=0.95) would limit it to 0.95


@attrs.frozen
class Example:
    loss_fn: Callable[[Any], tf.Tensor]
    initial_params: Any
    steps: int
    step_sizes: tuple[float, float, float, float]  # constant step, heavy ball, Nesterov, Adam
    variants: dict[str, mslfun.Method] = attrs.field(factory=dict)  # the lecture's other settings


def make_examples() -> dict[str, Example]:
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (100, 2)) * [2, 0.4]
    linear_targets, nonlinear_targets = x @ [1.0, -2.0], np.sin(2 * x[:, 0]) * x[:, 1]

    def compute_network_loss(weights: dict[str, tf.Tensor]) -> tf.Tensor:
        hidden = tf.tanh(x @ weights["hidden"] + weights["bias"])
        return problems.least_squares(weights["output"], hidden, nonlinear_targets)

    shapes = {"hidden": (2, 4), "bias": (4,), "output": (4,)}
    weights = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}

    def make_low_momentum_adam(size: float) -> dict[str, mslfun.Method]:
        return {f"Adam ({size}), β₁ = 0.25": paper.lecture_adam(size, beta=0.25)}

    larger_steps = {"constant (0.95)": paper.sgd(0.95), "Nesterov (0.6)": paper.nesterov(0.6)}
    return {
        "x²": Example(
            problems.square,
            np.array(1.0),
            100,
            (0.1, 0.1, 0.1, 0.1),
            make_low_momentum_adam(0.1) | make_low_momentum_adam(0.5) | larger_steps,
        ),
        "quadratic, κ = 10": Example(
            lambda point: problems.quadratic(point, kappa=10.0),
            np.array([3.0, 1.0]),
            150,
            (0.1, 0.1, 0.1, 0.1),
            make_low_momentum_adam(0.5),
        ),
        "least squares": Example(
            lambda w: problems.least_squares(w, x, linear_targets),
            np.zeros(2),
            200,
            (0.5, 0.5, 0.5, 0.5),
            make_low_momentum_adam(2.0),
        ),
        "Rosenbrock": Example(
            problems.rosenbrock, np.array([-1.2, 1.0]), 2000, (0.002, 0.001, 0.001, 0.25)
        ),
        "toy network": Example(compute_network_loss, weights, 1000, (0.75, 0.75, 0.5, 0.5)),
        "|x| + y²": Example(
            problems.kink,
            np.array([1 / 3, 0.5]),
            1000,
            (0.005, 0.005, 0.005, 0.001),
            {"Nesterov (0.001)": paper.nesterov(0.001)},
        ),
    }


def make_methods(example: Example) -> dict[str, mslfun.Method]:
    constant, heavy_ball, nesterov, adam = example.step_sizes
    return {
        f"constant ({constant})": paper.sgd(constant),
        f"heavy ball ({heavy_ball})": paper.heavy_ball(heavy_ball, RAMP),
        f"Nesterov ({nesterov})": paper.nesterov(nesterov, RAMP),
        f"Adam ({adam})": paper.lecture_adam(adam),
        # No hyperparameter depends on the problem.
        "MSL-C": paper.msl_c(),
        "MSL-Adam": paper.msl_adam(),
    }


def compute_losses(
    example: Example, selected: dict[str, mslfun.Method], steps: int
) -> dict[str, np.ndarray]:
    """Return the loss at each iterate. For Nesterov, `history.loss` is at the look-ahead point."""
    compute_path_losses = tf.function(functools.partial(tf.vectorized_map, example.loss_fn))
    curves = {}
    for name, method in selected.items():
        run = mslfun.minimize(
            method, example.loss_fn, example.initial_params, steps=steps, keep_path=True
        )
        # A stalled run ends early, so its last iterate is repeated.
        indices = np.minimum(np.arange(steps + 1), run.steps)
        path = tf.nest.map_structure(functools.partial(tf.gather, indices=indices), run.path)
        curves[name] = compute_path_losses(path).numpy()
    return curves


def plot_losses(ax: Axes, title: str, curves: dict[str, np.ndarray]) -> None:
    min_loss = 1e-14  # a logarithmic axis cannot show a loss of 0
    plot.curves({name: np.maximum(curve, min_loss / 10) for name, curve in curves.items()}, ax=ax)
    initial_loss = next(iter(curves.values()))[0]
    ax.set(title=title, ylim=(max(ax.get_ylim()[0], min_loss), 30 * initial_loss))
    plt.setp(ax.lines, linewidth=1.1)
    ax.legend(fontsize="small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="figures", dest="output_directory")
    parser.add_argument("--short", action="store_true", help="one problem, and fewer steps")
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)

    selected = dict(list(make_examples().items())[-1 if args.short else 0 :])
    figure, axes = plt.subplots(2, 3, figsize=(13, 8.5), layout="constrained")
    variants_figure, variants_axes = plt.subplots(1, 4, figsize=(14, 4), layout="constrained")
    unused_axes = iter(variants_axes)
    for (title, example), ax in zip(selected.items(), axes.flat, strict=False):
        steps = 20 if args.short else example.steps
        curves = compute_losses(example, make_methods(example) | example.variants, steps)
        plot_losses(ax, title, {name: curves[name] for name in make_methods(example)})
        if example.variants:
            constant = next(iter(curves))
            plot_losses(
                next(unused_axes), title, {n: curves[n] for n in [constant, *example.variants]}
            )
        print(f"\n{title}: the loss after {steps} steps")
        for name, curve in curves.items():
            print(f"  {name:28}{curve[-1]:9.1e}")
    figure.savefig(args.output_directory / "momentum-methods.png", dpi=80)
    variants_figure.savefig(args.output_directory / "momentum-methods-variants.png", dpi=80)


if __name__ == "__main__":
    main()
