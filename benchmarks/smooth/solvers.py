"""mslfun and its baselines. Each solver runs until it terminates or the `Recorder` times out."""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tensorflow as tf
from numpy.typing import NDArray
from scipy import optimize

import mslfun
from benchmarks.smooth.bounded import LossAndGradient
from benchmarks.smooth.classic import Function
from benchmarks.smooth.libraries import TF
from benchmarks.smooth.shared_trace import METHOD

MSLFUN = "mslfun"
_MAX_ITERATIONS = 10**6


@attrs.define
class Recorder:
    """Records a run's losses by evaluation count, and a sample of its iterates by CPU time."""

    timeout: float = np.inf
    start_time: float = attrs.field(factory=time.process_time)
    losses: list[tuple[int, float]] = attrs.field(factory=list)
    iterates: list[tuple[float, NDArray]] = attrs.field(factory=list)
    converged: bool | None = None  # as the solver reports it; only mslfun's is recorded

    def record_iterate(self, x: NDArray) -> bool:
        """Return whether the run has timed out, in which case `x` is not recorded."""
        elapsed = time.process_time() - self.start_time
        if elapsed <= self.timeout:
            if len(self.iterates) > 1 and elapsed - self.iterates[-2][0] < self.timeout / 100:
                self.iterates.pop()
            self.iterates.append((elapsed, np.array(x)))
        return elapsed > self.timeout

    def record_result(self, result: mslfun.Result) -> None:
        counts = np.cumsum([1, *result.history.trials.numpy()])[:-1]
        self.losses = [*zip(counts, result.history.loss.numpy(), strict=True)]
        self.losses.append((result.evaluations, result.loss))
        self.converged = result.converged


def run_mslfun(loss: Function, start: NDArray, recorder: Recorder, jit: bool = False) -> None:
    is_timed = recorder.timeout < np.inf
    result = mslfun.minimize(
        METHOD,
        tf.autograph.experimental.do_not_convert(lambda x: loss(TF, x)),
        start,
        steps=_MAX_ITERATIONS if is_timed else None,
        jit_compile=jit,
        callback=(lambda result: recorder.record_iterate(result.params)) if is_timed else None,
        every=max(10, min(100, 500_000 // len(start))),
    )
    recorder.record_result(result)


def compile_gradient(loss: Function, size: int, jit: bool = False) -> LossAndGradient:
    """Return the TensorFlow loss and its gradient as a function of NumPy arrays."""

    @tf.function(autograph=False, jit_compile=jit)
    def differentiate(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        value = loss(TF, x)
        return value, tf.convert_to_tensor(tf.gradients(value, x)[0])

    trace = differentiate.get_concrete_function(tf.TensorSpec([size], tf.float64))

    def evaluate(x: NDArray) -> tuple[float, NDArray]:
        value, gradient = trace(tf.constant(x))
        return float(value), gradient.numpy()

    return evaluate


def minimize_with_scipy(
    function: LossAndGradient, start: NDArray, recorder: Recorder, **options: object
) -> None:
    def evaluate(x: NDArray) -> tuple[float, NDArray]:
        value, gradient = function(x)
        recorder.losses.append((len(recorder.losses) + 1, value))
        return value, gradient

    def check_timeout(x: NDArray) -> None:
        if recorder.timeout < np.inf and recorder.record_iterate(x):
            raise StopIteration

    with contextlib.suppress(tf.errors.InvalidArgumentError):  # a singular matrix ends the run
        optimize.minimize(evaluate, start, jac=True, callback=check_timeout, **options)


def run_scipy(
    method: str,
    options: Mapping[str, float],
    loss: Function,
    start: NDArray,
    recorder: Recorder,
    jit: bool = False,
) -> None:
    function = compile_gradient(loss, len(start), jit)
    minimize_with_scipy(function, start, recorder, method=method, options=options)


def run_optax(loss: Function, start: NDArray, recorder: Recorder, jit: bool = True) -> None:
    solver, value = optax.lbfgs(memory_size=50), functools.partial(loss, jnp)

    @jax.jit
    def take_step(x: NDArray, state: optax.OptState) -> tuple[NDArray, optax.OptState]:
        f, g = optax.value_and_grad_from_state(value)(x, state=state)
        update, state = solver.update(g, state, x, value=f, grad=g, value_fn=value)
        return x + update, state

    with jax.enable_x64(True):
        # Without weak types in the initial state, the step is compiled once instead of twice.
        x, evaluation_count, stalled_count = jnp.asarray(start), 1, 0
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), solver.init(x))
        while stalled_count < 20 and evaluation_count < _MAX_ITERATIONS:
            x, state = take_step(x, state)
            evaluation_count += int(state[-1].info.num_linesearch_steps)
            f = float(state[-1].value)
            has_improved = not recorder.losses or f < recorder.losses[-1][1]
            stalled_count = 0 if has_improved else stalled_count + 1
            recorder.losses.append((evaluation_count, f))
            if recorder.record_iterate(x):
                break


_NO_TOLERANCES = {"ftol": 0, "gtol": 0, "maxfun": _MAX_ITERATIONS, "maxiter": _MAX_ITERATIONS}
SOLVERS: dict[str, Callable[..., None]] = {
    MSLFUN: run_mslfun,
    "L-BFGS-B, 10 pairs": functools.partial(run_scipy, "L-BFGS-B", _NO_TOLERANCES | {"maxcor": 10}),
    "L-BFGS-B, 50 pairs": functools.partial(run_scipy, "L-BFGS-B", _NO_TOLERANCES | {"maxcor": 50}),
    "SciPy BFGS": functools.partial(run_scipy, "BFGS", {"gtol": 0, "maxiter": _MAX_ITERATIONS}),
    "optax lbfgs": run_optax,
}
