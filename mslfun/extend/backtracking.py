"""The loop that every line search runs."""

from collections.abc import Callable

import attrs
import tensorflow as tf

MAX_STEP_SIZE = 1e30
MIN_STEP_SIZE = 1e-30


@attrs.frozen(eq=False)
class BacktrackingState:
    """The loop state of `run_backtracking_search`.

    Attributes:
        step_size: the step size to evaluate next, or the last one evaluated once `active` is False.
        accepted_step_size: 0 until a step size is accepted.
        evaluation_count: the number of completed evaluations of the loss.
        active: whether the search continues.
        loss: the result of the last evaluation.
        status: any nest of tensors that `update_fn` carries between evaluations.

    >>> extend.BacktrackingState(1.0, 0.0, evaluation_count=0, active=True, loss=0.0).active
    True
    """

    step_size: tf.Tensor
    accepted_step_size: tf.Tensor
    evaluation_count: tf.Tensor
    active: tf.Tensor
    loss: tf.Tensor
    status: tf.Tensor = ()


def run_backtracking_search(
    phi: Callable[[tf.Tensor], tf.Tensor],
    update_fn: Callable[[BacktrackingState], BacktrackingState],
    initial_step_size: tf.Tensor,
    active: tf.Tensor,
    max_steps: int,
    status: tf.Tensor = (),
) -> BacktrackingState:
    """Evaluate `phi` in a `tf.while_loop`, which traces it once, until `update_fn` ends the search.

    Args:
        phi: maps a step size to the loss.
        update_fn: receives the state after each evaluation, with a `loss` of +∞ in place of any
            value that is not finite. It returns the state with the next `step_size`, the
            `accepted_step_size`, `active` and `status`.
        initial_step_size: the first step size to evaluate.
        active: if False, `phi` is not evaluated.
        max_steps: the maximum number of evaluations.
        status: the initial value of `BacktrackingState.status`.

    Returns:
        The final `BacktrackingState`.

    >>> def halve(state):
    ...     size = state.step_size
    ...     return attrs.evolve(
    ...         state, step_size=size / 2, accepted_step_size=size, active=state.loss > 1
    ...     )
    >>> end = extend.run_backtracking_search(tf.square, halve, tf.constant(8.0), True, 10)
    >>> float(end.accepted_step_size), int(end.evaluation_count)
    (1.0, 4)
    """

    def evaluate(state: BacktrackingState) -> tuple[BacktrackingState]:
        loss = phi(state.step_size)
        is_finite = tf.math.is_finite(loss)
        # An infinite constant would raise under `tf.debugging.enable_check_numerics()`.
        loss = tf.where(is_finite, loss, 1 / tf.cast(is_finite, loss.dtype))
        new = update_fn(attrs.evolve(state, loss=loss, evaluation_count=state.evaluation_count + 1))
        return (attrs.evolve(new, step_size=tf.where(new.active, new.step_size, state.step_size)),)

    zero = tf.zeros_like(initial_step_size)
    (final_state,) = tf.while_loop(
        lambda state: state.active & (state.evaluation_count < max_steps),
        evaluate,
        (BacktrackingState(initial_step_size, zero, tf.constant(0), active, zero, status),),
        parallel_iterations=1,
    )
    return final_state
