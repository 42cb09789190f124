"""The variables that hold a method's `State` for a Keras optimizer."""

import attrs
import keras
import tensorflow as tf

from mslfun._engine import loss_consistency
from mslfun._engine import step as engine
from mslfun._engine.layout import Layout
from mslfun._tree_utils import Nest, flatten_with_paths, pack_vector, unpack_vector
from mslfun.extend.types import Info, ScheduleState, State, StepSizeSource, TerminationStatus
from mslfun.keras._compat import Optimizer, get_tf_variable
from mslfun.keras.distribution import assign_variable, get_copies, read_variable


@attrs.frozen
class Counters:
    """Integers, or tensors inside a step. The field names are keys in saved files."""

    steps: int = 0
    trials: int = 0
    repairs: int = 0
    skips: int = 0
    consecutive_nonfinite_count: int = 0
    # `fit` counts batches, which differ from steps if they are skipped, accumulated or used twice.
    batches: int = 0
    start_batch: int = 0
    end_batch: int = 0  # 0 if the length of the fit is unknown
    early_stopping: int = 0
    batches_per_epoch: int = 0
    overflows: int = 0  # the skips that dynamic loss scaling caused
    upper_bound_steps: int = 0
    lower_bound_steps: int = 0
    learning_rate_steps: int = 0

    def __sub__(self, other: Counters) -> Counters:
        return tf.nest.map_structure(lambda a, b: a - b, self, other)


def add_variable(optimizer: Optimizer, name: str, value: tf.Tensor) -> keras.Variable:
    return optimizer.add_variable(value.shape, lambda *_, **__: value, value.dtype.name, name=name)


class PackedVariable[R]:
    """A record of scalars in one variable, because each variable slows a traced call."""

    def __init__(self, optimizer: Optimizer, name: str, initial: R, dtype: tf.DType) -> None:
        self.dtype = dtype
        with tf.init_scope():
            self.initial = tf.nest.map_structure(
                lambda x: tf.convert_to_tensor(x, dtype if type(x) in (int, float) else None),
                initial,
            )
            self.variable = add_variable(optimizer, name, pack_vector(self.initial, dtype))

    def read(self) -> R:
        return unpack_vector(read_variable(self.variable), self.initial)

    def write(self, record: R) -> None:
        assign_variable(self.variable, pack_vector(record, self.dtype))


