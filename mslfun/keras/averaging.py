"""The running average of a model's weights, for a `fit` that cannot anneal the step size.

One buffer per weight holds the average while the model trains. From the end of an epoch to the
next training batch the two are swapped: the model holds the average, and the buffer the iterate.
"""

from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from mslfun import extend
from mslfun._engine.input_validation import without_autograph
from mslfun._tree_utils import Nest, cast_like, flatten_with_paths
from mslfun.keras import _compat
from mslfun.keras.distribution import Variable, assign_variable, merge_call, read_variable
from mslfun.keras.instrumentation import get_model_updaters, get_optimizers
from mslfun.keras.updater import unwrap_optimizer

_DECAY_POWER = 16  # step t has weight 16 / (t + 16) in the average
_UPDATE_INTERVAL = 7  # odd, so that an oscillation of period 2 averages out


def _get_averaged_weights(model: keras.Model) -> list[tuple[Variable, int]]:
    """Return the trainable weights and the moving statistics, each with its first averaged step."""
    weights = [v for v in model.trainable_weights if not getattr(v, "overwrite_with_gradient", 0)]
    pairs = [(weight, 0) for weight in weights]
    for layer in _compat.get_layers(model):
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable and layer.built:
            # They already lag the weights, so wait until the average spans three such lags.
            first_step = round(3 * _DECAY_POWER / max(1 - layer.momentum, 1e-9))
            pairs += [(layer.moving_mean, first_step), (layer.moving_variance, first_step)]
    return pairs


class WeightAverage:
    """The average that one train function updates. Its first step allocates the variables.

    Attributes:
        is_requested: whether `make_train_function` must add the update to the training step.
    """

    def __init__(self, iterations: keras.Variable) -> None:
        self._iterations = iterations
        self.is_requested = False
        self.weights: list[Variable] = []
        self._pending: dict[str, NDArray] = {}  # loaded, and assigned by the next `fit`

    def _allocate(self, model: keras.Model) -> None:
        if self.weights:
            return
        pairs, self._buffers = _get_averaged_weights(model), []
        self.weights, self._first_steps = [x for x, _ in pairs], [step for _, step in pairs]
        with tf.init_scope(), model.distribute_strategy.scope():
            # The step count, the step of the last update, is_swapped, and the swap's fingerprint.
            self._counters = tf.Variable(tf.zeros(4, tf.int64), trainable=False)
            for weight in self.weights:
                with model.distribute_strategy.extended.colocate_vars_with(
                    _compat.get_tf_variable(weight)
                ):
                    self._buffers += [tf.Variable(tf.zeros(weight.shape, weight.dtype), False)]
        # Each is one call, so that a KeyboardInterrupt cannot leave the weights partly swapped.
        self.swap_in = tf.function(self._swap_in, autograph=False)
        self.swap_out = tf.function(self._swap_out, autograph=False)

    def _get_variables(self) -> dict[str, tf.Variable]:
        state = {"counters": self._counters, "buffers": self._buffers} if self.weights else {}
        return flatten_with_paths(state)

    def get_state(self) -> dict[str, NDArray]:
        if not (self.weights and read_variable(self._counters)[0]):
            return self._pending
        return {name: read_variable(v).numpy() for name, v in self._get_variables().items()}

    def set_state(self, saved: dict[str, NDArray]) -> None:
        """Replace the state; the next step restarts the average if `saved` is empty."""
        self._pending = saved
        if self.weights:
            assign_variable(self._counters, tf.zeros(4, tf.int64))

    def assign_pending(self, model: keras.Model) -> None:
        """Continue a loaded average, unless it is of other trainable weights."""
        if not self._pending:
            return
        self._allocate(model)
        saved, self._pending, variables = self._pending, {}, self._get_variables()
        if {k: x.shape for k, x in saved.items()} == {k: v.shape for k, v in variables.items()}:
            for name, variable in variables.items():
                assign_variable(variable, tf.constant(saved[name], variable.dtype))

    def _set_counters(self, *values: tf.Tensor | int) -> None:
        assign_variable(self._counters, tf.convert_to_tensor(values, tf.int64))

    def _update_buffers(self, start: tf.Tensor, end: tf.Tensor) -> None:
        """Give the current weights the compound weight of the steps from `start` to `end`."""
        offsets = tf.constant(np.arange(_DECAY_POWER), tf.float64)
        decay = tf.reduce_prod(
            (cast_like(start, offsets) + offsets) / (cast_like(end, offsets) + offsets)
        )
        decays = {step: tf.where(end > step, decay, 0) for step in set(self._first_steps)}
        for weight, buffer, step in zip(
            self.weights, self._buffers, self._first_steps, strict=True
        ):
            x = read_variable(weight)
            # A restart has decay 0, and must discard even a buffer that is not finite.
            lag = tf.math.multiply_no_nan(read_variable(buffer) - x, cast_like(decays[step], x))
            assign_variable(buffer, x + lag)

    def record_step(self, model: keras.Model) -> None:
        self._allocate(model)
        step, updated_step, _, _ = tf.unstack(read_variable(self._counters))
        step += 1
        is_due = step - updated_step >= _UPDATE_INTERVAL
        tf.cond(is_due, lambda: self._update_buffers(updated_step, step), lambda: None)
        self._set_counters(step, tf.where(is_due, step, updated_step), 0, 0)

    def _compute_fingerprint(self) -> tf.Tensor:
        """Hash the weights and the optimizer's step count, to detect an assignment to either."""
        values = map(read_variable, [self._iterations, *self.weights])
        hashes = tf.concat([tf.fingerprint(x[None]) for x in values], 1)
        return tf.bitcast(tf.fingerprint(hashes)[0], tf.int64)

    def _swap(self) -> None:
        for weight, buffer in zip(self.weights, self._buffers, strict=True):
            x, other = read_variable(weight), read_variable(buffer)
            assign_variable(weight, other)
            assign_variable(buffer, x)

    def _swap_in(self) -> None:
        """Give the model the average, projected onto its constraints."""
        step, updated_step, is_swapped, _ = tf.unstack(read_variable(self._counters))

        def swap() -> None:
            self._update_buffers(updated_step, step)
            self._swap()
            for weight in self.weights:
                if weight.constraint is not None:
                    assign_variable(weight, weight.constraint(read_variable(weight)))
            self._set_counters(step, step, 1, self._compute_fingerprint())

        tf.cond((step > 0) & (is_swapped == 0), swap, lambda: None)

    def _swap_out(self, is_resumed: tf.Tensor) -> None:
        """Give the model the iterate. If its weights were assigned, restart the average there."""
        step, updated_step, is_swapped, fingerprint = tf.unstack(read_variable(self._counters))
        is_unchanged = (is_swapped > 0) & (fingerprint == self._compute_fingerprint())
        tf.cond(is_unchanged, self._swap, lambda: None)
        # A fit that stopped within an epoch has no fingerprint, so only `initial_epoch` resumes it.
        keep = cast_like(tf.where(is_swapped > 0, is_unchanged, is_resumed), step)
        self._set_counters(keep * step, keep * updated_step, 0, 0)


