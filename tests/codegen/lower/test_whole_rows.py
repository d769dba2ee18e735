import numpy as np

import tilewright as tw
from tests.running import assert_same


def test_whole_blocks_of_rows_run_without_their_tests():
    op = tw.op(lambda x: tw.compute((x.shape[0] - 1, 64), lambda i, j: x[i, j] + x[i + 1, j]))
    schedule = tw.Schedule().split("i", 4).reorder("j", "i_inner").unroll("i_inner")
    kernel = tw.compile(op, tw.spec(("H", 64), "int32"), schedule=schedule)
    whole, rest = kernel.source("loops").split("else:")
    assert whole.count("if ") == rest.count("if ") == 1
    assert whole.index("if ") < whole.index("for j") and rest.index("for j") < rest.index("if ")
    for rows in 1, 4, 5, 11:
        x = np.random.default_rng(0).integers(0, 99, (rows, 64), np.int32)
        assert_same(kernel(x), x[1:] + x[:-1])
