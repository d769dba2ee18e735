"""The library ops that take tensors of any rank, composition, and refusals."""

import math

import numpy as np
import pytest

import tilewright as tw
from tests.dsl.test_grad import decoder
from tests.ops import loops
from tests.ops.loops import random_values
from tests.running import assert_close, assert_same
from tilewright import ops
from tilewright.ops import compat
from tilewright.runtime.kernel import artifact_of


def values(*shape, dtype="float32"):
    return random_values(np.random.default_rng(shape), shape, dtype)


def cases(names, quick, rest):
    """Every case through NumPy, and compiled; the `quick` ones also without the slow marker."""
    return pytest.mark.parametrize(
        ("run", *names.split()),
        [
            pytest.param(
                way, *case, marks=[] if way == "reference" or way == "cpu" and case in quick else [pytest.mark.slow]
            )
            for way in ("reference", "cpu", "opencl")
            for case in [*quick, *rest]
        ],
        indirect=["run"],
        ids=str,
    )


@cases(
    "a b dtype",
    [((2, 1, 5, 7), (3, 7, 19), "float32")],
    [((7,), (7,), "float32"), ((7,), (2, 7, 3), "float64"), ((2, 3, 7), (7,), "float32"),
     ((9, 300), (300, 17), "float16"), ((3, 0), (0, 2), "float32")],
)  # fmt: skip
def test_matmul(run, a, b, dtype):
    a, b = values(*a, dtype=dtype), values(*b, dtype=dtype)
    assert_close(run(ops.matmul, a, b), a.astype(float) @ b.astype(float), dtype)


def test_matmul_of_bytes_is_exact(run_cpu_first):
    a, b = values(5, 70, dtype="uint8"), values(70, 9, dtype="int8")
    assert_same(run_cpu_first(ops.matmul, a, b), a.astype(np.int32) @ b)


@cases("axis dtype", [(-1, "float32")], [(0, "float32"), (1, "float16")])
def test_softmax_of_large_and_masked_values(run, axis, dtype):
    x = values(3, 5, 37, dtype=dtype) * 4 + 1000
    x[1, 2, 3] = -np.inf
    powers = np.exp(x.astype(float) - x.max(axis, keepdims=True))
    assert_close(run(ops.softmax, x, axis=axis), powers / powers.sum(axis, keepdims=True), dtype)


@cases("inner dtype", [((37,), "float32")], [((5, 37), "float32"), ((37,), "float16")])
def test_layer_norm(run, inner, dtype):
    x, weight = values(3, 5, 37, dtype=dtype) + 10, values(*inner, dtype=dtype)
    axes, wide = tuple(range(-len(inner), 0)), x.astype(float)
    normal = (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + 1e-5)
    assert_close(run(ops.layer_norm, x, weight, -weight), normal * weight - weight, dtype)
    assert_close(ops.layer_norm.reference(x, axis=axes[0]), normal, dtype)


def test_concat_with_symbolic_and_empty_parts(run_cpu_first):
    kernel = run_cpu_first.compiled(ops.concat, *[tw.spec((2, name, 3), "int16") for name in "ABC"], axis=-2)
    for lengths in [(1, 2, 3), (4, 0, 1), (0, 0, 0)]:
        parts = [values(2, n, 3, dtype="int16") + np.int16(d) for d, n in enumerate(lengths)]
        assert_same(kernel(*parts), np.concatenate(parts, 1))


@cases("mode", [("reflect",)], [("constant",), ("edge",), ("wrap",)])
def test_pad(run, mode):
    x, widths = values(2, 4, 5), [(0, 0), (1, 3), (2, 0)]
    kernel = run.compiled(ops.pad, tw.spec((2, "H", 5)), padding=widths, mode=mode)
    assert_same(kernel(x), np.pad(x, widths, mode))


def test_pad_crops_and_fills():
    x = np.uint8([1, 2, 3])
    assert_same(ops.pad.reference(x, padding=[(-1, 2)], value=9), np.uint8([2, 3, 9, 9]))
    assert_same(ops.pad.reference(tw.const(x, scale=1, zero_point=7), padding=1), np.uint8([7, 1, 2, 3, 7]))


def test_transpose_keeps_scales_with_their_axis(run_cpu_first):
    x = values(2, 19, 33, dtype="int8")
    assert_same(run_cpu_first(ops.transpose, x, axes=(2, 0, -2)), x.transpose(2, 0, 1))
    assert tw.infer(ops.transpose, tw.spec(x.shape, "int8", scale=[1, 2], axis=0)).axis == 2


