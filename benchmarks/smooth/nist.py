"""NIST's 27 nonlinear regressions (StRD), read from a directory of its `.dat` files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray


def _compute_rational(b: NDArray, x: NDArray, degree: int) -> NDArray:
    numerator = sum(b[i] * x**i for i in range(degree + 1))
    return np.divide(numerator, 1 + sum(b[degree + i] * x**i for i in range(1, degree + 1)))


def _compute_enso(b: NDArray, x: NDArray) -> NDArray:
    angle = 2 * np.pi * x
    cycles = (b[i] * np.cos(angle / b[i - 1]) + b[i + 1] * np.sin(angle / b[i - 1]) for i in (4, 7))
    return b[0] + b[1] * np.cos(angle / 12) + b[2] * np.sin(angle / 12) + sum(cycles)


def _compute_gauss(b: NDArray, x: NDArray) -> NDArray:
    peaks = (b[i] * np.exp(-((b[i + 1] - x) ** 2) / b[i + 2] ** 2) for i in (2, 5))
    return b[0] * np.exp(-b[1] * x) + sum(peaks)


# By dataset name, or by its prefix if several datasets share the model.
_MODELS: dict[str, Callable[..., Any]] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": lambda b, x: b[0] * (1 - np.exp(-b[1] * x)),
    "Chwirut": lambda b, x: np.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * np.exp(b[1] * np.log(x)),
    "ENSO": _compute_enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * np.exp(-0.5 * ((b[2] - x) / b[1]) ** 2),
    "Gauss": _compute_gauss,
    "Hahn1": lambda b, x: _compute_rational(b, x, 3),
    "Kirby2": lambda b, x: _compute_rational(b, x, 2),
    "Lanczos": lambda b, x: sum(b[i] * np.exp(-b[i + 1] * x) for i in (0, 2, 4)),
    "MGH09": lambda b, x: b[0] * (b[1] * x + x**2) / (b[2] * x + b[3] + x**2),
    "MGH10": lambda b, x: b[0] * np.exp(b[1] / (b[2] + x)),
    "MGH17": lambda b, x: b[0] + b[1] * np.exp(-b[3] * x) + b[2] * np.exp(-b[4] * x),
    "Misra1a": lambda b, x: b[0] * (1 - np.exp(-b[1] * x)),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x1, x2: b[0] - b[1] * x1 * np.exp(-b[2] * x2),
    "Rat42": lambda b, x: b[0] / (1 + np.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + np.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - np.arctan(b[2] / (-b[3] + x)) / np.pi,
    "Thurber": lambda b, x: _compute_rational(b, x, 3),
}


@attrs.frozen(eq=False)
class Regression:
    """One dataset, with its two starting points and its certified residual sum of squares."""

    name: str
    starts: NDArray
    certified_loss: float
    response: NDArray
    predictors: NDArray

    def compute_residuals(self, params: NDArray) -> NDArray:
        model = next(model for prefix, model in _MODELS.items() if self.name.startswith(prefix))
        return model(params, *self.predictors) - self.response

    def is_solved(self, loss: float) -> bool:
        """Whether `loss` has six certified digits. Lanczos1's 1e-25 needs an absolute tolerance."""
        return bool(loss <= self.certified_loss * (1 + 1e-6) + 1e-22)


def read_regression(path: Path) -> Regression:
    """Parse a StRD file, whose parameter table starts at line 41 and whose data start at 61."""
    lines = path.read_text().splitlines()
    starts = [line.split()[2:4] for line in lines[40:60] if "=" in line]
    certified_loss = next(line for line in lines if line.startswith("Residual Sum")).split()[-1]
    response, *predictors = np.loadtxt(lines[60:], unpack=True)
    if path.stem == "Nelson":  # its model predicts log(y)
        response = np.log(response)
    return Regression(
        path.stem, np.array(starts, float).T, float(certified_loss), response, np.array(predictors)
    )
