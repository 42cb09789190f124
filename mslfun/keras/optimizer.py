"""A Keras optimizer that runs any `Method`."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, Self

import keras
import tensorflow as tf
from numpy.typing import NDArray

from mslfun import _validation, extend
from mslfun._engine.input_validation import split_loss_and_aux, with_autograph, without_autograph
from mslfun._engine.xla import JitMode
from mslfun._tree_utils import Nest
from mslfun.keras import _compat, averaging, config, fit, nonfinite_checks, patches, serialization
from mslfun.keras.distribution import Variable, get_replica_index
from mslfun.keras.gradient_tracking import TapeObserver
from mslfun.keras.instrumentation import StepRecorder, TraceMetadata
from mslfun.keras.updater import Updater
from mslfun.method import Method, validate_method

_CLIP_ARGUMENTS = "clipnorm", "clipvalue", "global_clipnorm"
_INTERVALS = dict.fromkeys(_CLIP_ARGUMENTS, _validation.NON_NEGATIVE_OR_INFINITE) | {
    "weight_decay": _validation.NON_NEGATIVE,
    "ema_momentum": _validation.CLOSED_UNIT_INTERVAL,
    "loss_scale_factor": _validation.POSITIVE,
}
_UNSUPPORTED_BY_BFGS = dict.fromkeys(_CLIP_ARGUMENTS, "Its search already bounds each step") | {
    "weight_decay": "Add the penalty to the loss, as `kernel_regularizer` does",
    "gradient_accumulation_steps": "Pass all the data on each step, or use MSLAdam()",
    "use_ema": "Its final weights have the lowest loss",
}


def _validate_arguments(owner: str, method: Method, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return Keras's common `arguments` as Python numbers, except for those that are variables."""
    validated, is_bfgs = dict(arguments), extend.get_traits(method.rule).unit_step
    for name, value in arguments.items():
        if name in _INTERVALS and value is not None:
            number = _validation.validate_float(owner, name, value, _INTERVALS[name])
            validated[name] = value if isinstance(value, Variable) else number
        elif name in ("gradient_accumulation_steps", "ema_overwrite_frequency") and value:
            validated[name] = _validation.validate_int(owner, name, value)
        elif name == "use_ema":
            validated[name] = _validation.validate_bool(owner, name, value)
        if is_bfgs and name in _UNSUPPORTED_BY_BFGS and (isinstance(value, Variable) or value):
            expected = f"omitted for BFGS. {_UNSUPPORTED_BY_BFGS[name]}"
            raise _validation.make_value_error(owner, name, expected, value)
    return validated


def _keep_finite_statistics(grads: Sequence[tf.Tensor], weights: Sequence[Variable]) -> Nest:
    """A float8 layer passes its statistics as gradients. Ignore those of a non-finite batch."""
    mask = [getattr(v, "overwrite_with_gradient", False) for v in weights]
    if not any(mask):
        return grads
    norm = tf.linalg.global_norm([tf.cast(g, tf.float32) for g in grads if g is not None])
    is_finite, rows = tf.math.is_finite(norm), zip(mask, grads, weights, strict=True)
    return [tf.where(is_finite, g, v) if masked and g is not None else g for masked, g, v in rows]


