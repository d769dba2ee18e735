import numpy as np
import pytest

import tilewright as tw
from tests.running import assert_same


@pytest.mark.parametrize(("name", "dtype"), [("argmax", "float32"), ("argmin", "float32"), ("argmax", "int8")])
def test_lanes_along_an_argmax_still_find_the_first(name, dtype, target):
    op = tw.op(lambda x: tw.compute((8,), lambda i: getattr(tw, name)(lambda j: x[i, j], x.shape[1])))
    x = np.random.default_rng(0).integers(-3, 4, (8, 301)).astype(dtype)
    if dtype == "float32":
        x[0], x[1], x[2] = -np.inf, np.inf, np.where(np.arange(301) % 2, 0.0, -0.0)
        x[3, [299, 77, 130]], x[4, 300] = np.nan, np.nan
    else:
        x[0], x[1, 300] = -128, 127
    kernel = tw.compile(op, x, target=target)
    assert target != "cpu" or "for j_lane in lanes" in kernel.source("loops")
    assert_same(kernel(x), getattr(np, name)(x, 1).astype(np.int32))


def test_lanes_without_a_term_do_not_win():
    op = tw.op(lambda x: tw.compute((4,), lambda i: tw.argmax(lambda j: x[i, j], 99, where=lambda j: j >= 40 * i)))
    assert op(np.full((4, 99), -np.inf, np.float32)).tolist() == [0, 40, 80, -1]
