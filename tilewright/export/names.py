"""Users' names and messages as C identifiers, comments and strings."""

from __future__ import annotations

import ctypes
import re
import sys
import unicodedata
from collections.abc import Container

from tilewright.dsl.errors import Error

_MAX_LENGTH = 100
# Keywords of C and C++, and macros of their common headers.
_WORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename
typeof typeof_unqual union unsigned using virtual void volatile wchar_t while xor xor_eq
BUFSIZ EOF I INFINITY NAN NULL assert complex errno imaginary linux noreturn offsetof stderr stdin stdout unix
"""
_RESERVED = re.compile(
    "|".join(_WORDS.split()) + r"|\w*_t|[A-Z0-9_]+_(MAX|MIN|C|WIDTH)|(?i:tilewright|cl_|tw_)\w*|M_\w+|cl[A-Z]\w*"
)
_MACRO_FUNCTIONS = ("main", "std", "isfinite", "isnormal", "signbit", "fpclassify", "alloca", "atexit")
_SUFFIXES = ("", "_create", "_release", "_error")  # `timer` would define timer_create


def identifier(name: str, taken: Container[str] = ()) -> str:
    """As close to `name` as C allows, and none of `taken`."""
    letters = (c for c in unicodedata.normalize("NFKD", name.replace("ß", "ss")) if not unicodedata.combining(c))
    spelled = "".join(f"u{ord(c):04x}" if c.isalnum() and not c.isascii() else c for c in letters)
    base = re.sub("[^A-Za-z0-9]+", "_", spelled)[:_MAX_LENGTH].strip("_")
    if not base[:1].isalpha() or _RESERVED.fullmatch(base):
        base = f"{base}_" if base[:1].isalpha() and not _RESERVED.fullmatch(f"{base}_") else f"v_{base}_"
    chosen, number = base, 1
    while chosen in taken:
        number += 1
        chosen = f"{base.rstrip('_')}_{number}"
    return chosen


def _belongs_to_c(name: str) -> bool:
    """A kernel called `tanh` or `select` would replace the C library's function in the whole program."""
    library = ctypes.CDLL("libm.so.6" if sys.platform == "linux" else None)
    return name in _MACRO_FUNCTIONS or any(hasattr(library, name + suffix) for suffix in _SUFFIXES)


def function_name(op_name: str, requested: str | None) -> str:
    safe = identifier(op_name if requested is None else requested)
    if safe.lower() in ("cl", "tw"):  # the names derived from these are OpenCL's and ours
        safe = f"v_{safe}_"
    if safe.endswith("_") or _belongs_to_c(safe):
        safe = f"{safe.rstrip('_')}_kernel"
    if requested is not None and safe != requested:
        raise Error(f"{requested!r} cannot name a C function: it is reserved, or not a plain identifier. Try {safe!r}")
    return safe


def comment(text: str) -> str:
    """One line that cannot end a comment, open one, or form a trigraph."""
    printable = "".join(c if c.isprintable() else " " for c in text)
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", printable)


def string_literal(text: str) -> str:
    plain = {byte: chr(byte) for byte in range(32, 127) if chr(byte) not in '"?\\'}
    return '"' + "".join(plain.get(byte, f"\\{byte:03o}") for byte in text.encode(errors="replace")[:4000]) + '"'
