"""Kinds of fault that other compilers have shipped, each with a small input and its right value."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.fuzz.arrays import Guarded
from tests.running import assert_same
from tests.support import need
from tilewright import compiler, ops
from tilewright.codegen import pipeline
from tilewright.declare import program_of
from tilewright.runtime.targets import resolve_target

TAILS = ["guard", "shift", "peel", "pad"]


def run_guarded(op, *arrays, **options):
    kernel = tw.compile(op, *arrays, **options)
    out = Guarded(kernel.outputs[0].shape, kernel.outputs[0].dtype)
    kernel(*[Guarded.holding(array).array for array in arrays], out=out.array)
    return out.take()


@tw.op
def window_sum(x):
    return tw.compute((x.shape[0] - 1,), lambda i: tw.sum(lambda t: x[i + t], 2))


@pytest.mark.parametrize(("first", "second", "by"), list(itertools.product(TAILS, TAILS, (3, 8))))
def test_a_split_of_a_split_keeps_both_tails(first, second, by):
    schedule = tw.Schedule().split("i", 4, tail=first).split("i_inner", by, into=("a", "b"), tail=second).vectorize("b")
    got = run_guarded(window_sum, np.arange(14, dtype=np.float32), schedule=schedule)
    assert_same(got, np.float32(2 * np.arange(13) + 1))


@tw.op
def pointwise_deconv(x, w):
    return tw.scatter((x.shape[1],), x.shape, lambda c, p: p, lambda c, p: x[c, p] * w[c])


@pytest.mark.parametrize(("channels", "width"), list(itertools.product(["guard", "peel", "pad"], TAILS)))
@pytest.mark.parametrize("order", [("p_outer", "c_outer"), ("c_outer", "p_outer")])
def test_a_tail_never_counts_a_term_twice(channels, width, order):
    schedule = tw.Schedule().split("c", 4, tail=channels).split("p", 4, tail=width).reorder(order).vectorize("p_inner")
    got = run_guarded(pointwise_deconv, np.ones((5, 7), np.float32), np.ones(5, np.float32), schedule=schedule)
    assert_same(got, np.full(7, 5, np.float32))


def test_the_tail_of_a_reduction_cannot_be_shifted():
    with pytest.raises(tw.Error, match="counted twice"):
        pointwise_deconv(np.ones((5, 7)), np.ones(5), schedule=tw.Schedule().split("c", 4, tail="shift"))


@tw.op
def doubled(x):
    return tw.compute((2 * x.shape[0],), lambda i: x[i // 2])


@pytest.mark.parametrize("tail", TAILS)
def test_an_extent_below_the_vector_width(tail):
    schedule = tw.Schedule().split("i", 8, tail=tail).vectorize("i_inner")
    any_size = tw.compile(doubled, tw.spec(("n",), "float32"), schedule=schedule)
    for x in np.float32([4]), np.float32([4, 5, 6]):
        assert_same(run_guarded(doubled, x, schedule=schedule), x.repeat(2))
        out = Guarded((2 * len(x),), "float32")
        any_size(Guarded.holding(x).array, out=out.array)
        assert_same(out.take(), x.repeat(2))


@tw.op
def window_sum_backward(dy, starts=None):
    def at(window, tap):
        return (window if starts is None else starts[window]) + tap

    return tw.scatter((dy.shape[0] + 2,), (dy.shape[0], 3), at, lambda window, tap: dy[window])


def test_threads_over_overlapping_windows_are_right_or_refused(target):
    dy, schedule = np.ones(4096, np.float32), tw.Schedule().parallel("window")
    kernel = tw.compile(window_sum_backward, dy, schedule=schedule, target=target)  # as a gather, nothing overlaps
    for _ in range(50):
        assert_same(kernel(dy), np.float32([1, 2, *[3] * 4094, 2, 1]))
    with pytest.raises(tw.Error, match="would race"):
        tw.compile(window_sum_backward, dy, np.arange(4096), schedule=schedule, target=target)


def test_nested_remainders(run):
    nested = tw.op(lambda: tw.compute((3,), lambda i: (2 * (i % 3)) % 8))
    assert run(nested).tolist() == [0, 2, 4]
    fused = tw.op(lambda: tw.compute((40,), lambda i: 3 * (i % 16) % 4 + 10 * (2 * i % 16 % 8)))
    assert run(fused).tolist() == [3 * (i % 16) % 4 + 10 * (2 * i % 16 % 8) for i in range(40)]


def test_a_dilation_near_two_to_the_31_overflows_nothing(target):
    x = np.arange(12, dtype=np.float32).reshape(1, 1, 3, 4)
    assert_same(ops.max_pool2d(x, kernel=1, dilation=2**31 - 1, target=target), x)


def test_index_arithmetic_beyond_32_bits(target):
    wide = tw.op(lambda x: tw.compute(x.shape, lambda i: x[(i * (2**31 + 7) + 2**33) // 3 % x.shape[0]]))
    x = np.arange(37, dtype=np.float32)
    want = x[[(i * (2**31 + 7) + 2**33) // 3 % 37 for i in range(37)]]
    assert_same(wide(x, target=target), want)
    assert_same(tw.compile(wide, tw.spec(("n",), "float32"), target=target)(x), want)


@pytest.mark.parametrize(("a", "b"), [(6364136223846793005, 1), (2654435761, 2**38 + 5)])
def test_a_hash_of_an_index_wraps_like_int64(a, b, run):
    hashed = tw.op(lambda: tw.compute((9,), lambda i: tw.maximum((i * a * b + 1) // 3, 0) % 37))
    assert_same(run(hashed), np.maximum((np.arange(9) * a * b + 1) // 3, 0) % 37)


@pytest.mark.slow
def test_an_output_of_over_two_gigabytes():
    y = ops.upsample2d(np.uint8([1, 2]).reshape(1, 1, 2, 1), size=(65538, 32768))[0, 0]
    assert (y[0, 0], y[32768, -1], y[32769, 0], y[-1, -1]) == (1, 1, 2, 2)


@pytest.mark.parametrize("name", ["cpu", "x86-64-v2", "x86-64-v3"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float16_needs_no_helper_library(name, dtype):
    need(resolve_target(name).features <= resolve_target("cpu").features, f"this CPU cannot run {name}")
    x = np.array([1.5, -0.1, 65519, 65520, 6e-8, 1 + 2**-11 + 2**-40, np.inf, np.nan, 3], dtype)
    narrow = tw.op(lambda x: x.astype("float16"))(x, target=name)
    with np.errstate(over="ignore"):
        assert_same(narrow, x.astype(np.float16))
    assert_same(tw.op(lambda x: x.astype(dtype))(narrow, target=name), narrow.astype(dtype))


@pytest.mark.parametrize("items", [1, 64, 256])
def test_a_maximum_across_a_work_group(items, opencl):
    from tilewright.runtime.opencl.devices import all_devices

    greatest = tw.op(lambda x: tw.max(lambda r: x[r], x.shape[0]))
    schedule = tw.Schedule().split("r", items).reduce_across("r_inner")
    for position in range(len(all_devices())):
        assert greatest(-np.arange(1, 301, dtype=np.float32), schedule=schedule, target=f"opencl:{position}") == -1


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