@keras.saving.register_keras_serializable(package="mslfun")
class MSLOptimizer(_compat.Optimizer):
    """A Keras optimizer that takes the steps x ← x − η·d of any `Method`.

    Args:
        method: a `mslfun.Method`.
        learning_rate: None, or an upper bound on the step size: a number or a schedule.
        jit_update: whether XLA compiles the update of the weights, even if it does not compile the
            model. "auto" does so for large weights, wherever Keras permits XLA.
        **kwargs: the arguments of every Keras optimizer, such as `weight_decay` and `clipnorm`.

    >>> x, optimizer = tf.Variable(3.0), mslfun.MSLOptimizer(mslfun.paper.sls())
    >>> float(optimizer.minimize(lambda: x * x, [x])), float(x)
    (9.0, 0.0)
    """

    # The value of `learning_rate` before the first step, which a scheduler may scale into a bound.
    _INITIAL_LEARNING_RATE = 1e-3

    def __init__(
        self,
        method: Method,
        learning_rate: object = None,
        jit_update: JitMode = "auto",
        **kwargs: Any,
    ) -> None:
        _compat.check_keras()
        validate_method(method)
        owner = type(self).__name__
        if type(self).update_step is not keras.Optimizer.update_step:
            raise TypeError(
                f"{owner} overrides `update_step`, which is never called, because all weights are "
                "updated together. To edit the gradients, override `apply`."
            )
        if jit_update not in (True, False, "auto"):
            raise _validation.make_value_error(owner, "jit_update", "a bool or 'auto'", jit_update)
        kwargs = _validate_arguments(owner, method, kwargs)
        try:
            # The factor distinguishes writing this value back from assigning the round number.
            super().__init__(learning_rate=self._INITIAL_LEARNING_RATE * 1.0000002, **kwargs)
        except ValueError as error:
            raise ValueError(f"{owner}: {error}") from None
        patches.install(TapeObserver, fit.make_train_function, fit.on_train_begin)
        serialization.patch_wrappers()
        self.method, self.jit_update, self._trace_metadata = method, jit_update, TraceMetadata()
        self.updater = Updater(self, super().learning_rate, learning_rate)
        self.weight_average = averaging.WeightAverage(self.applied_batches)
        self._saved_state = serialization.SavedState(self)

    @property
    def learning_rate(self) -> keras.Variable:
        """The latest step size. An assignment sets the next one, and scales later ones alike.

        Before the first step, it sets the upper bound. None removes every bound and scale.
        """
        return self.updater.learning_rate.variable

    @learning_rate.setter
    def learning_rate(self, value: object) -> None:
        if value is None or callable(value):
            self.updater.learning_rate.set_schedule(value)
        else:
            self.updater.learning_rate.assign(value)

    @property
    def counts(self) -> dict[str, int]:
        """The totals of `steps`, `trials`, `repairs` and `skips`, and of steps by their source.

        The latter are `search_steps`, `upper_bound_steps`, `lower_bound_steps` and
        `learning_rate_steps`; see `StepSizeSource`.
        """
        counters = self.updater.variables.read_counters_on_host()
        names = "upper_bound_steps", "lower_bound_steps", "learning_rate_steps"
        bounded = {name: getattr(counters, name) for name in names}
        totals = {name: getattr(counters, name) for name in ("steps", "trials", "repairs", "skips")}
        return totals | {"search_steps": counters.steps - sum(bounded.values())} | bounded

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        for variable in variables:
            if (dtype := tf.as_dtype(variable.dtype).name) not in ("float32", "float64"):
                raise TypeError(
                    f"{type(self).__name__}: weights must be float32 or float64. For half "
                    "precision use a 'mixed_' policy; store a complex weight as two real ones. "
                    f"Received: weight={variable.name!r}, dtype={dtype}"
                )
            if getattr(variable, "constraint", None) and self.updater.learning_rate.is_ignored:
                raise ValueError(
                    f"{type(self).__name__}: BFGS does not support a constraint. Build it into the "
                    "model, as softplus(w) does for w > 0, or use MSLAdam(). "
                    f"Received: weight={variable.name!r}"
                )
        super().build(variables)
        if variables:
            self.updater.variables.build(list(variables))
        with tf.init_scope():
            self._saved_state.load_pending_slots()

    @without_autograph
    def apply(
        self,
        grads: Sequence[tf.Tensor | None],
        trainable_variables: Sequence[keras.Variable] | None = None,
    ) -> None:
        """Take one step on `grads`, as any Keras optimizer does."""
        given = None if trainable_variables is None else list(trainable_variables)
        weights = _compat.get_trainable_variables(self) if given is None else given
        keras_apply = super().apply

        def proceed() -> None:
            if len(grads) and given:
                self.build(given)
            self.updater.accumulate_loss()
            with patches.set_thread_state("observer", patches.Observer()):  # already intercepted
                keras_apply(_keep_finite_statistics(grads, weights), given)

        # A wrapper's call was already intercepted. During a replay, the source is a later update's.
        has_source = get_replica_index() in self.updater.loss_sources
        if has_source and patches.thread_state.observer is None:
            return proceed()
        return patches.intercept_apply(proceed, self, grads, weights)

    @without_autograph
    def minimize(self, loss_fn: Callable[[], Nest], variables: Nest, has_aux: bool = False) -> Nest:
        """Take one step on `loss_fn()`, which the search may evaluate several times.

        Keras variables that it changes, such as seeds, moving statistics and metrics, advance once.

        Args:
            loss_fn: a function of no arguments that returns the loss.
            variables: the weights to update, in any nest.
            has_aux: whether `loss_fn` returns `(loss, aux)`.

        Returns:
            The loss before the step, or `(loss, aux)` if `has_aux`.
        """
        if not callable(loss_fn):
            raise TypeError(f"`loss_fn` must be a function. Received: loss_fn={loss_fn!r}")
        if not (weights := tf.nest.flatten(variables)):
            raise ValueError("`variables` is empty. Build the model before the first step.")
        self.build(weights)

        def step_fn() -> Nest:
            with tf.GradientTape() as tape:
                result = with_autograph(loss_fn)()
                loss, aux = split_loss_and_aux(result, has_aux, self.updater.variables.dtype)
                scaled_loss = self.scale_loss(loss)
            self.apply(tape.gradient(scaled_loss, weights), weights)
            return (loss, aux) if has_aux else loss

        if patches.thread_state.observer is not None:  # inside an instrumented step
            return step_fn()
        result = StepRecorder(step_fn, [self.updater], self._trace_metadata).run()
        return nonfinite_checks.guard_result(result, [self.updater])

    def get_config(self) -> dict[str, object]:
        common = {key: config.serialize(x) for key, x in super().get_config().items()}
        return common | {
            "learning_rate": self.updater.learning_rate.get_config(),
            "method": config.serialize(self.method),
            "jit_update": self.jit_update,
        }

    @classmethod
    def from_config(cls, saved: dict[str, Any], custom_objects: object = None) -> Self:
        rebuilt = {key: config.deserialize(value) for key, value in saved.items()}
        return super().from_config(rebuilt, custom_objects)

    def save_own_variables(self, store: MutableMapping[str, NDArray]) -> None:
        for name, array in self._saved_state.save().items():
            store[name] = array

    def load_own_variables(self, store: Mapping[str, NDArray]) -> None:
        self._saved_state.load(store)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: object) -> Nest:
        children = super()._trackable_children(save_type, **kwargs)
        return (
            self._saved_state.replace_children(children) if save_type == "checkpoint" else children
        )
