"""Corner cases of patch extraction."""

import numpy as np

import tilewright as tw
from tests.ops.rows import row, wide
from tests.running import assert_same
from tilewright import ops


def test_overlapping_windows_add_up_without_a_race(run_cpu_first):
    kernel = run_cpu_first.compiled(
        ops.images2neibs_backward, tw.spec((1, 1, 1, 4096, 1, 3)), kernel=wide(3), input_size=wide(4098)
    )
    for _ in range(50):
        assert_same(kernel(np.ones((1, 1, 1, 4096, 1, 3), np.float32)), row([1, 2, *[3] * 4094, 2, 1]))
