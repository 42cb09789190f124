"""Records a training step, so that it can be replayed, and rolled back if it was not finite."""

import dataclasses
import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from mslfun._engine.input_validation import with_autograph, without_autograph
from mslfun._tree_utils import Nest
from mslfun.keras import _compat, distribution, gradient_tracking, nonfinite_checks, patches
from mslfun.keras.distribution import Snapshot, Variable, get_copies, get_key, take_snapshot
from mslfun.keras.replay import Replay, get_current_graph, sum_loss
from mslfun.keras.updater import (
    LossSource,
    NoReplay,
    Updater,
    apply_gradients,
    get_updaters,
    unwrap_optimizer,
)

_MAX_STATE_SIZE = 2**14  # a larger non-trainable variable counts as frozen until it is assigned


def get_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Return those that `model` or its sub-models hold as attributes, or in containers."""
    owners = [layer for layer in _compat.get_layers(model) if isinstance(layer, keras.Model)]
    values = [value for owner in owners for value in vars(owner).values()]
    for value in values[:]:
        if isinstance(value, list | tuple | dict):
            values += value.values() if isinstance(value, dict) else value
    return [value for value in values if isinstance(value, keras.Optimizer)]


def get_model_updaters(model: keras.Model) -> list[Updater]:
    return get_updaters(get_optimizers(model))


def _find_mutable_variables(model: keras.Model) -> list[Variable]:
    """Return the variables that a forward pass may write without calling the `assign` hook."""
    excluded: list[Variable] = []
    variables: list[Variable] = []
    for layer in _compat.get_layers(model):
        is_frozen = isinstance(layer, keras.layers.BatchNormalization) and not layer.trainable
        excluded += layer.variables if is_frozen else _compat.get_trainable_variables(layer)
        variables += [v for v in vars(layer).values() if isinstance(v, tf.Variable)]
    excluded_keys = set(map(get_key, excluded))
    variables += [
        v
        for v in model.non_trainable_variables
        if get_key(v) not in excluded_keys
        and v.shape.num_elements() <= _MAX_STATE_SIZE
        and v.dtype not in ("int8", "uint8")  # quantized kernels
    ]
    # XLA cannot capture a string variable, or a variable on another device than the weights.
    with tf.init_scope():
        devices = {get_copies(v)[0].device for v in excluded} or {tf.zeros(()).device}
    return [
        v
        for v in variables
        if not (v.trainable or v.dtype == "string") and get_copies(v)[0].device in devices
    ]


@dataclasses.dataclass
class TraceMetadata:
    """Facts from earlier calls of a step, since a traced `tf.function` calls no hooks again."""

    assigned_variables: dict[int, Variable] = dataclasses.field(default_factory=dict)
    has_nested_update: bool = False


@dataclasses.dataclass(eq=False)
class StepRecorder(patches.Observer):
    """Owns one replica's pass through a step: its gradients, its updates and their rollback."""

    step_fn: Callable[[], Nest]
    updaters: list[Updater]
    metadata: TraceMetadata
    model: keras.Model | None = None

    def run(self) -> Nest:
        self._calls: list[gradient_tracking.GradientCall] = []
        self._updates: list[Snapshot] = []  # the weights before each completed update
        self._applied_updaters: list[Updater] = []
        self._graph, self._initial_values, self._skips = distribution.merge_call(self._begin_step)()
        with patches.observe(self):
            result = self.step_fn()
        losses = [sum_loss(call.target) for call in self._calls if call.graph is self._graph]
        distribution.merge_call(self._finish_step, losses)
        return result

    def _begin_step(
        self,
    ) -> Callable[[], tuple[tf.Graph | None, Snapshot, dict[Updater, tf.Tensor]]]:
        """Return what all replicas share, in a closure so that the strategy does not copy it."""
        for updater in self.updaters:
            updater.apply_lookahead()
            if self.model and self.model.steps_per_execution > 1:
                updater.variables.extend_run(self.model.steps_per_execution)
        skips = {updater: updater.variables.counters.read().skips for updater in self.updaters}
        graph, values = (
            get_current_graph(),
            take_snapshot(self.metadata.assigned_variables.values()),
        )
        return lambda: (graph, values, skips)

    def on_assign(self, variable: keras.Variable) -> None:
        is_lifted = self._graph is not None and tf.executing_eagerly()  # as in a layer's `build`
        if not (variable.trainable or is_lifted or get_key(variable) in self._initial_values):
            self.metadata.assigned_variables[get_key(variable)] = variable
            # The assignment may be in a loop body, which joins the step's graph after this read.
            with tf.init_scope() if self._graph is None else self._graph.as_default():
                self._initial_values |= take_snapshot([variable])

    def on_gradient(self, proceed: patches.Proceed, target: Nest, sources: Nest) -> Nest:
        gradients = patches.index_gradients(sources, result := proceed())
        self._calls.append(gradient_tracking.GradientCall(target, {**gradients}))
        return result

    def on_apply(
        self, proceed: patches.Proceed, optimizer: keras.Optimizer, grads: Nest, weights: Nest
    ) -> None:
        is_nested = get_current_graph() is not self._graph or len(unwrap_optimizer(optimizer)) != 1
        self.metadata.has_nested_update |= is_nested
        previous_weights = {} if self.metadata.has_nested_update else take_snapshot(weights)
        applied = patches.index_gradients(weights, grads)
        sources = {x: self._find_loss_source(x, applied) for x in get_updaters([optimizer])}
        apply_gradients(proceed, optimizer, applied, sources)
        gradient_tracking.mark_applied(self._calls, applied)
        self._updates.append(previous_weights)
        self._applied_updaters += sources

    def _find_loss_source(self, updater: Updater, applied: dict[int, tf.Tensor]) -> LossSource:
        calls, is_edited = gradient_tracking.find_source_calls(self._calls, applied)
        if not calls:
            return LossSource(None, NoReplay.NO_TAPE)
        accumulates = bool(updater.optimizer.gradient_accumulation_steps)
        if (len(calls) > 1 or accumulates) and not updater.needs_trials:
            return LossSource(gradient_tracking.compute_mean_loss(calls), NoReplay.SEVERAL_BATCHES)
        call, index = calls[-1], self._calls.index(calls[-1])
        replay: Replay | NoReplay
        replay = Replay(self.step_fn, self.model, self._initial_values, self._updates[:], index)
        if distribution.is_tpu(tf.distribute.get_strategy()):
            replay = NoReplay.TPU
        elif self.metadata.has_nested_update:
            replay = NoReplay.NESTED
        gradients = {**call.unapplied} if is_edited or accumulates else None
        return LossSource(sum_loss(call.target), replay, gradients)

    def _finish_step(self, losses: Nest) -> None:
        """Count the batch, and restore the non-trainable variables if it was not finite."""
        # The skip count does not identify such a batch under loss scaling or accumulation.
        flags = [
            updater.variables.counters.read().skips > skips
            for updater, skips in self._skips.items()
            if not (updater.has_dynamic_loss_scale or updater.optimizer.gradient_accumulation_steps)
        ]
        updaters = dict.fromkeys(self.updaters + self._applied_updaters)
        if len(flags) < len(updaters):
            is_finite, strategy = tf.math.is_finite, tf.distribute.get_strategy()
            flags += [~is_finite(strategy.reduce("SUM", loss, None)) for loss in losses]
            flags += [
                tf.reduce_any(is_finite(value) & ~is_finite(copy.value()))
                for pairs in self._initial_values.values()
                for copy, value in pairs
                if value.dtype.is_floating
            ]
        for updater in updaters:
            updater.undo_lookahead()
            updater.variables.increment_counters(batches=1)
        if self._initial_values and flags:
            roll_back = functools.partial(distribution.restore_snapshot, self._initial_values)
            tf.cond(tf.reduce_any(flags), roll_back, lambda: None)