@cases(
    "described shape",
    [(("N", 3, 4), ("N", 2, -1))],
    [((2, 3, 4), (4, 6)), ((2, 3, 4), (1, 2, 1, 12, 1)), (("N", "C", "W"), (-1,)), (("N", "C", 4), ("C", 2, "N", 2)),
     (("N", 3, 4), (4, -1))],
)  # fmt: skip
def test_reshape(run, described, shape):
    x = values(2, 3, 4)
    want = x.reshape([{"N": 2, "C": 3}.get(size, size) for size in shape])
    assert_same(run.compiled(ops.reshape, tw.spec(described), shape=shape)(x), want)


def test_reshape_of_scalars_and_empty_tensors():
    assert_same(ops.reshape.reference(np.ones((1, 1)), shape=()), np.ones(()))
    assert_same(ops.reshape.reference(np.ones(()), shape=(1, -1)), np.ones((1, 1)))
    assert_same(ops.reshape.reference(np.ones((0, 4)), shape=(2, 0)), np.ones((2, 0)))


FUNCTIONS = {
    **{
        name: lambda v, f=f, name=name: f(v, {"relux": 6, "elu": 1}.get(name, 0.01))
        for name, f in loops.ACTIVATIONS.items()
        if name
    },
    "hard_swish": lambda v: v * np.clip(v + 3, 0, 6) / 6,
    "silu": lambda v: v / (1 + np.exp(-v)),
    "gelu": lambda v: v * (1 + np.vectorize(math.erf)(v / math.sqrt(2))) / 2,
}


@cases("dtype", [("float32",)], [("float16",), ("float64",)])
def test_activations(run, dtype):
    x = np.append(np.linspace(-8, 8, 65), [-100, 100, np.nan]).astype(dtype)
    every = tw.op(lambda x: tuple(getattr(ops, name)(x) for name in FUNCTIONS))
    for got, function in zip(run(every, x), FUNCTIONS.values(), strict=True):
        assert_close(got, function(x.astype(float)), dtype)


def test_arithmetic_broadcasts(run_cpu_first):
    formula = tw.op(lambda a, b: ops.divide(ops.subtract(ops.multiply(a, b), ops.add(a, 2)), b))
    a, b = values(4, 1, 9), np.abs(values(3, 1)) + 1
    assert_close(run_cpu_first(formula, a, b), (a * b - (a + 2)) / b)


def test_quantize_rounds_to_even_and_saturates_and_dequantize_undoes_it(run_cpu_first):
    @tw.op
    def there_and_back(x):
        stored = ops.quantize(x, scale=[0.5, 2], zero_point=[3, 0], dtype="uint8", axis=0)
        return stored, ops.dequantize(stored)

    stored, real = run_cpu_first(there_and_back, np.float32([[0.25, 0.75, -9], [1, 3, 999]]))
    assert_same(stored, np.uint8([[3, 5, 0], [0, 2, 255]]))
    assert_same(real, np.float32([[0, 1, -1.5], [0, 4, 510]]))


def test_composed_ops_keep_no_whole_intermediate():
    specs = tw.spec((1, 16, 64, 64)), tw.spec((1, 8, 128, 128)), tw.const(values(16, 24, 3, 3))
    code = artifact_of(tw.compile(decoder, *specs)).code
    upsampled_bytes = 16 * 128 * 128 * 4  # the smallest of the intermediates
    assert (code.shared_scratch + code.worker_scratch).constant < upsampled_bytes / 2


def test_composed_ops(run_cpu_first):
    x, skip, w = values(1, 3, 4, 5), values(1, 2, 8, 10), values(6, 5, 3, 3)
    joined = np.concatenate([x.repeat(2, 2).repeat(2, 3), skip], 1)
    want = loops.conv(joined, w, loops.Windows((8, 10), (3, 3), (1, 1), (1,) * 4))
    assert_close(run_cpu_first(decoder, x, skip, w), loops.ACTIVATIONS["elu"](want, 1))


