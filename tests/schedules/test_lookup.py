"""Which schedule a compile finds."""

import dataclasses

import pytest

import tilewright as tw
from tests.schedules.files import BLUR, write
from tilewright.declare import program_of
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules import lookup
from tilewright.schedules.file import Entry
from tilewright.schedules.update import write_entry


def scaled(factor, size=8):
    @tw.op
    def scale(x):
        return x * factor

    return program_of(scale, tw.spec(size))


def test_order_of_lookup_and_reports(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(lookup, "shipped_path", lambda target: tmp_path / "shipped.toml")
    cpu, mine = resolve_target("cpu"), tmp_path / "mine.toml"
    entry = Entry("scale", {}, lookup.match_of(scaled(2), cpu, "exact"))
    assert lookup.find(scaled(2), cpu, "exact", None) == lookup.Found()
    for path, schedule, origin in [
        (tmp_path / "shipped.toml", None, "shipped schedule"),
        (lookup.tuned_path("scale", cpu), None, "tuned result"),
        (mine, mine, "schedule file"),
    ]:
        write_entry(path, dataclasses.replace(entry, stages={origin: ()}))
        found = lookup.find(scaled(2), cpu, "exact", schedule)
        assert found.directives == {origin: ()} and found.origin.startswith(origin)
    assert lookup.find(scaled(2, size=9), cpu, "exact", None).directives == {}
    assert lookup.find(scaled(2), cpu, "tf32", None).directives == {}
    with pytest.warns(lookup.ScheduleWarning, match="scale has changed since"):
        assert lookup.find(scaled(3), cpu, "exact", None).directives == {}
    with pytest.warns(lookup.ScheduleWarning, match="for other calls than x=9:float32"):
        lookup.find(scaled(2, size=9), cpu, "exact", mine)
    with pytest.warns(lookup.ScheduleWarning, match="no entry for scale"):
        assert lookup.find(scaled(2), cpu, "exact", write(tmp_path, BLUR)).directives == {"tuned result": ()}
    lookup.tuned_path("scale", cpu).write_text("[[")
    with pytest.warns(lookup.ScheduleWarning, match="mend or delete"):
        assert lookup.find(scaled(2), cpu, "exact", None).directives == {"shipped schedule": ()}
