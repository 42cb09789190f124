"""Small problems: sums of squares after Moré, Garbow and Hillstrom (1981), and statistical fits."""

from collections.abc import Callable
from types import ModuleType

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from mslfun._tree_utils import Nest

Function = Callable[[ModuleType, Nest], Nest]
"""Takes an array library with NumPy's names and a vector, so it serves TensorFlow and JAX."""


@attrs.frozen
class Problem:
    loss: Function
    start: NDArray


PROBLEMS: dict[str, Problem] = {}


def _register_loss(start: ArrayLike) -> Callable[[Function], None]:
    def register(loss: Function) -> None:
        PROBLEMS[loss.__name__] = Problem(loss, np.array(start, float))

    return register


def _register_residuals(start: ArrayLike) -> Callable[[Function], None]:
    def register(residuals: Function) -> None:
        def loss(xp: ModuleType, x: Nest) -> Nest:
            return sum(xp.sum(r * r) for r in residuals(xp, x))

        PROBLEMS[residuals.__name__] = Problem(loss, np.array(start, float))

    return register


def _make_indices(n: int) -> NDArray:
    return np.arange(1.0, n + 1)


@_register_residuals([-1.2, 1])
def rosenbrock(xp: ModuleType, x: Nest) -> Nest:
    return 10 * (x[1] - x[0] ** 2), 1 - x[0]


@_register_residuals([0.5, -2])
def freudenstein_roth(xp: ModuleType, x: Nest) -> Nest:
    a, b = x[0], x[1]
    return a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b


@_register_residuals([0, 1])
def powell_badly_scaled(xp: ModuleType, x: Nest) -> Nest:
    return 1e4 * x[0] * x[1] - 1, xp.sum(xp.exp(-x)) - 1.0001


@_register_residuals([1, 1])
def brown_badly_scaled(xp: ModuleType, x: Nest) -> Nest:
    return x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2


@_register_residuals([1, 1])
def beale(xp: ModuleType, x: Nest) -> Nest:
    return [y - x[0] * (1 - x[1] ** i) for i, y in enumerate([1.5, 2.25, 2.625], 1)]


@_register_residuals([0.3, 0.4])
def jennrich_sampson(xp: ModuleType, x: Nest) -> Nest:
    i = _make_indices(10)
    return [xp.exp(x[0] * i) + xp.exp(x[1] * i) - (2 + 2 * i)]


@_register_residuals([-1, 0, 0])
def helical_valley(xp: ModuleType, x: Nest) -> Nest:
    angle = xp.arctan(x[1] / x[0]) / (2 * np.pi) + (1 - xp.sign(x[0])) / 4
    return 10 * (x[2] - 10 * angle), 10 * (xp.sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]


@_register_residuals([1, 1, 1])
def bard(xp: ModuleType, x: Nest) -> Nest:
    y = np.array([14, 18, 22, 25, 29, 32, 35, 39, 37, 58, 73, 96, 134, 210, 439]) / 100
    u = _make_indices(15)
    return [x[0] + u / (x[1] * (16 - u) + x[2] * np.minimum(u, 16 - u)) - y]


@_register_residuals([0.4, 1, 0])
def gaussian(xp: ModuleType, x: Nest) -> Nest:
    half = [9, 44, 175, 540, 1295, 2420, 3521]
    y, t = np.array([*half, 3989, *half[::-1]]) / 1e4, (8 - _make_indices(15)) / 2
    return [x[0] * xp.exp(-x[1] * (x[2] - t) ** 2 / 2) - y]


@_register_residuals([0.02, 4000, 250])
def meyer(xp: ModuleType, x: Nest) -> Nest:
    y = [34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744]
    y += [8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872]
    return [x[0] * xp.exp(x[1] / (x[2] + (45 + 5 * _make_indices(16)))) - np.array(y, float)]


@_register_residuals([0, 10, 20])
def box(xp: ModuleType, x: Nest) -> Nest:
    t = _make_indices(10) / 10
    return [xp.exp(x[0] * -t) - xp.exp(x[1] * -t) - x[2] * (np.exp(-t) - np.exp(-10 * t))]


@_register_residuals([3, -1, 0, 1])
def powell_singular(xp: ModuleType, x: Nest) -> Nest:
    a, b, c, d = (x[i] for i in range(4))
    return a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2


@_register_residuals([-3, -1, -3, -1])
def wood(xp: ModuleType, x: Nest) -> Nest:
    a, b, c, d = (x[i] for i in range(4))
    terms = 10 * (b - a * a), 1 - a, 90**0.5 * (d - c * c), 1 - c
    return *terms, 10**0.5 * (b + d - 2), (b - d) / 10**0.5


