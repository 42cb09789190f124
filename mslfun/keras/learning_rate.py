"""`optimizer.learning_rate`: a bound before the first step, and the next step's size after it."""

import warnings
from collections.abc import Callable

import attrs
import keras
import tensorflow as tf

from mslfun import _validation, extend
from mslfun._tree_utils import cast_like, tree_where
from mslfun.extend.types import Info
from mslfun.keras._compat import Optimizer
from mslfun.keras.distribution import assign_variable, read_variable
from mslfun.keras.state_variables import PackedVariable, StateVariables

UNBOUNDED = float(tf.float32.max)  # finite, for `tf.debugging.enable_check_numerics`
_SATURATED_SCALE = 1e12


@attrs.frozen(eq=False)
class LearningRateState:
    """The effect of all assignments. The field names are keys in saved files."""

    max_step_size: tf.Tensor = 0.0
    has_max_step_size: tf.Tensor = False
    overrides_constructor: tf.Tensor = False  # the constructor's bound no longer applies
    step_size_scale: tf.Tensor = 0.0
    has_step_size_scale: tf.Tensor = False
    assigned_step_size: tf.Tensor = 0.0
    is_next_step_assigned: tf.Tensor = False
    was_last_step_assigned: tf.Tensor = False
    unscaled_step_size: tf.Tensor = 0.0  # the rule's latest nonzero step size

    def scale(self, step_size: tf.Tensor) -> tf.Tensor:
        """Scale the rule's `step_size`, but not above both it and the assigned step size."""
        # Without that limit, a ratio from the warm-up or the end of a run would cause divergence.
        limit = tf.maximum(step_size, cast_like(self.assigned_step_size, step_size))
        scaled = tf.minimum(step_size * cast_like(self.step_size_scale, step_size), limit)
        return tf.where(self.has_step_size_scale, scaled, step_size)


