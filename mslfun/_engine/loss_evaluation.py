"""Re-evaluates the loss at a line search's step sizes, and rejects a nondeterministic loss."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import attrs
import numpy as np
import tensorflow as tf

from mslfun._tree_utils import Nest
from mslfun.extend import LineSearchProblem

EvaluateLoss = Callable[[list[tf.Tensor]], tf.Tensor]
"""Maps the parameters of each group to the batch's loss."""

_RANDOM_OPS = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial", "Rng")
_STATELESS_RANDOM_OPS = tuple(f"Stateless{name}" for name in _RANDOM_OPS)


def get_enclosing_graphs() -> Iterator[tf.Graph]:
    """Yield the graph being traced and, if it is a branch or loop body, its enclosing graphs."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None:
        yield graph
        graph = graph.outer_graph if getattr(graph, "is_control_flow_graph", False) else None


def _infer_loss_rtol() -> float:
    """Return the relative tolerance between two evaluations, which half precision increases."""
    ops = (op for graph in get_enclosing_graphs() for op in graph.get_operations())
    dtypes = {op.get_attr("DstT") for op in ops if op.type == "Cast"}
    return 2**-7 if tf.bfloat16 in dtypes else 2**-10 if tf.float16 in dtypes else 1e-4


@attrs.frozen(eq=False)
class LossEvaluator:
    """The function with which a step re-evaluates the loss, and its determinism settings.

    Attributes:
        open_context: returns a context manager that yields the loss function, and on exit restores
            every variable that the function changed.
        random_loss_advice: the end of the error message for a loss that draws random numbers.
        restores_seeds: whether each evaluation first resets the variables that hold random seeds.
        check_eagerly: whether an eager step, which has no graph to inspect, evaluates the loss
            twice to check that it is deterministic.
        loss_rtol: the relative tolerance within which two evaluations agree.
    """

    open_context: Callable[[], AbstractContextManager[EvaluateLoss]]
    random_loss_advice: str
    restores_seeds: bool = False
    check_eagerly: bool = False
    loss_rtol: float = attrs.field(factory=_infer_loss_rtol)


def _describe_randomness(
    graph: tf.Graph, ignored_ops: set[str], restores_seeds: bool
) -> str | None:
    """Return the cause, for an error message, if an op outside `ignored_ops` is random."""
    graph_def = graph.as_graph_def()
    nodes = [node for node in graph_def.node if node.name not in ignored_ops]
    nodes += [node for function in graph_def.library.function for node in function.node_def]
    if any(node.op.startswith(_RANDOM_OPS) for node in nodes):
        return "draws from tf.random"
    assignments = (node for node in nodes if node.op in ("AssignVariableOp", "AssignAddVariableOp"))
    advances_seed = any(tf.as_dtype(node.attr["dtype"].type).is_integer for node in assignments)
    uses_seed = any(node.op.startswith(_STATELESS_RANDOM_OPS) for node in nodes)
    if advances_seed and uses_seed and not restores_seeds:
        return "advances a seed that it keeps in a variable, as Keras's dropout does"
    return None


def reject_random_loss(
    problem: LineSearchProblem[Nest], evaluator: LossEvaluator
) -> LineSearchProblem[Nest]:
    """Make `problem.phi`, the loss at a step size, raise `ValueError` if it is random."""
    should_check = evaluator.check_eagerly

    def is_loss_reproduced() -> bool:
        difference = problem.phi(tf.zeros_like(problem.loss)) - problem.loss
        return tf.abs(difference) <= problem.loss_rtol * tf.abs(problem.loss)

    def phi(step_size: tf.Tensor) -> tf.Tensor:
        nonlocal should_check
        if tf.executing_eagerly():
            # Compare twice: after `tf.random.set_seed`, one evaluation may repeat the same values.
            if should_check and np.isfinite(problem.loss):
                is_random, should_check = not (is_loss_reproduced() and is_loss_reproduced()), False
            else:
                is_random = False
            cause = "differs between evaluations, as with tf.random" if is_random else None
            loss = problem.phi(step_size)
        else:
            graph = tf.compat.v1.get_default_graph()
            earlier_ops = {op.name for op in graph.get_operations()}
            loss = problem.phi(step_size)
            cause = _describe_randomness(graph, earlier_ops, evaluator.restores_seeds)
        if cause:
            raise ValueError(
                f"The line search needs a deterministic loss, but this loss {cause}. "
                f"{evaluator.random_loss_advice}"
            )
        return loss

    return attrs.evolve(problem, phi=phi)
