"""Gradients against finite differences, and what they do at ties, corners and bad arguments."""

import numpy as np
import pytest

import tilewright as tw
from tests.dsl.samples import deconv1d
from tests.running import assert_close, assert_same
from tilewright import ops


@tw.op
def every_function(a, b):
    size = abs(a) + 0.5
    smooth = tw.sqrt(size) * tw.log(size) + tw.exp(-a) / size - tw.tanh(b) * tw.erf(a) + tw.sin(a) * tw.cos(b)
    return smooth + size**b + a**3 + tw.maximum(a, b) * tw.minimum(a, -b) + tw.floor(a) * b + (3 * a) % size + a // size


@tw.op
def nested_reductions(x, w):
    def row(i):
        top = tw.max(lambda j: tw.sum(lambda k: x[i, k] * w[k, j], over=4) ** 2, over=5)
        least = tw.min(lambda k: x[i, k], over=4, where=lambda k: k != i)
        return tw.where(i > 0, top * tw.sum(lambda k: x[i - 1, k], over=4), top) + least * tw.prod(lambda k: x[i, k], 4)

    return tw.compute(3, row)


@tw.op
def stencil(x):
    return tw.compute((5, 5), lambda i, j: x.get((i - 1, j)) * x[j, i] + x[i, i] * x[0, (2 * j) % 5] + x[i // 2, 4 - j])


@tw.op
def lookup(table, index):
    return tw.compute((index.shape[0], table.shape[1]), lambda i, j: table[index[i], j] * table.get((index[i] + 1, j)))


@tw.op
def segments(x, index, *, combine):
    return tw.scatter(4, over=x.shape, at=lambda i: index[i], value=lambda i: x[i] * 2, combine=combine, init=0.25)


@tw.op
def several_results(x, y=None):
    peak = tw.compute(x.shape[:1], lambda i: tw.argmax(lambda j: x[i, j], over=x.shape[1]))
    picked = tw.compute(peak.shape, lambda i: x[i, peak[i]])
    return picked, peak, x if y is None else x * y, tw.sum(lambda i: picked[i] ** 2, over=picked.shape)


@tw.op
def decoder(x, skip, w):
    return ops.conv2d(ops.concat(ops.upsample2d(x, scale=2), skip, axis=1), w, padding=1, activation="elu")


@tw.op
def pool_and_unpool(x):
    return ops.max_unpool2d(*ops.max_pool2d(x, kernel=2, stride=1, return_indices=True), kernel=2, stride=1)


@tw.op
def uses_a_gradient(x, dy):
    square = ops.multiply(x, x)
    (slope,) = tw.grad(ops.multiply, wrt="a")(square, square, dy)
    return slope * tw.grad(ops.tanh)(x, dy)[0]


IMAGE, INDEX = (2, 4, 5, 6), np.int32([2, 0, 2, 1, 0, 2])
WINDOW = {"kernel": 3, "stride": 2, "padding": 1}
CASES = {
    "user scatter": (deconv1d, [(3, 5), (3, 2, 4)], {"stride": 2, "padding": 1}),
    "deconv2d": (
        ops.deconv2d,
        [IMAGE, (4, 3, 3, 2), (3,)],
        {"stride": (2, 3), "padding": 1, "activation": "leaky_relu"},
    ),
    "max_pool2d": (ops.max_pool2d, [IMAGE], {**WINDOW, "return_indices": True}),
    "lookup": (lookup, [(3, 4), INDEX], {}),
    "functions": (every_function, [(3, 4), (4,)], {}),
    "nested reductions": (nested_reductions, [(3, 4), (4, 5)], {}),
    "stencil": (stencil, [(5, 5)], {}),
    **{f"scatter {how}": (segments, [(6,), INDEX], {"combine": how}) for how in ("add", "max", "min", "set")},
    "several results": (several_results, [(3, 4)], {}),
    "several results and tensors": (several_results, [(3, 4), (3, 1)], {}),
    "grouped deconv2d": (ops.deconv2d, [(1, 3, 4, 4), (4, 3, 2, 2)], {"groups": 2, "dilation": 2, "layout": "NHWC"}),
    "blocked deconv2d": (ops.deconv2d, [(1, 3, 2, 3, 4), (5, 3, 2, 2), (3,)], {"stride": 2, "layout": "NHWCD4"}),
    "conv2d": (ops.conv2d, [IMAGE, (6, 2, 3, 3), (6,)], {"stride": 2, "padding": 1, "groups": 2, "activation": "relu"}),
    "blocked conv2d": (ops.conv2d, [(1, 3, 2, 3, 4), (3, 5, 2, 2)], {"activation": "sigmoid", "layout": "NHWCD4"}),
    "avg_pool2d": (ops.avg_pool2d, [IMAGE], {**WINDOW, "ceil_mode": True, "count_include_pad": False}),
    "avg_pool2d_backward": (ops.avg_pool2d_backward, [(1, 2, 3, 3)], {**WINDOW, "input_size": (5, 6)}),
    "unpooling": (pool_and_unpool, [IMAGE], {}),
    "argmax_pool2d": (ops.argmax_pool2d, [IMAGE], {"kernel": 2, "padding": 1}),
    "images2neibs": (ops.images2neibs, [IMAGE], WINDOW),
    "nearest": (ops.upsample2d, [IMAGE], {"scale": (2, 1.5)}),
    "bilinear": (ops.upsample2d, [IMAGE], {"scale": 2, "mode": "bilinear"}),
    "aligned bilinear": (ops.upsample2d, [IMAGE], {"size": (7, 4), "mode": "bilinear", "align_corners": True}),
    "pixel_shuffle": (ops.pixel_shuffle, [IMAGE], {"scale": 2}),
    "matmul": (ops.matmul, [(2, 1, 3, 4), (3, 4, 5)], {}),
    "softmax": (ops.softmax, [(3, 4, 2)], {"axis": 1}),
    "layer_norm": (ops.layer_norm, [(3, 4, 2), (4, 2), (4, 2)], {}),
    "concat": (ops.concat, [(2, 3), (2, 1), (2, 2)], {"axis": 1}),
    "pad": (ops.pad, [(3, 4)], {"padding": 2, "mode": "reflect"}),
    "reshape": (ops.reshape, [(2, 6)], {"shape": (3, -1)}),
    "transpose": (ops.transpose, [(2, 3, 4)], {"axes": (1, 2, 0)}),
    "gelu": (ops.gelu, [(9,)], {}),
    "composed": (decoder, [(1, 2, 2, 3), (1, 1, 4, 6), (2, 3, 3, 3)], {}),
    "gradient inside an op": (uses_a_gradient, [(5,), (5,)], {}),
    "second order": (tw.grad(ops.conv2d), [(1, 2, 4, 4), (3, 2, 2, 2), (1, 3, 3, 3)], {"activation": "tanh"}),
}


def float_results(results):
    return [y for y in (results if isinstance(results, tuple) else (results,)) if y.dtype.kind == "f"]


@pytest.mark.parametrize(
    ("run", "name"),
    [
        pytest.param(way, name, marks=[pytest.mark.slow] if position >= quick else [])
        for way, quick in (("reference", len(CASES)), ("cpu", 4), ("opencl", 1))
        for position, name in enumerate(CASES)
    ],
    indirect=["run"],
)
def test_gradients_agree_with_finite_differences(run, name):
    op, shapes, attributes = CASES[name]
    rng = np.random.default_rng(1)
    tensors = [rng.standard_normal(shape) if isinstance(shape, tuple) else shape for shape in shapes]
    weights = [rng.standard_normal(y.shape) for y in float_results(op.reference(*tensors, **attributes))]
    gradients = run(tw.grad(op), *tensors, *map(np.asarray, weights), **attributes)
    floats = [position for position, x in enumerate(tensors) if x.dtype.kind == "f"]

    def loss(position, step):
        moved = [x + step if own == position else x for own, x in enumerate(tensors)]
        results = float_results(op.reference(*moved, **attributes))
        return sum((y * weight).sum() for y, weight in zip(results, weights, strict=True))

    for position, gradient in zip(floats, gradients, strict=True):
        assert (gradient.shape, gradient.dtype) == (tensors[position].shape, np.float64)
        for _ in range(2):
            direction = rng.standard_normal(gradient.shape)
            slope = (loss(position, 1e-7 * direction) - loss(position, -1e-7 * direction)) / 2e-7
            assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-5, abs=1e-6)


def f32(values):
    return np.array(values, np.float32)


def test_the_first_maximum_takes_the_whole_gradient_and_padding_takes_none(run_cpu_first):
    x = f32([[[[-np.inf, 3, 3, 1, np.nan, np.nan]]]])
    (dx,) = run_cpu_first(tw.grad(ops.max_pool2d), x, f32([[[[1, 2, 3, 4]]]]), kernel=(1, 2), padding=(0, 1))
    assert_same(dx, f32([[[[1, 2, 0, 0, 3, 4]]]]))


def test_a_branch_that_is_not_taken_adds_no_nan(run_cpu_first):
    root = tw.op(lambda x: tw.compute(x.shape, lambda i: tw.where(x[i] > 0, tw.sqrt(x[i]), x[i])))
    assert_close(run_cpu_first(tw.grad(root), f32([-1, 0, 4]), f32([1, 1, 1]))[0], [1, 1, 0.25])


def test_activations_at_corners_and_extremes():
    x, dy = f32([-200, 0, 6, 200]), f32([1, 1, 1, 1])
    assert_same(tw.grad(ops.relu).reference(x, dy)[0], f32([0, 0, 1, 1]))
    assert_same(tw.grad(ops.relux).reference(x, dy)[0], f32([0, 0, 0, 0]))
    assert_close(tw.grad(ops.sigmoid).reference(x, dy)[0], [0, 0.25, 0.002466509, 0])
    assert_close(tw.grad(ops.elu).reference(x, dy)[0], [0, 1, 1, 1])


def test_products_with_zeros():
    rows = tw.op(lambda x: tw.compute(3, lambda i: tw.prod(lambda j: x[i, j], over=3)))
    (dx,) = tw.grad(rows).reference(f32([[2, 3, 4], [2, 0, 4], [0, 0, 4]]), f32([1, 1, 1]))
    assert_same(dx, f32([[12, 8, 6], [0, 8, 0], [0, 0, 0]]))


def test_float16_gradients_are_added_up_in_float32():
    (db,) = tw.grad(ops.add, wrt="b").reference(*[np.ones(size, np.float16) for size in (3000, 1, 3000)])
    assert_same(db, np.float16([3000]))


def test_wrt_orders_the_results_and_unused_tensors_get_zeros():
    first = tw.op(lambda a, b: a * 2)
    db, da = tw.grad(first, wrt=("b", "a")).reference(f32([1]), f32([1, 1]), dy=f32([5]))
    assert (da.tolist(), db.tolist()) == ([10], [0, 0])


def test_one_gradient_kernel_serves_every_size(run_cpu_first):
    w, rng = f32(np.arange(24).reshape(3, 2, 4)), np.random.default_rng(0)
    specs = tw.spec((3, "length")), tw.const(w), tw.spec((2, "result"))
    kernel = run_cpu_first.compiled(tw.grad(deconv1d), *specs, stride=2)
    for length in (1, 6):
        x, dy = f32(rng.integers(0, 5, (3, length))), f32(rng.integers(0, 5, (2, 2 * length + 2)))
        for got, want in zip(kernel(x, dy), tw.grad(deconv1d).reference(x, w, dy, stride=2), strict=True):
            assert_same(got, want)
    with pytest.raises(tw.Error, match="dy has shape"):
        kernel(x, dy[:, 1:])


def test_a_bad_index_fails_the_gradient_too(run_cpu_first):
    with pytest.raises(tw.Error, match="outside table"):
        run_cpu_first(tw.grad(lookup), f32([[1], [2]]), np.int32([2]), f32([[1]]))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x: tw.grad(ops.matmul, wrt="c"), "wrt names 'c'"),
        (lambda x: tw.grad(ops.matmul, wrt=0), "wrt is the name"),
        (lambda x: tw.grad(np.matmul), "expected an op"),
        (lambda x: tw.grad(ops.matmul).reference(x, x), "one gradient per float result"),
        (lambda x: tw.grad(ops.matmul).reference(x, x, x[:1]), r"dy has shape \(1, 2\)"),
        (lambda x: tw.grad(ops.matmul).reference(x, x[:1], x), "inner sizes"),
        (lambda x: tw.grad(ops.softmax).reference(x, x, axes=1), "no parameter 'axes'"),
        (lambda x: tw.grad(ops.layer_norm, wrt="bias").reference(x, x), "wrt names 'bias'"),
        (lambda x: tw.grad(lookup, wrt="index").reference(x, INDEX[:2], x), "tensor of floats"),
        (lambda x: tw.grad(tw.op(lambda a: a > 0)).reference(x, x), "no float result"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(tw.Error, match=message):
        attempt(np.ones((2, 2), np.float32))


def test_a_tensor_without_axes_in_the_other_branch_of_a_reduction():
    @tw.op
    def sums_or(x, fallback):
        return tw.compute(3, lambda i: tw.where(i < 1, tw.sum(lambda r: x[r], over=2), fallback[()]))

    dx, dfallback = tw.grad(sums_or).reference(np.float32([1, 2]), np.float32(5), np.float32([1, 10, 100]))
    assert (dx.tolist(), dfallback.tolist()) == ([1, 1], 110)


def test_a_tensor_that_also_arrives_through_a_closure_is_held_fixed_there():
    @tw.op
    def outer(x, dy):
        return tw.grad(tw.op(lambda a: a * x))(x, dy=dy)[0]

    assert outer.reference(np.float32([3, 4]), np.float32([1, 10])).tolist() == [3, 40]
