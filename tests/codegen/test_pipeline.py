"""The whole code generator on very large ops, and on names that mean something to LLVM or OpenCL C."""

import importlib
import inspect

import numpy as np
import pytest

import tilewright as tw
from tests.dsl.samples import chain
from tests.running import assert_same
from tests.support import calls_made

ROW = tw.spec((40,), "int32")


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
    importlib.import_module("sympy")
    kernels = []
    half, whole = (
        calls_made(lambda n=n: kernels.append(tw.compile(op, ROW, length=n, kind=kind))) for n in (length // 2, length)
    )
    assert whole < 2.6 * half
    x = np.arange(-7, 33, dtype=np.int32)
    assert_same(kernels[1](x), op.reference(x, length=length, kind=kind))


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
