"""Networks that solve two ODEs on [−1, 1], scored by the RMSE against the exact solution."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops
from numpy.typing import NDArray

from benchmarks.quality.data import Split
from benchmarks.quality.task import Task, Tensor

_POINT_COUNT = 64


class DifferentiatedNetwork(layers.Layer):
    """A tanh network of one input. Its three outputs are u, u' and u''."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.kernels = [self.add_weight(shape, "glorot_uniform") for shape in pairwise(widths)]
        self.biases = [self.add_weight((width,), "zeros") for width in widths[1:]]

    def call(self, x: Tensor) -> Tensor:
        u, du, ddu = x, ops.ones_like(x), ops.zeros_like(x)
        for index, (kernel, bias) in enumerate(zip(self.kernels, self.biases, strict=True)):
            if index:
                u = ops.tanh(u)
                du, ddu = (1 - u**2) * du, (1 - u**2) * (ddu - 2 * u * du**2)
            u, du, ddu = (ops.matmul(a, kernel) for a in (u, du, ddu))
            u = u + bias
        return ops.concatenate([u, du, ddu], 1)


def compute_poisson_loss(points: Tensor, u: Tensor) -> Tensor:
    """−u'' = π² sin πx, with u = 0 on the boundary.

    The columns of `points` are x and its boundary weight; those of `u` are u, u' and u''.
    """
    residual = u[:, 2] + np.pi**2 * ops.sin(np.pi * points[:, 0])
    return residual**2 + points[:, 1] * u[:, 0] ** 2


def compute_oscillator_loss(points: Tensor, u: Tensor) -> Tensor:
    """u'' + u' + 16.25·u = 0, with u = 1 and u' = −½ at x = −1."""
    initial_weight = points[:, 1] * ops.cast(points[:, 0] < 0, "float32")
    # The solution has frequency 4 and decay rate ½, so 4² + ½² and 4² scale the terms to order 1.
    residual = (u[:, 2] + u[:, 1]) / 16.25 + u[:, 0]
    return residual**2 + initial_weight * ((u[:, 0] - 1) ** 2 + (u[:, 1] + 0.5) ** 2 / 16)


def _create_collocation_points() -> Split:
    x = np.linspace(-1, 1, _POINT_COUNT, dtype="float32")[:, None]
    # With this weight, the two end points count as much as the mean residual.
    points = np.concatenate([x, (np.abs(x) == 1) * np.float32(_POINT_COUNT / 2)], 1)
    return Split((x, points), (x, points))


def _create_error_metric(solution: Callable[[NDArray], NDArray]) -> Callable[[keras.Model], float]:
    def compute_rmse(model: keras.Model) -> float:
        x = np.linspace(-1, 1, 501, dtype="float32")
        return float(np.sqrt(np.mean((np.array(model(x[:, None]))[:, 0] - solution(x)) ** 2)))

    return compute_rmse


def create_tasks(data_directory: Path) -> dict[str, Task]:
    def create_model_factory(*widths: int) -> Callable[[], keras.Model]:
        return lambda: keras.Sequential([keras.Input((1,)), DifferentiatedNetwork(*widths)])

    sine_error = _create_error_metric(lambda x: np.sin(np.pi * x))
    oscillator_error = _create_error_metric(lambda x: np.exp(-(x + 1) / 2) * np.cos(4 * (x + 1)))
    return {
        "poisson": Task(
            _create_collocation_points,
            create_model_factory(1, 32, 32, 1),
            compute_poisson_loss,
            batch_size=_POINT_COUNT,
            step_count=3000,
            metric="error",
            compute_score=sine_error,
            noisy=True,
        ),
        "oscillator": Task(
            _create_collocation_points,
            create_model_factory(1, 24, 24, 24, 1),
            compute_oscillator_loss,
            batch_size=_POINT_COUNT,
            step_count=3000,
            metric="error",
            compute_score=oscillator_error,
            noisy=True,
            held_out=True,
        ),
    }
