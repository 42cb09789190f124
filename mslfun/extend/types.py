"""The immutable records that the components of a method exchange."""

import enum
from collections.abc import Callable

import attrs
import tensorflow as tf

from mslfun._tree_utils import Nest

_USE_FIT_OR_MINIMIZE = "Train with `fit` or `optimizer.minimize(loss_fn, variables)`"


@attrs.frozen(eq=False)
class ScheduleState:
    """The position of a step in its run. All fields are tensors, so one trace fits any length.

    Attributes:
        step: the number of steps taken so far.
        start_step: the step at which the current run, such as one call of `fit`, began.
        end_step: the step at which it ends. The length is unknown once `step >= end_step`.
        early_stopping: whether this is a `fit` that may end on any step: one with an
            `EarlyStopping` callback, or on data of unknown length.
        steps_per_epoch: 0 if unknown.
        max_step_size: the user's upper bound on the step size.

    >>> method = mslfun.tuning_free(mslfun.Adam(), total_steps=500)
    >>> int(mslfun.init(method, 3.0).clock.end_step)
    500
    """

    step: tf.Tensor
    start_step: tf.Tensor
    end_step: tf.Tensor
    early_stopping: tf.Tensor
    steps_per_epoch: tf.Tensor
    max_step_size: tf.Tensor

    @property
    def has_fixed_length(self) -> tf.Tensor:
        """Whether the run will end at `end_step`, so that the step size can anneal to 0."""
        return (self.step < self.end_step) & ~self.early_stopping


@attrs.frozen(eq=False)
class State:
    """Everything that a method carries from one step to the next. `init` creates it.

    Attributes:
        clock: the step count and the run's length, as a `ScheduleState`.
        rule: the state of the step-size rule.
        memory: the direction's state for each parameter group. Small tensors share one group.
        shapes: an empty tensor whose shape is a checksum of the parameters' shapes.

    >>> state = mslfun.init(mslfun.paper.adam(), [tf.ones(2), tf.ones(3)])
    >>> state.memory[0].momentum.shape
    TensorShape([5])
    """

    clock: ScheduleState
    rule: Nest
    memory: tuple[Nest, ...] = ()
    shapes: tf.Tensor = ()


class StepSizeSource(enum.IntEnum):
    """What determined a step size; the values of `Info.step_size_source`.

    Attributes:
        SEARCH: the rule's line search, or its formula if it has no search.
        UPPER_BOUND: the default rule's upper bound.
        LOWER_BOUND: the default rule's lower bound.
        LEARNING_RATE: the `learning_rate` of a Keras optimizer.

    >>> method = mslfun.paper.sls()
    >>> info = mslfun.step(method, tf.square, 3.0, mslfun.init(method, 3.0))[2]
    >>> mslfun.StepSizeSource(int(info.step_size_source)).name
    'SEARCH'
    """

    SEARCH = 0
    UPPER_BOUND = 1
    LOWER_BOUND = 2
    LEARNING_RATE = 3


@attrs.frozen(eq=False)
class Info:
    """The diagnostics of one step. `slope`, `raw_slope` and `trials` are 0 if it had no search.

    Attributes:
        loss: the loss before the step, or None if a Keras optimizer received only the gradients.
        gradient_norm: the Euclidean norm of the gradient.
        step_size: η, or 0 if the parameters did not change.
        slope: ⟨g, d⟩ after any repair.
        raw_slope: ⟨g, d⟩ before any repair.
        beta: the momentum coefficient after any repair.
        trials: the number of loss evaluations, not counting the one that gave the gradient.
        repaired: whether the momentum was repaired.
        accepted: whether the parameters were updated.
        skipped: whether the loss or gradient was not finite, so that no state changed.
        step_size_source: a `StepSizeSource`, as an int32 tensor.

    >>> method = mslfun.paper.sls()
    >>> info = mslfun.step(method, tf.square, 3.0, mslfun.init(method, 3.0))[2]
    >>> float(info.loss), float(info.step_size), int(info.trials)
    (9.0, 0.5, 2)
    """

    loss: tf.Tensor
    gradient_norm: tf.Tensor
    step_size: tf.Tensor
    slope: tf.Tensor
    raw_slope: tf.Tensor
    beta: tf.Tensor
    trials: tf.Tensor
    repaired: tf.Tensor
    accepted: tf.Tensor
    skipped: tf.Tensor
    step_size_source: tf.Tensor


