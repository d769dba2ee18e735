"""Calls that need more than the handmade kernel has: several outputs, rank 0, hidden sizes, huge arrays."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.handmade import data


@tw.op
def shifted_both_ways(x, by):
    return tw.compute(x.shape, lambda i: x[i] + by[()], name="up"), tw.compute(x.shape, lambda i: x[i] - by[()])


@tw.op
def total(x):
    return tw.compute((), lambda: tw.sum(lambda i: x[i], over=x.shape[0]))


@tw.op
def ramp(*, length):
    return tw.compute((length,), lambda i: i.astype("int32"))


@tw.op
def successor(x):
    return tw.compute(x.shape, lambda i, j: x[i, j] + 1)


def test_several_outputs_given_in_part_or_whole(target):
    kernel, x = tw.compile(shifted_both_ways, tw.spec(("N",)), tw.spec(()), target=target), data(9)
    for _ in range(2):
        up, down = np.zeros((2, 9), np.float32)
        for out in None, (up, None), [None, down], (up, down):
            results = kernel(x, np.array(2, np.float32), out=out)
            assert isinstance(results, tuple)
            assert_array_equal(results, [x + 2, x - 2])
            assert all(given is None or given is got for given, got in zip(out or [None] * 2, results, strict=True))
        with pytest.raises(tw.Error, match=r"out\[0\] and out\[1\] overlap"):
            kernel(x, np.array(2, np.float32), out=(up, up))
        with pytest.raises(tw.Error, match="out must be a tuple of 2 arrays"):
            kernel(x, np.array(2, np.float32), out=up)
    interleaved = np.zeros((9, 2), np.float32)
    kernel(x, 2, out=tuple(interleaved.T))
    assert_array_equal(interleaved.T, [x + 2, x - 2])


def test_scalars_stand_for_tensors_of_rank_0(target):
    kernel = tw.compile(shifted_both_ways, tw.spec((2,), "int8"), tw.spec((), "int8"), target=target)
    x = np.array([1, 2], np.int8)
    for by in 3, np.int8(3), np.array(3, np.int8):
        assert_array_equal(kernel(x, by)[0], [4, 5])
    for by in 2.5, 300:
        with pytest.raises(tw.Error, match="by must be int8, which cannot hold"):
            kernel(x, by)


def test_an_output_of_rank_0(target):
    kernel, out = tw.compile(total, tw.spec(("N",)), target=target), np.ones((), np.float32)
    for _ in range(2):
        assert kernel(data(3)).shape == () and kernel(data(3)) == 303
        assert kernel(data(0), out=out) is out and out == 0


def test_sizes_from_out_or_by_name_are_not_remembered_for_other_calls(target):
    kernel = tw.compile(ramp, length="L", target=target)
    for length in 3, 5, 3:
        assert_array_equal(kernel(sizes={"L": length}), np.arange(length))
        assert_array_equal(kernel(out=np.zeros(length + 1, np.int32)), np.arange(length + 1))
        with pytest.raises(tw.Error, match="do not determine L"):
            kernel()


def test_views_whose_rows_are_more_than_2_to_the_31_apart(tmp_path):
    whole = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(3, 2**31 + 64))
    x, out = np.asarray(whole[::-1, :40]), np.asarray(whole[:, -40:])
    x[...] = np.arange(120).reshape(3, 40)
    for shape in (3, 40), ("H", "W"):
        out[...] = 0
        tw.compile(successor, tw.spec(shape, "uint8"))(x, out=out)
        assert_array_equal(out, x + 1)


def test_more_than_2_to_the_31_elements():
    @tw.op
    def last_column(x):
        tw.require(x.shape[1] >= 1, "no columns")
        return tw.compute(x.shape[:1], lambda i: x[i, x.shape[1] - 1])

    x = np.zeros((5, 2**29 + 1), np.uint8)  # untouched pages take no memory
    x[:, -1] = range(1, 6)
    for shape in x.shape, ("H", "W"):
        assert_array_equal(tw.compile(last_column, tw.spec(shape, "uint8"))(x), range(1, 6))


def test_integer_division_by_zero_and_of_the_least_value_traps_nowhere(target):
    divide = tw.op(lambda a, b: (a // b, a % b))
    for dtype in np.int32, np.int64:
        least = np.iinfo(dtype).min
        a, b = np.tile(np.array([[7, -7, 0, least, least], [0, 0, 0, 0, -1]], dtype), 7)
        assert_array_equal(divide(a, b, target=target), [[0, 0, 0, 0, least] * 7, [0] * 35])


def test_any_byte_but_zero_is_true(target):
    """NumPy lets a view, a buffer or a file put any byte into a bool array."""
    flags = np.tile(np.uint8([0, 1, 2, 128, 255]), 7)
    logic = tw.op(lambda a, b: (a & b, ~a, a.astype("int32"), a == b))
    want = flags != 0
    assert_array_equal(logic(flags.view(bool), np.ones(35, bool), target=target), [want, ~want, want, want])


def test_a_loaded_index_is_checked_in_its_own_width(target):
    pick = tw.op(lambda x, at: tw.compute(at.shape, lambda i: x[at[i]]))
    x = np.arange(5, dtype=np.float32)
    for dtype, strays in (np.int64, [-1, 5, 2**32 + 1, -(2**63)]), (np.uint64, [2**63 + 1, 2**64 - 1]):
        assert_array_equal(pick(x, np.array([4, 0], dtype), target=target), [4, 0])
        for stray in strays:
            with pytest.raises(tw.Error, match="outside|range"):
                pick(x, np.array([4, stray], dtype), target=target)