@_register_residuals([0.25, 0.39, 0.415, 0.39])
def kowalik_osborne(xp: ModuleType, x: Nest) -> Nest:
    y = np.array([1957, 1947, 1735, 1600, 844, 627, 456, 342, 323, 235, 246]) / 1e4
    u = np.array([4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625])
    return [x[0] * (x[1] * u + u * u) / (x[2] * u + x[3] + u * u) - y]


@_register_residuals([25, 5, -5, -1])
def brown_dennis(xp: ModuleType, x: Nest) -> Nest:
    t = _make_indices(20) / 5
    return [(x[0] + x[1] * t - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2]


@_register_residuals([1, 2, 1, 1, 1, 1])
def biggs(xp: ModuleType, x: Nest) -> Nest:
    t = _make_indices(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return [x[2] * xp.exp(x[0] * -t) - x[3] * xp.exp(x[1] * -t) + x[5] * xp.exp(x[4] * -t) - y]


@_register_residuals(np.zeros(9))
def watson(xp: ModuleType, x: Nest) -> Nest:
    powers = (_make_indices(29)[:, None] / 29) ** np.arange(9)
    slope = xp.sum(x[1:] * (_make_indices(8) * powers[:, :-1]), 1)
    return slope - xp.sum(x * powers, 1) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1


@_register_residuals([-1.2, 1] * 10)
def extended_rosenbrock(xp: ModuleType, x: Nest) -> Nest:
    return 10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]


@_register_residuals(_make_indices(10))
def penalty(xp: ModuleType, x: Nest) -> Nest:
    return 1e-5**0.5 * (x - 1), xp.sum(x * x) - 0.25


@_register_residuals(1 - _make_indices(10) / 10)
def variably_dimensioned(xp: ModuleType, x: Nest) -> Nest:
    weighted = xp.sum((x - 1) * _make_indices(10))
    return x - 1, weighted, weighted**2


@_register_residuals(np.full(10, 0.1))
def trigonometric(xp: ModuleType, x: Nest) -> Nest:
    return [10 - xp.sum(xp.cos(x)) + (1 - xp.cos(x)) * _make_indices(10) - xp.sin(x)]


@_register_residuals(_make_indices(20) / 21 * (_make_indices(20) / 21 - 1))
def boundary_value(xp: ModuleType, x: Nest) -> Nest:
    second = 2 * np.eye(20) - np.eye(20, k=1) - np.eye(20, k=-1)
    return [xp.sum(x * second, 1) + (x + (_make_indices(20) / 21 + 1)) ** 3 / (2 * 21**2)]


@_register_residuals(-np.ones(30))
def broyden_tridiagonal(xp: ModuleType, x: Nest) -> Nest:
    return [(3 - 2 * x) * x - xp.sum(x * (np.eye(30, k=-1) + 2 * np.eye(30, k=1)), 1) + 1]


@_register_loss(np.zeros(20))
def logistic_fit(xp: ModuleType, x: Nest) -> Nest:
    rng = np.random.default_rng(0)
    features = rng.normal(size=(500, 20))
    labels = np.sign(features @ rng.normal(size=20) + 3 * rng.normal(size=500))
    margins = xp.sum(x * (labels[:, None] * features * np.logspace(-1, 2, 20)), 1)
    return xp.mean(xp.logaddexp(0 * margins, -margins))


@_register_residuals([1, 1, 1, 0.1])
def curve_fit(xp: ModuleType, x: Nest) -> Nest:
    t = np.linspace(0, 10, 100)
    y = 3 * np.exp(-2 * t) + 1.5 * np.exp(-0.3 * t) + np.random.default_rng(0).normal(0, 0.02, 100)
    return [x[0] * xp.exp(x[1] * -t) + x[2] * xp.exp(x[3] * -t) - y]


@_register_loss(np.zeros(3))
def gaussian_process_fit(xp: ModuleType, x: Nest) -> Nest:
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 10, (60, 1))
    y = np.sin(t) + rng.normal(0, 0.1, t.shape)
    k = xp.exp(2 * x[0] - xp.exp(-2 * x[1]) * ((t - t.T) ** 2 / 2)) + xp.exp(2 * x[2]) * np.eye(60)
    return (xp.sum(xp.linalg.solve(k, y) * y) + xp.linalg.slogdet(k)[1]) / 2
