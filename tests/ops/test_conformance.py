"""The literal cases and the sweeps of the five upstream operator families."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tilewright as tw
from tests.ops import loops
from tests.ops.loops import random_values, tensor, to_layout, upstream_cases
from tests.running import assert_same
from tilewright import ops
from tilewright.ops import compat


def each_case(name):
    return pytest.mark.parametrize("case", upstream_cases(name), ids=lambda case: case["name"])


@each_case("deconv2d")
def test_mace_cases(run, case):
    settings = {key: value for key, value in case["params"].items() if key != "pads"}
    got = run(compat.mace_deconv2d, *map(tensor, case["inputs"].values()), **settings)
    np.testing.assert_allclose(got, tensor(case["expected"]["y"]), rtol=1e-4, atol=1e-8, strict=True)


def singa_case(name):
    (case,) = [case for case in upstream_cases("pool2d") if case["name"] == name]
    return case, {key: value for key, value in case["params"].items() if key != "data_layout"}


def test_singa_settings_are_read_back_from_the_kernel(target):
    case, settings = singa_case("max_setup")
    kernel = tw.compile(compat.singa_pool2d, tw.spec(("N", *settings["sample_shape"])), target=target, **settings)
    known = dict(
        kernel.attributes, **dict(zip(("channels", "height", "width"), kernel.attributes["sample_shape"], strict=True))
    )
    assert {key: known[key] for key in case["expected"]["attributes"]} == case["expected"]["attributes"]
    x, floor = np.arange(9, dtype=np.float32).reshape(1, 1, 3, 3), np.finfo(np.float32).min
    assert_same(kernel(x)[0, 0], np.float32([[floor, floor], [4, 5], [floor, floor]]))


def test_singa_forward_case(run):
    case, settings = singa_case("max_forward")
    assert_same(run(compat.singa_pool2d, tensor(case["inputs"]["x"]), **settings), tensor(case["expected"]["y"]))


def test_singa_backward_case(run):
    case, settings = singa_case("max_backward")
    _, mask = run(compat.singa_pool2d, tensor(case["inputs"]["x"]), return_mask=True, **settings)
    dx = run(compat.singa_pool2d_backward, tensor(case["inputs"]["dy"]), mask, **settings)
    assert_same(dx, tensor(case["expected"]["dx"]))


@each_case("images2neibs")
def test_megengine_cases(run, case):
    names = {"kernel": "window", "stride": "stride", "padding": "pad", "dilation": "dilate"}
    settings = {ours: (case["params"][f"{theirs}_h"], case["params"][f"{theirs}_w"]) for ours, theirs in names.items()}
    assert_same(run(ops.images2neibs, tensor(case["inputs"]["x"]), **settings), tensor(case["expected"]["y"]))


@each_case("upsample_validate")
def test_acl_verdicts(case):
    x, y = (tw.spec(entry["shape"], entry["dtype"]) for entry in case["inputs"].values())
    verdict = tw.validate(compat.acl_upsample, x, out=y, **case["params"])
    assert bool(verdict) == case["expected"]["valid"] == (not verdict.reason)


def test_acl_verdicts_compare_channels_and_quantisation():
    x = tw.spec((1, 2, 4, 4), "uint8", scale=0.5, zero_point=10)

    def accepts(shape=(1, 2, 8, 8), scale=0.5, zero_point=10):
        return bool(
            tw.validate(compat.acl_upsample, x, out=tw.spec(shape, "uint8", scale=scale, zero_point=zero_point))
        )

    assert accepts()
    assert not (accepts(shape=(1, 3, 8, 8)) or accepts(scale=0.25) or accepts(zero_point=11))


@pytest.mark.slow
@pytest.mark.parametrize(("stride", "k"), [(s, k) for s in (1, 2, 3, 4) for k in (2, 3, 4, 5, 7) if k >= s])
def test_mace_sweep(run, stride, k):
    rng = np.random.default_rng([stride, k])
    for height, width, inputs, outputs, batches in [
        (32, 16, 16, 32, [1]),
        (17, 113, 5, 7, [1, *{1: [3], 2: [5]}.get(stride, [])]),
    ]:
        w, bias = random_values(rng, (outputs, inputs, k, k)), random_values(rng, outputs)
        full = [(size - 1) * stride + k for size in (height, width)]
        n = "N" if len(batches) > 1 else 1
        modes = {(0, "VALID"), (k - 1, "SAME"), (1, "caffe"), (2, "caffe"), (3, "caffe")}
        for crop, mode in sorted(modes):
            size = [extent - crop for extent in full]
            caffe = {"framework": "caffe", "padding_values": [crop, crop], "activation": "LEAKYRELU"}
            settings = caffe if mode == "caffe" else {"padding": mode, "output_shape": [n, *size, outputs]}
            kernel = run.compiled(
                compat.mace_deconv2d, tw.spec((n, height, width, inputs)), tw.const(w), tw.const(bias),
                strides=[stride, stride], activation_coefficient=0.1, **settings,
            )  # fmt: skip
            for batch in batches:
                x = np.abs(random_values(rng, (batch, inputs, height, width)))
                want = loops.deconv(x, w.swapaxes(0, 1), size, (stride, stride), (crop // 2,) * 2) + bias[:, None, None]
                want = loops.ACTIVATIONS["leaky_relu" if mode == "caffe" else None](want, 0.1)
                np.testing.assert_allclose(kernel(to_layout(x, "NHWC")), to_layout(want, "NHWC"), rtol=1e-4, atol=1e-4)


def unpooling_kernel(run, kernel, pads=(0, 0, 0, 0)):
    words = tw.spec(("N", "H", "W", "C"), "uint32")
    return run.compiled(ops.unpool2d, words, words, kernel=kernel, padding=pads)


def unpooling_data(rng, shape, kernel, pads=(0, 0, 0, 0)):
    x, index = random_values(rng, shape, "uint32"), rng.integers(kernel[0] * kernel[1], size=shape, dtype=np.uint32)
    return [to_layout(each, "NHWC") for each in (x, index, loops.window_unpool(x, index, kernel, pads))]


CHANNELS = range(1, 92, 15)
BITS = (0, 1)
UNPOOLING_SWEEP = [
    *[((1, k), (0, a, 0, b), [(1, 1, 7)]) for k in (2, 3, 5, 7) for a in BITS for b in BITS if k > 2 or not a + b],
    *[((k, 1), (a, 0, b, 0), [(1, 7, 1)]) for k in (2, 3, 5, 7) for a in BITS for b in BITS if k > 2 or not a + b],
    *[((k, k), (0, 0, 0, 0), [(1, 2, 4), (1, 4, 7), (3, 4, 7)]) for k in (2, 3, 5)],
    *[((3, 3), pads, [(1, 2, 4)] * 3 + [(1, 4, 7)]) for pads in itertools.product(BITS, repeat=4)],
]


@pytest.mark.slow
@pytest.mark.parametrize(("window", "pads", "shapes"), UNPOOLING_SWEEP, ids=str)
def test_xnnpack_sweep(run, window, pads, shapes):
    rng, kernel = np.random.default_rng([*window, *pads]), unpooling_kernel(run, window, pads)
    for (batch, height, width), channels in itertools.product(shapes, CHANNELS):
        x, index, want = unpooling_data(rng, (batch, channels, height, width), window, pads)
        out = {} if run.way == "reference" else {"out": random_values(rng, want.shape, "uint32")}
        assert_same(kernel(x, index, **out), want)


def with_pixel_stride(rng, shape, stride):
    """A buffer of garbage that ends right after the last pixel, and a view of its pixels."""
    batch, height, width, channels = shape
    buffer = random_values(rng, (batch * height * width - 1) * stride + channels, "uint32")
    return buffer, as_strided(buffer, shape, 4 * np.array([height * width * stride, width * stride, stride, 1]))


def test_xnnpack_pixel_strides_leave_the_gaps_untouched(target):
    words = tw.spec(("N", "H", "W", "C"), "uint32")
    rng, kernel = np.random.default_rng(0), tw.compile(ops.unpool2d, words, words, kernel=3, target=target)
    for channels in CHANNELS:
        x, index, want = unpooling_data(rng, (1, channels, 4, 7), (3, 3))
        _, spaced = with_pixel_stride(rng, x.shape, 2 * channels + 1)
        spaced[...] = x
        assert_same(kernel(spaced, index), want)
        buffer, out = with_pixel_stride(rng, want.shape, 2 * channels + 3)
        gaps = np.arange(buffer.size) % (2 * channels + 3) >= channels
        before = buffer[gaps]
        kernel(x, index, out=out)
        assert_same(out, want)
        assert_same(buffer[gaps], before)


def test_xnnpack_one_kernel_is_set_up_again_with_other_sizes(run):
    rng, kernel = np.random.default_rng(0), unpooling_kernel(run, (5, 3))
    changes = [((3, 4, 4), after) for after in [(5, 4, 4), (3, 9, 4), (3, 7, 4), (3, 4, 9), (3, 4, 7)]]
    for change in [*changes, ((5, 4, 4), (3, 4, 4)), ((3, 5, 4), (3, 4, 5))]:
        buffers = np.empty((2, 24 * max(map(np.prod, change))), np.uint32)
        for batch, height, width in change:
            *data, want = unpooling_data(rng, (batch, 24, height, width), (5, 3))
            views = buffers[:, : data[0].size].reshape(2, *data[0].shape)
            views[...] = data
            assert_same(kernel(*views), want)
    assert kernel(*np.zeros((2, 0, 4, 4, 24), np.uint32)).shape == (0, 20, 12, 24)
    with pytest.raises(tw.Error, match="height"):
        kernel(*np.zeros((2, 1, 0, 4, 24), np.uint32))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    "dtype", ["uint8", *[pytest.param(d, marks=pytest.mark.slow) for d in ("float32", "float16", "int8")]]
)
def test_acl_sweep(run, layout, dtype):
    rng, limit = np.random.default_rng(0), {"float32": 1000, "float16": 100}.get(dtype)
    described = tw.spec(tuple(layout), dtype, **({} if limit else {"scale": 1 / 255, "zero_point": 10}))
    result = tw.infer(compat.acl_upsample, described, data_layout=layout)
    assert (result.scale, result.zero_point) == (described.scale, described.zero_point)
    kernel = run.compiled(compat.acl_upsample, described, data_layout=layout)
    for shape in [(1, 1, 11, 11), (1, 7, 13, 27), (2, 17, 27, 31), (4, 2, 13, 27), (5, 3, 11, 11)]:
        x = rng.uniform(-limit, limit, shape).astype(dtype) if limit else random_values(rng, shape, dtype)
        assert_same(kernel(to_layout(x, layout)), to_layout(x.repeat(2, 2).repeat(2, 3), layout))
