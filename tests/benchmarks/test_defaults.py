import pytest

import tilewright as tw
from benchmarks.defaults.__main__ import drawn_kernels, measure, plain_loops
from benchmarks.defaults.indexed import KINDS


def test_the_kernels_are_seeded_legal_and_of_every_kind():
    kernels = list(drawn_kernels(0, 2 * len(KINDS)))
    assert all(tw.validate(each.op, *each.inputs) for each in kernels)
    assert [each.description.partition(":")[0] for each in kernels[1::2]] == [kind.__name__ for kind in KINDS]
    first, again, other = (next(drawn_kernels(seed, 1)).description for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.slow
def test_plain_loops_have_no_lanes_or_threads_and_agree_with_the_default():
    for drawn in drawn_kernels(0, 4):
        plain = tw.compile(drawn.op, *drawn.inputs, schedule=plain_loops(tw.compile(drawn.op, *drawn.inputs)))
        assert "lanes(" not in plain.source("loops") and "parallel(" not in plain.source("loops")
        assert set(measure(drawn, 0)) == {"default", "plain"}
