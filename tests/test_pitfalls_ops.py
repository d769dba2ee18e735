"""Kinds of fault that other compilers and runtimes have shipped in these operators, each on a small input."""

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_close, assert_same
from tilewright import ops

NAN, INF = np.nan, np.inf


def row(values, dtype="float32"):
    """One image of height 1, with a channel for each list."""
    return np.array(values, dtype, ndmin=2)[None, :, None]


def wide(value):
    return 1, value


@pytest.fixture
def run(run_cpu_first):
    return run_cpu_first


def test_extent_below_the_vector_width(run):
    assert_same(run(ops.upsample2d, row([4]), scale=wide(2)), row([4, 4]))
    assert_same(run(ops.upsample2d, row([4, 5, 6]), scale=wide(2)), row([4, 4, 5, 5, 6, 6]))


def test_overlapping_windows_add_up_without_a_race(run):
    kernel = run.compiled(
        ops.images2neibs_backward, tw.spec((1, 1, 1, 4096, 1, 3)), kernel=wide(3), input_size=wide(4098)
    )
    for _ in range(50):
        assert_same(kernel(np.ones((1, 1, 1, 4096, 1, 3), np.float32)), row([1, 2, *[3] * 4094, 2, 1]))


def test_a_huge_dilation_does_not_overflow(run):
    y, index = run(ops.max_pool2d, row([3, 1, 2]), kernel=1, dilation=2**31 - 1, return_indices=True)
    assert_same(y, row([3, 1, 2]))
    assert_same(index, row([0, 1, 2], "int32"))


@pytest.mark.slow
def test_an_output_past_two_gibibytes():
    y = ops.upsample2d(np.uint8([[[[1], [2]]]]), size=(65538, 32768))
    assert (y[0, 0, 32768, -1], y[0, 0, 32769, 0], y[0, 0, -1, -1]) == (1, 2, 2)


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({"padding": "valid"}, [1, 10, 102, 20, 203, 30, 300]),
        ({"padding": "same"}, [1, 10, 102, 20, 203, 30]),
        ({"padding": "same", "output_padding": (0, 1)}, [10, 102, 20, 203, 30, 300]),
        ({"padding": (0, 1, 0, 0)}, [10, 102, 20, 203, 30, 300]),
    ],
)
def test_which_end_same_padding_crops(run, settings, want):
    assert_same(run(ops.deconv2d, row([1, 2, 3]), row([1, 10, 100]), stride=wide(2), **settings), row(want))


def test_groups_and_dilation(run):
    w = np.arange(1, 13, dtype=np.float32).reshape(4, 3, 1, 1)
    assert run(ops.deconv2d, row([[1], [2], [3], [4]]), w, groups=2).ravel().tolist() == [9, 12, 15, 61, 68, 75]
    y = run(ops.deconv2d, row([1, 2, 3]), row([1, 10]), stride=wide(2), dilation=wide(2))
    assert_same(y, row([1, 0, 12, 0, 23, 0, 30]))


def test_an_infinite_pixel_reaches_only_its_own_outputs(run):
    y = run(ops.deconv2d, row([1, INF, 3]), tw.const(row([1, 10, 100])), stride=wide(2))
    assert_same(y, row([1, 10, INF, INF, INF, 30, 300]))


def test_ceil_mode_adds_no_window_of_padding(run):
    assert_same(run(ops.max_pool2d, row([-1, -2, -3]), kernel=wide(2), padding=(0, 1), ceil_mode=True), row([-1, -2]))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_nan_wins_in_every_lane(run, layout):
    x = row([[NAN, 1, 1, NAN]] * 9)
    y = run(ops.max_pool2d, x if layout == "NCHW" else x.transpose(0, 2, 3, 1), kernel=wide(2), layout=layout)
    assert y.size == 18 and np.isnan(y).all()


def test_windows_of_minus_infinity_or_of_padding_alone(run):
    y, index = run(ops.max_pool2d, row([-INF, -INF]), kernel=wide(2), return_indices=True)
    assert (y.item(), index.item()) == (-INF, 0)
    window = {"kernel": wide(2), "dilation": wide(3), "padding": (0, 1)}
    y, index = run(ops.max_pool2d, row([1, 2]), return_indices=True, **window)
    assert (y.item(), index.item()) == (-INF, -1)
    assert_same(run(ops.max_pool2d_backward, row([5]), index, input_size=wide(2), **window), row([0, 0]))


