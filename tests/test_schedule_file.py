import dataclasses
import multiprocessing
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.declare import program_of
from tilewright.runtime.targets import resolve_target
from tilewright.schedules import directives as d
from tilewright.schedules import lookup
from tilewright.schedules.builder import directives_of
from tilewright.schedules.file import Entry, Match, Pick, format_schedule, parse_schedules, read_schedules
from tilewright.schedules.toml_text import MAX_FILE_BYTES
from tilewright.schedules.update import write_entry

BLUR = """\
version = 1

[[schedule]]  # mine
op = "blur"
stages.out = [
  { split = "i", by = 32, into = ["strip", "row"] },  # { not = "a table" }
  { split = "j", by = 8, into = ["column", "lane"], tail = "shift" },
  { parallel = "strip" },
]
stages."inner.rows" = [{ compute_at = "out.strip" }]
"""
STAGES = {
    "out": (d.Split("i", 32, ("strip", "row")), d.Split("j", 8, ("column", "lane"), "shift"), d.Parallel("strip")),
    "inner.rows": (d.ComputeAt("out.strip"),),
}


def write(tmp_path, text):
    path = tmp_path / "mes réglages.toml"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


@pytest.mark.parametrize(
    "text",
    [
        BLUR,
        "\ufeff" + BLUR.replace("\n", "\r\n"),
        re.sub("version|schedule|op|stages|split|by|tail|shift|compute_at", lambda found: found[0].upper(), BLUR),
        BLUR.replace('"inner.rows"', "inner.rows").replace("compute_at", "compute-at"),
        BLUR.replace('["strip", "row"]', '"strip, row"').rstrip(),
    ],
)
def test_spellings_give_the_same_directives_and_lines(tmp_path, text):
    path = write(tmp_path, text)
    (entry,) = read_schedules(path)
    assert entry.stages == STAGES
    assert [each.where for stage in entry.stages.values() for each in stage] == [f"{path}:{n}" for n in (6, 7, 8, 10)]


def test_directives_as_tables_of_their_own():
    text = 'version = 1\n[[schedule]]\nop = "a"\n[[schedule.stages.out]]\nreorder = [\n"j", "i"]\n[[schedule.stages.out]]\nunroll = "i"'  # noqa: E501
    reorder, unroll = parse_schedules(text, "f")[0].stages["out"]
    assert (reorder, reorder.where, unroll.where) == (d.Reorder(("j", "i")), "f:4", "f:7")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("parallel", "paralel", ":8: unknown directive 'paralel'. Did you mean 'parallel'"),
        ("tail", "tale", ":7: split has no key 'tale'. Did you mean 'tail'"),
        ('"shift"', '"shfit"', ":7: tail cannot be 'shfit'. Did you mean 'shift'"),
        ("by = 32", 'by = "32"', ":6: by must be a whole number"),
        ("by = 32", "by = true", ":6: by must be a whole number"),
        ("by = 32,", "", ":6: split also needs the key 'by'"),
        ("by = 32", "by = 32, BY = 4", ":6: split has the key 'by' twice"),
        ('"strip" }', '"strip", unroll = "row" }', ":8: parallel and unroll are separate"),
        ("stages.out", "stage.out", ":3: a schedule has no key 'stage'. Did you mean 'stages'"),
        ('op = "blur"', "", ":3: the key 'op' is missing"),
        ('op = "blur"', "op = blur", ":4: not valid TOML"),
        ("version = 1", "version = 2\nnew = 1", "upgrade tilewright"),
        ("version = 1", "", "starts with the line: version = 1"),
        ("version = 1", 'version = 1\n[[schedule]]\nop = "blur"', "already has a schedule at .*:2"),
        ('[{ compute_at = "out.strip" }]', '"inline"', "must be a list of directives"),
    ],
)
def test_mistakes_name_the_line_and_the_cause(tmp_path, old, new, message):
    with pytest.raises(tw.Error, match=message):
        read_schedules(write(tmp_path, BLUR.replace(old, new)))


def test_unreadable_files(tmp_path):
    with pytest.raises(tw.Error, match="No such file"):
        read_schedules(tmp_path / "missing.toml")
    with pytest.raises(tw.Error, match="not UTF-8"):
        read_schedules(write(tmp_path, BLUR.encode("utf-16")))
    with pytest.raises(tw.Error, match="larger than the limit"):
        read_schedules(write(tmp_path, b"#" * (MAX_FILE_BYTES + 1)))
    with pytest.raises(tw.Error, match="not valid TOML"):
        read_schedules(write(tmp_path, "a = " + "[" * 100_000))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, len(BLUR)), st.integers(0, 12), st.text("[]{}=,.\"'#\n\\ a1-", max_size=4))
