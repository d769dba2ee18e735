"""Slices, transposes and reshapes of whole tensors, against NumPy."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.dsl.shorthand import REFERENCE, assert_as_numpy, assert_refused
from tests.running import assert_same

X = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
ENDS = [None, 0, 2, -1, -3, 10**30, -(10**30)]


@pytest.mark.parametrize("step", [None, 3, -1, -2, 10**30])
def test_one_kernel_slices_every_length(step):
    slices = [slice(start, stop, step) for start, stop in itertools.product(ENDS, ENDS)]
    op = tw.op(lambda x: [x[each] for each in slices])
    kernel = REFERENCE.compiled(op, tw.spec(("n",)))
    for length in 0, 1, 2, 3, 7:
        x = np.arange(length, dtype=np.float32)
        want = [x[each].tolist() for each in slices]
        assert [y.tolist() for y in kernel(x)] == [y.tolist() for y in op.reference(x)] == want


@pytest.mark.parametrize(
    "key",
    [0, -1, np.int64(-2), (), ..., None, (1, -2), np.s_[:, -1], np.s_[..., None, 2], np.s_[None, 1:, None, ..., ::-2],
     np.s_[-1, -1, -1, ...], np.s_[1, 2, 3, None], np.s_[3:1], np.s_[np.int8(1) : np.uint64(3), :, :: np.int32(2)]],
    ids=str,
)  # fmt: skip
def test_basic_indexing(key):
    assert_as_numpy(lambda x: x[key], X)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x[: x.shape[0] // 2, x.shape[1] - 2 :, -(x.shape[2] // 2) :],
        lambda x: x[x.shape[0] - 1, : x.shape[0] - 5, x.shape[0] - 6],
        lambda x: x[1:] - x[:-1],
        lambda x: x[2:] + x[1:-1] + x[:-2],
        lambda x: x[..., ::2] * x[..., 1::2],
        lambda x: x[1][2:][0][3, ...] + x[0],
        lambda x: (x > 9)[::-1],
        lambda x: (x.T, x.mT, x[0, 0].T, x.transpose(), x.transpose(None)),
        lambda x: (x.transpose(1, 2, 0), x.transpose((-1, 0, 1)), x.transpose([0, 1, 2]), x[0, 0].transpose(0)),
        lambda x: (x.reshape(-1), x.reshape(20, 6), x.reshape((6, -1, 4)), x.reshape([1, 120, 1]), x.reshape(2, 2, -1)),
        lambda x: x.reshape(x.shape[0], -1),
        lambda x: x.reshape(*x.shape[:2], 2, -1).transpose(0, 2, 1, 3).reshape(-1, x.shape[1], 3),
        lambda x: x.reshape(x.shape[::-1]),
        lambda x: (
            x[:1, :1, :1].reshape(()),
            x[0, 0, 0, ...].reshape(1, -1),
            x[:0].reshape(3, 0),
            x[:0].reshape(-1, 7),
        ),
    ],
)
def test_formulas(formula):
    assert_as_numpy(formula, X)


def test_kernels(run_cpu_first):
    def formula(x):
        return x[1:, ::-2, None, -1], (x[..., 1:] - x[..., :-1]).T, x.mT.reshape(x.shape[1], -1)

    assert_as_numpy(formula, X, run=run_cpu_first)


def test_a_symbolic_reshape_has_a_plain_shape_and_takes_an_empty_batch():
    heads = tw.op(lambda x: x.reshape(x.shape[0], x.shape[1], 4, -1))
    assert tw.infer(heads, tw.spec(("b", "t", 12))).shape == ("b", "t", 4, 3)
    assert REFERENCE.compiled(heads, tw.spec(("b", "t", 12)))(np.zeros((0, 2, 12), np.float32)).shape == (0, 2, 4, 3)


def test_what_depends_on_symbolic_sizes_is_checked_on_each_call():
    for formula, message in (lambda x: x[-5], "index -5 lies outside"), (lambda x: x.reshape(7, -1), "cannot take"):
        with pytest.raises(tw.Error, match=message):
            REFERENCE.compiled(tw.op(formula), tw.spec(("a", "b", "c")))(X)


def test_a_loaded_index_picks_a_row_and_is_checked(run_cpu_first):
    row = tw.op(lambda x, at: x[at[0], ::2])
    assert_same(run_cpu_first(row, X, np.int32([2])), X[2, ::2])
    with pytest.raises(tw.Error, match="outside x"):
        run_cpu_first(row, X, np.int32([4]))


def test_the_gradient_goes_back_where_the_elements_came_from():
    def formula(x):
        return x[1:, ::-2].T.reshape(-1, 2)

    dy = formula(X) + 1
    want = np.where(np.isin(X, formula(X)), X + 1, 0)
    for described in X, tw.spec(("a", 5, 6)):
        kernel = REFERENCE.compiled(tw.grad(tw.op(formula)), described, dy)
        assert_same(kernel(X, dy)[0], want)


def test_scales_follow_their_axis():
    per_channel = tw.spec((2, 3), "int8", scale=[1, 2, 3], zero_point=4, axis=1)
    moved = tw.infer(tw.op(lambda x: x[None, 1:].T), per_channel)
    assert (moved.scale, moved.zero_point, moved.axis) == ((1, 2, 3), 4, 0)
    assert tw.infer(tw.op(lambda x: x.reshape(-1)[::2]), tw.spec((2, 3), "int8", scale=0.5)).scale == 0.5
    with pytest.raises(tw.Error, match="axis 1 must stay whole"):
        tw.infer(tw.op(lambda x: x[:, ::-1]), per_channel)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x[-1, 0], "may read out of bounds"),
        (lambda x: x[4], "index 4 lies outside x"),
        (lambda x: x[:, -7], "index -7 lies outside x"),
        (lambda x: x[:, :, :], "has 2 axes, but is read with 3"),
        (lambda x: x[..., 0, ...], "only one ..."),
        (lambda x: x[::0], "cannot be 0"),
        (lambda x: x[:: tw.size("k")], "step of a slice is a fixed"),
        (lambda x: x[::1.5], "step of a slice is a fixed"),
        (lambda x: x[0.5:], "whole numbers or sizes"),
        (lambda x: x[: x[0, 0].astype("int32")], "whole numbers or sizes"),
        (lambda x: x[1.0], "must be an integer"),
        (lambda x: x[True], "must be an integer"),
        (lambda x: x["a"], "expected a number"),
        (lambda x: x[x > 0], "cannot be indexed by an array"),
        (lambda x: x[:, [0, 1]], "cannot be indexed by an array"),
        (lambda x: x[[0]], "is read with 1"),
        (lambda x: x.get((0, slice(2))), "one element at a time"),
        (lambda x: tw.compute(4, lambda i: x[i].sum()), "inside a lambda"),
        (lambda x: x[(None,) * 15], "limit of 16"),
        (lambda x: x.transpose(0), "each of its 2 axes"),
        (lambda x: x.transpose(0, -2), "twice"),
        (lambda x: x.transpose(0, 2), "no axis 2"),
        (lambda x: x[0].mT, "last two axes"),
        (lambda x: x.reshape(5, 5), r"cannot take the shape \(5, 5\)"),
        (lambda x: x.reshape(5, -1), "cannot take"),
        (lambda x: x.reshape(0, -1), "cannot take"),
        (lambda x: x.reshape(-1, -1), "only one size"),
        (lambda x: x.reshape(-2, 12), "between 0 and"),
        (lambda x: x.reshape(2.0, 12), "whole number"),
    ],
)
def test_mistakes_are_named(formula, message):
    assert_refused(formula, [(4, 6)], message)
