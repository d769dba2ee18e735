"""Running sums."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.peer import agrees, noise, ways
from tests.running import assert_close, assert_same
from tilewright import ops


@ways
@pytest.mark.parametrize("axis", [0, -1])
def test_value_and_gradient(run, axis):
    agrees(run, ops.cumsum, lambda t: t.cumsum(axis), noise(3, 130), axis=axis)


def test_direction_and_exclusion_with_a_symbolic_length(run_cpu_first):
    every = tw.op(lambda x: [ops.cumsum(x, reverse=r, exclusive=e) for r in (False, True) for e in (False, True)])
    got = run_cpu_first.compiled(every, tw.spec(("n",), "uint8"))(np.uint8([200, 100, 1]))
    assert_same(np.array(got), np.int32([[200, 300, 301], [0, 200, 300], [301, 101, 1], [101, 1, 0]]))


def test_narrow_floats_are_rounded_once_and_integers_never():
    assert_close(ops.cumsum.reference(np.ones(3000, "float16")), np.arange(1, 3001), "float16")
    assert_same(ops.cumsum.reference(np.int64([2**60, 1])), np.int64([2**60, 2**60 + 1]))


def test_a_long_sum_does_not_drift():
    x = np.full(2_000_000, 0.1, "float32")
    np.testing.assert_allclose(ops.cumsum(x), np.cumsum(x, dtype=float), 100 * np.finfo("float32").eps)


@pytest.mark.slow
def test_blocks_of_a_symbolic_length(run):
    kernel = run.compiled(ops.cumsum, tw.spec((2, "n", 3)), axis=1, reverse=True, exclusive=True)
    for length in 0, 1, 64, 130:
        x = np.rint(noise(2, length, 3) * 10)
        assert_same(kernel(x), x[:, ::-1].cumsum(1)[:, ::-1] - x)