class LearningRate:
    """Maps assignments to `variable`, which users read, to a bound and a scale on the step size."""

    def __init__(
        self,
        optimizer: Optimizer,
        variable: keras.Variable,
        variables: StateVariables,
        value: object,
    ) -> None:
        self._optimizer, self.variable, self._variables = optimizer, variable, variables
        self.schedule: Callable[..., tf.Tensor] | None = value if callable(value) else None
        is_number = value is not None and not callable(value)
        self.constructor_bound = self._validate(value) if is_number else UNBOUNDED
        initial = LearningRateState(self.constructor_bound if is_number else 0.0, is_number)
        # Code that resets an optimizer by zeroing its variables skips names with "learning_rate".
        self.state = PackedVariable(optimizer, "learning_rate_state", initial, tf.float32)
        self.has_warned = False  # that a constant bound limited most steps of a fit
        variable.assign = self.assign
        if value is not None:
            self.publish(self.constructor_bound if is_number else self.evaluate_schedule())

    def _validate(self, value: object) -> float:
        owner, interval = type(self._optimizer).__name__, _validation.NON_NEGATIVE_OR_INFINITE
        return min(_validation.validate_float(owner, "learning_rate", value, interval), UNBOUNDED)

    @property
    def is_ignored(self) -> bool:
        """Whether the rule needs step sizes near 1, so that any bound or scale would stall it."""
        return extend.get_traits(self._optimizer.method.rule).unit_step

    def publish(self, value: tf.Tensor | float) -> None:
        """Set the value that users read, without the effect of an assignment."""
        assign_variable(self.variable, tf.cast(value, self.variable.dtype))

    def set_schedule(self, schedule: Callable[..., tf.Tensor] | None) -> None:
        """Replace every bound and scale by `schedule`."""
        self.schedule = schedule
        self.state.write(LearningRateState(overrides_constructor=True))
        if schedule is not None:
            self.publish(self.evaluate_schedule())
        elif tf.executing_eagerly():
            self.publish_planned_step_size()

    def evaluate_schedule(self) -> tf.Tensor | None:
        if self.schedule is None:
            return None
        takes_step = isinstance(self.schedule, keras.optimizers.schedules.LearningRateSchedule)
        arguments = [self._optimizer.applied_batches] if takes_step else []
        return tf.cast(self.schedule(*arguments), tf.float32)

    def read_state(self) -> LearningRateState:
        return self.state.initial if self.is_ignored else self.state.read()

    def get_bound(self, state: LearningRateState, scheduled: tf.Tensor | None = None) -> tf.Tensor:
        """Return the upper bound on the step size, given the schedule's value if there is one."""
        if self.is_ignored:
            return tf.constant(UNBOUNDED)
        bound = self._limit(
            state, tf.where(state.has_max_step_size, state.max_step_size, UNBOUNDED)
        )
        return bound if scheduled is None else tf.minimum(bound, scheduled)

    def read_bound(self) -> tf.Tensor:
        return self.get_bound(self.read_state())

    def _limit(self, state: LearningRateState, value: tf.Tensor) -> tf.Tensor:
        limited = tf.minimum(value, self.constructor_bound)
        return tf.where(state.overrides_constructor, value, limited)

    def assign(self, value: tf.Tensor | float) -> tf.Tensor:
        """Set the bound before the first step, and the next step's size afterwards."""
        value = tf.cast(
            value if tf.is_symbolic_tensor(value) else self._validate(value), tf.float32
        )
        state, current = self.state.read(), tf.cast(read_variable(self.variable), tf.float32)
        has_started, bound = self._variables.counters.read().steps > 0, self.get_bound(state)
        size = tf.where(has_started, self._limit(state, value), value)
        if tf.executing_eagerly() and size < value and not self.is_ignored:
            warnings.warn(
                f"The assigned learning_rate={float(value):g} is limited to {float(size):g}, the "
                "constructor's `learning_rate`. Omit that argument to allow larger steps.",
                stacklevel=2,
            )
        # If the bound set the current step size, it follows the assigned value, and a saturated
        # scale holds later steps at it, as under Adam.
        is_bounded = current >= bound
        scale = tf.math.divide_no_nan(size, state.unscaled_step_size)
        during_training = attrs.evolve(
            state,
            max_step_size=tf.where(is_bounded, size, tf.maximum(bound, size)),
            has_max_step_size=bound < UNBOUNDED,
            step_size_scale=tf.where(is_bounded, _SATURATED_SCALE, scale),
            has_step_size_scale=state.unscaled_step_size > 0,
            assigned_step_size=size,
            is_next_step_assigned=True,
        )
        updated = tree_where(has_started, during_training, LearningRateState(size, True, True))
        # Writing back a value that the optimizer chose has no effect.
        is_users_value = tf.where(has_started, state.was_last_step_assigned, bound < UNBOUNDED)
        self.state.write(tree_where((value == current) & ~is_users_value, state, updated))
        self.publish(size)
        return size

    def record_step(
        self, state: LearningRateState, unscaled: tf.Tensor, bound: tf.Tensor, info: Info
    ) -> None:
        """Publish the size of the step for which the rule proposed `unscaled`."""
        unscaled, size = (tf.abs(tf.cast(x, tf.float32)) for x in (unscaled, info.step_size))
        # Under an assignment on every step, publish the rule's scaled size. Otherwise
        # `learning_rate *= 0.999` would keep the size of the first warm-up step forever.
        is_repeated = state.is_next_step_assigned & state.was_last_step_assigned
        size = tf.where(is_repeated, tf.minimum(state.scale(unscaled), bound), size)
        previous = read_variable(self.variable)
        self.publish(tf.where(info.accepted, cast_like(size, previous), previous))
        updated = attrs.evolve(
            state,
            is_next_step_assigned=False,
            was_last_step_assigned=state.is_next_step_assigned,
            unscaled_step_size=tf.where(unscaled > 0, unscaled, state.unscaled_step_size),
        )
        self.state.write(tree_where(info.skipped, state, updated))

    def publish_planned_step_size(self) -> None:
        """Publish the step size without annealing, so that `learning_rate /= 10` does not stall.

        A pending assignment, which was relative to an annealed step, keeps only its ratio.
        """
        if not self._variables.weights:
            return
        state, previous = self.read_state(), read_variable(self.variable)
        bound = self.get_bound(state, self.evaluate_schedule())
        current, zero = self._variables.read_state(bound), tf.zeros((), tf.int64)
        clock = attrs.evolve(current.clock, start_step=zero, end_step=zero)
        norm = tf.zeros_like(clock.max_step_size)
        plan = extend.plan_step(self._optimizer.method.rule, current.rule, clock, norm)
        unscaled = tf.cast(plan.step_size, tf.float32)
        is_known = (unscaled > 0) & (clock.step > 0)
        flags = {"is_next_step_assigned": False, "was_last_step_assigned": False}
        updated = attrs.evolve(state, unscaled_step_size=unscaled, **flags)
        self.state.write(tree_where(is_known, updated, state))
        size = cast_like(tf.minimum(state.scale(unscaled), bound), previous)
        self.publish(tf.where(is_known, size, previous))

    def get_config(self) -> object:
        """Return the constructor's `learning_rate`, or the bound that has replaced it."""
        if self.schedule is not None:
            return keras.saving.serialize_keras_object(self.schedule)
        state = self.state.read()
        bound = float(
            self.get_bound(state) if state.overrides_constructor else self.constructor_bound
        )
        return bound if bound < UNBOUNDED else None
