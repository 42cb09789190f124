"""Finds the loss from which the gradients that an optimizer receives were computed."""

import collections
import math
from collections.abc import Iterable, Sequence

import attrs
import keras
import tensorflow as tf

from mslfun._engine.loss_evaluation import get_enclosing_graphs
from mslfun._tree_utils import Nest, cast_like, dot
from mslfun.keras import nonfinite_checks
from mslfun.keras.distribution import Variable, get_replica_index
from mslfun.keras.patches import Observer, Proceed, index_gradients
from mslfun.keras.replay import get_current_graph, sum_loss
from mslfun.keras.updater import (
    LossSource,
    NoReplay,
    apply_gradients,
    get_updaters,
    unwrap_optimizer,
)

_MAX_SAMPLE_SIZE = 2**12
_eager_calls: collections.deque[GradientCall] = collections.deque(maxlen=32)


@attrs.frozen(eq=False)
class GradientCall:
    """One call of `tape.gradient` with respect to weights."""

    target: Nest
    unapplied: dict[int, tf.Tensor | None]  # gradients by weight key; None if not retained
    graph: tf.Graph | None = attrs.field(factory=get_current_graph)
    replica: int = attrs.field(factory=get_replica_index)


def find_source_calls(
    calls: Iterable[GradientCall], applied: dict[int, tf.Tensor]
) -> tuple[list[GradientCall], bool]:
    """Return the calls that produced the `applied` gradients, and whether those were edited."""
    graphs, replica = list(get_enclosing_graphs()) or [None], get_replica_index()
    visible = (call for call in calls if call.graph in graphs and call.replica == replica)
    candidates = [call for call in visible if applied.keys() <= call.unapplied.keys()]
    for call in reversed(candidates):
        retained = [key for key in applied if call.unapplied[key] is not None]
        if retained and all(call.unapplied[key] is applied[key] for key in retained):
            return [call], False
    return candidates, True


def mark_applied(calls: Iterable[GradientCall], applied: dict[int, tf.Tensor]) -> None:
    replica = get_replica_index()
    for call in calls:
        for key in applied.keys() & call.unapplied.keys() if call.replica == replica else ():
            del call.unapplied[key]


def compute_mean_loss(calls: Sequence[GradientCall]) -> tf.Tensor:
    first, *others = (sum_loss(call.target) for call in calls)
    return tf.reduce_mean([first, *(cast_like(x, first) for x in others)]) if others else first


def _get_calls(graph: tf.Graph | None) -> collections.deque[GradientCall]:
    """A graph stores its own calls, so that they do not keep it alive."""
    if graph is None:
        return _eager_calls
    if not hasattr(graph, "mslfun_gradient_calls"):
        graph.mslfun_gradient_calls = collections.deque()
    return graph.mslfun_gradient_calls


def _infer_factor(call: GradientCall, applied: dict[int, tf.Tensor], loss: tf.Tensor) -> tf.Tensor:
    """Return the sign, times any power of two, by which the loop has multiplied the gradients."""
    pairs = [
        (cast_like(gradient, loss), cast_like(tf.convert_to_tensor(applied[key]), loss))
        for key, gradient in call.unapplied.items()
        if key in applied and gradient is not None
    ]
    if not pairs:
        return tf.ones_like(loss)
    ratio = tf.math.divide_no_nan(sum(dot(*x) for x in pairs), sum(dot(g, g) for g, _ in pairs))
    magnitude = tf.maximum(tf.abs(ratio), 1e-30)
    power = 2 ** tf.round(tf.math.log(magnitude) / math.log(2))
    factor = tf.where(tf.abs(magnitude / power - 1) < 1e-5, power, 1)
    return tf.where(ratio < 0, -factor, factor)


class TapeObserver(Observer):
    """Supplies the loss in a custom training loop, which is not instrumented or replayed."""

    def on_gradient(self, proceed: Proceed, target: Nest, sources: Nest) -> Nest:
        """Record the loss, and two small gradients that identify the call."""
        gradients = index_gradients(sources, result := proceed())
        sizes = {
            k: g.shape.num_elements() for k, g in gradients.items() if isinstance(g, tf.Tensor)
        }
        samples = [k for k, size in sizes.items() if size and size <= _MAX_SAMPLE_SIZE][-2:]
        target = sum_loss(target) if tf.executing_eagerly() else target
        call = GradientCall(target, {k: g if k in samples else None for k, g in gradients.items()})
        _get_calls(call.graph).append(call)
        return result

    def on_apply(
        self, proceed: Proceed, optimizer: keras.Optimizer, grads: Nest, weights: list[Variable]
    ) -> None:
        if not (optimizer.built or unwrap_optimizer(optimizer)):
            optimizer.build(weights)  # a `MultiOptimizer` may select its members only now
        if not (updaters := get_updaters([optimizer])):
            return proceed()
        applied, graphs = index_gradients(weights, grads), list(get_enclosing_graphs()) or [None]
        recorded = [call for graph in reversed(graphs) for call in list(_get_calls(graph))]
        calls, is_edited = find_source_calls(recorded, applied)
        loss = compute_mean_loss(calls) if calls else None
        if len(calls) == 1 and is_edited:
            loss *= _infer_factor(calls[0], applied, loss)
        mark_applied(recorded, applied)
        source = LossSource(loss, NoReplay.NOT_INSTRUMENTED)
        apply_gradients(proceed, optimizer, applied, dict.fromkeys(updaters, source))
        return nonfinite_checks.guard_result(None, updaters)
