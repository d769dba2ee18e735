"""A failed check names the value that failed it."""

import pickle

import numpy as np
import pytest

import tilewright as tw

TABLE = np.ones((10, 4), np.float32)


@tw.op
def pick(table, rows, columns, x):
    def element(i):
        return table[rows[i], columns[i]] * tw.checked(tw.sqrt(x[i]), x[i] >= 0, "x is negative")

    return tw.compute(x.shape, element)


def check_values(target):
    given = np.zeros(37, np.int32), np.zeros(37, np.uint64), np.ones(37, np.float32)
    kernel = pickle.loads(pickle.dumps(tw.compile(pick, TABLE, *given, target=target)))
    for position, bad in (0, 10), (0, -7), (1, 4), (1, 2**64 - 1), (2, -0.1), (2, np.nan):
        for at in 5, 36:
            arrays = [each.copy() for each in given]
            arrays[position][at] = bad
            cause = "x is negative" if position == 2 else r"lies outside table .*"
            with pytest.raises(tw.Error, match=f"{cause}; the value was {bad}$"):
                kernel(TABLE, *arrays)
    assert kernel(TABLE, *given).tolist() == [1] * 37


def test_the_value_is_named(target):
    check_values(target)


def test_the_value_is_named_on_cuda(cuda):
    check_values(cuda)


def test_a_scatter_names_a_loaded_target_and_no_other():
    @tw.op
    def spread(index, *, rows):
        return tw.scatter((rows, 4), 2, lambda r: (r, index[r]), lambda r: 1.0, outside="error")

    with pytest.raises(tw.Error, match="target lies outside .*; the value was 9$"):
        spread(np.int8([0, 9]), rows=2)
    with pytest.raises(tw.Error, match=r"shape \(1, 4\)$"):
        spread(np.int8([0, 3]), rows=1)


def test_a_value_that_is_not_needed_is_not_named():
    @tw.op
    def either(x, first, second, wants_first):
        return tw.compute(8, lambda i: tw.where(wants_first[i], x[first[i]], x[second[i]]))

    with pytest.raises(tw.Error, match="the value was 20$"):
        either(TABLE[:, 0], np.full(8, 99), np.full(8, 20), np.zeros(8, bool))
