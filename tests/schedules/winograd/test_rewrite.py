"""Each kind of sliding window gives the direct sum's values through Winograd's stages."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops
from tilewright.dsl.errors import ScheduleError

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def forced(op, tile, *tensors, stage="out", target="cpu", **attributes):
    schedule = tw.Schedule().stage(stage).winograd(*tile)
    kernel = tw.compile(op, *tensors, precision="fast", schedule=schedule, target=target, **attributes)
    assert f"{stage}_products" in kernel.source("loops")
    return kernel


def assert_close(got, want):
    assert np.abs(got - want).max() < 2e-5 * np.abs(want).max()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("op", "tile", "image", "weights", "attributes"),
    [
        (ops.conv2d, (4, 2), (2, 5, 9, 7), (19, 5, 3, 3), {"padding": 1, "activation": "relu"}),
        (ops.conv1d, (4,), (1, 6, 23), (4, 3, 11), {"groups": 2}),
        (ops.conv1d, (3,), (1, 4, 29), (3, 4, 5), {"stride": 2, "dilation": 3, "padding": 2}),
        (ops.deconv1d, (4,), (2, 4, 9), (4, 3, 4), {"stride": 2, "padding": 1}),
        (ops.deconv1d, (2,), (1, 4, 9), (4, 3, 7), {"stride": 3, "padding": 2}),
        slow(ops.conv2d, (4, 4), (1, 9, 9, 32), (32, 32, 5, 5), {"padding": 2, "layout": "NHWC"}),
        slow(ops.deconv2d, (3, 1), (1, 4, 5, 6), (4, 3, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        slow(ops.conv3d, (2, 2, 2), (1, 3, 4, 5, 6), (2, 3, 3, 2, 3), {"padding": 1}),
    ],
)
def test_library_ops(op, tile, image, weights, attributes):
    x, w = normal(*image), normal(*weights)
    assert_close(forced(op, tile, x, tw.const(w), **attributes)(x), op.reference(x, w, **attributes))


def test_symbolic_sizes_and_weights_that_are_passed():
    w = normal(5, 3, 3, 3)
    kernel = forced(ops.conv2d, (2, 3), tw.spec(("N", 3, "H", "W")), w, padding=1)
    for shape in (1, 3, 1, 1), (3, 3, 7, 10):
        x = normal(*shape)
        assert_close(kernel(x, w), ops.conv2d.reference(x, w, padding=1))


@pytest.mark.parametrize("stage", ["out0", "out1"])
def test_both_gradients_of_a_convolution(stage):
    backward, tensors = tw.grad(ops.conv1d), (normal(2, 3, 14), normal(4, 3, 3), normal(2, 4, 12))
    for got, want in zip(
        forced(backward, (3,), *tensors, stage=stage)(*tensors), backward.reference(*tensors), strict=True
    ):
        assert_close(got, want)


def test_on_opencl(opencl):
    x, w = normal(2, 5, 6, 7), normal(6, 5, 3, 3)
    kernel = forced(ops.conv2d, (2, 2), x, tw.const(w), target="opencl", padding=1)
    assert_close(kernel(x), ops.conv2d.reference(x, w, padding=1))


@tw.op
def correlate(x, w, *, count):
    return tw.compute((count,), lambda y: tw.sum(lambda k: x[y + k] * w[k], w.shape[0]))


def test_an_overhanging_tile_ignores_what_no_output_reads():
    x, w = normal(16), normal(3)
    x[7:] = np.nan
    assert_close(forced(correlate, (4,), x, w, count=5)(x, w), np.correlate(x[:7], w))


def test_a_nan_stays_within_its_tiles():
    x, w = normal(18), normal(3)
    x[6] = np.nan
    is_nan = np.isnan(forced(correlate, (4,), x, w, count=16)(x, w))
    assert is_nan[4:7].all() and not is_nan[:4].any() and not is_nan[8:].any()


def test_constant_weights_are_transformed_when_compiling():
    x, w = normal(18), normal(3)
    assert "out_weights = allocate" in forced(correlate, (2,), x, w, count=16).source("loops")
    assert "out_weights = allocate" not in forced(correlate, (2,), x, tw.const(w), count=16).source("loops")


PLANE = tw.spec((1, 2, 9, 9)), tw.spec((2, 2, 5, 5))


@pytest.mark.parametrize(
    ("op", "tensors", "schedule", "precision", "message"),
    [
        (ops.conv2d, PLANE, tw.Schedule().winograd(2, 2), "exact", 'precision="fast"'),
        (ops.conv2d, PLANE, tw.Schedule().winograd(2), "fast", r"each sliding window \(y, x\)"),
        (ops.conv2d, PLANE, tw.Schedule().winograd(1, 1), "fast", "not all 1"),
        (ops.conv2d, PLANE, tw.Schedule().winograd(0, 99), "fast", "from 1 to 6"),
        (ops.conv2d, PLANE, tw.Schedule().winograd(6, 6), "fast", "would round more"),
        (ops.conv2d, PLANE, tw.Schedule().winograd(2, 2, rows=0), "fast", "rows"),
        (ops.conv2d, PLANE, tw.Schedule().unroll("kx").winograd(2, 2), "fast", "first directive"),
        (ops.conv2d, PLANE, tw.Schedule().winograd(2, 2).inline(), "fast", "computed whole"),
        (ops.matmul, [tw.spec((4, 4))] * 2, tw.Schedule().winograd(2), "fast", "windows overlap"),
        (ops.conv1d, [tw.spec((1, 1, n), "int32") for n in (9, 3)], tw.Schedule().winograd(2), "fast", "float32"),
    ],
)
def test_refusals(op, tensors, schedule, precision, message):
    with pytest.raises(ScheduleError, match=message):
        tw.compile(op, *tensors, schedule=schedule, precision=precision)
