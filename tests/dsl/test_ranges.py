"""Loaded indices whose range is known are not checked."""

import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_same

BYTES = np.arange(256).astype(np.uint8)
INDICES = {  # each with the shortest table that holds it
    "byte": (lambda v, i: v, 256),
    "clipped": (lambda v, i: tw.clip(v.astype("int32") - 9, 0, 99), 100),
    "scaled": (lambda v, i: v.astype("int32") * 3 + i % 2, 767),
    "shifted": (lambda v, i: v >> 4, 16),
    "divided": (lambda v, i: v // 10, 26),
    "remainder": (lambda v, i: (v.astype("int32") - 200) % 7, 7),
    "wrapping": (lambda v, i: v // 2 * 3, 256),
}


@pytest.mark.parametrize("name", INDICES)
def test_a_check_stays_only_if_the_table_may_be_too_short(name):
    index, size = INDICES[name]
    op = tw.op(lambda table, x: tw.compute(x.shape, lambda i: table[index(x[i], i)]))
    table = np.arange(size, dtype=np.int32)
    kernel = tw.compile(op, table, BYTES)
    assert "fail" not in kernel.source("loops")
    assert_same(kernel(table, BYTES), op.reference(table, BYTES))
    assert "fail" in tw.compile(op, table[1:], BYTES).source("loops")
