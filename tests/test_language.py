"""The language as a user meets it: the first examples, what operators mean, and what is refused."""

import inspect
import itertools
import operator

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_close, assert_same
from tilewright.dsl.dtypes import DTYPES

RNG = np.random.default_rng(0)
ROW = tw.spec((8,), "float32")


@tw.op
def blur(x):
    x = x.astype("float32")
    h, w = x.shape
    rows = tw.compute((h, w - 2), lambda i, j: (x[i, j] + x[i, j + 1] + x[i, j + 2]) / 3, name="rows")
    return tw.compute((h - 2, w - 2), lambda i, j: (rows[i, j] + rows[i + 1, j] + rows[i + 2, j]) / 3)


@tw.op
def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    tw.require(b.shape[0] == k, "inner sizes differ")
    return tw.compute((m, n), lambda i, j: tw.sum(lambda r: a[i, r] * b[r, j], over=k))


@tw.op
def deconv1d(x, w, *, stride, padding=0):
    (ci, length), (_, co, k) = x.shape, w.shape
    return tw.scatter(
        (co, (length - 1) * stride + k - 2 * padding),
        over=(ci, length, co, k),
        at=lambda i, p, o, t: (o, p * stride + t - padding),
        value=lambda i, p, o, t: x[i, p] * w[i, o, t],
    )


def box_mean(image):
    return np.lib.stride_tricks.sliding_window_view(image, (3, 3)).mean(axis=(2, 3))


def test_blur(run):
    image = RNG.integers(0, 256, (11, 21), dtype=np.uint8)
    assert_close(run(blur, image), box_mean(image))


def test_matmul_of_any_size(run):
    kernel = run.compiled(matmul, tw.spec(("m", "k"), "float32"), tw.spec(("rows", "n"), "float32"))
    for m, k, n in (7, 13, 19), (1, 1, 1), (3, 0, 2), (0, 4, 5):
        a, b = RNG.random((m, k), np.float32), RNG.random((k, n), np.float32)
        assert_close(kernel(a, b), a @ b)
    with pytest.raises(tw.Error, match="inner sizes differ"):
        kernel(np.ones((2, 3), np.float32), np.ones((4, 2), np.float32))


def test_deconv1d_compiled_saved_and_loaded(target, tmp_path):
    weights = np.float32([[[1, 10, 100]]])
    kernel = tw.compile(deconv1d, tw.spec((1, "length"), "float32"), tw.const(weights), stride=2, target=target)
    weights[:] = 0  # the kernel has its own copy
    kernel.save(tmp_path / "deconv.twk")
    x, out = np.float32([[1, 2, 3]]), np.empty((1, 7), np.float32)
    assert tw.load(tmp_path / "deconv.twk")(x, out=out) is out
    assert out.tolist() == kernel(x).tolist() == [[1, 10, 102, 20, 203, 30, 300]]
    assert [spec.shape for spec in kernel.inputs] == [(1, "length")]
    assert kernel.attributes == {"stride": 2, "padding": 0}


def test_infer_and_validate():
    specs = tw.spec((4, 5), "float16"), tw.spec((4, 6, 3), "float16")
    result = tw.infer(deconv1d, *specs, stride=2, padding=1)
    assert (result.shape, result.dtype) == ((6, 9), np.float16)
    assert tw.validate(deconv1d, *specs, out=result, stride=2, padding=1)
    assert "shape" in tw.validate(deconv1d, *specs, out=result, stride=3).reason
    assert not tw.validate(matmul, specs[0], specs[0])


def test_ops_compose_into_one_kernel_with_several_results(run):
    @tw.op
    def both(a, bias=None):
        smooth = blur(matmul(a, a))
        return smooth if bias is None else smooth + bias, tw.argmax(lambda i, j: a[i, j], a.shape)

    a = RNG.random((6, 6), np.float32)
    smooth, position = run(both, a, None)
    assert_close(smooth, box_mean(a @ a))
    assert_same(position, np.int32(a.argmax()))


