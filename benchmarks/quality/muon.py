"""Keras's Muon, extended to the convolution and attention kernels that it leaves to Adam."""

import math
from typing import Any

import keras
import tensorflow as tf


def _reshape_to_matrix(x: tf.Tensor) -> tf.Tensor:
    """Reshape a convolution kernel to (inputs, filters), and others to the most square matrix."""
    shapes = [(math.prod(x.shape[:i]), math.prod(x.shape[i:])) for i in range(1, len(x.shape))]
    return tf.reshape(x, shapes[-1] if len(x.shape) == 4 else min(shapes, key=max))


class Muon(keras.optimizers.Muon):
    """Muon on the hidden kernels and Adam on the other weights, without weight decay.

    Keras scales Muon's update to match Adam's, so both use one learning rate.
    """

    def __init__(
        self,
        learning_rate: keras.optimizers.schedules.LearningRateSchedule,
        model: keras.Model,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, weight_decay=None, adam_weight_decay=None, **kwargs)
        kernels = [v.path for v in model.trainable_variables if v.name.endswith("kernel")]
        self.hidden_kernel_paths = set(kernels[:-1])

    def _should_use_adamw(self, variable: keras.Variable) -> bool:
        return variable.path not in self.hidden_kernel_paths

    def zeropower_via_newtonschulz5(self, x: tf.Tensor, steps: int) -> tf.Tensor:
        return tf.reshape(
            super().zeropower_via_newtonschulz5(_reshape_to_matrix(x), steps), x.shape
        )

    def lr_adjust(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(super().lr_adjust(_reshape_to_matrix(x)), x.shape)
