"""Calling an op directly."""

import numpy as np
import pytest

import tilewright as tw


@tw.op
def total(x):
    return tw.compute((), lambda: tw.sum(lambda i: x[i], over=x.shape[0]))


def test_a_first_call_looks_for_its_schedule_once(tmp_path):
    tw.Schedule().save(tmp_path / "s.toml", "another")
    with pytest.warns(UserWarning, match="no entry for total") as caught:
        assert total(np.ones(11, np.int32), schedule=tmp_path / "s.toml") == 11
    assert len(caught) == 1
