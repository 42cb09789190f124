"""`ParameterGroup`, and functions that read and assign the variables in a nest."""

import attrs
import tensorflow as tf

from mslfun._engine.bounds import Bounds
from mslfun._tree_utils import Nest
from mslfun.extend import Granularity


@attrs.frozen(eq=False)
class ParameterGroup:
    """The inputs of a step for one parameter tensor, or for several that are joined into one.

    `params` and `state` may hold variables, which the step then updates in place.
    """

    params: tf.Tensor
    gradient: tf.Tensor
    state: Nest  # the direction's state, such as Adam's moments
    granularity: Granularity
    clipped_gradient: tf.Tensor | None = None  # if set, the input of `compute_direction`
    weight_decay: tf.Tensor | None = None  # λ in x ← x − η·λ·x
    device: str = ""
    jit_compile: bool = False
    bounds: Bounds | None = None  # if set, `gradient` is 0 where a bound is active
    unprojected_gradient: tf.Tensor | None = None  # with `bounds`, the gradient without those zeros


def read_variables(nest: Nest) -> Nest:
    """Replace each variable in `nest` by its current value."""
    return tf.nest.map_structure(lambda x: x.value() if isinstance(x, tf.Variable) else x, nest)


def assign_variables(targets: Nest, values: Nest) -> Nest:
    """Assign `values` to the variables in `targets`. Return `values`, with () where assigned."""

    def assign(target: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        if not isinstance(target, tf.Variable):
            return value
        target.assign(value, read_value=False)
        return ()

    return tf.nest.map_structure(assign, targets, values)


def drop_variables(nest: Nest) -> Nest:
    """Replace each variable in `nest` by (), as in the result of `assign_variables`."""
    return tf.nest.map_structure(lambda x: () if isinstance(x, tf.Variable) else x, nest)


def merge_variables(targets: Nest, result: Nest) -> Nest:
    """Replace each () in the `result` of `assign_variables` by its variable in `targets`."""
    values = iter(tf.nest.flatten(result))
    return tf.nest.map_structure(
        lambda x: x if isinstance(x, tf.Variable) else next(values), targets
    )
