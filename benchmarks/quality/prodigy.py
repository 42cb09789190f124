"""Prodigy (Mishchenko and Defazio, 2023, arXiv 2306.06101) as a Keras optimizer."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

BETA_1, BETA_2, EPSILON, INITIAL_DISTANCE = 0.9, 0.999, 1e-8, 1e-6


class Prodigy(keras.optimizers.Optimizer):
    """The paper's Adam version, with optax's bias correction. `learning_rate` should peak at 1."""

    def __init__(self, learning_rate: Any = 1.0, **kwargs: Any) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        self.slots = self.add_optimizer_variables(variables, ["x0", "m", "v", "s"])
        self.distance = self.add_variable((), keras.initializers.Constant(INITIAL_DISTANCE))
        self.numerator = self.add_variable(())

    def _backend_update_step(
        self, grads: list[Any], variables: list[Any], learning_rate: Any
    ) -> None:
        t = tf.cast(self.iterations + 1, tf.float32)
        d = tf.convert_to_tensor(self.distance)
        step_size = d * learning_rate * tf.sqrt(1 - BETA_2**t) / (1 - BETA_1**t)
        # Dividing both sums by the initial distance preserves their ratio and avoids underflow.
        weight, decay = step_size * d / INITIAL_DISTANCE, BETA_2**0.5
        numerator, denominator, moments = decay * self.numerator, 0.0, []
        for gradient, x in zip(grads, variables, strict=True):
            g = tf.convert_to_tensor(gradient)
            x0, m, v, s = (slot[self._get_variable_index(x)] for slot in self.slots)
            x0.assign(tf.where(t == 1, x, x0))
            m.assign(BETA_1 * m + (1 - BETA_1) * d * g)
            v.assign(BETA_2 * v + (1 - BETA_2) * tf.square(d * g))
            s.assign(decay * s + weight * g)
            numerator += weight * tf.reduce_sum(g * (x0 - x))
            denominator += tf.reduce_sum(tf.abs(s))
            moments.append((m, v))
        d = tf.maximum(d, tf.math.divide_no_nan(numerator, denominator))
        self.numerator.assign(numerator)
        self.distance.assign(d)
        for x, (m, v) in zip(variables, moments, strict=True):
            x.assign_sub(step_size * m / (tf.sqrt(v) + d * EPSILON))
