"""`compile_minimize` against optax's backtracking search in a jitted scan, per evaluation."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tensorflow as tf

import mslfun
from benchmarks.speed.timing import Measurement, Timer, time_interleaved
from mslfun import problems


def _create_problems() -> dict[str, tuple[Any, Any, Any, tuple[Any, ...]]]:
    def compute_logistic_loss(w: Any, x: Any, y: Any) -> Any:
        return jnp.mean(jax.nn.softplus(-y * (x @ w)))

    def compute_quadratic(point: Any) -> Any:
        return 0.5 * (point[0] - 1) ** 2 + 0.5e6 * (point[1] + 1) ** 2

    def create_arguments(row_count: int, feature_count: int) -> tuple[Any, ...]:
        x, y = problems.separable(row_count, feature_count, margin=0.001)
        return np.zeros(feature_count + 1), (x * np.logspace(0, -2, feature_count + 1), y)

    return {
        # Ill-conditioned, so that neither solver converges, after which its search would fail.
        "quadratic": (
            lambda p: problems.quadratic(p, 1e6),
            compute_quadratic,
            np.array([48.0, -28]),
            (),
        ),
        "logistic, 1000 × 20": (
            problems.logistic,
            compute_logistic_loss,
            *create_arguments(1000, 20),
        ),
        "logistic, 10,000 × 200": (
            problems.logistic,
            compute_logistic_loss,
            *create_arguments(10_000, 200),
        ),
    }


def _create_evaluation_timer(solve: Callable[[], int]) -> Timer:
    def measure_steps(step_count: int) -> Measurement:
        start_time = time.perf_counter()
        evaluation_count = solve()
        seconds = time.perf_counter() - start_time
        return Measurement(seconds, seconds / evaluation_count)

    return measure_steps


def _create_msl_timer(loss: Any, x0: Any, data: tuple[Any, ...], step_count: int) -> Timer:
    minimize = mslfun.compile_minimize(mslfun.paper.sls(), loss, steps=step_count, jit_compile=True)
    data = tuple(map(tf.constant, data))

    def solve() -> int:
        result = minimize(x0, *data)
        return result.steps + int(np.sum(result.history.trials))

    return _create_evaluation_timer(solve)


def _create_optax_timer(loss: Any, x0: Any, data: tuple[Any, ...], step_count: int) -> Timer:
    search = optax.scale_by_backtracking_linesearch(
        100, slope_rtol=0.5, decrease_factor=0.5, increase_factor=2.0, max_learning_rate=1e30
    )
    solver, data = optax.chain(optax.sgd(1.0), search), tuple(map(jnp.asarray, data))

    @jax.jit
    def scan(x: Any, *data: Any) -> Any:
        def value_fn(x: Any) -> Any:
            return loss(x, *data)

        def run_step(carry: Any, _: None) -> Any:
            x, state = carry
            value, g = jax.value_and_grad(value_fn)(x)
            update, state = solver.update(g, state, x, value=value, grad=g, value_fn=value_fn)
            trials = state[1].info.num_linesearch_steps
            return (optax.apply_updates(x, update), state), (value, trials)

        return jax.lax.scan(run_step, (x, solver.init(x)), length=step_count)

    return _create_evaluation_timer(lambda: step_count + int(np.sum(scan(x0, *data)[1][1])))


def compare_with_optax(round_count: int) -> list[list[str]]:
    """Return one table row per problem."""
    jax.config.update("jax_enable_x64", True)
    table_rows = []
    for name, (tf_loss, jax_loss, x0, data) in _create_problems().items():
        step_count = {0: 20_000, 1000: 1000, 10_000: 50}[len(data[0]) if data else 0]
        timers = [
            _create_optax_timer(jax_loss, x0, data, step_count),
            _create_msl_timer(tf_loss, x0, data, step_count),
        ]
        optax_timing, msl_timing = time_interleaved(timers, round_count)
        microseconds = optax_timing.step_seconds * 1e6
        ratio = msl_timing.compute_ratio(optax_timing)
        table_rows.append([name, str(step_count), f"{microseconds:.3g}", f"{ratio:.2f}"])
    return table_rows
