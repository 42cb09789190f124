"""Runs a method to termination, in chunks of steps that are each one `tf.while_loop`."""

import contextlib
from collections.abc import Callable
from typing import Literal, get_args

import attrs
import numpy as np
import tensorflow as tf

from mslfun import _validation
from mslfun._engine import input_validation, loss_consistency
from mslfun._engine.bounds import Bounds
from mslfun._engine.evaluation_cache import EvaluationCache
from mslfun._engine.input_validation import NumpyLoss, differentiate, with_autograph
from mslfun._engine.step import init_state
from mslfun._engine.xla import trace_function
from mslfun._tree_utils import Nest, dot, sum_trees, tree_where
from mslfun.extend import get_traits
from mslfun.extend.types import Info, State
from mslfun.functional import run_update
from mslfun.method import Method, validate_method

Reason = Literal["steps", "tolerance", "stalled", "non_finite", "converged", "callback"]
_REASONS: tuple[Reason, ...] = get_args(Reason)
_MAX_STALLED_STEPS = 100
_LARGE_PARAMETER_COUNT = 2**16
_INFO_DTYPES = dict.fromkeys(["trials", "step_size_source"], tf.int32)
_INFO_DTYPES |= dict.fromkeys(["repaired", "accepted", "skipped"], tf.bool)


@attrs.frozen(eq=False, repr=False)
class Result:
    """The outcome of `minimize`.

    Attributes:
        params: the final parameters.
        state: the method's final `State`.
        history: an `Info` whose fields have a leading axis of length `steps`.
        steps: the number of steps taken.
        reason: "converged", "tolerance", "stalled", "non_finite", "steps" or "callback".
        path: with `keep_path`, the initial parameters and those after each step, stacked.
        aux: with `has_aux`, the auxiliary outputs of the last step's loss.
        loss: the loss at `params`, on the last batch if there are batches.
        gradient_norm: the Euclidean norm of its gradient, which is projected if there are bounds.
        evaluations: the number of evaluations of the loss, with or without its gradient.

    >>> mslfun.minimize(mslfun.paper.sls(), tf.square, 3.0, tolerance=1e-6)
    Result(converged=True, reason='tolerance', loss=0, gradient_norm=0, steps=2, evaluations=4,
           params=0.)
    """

    params: Nest
    state: State
    history: Info
    steps: int
    reason: Reason
    path: Nest | None
    aux: Nest | None = None
    loss: float = np.nan
    gradient_norm: float = np.nan
    evaluations: int = 0

    @property
    def converged(self) -> bool:
        """Whether the run met its `tolerance`, or reached a minimum to within rounding error."""
        return self.reason in ("tolerance", "converged")

    def __repr__(self) -> str:
        fields = (
            f"converged={self.converged}, reason={self.reason!r}, loss={self.loss:.8g}, "
            f"gradient_norm={self.gradient_norm:.2g}, steps={self.steps}, "
            f"evaluations={self.evaluations}"
        )
        if sum(map(np.size, tf.nest.flatten(self.params))) <= 12:
            texts = tf.nest.map_structure(lambda x: np.array2string(np.asarray(x)), self.params)
            fields += ",\n       params=" + str(texts).replace("'", "").replace("\\n", "")
        return f"Result({fields})"


@attrs.frozen(eq=False)
class _LoopState:
    step_count: tf.Tensor
    reason_index: tf.Tensor  # into `_REASONS`
    stalled_count: tf.Tensor  # consecutive steps without an update
    params: Nest
    state: State  # () before a run whose only chunk creates it


