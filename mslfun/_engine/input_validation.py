"""Validates and converts the parameters, bounds, loss and gradients that a user supplies."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from mslfun._engine.bounds import Bounds
from mslfun._tree_utils import Nest, get_children

_NOT_TENSORFLOW = r"tf\.Tensor.* to a numpy|'numpy'|SymbolicTensor' object cannot|not '?SymbolicT"
# TensorFlow silently gives these ops no gradient, although their outputs vary with their inputs.
_OPS_WITHOUT_GRADIENT = {
    **dict.fromkeys(["PyFunc", "PyFuncStateless"], "tf.numpy_function"),
    **{"Range": "tf.range", "LinSpace": "tf.raw_ops.LinSpace", "HSVToRGB": "tf.image.hsv_to_rgb"},
}
# The gradient of these ops is 0 by definition.
_CONSTANT_OPS = re.compile(
    "StopGradient|ShapeN?|Size|Rank|(Zeros|Ones)Like|(Less|Greater)(Equal)?|(Not)?Equal"
    "|Is(Finite|Inf|Nan)|Arg(Max|Min)|Floor|Ceil|Round|Rint|Sign"
)


def _convert_integers(x: object) -> object:
    """Convert a Python int or a NumPy integer array to the float form of the same value."""
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu":
        return x.astype(np.float64)
    return float(x) if type(x) is int else x


def flatten_params(params: Nest) -> list[tf.Tensor]:
    """Return `params` as a flat list of float tensors."""
    leaves = tf.nest.flatten(params)
    if any(x is None for x in leaves):
        raise TypeError(f"`params` must hold float tensors, not None. Received: params={params!r}")
    leaves = [tf.convert_to_tensor(_convert_integers(x)) for x in leaves]
    for index, x in enumerate(leaves):
        if x.dtype not in (tf.float32, tf.float64):
            raise TypeError(
                f"`params` must be float32 or float64, but tensor {index} is {x.dtype.name}. "
                "Convert it with tf.cast."
            )
        if not x.shape.is_fully_defined():
            raise ValueError(f"`params` need static shapes, but tensor {index} has {x.shape}.")
    if not any(x.shape.num_elements() for x in leaves):
        raise ValueError(f"`params` is empty. Received: params={params!r}")
    return leaves


def _match_params(params: Nest, value: Nest, name: str, path: str = "params") -> dict[str, Nest]:
    """Map the path of each tensor of `params` to its item of `value`. A scalar is broadcast."""
    if not tf.nest.is_nested(params):
        return {path: value}
    children = get_children(params)
    if not tf.nest.is_nested(value):
        value = dict.fromkeys(children, value) if np.ndim(value) == 0 else list(value)
    items = get_children(value)
    if isinstance(value, list | tuple) and not isinstance(params, Mapping):
        items = dict(zip(children, value, strict=True)) if len(value) == len(children) else items
    if items.keys() != children.keys():
        raise ValueError(
            f"{name} must have the structure of `params`: expected the keys {[*children]} "
            f"for {path}. Received the keys {[*items]}."
        )
    matches = (_match_params(x, items[k], name, f"{path}[{k}]") for k, x in children.items())
    return {path: item for match in matches for path, item in match.items()}


def _convert_bound(bound: Nest, x: tf.Tensor, sign: int, path: str) -> np.ndarray:
    """Return a lower (`sign` = -1) or upper bound of `x` in float64, within the range of `x`."""
    array = np.array(bound, object if tf.nest.is_nested(bound) else None)
    try:
        array = np.where(np.equal(array, np.array(None)), sign * np.inf, array).astype(float)
        array = np.broadcast_to(array, x.shape)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The `bounds` of {path} must be numbers that broadcast to its shape {x.shape}. "
            f"Received: {bound!r}"
        ) from error
    return sign * np.minimum(sign * array, x.dtype.max)


def convert_bounds(bounds: Nest, params: Nest) -> list[Bounds]:
    """Return the `Bounds` of each tensor of `params`, or an empty list if `bounds` is None."""
    if bounds is None:
        return []
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    # SciPy's list of (min, max) tuples would pass for (lower, upper) with two parameters.
    is_list_of_pairs = isinstance(bounds, list) and all(
        isinstance(x, tuple | list) and len(x) == 2 for x in bounds
    )
    if not is_pair or is_list_of_pairs:
        raise ValueError(
            "`bounds` must be a tuple (lower, upper). Convert a list of (min, max) pairs with "
            f"tuple(zip(*pairs)). Received: bounds={bounds!r}"
        )
    lowers, uppers = (_match_params(params, side, "Each of `bounds`") for side in bounds)
    converted = []
    for path, x in zip(lowers, flatten_params(params), strict=True):
        lower = _convert_bound(lowers[path], x, -1, path)
        upper = _convert_bound(uppers[path], x, 1, path)
        if not (is_valid := lower <= upper).all():
            index = tuple(np.argwhere(~is_valid)[0].tolist())
            raise ValueError(
                f"The `bounds` of {path}{list(index) or ''} must satisfy lower <= upper. "
                f"Received: lower={lower[index]:g}, upper={upper[index]:g}"
            )
        # Round toward the interior, so that float32 parameters satisfy the exact bounds.
        low, high = (side.astype(x.dtype.name) for side in (lower, upper))
        rounded = np.nextafter(low, high), np.nextafter(high, low)
        low, high = np.where([low < lower, high > upper], rounded, [low, high])
        converted.append(Bounds(tf.constant(np.minimum(low, high)), tf.constant(high)))
    return converted


def get_scalar_dtype(params: list[tf.Tensor]) -> tf.DType:
    """Return the dtype of the loss, the step size and the rule's state."""
    return tf.float64 if any(x.dtype == tf.float64 for x in params) else tf.float32


