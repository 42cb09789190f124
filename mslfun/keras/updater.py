"""Runs the engine's step on an optimizer's variables.

The gradients alone suffice for a step. A `LossSource` adds the loss and trials where it can.
"""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator

import attrs
import keras
import tensorflow as tf

from mslfun import extend
from mslfun._engine import step as engine
from mslfun._engine.loss_evaluation import EvaluateLoss, LossEvaluator
from mslfun._engine.xla import TracedFunction, trace_function
from mslfun._tree_utils import Nest, cast_like
from mslfun.extend.types import StepSizeSource
from mslfun.keras import _compat, distribution, patches
from mslfun.keras.distribution import assign_variable, get_key, get_local_values, read_variable
from mslfun.keras.learning_rate import LearningRate
from mslfun.keras.parameter_groups import WeightGroups
from mslfun.keras.replay import Replay, open_trials
from mslfun.keras.state_variables import StateVariables

_RANDOM_LOSS_ADVICE = (
    "Use keras.random with a keras.random.SeedGenerator, or MSLAdam(), which accepts such a loss."
)


class NoReplay(enum.Enum):
    """Why the loss of an update cannot be re-evaluated. The value completes an error message."""

    NOT_INSTRUMENTED = "`apply_gradients` was called outside a step that mslfun runs"
    NO_TAPE = "the gradients did not come from `tape.gradient(loss, weights)` in this step"
    SEVERAL_BATCHES = "the gradients come from several batches"
    NESTED = "`apply` was called inside tf.cond, tf.while_loop or a nested tf.function"
    TPU = "a step cannot be replayed on a TPU"
    NO_SEARCH = "the rule planned no search"


@dataclasses.dataclass(frozen=True)  # a strategy would traverse an attrs record as a nest
class LossSource:
    """The loss from which one replica's gradients were computed."""

    loss: tf.Tensor | None
    replay: Replay | NoReplay
    gradients: dict[int, tf.Tensor] | None = None  # by weight key, if others are applied
    loss_scale: tf.Tensor | None = None  # the factor on `loss` and `gradients`

    def unscale(self, x: tf.Tensor) -> tf.Tensor:
        return x if self.loss_scale is None else x / cast_like(self.loss_scale, x)


