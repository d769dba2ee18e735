"""Forms that the legaliser shortens keep their meaning."""

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_same


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_quantising_rounds_ties_to_even_and_saturates(dtype):
    zeros = (None, 128, -3, 1, 0.5, 40000)

    @tw.op
    def quantise(x):
        steps = tw.rint(x)
        return tuple((steps if zero is None else steps + zero).astype(dtype) for zero in zeros)

    special = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2**23 + 1, 32767.5, -32768.5, -40000.5, 0.49999997]
    x = np.concatenate([np.arange(-300, 300, 0.25), special]).astype("float32")
    for got, want in zip(quantise(x), quantise.reference(x), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int16", "uint8"])
def test_integers_that_are_divided_as_floats_stay_exact(dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    edges = np.array([limits.min, limits.min + 1, limits.max, limits.max - 1, limits.max // 3, 0, 1, 2, 3, -1])
    values = np.concatenate([edges.astype(dtype), random.integers(limits.min, limits.max, 22, dtype)])
    a, b = (each.ravel() for each in np.meshgrid(values, values))
    divide = tw.op(lambda a, b: (a // b, a % b))
    for got, want in zip(divide(a, b), divide.reference(a, b), strict=True):
        assert_same(got, want)
