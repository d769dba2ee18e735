import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_close, assert_same

RANDOM = np.random.default_rng(0)
LOOKUPS = {
    "checked": lambda table, at, c: table[at, c],
    "clipped": lambda table, at, c: table[tw.clip(at, 0, table.shape[0] - 1), c],
    "defaulted": lambda table, at, c: table.get((at, c)),
}


def bag_with(lookup):
    return tw.op(
        lambda table, index: tw.compute(
            (index.shape[0], table.shape[1]), lambda b, c: tw.sum(lambda r: lookup(table, index[b, r], c), 9)
        )
    )


def is_dense(kernel):
    code = kernel.source("llvm")
    return "x float>" in code and "masked.gather" not in code and "masked.scatter" not in code


@pytest.mark.parametrize("way", LOOKUPS)
def test_a_row_at_a_loaded_index_is_a_dense_load(way):
    op, table = bag_with(LOOKUPS[way]), RANDOM.standard_normal((9000, 70), np.float32)
    index = RANDOM.integers(0, 9000, (5, 9))
    kernel = tw.compile(op, table, index, target="cpu")
    assert is_dense(kernel)
    assert_close(kernel(table, index), table[index].sum(1))
    index[4, 8], index[0, 0] = 2**32 + 1, -1
    if way == "checked":
        with pytest.raises(tw.Error, match="table"):
            kernel(table, index)
    else:
        assert_close(kernel(table, index), op.reference(table, index))


def test_rows_of_an_empty_table_are_not_read():
    index = np.zeros((3, 9), np.int32)
    kernel = tw.compile(bag_with(LOOKUPS["defaulted"]), tw.spec(("N", 32)), index)
    assert_same(kernel(np.zeros((0, 32), np.float32), index), np.zeros((3, 32), np.float32))


@pytest.mark.parametrize("width", [5, 70, "C"])
def test_a_row_scatter_has_lanes_and_keeps_the_order_of_its_terms(width):
    op = tw.op(lambda v, at: tw.scatter((7000, v.shape[1]), v.shape, lambda e, c: (at[e], c), lambda e, c: v[e, c]))
    rows, at = RANDOM.standard_normal((900, 70 if width == "C" else width), np.float32), RANDOM.integers(-3, 20, 900)
    kernel = tw.compile(op, tw.spec((900, width)), at)
    want = np.zeros((7000, rows.shape[1]), np.float32)
    np.add.at(want, at[at >= 0], rows[at >= 0])
    assert is_dense(kernel)
    assert_same(kernel(rows, at), want)


@tw.op
def experts(x, w, expert):
    shape = (*x.shape[:2], w.shape[2])
    return tw.compute(shape, lambda t, i, o: tw.sum(lambda k: x[t, i, k] * w[expert[t], k, o], x.shape[2]))


def test_an_operand_at_a_loaded_base_is_tiled_packed_and_checked():
    x, w = RANDOM.standard_normal((3, 40, 24), np.float32), RANDOM.standard_normal((4, 24, 70), np.float32)
    expert = np.array([3, 0, 3], np.int32)
    kernel = tw.compile(experts, x, w, expert)
    assert 'pack = "w"' in kernel.source("schedule")
    assert_close(kernel(x, w, expert), x @ w[expert])
    with pytest.raises(tw.Error, match="w"):
        kernel(x, w, expert + 1)


def test_a_sum_without_terms_checks_no_index():
    kernel = tw.compile(experts, tw.spec((1, 2, "K")), tw.spec((1, "K", 3)), tw.spec((1,), "int32"))
    wrong = np.array([5], np.int32)
    assert not kernel(np.ones((1, 2, 0), np.float32), np.ones((1, 0, 3), np.float32), wrong).any()
    with pytest.raises(tw.Error):
        kernel(np.ones((1, 2, 1), np.float32), np.ones((1, 1, 3), np.float32), wrong)


@tw.op
def excerpts(signal, start):
    return tw.compute((start.shape[0], 21), lambda b, j: signal.get((start[b] + j,), -1))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_run_from_a_loaded_start_is_a_dense_load(dtype):
    signal, top = RANDOM.standard_normal(50, np.float32), np.iinfo(dtype).max
    start = np.array([0, 29, 30, 49, 50, -3, -21, top, top - 4, -top - 1], dtype)
    kernel = tw.compile(excerpts, signal, start, schedule=tw.Schedule().vectorize("j"))
    assert is_dense(kernel)
    assert_same(kernel(signal, start), excerpts.reference(signal, start))


def test_sparse_rows_take_lanes_along_their_entries():
    @tw.op
    def totals(entries, start):
        return tw.compute(99, lambda i: tw.sum(lambda r: entries[start[i] + r], start[i + 1] - start[i]))

    entries, start = RANDOM.standard_normal(5000, np.float32), np.sort(RANDOM.integers(0, 5001, 100, np.int32))
    kernel = tw.compile(totals, entries, start)
    assert is_dense(kernel)
    assert_close(kernel(entries, start), totals.reference(entries, start))
    start[-1] = 5001
    with pytest.raises(tw.Error, match="entries"):
        kernel(entries, start)
