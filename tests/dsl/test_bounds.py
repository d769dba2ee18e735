"""The formulas of the bound analysis. `tests/fuzz/test_indices.py` holds random ones to brute force."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.dsl import bounds, formulas
from tilewright.dsl.conditions import is_zero, non_negative
from tilewright.dsl.expr import Axis
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import ZERO, as_index, fresh_var, size_var, substitute_index

OUTER, INNER = fresh_var("outer"), fresh_var("inner")
N, M = size_var("n"), size_var("m")


def test_a_span_is_in_terms_of_sizes_and_outer_loops():
    region = bounds.span(N.index * OUTER.index - 2 * INNER.index, {INNER: M.index}, Facts())
    assert region == (N.index * OUTER.index - 2 * M.index + 2, N.index * OUTER.index)


def test_the_counters_cancel_from_an_extent():
    facts = Facts().over([Axis(OUTER, M.index)])
    region = bounds.span((N.index * OUTER.index + INNER.index) // 2, {INNER: N.index}, facts)
    most = bounds.largest_extent(region, facts)
    assert most.variables == {N}
    for n in range(1, 9):
        needed = max(len({(n * outer + inner) // 2 for inner in range(n)}) for outer in range(4))
        assert needed <= substitute_index(most, {N: as_index(n)}).constant <= needed + 1


@pytest.mark.parametrize("step", [-3, -1, 1, 4])
def test_the_range_in_which_a_condition_holds(step):
    ends = bounds.where_holds(non_negative(step * INNER.index + N.index - 7), INNER)
    for n in range(15):
        start, stop = (end and substitute_index(end, {N: as_index(n)}).constant for end in ends)
        found = range(-20 if start is None else start, 20 if stop is None else stop)
        assert list(found) == [inner for inner in range(-20, 20) if step * inner + n - 7 >= 0]


def test_a_remainder_gives_no_range():
    assert bounds.where_holds(is_zero((INNER.index + N.index) % 2), INNER) is None


def test_a_wrong_formula_is_not_used(monkeypatch):
    monkeypatch.setattr(bounds, "_proved_ends", bounds._proved_ends.__wrapped__)
    assert bounds.span(INNER.index, {INNER: N.index}, Facts()) == (ZERO, N.index - 1)
    monkeypatch.setattr(formulas, "ends", lambda index, extents: (ZERO, ZERO))
    assert bounds.span(INNER.index, {INNER: N.index}, Facts()) is None


def test_a_kernel_shows_its_bounds():
    @tw.op
    def halve(x):
        squares = tw.compute(x.shape, lambda y, i: x[y, i] * x[y, i], name="squares")
        return tw.compute((32, x.shape[1]), lambda y, i: squares[2 * y, i] + squares[2 * y + 2, i], name="out")

    schedule = tw.Schedule().split("y", 4).stage("squares").compute_at("out.y_outer")
    text = tw.compile(halve, tw.spec((66, "w")), schedule=schedule).source("bounds")
    assert "region: [8 * y_outer .. 8 * y_outer + 8, 0 .. w - 1]" in text
    assert "storage: 36 * w bytes" in text


@tw.op
def grouped(q, k, *, checked=True, shift=0):
    if checked:
        tw.require(q.shape[0] % k.shape[0] == 0, "heads come in groups")
    return tw.compute(q.shape, lambda a: q[a] + k[a // (q.shape[0] // k.shape[0]) + shift])


@tw.op
def coarse(x, *, checked=True, shift=0):
    if checked:
        tw.require(x.shape[0] % 8 == 0, "a multiple of 8")
    grid = tw.compute(x.shape[0] // 8 + 1, lambda i: i * 1.0)
    return tw.compute(x.shape, lambda j: grid[j // 8 + 1 + shift] + x[j])


def test_reads_that_are_inside_because_sizes_divide():
    kernel = tw.compile(grouped, tw.spec(("h",)), tw.spec(("g",)))
    assert kernel(np.zeros(6, "float32"), np.float32([1, 2])).tolist() == [1, 1, 1, 2, 2, 2]
    assert tw.compile(coarse, tw.spec(("w",)))(np.zeros(16, "float32")).tolist() == [1] * 8 + [2] * 8


@pytest.mark.parametrize("change", [{"checked": False}, {"shift": 1}])
@pytest.mark.parametrize(("op", "sizes"), [(grouped, "hg"), (coarse, "w")])
def test_their_neighbours_are_refused(op, sizes, change):
    with pytest.raises(tw.Error, match="out of bounds"):
        tw.compile(op, *[tw.spec((size,)) for size in sizes], **change)