def test_indices_count_within_a_plane(run):
    assert run(ops.max_pool2d, row([[1, 2], [4, 3]]), kernel=wide(2), return_indices=True)[1].ravel().tolist() == [1, 0]
    y = run(ops.max_unpool2d, np.float32([[[[5], [7]]]]), np.int64([[[[1], [6]]]]), kernel=2, output_size=(5, 3))
    assert_same(y[0, 0], np.float32([[0, 5, 0], [0, 0, 0], [7, 0, 0], [0, 0, 0], [0, 0, 0]]))


@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_unpooling_assigns_the_backward_adds_and_both_refuse_a_stray_index(run, dtype):
    specs, window = (tw.spec((1, 1, 1, 2)), tw.spec((1, 1, 1, 2), dtype)), {"kernel": wide(2), "stride": 1}
    unpool = run.compiled(ops.max_unpool2d, *specs, **window)
    backward = run.compiled(ops.max_pool2d_backward, *specs, input_size=wide(3), **window)
    assert_same(unpool(row([9, 9]), row([1, 1], dtype)), row([0, 9, 0]))
    assert_same(backward(row([1, 1]), row([1, 1], dtype)), row([0, 2, 0]))
    for kernel in (unpool, backward):
        for stray in (3, 0, -1 if dtype == "int32" else 2**32 + 1):
            with pytest.raises(tw.Error, match="indices"):
                kernel(row([1, 1]), row([1, stray], dtype))


def test_every_stray_index_of_a_padded_window_is_refused(run):
    window = {"kernel": 3, "stride": 2, "padding": 1, "input_size": (4, 5)}
    kernel = run.compiled(ops.max_pool2d_backward, tw.spec((1, 1, 2, 3)), tw.spec((1, 1, 2, 3), "int32"), **window)
    for (y, x), index in [(at, index) for at in np.ndindex(2, 3) for index in range(-6, 26)]:
        indices = np.int32([[[[0, 2, 4], [10, 12, 14]]]])
        indices[0, 0, y, x] = index
        if 0 <= index < 20 and abs(index // 5 - 2 * y) <= 1 and abs(index % 5 - 2 * x) <= 1:
            assert kernel(np.ones(indices.shape, np.float32), indices).sum() == 6
        else:
            with pytest.raises(tw.Error, match="outside its own window"):
                kernel(np.ones(indices.shape, np.float32), indices)


def test_window_unpooling_moves_bits_and_refuses_a_stray_index(run):
    kernel = run.compiled(ops.unpool2d, tw.spec((1, 1, 1, 2)), tw.spec((1, 1, 1, 2), "int8"), kernel=wide(2))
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


def test_resizing_computes_sources_exactly(run):
    assert_same(run(ops.upsample2d, row(range(14)), size=1, mode="bilinear"), row([6.5]))
    assert_same(run(ops.upsample2d, row(range(26)), size=wide(22)), row([x * 26 // 22 for x in range(22)]))


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({"scale": wide(1.5)}, [0, 5, 35 / 3, 55 / 3]),
        ({"size": wide(4)}, [0, 6.25, 13.75, 20]),
        ({"size": 1, "align_corners": True}, [0]),
    ],
)
def test_a_scale_is_not_rounded_to_a_size(run, settings, want):
    assert_close(run(ops.upsample2d, row([0, 10, 20]), mode="bilinear", **settings), row(want))


def test_padding_is_the_zero_point(run):
    @tw.op
    def three(x, w):
        result = {"padding": 1, "out_scale": 0.3, "out_zero_point": 31}
        return ops.deconv2d(x, w, stride=2, **result), ops.conv2d(x, w, **result), ops.avg_pool2d(x, kernel=3, **result)

    w = tw.const(np.arange(36, dtype=np.int8).reshape(2, 2, 3, 3), scale=0.2)
    kernel = run.compiled(three, tw.spec((1, 2, 3, 3), "uint8", scale=0.1, zero_point=77), w)
    assert all((y == 31).all() for y in kernel(np.full((1, 2, 3, 3), 77, np.uint8)))


def test_integer_averages_neither_overflow_nor_round_ties_away(run):
    assert_same(run(ops.avg_pool2d, row([255] * 4, "uint8"), kernel=wide(4)), row([255], "uint8"))
    x = row([0, 1, 1, 2, -1, 0, -2, -1], "int8")
    for out_scale, want in [(0.1, [0, 2, 0, -2]), (0.02, [2, 8, -2, -8]), (0.001, [50, 127, -50, -128])]:
        kernel = run.compiled(ops.avg_pool2d, tw.spec(x.shape, "int8", scale=0.1), kernel=wide(2), out_scale=out_scale)
        assert_same(kernel(x), row(want, "int8"))


def test_a_global_maximum_of_negative_values(run):
    assert_same(run(ops.max_pool2d, row(-np.arange(1, 301)), kernel=wide(300)), row([-1]))