@attrs.frozen(eq=False)
class DirectionInputs:
    """The inputs of a direction for one parameter group, all in the dtype of `params`.

    Args:
        params: the group's parameters.
        gradient: their gradient, after any clipping.
        beta: the momentum coefficient after any repair, or None if the direction declares none.
        step: the step number, which counts from 1.
        gradient_weight: from the rule's `StepPlan`.
        second_moment_window: from the rule's `StepPlan`.
        unprojected_gradient: None without bounds. With them, `gradient` is 0 where a bound is
            active, and this is the whole gradient.

    >>> inputs = extend.DirectionInputs(params=0.0, gradient=1.0, beta=0.5, step=1.0)
    >>> extend.compute_direction(mslfun.HeavyBall(), 4.0, inputs)[0]
    3.0
    """

    params: tf.Tensor
    gradient: tf.Tensor
    _beta: tf.Tensor | None
    step: tf.Tensor
    gradient_weight: tf.Tensor | None = None
    second_moment_window: tf.Tensor | None = None
    unprojected_gradient: tf.Tensor | None = None

    @property
    def beta(self) -> tf.Tensor:
        if self._beta is None:
            raise ValueError(
                "The direction reads `inputs.beta`, but its traits have beta=None. Register "
                "`get_traits` for it, and return `DirectionTraits(beta=...)`."
            )
        return self._beta


@attrs.frozen(eq=False)
class MomentumSettings:
    """How one step uses the momentum.

    Args:
        beta: the momentum coefficient.
        restart: whether `reset_direction_state` is applied first.

    >>> settings = extend.MomentumSettings(beta=0.9, restart=False)
    >>> bool(extend.repair_momentum(mslfun.Restart(), settings, True).restart)
    True
    """

    beta: tf.Tensor
    restart: tf.Tensor


@attrs.frozen(eq=False)
class ProposedUpdate:
    """One parameter group's update x ← x + `momentum_term` − η·`direction`, before η is chosen.

    Args:
        inputs: the `DirectionInputs` from which the direction was computed.
        direction: d.
        momentum_term: None unless the direction's traits define one.

    >>> extend.ProposedUpdate(extend.DirectionInputs(0.0, 2.0, None, 1.0), 2.0).inputs.gradient
    2.0
    """

    inputs: DirectionInputs
    direction: tf.Tensor
    momentum_term: tf.Tensor | None = None


@attrs.frozen(eq=False)
class StepPlan:
    """The decisions that a rule makes before the direction is computed.

    Args:
        step_size: η if this step has no search, and otherwise an estimate of it.
        should_search: whether to repair the direction and call `compute_step_size`. None means
            on every step.
        gradient_scale: a factor on the gradient that the direction receives, for clipping.
        min_slope: the direction is repaired if ⟨g, d⟩ ≤ `min_slope`.
        use_momentum: if False, the search runs along the direction for β = 0.
        gradient_weight: ν, with which `Adam` uses (1 − ν)·m + ν·g in place of its momentum m.
        second_moment_window: `Adam` reduces 1 − β₂ to its inverse, by a factor of at most 10.
        step_size_source: the `StepSizeSource` of `step_size`.

    >>> clock = mslfun.init(mslfun.paper.sgd(), 0.0).clock
    >>> float(extend.plan_step(mslfun.Constant(0.5), (), clock, tf.ones(())).step_size)
    0.5
    """

    step_size: tf.Tensor
    should_search: tf.Tensor | None = None
    gradient_scale: tf.Tensor | None = None
    min_slope: tf.Tensor | float = 0.0
    use_momentum: bool = True
    gradient_weight: tf.Tensor | None = None
    second_moment_window: tf.Tensor | None = None
    step_size_source: tf.Tensor | int = StepSizeSource.SEARCH.value