@attrs.frozen(eq=False)
class _Problem:
    """The settings that are fixed when a run is traced. Its methods run in a `tf.function`."""

    method: Method
    loss_fn: Callable[..., Nest] | NumpyLoss
    steps: int
    chunk_size: int
    tolerance: float
    batch: Callable[[tf.Tensor], Nest] | None
    keep_path: bool
    has_aux: bool
    has_callback: bool

    def init_loop(self, params: Nest, bounds: list[Bounds]) -> _LoopState:
        leaves, zero = tf.nest.flatten(params), tf.constant(0)
        leaves = [*map(Bounds.clip, bounds, leaves, strict=False)] or leaves
        # Python would hold a chunk's initial state, so a large run is one chunk that creates it.
        is_large = sum(x.shape.num_elements() for x in leaves) > _LARGE_PARAMETER_COUNT
        is_single_chunk = is_large and not (self.has_callback or self.keep_path)
        state: Nest = () if is_single_chunk else init_state(self.method, leaves, self.steps)
        return _LoopState(zero, zero, zero, tf.nest.pack_sequence_as(params, leaves), state)

    def append_batch(self, index: tf.Tensor, args: Nest) -> Nest:
        batch = () if self.batch is None else with_autograph(self.batch)(index)
        return (*args, *(batch if isinstance(batch, tuple) else (batch,)))

    def compute_loss(self, args: Nest, params: Nest) -> tuple[Nest, ...]:
        if isinstance(self.loss_fn, NumpyLoss):
            return self.loss_fn.evaluate(params, args)
        dtype = input_validation.get_scalar_dtype(tf.nest.flatten(params))
        result = with_autograph(self.loss_fn)(params, *args)
        return input_validation.split_loss_and_aux(result, self.has_aux, dtype)

    def evaluate(self, bounds: list[Bounds], args: Nest, params: Nest) -> tuple[Nest, ...]:
        """Return the loss, its gradients, the projected gradient's norm and the aux outputs."""
        if isinstance(self.loss_fn, NumpyLoss):
            loss, gradients, aux = *self.loss_fn.evaluate(params, args), ()
        else:
            loss, gradients, aux = differentiate(lambda x: self.compute_loss(args, x), params)
        projected = map(Bounds.project, bounds, tf.nest.flatten(params), gradients, strict=True)
        squares = [dot(g, g) for g in (projected if bounds else gradients)]
        return loss, gradients, tf.sqrt(sum_trees(squares, loss)), aux

    def evaluate_final(self, count: tf.Tensor, params: Nest, bounds: Nest, args: Nest) -> Nest:
        return self.evaluate(bounds, self.append_batch(count - 1, args), params)

    def find_reason(self, state: State, info: Info, stalled_count: tf.Tensor) -> tf.Tensor:
        """Return the index of the reason to stop after a step; later conditions take priority."""
        is_stalled = stalled_count >= _MAX_STALLED_STEPS
        is_final = is_stalled | (self.batch is None)  # otherwise the next batch may differ
        conditions: dict[Reason, tf.Tensor] = {"stalled": is_stalled}
        if status := loss_consistency.get_termination_status(self.method, state.rule):
            has_changed = status.consecutive_loss_mismatches >= loss_consistency.MAX_LOSS_MISMATCHES
            conditions["stalled"] |= status.stalled & is_final | has_changed
            conditions["converged"] = status.converged & is_final
        conditions["non_finite"] = info.skipped & is_final
        conditions["tolerance"] = ~info.skipped & (info.gradient_norm <= self.tolerance)
        index = tf.constant(0)
        for reason, condition in conditions.items():
            index = tf.where(condition, _REASONS.index(reason), index)
        return index

    def run_chunk(
        self, start: _LoopState, cache: EvaluationCache | None, bounds: list[Bounds], args: Nest
    ) -> tuple[_LoopState, Nest, Nest]:
        """Return the loop state, the last aux outputs, and each step's `Info` and parameters."""

        def take_step(index: tf.Tensor, params: Nest, state: State) -> tuple[Nest, ...]:
            batch, aux = self.append_batch(index, args), list[Nest]()

            def value_and_grad(x: Nest) -> tuple[tf.Tensor, Nest]:
                loss, gradients, _, *aux[:] = self.evaluate(bounds, batch, x)
                return loss, gradients

            functions = (lambda x: self.compute_loss(batch, x)[0]), value_and_grad
            if cache:
                evaluate = trace_function(lambda x: self.evaluate(bounds, batch, x)[:3])
                functions = cache.wrap(evaluate)
            return *run_update(self.method, *functions, params, state, bounds), aux * self.has_aux

        def run_step(loop: _LoopState, _: Nest, log: Nest) -> tuple[Nest, ...]:
            params, state, info, aux = take_step(loop.step_count, loop.params, loop.state)
            stalled_count = tf.where(info.accepted, 0, loop.stalled_count + 1)
            reason_index = self.find_reason(state, info, stalled_count)
            if self.tolerance >= 0:  # return the parameters whose gradient met the tolerance
                is_met = reason_index == _REASONS.index("tolerance")
                params = tree_where(is_met, loop.params, params)
                step_size = tf.where(~is_met, info.step_size, 0)
                info = attrs.evolve(info, step_size=step_size, accepted=info.accepted & ~is_met)
            index, row = loop.step_count - start.step_count, (info, params)[: len(log)]
            log = tf.nest.map_structure(lambda array, x: array.write(index, x), log, row)
            loop = _LoopState(loop.step_count + 1, reason_index, stalled_count, params, state)
            return loop, aux, log

        chunk_size = self.chunk_size
        if not start.state:
            state = init_state(self.method, tf.nest.flatten(start.params), self.steps)
            start, chunk_size = attrs.evolve(start, state=state), self.steps
        aux: Nest = []
        if self.has_aux and not cache:  # the loop needs initial values of the right shapes
            arguments = start.step_count, start.params, start.state
            take_step = trace = trace_function(take_step).get_concrete_function(*arguments)
            *_, specs = trace.structured_outputs
            aux = tf.nest.map_structure(lambda x: tf.zeros(x.shape, x.dtype), specs)
        dtype = start.state.clock.max_step_size.dtype
        dtypes = (_INFO_DTYPES.get(name, dtype) for name in attrs.fields_dict(Info))
        log = tf.nest.map_structure(
            lambda x: tf.TensorArray(x.dtype, chunk_size, element_shape=x.shape),
            (Info(*(tf.TensorSpec((), x) for x in dtypes)), start.params)[: 1 + self.keep_path],
        )
        end_step = tf.minimum(start.step_count + chunk_size, self.steps)
        end, aux, log = tf.while_loop(
            lambda loop, *_: (loop.step_count < end_step) & (loop.reason_index == 0),
            run_step,
            (start, aux, log),
            parallel_iterations=1,
        )
        return end, aux, tf.nest.map_structure(lambda array: array.stack(), log)