def add_update[**P](train_step: Callable[P, Nest], model: keras.Model) -> Callable[P, Nest]:
    """Return `train_step`, followed by the update that an `AveragingCallback` requested."""
    updaters = get_model_updaters(model)
    if not (updaters and (average := updaters[0].optimizer.weight_average).is_requested):
        return train_step

    @without_autograph
    def train_and_average(*args: P.args, **kwargs: P.kwargs) -> Nest:
        logs = train_step(*args, **kwargs)
        merge_call(lambda: average.record_step(model))
        return logs

    return train_and_average


class AveragingCallback(keras.callbacks.Callback):
    """Averages the weights if the `fit` cannot anneal. It must precede the user's callbacks.

    The model has one average, whose state is saved with the first of its MSL optimizers.
    """

    def __init__(self, others: Sequence[keras.callbacks.Callback]) -> None:
        super().__init__()
        self._early_stopping = any(isinstance(c, keras.callbacks.EarlyStopping) for c in others)
        self._average: WeightAverage | None = None
        self._starting_epoch: int | None = None
        self._has_trained = False

    def _select_train_function(self) -> WeightAverage | None:
        """Select one of two train functions, so that an annealed fit has no averaging ops."""
        model = self.model
        members = [x for optimizer in get_optimizers(model) for x in unwrap_optimizer(optimizer)]
        owners = [member for member in members if isinstance(member, _compat.Optimizer)]
        if not owners or model.train_function is None:
            return None
        unaveraged = model.train_function = getattr(
            model.train_function, "unaveraged", model.train_function
        )
        owner, previous = owners[0], owners[0].weight_average
        traits = [extend.get_traits(optimizer.method.rule) for optimizer in owners]
        # Data of unknown length anneals from its second epoch.
        is_length_unknown = not self.params.get("steps") and self.params.get("epochs") == 1
        if (
            not (self._early_stopping or is_length_unknown)
            or any(member.use_ema for member in members)
            or any(rule.total_steps or not rule.average_weights for rule in traits)
        ):
            previous.set_state({})
            return None
        if not hasattr(unaveraged, "averaged"):
            average = owner.weight_average = WeightAverage(owner.applied_batches)
            average.is_requested = True
            model.make_train_function(force=True)
            average.is_requested = False
            unaveraged.averaged = model.train_function, average
        averaged, owner.weight_average = unaveraged.averaged

        def train_function(iterator: object) -> Nest:
            self._has_trained = True  # a custom loop that runs callbacks never gets here
            return averaged(iterator)

        vars(train_function)["unaveraged"], model.train_function = unaveraged, train_function
        if owner.weight_average is not previous:
            owner.weight_average.set_state(previous.get_state())
        return owner.weight_average

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._starting_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        """Return to the iterate only now, because `on_epoch_begin` may load or assign weights."""
        epoch, self._starting_epoch = self._starting_epoch, None
        if epoch is None:
            return
        self._average = self._average or self._select_train_function()
        if self._average:
            self._average.assign_pending(self.model)
            if self._average.weights:
                self._average.swap_out(tf.constant(epoch > 0))

    def on_test_begin(self, logs: object = None) -> None:
        if self._has_trained and self._average and self._average.weights:
            self._average.swap_in()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self.on_test_begin()

    def on_train_end(self, logs: object = None) -> None:
        function = self.model.train_function
        self.model.train_function = getattr(function, "unaveraged", function)
