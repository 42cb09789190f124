"""Every private name of Keras that the adapter reads or overrides."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import keras
import tensorflow as tf

_PRIVATE_NAMES = {
    "Optimizer": "_accumulated_gradients _apply_weight_decay _backend_update_step _clip_gradients "
    "_distribution_strategy _get_variable_index _iterations _model_variables_moving_average "
    "_learning_rate _trainable_variables _use_weight_decay _variables",
    "Model": "_flatten_layers _losses _symbolic_build _trainable_variables",
    "Variable": "_value",
}

# The attributes through which a `tf.train.Checkpoint` reaches the variables in `_variables` again.
VARIABLE_ATTRIBUTES = (
    "_accumulated_gradients",
    "_iterations",
    "_learning_rate",
    "_model_variables_moving_average",
)


@functools.cache
def check_keras() -> None:
    """Raise `RuntimeError` unless Keras runs on TensorFlow and has all of `_PRIVATE_NAMES`."""
    if (backend := keras.backend.backend()) != "tensorflow":
        raise RuntimeError(
            "mslfun needs Keras's TensorFlow backend. Set KERAS_BACKEND=tensorflow before "
            f"importing Keras. Received: backend={backend!r}"
        )
    with tf.init_scope():
        optimizer = keras.optimizers.SGD(use_ema=True, gradient_accumulation_steps=2)
        optimizer.build([])
        probes = optimizer, keras.Model(name="probe"), optimizer.learning_rate
    missing = [
        f"{owner}.{name}"
        for probe, (owner, names) in zip(probes, _PRIVATE_NAMES.items(), strict=True)
        for name in names.split()
        if not hasattr(probe, name)
    ]
    if missing:
        raise RuntimeError(
            f"mslfun does not support Keras {keras.__version__}, which lacks {', '.join(missing)}. "
            "Upgrade mslfun, or install Keras 3.16."
        )


def is_xla_allowed() -> bool:
    """Whether Keras permits XLA, which it does not after `enable_op_determinism()`."""
    with warnings.catch_warnings(action="ignore"):
        model = keras.Model(name="probe")
        model.jit_compile = True
    return model.jit_compile


class Optimizer(keras.optimizers.Optimizer):
    """A Keras optimizer that passes all gradients to `self.updater.update` in one call.

    They are unscaled and accumulated, but not clipped or summed over replicas. Keras applies the
    moving average and the constraints afterwards.
    """

    @property
    def applied_batches(self) -> keras.Variable:
        return self._iterations

    @property
    def strategy(self) -> tf.distribute.Strategy:
        return self._distribution_strategy

    def get_keras_slots(self) -> dict[str, list[keras.Variable | None]]:
        """Return the variables that Keras itself keeps for each weight."""
        return {
            "average": list(getattr(self, "_model_variables_moving_average", ())),
            "accumulator": list(getattr(self, "_accumulated_gradients", ())),
        }

    def clip_gradients(self, grads: list[tf.Tensor]) -> list[tf.Tensor]:
        return super()._clip_gradients(grads)

    def uses_weight_decay(self, variable: keras.Variable) -> bool:
        return self.weight_decay is not None and self._use_weight_decay(variable)

    def _clip_gradients(self, grads: list[tf.Tensor]) -> list[tf.Tensor]:
        return grads

    def _apply_weight_decay(self, variables: list[keras.Variable]) -> None:
        """Do nothing: the engine applies the decay once it has the step size."""

    def _backend_update_step(
        self, grads: list[tf.Tensor], variables: list[keras.Variable], learning_rate: object
    ) -> None:
        self.updater.update(grads, tuple(map(self._get_variable_index, variables)))


def get_trainable_variables(owner: keras.optimizers.Optimizer | keras.Layer) -> list:
    """Return an optimizer's weights, or a layer's own weights even if it is frozen."""
    return list(owner._trainable_variables)


def get_own_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Return a wrapper's variables without those of its inner optimizers."""
    return list(optimizer._variables)


def get_tf_variable(variable: keras.Variable | tf.Variable) -> tf.Variable:
    """Return the underlying variable regardless of any open scope, or None if uninitialized."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def get_layers(model: keras.Model | None) -> list[keras.Layer]:
    return [] if model is None else model._flatten_layers()


def build_model(model: keras.Model, batch: object) -> None:
    with tf.init_scope():
        model._symbolic_build(data_batch=batch)


@contextlib.contextmanager
def preserve_layer_tensors(model: keras.Model | None) -> Iterator[None]:
    """On exit, restore each layer's added losses and its attributes that are tensors."""
    saved = [
        (x, {k: v for k, v in vars(x).items() if isinstance(v, tf.Tensor)}, [*x._losses])
        for x in get_layers(model)
    ]
    try:
        yield
    finally:
        for layer, tensors, losses in saved:
            vars(layer).update(tensors)
            layer._losses[:] = losses
