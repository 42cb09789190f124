"""Box bounds. A step within them follows the projected path clip(x − η·d)."""

import attrs
import tensorflow as tf


@attrs.frozen(eq=False)
class Bounds:
    """The bounds of one tensor, in its shape and dtype. An absent bound is ±`dtype.max`."""

    lower: tf.Tensor
    upper: tf.Tensor

    def clip(self, x: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.maximum(x, self.lower), self.upper)

    def is_blocked(self, x: tf.Tensor, d: tf.Tensor) -> tf.Tensor:
        """Return which elements of x − η·d are outside the bounds for every η > 0."""
        return ((x <= self.lower) & (d > 0)) | ((x >= self.upper) & (d < 0))

    def project(self, x: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        """Return the projected gradient, which is 0 where a bound is active."""
        return tf.where(self.is_blocked(x, gradient), tf.zeros_like(gradient), gradient)
