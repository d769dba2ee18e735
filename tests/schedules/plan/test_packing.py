"""What a pack refuses to copy."""

import numpy as np
import pytest

import tilewright as tw


def test_nothing_is_copied_along_an_axis_whose_length_is_loaded():
    @tw.op
    def ragged(x, lengths):
        return tw.compute((4,), lambda i: tw.sum(lambda k: x.get((k,), 0), lengths[i]))

    with pytest.raises(tw.Error, match="length depends on data"):
        tw.compile(ragged, tw.spec((9,)), tw.spec((4,), "int32"), schedule=tw.Schedule().pack("x", layout=["k"]))


def test_a_length_is_not_copied_inside_the_loop_that_it_ends():
    @tw.op
    def counts(lengths):
        return tw.compute((4,), lambda i: tw.sum(lambda k: k, lengths[i]))

    lengths = np.int32([0, 3, 1, 5])
    assert tw.compile(counts, lengths, schedule=tw.Schedule().pack("lengths", at="i"))(lengths).tolist() == [
        0,
        3,
        0,
        10,
    ]
    with pytest.raises(tw.Error, match="also reads it outside that loop"):
        tw.compile(counts, lengths, schedule=tw.Schedule().pack("lengths", at="k"))


@pytest.mark.parametrize("constant", [False, True])
def test_a_product_whose_depth_is_loaded_has_a_default_schedule(constant):
    @tw.op
    def product(x, w, depth):
        return tw.compute((64, 64), lambda i, j: tw.sum(lambda k: x.get((i, k), 0) * w.get((j, k), 0), depth[0]))

    x, w = np.random.default_rng(0).integers(-3, 4, (2, 64, 64)).astype(np.float32)
    depth = np.int32([37])
    kernel = tw.compile(product, x, tw.const(w) if constant else w, depth)
    assert "vectorize" in kernel.source("schedule")
    np.testing.assert_array_equal(kernel(x, depth) if constant else kernel(x, w, depth), x[:, :37] @ w[:, :37].T)
