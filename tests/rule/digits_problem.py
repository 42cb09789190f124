"""A small network on scikit-learn's digits, with the variations that the rule's tests apply."""

import functools

import attrs
import numpy as np
import tensorflow as tf
from sklearn import datasets

import mslfun

DEFAULT_METHOD = mslfun.tuning_free(mslfun.Adam(beta_2=0.99))
_images, _labels = datasets.load_digits(return_X_y=True)
INPUTS, TARGETS = _images.astype("float32") / 16, np.eye(10, dtype="float32")[_labels]


def compute_error(params, x, y):
    kernel_1, bias_1, kernel_2, bias_2, skip_kernel, *_ = params
    hidden = tf.nn.relu(x @ kernel_1 + bias_1)
    return tf.reduce_mean((hidden @ kernel_2 + bias_2 + x @ skip_kernel - y) ** 2)


def compute_loss(params, x, y, rows, scale, offset, step):
    return (
        scale * compute_error(params, tf.gather(x, rows[step]), tf.gather(y, rows[step])) + offset
    )


@functools.cache
def compile_solver(method, step_count):
    return mslfun.compile_minimize(method, compute_loss, steps=step_count, batch=lambda i: (i,))


@attrs.frozen
class Problem:
    step_count: int = 600
    batch_size: int = 16
    weight_scale: float = 1.0
    input_scale: float = 1.0
    target_scale: float = 1.0
    loss_scale: float = 1.0
    loss_offset: float = 0.0
    output_bias: float = 0.0  # added to one output's initial bias and to its targets
    idle_row_count: int = 0  # of an embedding table that the loss does not use
    has_outliers: bool = False
    is_sorted: bool = False

    def solve(self, method=DEFAULT_METHOD):
        """Return the final error on the clean data, and the history of the steps."""
        rng = np.random.default_rng(0)
        shapes = (64, 16), (16,), (16, 10), (10,), (64, 10)
        params = [np.float32(self.weight_scale * 0.1 * rng.normal(size=shape)) for shape in shapes]
        if self.idle_row_count:
            params.append(np.full((self.idle_row_count, 64), 3.0, "float32"))
        bias = np.eye(10, dtype="float32")[0] * self.output_bias
        params[3] += bias
        x, y = INPUTS * self.input_scale, TARGETS * self.target_scale + bias
        observed = y + self.has_outliers * np.float32((rng.random((len(y), 1)) < 0.002) * 100)
        order = np.argsort(_labels) if self.is_sorted else rng.permutation(len(x))
        rows = np.resize(order, (self.step_count, self.batch_size))
        scalars = np.array(self.loss_scale, "float32"), np.array(self.loss_offset, "float32")
        result = compile_solver(method, self.step_count)(params, x, observed, rows, *scalars)
        assert result.reason == "steps"
        return float(compute_error(result.params, x, y)), result.history