def unwrap_optimizer(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Return the optimizers inside a `LossScaleOptimizer` or `MultiOptimizer`, or `optimizer`."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def get_updaters(optimizers: Iterable[keras.Optimizer]) -> list[Updater]:
    leaves = [leaf for optimizer in optimizers for leaf in unwrap_optimizer(optimizer)]
    return list(dict.fromkeys(x.updater for x in leaves if isinstance(x, _compat.Optimizer)))


def apply_gradients(
    proceed: patches.Proceed,
    optimizer: keras.Optimizer,
    applied: dict[int, tf.Tensor],
    sources: dict[Updater, LossSource],
) -> None:
    """Run the outermost `optimizer.apply`, with a loss source for each updater that it wraps."""
    is_dynamic = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    scale = optimizer.scale_loss(tf.ones(())) if is_dynamic or optimizer.loss_scale_factor else None
    replica = distribution.get_replica_index()
    with patches.set_thread_state("observer", None), contextlib.ExitStack() as stack:
        for updater, source in sources.items():
            updater.has_dynamic_loss_scale = is_dynamic
            updater.loss_sources[replica] = dataclasses.replace(source, loss_scale=scale)
            stack.callback(updater.loss_sources.pop, replica)
        proceed()

    def count_skip(updater: Updater, scales: Nest, losses: Nest) -> None:
        # The wrapper halves its scale if it drops a batch, and never calls the inner optimizer.
        previous_scale, loss = get_local_values(scales)[0], get_local_values(losses)[0]
        is_skipped = optimizer.scale_loss(tf.ones(())) <= previous_scale / 2
        is_overflow = tf.math.is_finite(loss) & (previous_scale > 1)
        increment = functools.partial(updater.variables.increment_counters, overflows=is_overflow)
        tf.cond(is_skipped, lambda: increment(skips=1), lambda: None)

    for updater, source in sources.items() if is_dynamic else ():
        if any(get_key(weight) in applied for weight in updater.variables.weights):
            loss = scale if source.loss is None else distribution.sum_over_replicas(source.loss)
            distribution.merge_call(functools.partial(count_skip, updater), scale, loss)


def _densify(gradient: tf.Tensor, weight: keras.Variable) -> tf.Tensor:
    dense = tf.cast(tf.convert_to_tensor(gradient, dtype_hint=weight.dtype), weight.dtype)
    return dense if dense.shape == weight.shape else tf.broadcast_to(dense, weight.shape)


class Updater:
    """Owns an optimizer's state and its update, outside of Keras's attribute tracking."""

    def __init__(
        self, optimizer: _compat.Optimizer, variable: keras.Variable, rate: object
    ) -> None:
        self.optimizer, self.variables = optimizer, StateVariables(optimizer)
        self.learning_rate = LearningRate(optimizer, variable, self.variables, rate)
        self.loss_sources: dict[int, LossSource] = {}  # by replica, during `apply_gradients`
        self.has_dynamic_loss_scale = False
        self._weights_before_lookahead: distribution.Snapshot = {}
        self._traced_method = optimizer.method
        self._traces: dict[tuple[object, ...], TracedFunction] = {}

    @property
    def needs_trials(self) -> bool:
        return extend.get_traits(self.optimizer.method.rule).needs_trials

    @property
    def needs_lookahead(self) -> bool:
        return extend.get_traits(self.optimizer.method.direction).look_ahead

    def apply_lookahead(self) -> None:
        """Move the weights to the point at which the method needs the gradient."""
        if self.needs_lookahead:
            variables, method = self.variables, self.optimizer.method
            self._weights_before_lookahead = distribution.take_snapshot(variables.weights)
            memory = tf.nest.map_structure(read_variable, variables.memory)
            state = attrs.evolve(variables.read_state(0.0), memory=memory)
            params = variables.layout.pack([*map(read_variable, variables.weights)])
            point = variables.layout.unpack(engine.compute_gradient_point(method, params, state))
            for weight, value in zip(variables.weights, point, strict=True):
                assign_variable(weight, value)

    def undo_lookahead(self) -> None:
        distribution.restore_snapshot(self._weights_before_lookahead)
        self._weights_before_lookahead = {}

    def accumulate_loss(self) -> None:
        """Add this batch's loss to the sum that accompanies the accumulated gradients."""
        source = self.loss_sources[distribution.get_replica_index()]

        def add_loss(losses: Nest) -> None:
            term = tf.stack([get_local_values(losses)[0], 1])
            assign_variable(total, read_variable(total) + term)

        if (total := self.variables.accumulated_loss) is not None and source.loss is not None:
            loss = source.unscale(tf.cast(source.loss, tf.float64))
            distribution.merge_call(add_loss, distribution.sum_over_replicas(loss))

    def update(self, grads: list[tf.Tensor], indices: tuple[int, ...]) -> None:
        """Update the weights at `indices`. Each replica calls this with its own gradients."""
        source = self.loss_sources[distribution.get_replica_index()]
        weights = [self.variables.weights[i] for i in indices]
        accumulates = self.variables.accumulated_loss is not None
        if self.needs_lookahead and (
            self.has_dynamic_loss_scale or accumulates or not self._weights_before_lookahead
        ):
            raise ValueError(
                "A look-ahead gradient needs `fit` or `optimizer.minimize`, without gradient "
                "accumulation or dynamic loss scaling. Use HeavyBall, or 'mixed_bfloat16'."
            )
        losses = [] if source.loss is None else [tf.cast(source.loss, self.variables.dtype)]
        raw = [_densify(source.gradients[get_key(v)], v) for v in weights if source.gradients]
        applied = [_densify(g, v) for g, v in zip(grads, weights, strict=True)]
        losses, raw = tf.nest.map_structure(source.unscale, (losses, raw))
        losses, raw, applied = distribution.sum_over_replicas((losses, raw, applied))
        clipped = self.optimizer.clip_gradients(applied)
        gradients = raw or applied, clipped if raw or clipped is not applied else []
        step = functools.partial(self._step_across_replicas, indices, source)
        distribution.merge_call(step, gradients, losses, source.replay)

    def _step_across_replicas(
        self, indices: tuple[int, ...], source: LossSource, grads: Nest, losses: Nest, replays: Nest
    ) -> None:
        variables, method = self.variables, self.optimizer.method
        loss = next(iter(get_local_values(losses)[0]), None)
        if variables.accumulated_loss is not None:
            total, count = tf.unstack(read_variable(variables.accumulated_loss))
            assign_variable(variables.accumulated_loss, tf.zeros(2, tf.float64))
            if loss is not None and not self.needs_trials:
                loss = cast_like(total / count, loss)
        self.undo_lookahead()
        variables.initialize_memory()
        decay = self.optimizer.weight_decay
        decay = None if decay is None else cast_like(decay, tf.zeros((), variables.dtype))
        inputs = list(get_local_values(grads)), loss, decay, self.learning_rate.evaluate_schedule()

        reason = source.replay if isinstance(source.replay, NoReplay) else None
        if (
            not reason
            and tf.executing_eagerly()
            and not (self.needs_trials or self._is_search_step())
        ):
            reason = NoReplay.NO_SEARCH
        step: Callable[..., None] = functools.partial(
            self._run_step, indices, reason, None if reason else (replays, source)
        )
        # An eager step without a replay runs no user code, so it is traced for speed.
        self._traced_method = self._traced_method if self._traces else method
        if reason and tf.executing_eagerly() and method is self._traced_method:
            step = self._traces.setdefault((indices, reason), trace_function(step))
        step(*inputs)

    def _is_search_step(self) -> bool:
        bound = self.learning_rate.read_bound()
        state, zero = self.variables.read_state(bound), tf.zeros((), self.variables.dtype)
        plan = extend.plan_step(self.optimizer.method.rule, state.rule, state.clock, zero)
        return plan.should_search is None or bool(plan.should_search)

    def _make_evaluator(
        self, groups: WeightGroups, replays: Nest, source: LossSource
    ) -> LossEvaluator:
        @contextlib.contextmanager
        def open_evaluator() -> Iterator[EvaluateLoss]:
            def evaluate(point: list[tf.Tensor]) -> tf.Tensor:
                for device in range(groups.device_count):
                    groups.write_weights(point, device)
                return source.unscale(evaluate_loss())

            with open_trials(replays, groups.weights) as evaluate_loss:
                yield evaluate

        is_first = tf.executing_eagerly() and not self.variables.read_counters_on_host().steps
        return LossEvaluator(open_evaluator, _RANDOM_LOSS_ADVICE, True, check_eagerly=is_first)

    def _run_step(
        self,
        indices: tuple[int, ...],
        reason: NoReplay | None,
        replay: tuple[Nest, LossSource] | None,
        gradients: list[tuple[list[tf.Tensor], list[tf.Tensor]]],
        loss: tf.Tensor | None,
        decay: tf.Tensor | None,
        scheduled: tf.Tensor | None,
    ) -> None:
        method, weights = self.optimizer.method, WeightGroups(self.optimizer, indices)
        groups, *mirrors = (
            weights.read_groups(*gradients[min(device, len(gradients) - 1)], decay, device)
            for device in range(weights.device_count)
        )
        rate, unscaled = self.learning_rate.read_state(), []
        bound = self.learning_rate.get_bound(rate, scheduled)

        def scale_step_size(step_size: tf.Tensor) -> tf.Tensor:
            unscaled.append(step_size)
            assigned = cast_like(rate.assigned_step_size, step_size)
            return tf.where(rate.is_next_step_assigned, assigned, rate.scale(step_size))

        evaluator = self._make_evaluator(weights, *replay) if replay else None
        mirrored = [group for mirror in mirrors for group in mirror]
        message = reason.value if reason else ""
        inputs = engine.StepInputs(groups, loss, evaluator, message, mirrored, scale_step_size)
        params, state, info = engine.run_step(
            method, inputs, lambda: self.variables.read_state(bound)
        )
        for device in range(weights.device_count):
            weights.write_weights(params[device * len(groups) : (device + 1) * len(groups)], device)
        assigned_source = StepSizeSource.LEARNING_RATE.value
        source = tf.where(rate.is_next_step_assigned, assigned_source, info.step_size_source)
        # A `StepRecorder` counts its own batches.
        is_tape_loop = reason is NoReplay.NOT_INSTRUMENTED
        batch_count = is_tape_loop * (self.optimizer.gradient_accumulation_steps or 1)
        self.variables.write_state(state, attrs.evolve(info, step_size_source=source), batch_count)
        self.learning_rate.record_step(rate, unscaled[0], bound, info)
        if total_steps := extend.get_traits(method.rule).total_steps:
            n = self.variables.counters.read()  # if `fit` also ends here, it publishes afterwards
            has_ended = (n.steps == total_steps) & (n.batches + 1 != n.end_batch)
            tf.cond(has_ended, self.learning_rate.publish_planned_step_size, lambda: None)