def compile_minimize(
    method: Method,
    loss_fn: Callable[..., Nest],
    *,
    steps: int | None = None,
    tolerance: float | None = None,
    bounds: tuple[Nest, Nest] | None = None,
    jac: bool = False,
    batch: Callable[[tf.Tensor], Nest] | None = None,
    keep_path: bool = False,
    jit_compile: bool = False,
    has_aux: bool = False,
    callback: Callable[[Result], object] | None = None,
    every: int = 100,
) -> Callable[..., Result]:
    """Compile `minimize`, whose options it takes, to solve many problems of one shape.

    Args:
        method: the method to run.
        loss_fn: as in any `tf.function`, the values that it closes over are read only once.
        steps: as for `minimize`.
        tolerance: as for `minimize`.
        bounds: as for `minimize`.
        jac: as for `minimize`.
        batch: as for `minimize`.
        keep_path: as for `minimize`.
        jit_compile: as for `minimize`.
        has_aux: as for `minimize`.
        callback: as for `minimize`.
        every: as for `minimize`.

    Returns:
        A function of `(params, *args)` that returns a `Result`, and is traced once per shape.

    >>> solve = mslfun.compile_minimize(mslfun.paper.sls(), lambda x, a: (x - a) ** 2, steps=2)
    >>> [float(solve(0.0, tf.constant(a)).params) for a in (1.0, 5.0)]
    [1.0, 5.0]
    """
    validate_method(method)
    if not (callback is None or callable(callback)):
        raise TypeError(f"`callback` must be a function of a Result. Received: {callback=}")
    if _validation.validate_bool("minimize", "jac", jac) and (jit_compile or has_aux):
        expected = "False if `jit_compile` or `has_aux` is set"
        raise _validation.make_value_error("minimize", "jac", expected, jac)
    has_termination = loss_consistency.requires_fixed_loss(method)
    steps = (15_000 if has_termination else 1000) if steps is None else steps
    steps = _validation.validate_int("minimize", "steps", steps)
    every = _validation.validate_int("minimize", "every", every)
    interval, threshold = _validation.NON_NEGATIVE_OR_INFINITE, -1.0
    if tolerance is not None:
        threshold = _validation.validate_float("minimize", "tolerance", tolerance, interval)
    # A chunk allocates its whole history, most of which a run that terminates would not use.
    chunk_size = min(steps, every if callback else 1000 if has_termination else steps)
    loss = NumpyLoss(loss_fn) if jac else loss_fn
    unwrap_errors = loss.unwrap_errors if isinstance(loss, NumpyLoss) else contextlib.nullcontext
    options = threshold, batch, keep_path, has_aux, callback is not None
    problem = _Problem(method, loss, steps, chunk_size, *options)
    init_loop = trace_function(problem.init_loop)
    run_chunk = trace_function(problem.run_chunk, jit_compile)
    evaluate_final = trace_function(problem.evaluate_final)

    def run_next_chunk(loop: _LoopState, leaf_bounds: list[Bounds], args: Nest) -> tuple[Nest, ...]:
        """Run one chunk. Return its end, its log, and `Result`'s fields from `aux` on."""
        dtype = input_validation.get_scalar_dtype(leaves := tf.nest.flatten(loop.params))
        cache = EvaluationCache.create(leaves, dtype) if has_termination and batch is None else None
        end, aux, log = run_chunk(loop, cache, leaf_bounds, args)
        if (count := int(end.step_count) - int(loop.step_count)) < len(log[0].loss):
            log = tf.nest.map_structure(lambda x: x[:count], log)
        last = tf.nest.map_structure(lambda x: x.numpy()[-1], log[0])
        loss, norm = last.loss, last.gradient_norm
        evaluations = int(cache.evaluation_count if cache else count + np.sum(log[0].trials))
        if cache and not has_aux and cache.contains(end.params):
            loss, _, norm = cache.result
        elif last.accepted or (has_aux and not aux) or get_traits(method.direction).look_ahead:
            loss, _, norm, end_aux = evaluate_final(end.step_count, end.params, leaf_bounds, args)
            aux, evaluations = aux or [end_aux], evaluations + 1
        return end, log, aux[0] if has_aux else None, float(loss), float(norm), evaluations

    @input_validation.without_autograph
    def solve(params: Nest, *args: object) -> Result:
        if not tf.executing_eagerly():
            raise RuntimeError("`minimize` compiles itself; in a tf.function, use `mslfun.step`.")
        start = tf.nest.pack_sequence_as(params, input_validation.flatten_params(params))
        leaf_bounds = input_validation.convert_bounds(bounds, params)
        loop, log, evaluations = init_loop(start, leaf_bounds), None, 0
        initial_path = tf.nest.map_structure(lambda x: x[None], loop.params if keep_path else ())
        while True:
            with input_validation.translate_loss_errors(params), unwrap_errors():
                loop, rows, *outputs, count = run_next_chunk(loop, leaf_bounds, args)
            status = loss_consistency.get_termination_status(method, loop.state.rule)
            loss_consistency.check_loss_unchanged(status)
            log, evaluations = _concatenate(log, rows) if log else rows, evaluations + count
            path = _concatenate(initial_path, log[1]) if keep_path else None
            step_count, reason = int(loop.step_count), _REASONS[int(loop.reason_index)]
            fields: list[Nest] = [log[0], step_count, reason, path, *outputs, evaluations]
            result = Result(loop.params, loop.state, *fields)
            should_stop = callback is not None and callback(result)
            if reason != "steps" or step_count == steps:
                return result
            if isinstance(should_stop, bool | np.bool_ | tf.Tensor) and should_stop:
                return attrs.evolve(result, reason="callback")

    return solve