def test_a_size_that_no_input_gives(target):
    ramp = tw.compile(tw.op(lambda *, n: tw.compute((n,), lambda i: i / 2)), n="N", target=target)
    assert_same(ramp(sizes={"N": 3}), np.float32([0, 0.5, 1]))
    assert_same(ramp(out=np.empty(2, np.float32)), np.float32([0, 0.5]))
    with pytest.raises(tw.Error, match="N"):
        ramp()


def dtype_of(formula, *dtypes):
    op = tw.op(lambda *xs: tw.compute((1,), lambda i: formula(i, *[x[i] for x in xs])))
    return tw.infer(op, *[tw.spec((1,), dtype) for dtype in dtypes]).dtype


def test_promotion_is_numpys_without_unasked_float64():
    for a, b in itertools.product(DTYPES, DTYPES):
        want = np.promote_types(a, b)
        want = np.float32 if want == np.float64 and "float64" not in (a, b) else want
        assert dtype_of(lambda i, x, y: x * y, a, b) == want, (a, b)


@pytest.mark.parametrize(
    ("formula", "given", "want"),
    [
        (lambda i, x: x + 1, "uint8", "uint8"),
        (lambda i, x: x + i, "int16", "int16"),
        (lambda i, x: x * 0.5, "float16", "float16"),
        (lambda i, x: x * 0.5, "int64", "float32"),
        (lambda i, x: x / x, "int32", "float32"),
        (lambda i, x: x + np.float64(1), "float32", "float64"),
        (lambda i, x: tw.sqrt(i), "float64", "float32"),
        (lambda i, x: x < 3, "float32", "bool"),
        (lambda i, x: tw.sum(lambda r: x, 2), "uint8", "int32"),
        (lambda i, x: tw.sum(lambda r: x, 2), "float16", "float16"),
        (lambda i, x: tw.sum(lambda r: x, 2, dtype="float64"), "float32", "float64"),
        (lambda i, x: tw.max(lambda r: x, 2), "int8", "int8"),
        (lambda i, x: tw.argmin(lambda r: x, 2), "float64", "int32"),
    ],
)
def test_literals_indices_and_reductions_have_these_dtypes(formula, given, want):
    assert dtype_of(formula, given) == want


@pytest.mark.parametrize("dtype", [name for name in DTYPES if "int" in name])
def test_integer_operators_match_numpy_at_the_extremes(dtype, run_cpu_first):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, 0, 1, 3, 7, 70, *([-1, -7] if limits.min else [])], dtype)
    a, b = np.repeat(values, len(values)), np.tile(values, len(values))
    operators = [getattr(operator, name) for name in ("add", "mul", "floordiv", "mod", "lshift", "rshift", "lt")]
    results = run_cpu_first(tw.op(lambda a, b: tuple(each(a, b) for each in operators)), a, b)
    with np.errstate(all="ignore"):
        for each, got in zip(operators, results, strict=True):
            assert_same(got, each(a, b))


def test_float_to_integer_saturates(run):
    x = np.float32([np.nan, np.inf, -np.inf, 3e9, -1.9, 255.9, 2**63])
    narrow, signed, wide = run(tw.op(lambda x: (x.astype("uint8"), x.astype("int32"), x.astype("int64"))), x)
    assert narrow.tolist() == [0, 255, 0, 255, 0, 255, 255]
    assert signed.tolist() == [0, 2**31 - 1, -(2**31), 2**31 - 1, -1, 255, 2**31 - 1]
    assert wide.tolist() == [0, 2**63 - 1, -(2**63), 3 * 10**9, -1, 255, 2**63 - 1]


