"""Naming files, filling in those that ship with the package, and writing files whole."""

from __future__ import annotations

import contextlib
import os
import stat
import string
from collections.abc import Container, Iterable
from pathlib import Path
from typing import TypeAlias

from tilewright.dsl.errors import Error

FileIdentity: TypeAlias = tuple[int, int] | str


def as_path(path: str | os.PathLike[str]) -> Path:
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise Error(f"a file is named by a string or a Path, not {type(path).__name__}") from None
    with contextlib.suppress(UnicodeEncodeError):
        if b"\0" not in os.fsencode(text):
            return Path(os.path.expanduser(text))
    raise Error(f"{text!r} is not a file name")


def identity_of(file: str | os.PathLike[str] | int) -> FileIdentity:
    """Equal for all the names, links and descriptors of one file, whether or not it exists yet."""
    place = file if isinstance(file, int) else os.path.realpath(file)
    try:
        status = os.stat(place)
    except OSError:
        return str(place)
    return status.st_dev, status.st_ino


def _nearest_existing(path: Path) -> Path:
    """The file itself, or the folder below which it will be made."""
    nearest = next(each for each in (path, *path.absolute().parents) if os.path.exists(each))
    if nearest.is_dir() == (nearest is path):
        raise Error(f"cannot write {path}: {'it is' if nearest is path else f'{nearest} is not'} a folder")
    return nearest


def check_writable(path: Path) -> None:
    """For long work, which should not find out at its end that there is nowhere to put the result."""
    if not os.access(nearest := _nearest_existing(path), os.W_OK):
        raise Error(f"cannot write {path}: {nearest} is read-only")


def check_outputs(outputs: Iterable[Path], inputs: Container[FileIdentity] = ()) -> None:
    """Raise if writing these would replace an input, or each other."""
    taken: dict[FileIdentity, Path] = {}
    for path in outputs:
        if _nearest_existing(path) is path and not path.is_file():  # a pipe or a device holds nothing to lose
            continue
        file = identity_of(path)
        if file in inputs:
            raise Error(f"cannot write {path}: that file is an input, and would be lost. Choose another name")
        if file in taken:
            raise Error(f"cannot write {path}: that file is another output, {taken[file]}. Give each its own")
        taken[file] = path


def fill_template(path: Path, /, **values: object) -> str:
    return string.Template(path.read_text("utf-8")).substitute(values)


def write_atomically(
    path: str | os.PathLike[str], data: bytes | str | list[bytes | memoryview], *, durable: bool = True
) -> None:
    """Replace `path`, making its folder if need be. Raises Error, with the old file intact, if that fails.

    Text is written as UTF-8, and a list piece by piece. A `durable` file is on the disk before it replaces the old.
    """
    given = as_path(path)
    content = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    pieces: list[bytes | memoryview] = content if isinstance(content, list) else [content]
    destination = Path(os.path.realpath(given))  # write through a link, not over it
    temporary = destination.parent / f".tilewright-{os.urandom(8).hex()}.tmp"
    try:
        if given.exists() and not given.is_file():  # a pipe or a device must not be replaced
            given.write_bytes(b"".join(pieces))
            return
        destination.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary, "xb") as file:
            file.writelines(pieces)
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