class StateVariables:
    """One optimizer's counters, rule state and direction state. Use it across replicas."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.counters = PackedVariable(optimizer, "counters", Counters(), tf.int64)
        self.weights: list[keras.Variable] = []
        self._has_termination_test = False
        self.memory: tuple[Nest, ...] = ()  # the direction's variables, by parameter group
        # The sum and the count of the losses since the last update, if gradients are accumulated.
        self.accumulated_loss: keras.Variable | None = None

    def build(self, weights: list[keras.Variable]) -> None:
        optimizer, method = self._optimizer, self._optimizer.method
        self.weights, self.layout = weights, Layout(method.direction, weights)
        self._has_termination_test = loss_consistency.requires_fixed_loss(method)
        with tf.init_scope():
            # A weight that was created during the current trace has no value yet.
            self._is_initialized = all(get_copies(v)[0].is_initialized() for v in weights)
            read = read_variable if self._is_initialized else lambda v: tf.zeros(v.shape, v.dtype)
            state = engine.init_state(method, [*map(read, weights)])
            self.dtype = state.clock.max_step_size.dtype
            self.rule = PackedVariable(optimizer, "rule", state.rule, self.dtype)
            slots = []
            for index, members in enumerate(self.layout.groups):
                leaves = flatten_with_paths({"memory": {index: state.memory[index]}}).items()
                first_weight = get_tf_variable(weights[members[0]])
                with optimizer.strategy.extended.colocate_vars_with(first_weight):
                    slots += [add_variable(optimizer, k.replace(".", "_"), x) for k, x in leaves]
            self.memory = tf.nest.pack_sequence_as(state.memory, slots)
            if optimizer.gradient_accumulation_steps:
                zeros = tf.zeros(2, tf.float64)
                self.accumulated_loss = add_variable(optimizer, "accumulated_loss", zeros)

    def initialize_memory(self) -> None:
        """Compute the direction's state from the weights, if they had no values in `build`."""

        def assign_memory() -> None:
            state = engine.init_state(self._optimizer.method, [*map(read_variable, self.weights)])
            tf.nest.map_structure(assign_variable, self.memory, state.memory)

        if not self._is_initialized:
            self._is_initialized = True
            tf.cond(self.counters.read().steps == 0, assign_memory, lambda: None)

    def read_state(self, max_step_size: tf.Tensor) -> State:
        """Return the clock and the rule's state, without the direction's state."""
        n = self.counters.read()
        elapsed, remaining = n.batches - n.start_batch, n.end_batch - n.batches
        per_epoch = n.batches_per_epoch
        if k := self._optimizer.gradient_accumulation_steps:
            elapsed, remaining, per_epoch = elapsed // k, -(-remaining // k), per_epoch // k
        start, end = (
            tf.where(n.end_batch > 0, x, 0) for x in (n.steps - elapsed, n.steps + remaining)
        )
        bound = tf.cast(max_step_size, self.dtype)
        clock = ScheduleState(n.steps, start, end, n.early_stopping > 0, per_epoch, bound)
        return State(engine.apply_total_steps(self._optimizer.method, clock), self.rule.read())

    def write_state(self, state: State, info: Info, batch_count: int) -> None:
        self.rule.write(state.rule)
        is_step = ~info.skipped
        source_counts = {
            f"{source.name.lower()}_steps": is_step & (info.step_size_source == source.value)
            for source in StepSizeSource
            if source is not StepSizeSource.SEARCH
        }
        self.increment_counters(
            steps=is_step,
            skips=info.skipped,
            trials=info.trials,
            repairs=info.repaired,
            **({"batches": batch_count} if batch_count else {}),
            **source_counts,
        )

    def increment_counters(self, **amounts: tf.Tensor | int) -> None:
        """Add `amounts` by name. Passing `skips` also updates `consecutive_nonfinite_count`."""
        counters, amounts = (
            self.counters.read(),
            {k: tf.cast(x, tf.int64) for k, x in amounts.items()},
        )
        totals = {name: getattr(counters, name) + amount for name, amount in amounts.items()}
        if "skips" in amounts:
            count = (counters.consecutive_nonfinite_count + 1) * amounts["skips"]
            totals["consecutive_nonfinite_count"] = count
        self.counters.write(attrs.evolve(counters, **totals))

    def extend_run(self, steps_per_execution: int) -> None:
        """Postpone the end of a fit by one batch, if Keras rounds up its only epoch.

        Keras does so unless the data ends, which is unknown until an epoch has ended.
        """
        n = self.counters.read()
        is_chunk_incomplete = (n.batches - n.start_batch) % steps_per_execution > 0
        increment = tf.cast((n.batches == n.end_batch) & is_chunk_incomplete, tf.int64)
        self.counters.write(attrs.evolve(n, end_batch=n.end_batch + increment))

    def read_counters_on_host(self) -> Counters:
        return Counters(*read_variable(self.counters.variable).numpy().tolist())

    def set_counters(self, **values: int) -> None:
        counters = attrs.astuple(attrs.evolve(self.read_counters_on_host(), **values))
        assign_variable(self.counters.variable, tf.constant([*map(int, counters)], tf.int64))

    def get_termination_status(self) -> TerminationStatus | None:
        if self._has_termination_test:
            return loss_consistency.get_termination_status(self._optimizer.method, self.rule.read())
        return None

    def check_loss_unchanged(self, limit: int = loss_consistency.MAX_LOSS_MISMATCHES) -> None:
        """Raise if the loss keeps changing, and reset the rule for a corrected run."""
        try:
            loss_consistency.check_loss_unchanged(self.get_termination_status(), limit)
        except ValueError:
            self.rule.write(self.rule.initial)
            raise
