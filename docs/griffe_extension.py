"""Converts the package's compact docstrings to the Google style that the API reference parses."""

import inspect
import re
import sys
from pathlib import Path
from typing import Any

import attrs
import griffe


def _format_attrs_signature(cls: type) -> str:
    parameters = inspect.signature(cls).parameters.values()
    arguments = ", ".join(str(x.replace(annotation=x.empty)) for x in parameters)
    return f"`{cls.__name__}({arguments})`"


class NormalizeDocstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if obj.docstring is None:
            return
        text = re.sub(r"\n+Returns:\s+", "\n\nReturns:\n    ", obj.docstring.value)
        text = re.sub(r"\n+(>>> .*)", r"\n\n```pycon\n\1\n```", text, count=1, flags=re.DOTALL)
        # The defaults of attrs fields are known only at run time.
        if obj.is_class and obj.parent and obj.parent.is_module:
            cls = griffe.dynamic_import(obj.path, [Path(__file__).parents[1], *sys.path])
            if attrs.has(cls):
                text = f"{_format_attrs_signature(cls)}\n\n{text}"
        obj.docstring.value = text