def test_the_first_extreme_or_nan_wins(run):
    @tw.op
    def extremes(x):
        kinds = tw.max, tw.argmax, tw.argmin
        return [tw.compute(x.shape[:1], lambda i, kind=kind: kind(lambda r: x[i, r], x.shape[1])) for kind in kinds]

    greatest, first, least = run(extremes, np.float32([[1, 5, 5, 1], [9, np.nan, np.nan, 0], [-np.inf] * 4]))
    assert_same(greatest, np.float32([5, np.nan, -np.inf]))
    assert (first.tolist(), least.tolist()) == ([1, 1, 0], [0, 1, 0])


def test_a_float16_sum_is_rounded_once(run):
    assert run(tw.op(lambda x: tw.sum(lambda r: x[r], x.shape)), np.ones(4000, np.float16)) == 4000


@tw.op
def place(x, index, *, combine, outside="drop"):
    return tw.scatter((3,), x.shape, lambda r: index[r], lambda r: x[r], combine=combine, init=4, outside=outside)


@pytest.mark.parametrize(
    ("combine", "want"), [("add", [19, 4, 5]), ("max", [9, 4, 4]), ("min", [4, 4, 1]), ("set", [6, 4, 1])]
)
def test_scatter_combines(combine, want, run_cpu_first):
    assert run_cpu_first(place, np.int32([9, 1, 8, 6, 7]), np.int8([0, 2, 3, 0, -1]), combine=combine).tolist() == want


def test_loaded_indices_are_checked_when_the_kernel_runs(run):
    x = np.float32([1, 2, 3])
    with pytest.raises(tw.Error, match="outside"):
        run(place, x, np.int8([0, 3, 1]), combine="add", outside="error")
    gather = tw.op(lambda x, index: tw.compute(index.shape, lambda i: x[index[i]]))
    assert run(gather, x, np.int64([2, 0])).tolist() == [3, 1]
    for wrong in -1, 3, 2**32:
        with pytest.raises(tw.Error, match=r"lies outside x .*test_language.py:\d+"):
            run(gather, x, np.int64([0, wrong]))


def test_a_where_makes_a_read_legal(run):
    shifted = tw.op(lambda x: tw.compute(x.shape, lambda i: tw.where(i > 0, x[i - 1], x.get((i - 1,), default=-1))))
    assert run(shifted, np.int16([5, 6, 7])).tolist() == [-1, 5, 6]


REFUSED = [
    (lambda x: tw.compute(x.shape, lambda i: x[i + 1]), r"x\[i \+ 1\] may read out of bounds.*x\.get"),
    (lambda x: tw.compute(x.shape, lambda i: x[-1]), "out of bounds"),
    (lambda x: tw.compute(x.shape, lambda i: tw.where(i < 7, x[i + 2], 0)), "out of bounds"),
    (lambda x: tw.compute(("n",), lambda i: x[i]), "out of bounds"),
    (lambda x: x if tw.size("n") > 4 else -x, "n >= 5 is known only when the kernel runs.*tw.require"),
    (lambda x: tw.compute(x.shape, lambda i: max(x[i], 0)), "Python cannot branch.*tw.maximum"),
    (lambda x: [x for _ in range(tw.size("n"))], "cannot be a Python int"),
    (lambda x: tw.compute(x.shape, lambda i: x[i, 0]), "has 1 axes, but is read with 2"),
    (lambda x: tw.compute(x.shape, lambda i: x[i / 2]), "must be an integer.*//"),
    (lambda x: x[1:], "one element at a time"),
    (lambda x: tw.compute((2, 3), lambda i: x[i]), "2 extents"),
    (lambda x: tw.compute((x.shape[0] - 9,), lambda i: x[i]), "-1"),
    (lambda x: x.astype("flaot32"), "Did you mean 'float32'"),
    (lambda x: x.astype("uint8") + 300, "300 does not fit uint8"),
    (lambda x: x & 1, "need integers or bool"),
    (lambda x: tw.max(lambda r: x[r], 0), "no terms"),
    (lambda x: tw.require(x.shape[0] == 9, "nine, please"), "nine, please"),
    (lambda x: tw.scatter((8,), 8, lambda r: r, lambda r: x[r], combine="sum"), "Choose from: add, max, min, set"),
    (lambda x: x.shape[3], "IndexError"),
]


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_a_refusal_names_the_cause_and_the_users_line(function, message):
    with pytest.raises(tw.Error, match=message) as error:
        tw.compile(tw.op(function), ROW)
    assert error.value.where == f"{__file__}:{function.__code__.co_firstlineno}"
    assert len(error.value.message) < 260


