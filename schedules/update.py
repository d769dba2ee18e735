"""Put an entry into a schedule file, leaving every other entry and every comment as it was typed."""

from __future__ import annotations

import codecs
import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from tilewright.dsl.errors import Error
from tilewright.runtime.files import as_path, check_writable, write_atomically
from tilewright.schedules.file import VERSION, Entry, format_entry, parse_schedules
from tilewright.schedules.toml_text import parse_toml, plain_key, read_text, tokens


def _is_remark(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith("#")


def with_entry(text: str, entry: Entry, source: str) -> str:
    """`text` with `entry` in place of the one that it replaces, or else at the end."""
    if not parse_toml(text, source):
        text += ("\n" if text.strip() and not text.endswith("\n") else "") + f"version = {VERSION}\n"
    entries = parse_schedules(text, source)
    key = next((key for key in parse_toml(text, source) if plain_key(key) == "schedule"), "schedule")
    new = format_entry(entry).replace("schedule", key, 1).split("\n")[:-1]
    lines = text.replace("\r\n", "\n").rstrip("\n").split("\n")
    starts = [int(each.where.rpartition(":")[2]) - 1 for each in entries]
    if not all(lines[start].lstrip().startswith("[[") for start in starts):
        raise Error("to let entries be added, start each one with the line [[schedule]]", entries[0].where)
    replaced = next((position for position, each in enumerate(entries) if entry.replaces(each)), None)
    if replaced is None:
        lines += ["", *new]
    else:
        start, end = [*starts, len(lines)][replaced : replaced + 2]
        while _is_remark(lines[end - 1]):  # those belong to the next entry
            end -= 1
        comments = [token[0] for _, token in tokens("\n".join(lines[start:end])) if token[0].startswith("#")]
        lines[start:end] = [new[0], *comments, *new[1:]]
    result = ("\r\n" if "\r\n" in text else "\n").join([*lines, ""])
    parse_schedules(result, source)
    return result


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The folder is what gets locked: the file is about to be replaced, and a lock file would be left behind."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _updated(path: Path, entry: Entry) -> bytes:
    exists = os.path.exists(path)
    text = with_entry(read_text(path, "schedule file") if exists else "", entry, str(path))
    try:
        return text.encode("utf-8-sig" if exists and path.read_bytes().startswith(codecs.BOM_UTF8) else "utf-8")
    except UnicodeEncodeError as error:
        raise Error(f"cannot write {path}: a name holds {text[error.start]!r}, which is no character") from None


def check_updatable(path: Path) -> None:
    """Raise now what `write_entry` would raise later."""
    check_writable(path)
    _updated(path, Entry("", {}))


def write_entry(path: str | os.PathLike[str], entry: Entry) -> None:
    """Atomic, and safe beside other writers."""
    given = as_path(path)
    try:
        folder = Path(os.path.realpath(given)).parent
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            write_atomically(given, _updated(given, entry))
    except OSError as error:
        raise Error(f"cannot write the schedule file {path}: {error.strerror}") from None
