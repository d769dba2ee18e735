"""Corner cases of resizing."""

import numpy as np
import pytest

from tests.ops.rows import row, wide
from tests.running import assert_close, assert_same
from tilewright import ops


def test_extent_below_the_vector_width(run_cpu_first):
    assert_same(run_cpu_first(ops.upsample2d, row([4]), scale=wide(2)), row([4, 4]))
    assert_same(run_cpu_first(ops.upsample2d, row([4, 5, 6]), scale=wide(2)), row([4, 4, 5, 5, 6, 6]))


@pytest.mark.slow
def test_an_output_past_two_gibibytes():
    y = ops.upsample2d(np.uint8([[[[1], [2]]]]), size=(65538, 32768))
    assert (y[0, 0, 32768, -1], y[0, 0, 32769, 0], y[0, 0, -1, -1]) == (1, 2, 2)


def test_resizing_computes_sources_exactly(run_cpu_first):
    assert_same(run_cpu_first(ops.upsample2d, row(range(14)), size=1, mode="bilinear"), row([6.5]))
    assert_same(run_cpu_first(ops.upsample2d, row(range(26)), size=wide(22)), row([x * 26 // 22 for x in range(22)]))


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({"scale": wide(1.5)}, [0, 5, 35 / 3, 55 / 3]),
        ({"size": wide(4)}, [0, 6.25, 13.75, 20]),
        ({"size": 1, "align_corners": True}, [0]),
    ],
)
def test_a_scale_is_not_rounded_to_a_size(run_cpu_first, settings, want):
    assert_close(run_cpu_first(ops.upsample2d, row([0, 10, 20]), mode="bilinear", **settings), row(want))