@pytest.mark.parametrize("name", ["target", "schedule", "precision", "budget", "out", "sizes", "options"])
def test_reserved_parameter_names(name):
    for function in eval(f"lambda {name}: {name}"), eval(f"lambda x, *, {name}=1: x"):
        with pytest.raises(tw.Error, match=f"named '{name}'.*rename") as error:
            tw.op(function)
        assert error.value.where == f"{__file__}:{inspect.currentframe().f_lineno - 1}"


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: tw.compile(deconv1d, ROW, ROW, strides=2), "Did you mean 'stride'"),
        (lambda: tw.compile(matmul, ROW), "missing.*'b'"),
        (lambda: tw.compile(lambda x: x, ROW), "@tw.op"),
        (lambda: tw.compile(blur, "image.png"), "x must be an array"),
        (lambda: tw.compile(tw.op(lambda x: None), ROW), "returns a tensor"),
        (lambda: tw.compile(tw.op(lambda x: x), ROW, target="cuda"), "cuda"),
        (lambda: tw.compile(tw.op(lambda x: x), ROW, precision="fast"), "exact, tf32"),
        (lambda: blur(ROW), "pass it to tw.compile"),
        (lambda: tw.compute((2,), lambda i: i), "inside a function decorated with @tw.op"),
    ],
)
def test_mistakes_around_an_op(action, message):
    with pytest.raises(tw.Error, match=message):
        action()


@pytest.mark.parametrize("init", [lambda s: s[()], lambda s: tw.where(s[()] > 0, 1, 0)])
def test_a_scatter_cannot_start_from_data(init):
    @tw.op
    def spread(x, s):
        return tw.scatter(9, over=8, at=lambda i: i, value=lambda i: x[i], init=init(s))

    assert "`init` of a scatter is a number" in tw.validate(spread, ROW, tw.spec(())).reason


def test_a_scatter_that_adds_into_bool_does_not_wrap(run_cpu_first):
    @tw.op
    def any_of_each(x):
        return tw.scatter(2, over=512, at=lambda i: i // 256, value=lambda i: x[i], dtype="bool")

    assert run_cpu_first(any_of_each, np.float32([1] * 256 + [0.5] + [0] * 255)).tolist() == [True, True]


@pytest.mark.parametrize("name", ["minimum", "floordiv", "mod", "rshift"])
def test_a_narrow_integer_meets_the_whole_of_an_axis_or_a_size(run_cpu_first, name):
    ours, numpys = (getattr(operator, name, None) or getattr(module, name) for module in (tw, np))

    @tw.op
    def meet(x):
        n = x.shape[0]
        return tw.compute(n, lambda i: ours(x[i], i + 1)), tw.compute(n, lambda i: ours(x[i], n))

    x = RNG.integers(0, 256, 258, np.uint8)
    got = run_cpu_first.compiled(meet, tw.spec(("n",), "uint8"))(x)
    for result, other in zip(got, (np.arange(1, 259), np.int64(258)), strict=True):
        assert_same(result, numpys(x, other).astype(np.uint8))


def test_a_float_is_no_size():
    halves = tw.op(lambda x: tw.compute(tw.where(True, 2.5, 1.0), lambda i: x[i]))
    assert "a size is a whole number" in tw.validate(halves, ROW).reason


def test_a_constant_does_not_lose_its_mask():
    with pytest.raises(tw.Error, match="masked array"):
        tw.const(np.ma.array([1.0, 2.0], mask=[1, 0]))
