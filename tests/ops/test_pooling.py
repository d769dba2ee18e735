"""Corner cases of pooling."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.rows import row, wide
from tests.running import assert_same
from tilewright import ops

NAN, INF = np.nan, np.inf


def test_a_huge_dilation_does_not_overflow(run_cpu_first):
    y, index = run_cpu_first(ops.max_pool2d, row([3, 1, 2]), kernel=1, dilation=2**31 - 1, return_indices=True)
    assert_same(y, row([3, 1, 2]))
    assert_same(index, row([0, 1, 2], "int32"))


def test_ceil_mode_adds_no_window_of_padding(run_cpu_first):
    assert_same(
        run_cpu_first(ops.max_pool2d, row([-1, -2, -3]), kernel=wide(2), padding=(0, 1), ceil_mode=True), row([-1, -2])
    )


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_nan_wins_in_every_lane(run_cpu_first, layout):
    x = row([[NAN, 1, 1, NAN]] * 9)
    y = run_cpu_first(ops.max_pool2d, x if layout == "NCHW" else x.transpose(0, 2, 3, 1), kernel=wide(2), layout=layout)
    assert y.size == 18 and np.isnan(y).all()


def test_windows_of_minus_infinity_or_of_padding_alone(run_cpu_first):
    y, index = run_cpu_first(ops.max_pool2d, row([-INF, -INF]), kernel=wide(2), return_indices=True)
    assert (y.item(), index.item()) == (-INF, 0)
    window = {"kernel": wide(2), "dilation": wide(3), "padding": (0, 1)}
    y, index = run_cpu_first(ops.max_pool2d, row([1, 2]), return_indices=True, **window)
    assert (y.item(), index.item()) == (-INF, -1)
    assert_same(run_cpu_first(ops.max_pool2d_backward, row([5]), index, input_size=wide(2), **window), row([0, 0]))


def test_indices_count_within_a_plane(run_cpu_first):
    assert run_cpu_first(ops.max_pool2d, row([[1, 2], [4, 3]]), kernel=wide(2), return_indices=True)[
        1
    ].ravel().tolist() == [1, 0]
    y = run_cpu_first(
        ops.max_unpool2d, np.float32([[[[5], [7]]]]), np.int64([[[[1], [6]]]]), kernel=2, output_size=(5, 3)
    )
    assert_same(y[0, 0], np.float32([[0, 5, 0], [0, 0, 0], [7, 0, 0], [0, 0, 0], [0, 0, 0]]))


def test_integer_averages_neither_overflow_nor_round_ties_away(run_cpu_first):
    assert_same(run_cpu_first(ops.avg_pool2d, row([255] * 4, "uint8"), kernel=wide(4)), row([255], "uint8"))
    x = row([0, 1, 1, 2, -1, 0, -2, -1], "int8")
    for out_scale, want in [(0.1, [0, 2, 0, -2]), (0.02, [2, 8, -2, -8]), (0.001, [50, 127, -50, -128])]:
        kernel = run_cpu_first.compiled(
            ops.avg_pool2d, tw.spec(x.shape, "int8", scale=0.1), kernel=wide(2), out_scale=out_scale
        )
        assert_same(kernel(x), row(want, "int8"))


def test_a_global_maximum_of_negative_values(run_cpu_first):
    assert_same(run_cpu_first(ops.max_pool2d, row(-np.arange(1, 301)), kernel=wide(300)), row([-1]))
