"""TensorFlow under the NumPy names that the problems use."""

from types import ModuleType

import numpy as np
import tensorflow as tf

TF = ModuleType("tensorflow_as_numpy")
vars(TF).update(
    {name: getattr(tf, name) for name in ("cos", "exp", "linalg", "reshape", "sign", "sin")},
    arctan=tf.atan,
    logaddexp=lambda a, b: a + tf.math.softplus(b - a),
    mean=tf.reduce_mean,
    split=lambda x, ends: tf.split(x, [*np.diff(ends, prepend=0), -1]),
    sqrt=tf.sqrt,
    sum=tf.reduce_sum,
    tanh=tf.tanh,
)
