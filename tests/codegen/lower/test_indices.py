"""Index arithmetic that nests or overflows."""

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_same
from tilewright import ops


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
