"""Problems with box bounds. Each is a NumPy function that returns the loss and its gradient."""

from collections.abc import Callable

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage, optimize, special

LossAndGradient = Callable[[NDArray], tuple[float, NDArray]]


@attrs.frozen(eq=False)
class BoundedProblem:
    loss_and_gradient: LossAndGradient
    start: NDArray
    lower: ArrayLike = -np.inf
    upper: ArrayLike = np.inf


def _make_rosenbrock(size: int, lower: ArrayLike, upper: ArrayLike) -> BoundedProblem:
    start = np.resize([-1.2, 1.0], size)
    return BoundedProblem(lambda x: (optimize.rosen(x), optimize.rosen_der(x)), start, lower, upper)


def _make_least_squares(
    size: int, log_scale_range: float, correlation: float, upper: float = np.inf
) -> BoundedProblem:
    """Non-negative least squares, whose columns have a common factor and different scales."""
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(2 * size, size)) + correlation * rng.normal(size=(2 * size, 1))
    target = matrix @ rng.normal(size=size) + rng.normal(size=2 * size)
    matrix *= np.logspace(0, log_scale_range, size)

    def evaluate(x: NDArray) -> tuple[float, NDArray]:
        residuals = matrix @ x - target
        return residuals @ residuals / 2, residuals @ matrix

    return BoundedProblem(evaluate, np.zeros(size), 0.0, upper)


def _make_membrane(side: int, is_torsion: bool) -> BoundedProblem:
    """A loaded membrane on the unit square: elastic-plastic torsion, or an obstacle problem."""
    t = np.linspace(0, 1, side + 2)[1:-1]
    load = (5 if is_torsion else -1) / (side + 1) ** 2

    def evaluate(x: NDArray) -> tuple[float, NDArray]:
        force = -ndimage.laplace(x.reshape(side, side), mode="constant").ravel()
        return x @ (force / 2 - load), force - load

    if is_torsion:
        distance = np.minimum.outer(*[np.minimum(t, 1 - t)] * 2).ravel()
        return BoundedProblem(evaluate, np.zeros(side**2), -distance, distance)
    obstacle = np.outer(np.sin(9.2 * t), np.sin(9.3 * t)).ravel()
    return BoundedProblem(evaluate, np.zeros(side**2), obstacle**3, obstacle**2 + 0.02)


def _make_deblurring(size: int) -> BoundedProblem:
    rng = np.random.default_rng(0)
    signal = np.repeat(rng.integers(0, 2, size // 10), 10).astype(float)
    observed = ndimage.gaussian_filter1d(signal, 2) + rng.normal(0, 0.05, size)

    def evaluate(x: NDArray) -> tuple[float, NDArray]:
        residuals = ndimage.gaussian_filter1d(x, 2) - observed
        gradient = ndimage.gaussian_filter1d(residuals, 2) + 1e-3 * x
        return (residuals @ residuals + 1e-3 * x @ x) / 2, gradient

    return BoundedProblem(evaluate, np.full(size, 0.5), 0.0, 1.0)


def _make_classifier(size: int, is_dual: bool) -> BoundedProblem:
    """The dual of a kernel SVM without a bias, or a logistic regression with bounded weights."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(size, 5) if is_dual else (5 * size, size))
    labels = np.sign(inputs @ rng.normal(size=inputs.shape[1]) + rng.normal(size=len(inputs)))
    if is_dual:
        kernel = np.exp(-np.sum((inputs[:, None] - inputs) ** 2, -1) / 10) * np.outer(
            labels, labels
        )
        return BoundedProblem(
            lambda x: (x @ (kernel @ x / 2 - 1), kernel @ x - 1), np.zeros(size), 0.0, 1.0
        )

    def evaluate(x: NDArray) -> tuple[float, NDArray]:
        margins = labels * (inputs @ x)
        return np.logaddexp(0, -margins).sum(), -(labels * special.expit(-margins)) @ inputs

    return BoundedProblem(evaluate, np.zeros(size), -0.3, 0.3)


def _make_factorization(row_count: int, rank: int) -> BoundedProblem:
    rng = np.random.default_rng(0)
    factors = np.maximum(rng.normal(size=(2, row_count, rank)), 0)
    target = factors[0] @ factors[1].T + rng.normal(0, 0.1, (row_count, row_count))

    def evaluate(x: NDArray) -> tuple[float, NDArray]:
        left, right = x.reshape(factors.shape)
        residuals = left @ right.T - target
        return np.sum(residuals**2) / 2, np.ravel([residuals @ right, residuals.T @ left])

    return BoundedProblem(evaluate, rng.uniform(size=factors.size), 0.0)


def _make_poisson(size: int) -> BoundedProblem:
    rng = np.random.default_rng(0)
    matrix = rng.exponential(size=(4 * size, size)) ** 2
    counts = rng.poisson(matrix @ np.maximum(rng.normal(size=size), 0) + 1)

    def evaluate(x: NDArray) -> tuple[float, NDArray]:
        rate = matrix @ x + 1
        return special.kl_div(counts, rate).sum(), (1 - counts / rate) @ matrix

    return BoundedProblem(evaluate, np.ones(size), 0.0)


def _make_decay_fit() -> BoundedProblem:
    """Two exponentials, of which one rate and the background end at a bound."""
    t = np.linspace(0, 500, 100)
    observed = 300 * np.exp(-0.05 * t) + 80 * np.exp(-0.004 * t)
    observed += np.random.default_rng(0).normal(0, 2, 100)

    def evaluate(x: NDArray) -> tuple[float, NDArray]:
        decays = np.exp(-np.outer(x[2:4], t))
        residuals = x[:2] @ decays + x[4] - observed
        jacobian = np.vstack([decays, -x[:2, None] * t * decays, np.ones(100)])
        return residuals @ residuals / 2, jacobian @ residuals

    start = np.array([100, 100, 0.1, 0.001, 10])
    return BoundedProblem(evaluate, start, 0.0, [np.inf, np.inf, 1, 0.003, np.inf])


def _evaluate_product(x: NDArray) -> tuple[float, NDArray]:
    gradient = [-np.prod(np.delete(x, i)) / 120 for i in range(5)]
    return 2 - np.prod(x) / 120, np.array(gradient)


BOUNDED_PROBLEMS: dict[str, Callable[[], BoundedProblem]] = {
    "rosenbrock_2": lambda: _make_rosenbrock(2, -2.0, [0.5, 2.0]),
    "product": lambda: BoundedProblem(_evaluate_product, np.full(5, 0.5), 0.0, np.arange(1.0, 6)),
    "decay_fit": _make_decay_fit,
    "scaled_nnls": lambda: _make_least_squares(20, 3, 0),
    "rosenbrock_50": lambda: _make_rosenbrock(50, np.resize([1.1, -2], 50), 2.0),
    "poisson": lambda: _make_poisson(60),
    "logistic": lambda: _make_classifier(100, is_dual=False),
    "correlated_bvls": lambda: _make_least_squares(200, 0, 2, upper=1.0),
    "svm_dual": lambda: _make_classifier(300, is_dual=True),
    "factorization": lambda: _make_factorization(50, 4),
    "nnls": lambda: _make_least_squares(500, 1, 0),
    "obstacle_1024": lambda: _make_membrane(32, is_torsion=False),
    "deblurring": lambda: _make_deblurring(3000),
    "torsion": lambda: _make_membrane(100, is_torsion=True),
    "obstacle_10000": lambda: _make_membrane(100, is_torsion=False),
}
