"""Splits, their tails and threads, against guard pages."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.fuzz.arrays import Guarded
from tests.running import assert_same

TAILS = ["guard", "shift", "peel", "pad"]


def run_guarded(op, *arrays, **options):
    kernel = tw.compile(op, *arrays, **options)
    out = Guarded(kernel.outputs[0].shape, kernel.outputs[0].dtype)
    kernel(*[Guarded.holding(array).array for array in arrays], out=out.array)
    return out.take()


@tw.op
def window_sum(x):
    return tw.compute((x.shape[0] - 1,), lambda i: tw.sum(lambda t: x[i + t], 2))


@pytest.mark.parametrize(("first", "second", "by"), list(itertools.product(TAILS, TAILS, (3, 8))))
def test_a_split_of_a_split_keeps_both_tails(first, second, by):
    schedule = tw.Schedule().split("i", 4, tail=first).split("i_inner", by, into=("a", "b"), tail=second).vectorize("b")
    got = run_guarded(window_sum, np.arange(14, dtype=np.float32), schedule=schedule)
    assert_same(got, np.float32(2 * np.arange(13) + 1))


@tw.op
def pointwise_deconv(x, w):
    return tw.scatter((x.shape[1],), x.shape, lambda c, p: p, lambda c, p: x[c, p] * w[c])


@pytest.mark.parametrize(("channels", "width"), list(itertools.product(["guard", "peel", "pad"], TAILS)))
@pytest.mark.parametrize("order", [("p_outer", "c_outer"), ("c_outer", "p_outer")])
def test_a_tail_never_counts_a_term_twice(channels, width, order):
    schedule = tw.Schedule().split("c", 4, tail=channels).split("p", 4, tail=width).reorder(order).vectorize("p_inner")
    got = run_guarded(pointwise_deconv, np.ones((5, 7), np.float32), np.ones(5, np.float32), schedule=schedule)
    assert_same(got, np.full(7, 5, np.float32))


def test_the_tail_of_a_reduction_cannot_be_shifted():
    with pytest.raises(tw.Error, match="counted twice"):
        pointwise_deconv(np.ones((5, 7)), np.ones(5), schedule=tw.Schedule().split("c", 4, tail="shift"))


@tw.op
def doubled(x):
    return tw.compute((2 * x.shape[0],), lambda i: x[i // 2])


@pytest.mark.parametrize("tail", TAILS)
def test_an_extent_below_the_vector_width(tail):
    schedule = tw.Schedule().split("i", 8, tail=tail).vectorize("i_inner")
    any_size = tw.compile(doubled, tw.spec(("n",), "float32"), schedule=schedule)
    for x in np.float32([4]), np.float32([4, 5, 6]):
        assert_same(run_guarded(doubled, x, schedule=schedule), x.repeat(2))
        out = Guarded((2 * len(x),), "float32")
        any_size(Guarded.holding(x).array, out=out.array)
        assert_same(out.take(), x.repeat(2))


@tw.op
def window_sum_backward(dy, starts=None):
    def at(window, tap):
        return (window if starts is None else starts[window]) + tap

    return tw.scatter((dy.shape[0] + 2,), (dy.shape[0], 3), at, lambda window, tap: dy[window])


def test_threads_over_overlapping_windows_are_right_or_refused(target):
    dy, schedule = np.ones(4096, np.float32), tw.Schedule().parallel("window")
    kernel = tw.compile(window_sum_backward, dy, schedule=schedule, target=target)  # as a gather, nothing overlaps
    for _ in range(50):
        assert_same(kernel(dy), np.float32([1, 2, *[3] * 4094, 2, 1]))
    with pytest.raises(tw.Error, match="would race"):
        tw.compile(window_sum_backward, dy, np.arange(4096), schedule=schedule, target=target)