def convert_loss(loss: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Return `loss` as a scalar tensor of `dtype`."""
    if not (tf.is_tensor(loss) or isinstance(loss, float | np.floating)):
        raise TypeError(
            f"The loss must be a scalar tensor, but `loss_fn` returned a {type(loss).__name__}. "
            "To return auxiliary outputs with it, pass `has_aux=True`."
        )
    loss = tf.convert_to_tensor(loss, dtype_hint=dtype)
    if loss.shape.rank or not loss.dtype.is_floating:
        raise ValueError(
            f"The loss must be a float scalar, but `loss_fn` returned {loss.dtype.name} of shape "
            f"{loss.shape}. Reduce it, for example with tf.reduce_mean."
        )
    return tf.cast(tf.ensure_shape(loss, ()), dtype)


def convert_gradients(gradients: Nest, params: list[tf.Tensor]) -> list[tf.Tensor]:
    """Return one dense gradient per parameter tensor, with zeros in place of None."""
    leaves = tf.nest.flatten(gradients)
    if len(leaves) != len(params):
        raise ValueError(
            f"Expected {len(params)} gradients, one per tensor of `params`. Received {len(leaves)}."
        )
    if all(g is None for g in leaves):
        raise ValueError(
            "The loss has no gradient with respect to `params`. `loss_fn` must compute it from "
            "its first argument with TensorFlow ops; to use `strategy.run`, call `mslfun.update`."
        )
    return [
        tf.zeros_like(x) if g is None else tf.ensure_shape(tf.convert_to_tensor(g), x.shape)
        for g, x in zip(leaves, params, strict=True)
    ]


def split_loss_and_aux(result: Nest, has_aux: bool, dtype: tf.DType) -> tuple[tf.Tensor, Nest]:
    """Split the `result` of a loss function into a scalar loss and its auxiliary outputs."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            f"With `has_aux=True`, `loss_fn` must return (loss, aux). Received: {result!r}"
        )
    loss, aux = result if has_aux else (result, ())
    return convert_loss(loss, dtype), aux


def check_gradient_path(loss: tf.Tensor, params: list[tf.Tensor]) -> None:
    """Raise `ValueError` if the traced `loss` depends on `params` via an op without a gradient."""
    graph_def = loss.graph.as_graph_def()
    functions = {function.signature.name: function for function in graph_def.library.function}

    # A tensor's label is 0 if it is independent of `params`, 1 if it is differentiable, and
    # otherwise 2 + the index of the op that blocks its gradient. Each node has a list of labels.
    def propagate(nodes: Nest, labels: dict[str, list[int]], outputs: list[str]) -> list[int]:
        def get_label(tensor: str) -> int:
            name, *suffix = tensor.split(":")
            found = labels.get(name, [0])
            return found[int(suffix[-1]) if suffix and len(found) > 1 else 0]

        for node in nodes:
            labels.setdefault(node.name, label_node(node, [*map(get_label, node.input)]))
        return [*map(get_label, outputs)]

    def call(name: str, inputs: list[int]) -> list[int]:
        function, signature = functions[name], functions[name].signature
        labels = {x.name: [label] for x, label in zip(signature.input_arg, inputs, strict=False)}
        outputs = [function.ret[x.name] for x in signature.output_arg]
        return propagate(function.node_def, labels, outputs) or [0]

    def label_node(node: Nest, inputs: list[int]) -> list[int]:
        if not any(inputs) or _CONSTANT_OPS.fullmatch(node.op):
            return [0]
        if node.op.endswith("PartitionedCall"):
            return call(node.attr["f"].func.name, inputs)
        if node.op in ("If", "StatelessIf"):
            names = (node.attr[branch].func.name for branch in ("then_branch", "else_branch"))
            return [*map(max, *(call(name, inputs[1:]) for name in names), strict=True)]
        if node.op in ("While", "StatelessWhile"):
            body = node.attr["body"].func.name
            while (labels := [*map(max, inputs, call(body, inputs), strict=True)]) != inputs:
                inputs = labels
            return labels
        if node.op in _OPS_WITHOUT_GRADIENT:
            types = node.attr["Tout"].list.type if "Tout" in node.attr else []
            types = [node.attr["Tidx"].type] if node.op == "Range" else types or [tf.float32]
            label = 2 + [*_OPS_WITHOUT_GRADIENT].index(node.op)
            return [label * tf.as_dtype(dtype).is_floating for dtype in types]
        return [1 if node.op == "IdentityN" else max(inputs)]  # as in `tf.custom_gradient`

    (label,) = propagate(graph_def.node, {x.op.name: [1] for x in params}, [loss.name])
    if label > 1:
        op_type, function_name = [*_OPS_WITHOUT_GRADIENT.items()][label - 2]
        raise ValueError(
            f"The loss depends on `params` through {function_name} (op {op_type}), which has no "
            "gradient. Supply the gradient with `minimize(..., jac=True)` or `tf.custom_gradient`. "
            "To treat the op's output as a constant, apply `tf.stop_gradient` to it."
        )


