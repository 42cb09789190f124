"""Intercepts the calls that a training step makes to Keras and TensorFlow; see docs/keras.md."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from mslfun._engine.input_validation import without_autograph
from mslfun._tree_utils import Nest
from mslfun.keras import _compat
from mslfun.keras.distribution import Variable, get_key

type Proceed = Callable[[], Nest]
"""Calls the patched method with its original arguments."""


class Observer:
    """Intercepts the calls that a training step makes. The base class lets all of them proceed."""

    def on_gradient(self, proceed: Proceed, target: Nest, sources: Nest) -> Nest:
        """Handle a `tape.gradient` of a loss with respect to weights."""
        return proceed()

    def on_apply(
        self, proceed: Proceed, optimizer: keras.Optimizer, grads: Nest, weights: list[Variable]
    ) -> None:
        proceed()

    def on_assign(self, variable: keras.Variable) -> None:
        """Handle a Keras variable before it is assigned."""


class _ThreadState(threading.local):
    observer: Observer | None = None
    default_observer = Observer()  # replaced for all threads by `install`
    in_gradient = False


thread_state, _lock = _ThreadState(), threading.Lock()
_active_observers: list[Observer] = []  # of all threads
_temporary_patches = contextlib.ExitStack()


@contextlib.contextmanager
def set_thread_state(name: str, value: object) -> Iterator[None]:
    previous = getattr(thread_state, name)
    setattr(thread_state, name, value)
    try:
        yield
    finally:
        setattr(thread_state, name, previous)


def _get_observer() -> Observer:
    return thread_state.observer or thread_state.default_observer


def index_gradients(weights: Nest, grads: Nest) -> dict[int, tf.Tensor]:
    """Map each weight's key to its gradient, unless that is None."""
    pairs = zip(tf.nest.flatten(weights), tf.nest.flatten(grads), strict=False)
    return {get_key(v): g for v, g in pairs if g is not None}


def patch_method(owner: type, name: str, wrapper: Callable[..., Nest]) -> Callable[[], None]:
    """Replace `owner.name` by `wrapper(proceed, self, ...)`. Return a function that reverts it."""
    original, is_inherited = getattr(owner, name), name not in vars(owner)

    @without_autograph
    @functools.wraps(original)
    def patched(*args: object, **kwargs: object) -> Nest:
        return wrapper(functools.partial(original, *args, **kwargs), *args, **kwargs)

    setattr(owner, name, patched)
    return lambda: delattr(owner, name) if is_inherited else setattr(owner, name, original)


def intercept_apply(
    proceed: Proceed,
    optimizer: keras.Optimizer,
    grads: Sequence[tf.Tensor | None],
    trainable_variables: Sequence[Variable] | None = None,
) -> None:
    if trainable_variables is None:
        trainable_variables = _compat.get_trainable_variables(optimizer)
    _get_observer().on_apply(proceed, optimizer, [*grads], [*trainable_variables])


def _intercept_assign(proceed: Proceed, variable: keras.Variable, value: object) -> tf.Tensor:
    if _compat.get_tf_variable(variable) is not None:
        _get_observer().on_assign(variable)
    return proceed()


def _intercept_gradient(
    proceed: Proceed,
    tape: tf.GradientTape,
    target: Nest,
    sources: Nest,
    output_gradients: Nest = None,
    unconnected_gradients: object = None,
) -> Nest:
    def compute_gradient() -> Nest:
        with set_thread_state("in_gradient", True):
            return proceed()

    terms = tf.nest.flatten(target)
    is_loss = terms and all(isinstance(x, tf.Tensor) and x.dtype.is_floating for x in terms)
    has_weights = any(isinstance(v, Variable) for v in tf.nest.flatten(sources))
    # A recomputed block calls `tape.gradient` again inside the backward pass.
    if is_loss and has_weights and output_gradients is None and not thread_state.in_gradient:
        return _get_observer().on_gradient(compute_gradient, target, sources)
    return compute_gradient()


@contextlib.contextmanager
def observe(observer: Observer) -> Iterator[None]:
    """Route this thread's calls to `observer`. Two patches last while any thread does so."""
    with _lock:
        if not _active_observers:
            _temporary_patches.callback(patch_method(keras.Optimizer, "apply", intercept_apply))
            _temporary_patches.callback(patch_method(keras.Variable, "assign", _intercept_assign))
        _active_observers.append(observer)
    try:
        with set_thread_state("observer", observer):
            yield
    finally:
        with _lock:
            _active_observers.remove(observer)
            if not _active_observers:
                _temporary_patches.close()


@functools.cache
def install(
    default_observer: type[Observer],
    make_train_function: Callable[..., Nest],
    on_train_begin: Callable[..., Nest],
) -> None:
    """Install the permanent patches."""
    _ThreadState.default_observer = default_observer()
    patch_method(tf.GradientTape, "gradient", _intercept_gradient)
    patch_method(keras.optimizers.LossScaleOptimizer, "apply", intercept_apply)
    patch_method(keras.Model, "make_train_function", make_train_function)
    patch_method(keras.callbacks.CallbackList, "on_train_begin", on_train_begin)
