"""Seeded random configurations of the image ops against plain loops: what the literal cases cannot catch."""

import math
from fractions import Fraction

import numpy as np

import tilewright as tw
from tests.ops import loops
from tests.ops.loops import ACTIVATIONS, LAYOUTS, Windows, random_values, to_layout
from tests.running import assert_close, assert_same, trials
from tilewright import ops
from tilewright.ops import compat


class Draw:
    """Layouts take turns with the seed, and every other round has symbolic batch, height and width."""

    def __init__(self, run, seed, layout=None):
        self.run, self.rng = run, np.random.default_rng(seed)
        self.layout, self.symbolic = layout or LAYOUTS[seed % 3], seed // 3 % 2 == 1

    def ints(self, low, high, count=2):
        return tuple(self.rng.integers(low, high, count, endpoint=True).tolist())

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def values(self, shape, dtype="float32"):
        return random_values(self.rng, shape, dtype)

    def windows(self, dilated=True, ceil=None, most_padding=2):
        while True:
            kernel, dilation = self.ints(1, 4), self.ints(1, 2) if dilated else (1, 1)
            pads = self.ints(0, most_padding, 4)
            pads = pads[:2] * 2 if ceil == "singa" else pads
            windows = Windows(self.ints(1, 11), kernel, self.ints(1, 3), pads, dilation, ceil)
            if min(windows.counts) >= 1:
                return windows

    def spec(self, x, **quantisation):
        shape = list(to_layout(x, self.layout).shape)
        if self.symbolic:
            for name, axis in zip(
                "NHW", {"NCHW": (0, 2, 3), "NHWC": (0, 1, 2), "NHWCD4": (0, 1, 3)}[self.layout], strict=True
            ):
                shape[axis] = name
        return tw.spec(shape, x.dtype, **quantisation)

    def call(self, op, images, constants=(), *, spare=0, quantisation=None, plane=None, **attributes):
        """`plane` is an attribute that holds a height and a width, with their values."""
        sizes = {}
        if plane:
            attributes[plane[0]] = ("height", "width") if self.symbolic else plane[1]
            sizes = dict(zip(("height", "width"), plane[1], strict=True)) if self.symbolic else {}
        specs = [self.spec(x, **(quantisation or {})) for x in images]
        kernel = self.run.compiled(op, *specs, *constants, layout=self.layout, **attributes)
        return kernel(*[to_layout(x, self.layout, spare) for x in images], sizes=sizes)

    def check(self, got, want, dtype=None):
        if self.layout == "NHWCD4":  # ops that treat all lanes alike may leave anything in the spare ones
            got = np.where(to_layout(np.ones(want.shape, bool), self.layout), got, np.zeros((), got.dtype))
        if dtype is None:
            assert_same(got, to_layout(want, self.layout))
        else:
            assert_close(got, to_layout(want, self.layout), dtype)


def settings_of(windows, *extra):
    return {"stride": windows.stride, "padding": windows.pads, **{name: getattr(windows, name) for name in extra}}


def random_convolution(draw, transposed, dtype, weight_dtype):
    """The op, x, weights with their layout, attributes, and the sums as a function of x and the weights."""
    groups, (inputs, outputs), windows = draw.choice(1, 1, 2, 3), draw.ints(1, 6), draw.windows()
    attributes = settings_of(windows, "dilation") | {"groups": groups}
    if not transposed:
        x = draw.values((2, inputs * groups, *windows.plane), dtype)
        w = draw.values((outputs * groups, inputs, *windows.kernel), weight_dtype)
        return ops.conv2d, x, w, "OIHW", attributes, lambda x, w: loops.conv(x, w, windows, groups)
    x = draw.values((2, inputs * groups, *windows.counts), dtype)
    w = draw.values((inputs * groups, outputs, *windows.kernel), weight_dtype)
    attributes["output_size"] = windows.plane
    geometry = windows.plane, windows.stride, windows.pads, windows.dilation, groups
    spans = [(k - 1) * d + 1 for k, d in zip(windows.kernel, windows.dilation, strict=True)]
    extra = [(windows.plane[d] + sum(windows.pads[d::2]) - spans[d]) % windows.stride[d] for d in (0, 1)]
    if draw.symbolic or draw.choice(True, False):
        attributes.update(output_size=None, output_padding=extra)
    return ops.deconv2d, x, w, "IOHW", attributes, lambda x, w: loops.deconv(x, w, *geometry)


