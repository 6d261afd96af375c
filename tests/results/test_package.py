"""The modules of results import one way, and `help` explains their classes."""

import ast
import dataclasses
import graphlib
import inspect
import re
from pathlib import Path

import pytest

from gpu_pfi import Comparison, Result, results


def test_no_import_goes_in_a_circle():
    """Imports inside functions and for type checkers count too."""
    graph = {}
    for path in Path(results.__file__).parent.glob("[!_]*.py"):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
        graph[f"gpu_pfi.results.{path.stem}"] = {node.module for node in imports} | {
            f"{node.module}.{alias.name}" for node in imports for alias in node.names
        }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("gpu_pfi.results.plots") < order.index("gpu_pfi.results.result")


@pytest.mark.parametrize("kind", [Result, Comparison])
def test_the_class_docstring_has_an_entry_for_every_field_and_method(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else []
    names = {*vars(kind), *(field.name for field in fields)}
    entries = re.findall(r"^(\w+(?:, \w+)*)(?:\(.*\))?\n    \S", inspect.getdoc(kind), re.MULTILINE)
    assert {name for name in names if not name.startswith("_")} == set(
        ", ".join(entries).split(", ")
    )
