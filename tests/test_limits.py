"""Very large ops, very many ops, and names that mean something to LLVM or OpenCL C."""

import cProfile
import inspect
import pstats
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_same
from tests.support import need
from tilewright.dsl import limits

ROW = tw.spec((40,), "int32")


def calls_made(action):
    """A measure of work that does not depend on the machine."""
    with cProfile.Profile() as profile:
        action()
    return pstats.Stats(profile).total_calls


@tw.op
def chain(x, *, length, kind="pointwise"):
    for step in range(length):
        if kind == "pointwise":
            x = (x ^ step) + 1
        elif kind == "shuffle":
            x = tw.compute(x.shape, lambda i, x=x: x[i % 8 * 5 + i // 8])
        else:
            x = tw.compute(x.shape, lambda i, x=x: x[i] ^ x.get((i + 1,), 1) + x.get((i - 1,), 2))
    return x


@tw.op
def shared(x, *, length, kind="value"):
    """Each level uses the one below more than once, so as a tree it has over 2**length nodes."""

    def element(i):
        tested = i if kind == "condition" else x[i]
        value, index, flag = x[i], i, tested > 0
        for step in range(length):
            value = tw.where(value > step, value * value, value + 1) if kind == "select" else value * value + value
            index = (index * 5 + index // 3) % 37 if kind == "index" else i
            flag = (flag & (tested > step)) | (~flag & (tested < step))
        if kind == "checked":
            return tw.checked(value, flag | ~flag, "never")
        return tw.where(flag, x[i], x[39 - i]) if kind in ("flag", "condition") else x[index] + value

    return tw.compute(x.shape, element)


@pytest.mark.parametrize(
    ("op", "kind", "length"),
    [
        (chain, "stencil", 8),
        *[(shared, kind, 30) for kind in ("value", "select", "flag", "checked")],
        *[pytest.param(chain, kind, 200, marks=pytest.mark.slow) for kind in ("pointwise", "stencil", "shuffle")],
        *[pytest.param(shared, kind, 60, marks=pytest.mark.slow) for kind in ("index", "condition")],
    ],
)
def test_work_grows_in_proportion_to_the_op(op, kind, length):
    tw.compile(op, ROW, length=2, kind=kind)  # imports are no part of the work
    kernels = []
    half, whole = (
        calls_made(lambda n=n: kernels.append(tw.compile(op, ROW, length=n, kind=kind))) for n in (length // 2, length)
    )
    assert whole < 2.6 * half
    x = np.arange(-7, 33, dtype=np.int32)
    assert_same(kernels[1](x), op.reference(x, length=length, kind=kind))


@tw.op
def nested(x, *, depth):
    def element(i):
        value = x[i]
        for _ in range(depth):
            value = value + x[i]
        return value

    return tw.compute(x.shape, element)


def test_an_expression_just_under_the_limit_compiles(target):
    depth = limits.MAX_EXPRESSION_DEPTH - 5
    x = np.arange(5, dtype=np.int32)
    assert_same(nested(x, depth=depth, target=target), x * (depth + 1))


@tw.op
def copy(x):
    return tw.compute(x.shape, lambda *at: x[at])


def compile_copy(shape, schedule=None):
    return tw.compile(copy, tw.spec(shape, "float32"), schedule=schedule)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: compile_copy((1,) * (limits.MAX_RANK + 1)), str(limits.MAX_RANK)),
        (lambda: compile_copy((limits.MAX_EXTENT + 1,)), "size"),
        (lambda: compile_copy((2**40, 2**40)), "elements"),
        (lambda: tw.compile(chain, tw.spec((), "int32"), length=10**9), f"more than {limits.MAX_STAGES} stages"),
        (lambda: tw.compile(nested, ROW, depth=10**9), f"nested over {limits.MAX_EXPRESSION_DEPTH} deep"),
        (lambda: compile_copy((10**9,), tw.Schedule().unroll("i0")), f"limit of {limits.MAX_UNROLLED_STATEMENTS}"),
        (lambda: compile_copy((10**9,), tw.Schedule().vectorize("i0")), f"limit of {limits.MAX_VECTOR_LANES}"),
        (lambda: compile_copy((99, 99), tw.Schedule().unroll("i0").unroll("i1")), "9801 at once"),
    ],
    ids=["rank", "extent", "elements", "stages", "depth", "unroll", "lanes", "unroll twice"],
)
def test_past_a_limit_the_refusal_is_short_and_early(action, message):
    def refused():
        with pytest.raises(tw.Error, match=message) as error:
            action()
        assert len(error.value.message) < 300

    assert calls_made(refused) < 5_000_000


def test_the_greatest_rank_works(target):
    x = np.arange(16, dtype=np.float32).reshape((2, 1, 1, 1) * (limits.MAX_RANK // 4))
    assert_same(copy(x, target=target), x)


MANY_COMPILES = """
import gc, mmap, numpy as np, tilewright as tw

def resident():
    gc.collect()
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

for step in range(1300):
    before = resident() if step == 300 else None if step < 300 else before
    kernel = tw.compile(tw.op(lambda x: x + step), tw.spec((9 + step,), "int32"))
    assert kernel(np.ones(9 + step, np.int32))[-1] == step + 1
print(resident() - before)
"""


@pytest.mark.slow
def test_a_thousand_compiles_keep_under_50_megabytes():
    need(Path("/proc/self/statm").exists(), "memory use is read from /proc")
    result = subprocess.run([sys.executable, "-c", MANY_COMPILES], capture_output=True, text=True, check=True)
    assert int(result.stdout) < 50e6


def named_op(name, identifier):
    """Everything that can be named gets `name`, or `identifier` where Python wants one."""

    def taking(function, *parameters):
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        function.__signature__ = inspect.Signature([inspect.Parameter(each, kind) for each in parameters])
        return function

    def definition(x, index):
        n = x.shape[0]
        tw.require(n > 1, name)
        total = taking(lambda i: tw.sum(taking(lambda r: x.get((i + r,)), identifier), 2), identifier)
        first = tw.compute((n,), total, name=name)
        return tw.compute((n,), taking(lambda i: tw.checked(first[index[i]], x[i] >= 0, name), identifier))

    definition.__name__ = name
    return tw.op(taking(definition, f"{identifier}_", identifier if name != identifier else "x"))


NAMES = ["kernel", "float", "größe", 'it\'s "x" \\ */ %d {0}\n#error ??/']
MORE_NAMES = ["main", "exp", "memset", "get_global_id", "INFINITY", "__global", "int4", "total", "task", "名前"]
MORE_NAMES += ["a.b", "0", " ", "llvm.trap", "x" * 3000, "nul\0", "not utf-8 \udce9"]


@pytest.mark.parametrize(
    "name", NAMES + [pytest.param(name, marks=pytest.mark.slow) for name in MORE_NAMES], ids=lambda n: ascii(n[:12])
)
def test_any_name_stays_a_name(name, target, tmp_path):
    identifier = name if name.isidentifier() else "local"
    specs = tw.spec((identifier,), "float32"), tw.spec((identifier,), "int32")
    schedule = tw.Schedule().stage(name).split(identifier, 4, into=(name + "1", name + "2")).vectorize(name + "2")
    tw.compile(named_op(name, identifier), *specs, target=target, schedule=schedule).save(tmp_path / "k.twk")
    kernel = tw.load(tmp_path / "k.twk")
    x, index = np.float32([1, 2, 3, 4, 5]), np.int32([4, 3, 2, 1, 0])
    assert_same(kernel(x, index), np.float32([5, 9, 7, 5, 3]))
    assert kernel.name == name
    with pytest.raises(tw.Error) as error:
        kernel(-x, index)
    assert name in error.value.message
