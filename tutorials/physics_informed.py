"""A physics-informed network under `fit`: `MSLBFGS()`, Adam, and Adam followed by L-BFGS-B.

The network u solves Poisson's equation ∇²u = f on a square, with u = 0 on the boundary. The model's
output is ∇²u and its target is f, so the loss is a mean squared error. It is deterministic and
ill-conditioned, which suits a quasi-Newton direction.
"""

import argparse
import time
from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from scipy import optimize

import mslfun


def compute_exact_solution(points: NDArray) -> NDArray:
    return np.sin(np.pi * points).prod(axis=1, keepdims=True)


POINTS, TEST_POINTS = np.random.default_rng(0).uniform(-1, 1, (2, 500, 2))
SOURCE = -2 * np.pi**2 * compute_exact_solution(POINTS)
STEPS_PER_EPOCH = 100  # starting an epoch costs Keras more time than one step


class Poisson(keras.Model):
    """Uses float64, because the loss soon falls below the rounding error of float32."""

    def __init__(self) -> None:
        super().__init__(dtype="float64")
        keras.utils.set_random_seed(0)
        hidden = [keras.layers.Dense(20, "tanh", dtype="float64") for _ in range(2)]
        self.dense_layers = [*hidden, keras.layers.Dense(1, dtype="float64")]
        self(POINTS)

    def compute_solution(self, points: tf.Tensor) -> tf.Tensor:
        u = points
        for layer in self.dense_layers:
            u = layer(u)
        return u * (1 - points[:, :1] ** 2) * (1 - points[:, 1:] ** 2)  # 0 on the boundary

    def call(self, points: tf.Tensor) -> tf.Tensor:
        x, y = points[:, :1], points[:, 1:]
        with tf.GradientTape(persistent=True) as outer:
            outer.watch([x, y])
            with tf.GradientTape() as inner:
                inner.watch([x, y])
                u = self.compute_solution(tf.concat([x, y], 1))
            u_x, u_y = inner.gradient(u, [x, y])
        return outer.gradient(u_x, x) + outer.gradient(u_y, y)


class ErrorRecorder(keras.callbacks.Callback):
    """Records the error against CPU time, including compilation, and stops at `timeout`."""

    def __init__(self, network: Poisson, timeout: float) -> None:
        super().__init__()
        self.network, self.timeout, self.start_time = network, timeout, time.process_time()
        self.curve: list[tuple[float, float]] = []
        self.record_and_check_timeout()

    def record_and_check_timeout(self) -> bool:
        residual = self.network.compute_solution(TEST_POINTS) - compute_exact_solution(TEST_POINTS)
        error = float(
            np.linalg.norm(residual) / np.linalg.norm(compute_exact_solution(TEST_POINTS))
        )
        self.curve.append((time.process_time() - self.start_time, error))
        return self.curve[-1][0] > self.timeout

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self.model.stop_training = self.record_and_check_timeout()


def run_keras(
    recorder: ErrorRecorder, optimizer: keras.optimizers.Optimizer, epochs: int = 10**6
) -> None:
    loss = keras.losses.MeanSquaredError(dtype="float64")
    recorder.network.compile(optimizer, loss, steps_per_execution=STEPS_PER_EPOCH)
    # Every step sees all the points. `fit(POINTS, SOURCE, batch_size=len(POINTS))` does that too.
    data = tf.data.Dataset.from_tensors((POINTS, SOURCE)).repeat()
    recorder.network.fit(
        data,
        epochs=epochs,
        steps_per_epoch=STEPS_PER_EPOCH,
        shuffle=False,
        callbacks=[recorder],
        verbose=0,
    )


def run_l_bfgs_b(recorder: ErrorRecorder) -> None:
    """Train with SciPy, which needs the weights as one vector."""
    weights = recorder.network.trainable_variables

    @tf.function
    def compute_loss_and_gradient(vector: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        chunks = tf.split(vector, [int(np.prod(w.shape)) for w in weights])
        for weight, chunk in zip(weights, chunks, strict=True):
            weight.assign(tf.reshape(chunk, weight.shape))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((recorder.network(POINTS) - SOURCE) ** 2)
        return loss, tf.concat([tf.reshape(g, [-1]) for g in tape.gradient(loss, weights)], 0)

    def on_step(intermediate_result: optimize.OptimizeResult) -> None:
        if next(step_counter) % STEPS_PER_EPOCH == 0 and recorder.record_and_check_timeout():
            raise StopIteration

    step_counter, no_limits = iter(range(1, 10**6)), {"maxiter": 10**6, "maxfun": 10**6}
    optimize.minimize(
        lambda vector: [value.numpy() for value in compute_loss_and_gradient(vector)],
        np.concatenate([w.numpy().ravel() for w in weights]),
        jac=True,
        method="L-BFGS-B",
        callback=on_step,
        options={"maxcor": 50, "ftol": 0, "gtol": 0} | no_limits,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="figures", dest="output_directory")
    parser.add_argument("--short", action="store_true", help="one epoch of each")
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    timeout = 0 if args.short else 20

    run_keras(adam := ErrorRecorder(Poisson(), timeout), keras.optimizers.Adam(3e-3))
    run_keras(hybrid := ErrorRecorder(Poisson(), timeout), keras.optimizers.Adam(3e-3), epochs=10)
    run_l_bfgs_b(hybrid)
    run_keras(bfgs := ErrorRecorder(Poisson(), timeout), mslfun.MSLBFGS())

    figure, axes = plt.subplots(figsize=(6, 3.8), layout="constrained")
    print(f"{'':22}lowest error")
    for name, recorder in {"MSLBFGS()": bfgs, "Adam": adam, "Adam, then L-BFGS-B": hybrid}.items():
        times, errors = zip(*recorder.curve, strict=True)
        print(f"{name:22}{min(errors):11.1e}")
        axes.semilogy(times, errors, label=name)
    axes.set(
        xlabel="CPU seconds, including compilation", ylabel="relative error on held-out points"
    )
    axes.legend()
    figure.savefig(args.output_directory / "physics-informed.png", dpi=80)


if __name__ == "__main__":
    main()
