"""The fuzzer finds bugs that are planted in a copy of the compiler."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

BUGS = {
    "a tail runs one step too far": (
        "schedules/plan/loops.py",
        "Guard(less(start + inner.index, loop.extent)",
        "Guard(less(start + inner.index, loop.extent + 1)",
    ),
    "a negative index is divided as unsigned": (
        "codegen/lower/indices.py",
        "facts.non_negative(atom.left) and facts.non_negative(atom.right - 1)",
        "facts.non_negative(atom.right - 1)",
    ),
    "a phase starts at the wrong tap": (
        "codegen/rewrite/phases.py",
        "rest // common * (period - inverse) % period",
        "rest // common * inverse % period",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found(bug, tmp_path):
    for folder in ("dsl", "runtime", "schedules", "codegen", "tilewright", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    name, right, wrong = BUGS[bug]
    source = (tmp_path / name).read_text()
    assert source.count(right) == 1
    (tmp_path / name).write_text(source.replace(right, wrong))
    command = [sys.executable, "-m", "tests.fuzz", "--programs", "1000", "--faults", "1", "--shrink", "0"]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    report = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    print(report)
    assert "FAULT" in report and any(sign in report for sign in ("wrong values", "crash", "outside"))
