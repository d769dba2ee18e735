"""Schedules written in Python."""

import pytest

import tilewright as tw
from tests.schedules.files import BLUR, STAGES
from tilewright.schedules import directives as d
from tilewright.schedules.builder import directives_of
from tilewright.schedules.file import parse_schedules, read_schedules


def test_builder_makes_the_directives_of_the_file(tmp_path):
    schedule = tw.Schedule()
    out, rows = schedule.stage("out"), schedule.stage("inner.rows")
    out.split("i", by=32, into=("strip", "row")).split("j", 8, into=["column", "lane"], tail="shift").parallel("strip")
    rows.compute_at("out.strip")
    assert directives_of(schedule) == STAGES
    assert directives_of(schedule)["out"][0].where.startswith(f"{__file__}:")
    schedule.save(tmp_path / "s.toml", "blur")
    assert read_schedules(tmp_path / "s.toml") == parse_schedules(BLUR)
    with pytest.raises(tw.Error, match="Did you mean 'tail'"):
        out.split("i", 4, tale="peel")
    assert all(callable(getattr(schedule, name)) for name in d.DIRECTIVES)