def check_convolution(draw, transposed):
    dtype, activation = draw.choice("float32", "float32", "float16", "float64"), draw.choice(*ACTIVATIONS)
    op, x, w, order, attributes, sums = random_convolution(draw, transposed, dtype, dtype)
    want = sums(x, w)
    bias, stored = draw.choice(None, draw.values(want.shape[1], dtype)), draw.rng.permutation(4)
    constants = tw.const(w.transpose(stored)), None if bias is None else tw.const(bias)
    attributes.update(activation=activation, alpha=0.3, weight_layout="".join(order[d] for d in stored))
    got = draw.call(op, [x], constants, spare=np.nan, **attributes)
    want = ACTIVATIONS[activation](want + (0 if bias is None else bias[:, None, None]), 0.3)
    assert_close(got, to_layout(want, draw.layout), dtype)


@trials(60, compiled=12, quick=3)
def test_deconv2d(run, seed):
    check_convolution(Draw(run, seed), transposed=True)


@trials(36, compiled=6, quick=2)
def test_conv2d(run, seed):
    check_convolution(Draw(run, seed), transposed=False)


@trials(36, compiled=6, quick=2)
def test_quantised_convolutions(run, seed):
    draw = Draw(run, seed)
    dtype, weight_dtype = draw.choice("uint8", "int8"), draw.choice("uint8", "int8")
    op, x, w, order, attributes, sums = random_convolution(draw, seed % 2, dtype, weight_dtype)
    zero, out_zero = draw.values(2, dtype).tolist()
    along = [-1 if axis == "O" else 1 for axis in order]
    count = draw.choice(1, w.shape[order.index("O")])
    scales, zeros = 2.0 ** -draw.rng.integers(3, 7, count), draw.values(count, weight_dtype) // 2  # exact in float32
    marks = (
        {"scale": scales, "zero_point": zeros, "axis": order.index("O")}
        if count > 1
        else {"scale": scales[0], "zero_point": zeros[0]}
    )
    want = sums(x.astype(int) - zero, w.astype(int) - zeros.reshape(along))
    bias, activation = draw.values(want.shape[1], "int8").astype(np.int32) * 9, draw.choice(None, "relu", "relux")
    attributes.update(activation=activation, alpha=400, out_scale=4.0, out_zero_point=out_zero)
    constants = tw.const(w, **marks), tw.const(bias)
    got = draw.call(op, [x], constants, quantisation={"scale": 0.5, "zero_point": zero}, **attributes)
    real = (want + bias[:, None, None]) * 0.5 * np.resize(scales, len(bias))[:, None, None]
    want = np.clip(np.rint(ACTIVATIONS[activation](real, 400) / 4) + out_zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    assert_same(got, to_layout(want.astype(dtype), draw.layout))


def with_ties_and_specials(draw, shape, dtype):
    x = draw.rng.integers(0, 5, shape).astype(dtype)
    if x.dtype.kind == "f":
        x[draw.rng.random(shape) < 0.05], x[draw.rng.random(shape) < 0.2] = np.nan, -np.inf
    return x


@trials(48, compiled=6, quick=2)
def test_max_pooling_and_its_backward(run, seed):
    draw = Draw(run, seed)
    ceil = draw.choice(None, "pytorch")
    windows = draw.windows(ceil=ceil)
    x = with_ties_and_specials(draw, (2, 5, *windows.plane), draw.choice("float32", "float16", "uint8"))
    attributes = settings_of(windows, "kernel", "dilation") | {"ceil_mode": bool(ceil)}
    y, index = loops.max_pool(x, windows)
    for got, want in zip(draw.call(ops.max_pool2d, [x], return_indices=True, **attributes), (y, index), strict=True):
        draw.check(got, want)
    dy, index = draw.values((2, 8, *y.shape[2:])), index.take(range(8), axis=1, mode="wrap")
    given = index.astype(draw.choice("int32", "int64", "int16"))
    dx = draw.call(ops.max_pool2d_backward, [dy, given], plane=("input_size", windows.plane), **attributes)
    draw.check(dx, loops.place(dy, index, windows.plane, add=True), "float32")


@trials(36, compiled=6, quick=2)
def test_max_unpooling(run, seed):
    draw = Draw(run, seed)
    windows = draw.windows(dilated=False)
    while any(windows.pads[d] >= windows.kernel[d % 2] for d in range(4)):
        windows = draw.windows(dilated=False)
    _, index = loops.max_pool(draw.values((2, 4, *windows.plane)), windows)
    x, given = (
        draw.values(index.shape, draw.choice("float32", "int8")),
        index.astype(draw.choice("int32", "uint8", "uint64")),
    )
    got = draw.call(
        ops.max_unpool2d, [x, given], plane=("output_size", windows.plane), **settings_of(windows, "kernel")
    )
    draw.check(got, loops.place(x, index, windows.plane, add=False))


@trials(48, compiled=6, quick=2)
def test_average_pooling_and_its_backward(run, seed):
    draw = Draw(run, seed)
    ceil, counted, dtype = draw.choice(None, "pytorch"), draw.choice(True, False), draw.choice("float32", "float16")
    windows = draw.windows(dilated=False, ceil=ceil)
    attributes = settings_of(windows, "kernel") | {"ceil_mode": bool(ceil), "count_include_pad": counted}
    x, dy = draw.values((2, 5, *windows.plane), dtype), draw.values((2, 5, *windows.counts), dtype)
    draw.check(draw.call(ops.avg_pool2d, [x], **attributes), loops.avg_pool(x, windows, counted), dtype)
    dx = draw.call(ops.avg_pool2d_backward, [dy], plane=("input_size", windows.plane), **attributes)
    draw.check(dx, loops.avg_pool_backward(dy, windows, counted), dtype)


def requantised(steps, zero, dtype):
    """From exact fractions, which Python rounds to even."""
    return np.clip(np.vectorize(round)(steps) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@trials(24, compiled=6, quick=1)
def test_quantised_average_pooling(run, seed):
    draw = Draw(run, seed)
    dtype, counted, windows = draw.choice("uint8", "int8"), draw.choice(True, False), draw.windows(dilated=False)
    x, (zero, out_zero) = draw.values((2, 5, *windows.plane), dtype), draw.values(2, dtype).tolist()
    ratio = draw.choice(Fraction(1), Fraction(1, 2), Fraction(3, 2), Fraction(1, 4096), Fraction(3))
    attributes = settings_of(windows, "kernel") | {"out_scale": 0.1 / ratio, "out_zero_point": out_zero}
    got = draw.call(
        ops.avg_pool2d, [x], quantisation={"scale": 0.1, "zero_point": zero}, count_include_pad=counted, **attributes
    )
    totals = loops.patches(x.astype(int) - zero, windows).sum(axis=(4, 5)).astype(object)
    draw.check(got, requantised(totals * ratio / loops.divisors(windows, counted).astype(object), out_zero, dtype))


@trials(36, compiled=6, quick=1)
def test_singa_pooling(run, seed):
    draw = Draw(run, seed)
    windows = draw.windows(dilated=False, ceil="singa", most_padding=4)
    ceil, stride = draw.choice(True, False), (draw.choice(0, *[windows.stride[0]] * 4), windows.stride[1])
    rounded = Windows(windows.plane, windows.kernel, stride, windows.pads, ceil="singa" if ceil else None)
    if min(rounded.counts) < 1:
        ceil, rounded = True, Windows(windows.plane, windows.kernel, stride, windows.pads, ceil="singa")
    settings = {"ceil": ceil, "sample_shape": (3, *windows.plane)}
    for name, values in {"kernel": windows.kernel, "stride": stride, "pad": windows.pads}.items():
        settings.update({f"{name}_h": values[0], f"{name}_w": values[1]})
    x, dy = draw.values((2, 3, *windows.plane)), draw.values((2, 3, *rounded.counts))
    if seed % 2:
        assert_close(run(compat.singa_pool2d, x, pool="AVE", **settings), loops.avg_pool(x, rounded))
        assert_close(
            run(compat.singa_pool2d_backward, dy, pool="AVE", **settings), loops.avg_pool_backward(dy, rounded)
        )
        return
    x = with_ties_and_specials(draw, x.shape, "float32")
    y, mask = loops.max_pool(x, rounded, singa=True)
    for got, want in zip(run(compat.singa_pool2d, x, return_mask=True, **settings), (y, mask), strict=True):
        assert_same(got, want)
    dx = run(compat.singa_pool2d_backward, dy, mask.astype(draw.choice("int32", "float32")), **settings)
    assert_close(dx, loops.place(dy, mask, windows.plane, add=True))


@trials(24, compiled=6, quick=1)
def test_xnnpack_pooling_and_unpooling(run, seed):
    draw = Draw(run, seed)
    kernel = draw.choice((2, 2), (3, 2), (1, 4), (2, 5), (3, 1))
    pads = tuple(draw.ints(0, kernel[d % 2] - 1, 1)[0] for d in range(4))
    x = draw.rng.integers(0, 4, (2, 6, *draw.ints(5, 11))).astype(draw.choice("float32", "float16", "int8"))
    y, index = loops.window_argmax_pool(x, kernel, pads)
    for got, want in zip(draw.call(ops.argmax_pool2d, [x], kernel=kernel, padding=pads), (y, index), strict=True):
        draw.check(got, want)
    got = draw.call(ops.unpool2d, [y, index], kernel=kernel, padding=pads)
    draw.check(got, loops.window_unpool(y, index, kernel, pads))


@trials(36, compiled=6, quick=3)
def test_patches_and_their_backward(run, seed):
    draw = Draw(run, seed)
    windows, dtype = draw.windows(), draw.choice("float32", "float16", "uint8", "int16", "int64")
    x, attributes = draw.values((2, 12, *windows.plane), dtype), settings_of(windows, "kernel", "dilation")
    marks = {"scale": 0.1, "zero_point": 77} if dtype == "uint8" else {}
    want = loops.patches(x, windows, marks.get("zero_point", 0))
    draw.check(draw.call(ops.images2neibs, [x], quantisation=marks, **attributes), want)
    dy = draw.rng.integers(0, 9, want.shape).astype(dtype)
    dx = draw.call(ops.images2neibs_backward, [dy], plane=("input_size", windows.plane), **attributes)
    draw.check(dx, loops.patches_backward(dy, windows).astype(dtype))


@trials(72, compiled=12, quick=3)
def test_upsampling(run, seed):
    draw = Draw(run, seed)
    mode, dtype = draw.choice("nearest", "bilinear"), draw.choice("float32", "float32", "float16", "uint8", "int8")
    x, aligned = draw.values((2, 5, *draw.ints(1, 9)), dtype), mode == "bilinear" and draw.choice(True, False)
    scale, size, attributes = None, draw.ints(1, 20), {"mode": mode, "align_corners": aligned}
    if draw.choice(True, False):
        scale = [draw.choice(*[s for s in (1, 2, 3, 1.5, 2.25, Fraction(2, 3)) if s * n >= 1]) for n in x.shape[2:]]
        size = [math.floor(s * n) for s, n in zip(scale, x.shape[2:], strict=True)]
    attributes.update({"plane": ("size", size)} if scale is None else {"scale": list(map(float, scale))})
    marks = {"scale": 0.1, "zero_point": 9} if x.dtype.kind != "f" else {}
    got = draw.call(ops.upsample2d, [x], quantisation=marks, **attributes)
    if mode == "bilinear" and marks:
        draw.check(got, requantised(loops.resize(x.astype(int) - 9, size, mode, aligned, scale), 9, dtype))
    else:
        draw.check(got, loops.resize(x, size, mode, aligned, scale), dtype if mode == "bilinear" else None)


@trials(6, compiled=3, quick=1)
def test_pixel_shuffle(run, seed):
    draw = Draw(run, seed)
    x = draw.values((2, 12, 3, 5), "int16")
    want = x.reshape(2, 3, 2, 2, 3, 5).transpose(0, 1, 4, 2, 5, 3).reshape(2, 3, 6, 10)
    assert_same(draw.call(ops.pixel_shuffle, [x], scale=2), to_layout(want, draw.layout))
