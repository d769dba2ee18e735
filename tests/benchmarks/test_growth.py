import numpy as np
import pytest

import tilewright as tw
from benchmarks.growth import CONSTRUCTS, measure


@pytest.mark.slow
@pytest.mark.parametrize("name", CONSTRUCTS)
def test_scratch_memory_grows_no_faster_than_the_length(name):
    _, ratio, small, large = measure(CONSTRUCTS[name], 0.01)
    assert 0 < ratio < np.inf and large <= 11 * small


def test_every_construct_is_a_legal_op():
    assert all(tw.validate(each.op, *each.inputs(each.length)) for each in CONSTRUCTS.values())
