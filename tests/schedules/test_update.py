"""Writing entries into a schedule file."""

import multiprocessing

import pytest

import tilewright as tw
from tests.schedules.files import BLUR, STAGES, write
from tilewright.schedules.file import Entry, Match, Pick, parse_schedules, read_schedules
from tilewright.schedules.update import write_entry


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


def test_a_name_that_is_no_text_leaves_the_file_as_it_was(tmp_path):
    path = write(tmp_path, BLUR)
    with pytest.raises(tw.Error, match="which is no character"):
        tw.Schedule().save(path, "not utf-8 \udce9")
    assert path.read_text() == BLUR
