"""Reads are proved to be in bounds, or checked when the kernel runs."""

import numpy as np
import pytest

import tilewright as tw
from tests.dsl.samples import place


def test_loaded_indices_are_checked_when_the_kernel_runs(run):
    x = np.float32([1, 2, 3])
    with pytest.raises(tw.Error, match="outside"):
        run(place, x, np.int8([0, 3, 1]), combine="add", outside="error")
    gather = tw.op(lambda x, index: tw.compute(index.shape, lambda i: x[index[i]]))
    assert run(gather, x, np.int64([2, 0])).tolist() == [3, 1]
    for wrong in -1, 3, 2**32:
        with pytest.raises(tw.Error, match=r"lies outside x .*test_check_reads.py:\d+"):
            run(gather, x, np.int64([0, wrong]))


def test_a_where_makes_a_read_legal(run):
    shifted = tw.op(lambda x: tw.compute(x.shape, lambda i: tw.where(i > 0, x[i - 1], x.get((i - 1,), default=-1))))
    assert run(shifted, np.int16([5, 6, 7])).tolist() == [-1, 5, 6]
