"""Corner cases of unpooling."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.rows import row, wide
from tests.running import assert_same
from tilewright import ops


@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_unpooling_assigns_the_backward_adds_and_both_refuse_a_stray_index(run_cpu_first, dtype):
    specs, window = (tw.spec((1, 1, 1, 2)), tw.spec((1, 1, 1, 2), dtype)), {"kernel": wide(2), "stride": 1}
    unpool = run_cpu_first.compiled(ops.max_unpool2d, *specs, **window)
    backward = run_cpu_first.compiled(ops.max_pool2d_backward, *specs, input_size=wide(3), **window)
    assert_same(unpool(row([9, 9]), row([1, 1], dtype)), row([0, 9, 0]))
    assert_same(backward(row([1, 1]), row([1, 1], dtype)), row([0, 2, 0]))
    for kernel in (unpool, backward):
        for stray in (3, 0, -1 if dtype == "int32" else 2**32 + 1):
            with pytest.raises(tw.Error, match="indices"):
                kernel(row([1, 1]), row([1, stray], dtype))


def test_every_stray_index_of_a_padded_window_is_refused(run_cpu_first):
    window = {"kernel": 3, "stride": 2, "padding": 1, "input_size": (4, 5)}
    kernel = run_cpu_first.compiled(
        ops.max_pool2d_backward, tw.spec((1, 1, 2, 3)), tw.spec((1, 1, 2, 3), "int32"), **window
    )
    for (y, x), index in [(at, index) for at in np.ndindex(2, 3) for index in range(-6, 26)]:
        indices = np.int32([[[[0, 2, 4], [10, 12, 14]]]])
        indices[0, 0, y, x] = index
        if 0 <= index < 20 and abs(index // 5 - 2 * y) <= 1 and abs(index % 5 - 2 * x) <= 1:
            assert kernel(np.ones(indices.shape, np.float32), indices).sum() == 6
        else:
            with pytest.raises(tw.Error, match="outside its own window"):
                kernel(np.ones(indices.shape, np.float32), indices)


def test_window_unpooling_moves_bits_and_refuses_a_stray_index(run_cpu_first):
    kernel = run_cpu_first.compiled(ops.unpool2d, tw.spec((1, 1, 1, 2)), tw.spec((1, 1, 1, 2), "int8"), kernel=wide(2))
    bits = row([0x7F800001, 0x80000000], "uint32")  # a signalling NaN, and -0.0
    assert kernel(bits.view(np.float32), row([1, 0], "int8")).view(np.uint32).ravel().tolist() == [
        0,
        0x80000000,
        0x7F800001,
        0,
    ]
    for stray in (2, -1):
        with pytest.raises(tw.Error, match="index is not below 2"):
            kernel(row([1, 1]), row([0, stray], "int8"))
