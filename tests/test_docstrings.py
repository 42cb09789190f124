"""Every public name documents its arguments and result, and has an example with checked output."""

import doctest
import enum
import inspect
import re

import attrs
import keras
import numpy as np
import pytest
import tensorflow as tf

import mslfun
from mslfun import extend

EXAMPLE_GLOBALS = {"attrs": attrs, "keras": keras, "np": np, "tf": tf, "__name__": "example"}
EXAMPLE_GLOBALS |= {"extend": extend, "mslfun": mslfun}


def find_public_objects(module):
    """Return the public functions and classes of `module` and its exported modules, by path."""
    local_names = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
    ]
    objects = {}
    for name in getattr(module, "__all__", local_names):
        value = getattr(module, name)
        is_module = inspect.ismodule(value)
        objects |= find_public_objects(value) if is_module else {f"{module.__name__}.{name}": value}
    return objects


PUBLIC_OBJECTS = find_public_objects(mslfun)


def get_section(docstring, title):
    """Return the text of a section, or "" if the docstring has none with this title."""
    match = re.search(rf"^{title}:(.*\n(?: +.*\n)*)", f"{docstring}\n", re.MULTILINE)
    return match[1].strip() if match else ""


def get_parameter_names(value):
    if inspect.isclass(value) and issubclass(value, enum.Enum):
        return set(value.__members__)
    parameters = inspect.signature(value).parameters.values()
    return {x.name for x in parameters if x.kind is not x.VAR_KEYWORD}


@pytest.mark.parametrize("path", PUBLIC_OBJECTS)
def test_docstring_documents_parameters_and_result(path):
    value = PUBLIC_OBJECTS[path]
    is_class = inspect.isclass(value)
    # A subclass need not repeat the arguments that a public base class documents.
    owners = (
        [cls for cls in value.__mro__ if cls in PUBLIC_OBJECTS.values()] if is_class else [value]
    )
    sections = [
        get_section(inspect.getdoc(owner), title)
        for owner in owners
        for title in (["Args", "Attributes"] if is_class else ["Args"])
    ]
    documented = set(re.findall(r"^(?:    )?\**(\w+):", "\n".join(sections), re.MULTILINE))
    assert get_parameter_names(value) - documented == set()
    if not is_class and inspect.signature(value).return_annotation not in (None, "None"):
        assert get_section(inspect.getdoc(value), "Returns")


@pytest.mark.usefixtures("close_figures")
@pytest.mark.parametrize("path", PUBLIC_OBJECTS)
def test_docstring_example_has_expected_output(path):
    docstring = PUBLIC_OBJECTS[path].__doc__
    test = doctest.DocTestParser().get_doctest(docstring, dict(EXAMPLE_GLOBALS), path, None, 0)
    assert any(example.want for example in test.examples), "no example has an expected output"
    assert doctest.DocTestRunner().run(test).failed == 0
