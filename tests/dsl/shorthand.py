"""Run one formula on whole tensors in NumPy and as an op."""

import numpy as np
import pytest

import tilewright as tw
from tests.running import Runner

REFERENCE = Runner("reference")


def numbers(shape, dtype="float32", seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    least = 0 if np.dtype(dtype).kind in "ub" else -4
    return np.random.default_rng(seed).integers(least, 5, shape).astype(dtype)


def symbolic(array):
    """Equal extents share a name, and 1 stays fixed, so that it broadcasts."""
    return tw.spec([1 if n == 1 else f"n{n}" for n in array.shape], array.dtype)


def assert_as_numpy(formula, *arrays, run=REFERENCE, numpys=None):
    """With fixed sizes and with symbolic ones."""
    want = (numpys or formula)(*arrays)
    for specs in arrays, map(symbolic, arrays):
        got = run.compiled(tw.op(lambda *xs: formula(*xs)), *specs)(*arrays)
        for ours, theirs in zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]:
            np.testing.assert_array_equal(ours, np.asarray(theirs), strict=True)


def assert_refused(formula, shapes, message):
    with pytest.raises(tw.Error, match=message) as caught:
        tw.infer(tw.op(formula), *map(tw.spec, shapes))
    assert "raised" not in caught.value.message and "test_" in caught.value.where
