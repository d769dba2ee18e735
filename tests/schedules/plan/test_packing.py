"""What a pack refuses to copy."""

import pytest

import tilewright as tw


def test_nothing_is_copied_along_an_axis_whose_length_is_loaded():
    @tw.op
    def ragged(x, lengths):
        return tw.compute((4,), lambda i: tw.sum(lambda k: x.get((k,), 0), lengths[i]))

    with pytest.raises(tw.Error, match="length depends on data"):
        tw.compile(ragged, tw.spec((9,)), tw.spec((4,), "int32"), schedule=tw.Schedule().pack("x", layout=["k"]))