def differentiate(
    loss_and_aux_fn: Callable[[Nest], tuple[tf.Tensor, Nest]], params: Nest
) -> tuple[tf.Tensor, list[tf.Tensor], Nest]:
    """Return the loss, its flat list of gradients, and the auxiliary outputs."""
    # A tensor that occurs twice in `params` is two parameters, each with its own gradient.
    leaves = [tf.identity(x) for x in tf.nest.flatten(params)]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(leaves)
        loss, aux = loss_and_aux_fn(tf.nest.pack_sequence_as(params, leaves))
    if tf.is_symbolic_tensor(loss):
        check_gradient_path(loss, leaves)
    return loss, convert_gradients(tape.gradient(loss, leaves), leaves), aux


class NumpyLoss:
    """Calls a Python function that returns `(loss, gradient)` from a graph, on NumPy arrays."""

    def __init__(self, function: Callable[..., Nest]) -> None:
        self._function = function
        self._errors: list[Exception] = []

    def _call(self, params: Nest, args: Nest) -> list[np.ndarray]:
        leaves, result = tf.nest.flatten(params), self._function(params, *args)
        if not (isinstance(result, tuple | list) and len(result) == 2 and np.size(result[0]) == 1):
            raise TypeError(
                "With `jac=True`, `loss_fn` must return (loss, gradient), where the loss is a "
                f"scalar. Received: {result!r}"
            )
        outputs = [np.array(result[0], float).reshape(())]
        gradients = _match_params(params, result[1], "The gradient")
        for (path, gradient), x in zip(gradients.items(), leaves, strict=True):
            if gradient is None or np.shape(gradient) != x.shape:
                raise ValueError(
                    f"The gradient of {path} must have its shape {x.shape}. Received: {gradient!r}"
                )
            outputs.append(np.array(gradient, x.dtype))
        return outputs

    def evaluate(self, params: Nest, args: Nest) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Return the loss and its flat list of gradients."""
        leaves, inputs = tf.nest.flatten(params), tf.nest.flatten((params, args))

        def call(*arrays: np.ndarray) -> list[np.ndarray]:
            copies = map(np.array, arrays)  # the originals share memory with the tensors
            values = [next(copies) if tf.is_tensor(x) else x for x in inputs]
            try:
                return self._call(*tf.nest.pack_sequence_as((params, args), values))
            except Exception as error:
                self._errors.append(error)
                raise

        dtypes = [tf.float64, *(x.dtype for x in leaves)]
        loss, *gradients = tf.numpy_function(call, [*filter(tf.is_tensor, inputs)], dtypes)
        return convert_loss(loss, get_scalar_dtype(leaves)), convert_gradients(gradients, leaves)

    @contextlib.contextmanager
    def unwrap_errors(self) -> Iterator[None]:
        """Raise the function's own exception in place of the one that TensorFlow wraps it in."""
        try:
            yield
        except tf.errors.OpError:
            if self._errors:
                raise self._errors.pop() from None
            raise


@contextlib.contextmanager
def translate_loss_errors(params: Nest) -> Iterator[None]:
    """Name the cause if a loss that was written for SciPy fails while it is traced."""
    try:
        yield
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        message = str(error)
        if re.search(_NOT_TENSORFLOW, message, re.IGNORECASE):
            raise TypeError(
                "The loss must be written with TensorFlow ops, which give its gradient, but it "
                "passes a tensor to NumPy or `math`. Write tf.reduce_sum for np.sum, tf.exp for "
                "np.exp, and so on; NumPy arrays of data are allowed. Or return (loss, gradient) "
                "and pass `jac=True`."
            ) from error
        is_sequence = isinstance(params, list | tuple) and all(map(np.isscalar, params))
        if is_sequence and re.search(r"'(list|tuple)'|(list|tuple) indices|y sequence", message):
            raise TypeError(
                f"`params` is a {type(params).__name__}, so the loss receives one too, and not an "
                "array. For one vector, pass np.array(params)."
            ) from error
        raise


def _call(function: Callable[..., Nest], args: tuple[object, ...]) -> Nest:
    return function(*args)


def with_autograph[R](function: Callable[..., R]) -> Callable[..., R]:
    """Convert the Python control flow of `function`, although its caller is not converted."""
    # `to_graph` accepts only plain functions, but the code that it generates converts any callee.
    return lambda *args: (_call if tf.executing_eagerly() else tf.autograph.to_graph(_call))(
        function, args
    )


def without_autograph[F: Callable[..., object]](function: F) -> F:
    return tf.autograph.experimental.do_not_convert(function)
