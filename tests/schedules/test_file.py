"""Reading schedule files."""

import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.schedules.files import BLUR, STAGES, write
from tilewright.schedules import directives as d
from tilewright.schedules.file import Entry, format_schedule, parse_schedules, read_schedules
from tilewright.schedules.toml_text import MAX_FILE_BYTES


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