@attrs.frozen(eq=False)
class LineSearchProblem[Statistics]:
    """The input of a rule: the function φ(η) = f(x − η·d) on the current batch.

    A custom training loop cannot re-evaluate the loss, and may not expose it at all. Reading `phi`
    or `loss` then raises `ValueError`; check `has_trials` and `has_loss` first.

    Args:
        loss: φ(0), or None if it is unknown.
        slope: ⟨g, d⟩, which is −φ′(0).
        statistics: the sum of `compute_statistics` over the parameter groups.
        phi: φ, or None if the loss cannot be re-evaluated.
        clock: the position of this step in the run.
        loss_rtol: the relative tolerance within which two evaluations of the loss agree.
        no_trials_reason: why `phi` is None, for the error message.
        projected_reduction: None without bounds. With them, φ(η) = f(clip(x − η·d)), and this
            maps η to ⟨g, x − clip(x − η·d)⟩.

    >>> clock = mslfun.init(mslfun.paper.sgd(), 0.0).clock
    >>> problem = extend.LineSearchProblem(9.0, 36.0, (), lambda size: (3 - 6 * size) ** 2, clock)
    >>> problem.phi(0.5), problem.has_trials
    (0.0, True)
    """

    _loss: tf.Tensor | None
    slope: tf.Tensor
    statistics: Statistics
    _phi: Callable[[tf.Tensor], tf.Tensor] | None
    clock: ScheduleState
    loss_rtol: float = 1e-4
    no_trials_reason: str = "the caller supplied no loss function"
    projected_reduction: Callable[[tf.Tensor], tf.Tensor] | None = None

    def predict_reduction(self, step_size: tf.Tensor) -> tf.Tensor:
        """Return the reduction in the loss that the gradient predicts: η·⟨g, d⟩ without bounds."""
        if self.projected_reduction is None:
            return step_size * self.slope
        return self.projected_reduction(step_size)

    @property
    def has_loss(self) -> bool:
        return self._loss is not None

    @property
    def has_trials(self) -> bool:
        return self._phi is not None

    @property
    def loss(self) -> tf.Tensor:
        if self._loss is None:
            raise ValueError(
                "This step-size rule needs the loss, but the gradients did not come from "
                f"`tape.gradient(loss, weights)` in this step. {_USE_FIT_OR_MINIMIZE}, "
                "or use MSLAdam()."
            )
        return self._loss

    @property
    def phi(self) -> Callable[[tf.Tensor], tf.Tensor]:
        if self._phi is None:
            raise ValueError(
                f"This step-size rule must re-evaluate the loss, but {self.no_trials_reason}. "
                f"{_USE_FIT_OR_MINIMIZE}, with the update at the top level of the step, or use "
                "MSLAdam(), which needs no re-evaluation."
            )
        return self._phi


@attrs.frozen(eq=False)
class LineSearchResult:
    """The output of `compute_step_size`.

    Args:
        step_size: η, or 0 to leave the parameters unchanged.
        trials: the number of evaluations of `phi`.
        state: the rule's new state.

    >>> extend.LineSearchResult(step_size=0.1, trials=0, state=()).step_size
    0.1
    """

    step_size: tf.Tensor
    trials: tf.Tensor
    state: Nest


@attrs.frozen(eq=False)
class TerminationStatus:
    """Whether a run on a deterministic loss should stop; see `RuleTraits.check_termination`.

    Args:
        converged: no remaining reduction exceeds the rounding error of the loss.
        stalled: the slope predicts a reduction, but the search cannot find it.
        consecutive_loss_mismatches: the number of consecutive steps whose loss differed from the
            one that the previous step had accepted.

    >>> method = mslfun.tuning_free(mslfun.BFGS())
    >>> check_termination = extend.get_traits(method.rule).check_termination
    >>> bool(check_termination(mslfun.init(method, 3.0).rule).converged)
    False
    """

    converged: tf.Tensor
    stalled: tf.Tensor
    consecutive_loss_mismatches: tf.Tensor