def _concatenate(*nests: Nest) -> Nest:
    return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *nests)


@input_validation.without_autograph
def minimize(
    method: Method,
    loss_fn: Callable[..., Nest],
    params: Nest,
    *args: object,
    steps: int | None = None,
    tolerance: float | None = None,
    bounds: tuple[Nest, Nest] | None = None,
    jac: bool = False,
    batch: Callable[[tf.Tensor], Nest] | None = None,
    keep_path: bool = False,
    jit_compile: bool = False,
    has_aux: bool = False,
    callback: Callable[[Result], object] | None = None,
    every: int = 100,
) -> Result:
    """Minimize a loss. Each call traces it; to solve many problems, use `compile_minimize`.

    Args:
        method: the method to run. With `tuning_free(BFGS())`, the run ends at a minimum.
        loss_fn: called as `loss_fn(params, *args, *batch(i))`; returns a scalar.
        params: the initial parameters, as a nest of float32 or float64 tensors.
        *args: further arguments of `loss_fn`.
        steps: the maximum number of steps. The default is 15,000 for `BFGS`, and otherwise 1000.
        tolerance: the run ends at the first point whose projected gradient has at most this norm.
        bounds: `(lower, upper)`, each a number or a nest like `params`, and possibly infinite.
            `params` is clipped to them, and the loss is never evaluated outside them.
        jac: whether `loss_fn` returns `(loss, gradient)`. It then runs as Python, on NumPy arrays.
        batch: maps the step index i, a tensor that counts from 0, to more arguments of `loss_fn`.
        keep_path: whether to record the parameters after every step.
        jit_compile: whether XLA compiles the run.
        has_aux: whether `loss_fn` returns `(loss, aux)`.
        callback: receives the `Result` so far, and ends the run by returning True.
        every: the number of steps between calls of `callback`, which is also called at the end.

    Returns:
        A `Result`.

    >>> method = mslfun.tuning_free(mslfun.BFGS())
    >>> float(mslfun.minimize(method, lambda x: (x - 2) ** 2, 0.0, bounds=(-np.inf, 1.5)).params)
    1.5
    """
    options: dict[str, Nest]
    options = {"steps": steps, "tolerance": tolerance, "bounds": bounds, "jac": jac, "batch": batch}
    options |= {"keep_path": keep_path, "jit_compile": jit_compile, "has_aux": has_aux}
    solve = compile_minimize(method, loss_fn, callback=callback, every=every, **options)
    return solve(params, *args)
