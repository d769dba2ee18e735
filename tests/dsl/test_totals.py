"""Reductions of whole tensors, against NumPy."""

import numpy as np
import pytest

import tilewright as tw
from tests.dsl.shorthand import REFERENCE, assert_as_numpy, assert_refused, numbers
from tests.running import assert_same


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, 0, -1, (2, 0), (), np.int64(1)], ids=str)
def test_axes(axis, keepdims):
    def formula(x):
        return tuple(getattr(x, name)(axis, keepdims=keepdims) for name in ("sum", "mean", "max", "min"))

    assert_as_numpy(formula, numbers((3, 4, 5)))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "uint64", "float16", "float64"])
def test_dtypes_are_numpys(dtype):
    assert_as_numpy(
        lambda x: (x.sum(1), x.max(), x.min(0), x.sum(0, "int8"), x.sum(dtype=bool)), numbers((3, 200), dtype)
    )


def test_nothing_overflows_on_the_way(run_cpu_first):
    totals = tw.op(lambda halves, whole: (halves.mean(), whole.sum(), whole.mean(), whole.mean(dtype="float64")))
    results = run_cpu_first(totals, np.full(70_000, 100, np.float16), np.full(4, 2**31 - 1, np.int32))
    wanted = np.float16(100), np.int64(2**33 - 4), np.float32(2**31), np.float64(2**31 - 1)
    for got, want in zip(results, wanted, strict=True):
        assert_same(got, want)


def test_without_terms():
    empty = np.zeros((0, 2), np.float32)
    total, mean, peaks = tw.op(lambda x: (x.sum(0), x.mean(0), x.max(1))).reference(empty)
    assert total.tolist() == [0, 0] and np.isnan(mean).all() and peaks.shape == (0,)
    with pytest.raises(tw.Error, match="has no terms"):
        REFERENCE.compiled(tw.op(lambda x: x.min()), tw.spec(("n", 2)))(empty)


def test_a_total_is_a_value_inside_a_lambda():
    centred = tw.op(lambda x: tw.compute(x.shape, lambda i: x[i] - x.mean()))
    assert centred.reference(np.float32([1, 2, 6])).tolist() == [-2, -1, 3]


def test_totals_of_weak_floats_stay_weak():
    op = tw.op(lambda x: x * tw.where(x > 0, 0.1, 0.2)[::-1].mean())
    assert op.reference(np.ones(2)).tolist() == [0.1, 0.1]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x.sum(2), "no axis 2"),
        (lambda x: x.max((0, -2)), "twice"),
        (lambda x: x.mean(1.0), "whole number"),
        (lambda x: x.sum(True), "whole number"),
        (lambda x: x.sum(0, True), "unsupported dtype"),
        (lambda x: x.min(keepdims="no"), "True or False"),
        (lambda x: x[:0].max(0), "has no terms"),
    ],
)
def test_mistakes_are_named(formula, message):
    assert_refused(formula, [(4, 6)], message)