@cases("stride", [], [(1,), (2,)])
def test_same_padding_with_symbolic_sizes_down_to_one_pixel(run, stride):
    @tw.op
    def three(x, w):
        same = {"stride": stride, "padding": "same"}
        return ops.conv2d(x, w, **same), ops.max_pool2d(x, kernel=(4, 3), **same), ops.deconv2d(x, w, **same)

    w = values(2, 2, 4, 3)
    kernel = run.compiled(three, tw.spec(("N", 2, "H", "W")), tw.const(w))
    for plane in [(1, 1), (5, 6), (6, 4)]:
        x = values(2, 2, *plane)
        total = [max((-(-n // stride) - 1) * stride + k - n, 0) for n, k in zip(plane, (4, 3), strict=True)]
        windows = loops.Windows(plane, (4, 3), (stride,) * 2, [t // 2 for t in total] + [t - t // 2 for t in total])
        crop = [max(k - stride, 0) // 2 for k in (4, 3)]
        spread = loops.deconv(x, w, [n * stride for n in plane], (stride,) * 2, crop)
        for got, want in zip(
            kernel(x), (loops.conv(x, w, windows), loops.max_pool(x, windows)[0], spread), strict=True
        ):
            assert_close(got, want)


def test_tensorflow_output_sizes_beyond_the_full_result_hold_the_bias():
    x, w, bias = np.ones((1, 2, 1, 1), np.float32), np.ones((1, 1, 2, 1), np.float32), np.float32([10])
    y = compat.mace_deconv2d.reference(x, w, bias, strides=(3, 1), padding="VALID", output_shape=(1, 7, 1, 1))
    assert y.ravel().tolist() == [11, 11, 10, 11, 11, 10, 10]


X, W = tw.spec((1, 4, 6, 6)), tw.spec((4, 4, 3, 3))
INDICES, BYTES = tw.spec((1, 4, 6, 6), "int32"), tw.spec((1, 4, 6, 6), "int8", scale=0.5)
BYTE_WEIGHTS = tw.spec((4, 4, 3, 3), "int8", scale=0.5)
REFUSALS = [
    (ops.deconv2d, [X, W], {"stride": 0}, "stride"),
    (ops.deconv2d, [X, W], {"stride": 1.5}, "stride"),
    (ops.deconv2d, [X, W], {"stride": (1, 2, 3)}, "stride"),
    (ops.deconv2d, [X, W], {"padding": -1}, "padding"),
    (ops.deconv2d, [X, W], {"padding": 4}, "padding"),
    (ops.deconv2d, [X, W], {"padding": "full"}, "padding"),
    (ops.deconv2d, [X, W], {"stride": 2, "output_padding": 2}, "output_padding"),
    (ops.deconv2d, [X, W], {"stride": 2, "output_size": 15}, "output_size"),
    (ops.deconv2d, [X, W], {"stride": 2, "output_size": 10, "padding": "same"}, "output_size"),
    (ops.deconv2d, [X, W], {"groups": 3}, "groups"),
    (ops.deconv2d, [X, W], {"dilation": 0}, "dilation"),
    (ops.deconv2d, [X, W], {"activation": "prelu"}, "activation"),
    (ops.deconv2d, [X, W], {"activation": "relux", "alpha": "six"}, "alpha"),
    (ops.deconv2d, [X, W], {"layout": "CHWN"}, "layout"),
    (ops.deconv2d, [X, W], {"layout": "NHWCD4"}, "layout"),
    (ops.deconv2d, [X, W], {"layout": "NHWC"}, "channels"),
    (ops.deconv2d, [X, W], {"weight_layout": "OIH"}, "weight_layout"),
    (ops.deconv2d, [X, W, tw.spec((3,))], {}, "bias"),
    (ops.deconv2d, [X, tw.spec(W.shape, "float64")], {}, "convert w"),
    (ops.deconv2d, [X, None], {}, "w must be a tensor"),
    (ops.conv2d, [X, W], {"dilation": 3}, "kernel"),
    (ops.conv2d, [X, W], {"groups": 2}, "groups"),
    (ops.conv2d, [X, W], {"out_scale": 1.0}, "out_scale"),
    (ops.conv2d, [BYTES, BYTE_WEIGHTS], {}, "out_scale"),
    (ops.conv2d, [BYTES, BYTE_WEIGHTS], {"out_scale": 1, "out_zero_point": 128}, "out_zero_point"),
    (ops.conv2d, [BYTES, BYTE_WEIGHTS, tw.spec((4,))], {"out_scale": 1}, "convert bias to int32"),
    (ops.conv2d, [BYTES, tw.spec(W.shape, "int8")], {"out_scale": 1}, "both be quantised"),
    (ops.conv2d, [BYTES, tw.spec(W.shape, "int8", scale=[1, 2, 3, 4], axis=1)], {"out_scale": 1}, "output channel"),
    (ops.max_pool2d, [X], {"kernel": 7}, "kernel"),
    (ops.max_pool2d, [X], {"kernel": 0}, "kernel"),
    (ops.max_pool2d, [X], {"kernel": 2, "ceil_mode": "no"}, "ceil_mode"),
    (ops.avg_pool2d, [X], {"kernel": 2, "padding": (1, 2, 3)}, "padding"),
    (ops.avg_pool2d_backward, [X], {"kernel": 2, "input_size": 8}, "input_size"),
    (ops.max_pool2d_backward, [X, X], {"kernel": 2, "input_size": 12}, "indices must hold integers"),
    (ops.max_unpool2d, [X, tw.spec((1, 4, 6, 5), "int32")], {"kernel": 2}, "indices has shape"),
    (ops.max_unpool2d, [X, INDICES], {"kernel": 2, "output_size": 14}, "output_size"),
    (ops.max_unpool2d, [X, INDICES], {"kernel": 2, "padding": "same"}, "padding"),
    (ops.unpool2d, [X, INDICES], {"kernel": 1}, "kernel"),
    (ops.unpool2d, [X, INDICES], {"kernel": 2, "padding": (2, 0)}, "padding"),
    (ops.images2neibs, [X], {"kernel": 3, "dilation": 4}, "dilation"),
    (ops.images2neibs_backward, [tw.spec((1, 1, 4, 4, 3, 3))], {"kernel": 2, "input_size": 5}, "kernel"),
    (ops.upsample2d, [X], {}, "scale or size"),
    (ops.upsample2d, [X], {"scale": 2, "size": 12}, "scale or size"),
    (ops.upsample2d, [X], {"scale": 0.1}, "scale"),
    (ops.upsample2d, [X], {"scale": float("nan")}, "scale"),
    (ops.upsample2d, [X], {"size": (0, 3)}, "size"),
    (ops.upsample2d, [X], {"scale": 2, "mode": "cubic"}, "mode"),
    (ops.upsample2d, [X], {"scale": 2, "align_corners": True}, "align_corners"),
    (ops.pixel_shuffle, [X], {"scale": 3}, "scale"),
    (ops.matmul, [X, W], {}, "inner sizes"),
    (ops.softmax, [X], {"axis": 4}, "axis"),
    (ops.softmax, [BYTES], {}, "dequantize"),
    (ops.layer_norm, [X, tw.spec((5,))], {}, "weight"),
    (ops.concat, [X, W], {"axis": 1}, "axis"),
    (ops.pad, [X], {"padding": [1, 1]}, "padding"),
    (ops.pad, [X], {"padding": 6, "mode": "reflect"}, "padding"),
    (ops.pad, [INDICES], {"padding": 1, "value": 0.5}, "value"),
    (ops.transpose, [X], {"axes": (0, 1, 1, 2)}, "axes"),
    (ops.reshape, [X], {"shape": (5, -1)}, "shape"),
    (ops.reshape, [X], {"shape": (-1, -1)}, "shape"),
    (
        compat.mace_deconv2d,
        [X, W],
        {"strides": 2, "data_layout": "NCHW", "output_shape": (1, 13, 13, 4)},
        "output_shape",
    ),
    (
        compat.mace_deconv2d,
        [X, W],
        {"strides": 2, "data_layout": "NCHW", "output_shape": (1, 12, 12, 5)},
        "output_shape",
    ),
    (compat.mace_deconv2d, [X, W], {"strides": 2, "framework": "caffe"}, "padding_values"),
    (compat.singa_pool2d, [X], {"kernel_h": 2, "kernel_w": 2, "stride_w": 0}, "stride_w"),
    (compat.singa_pool2d, [X], {"kernel_h": 2, "kernel_w": 2, "sample_shape": (4, 6, 7)}, "sample_shape"),
]


@pytest.mark.parametrize(
    ("op", "tensors", "attributes", "named"), REFUSALS, ids=lambda v: v if isinstance(v, str) else ""
)
def test_an_impossible_configuration_is_refused_by_name(op, tensors, attributes, named):
    verdict = tw.validate(op, *tensors, **attributes)
    assert not verdict and named in verdict.reason and " raised " not in verdict.reason


@pytest.mark.parametrize("op", [ops.conv2d, ops.deconv2d])
def test_sums_of_quantised_int16_do_not_wrap(run_cpu_first, op):
    x = np.full((1, 4, 1, 1), 30_000, np.int16)
    w = tw.const(np.full((4, 4, 1, 1), 30_000, np.int16), scale=0.001)
    kernel = run_cpu_first.compiled(op, tw.spec(x.shape, "int16", scale=0.001), w, out_scale=1.0)
    assert kernel(x).ravel().tolist() == [3600] * 4


def test_a_quantised_bias_is_in_the_units_of_the_sum():
    x, w = tw.spec((1, 1, 2, 2), "int8", scale=0.5), tw.spec((2, 1, 1, 1), "int8", scale=(0.1, 0.2), axis=0)

    def verdict(**marks):
        return tw.validate(ops.conv2d, x, w, tw.spec((2,), "int32", **marks), out_scale=1.0)

    assert verdict() and verdict(scale=np.float32([0.05, 0.1]), axis=0)
    assert "scale of x times that of w" in verdict(scale=0.05).reason
    assert "zero_point 0" in verdict(scale=(0.05, 0.1), zero_point=1, axis=0).reason
