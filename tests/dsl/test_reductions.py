"""`tw.reduce`, and reductions whose extents depend on outer axes or on data."""

import numpy as np
import pytest

import tilewright as tw
from tests.dsl.test_scans import slopes, values


@tw.op
def extremes(x):
    def row(i):
        return tw.reduce(
            lambda r: (x[i, r], x[i, r]),
            x.shape[1],
            combine=lambda a, b: (tw.minimum(a[0], b[0]), tw.maximum(a[1], b[1])),
            init=(np.inf, -np.inf),
        )

    return tw.compute(x.shape[:1], row)


@tw.op
def log_sum_exp(x, temperature):
    def row(i):
        def combine(a, b):
            top = tw.maximum(a[0], b[0])
            return top, a[1] * tw.exp((a[0] - top) / temperature[i]) + b[1] * tw.exp((b[0] - top) / temperature[i])

        top, total = tw.reduce(lambda r: (x[i, r], 1), x.shape[1], combine=combine, init=(-1e30, 0))
        return top / temperature[i] + tw.log(total)

    return tw.compute(x.shape[:1], row)


@tw.op
def sparse_product(v, column, start, x):
    def row(i):
        return tw.sum(lambda r: v[start[i] + r] * x[column[start[i] + r]], over=start[i + 1] - start[i])

    return tw.compute(start.shape[0] - 1, row)


@tw.op
def triangle(a, x):
    return tw.compute(x.shape, lambda i: tw.sum(lambda j: a[i, j] * x[j], i + 1))


def test_a_tuple_of_totals_takes_one_pass(target):
    x = values(7, 1003)
    kernel = tw.compile(extremes, tw.spec(("m", "n")), target=target)
    np.testing.assert_array_equal(kernel(x), (x.min(1), x.max(1)))
    np.testing.assert_array_equal(extremes.reference(x), (x.min(1), x.max(1)))
    assert kernel.source("axes").count("reads: x") == 1


def test_a_combiner_may_use_values_from_outside(target):
    x, temperature = values(5, 777), np.float32([1, 2, 3, 4, 0.5])
    want = np.log(np.exp(x.astype(float) / temperature[:, None]).sum(1))
    np.testing.assert_allclose(log_sum_exp(x, temperature, target=target), want, rtol=1e-5)
    np.testing.assert_allclose(log_sum_exp.reference(x, temperature), want, rtol=1e-5)


def test_the_gradient_of_any_combiner():
    spread = tw.op(lambda x: extremes(x)[1] - extremes(x)[0])
    x, temperature, dy = values(2, 5, dtype="float64"), np.float64([1, 2]), np.float64([1, -2])
    for op, tensors in (spread, [x]), (log_sum_exp, [x, temperature]):
        for got, want in zip(tw.grad(op)(*tensors, dy), slopes(op, tensors, dy), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"combine": lambda a, b: a + b, "init": (0, 0)}, "a tuple of 2, but `term` gives one"),
        ({"combine": lambda a, b: (a, b), "init": 0}, "one value, but `combine` gives a tuple"),
        ({"combine": "add", "init": 0}, "`combine` is a function"),
        ({"combine": lambda a, b: tw.checked(a, b > 0, "no"), "init": 0}, "cannot check its totals"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(tw.Error, match=message):
        tw.infer(tw.op(lambda x: tw.reduce(lambda r: x[r], x.shape, **options)), tw.spec(4))


START = np.int64([0, 3, 3, 1, 500, 501])  # the third row has a negative extent
COLUMN = np.random.default_rng(0).integers(0, 9, 501, "int32")


def dense(v):
    matrix = np.zeros((5, 9))
    for i, (first, end) in enumerate(zip(START, START[1:], strict=False)):
        np.add.at(matrix[i], COLUMN[first:end], v[first:end])
    return matrix


def test_extents_that_are_loaded(target):
    v, x, dy = values(501), values(9), values(5)
    specs = tw.spec("k"), tw.spec("k", "int32"), tw.spec("rows", "int64"), tw.spec("n")
    kernel = tw.compile(sparse_product, *specs, target=target)
    for run in kernel, sparse_product.reference:
        np.testing.assert_allclose(run(v, COLUMN, START, x), dense(v) @ x, atol=1e-4)
        for beyond in 502, 2**62:
            with pytest.raises(tw.Error, match="lies outside"):
                run(v, COLUMN, np.int64([0, 3, beyond]), x)
    (dx,) = tw.grad(sparse_product, wrt="x")(v, COLUMN, START, x, dy, target=target)
    np.testing.assert_allclose(dx, dy @ dense(v), atol=1e-4)


def test_extents_that_depend_on_an_axis(target):
    a, x = values(37, 37), values(37)
    kernel = tw.compile(triangle, tw.spec(("n", "n")), tw.spec("n"), target=target)
    np.testing.assert_allclose(kernel(a, x), np.tril(a) @ x, atol=1e-5)
    np.testing.assert_allclose(tw.grad(triangle).reference(a, x, x)[1], x @ np.tril(a), atol=1e-5)


def test_positions_count_within_the_actual_extents():
    best = tw.op(lambda x, n: tw.compute(n.shape, lambda i: tw.argmax(lambda a, b: x[a, b], (2, n[i]))))
    x, n = np.float32([[1, 2, 9], [3, 0, 0]]), np.int32([0, 1, 2, 3])
    assert best(x, n).tolist() == best.reference(x, n).tolist() == [-1, 1, 2, 2]
