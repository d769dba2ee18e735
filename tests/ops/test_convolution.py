"""Corner cases of convolutions."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.rows import row, wide
from tests.running import assert_same
from tilewright import ops

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({"padding": "valid"}, [1, 10, 102, 20, 203, 30, 300]),
        ({"padding": "same"}, [1, 10, 102, 20, 203, 30]),
        ({"padding": "same", "output_padding": (0, 1)}, [10, 102, 20, 203, 30, 300]),
        ({"padding": (0, 1, 0, 0)}, [10, 102, 20, 203, 30, 300]),
    ],
)
def test_which_end_same_padding_crops(run_cpu_first, settings, want):
    assert_same(run_cpu_first(ops.deconv2d, row([1, 2, 3]), row([1, 10, 100]), stride=wide(2), **settings), row(want))


def test_groups_and_dilation(run_cpu_first):
    w = np.arange(1, 13, dtype=np.float32).reshape(4, 3, 1, 1)
    assert run_cpu_first(ops.deconv2d, row([[1], [2], [3], [4]]), w, groups=2).ravel().tolist() == [
        9,
        12,
        15,
        61,
        68,
        75,
    ]
    y = run_cpu_first(ops.deconv2d, row([1, 2, 3]), row([1, 10]), stride=wide(2), dilation=wide(2))
    assert_same(y, row([1, 0, 12, 0, 23, 0, 30]))


def test_an_infinite_pixel_reaches_only_its_own_outputs(run_cpu_first):
    y = run_cpu_first(ops.deconv2d, row([1, INF, 3]), tw.const(row([1, 10, 100])), stride=wide(2))
    assert_same(y, row([1, 10, INF, INF, INF, 30, 300]))


def test_padding_is_the_zero_point(run_cpu_first):
    @tw.op
    def three(x, w):
        result = {"padding": 1, "out_scale": 0.3, "out_zero_point": 31}
        return ops.deconv2d(x, w, stride=2, **result), ops.conv2d(x, w, **result), ops.avg_pool2d(x, kernel=3, **result)

    w = tw.const(np.arange(36, dtype=np.int8).reshape(2, 2, 3, 3), scale=0.2)
    kernel = run_cpu_first.compiled(three, tw.spec((1, 2, 3, 3), "uint8", scale=0.1, zero_point=77), w)
    assert all((y == 31).all() for y in kernel(np.full((1, 2, 3, 3), 77, np.uint8)))
