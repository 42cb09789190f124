"""The layers of CONTRIBUTING.md hold, and the package uses only TensorFlow's public API."""

import ast
import graphlib
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun

PACKAGE = Path(__file__).parents[1] / "mslfun"
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): (
        path.read_text(encoding="utf-8")
    )
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}
LAYERS = {"extend": 0, "_tree_utils": 0, "_validation": 0, "_engine": 2}  # components are layer 1
LAYERS |= dict.fromkeys(["functional", "minimization", "variables", "plot", "keras"], 3)
LAYERS |= dict.fromkeys(["_checkpoint", "_migration", "covariance"], 3)
PRIVATE_TENSORFLOW_PATH = re.compile(r"tensorflow\.(python|core|compiler)\b|tensorflow\.(.*\.)?_")
# Private members of TensorFlow's objects and private op attributes, which no import reveals.
PRIVATE_TENSORFLOW_TEXT = re.compile(
    r"tf2xla|_noinline|__internal__|tensorflow\.python|\b_Xla|experimental_attributes|\._set_attr"
)


def find_imports(source):
    """Map each name that an import binds, in any scope, to its dotted path."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((alias.asname or alias.name, prefix + alias.name) for alias in node.names)


def find_dependencies(source):
    """Return the modules of the package that `source` imports."""
    paths = {path for _, path in find_imports(source)}
    return {path if path in SOURCES else path.rpartition(".")[0] for path in paths} & SOURCES.keys()


def find_private_tensorflow_names(source):
    imports = dict(find_imports(source))
    paths = set(imports.values())
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            root, _, attributes = ast.unparse(node).partition(".")
            if root in imports and re.fullmatch(r"[\w.]+", attributes):
                paths.add(f"{imports[root]}.{attributes}")
    paths -= {"tensorflow.__version__"}
    return [*filter(PRIVATE_TENSORFLOW_PATH.match, paths), *PRIVATE_TENSORFLOW_TEXT.findall(source)]


def get_layer(module):
    return LAYERS.get(module.split(".")[1], 1)


def test_imports_are_acyclic_and_respect_layers():
    graph = {module: find_dependencies(source) for module, source in SOURCES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(SOURCES)
    assert [(a, b) for a in graph for b in graph[a] if get_layer(b) > get_layer(a)] == []


def test_only_adapter_imports_keras():
    for module, source in SOURCES.items():
        forbidden = "keras.src" if module.startswith("mslfun.keras") else ("keras", "mslfun.keras")
        assert [path for _, path in find_imports(source) if path.startswith(forbidden)] == []


@pytest.mark.parametrize(
    "source",
    [
        "from tensorflow.compiler.tf2xla.python import xla",
        "def f():\n    from tensorflow.python.framework import ops",
        "from tensorflow import python",
        "import tensorflow.core.framework",
        "import tensorflow as flow\nflow.compiler.xla",
        "import tensorflow as tf\ntf.__internal__.autograph",
        "import tensorflow as tf\ntf.autograph._private()",
        "function(attributes={'_noinline': True})",
        "importlib.import_module('tensorflow.python.eager')",
    ],
)
def test_private_tensorflow_name_is_detected(source):
    assert find_private_tensorflow_names(source)


def test_package_uses_no_private_tensorflow_name():
    matches = {module: find_private_tensorflow_names(source) for module, source in SOURCES.items()}
    assert {module: names for module, names in matches.items() if names} == {}


def is_patched(function):
    """Whether `function`, or a function that it wraps, is defined in the package."""
    code = getattr(function, "__code__", None)
    is_in_package = code is not None and Path(code.co_filename).is_relative_to(PACKAGE)
    return is_in_package or (hasattr(function, "__wrapped__") and is_patched(function.__wrapped__))


def test_only_permanent_patches_remain_after_fit():
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile(mslfun.MSLAdam(), "mse", run_eagerly=True)
    model.fit(np.eye(4), np.ones(4), verbose=0)
    classes = [tf.GradientTape, keras.Model, keras.Variable, keras.callbacks.CallbackList]
    classes += [keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer]
    patched = [
        f"{cls.__name__}.{k}" for cls in classes for k, x in vars(cls).items() if is_patched(x)
    ]
    assert sorted(patched) == [
        "CallbackList.on_train_begin",
        "GradientTape.gradient",
        "LossScaleOptimizer.apply",
        "LossScaleOptimizer.load_own_variables",
        "Model.make_train_function",
    ]