def test_damaged_text_parses_or_is_refused(start, length, inserted):
    try:
        entries = parse_schedules(BLUR[:start] + inserted + BLUR[start + length :], "f")
    except tw.Error as error:
        assert re.fullmatch(r"f:\d+", error.where)
    else:
        assert all(parse_schedules(format_schedule(entry.op, entry.stages)) == [entry] for entry in entries)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.text())
@example("@line")
def test_any_name_survives_writing_and_reading(name):
    stages = {name: (d.Pack(name, layout=(name, "b")), d.Inline(), d.Inline(False))}
    assert parse_schedules(format_schedule(name, stages)) == [Entry(name, stages)]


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


def tuned(size, microseconds=5.0):
    match = Match("x86-64-v3", "exact", (f"x={size}:float32",), structure=f"s{size}")
    return Entry("blur", STAGES, match, microseconds, {"a.b": Pick("tile", {"rows": 6, "order": "ij"})})


def test_update_keeps_other_entries_comments_and_line_ends(tmp_path):
    path = write(tmp_path, "\ufeff" + BLUR.replace("\n", "\r\n"))
    original = path.read_bytes()
    write_entry(path, tuned(1))
    write_entry(path, tuned(2))
    text = path.read_bytes().replace(b'"s1"', b'"s1"  # why', 1)
    head, mark, tail = text.rpartition(b"[[schedule]]")
    path.write_bytes(head + b"# about two\r\n" + mark + tail)
    write_entry(path, tuned(1, 4.0))
    assert read_schedules(path) == [*parse_schedules(BLUR), tuned(1, 4.0), tuned(2)]
    text = path.read_bytes()
    assert text.startswith(original) and b"# why\r\n" in text and b"# about two\r\n[[schedule]]" in text
    assert text.count(b"\n") == text.count(b"\r\n") and list(tmp_path.iterdir()) == [path]


def test_update_never_overwrites_what_it_cannot_read(tmp_path):
    path = write(tmp_path, "my notes")
    with pytest.raises(tw.Error, match="not valid TOML"):
        write_entry(path, tuned(1))
    assert path.read_text() == "my notes"


def write_several(path, first):
    for size in range(first, first + 8):
        write_entry(path, tuned(size))


def test_concurrent_writers_lose_nothing(tmp_path):
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        pool.starmap(write_several, [(tmp_path / "s.toml", first) for first in (0, 8, 16)])
    assert len(read_schedules(tmp_path / "s.toml")) == 24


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
    assert lookup.find(scaled(2), cpu, "exact", None) == ({}, "default scheduler")
    for path, schedule, origin in [
        (tmp_path / "shipped.toml", None, "shipped schedule"),
        (lookup.tuned_path("scale", cpu), None, "tuned result"),
        (mine, mine, "schedule file"),
    ]:
        write_entry(path, dataclasses.replace(entry, stages={origin: ()}))
        stages, found = lookup.find(scaled(2), cpu, "exact", schedule)
        assert stages == {origin: ()} and found.startswith(origin)
    assert lookup.find(scaled(2, size=9), cpu, "exact", None)[0] == {}
    assert lookup.find(scaled(2), cpu, "tf32", None)[0] == {}
    with pytest.warns(lookup.ScheduleWarning, match="scale has changed since"):
        assert lookup.find(scaled(3), cpu, "exact", None)[0] == {}
    with pytest.warns(lookup.ScheduleWarning, match="for other calls than x=9:float32"):
        lookup.find(scaled(2, size=9), cpu, "exact", mine)
    with pytest.warns(lookup.ScheduleWarning, match="no entry for scale"):
        assert lookup.find(scaled(2), cpu, "exact", write(tmp_path, BLUR))[0] == {"tuned result": ()}
    lookup.tuned_path("scale", cpu).write_text("[[")
    with pytest.warns(lookup.ScheduleWarning, match="mend or delete"):
        assert lookup.find(scaled(2), cpu, "exact", None)[0] == {"shipped schedule": ()}


def test_a_name_that_is_no_text_leaves_the_file_as_it_was(tmp_path):
    path = write(tmp_path, BLUR)
    with pytest.raises(tw.Error, match="which is no character"):
        tw.Schedule().save(path, "not utf-8 \udce9")
    assert path.read_text() == BLUR
