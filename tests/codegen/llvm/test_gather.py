"""Gathers that are put together from one load for each lane."""

import re

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_same

RANDOM = np.random.default_rng(0)


@tw.op
def look_up(table, index):
    return tw.compute((table.shape[0], index.shape[0]), lambda k, i: table.get((k, index[i]), 1))


@pytest.mark.parametrize(("dtype", "size", "lanes"), [("float32", 900, 8), ("uint8", 128, 21), ("float64", 9, 7)])
def test_lanes_outside_get_the_default(dtype, size, lanes):
    table, index = RANDOM.integers(2, 99, (2, size)).astype(dtype), RANDOM.integers(-size, 2 * size, 100, np.int32)
    index[:24] = -1
    kernel = tw.compile(look_up, table, index, schedule=tw.Schedule().vectorize("i", lanes))
    assert_same(kernel(table, index), look_up.reference(table, index))
    spread = np.repeat(table, 50, axis=0)[::-50]  # its offsets exceed its size, and are negative
    assert_same(kernel(spread, index), look_up.reference(spread, index))


def test_an_empty_table_is_not_read():
    index = np.zeros(16, np.int32)
    kernel = tw.compile(look_up, tw.spec((2, "N")), index, schedule=tw.Schedule().vectorize("i"))
    assert_same(kernel(np.zeros((2, 0), np.float32), index), np.ones((2, 16), np.float32))


@pytest.mark.parametrize("target", ["x86-64-v3", "aarch64"])
def test_no_lane_branches(target):
    specs, schedule = (tw.spec((1, 900)), tw.spec((8,), "int32")), tw.Schedule().vectorize("i")
    code = tw.compile(look_up, *specs, target=target, schedule=schedule).source("asm")
    assert not re.search(r"^\s+(j(?!mp)[a-z]+|b\.[a-z]+|[ct]bn?z)\s", code, re.MULTILINE)
