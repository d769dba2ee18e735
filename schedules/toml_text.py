"""TOML as people type it: keys in any letter case, and messages that name the file and the line."""

from __future__ import annotations

import os
import re
import tomllib
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

from tilewright.dsl.errors import Error, suggest
from tilewright.runtime.files import as_path

MAX_FILE_BYTES = 16 * 2**20

LINE_KEY = "\ud800line"  # no file can spell a lone surrogate, so no key of the user's is taken for this one
_STRING = r'''"""(?:\\.|[^\\])*?"{3,5}|\'\'\'.*?'{3,5}|"(?:\\.|[^"\\])*"|'[^']*\''''
_TOKEN = re.compile(rf"{_STRING}|#[^\r\n]*|\{{\s*\}}|[\[\]{{}}=\n]", re.DOTALL)
_KINDS = {int: "a whole number", float: "a number", str: "text in quotes", bool: "true or false", list: "a list"}
_REQUIRED: Any = object()


def plain_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def convert(value: Any, kind: Any, name: str, where: str | None) -> Any:
    """`value` as the annotation `kind` wants it."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        for choice in arguments:
            if plain_key(str(choice)) == plain_key(str(value)):
                return choice
        raise Error(f"{name} cannot be {value!r}. {suggest(value, map(str, arguments))}", where)
    if origin is tuple:
        if isinstance(value, str):
            value = [part.strip() for part in value.split(",") if part.strip()]
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(convert(item, arguments[0], f"each of {name}", where) for item in items)
    if kind is int and hasattr(value, "__index__") and not isinstance(value, bool):
        return int(value)
    if kind is float and type(value) is int:
        return float(value)
    if kind is not Any and (not isinstance(value, kind) or kind is int):
        wanted = " or ".join(_KINDS.get(each, "a table") for each in arguments or (kind,))
        raise Error(f"{name} must be {wanted}, not {'a table' if isinstance(value, Table) else repr(value)}", where)
    return value


class Table(dict[str, Any]):
    """A table that knows on which line it starts."""

    def __init__(self, items: Mapping[str, Any], source: str, line: int) -> None:
        super().__init__(items)
        self.source, self.line = source, line

    @property
    def where(self) -> str:
        return f"{self.source}:{self.line}"

    def with_keys(self, known: Collection[str], what: str) -> Table:
        """The table with its keys spelled as in `known`. Any other key is an error."""
        found = Table({}, self.source, self.line)
        for key, value in self.items():
            if plain_key(key) not in known:
                raise Error(f"{what} has no key {key!r}. {suggest(plain_key(key), known)}", self.where)
            if plain_key(key) in found:
                raise Error(f"{what} has the key {plain_key(key)!r} twice", self.where)
            found[plain_key(key)] = value
        return found

    def take(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        if key in self:
            return convert(self[key], kind, key, self.where)
        if default is _REQUIRED:
            raise Error(f"the key {key!r} is missing", self.where)
        return default

    def table(self, key: str) -> Table:
        found: Table = self.take(key, Table, Table({}, self.source, self.line))
        return found

    def tables(self, key: str) -> list[Table]:
        """The tables of `[[key]]`. One written with single brackets counts as a list of one."""
        value = self.get(key, [])
        return [convert(item, Table, key, self.where) for item in (value if isinstance(value, list) else [value])]

    def require_version(self, version: int, what: str) -> None:
        """Checked before anything else, since a newer file may hold keys that are unknown here."""
        given = next((value for key, value in self.items() if plain_key(key) == "version"), None)
        if given is None:
            raise Error(f"a {what} starts with the line: version = {version}", self.where)
        if type(given) is int and given > version:
            raise Error(
                f"this {what} has version {given}, but {version} is the newest known: upgrade tilewright", self.where
            )
        if str(given) not in (str(version), f"{version}.0"):
            raise Error(f"version must be {version}, not {given!r}", self.where)


def read_text(path: str | os.PathLike[str], what: str) -> str:
    try:
        with as_path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise Error(f"the {what} {path} is larger than the limit of {MAX_FILE_BYTES >> 20} MB")
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Error(f"this {what} is not UTF-8 text: save it with that encoding", f"{path}:{line}") from None
    except OSError as error:
        raise Error(f"cannot read the {what} {path}: {error.strerror}") from None


def tokens(text: str) -> Iterator[tuple[int, re.Match[str]]]:
    """The strings, comments and punctuation of valid TOML, each with the line on which it starts."""
    line = 1
    for token in _TOKEN.finditer(text):
        yield line, token
        line += token[0].count("\n")


def _with_line_keys(text: str) -> str:
    """tomllib keeps no positions, so each table is given its line as one more key."""
    pieces: list[str] = []
    copied = depth = 0
    in_value = in_header = False
    for line, token in tokens(text):
        extra = f'"{LINE_KEY}"={line},' if token[0] == "{" else ""
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        in_value |= token[0] == "="
        in_header |= token[0] == "[" and not in_value
        if token[0] == "\n" and depth == 0:
            extra = f'"{LINE_KEY}"={line}\n' if in_header else ""
            in_value = in_header = False
        if extra:
            pieces += text[copied : token.end()], extra
            copied = token.end()
    return "".join(pieces) + text[copied:]


def as_tables(value: Any, source: str, line: int = 1) -> Any:
    if isinstance(value, dict):
        line = value.pop(LINE_KEY, line)
        return Table({key: as_tables(item, source, line) for key, item in value.items()}, source, line)
    if isinstance(value, int) and value.bit_length() > 64:
        raise Error("a whole number here has more than 64 bits", f"{source}:{line}")
    return [as_tables(item, source, line) for item in value] if isinstance(value, list) else value


def parse_toml(text: str, source: str) -> Table:
    try:
        tomllib.loads(text)  # the text as it was written gives the right place for a syntax error
        document: Table = as_tables(tomllib.loads(_with_line_keys(text + "\n")), source)
    except (ValueError, RecursionError) as error:
        cause, _, place = str(error).partition(" (at ")
        lines = text.replace("\r\n", "\n").rstrip().split("\n")
        line = min(int(place.split()[1].rstrip(",")), len(lines)) if place.startswith("line") else len(lines)
        raise Error(
            f"not valid TOML: {cause[:1].lower()}{cause[1:]}, in {lines[line - 1][:80]!r}", f"{source}:{line}"
        ) from None
    return document


def format_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else format_value(key)


def format_value(value: Any) -> str:
    """On one line."""
    if isinstance(value, Mapping):
        pairs = ", ".join(f"{format_key(key)} = {format_value(item)}" for key, item in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, str):
        return '"' + re.sub(r'["\\\x00-\x1f\x7f]', lambda found: f"\\u{ord(found[0]):04x}", value) + '"'
    return str(value).lower()
