"""The learning-rate schedule of the baselines."""

import math

import keras
import tensorflow as tf


class CosineSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """Linear warm-up to `peak` and cosine decay to 0, or a constant `peak` if not `annealed`.

    `peak` and `annealed` are variables, so one compiled training step serves a whole sweep. The
    schedule has `cycle_count` consecutive cycles of `step_count` steps.
    """

    def __init__(
        self,
        step_count: int,
        warmup_fraction: float = 0.05,
        decays: bool = True,
        cycle_count: int = 1,
    ) -> None:
        self.step_count, self.warmup_steps = step_count, round(warmup_fraction * step_count)
        self.decays, self.cycle_count = decays, cycle_count
        self.peak = tf.Variable(1.0, trainable=False)
        self.annealed = tf.Variable(True, trainable=False)

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        step -= self.step_count * tf.minimum(step // self.step_count, self.cycle_count - 1)
        t, warmup = tf.minimum(tf.cast(step, tf.float32), self.step_count), self.warmup_steps
        decay = 0.5 + 0.5 * tf.cos(math.pi * (t - warmup) / (self.step_count - warmup))
        scale = tf.where(t < warmup, (t + 1) / max(warmup, 1), decay if self.decays else 1.0)
        return self.peak * tf.where(self.annealed, scale, 1.0)
