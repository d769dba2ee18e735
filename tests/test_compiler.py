"""When a kernel is built again, and when the cache serves."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_same
from tilewright import compiler
from tilewright.codegen import pipeline
from tilewright.declare import program_of
from tilewright.runtime.target_names import resolve_target

X = np.arange(6, dtype=np.float32)


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The kernels that the code generator was asked for, starting from an empty cache."""
    made, build = [], pipeline.build
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(pipeline, "build", lambda *arguments: made.append(arguments) or build(*arguments))
    return made


def scaled(factor=2, weights=(1, 2), subtract=False):
    @tw.op
    def window(x, *, padding=0):
        w = tw.const(np.float32(weights))

        def element(i):
            first, second = x.get((i - padding,)) * w[0], x.get((i + 1 - padding,)) * w[1]
            return (first - second if subtract else first + second) * factor

        return tw.compute(x.shape, element)

    return window


@pytest.mark.parametrize(
    ("op", "x", "attributes"),
    [
        (scaled(subtract=True), X, {}),
        (scaled(factor=3), X, {}),
        (scaled(weights=(1, 5)), X, {}),
        (scaled(), X, {"padding": 1}),
        (scaled(), X.astype(np.float64), {}),
        (scaled(), X[:5], {}),
    ],
    ids=["body", "closure", "constant", "attribute", "dtype", "shape"],
)
def test_a_changed_op_is_built_again(op, x, attributes, builds):
    for _ in range(2):
        tw.compile(scaled(), X)
    assert len(builds) == 1
    want = op.reference(x, **attributes)
    assert_same(tw.compile(op, x, **attributes)(x), want)
    assert len(builds) == 2
    scaled()(X)
    assert_same(op(x, **attributes), want)


def test_a_call_sees_a_closure_and_a_constant_change_in_place():
    state = {"factor": 2, "weights": np.ones(6000, np.float32)}
    op = tw.op(lambda x: tw.compute(x.shape, lambda i: x[i] * state["factor"] + tw.const(state["weights"])[3000 + i]))
    assert_same(op(X), 2 * X + 1)
    state["factor"] = 3
    assert_same(op(X), 3 * X + 1)
    state["weights"][3000:3006] = 7
    assert_same(op(X), 3 * X + 7)


def test_an_edited_schedule_file_is_followed(builds, tmp_path):
    for by in (2, 3):
        (tmp_path / "s.toml").write_text(
            f'version = 1\n[[schedule]]\nop = "window"\nstages.out = [{{ split = "i", by = {by} }}]'
        )
        assert f"i_inner in range({by})" in tw.compile(scaled(), X, schedule=tmp_path / "s.toml").source("loops")
    assert len(builds) == 2


def test_another_cpu_or_compiler_does_not_share_kernels(builds, monkeypatch):
    program, cpu = program_of(scaled(), X), resolve_target("cpu")
    for target in cpu, cpu, dataclasses.replace(cpu, features=cpu.features - {max(cpu.features)}):
        compiler.compile_program(program, target, {}, "default")
    assert len(builds) == 2
    monkeypatch.setattr(compiler, "compiler_digest", lambda: "the next release")
    compiler.compile_program(program, cpu, {}, "default")
    assert len(builds) == 3


@pytest.mark.parametrize("package", ["llvmlite", "tilewright"])
def test_the_compiler_version_covers_releases(package, monkeypatch):
    before = compiler.compiler_digest.__wrapped__()
    monkeypatch.setattr(f"{package}.__version__", "99")
    assert compiler.compiler_digest.__wrapped__() != before


@pytest.mark.parametrize("edited", ["compiler.py", "codegen/llvm/emit.py", "runtime/frame.ll"])
def test_the_compiler_version_covers_its_source(edited, monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "__file__", str(tmp_path / "compiler.py"))
    (tmp_path / edited).parent.mkdir(parents=True, exist_ok=True)
    digests = set()
    for text in "before", "after":
        (tmp_path / edited).write_text(text)
        digests.add(compiler.compiler_digest.__wrapped__())
    assert len(digests) == 2


@pytest.mark.filterwarnings("ignore")
def test_a_truncated_entry_is_built_again(builds, tmp_path):
    tw.compile(scaled(), X)
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        path.write_bytes(path.read_bytes()[:-40])
    assert_same(tw.compile(scaled(), X)(X), scaled().reference(X))
    assert len(builds) == 2
