"""Pure steps on any nest of tensors."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import attrs
import tensorflow as tf

from mslfun import extend
from mslfun._engine import step as engine
from mslfun._engine.bounds import Bounds
from mslfun._engine.groups import ParameterGroup
from mslfun._engine.input_validation import (
    convert_gradients,
    convert_loss,
    differentiate,
    flatten_params,
    split_loss_and_aux,
    with_autograph,
    without_autograph,
)
from mslfun._engine.layout import Layout
from mslfun._engine.loss_consistency import assert_loss_unchanged, get_termination_status
from mslfun._engine.loss_evaluation import LossEvaluator
from mslfun._engine.xla import TracedFunction, should_compile, trace_function
from mslfun._tree_utils import Nest
from mslfun.extend.types import Info, State
from mslfun.method import Method, validate_method

_RANDOM_LOSS_ADVICE = (
    "Pass a seed with the batch and use tf.random.stateless_* or "
    "tf.nn.experimental.stateless_dropout."
)


@without_autograph
def init(method: Method, params: Nest) -> State:
    """Create the state of `method` before its first step.

    Args:
        method: the method to run.
        params: a nest of float32 or float64 tensors.

    Returns:
        A `State`. Its scalars are float64 if any parameter is.

    >>> int(mslfun.init(mslfun.paper.msl_adam(), {"w": tf.ones(3), "b": 0.0}).clock.step)
    0
    """
    validate_method(method)
    return engine.init_state(method, flatten_params(params))


def _validate_state(method: Method, leaves: list[tf.Tensor], state: State) -> State:
    """Return `state` as tensors, if it was created for this method and these parameters."""

    def describe(state: State) -> list[str]:
        specs = (f"{x.dtype.name}{x.shape.as_list()}" for x in tf.nest.flatten(state))
        return [f"{len(state.memory)} groups", *specs]

    if not isinstance(state, State):
        raise TypeError(
            f"`state` must come from mslfun.init(method, params). Received a {type(state)}."
        )
    state = tf.nest.map_structure(tf.convert_to_tensor, state)
    if (received := describe(state)) != (expected := describe(engine.init_state(method, leaves))):
        raise ValueError(
            f"`state` does not match `method` and `params`: expected {expected}, received "
            f"{received}. Create it with mslfun.init(method, params)."
        )
    return state


@without_autograph
def update(
    method: Method,
    value: Callable[[Nest], tf.Tensor],
    value_and_grad: Callable[[Nest], tuple[tf.Tensor, Nest]],
    params: Nest,
    state: State,
) -> tuple[Nest, State, Info]:
    """Take one step, given the batch's loss and its gradients as two functions.

    Args:
        method: the method to run.
        value: maps the parameters to the loss.
        value_and_grad: maps the parameters to the loss and its gradients.
        params: a nest of float32 or float64 tensors.
        state: from `init` or the previous step.

    Returns:
        The new parameters, the new `State` and the step's `Info`.

    >>> method = mslfun.paper.sls()
    >>> value_and_grad = lambda x: (x * x, 2 * x)
    >>> float(mslfun.update(method, tf.square, value_and_grad, 3.0, mslfun.init(method, 3.0))[0])
    0.0
    """
    validate_method(method)
    state = _validate_state(method, flatten_params(params), state)
    functions = with_autograph(value), with_autograph(value_and_grad)
    return run_update(method, *functions, params, state)


def run_update(
    method: Method,
    value: Callable[[Nest], tf.Tensor],
    value_and_grad: Callable[[Nest], tuple[tf.Tensor, Nest]],
    params: Nest,
    state: State,
    bounds: Sequence[Bounds] = (),
) -> tuple[Nest, State, Info]:
    """Implement `update` for a valid `state`, within the `bounds` of each tensor if any."""
    leaves = flatten_params(params)
    dtype, layout = state.clock.max_step_size.dtype, Layout(method.direction, leaves)

    def unpack(group_params: list[tf.Tensor]) -> Nest:
        return tf.nest.pack_sequence_as(params, layout.unpack(group_params))

    def evaluate(group_params: list[tf.Tensor]) -> tf.Tensor:
        return convert_loss(value(unpack(group_params)), dtype)

    group_params = group_point = layout.pack(leaves)
    point = tf.nest.pack_sequence_as(params, leaves)
    if bounds:
        lower, upper = (layout.pack(tf.nest.flatten(bounds)[side::2]) for side in (0, 1))
        bounds = [*map(Bounds, lower, upper, strict=True)]
    if extend.get_traits(method.direction).look_ahead:
        group_point = engine.compute_gradient_point(method, group_params, state)
        group_point = [*map(Bounds.clip, bounds, group_point, strict=False)] or group_point
        point = unpack(group_point)
    loss, gradients = value_and_grad(point)
    loss, gradients = convert_loss(loss, dtype), layout.pack(convert_gradients(gradients, leaves))
    rows = zip(layout.groups, group_params, gradients, state.memory, strict=True)
    groups = [
        ParameterGroup(
            x,
            gradient,
            group_state,
            layout.get_granularity(members),
            jit_compile=should_compile(layout, members, "auto"),
        )
        for members, x, gradient, group_state in rows
    ]
    for index, box in enumerate(bounds):
        projected = box.project(group_point[index], gradients[index])
        groups[index] = attrs.evolve(
            groups[index], gradient=projected, bounds=box, unprojected_gradient=gradients[index]
        )
    evaluator = LossEvaluator(lambda: contextlib.nullcontext(evaluate), _RANDOM_LOSS_ADVICE)
    inputs = engine.StepInputs(groups, loss, evaluator)
    group_params, new_state, info = engine.run_step(method, inputs, lambda: state)
    if (status := get_termination_status(method, state.rule)) is not None:
        # 0 / 0 is NaN. A NaN constant would raise under `tf.debugging.enable_check_numerics()`.
        is_unchanged = tf.cast(assert_loss_unchanged(status), dtype)
        info = attrs.evolve(info, loss=info.loss + 0 / is_unchanged)
    return unpack(group_params), new_state, info


@without_autograph
def step(
    method: Method,
    loss_fn: Callable[..., Nest],
    params: Nest,
    state: State,
    *batch: object,
    has_aux: bool = False,
) -> tuple[Nest, ...]:
    """Take one step x ← x − η·d. None of the arguments is modified.

    Args:
        method: the method to run.
        loss_fn: called as `loss_fn(params, *batch)`; returns a scalar.
        params: a nest of float32 or float64 tensors.
        state: from `init` or the previous step.
        *batch: further arguments of `loss_fn`.
        has_aux: whether `loss_fn` returns `(loss, aux)`.

    Returns:
        The new parameters, the new `State` and the step's `Info`. With `has_aux`, the fourth item
        is the `aux` from before the step.

    >>> method = mslfun.paper.sgd(0.25)
    >>> x, state, info = mslfun.step(method, tf.square, 3.0, mslfun.init(method, 3.0))
    >>> float(x), float(info.loss)
    (1.5, 9.0)
    """
    aux_outputs = []

    @without_autograph
    def compute_loss_and_aux(params: Nest) -> tuple[tf.Tensor, Nest]:
        result = with_autograph(loss_fn)(params, *batch)
        return split_loss_and_aux(result, has_aux, state.clock.max_step_size.dtype)

    @without_autograph
    def compute_value(params: Nest) -> tf.Tensor:
        return compute_loss_and_aux(params)[0]

    @without_autograph
    def compute_value_and_grad(params: Nest) -> tuple[tf.Tensor, Nest]:
        loss, gradients, aux = differentiate(compute_loss_and_aux, params)
        aux_outputs.append(aux)
        return loss, gradients

    result = update(method, compute_value, compute_value_and_grad, params, state)
    return (*result, *aux_outputs) if has_aux else result


def compile_step(
    method: Method, loss_fn: Callable[..., Nest], jit_compile: bool = False, has_aux: bool = False
) -> TracedFunction:
    """Compile `step` for one method and loss function.

    Args:
        method: the method to run.
        loss_fn: called as `loss_fn(params, *batch)`; returns a scalar.
        jit_compile: whether XLA compiles the step.
        has_aux: whether `loss_fn` returns `(loss, aux)`.

    Returns:
        A `tf.function` of `(params, state, *batch)` that returns what `step` returns.

    >>> method = mslfun.paper.sgd(0.25)
    >>> train = mslfun.compile_step(method, lambda x, target: (x - target) ** 2)
    >>> float(train(tf.constant(3.0), mslfun.init(method, 3.0), tf.constant(1.0))[0])
    2.0
    """
    validate_method(method)
    return trace_function(functools.partial(step, method, loss_fn, has_aux=has_aux), jit_compile)
