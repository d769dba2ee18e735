"""The numbered examples check their own results, so each only has to run."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright as tw
from tests.support import ROOT, need

EXAMPLES = sorted((ROOT / "examples").glob("[0-9]*.py"))
SLOW = ("tuning", "pytorch")


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * any(word in path.stem for word in SLOW))
        for path in EXAMPLES
    ],
)
def test_example(example, tmp_path):
    need("pytorch" not in example.stem or importlib.util.find_spec("torch"), "PyTorch is not installed")
    environment = os.environ | {"PYTHONPATH": str(Path(tw.__file__).parents[1])}
    done = subprocess.run([sys.executable, example], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout and not list(tmp_path.iterdir())
