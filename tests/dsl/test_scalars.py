"""What operators on elements mean, and their dtypes."""

import itertools
import operator

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_same
from tilewright.dsl.dtypes import DTYPES

RNG = np.random.default_rng(0)


def dtype_of(formula, *dtypes):
    op = tw.op(lambda *xs: tw.compute((1,), lambda i: formula(i, *[x[i] for x in xs])))
    return tw.infer(op, *[tw.spec((1,), dtype) for dtype in dtypes]).dtype


def test_promotion_is_numpys_without_unasked_float64():
    for a, b in itertools.product(DTYPES, DTYPES):
        want = np.promote_types(DTYPES[a], DTYPES[b])
        want = np.float32 if want == np.float64 and "float64" not in (a, b) else want
        assert dtype_of(lambda i, x, y: x * y, a, b) == want, (a, b)


@pytest.mark.parametrize(
    ("formula", "given", "want"),
    [
        (lambda i, x: x + 1, "uint8", "uint8"),
        (lambda i, x: x + i, "int16", "int16"),
        (lambda i, x: x * 0.5, "float16", "float16"),
        (lambda i, x: x * 0.5, "int64", "float32"),
        (lambda i, x: x / x, "int32", "float32"),
        (lambda i, x: x + np.float64(1), "float32", "float64"),
        (lambda i, x: tw.sqrt(i), "float64", "float32"),
        (lambda i, x: x < 3, "float32", "bool"),
        (lambda i, x: tw.sum(lambda r: x, 2), "uint8", "int32"),
        (lambda i, x: tw.sum(lambda r: x, 2), "float16", "float16"),
        (lambda i, x: tw.sum(lambda r: x, 2, dtype="float64"), "float32", "float64"),
        (lambda i, x: tw.max(lambda r: x, 2), "int8", "int8"),
        (lambda i, x: tw.argmin(lambda r: x, 2), "float64", "int32"),
    ],
)
def test_literals_indices_and_reductions_have_these_dtypes(formula, given, want):
    assert dtype_of(formula, given) == want


@pytest.mark.parametrize("dtype", [name for name in DTYPES if "int" in name])
def test_integer_operators_match_numpy_at_the_extremes(dtype, run_cpu_first):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, 0, 1, 3, 7, 70, *([-1, -7] if limits.min else [])], dtype)
    a, b = np.repeat(values, len(values)), np.tile(values, len(values))
    operators = [getattr(operator, name) for name in ("add", "mul", "floordiv", "mod", "lshift", "rshift", "lt")]
    results = run_cpu_first(tw.op(lambda a, b: tuple(each(a, b) for each in operators)), a, b)
    with np.errstate(all="ignore"):
        for each, got in zip(operators, results, strict=True):
            assert_same(got, each(a, b))


def test_float_to_integer_saturates(run):
    x = np.float32([np.nan, np.inf, -np.inf, 3e9, -1.9, 255.9, 2**63])
    narrow, signed, wide = run(tw.op(lambda x: (x.astype("uint8"), x.astype("int32"), x.astype("int64"))), x)
    assert narrow.tolist() == [0, 255, 0, 255, 0, 255, 255]
    assert signed.tolist() == [0, 2**31 - 1, -(2**31), 2**31 - 1, -1, 255, 2**31 - 1]
    assert wide.tolist() == [0, 2**63 - 1, -(2**63), 3 * 10**9, -1, 255, 2**63 - 1]


@pytest.mark.parametrize("name", ["minimum", "floordiv", "mod", "rshift"])
def test_a_narrow_integer_meets_the_whole_of_an_axis_or_a_size(run_cpu_first, name):
    ours, numpys = (getattr(operator, name, None) or getattr(module, name) for module in (tw, np))

    @tw.op
    def meet(x):
        n = x.shape[0]
        return tw.compute(n, lambda i: ours(x[i], i + 1)), tw.compute(n, lambda i: ours(x[i], n))

    x = RNG.integers(0, 256, 258, np.uint8)
    got = run_cpu_first.compiled(meet, tw.spec(("n",), "uint8"))(x)
    for result, other in zip(got, (np.arange(1, 259), np.int64(258)), strict=True):
        assert_same(result, numpys(x, other).astype(np.uint8))
