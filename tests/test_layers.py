"""The shape of the code base: what may import what, and what the lower layers may know."""

import ast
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


def test_sympy_is_behind_one_interface():
    users = [path for layer in LAYERS for path, tree in modules(layer) if "sympy" in imported(tree)]
    assert users == [ROOT / "codegen" / "bounds.py"]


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
