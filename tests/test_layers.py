"""The shape of the code base: what may import what, and what the lower layers may know."""

import ast
import graphlib
import itertools
import re
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
from tests.support import ROOT
from tilewright import ops

LAYERS = ["dsl", "runtime", "schedules", "codegen"]
ORDINARY_WORDS = {"add", "sub", "mul", "div", "abs", "neg", "sum", "max", "min", "pad", "split", "cast", "where"}


def modules(layer):
    found = [(path, ast.parse(path.read_text(encoding="utf-8"))) for path in sorted((ROOT / layer).rglob("*.py"))]
    assert found
    return found


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_earlier_ones(layer):
    allowed = tuple(f"tilewright.{each}." for each in LAYERS[: LAYERS.index(layer) + 1])
    for path, tree in modules(layer):
        ours = [name for name in imported(tree) if name.split(".")[0] in ("tilewright", *LAYERS)]
        assert [name for name in ours if not name.startswith(allowed)] == [], path


@pytest.mark.parametrize("layer", [*LAYERS, "tilewright"])
def test_no_cached_property_takes_a_lock(layer):
    for path, _ in modules(layer):
        if path.name != "cached.py":
            assert not re.search(r"functools\b.*cached_property", path.read_text("utf-8")), f"{path}: use dsl.cached"


def run_time_imports(node):
    """At any depth, but for those that only a type checker sees."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield from imported(node)
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from run_time_imports(child)


def import_graph(trees):
    """Importing `a.b.c` needs that module, and also runs the packages around it that the importer is not in."""
    graph = {}
    for importer, tree in trees.items():
        graph[importer] = set()
        for name in run_time_imports(tree):
            found = [each for each in itertools.accumulate(name.split("."), "{}.{}".format) if each in trees]
            graph[importer].update(found[-1:], (each for each in found if not f"{importer}.".startswith(f"{each}.")))
    return graph


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_there_is_no_import_circle():
    trees = {}
    for path, tree in (module for layer in (*LAYERS, "tilewright") for module in modules(layer)):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        trees[name if name.startswith("tilewright") else f"tilewright.{name}"] = tree
    graph = import_graph(trees)
    assert "tilewright.calling" in graph["tilewright.declare"]
    assert circle_in(graph) is None


@pytest.mark.parametrize(
    "sources",
    [
        {"a": "import b", "b": "def f():\n from a import name"},
        {"a": "from a import b", "a.b": "from a import name"},
        {"a": "import b.c", "b": "import a", "b.c": ""},
    ],
    ids=["in a function", "with its own package", "through another package"],
)
def test_a_circle_would_be_found(sources):
    assert circle_in(import_graph({name: ast.parse(source) for name, source in sources.items()}))


def test_sympy_is_behind_one_interface():
    users = [path for layer in LAYERS for path, tree in modules(layer) if "sympy" in imported(tree)]
    assert users == [ROOT / "dsl" / "formulas.py"]


@pytest.mark.parametrize("layer", LAYERS)
def test_no_lower_layer_knows_an_op_by_name(layer):
    library = {name for name in ops.__all__ if isinstance(getattr(ops, name), tw.Op)}
    names = library - ORDINARY_WORDS - set(tw.__all__)
    assert {"deconv2d", "matmul", "softmax"} <= names
    for path, tree in modules(layer):
        texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        assert not names & texts, path


@pytest.mark.parametrize(
    "obtain", ["tw.load(sys.argv[1])", "tw.compile(ops.softmax, x, target=sys.argv[2])"], ids=["file", "cache"]
)
def test_running_a_built_kernel_imports_neither_sympy_nor_the_code_generator(obtain, target, tmp_path):
    tw.compile(ops.softmax, np.ones((2, 4), np.float32), target=target).save(tmp_path / "k.twk")
    script = f"""
import sys, numpy as np, tilewright as tw
{"from tilewright import ops" * ("ops" in obtain)}
x = np.ones((2, 4), np.float32)
assert ({obtain}(x) == 0.25).all()
print(*[name for name in sys.modules if name.startswith(("sympy", "tilewright.codegen"))])
"""
    command = [sys.executable, "-c", script, tmp_path / "k.twk", target]
    assert subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout.split() == []
