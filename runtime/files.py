"""Naming files, filling in those that ship with the package, and writing files whole."""

from __future__ import annotations

import contextlib
import os
import stat
import string
from pathlib import Path

from tilewright.dsl.errors import Error


def as_path(path: str | os.PathLike[str]) -> Path:
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise Error(f"a file is named by a string or a Path, not {type(path).__name__}") from None
    with contextlib.suppress(UnicodeEncodeError):
        if b"\0" not in os.fsencode(text):
            return Path(os.path.expanduser(text))
    raise Error(f"{text!r} is not a file name")


def fill_template(path: Path, /, **values: object) -> str:
    return string.Template(path.read_text("utf-8")).substitute(values)


def write_atomically(path: str | os.PathLike[str], data: bytes | str, *, durable: bool = True) -> None:
    """Replace `path`, making its folder if need be. Raises Error, with the old file intact, if that fails.

    Text is written as UTF-8. A `durable` file has reached the disk before it replaces the old one.
    """
    given = as_path(path)
    content = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    destination = Path(os.path.realpath(given))  # write through a link, not over it
    temporary = destination.parent / f".tilewright-{os.urandom(8).hex()}.tmp"
    try:
        if given.exists() and not given.is_file():  # a pipe or a device must not be replaced
            given.write_bytes(content)
            return
        destination.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary, "xb") as file:
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            temporary.chmod(stat.S_IMODE(destination.stat().st_mode))
        os.replace(temporary, destination)
    except OSError as error:
        raise Error(f"cannot write {given}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
