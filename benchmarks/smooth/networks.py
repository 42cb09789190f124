"""Tanh networks on the square [−1, 1]², fitted to a function or to an equation that it solves."""

import itertools
from collections.abc import Callable
from types import ModuleType

import attrs
import numpy as np
from numpy.typing import NDArray

from mslfun._tree_utils import Nest

_DIFFERENCE_STEP = 1e-3  # gives each equation's right-hand side to about 1e-9


@attrs.frozen
class Network:
    """`equation(u, u_x, u_y, u_xx, u_yy)` is the left-hand side; None fits `solution`."""

    widths: tuple[int, ...]
    point_count: int
    solution: Callable[[NDArray, NDArray], NDArray]
    equation: Callable[..., Nest] | None = None
    is_held_out: bool = False  # not run while the method was designed

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise((2, *self.widths, 1)))

    def init_params(self, seed: int) -> NDArray:
        rng = np.random.default_rng(seed)
        kernels = [rng.normal(0, (2 / (a + b)) ** 0.5, (a, b)) for a, b in self.shapes]
        return np.concatenate([np.append(kernel, 0 * kernel[0]) for kernel in kernels])

    def _split_layers(self, xp: ModuleType, x: Nest) -> list[tuple[Nest, Nest]]:
        ends = np.cumsum([size for a, b in self.shapes for size in (a * b, b)])
        parts = xp.split(x, ends[:-1])
        rows = zip(parts[::2], parts[1::2], self.shapes, strict=True)
        return [(xp.reshape(kernel, shape), bias) for kernel, bias, shape in rows]

    def _predict(self, xp: ModuleType, layers: list[tuple[Nest, Nest]], u: Nest) -> Nest:
        for kernel, bias in layers[:-1]:
            u = xp.tanh(u @ kernel + bias)
        return u @ layers[-1][0] + layers[-1][1]

    def _predict_derivatives(
        self, xp: ModuleType, layers: list[tuple[Nest, Nest]], u: Nest
    ) -> list[Nest]:
        """Return the arguments of `equation`, by forward-mode differentiation."""
        first, second = [np.eye(2)[:1], np.eye(2)[1:]], [np.zeros((1, 2))] * 2
        for kernel, bias in layers[:-1]:
            u, first = xp.tanh(u @ kernel + bias), [d @ kernel for d in first]
            slope = 1 - u * u
            pairs = zip(first, second, strict=True)
            second = [slope * (dd @ kernel - 2 * u * d * d) for d, dd in pairs]
            first = [slope * d for d in first]
        kernel, bias = layers[-1]
        return [u @ kernel + bias, *(d @ kernel for d in first + second)]

    def _evaluate_solution(self, points: NDArray) -> NDArray:
        return self.solution(points[:, :1], points[:, 1:])

    def _differentiate_solution(self, points: NDArray) -> list[NDArray]:
        samples = [
            [self._evaluate_solution(points + k * _DIFFERENCE_STEP * e) for k in range(-2, 3)]
            for e in np.eye(2)
        ]
        stencils = (
            np.array([1, -8, 0, 8, -1]) / _DIFFERENCE_STEP,
            np.array([-1, 16, -30, 16, -1]) / _DIFFERENCE_STEP**2,
        )
        return [
            self._evaluate_solution(points),
            *(np.tensordot(w / 12, u, 1) for w in stencils for u in samples),
        ]

    def compute_loss(self, xp: ModuleType, x: Nest) -> Nest:
        interior = np.random.default_rng(0).uniform(-1, 1, (self.point_count, 2))
        side = np.c_[np.linspace(-1, 1, 32, endpoint=False), np.ones(32)]
        boundary = np.concatenate([side, -side, side[:, ::-1] * [1, -1], side[:, ::-1] * [-1, 1]])
        layers = self._split_layers(xp, x)
        labeled = np.concatenate([interior, boundary]) if self.equation is None else boundary
        loss = xp.mean((self._predict(xp, layers, labeled) - self._evaluate_solution(labeled)) ** 2)
        if self.equation is None:
            return loss
        right = self.equation(*self._differentiate_solution(interior))
        left = self.equation(*self._predict_derivatives(xp, layers, interior))
        return loss + xp.mean((left - right) ** 2) / np.mean(right**2)

    def compute_error(self, x: NDArray) -> float:
        """Return the relative L2 error on a held-out grid."""
        grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 41)] * 2), -1).reshape(-1, 2)
        residuals = self._predict(np, self._split_layers(np, x), grid) - self._evaluate_solution(
            grid
        )
        return float(np.linalg.norm(residuals) / np.linalg.norm(self._evaluate_solution(grid)))


NETWORKS = {
    "poisson": Network(
        (16, 16, 16),
        500,
        lambda x, y: np.sin(np.pi * x) * np.sin(np.pi * y),
        lambda u, u_x, u_y, u_xx, u_yy: u_xx + u_yy,
    ),
    "bump": Network(
        (64, 64), 1000, lambda x, y: np.sin(3 * x) * np.cos(2 * y) + np.exp(-8 * (x * x + y * y))
    ),
    "burgers": Network(
        (24, 24, 24),
        600,
        lambda x, t: 0.4 - 0.5 * np.tanh(2.5 * (x - 0.4 * t)) + 0.2 * np.sin(2 * x + t),
        lambda u, u_x, u_t, u_xx, u_tt: u_t + u * u_x - 0.1 * u_xx,
        is_held_out=True,
    ),
    "ripple": Network(
        (64, 64, 64), 1000, lambda x, y: np.cos(5 * (x * x + y * y)) * np.exp(x), is_held_out=True
    ),
    "large": Network((180,) * 4, 1000, lambda x, y: np.sin(4 * x * y + 2 * x) / (1 + y * y)),
}
