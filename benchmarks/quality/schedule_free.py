"""Schedule-Free AdamW (Defazio et al., 2024, arXiv 2405.15682) as published.

The method updates a sequence z, is evaluated at its running mean x, and computes gradients at
y = 0.9 x + 0.1 z. On TensorFlow, Keras 3.16 reads the previous z after overwriting it, which makes
y equal to x, so the benchmark overrides `update_step`.
"""

from collections.abc import Sequence

import keras
import tensorflow as tf


class ScheduleFree(keras.optimizers.ScheduleFreeAdamW):
    """The weights are y. The mean weights each z by its squared learning rate."""

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.weight_sums = [self.add_variable(()) for _ in variables]

    def compute_average(self, y: keras.Variable) -> tf.Tensor:
        z = self._momentums[self._get_variable_index(y)]
        return (y - (1 - self.beta_1) * z.value) / self.beta_1

    def update_step(self, gradient: tf.Tensor, y: keras.Variable, rate: tf.Tensor) -> None:
        index = self._get_variable_index(y)
        z, v, weight_sum = self._momentums[index], self._velocities[index], self.weight_sums[index]
        g, t = tf.convert_to_tensor(gradient), tf.cast(self.iterations + 1, tf.float32)
        z.assign(tf.where(t == 1, y, z))
        x = self.compute_average(y)
        v.assign(self.beta_2 * v + (1 - self.beta_2) * tf.square(g))
        z.assign_sub(rate * g / (tf.sqrt(v / (1 - self.beta_2**t)) + self.epsilon))
        weight_sum.assign_add(tf.square(rate))
        x += (z - x) * tf.square(rate) / weight_sum
        y.assign(self.beta_1 * x + (1 - self.beta_1) * z)
