"""Minimizes many small NumPy functions without tracing `minimize` for each one."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import mslfun
from benchmarks.smooth.bounded import LossAndGradient

METHOD = mslfun.tuning_free(mslfun.BFGS())
_current_function: list[Callable[..., object]] = []
_solve = mslfun.compile_minimize(METHOD, lambda x: _current_function[0](x), jac=True)


def minimize_numpy(loss_and_gradient: Callable[..., object], start: NDArray) -> mslfun.Result:
    """Run BFGS on `loss_and_gradient`. All starts of one shape and dtype share one trace."""
    _current_function[:] = [np.errstate(all="ignore")(loss_and_gradient)]
    return _solve(start)


def add_gradient(compute_residuals: Callable[[NDArray], NDArray]) -> LossAndGradient:
    """Return the sum of squares and its gradient, which complex-step differentiation gives."""

    @np.errstate(all="ignore")
    def evaluate(x: NDArray) -> tuple[float, NDArray]:
        residuals = compute_residuals(x)
        jacobian = np.imag([compute_residuals(x + 1e-100j * e) for e in np.eye(len(x))]) * 1e100
        return residuals @ residuals, 2 * jacobian @ residuals

    return evaluate
