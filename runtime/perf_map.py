"""Tell Linux's perf the names of loaded functions, which it otherwise shows as bare addresses."""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

_SWITCHES = ("PERF_BUILDID_DIR", "TILEWRIGHT_PERF_MAP")  # perf sets the first for the programs that it starts
_SECTION, _SYMBOL = struct.Struct("<4xI16xQQI20x"), struct.Struct("<IBxHQQ")
_SYMBOL_TABLE, _FUNCTION = 2, 2


class _Function(NamedTuple):
    name: str
    section: int
    offset: int
    size: int


def _functions(elf: bytes) -> Iterator[_Function]:
    start, count = struct.unpack_from("<Q12xH", elf, 0x28)
    sections = list(_SECTION.iter_unpack(elf[start : start + count * _SECTION.size]))
    for kind, offset, size, link in sections:
        if kind == _SYMBOL_TABLE:
            names = sections[link][1]
            for name, info, *place in _SYMBOL.iter_unpack(elf[offset : offset + size]):
                if info & 0xF == _FUNCTION:
                    yield _Function(elf[names + name : elf.index(0, names + name)].decode(), *place)


def announce_functions(op: str, object_code: bytes, entry: str, address: int) -> None:
    """`address` is where the function `entry` was loaded. Does nothing unless perf is watching, or might."""
    if all(os.environ.get(name, "") in ("", "0") for name in _SWITCHES) or not object_code.startswith(b"\x7fELF"):
        return
    functions = list(_functions(object_code))
    known = next(function for function in functions if function.name == entry)
    lines = [
        f"{address - known.offset + offset:x} {size:x} {_label(op, name)}\n"
        for name, section, offset, size in functions
        if section == known.section
    ]
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW  # anyone can put a link in /tmp
    with contextlib.suppress(OSError), open(os.open(f"/tmp/perf-{os.getpid()}.map", flags, 0o600), "wb") as file:
        file.write("".join(lines).encode(errors="replace"))


def _label(op: str, symbol: str) -> str:
    """The code generator's symbols are tw.KIND.NUMBER.STAGE."""
    return " ".join(f"{op}: {symbol.split('.', 3)[-1]}".split())