def instrument_train_step(model: keras.Model, guards_result: bool = False) -> Callable[..., Nest]:
    """Return a version of `model.train_step` that a `StepRecorder` runs."""
    train_step, metadata = model.train_step, TraceMetadata()
    if isinstance(train_step, tf.types.experimental.PolymorphicFunction):
        # A separate trace would hide the step's gradients and updates.
        train_step = with_autograph(train_step.python_function)

    @without_autograph
    def instrumented_step(*args: object, **kwargs: object) -> Nest:
        step_fn = functools.partial(train_step, *args, **kwargs)
        if patches.thread_state.observer is not None:
            return step_fn()
        updaters = get_model_updaters(model)
        if any(updater.needs_lookahead and not updater.optimizer.built for updater in updaters):
            _compat.build_model(model, *args)
        metadata.assigned_variables |= {get_key(v): v for v in _find_mutable_variables(model)}
        logs = StepRecorder(step_fn, updaters, metadata, model).run()
        if guards_result:
            return nonfinite_checks.guard_result(logs, get_model_updaters(model))
        return logs

    return instrumented_step


def attach(model: keras.Model) -> keras.Model:
    """Let direct calls of `model.train_step` re-evaluate the loss, as under `fit`.

    Args:
        model: a model that is compiled with an MSL optimizer.

    Returns:
        `model`, whose `train_step` has been replaced.

    >>> model = keras.Sequential([keras.layers.Dense(1)])
    >>> model.compile(mslfun.MSLOptimizer(mslfun.paper.sls()), "mse")
    >>> list(mslfun.attach(model).train_step((tf.ones((4, 2)), tf.ones((4, 1)))))
    ['loss']
    """
    vars(model)["train_step"] = instrument_train_step(model, guards_result=True)
    return model
