"""Caches the last evaluation, so that an accepted trial supplies the next step's gradient."""

from collections.abc import Callable

import attrs
import tensorflow as tf

from mslfun._engine.groups import assign_variables, read_variables
from mslfun._tree_utils import Nest

type Evaluate = Callable[[Nest], tuple[tf.Tensor, list[tf.Tensor], tf.Tensor]]
"""Maps the parameters to the loss, its gradients and the norm of the projected gradient."""


@attrs.frozen(eq=False)
class EvaluationCache:
    """The fields are variables, because trials run inside the search's `tf.while_loop`."""

    params: list[tf.Variable]
    result: Nest  # of an `Evaluate`
    evaluation_count: tf.Variable  # a float: an integer would be mistaken for a random seed

    @classmethod
    def create(cls, params: list[tf.Tensor], dtype: tf.DType) -> EvaluationCache:
        zero = tf.zeros((), dtype)
        fields = params, (zero, params, zero), tf.zeros((), tf.float64)
        return cls(*tf.nest.map_structure(lambda x: tf.Variable(x, trainable=False), fields))

    def contains(self, params: Nest) -> tf.Tensor:
        matches = map(tf.equal, tf.nest.flatten(params), self.params, strict=True)
        return tf.reduce_all([self.evaluation_count > 0, *map(tf.reduce_all, matches)])

    def wrap(self, evaluate: Evaluate) -> tuple[Callable[[Nest], tf.Tensor], Callable[..., Nest]]:
        """Return the `value` and `value_and_grad` that `update` takes."""

        def evaluate_and_store(params: Nest) -> Nest:
            result, count = evaluate(params), self.evaluation_count + 1
            assign_variables(self, EvaluationCache(tf.nest.flatten(params), result, count))
            return result

        def value(params: Nest) -> tf.Tensor:
            loss, _, gradient_norm = evaluate_and_store(params)
            # Reject a point whose gradient is not finite, because no step could follow from it.
            return loss / tf.cast(tf.math.is_finite(gradient_norm), loss.dtype)

        def value_and_grad(params: Nest) -> tuple[tf.Tensor, Nest]:
            branches = lambda: read_variables(self.result), lambda: evaluate_and_store(params)
            return tf.cond(self.contains(params), *branches)[:2]

        return value, value_and_grad
