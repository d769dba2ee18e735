"""The schedule file format: entries of directives, read from and written as TOML."""

from __future__ import annotations

import dataclasses
import functools
import os
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright.dsl.errors import Error, suggest
from tilewright.schedules import shorthand
from tilewright.schedules.directives import DIRECTIVES, Directive, StageDirectives
from tilewright.schedules.sketch import Choices
from tilewright.schedules.toml_text import Table, convert, format_key, format_value, parse_toml, plain_key, read_text

VERSION = 1


@dataclass(frozen=True)
class Match:
    """The compilations that an entry is for. An empty field fits all of them.

    `structure` decides; `inputs`, `constants` and `attributes` say in words what it was computed from.
    """

    target: str = ""
    precision: str = ""
    inputs: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    attributes: str = ""
    structure: str = ""


class Pick(NamedTuple):
    """How the tuner arrived at the directives of one stage."""

    sketch: str
    choices: Choices


@dataclass(frozen=True)
class Entry:
    op: str
    stages: StageDirectives
    match: Match = Match()
    microseconds: float | None = None
    picks: Mapping[str, Pick] = field(default_factory=dict)
    where: str = field(default="", compare=False)

    def replaces(self, other: Entry) -> bool:
        """Whether both are for the same call, though perhaps of different definitions of the op."""
        mine, theirs = (dataclasses.replace(entry.match, structure="") for entry in (self, other))
        return self.op == other.op and mine == theirs and bool(self.match.structure) == bool(other.match.structure)


class _Key(NamedTuple):
    attribute: str
    kind: Any
    default: Any


@functools.cache
def directive_keys(name: str) -> dict[str, _Key]:
    """The keys of a directive in a file. The first is the directive's own name."""
    kinds = typing.get_type_hints(DIRECTIVES[name])
    own = [each for each in dataclasses.fields(DIRECTIVES[name]) if each.name != "where"]
    return {name if each is own[0] else each.name: _Key(each.name, kinds[each.name], each.default) for each in own}


def make_directive(name: str, values: Mapping[str, Any], where: str | None) -> Directive:
    arguments = {}
    for key, (attribute, kind, default) in directive_keys(name).items():
        if key in values:
            arguments[attribute] = convert(values[key], kind, key, where)
        elif default is dataclasses.MISSING:
            raise Error(f"{name} also needs the key {key!r}", where)
    return DIRECTIVES[name](**arguments, where=where)


def _directive(table: Table) -> Directive:
    keys = [plain_key(key) for key in table]
    names = [key for key in keys if key in DIRECTIVES]
    if not names:
        first = next(iter(table), "")
        raise Error(f"unknown directive {first!r}. {suggest(plain_key(first), [*DIRECTIVES, 'tile'])}", table.where)
    name = next((name for name in names if directive_keys(name).keys() >= set(names)), None)
    if name is None:
        raise Error(f"{' and '.join(names)} are separate directives: give each its own {{ }}", table.where)
    return make_directive(name, table.with_keys(directive_keys(name), name), table.where)


def _directives(table: Table) -> tuple[Directive, ...]:
    keys = [plain_key(key) for key in table]
    names = [key for key in keys if key in DIRECTIVES or key in shorthand.SHORTHANDS]
    if len(names) == 1 and shorthand.is_shorthand(names[0], keys):
        return shorthand.expand(names[0], table.with_keys([*names, *shorthand.OPTIONS], names[0]), table.where)
    return (_directive(table),)


def _stages(table: Table, prefix: str = "") -> Iterator[tuple[str, tuple[Directive, ...]]]:
    """Unless it is quoted, TOML reads a name such as `conv.out` as nested tables."""
    for key, value in table.items():
        if isinstance(value, Table) and value:
            yield from _stages(value, f"{prefix}{key}.")
        elif isinstance(value, list) and all(isinstance(item, Table) for item in value):
            yield prefix + key, tuple(each for item in value for each in _directives(item))
        else:
            example = '[{ parallel = "i" }]'
            raise Error(f"stages.{prefix}{key} must be a list of directives, such as {example}", table.where)


def _picks(tuned: Table) -> dict[str, Pick]:
    sketches, choices = tuned.table("sketches"), tuned.table("choices")
    return {
        stage: Pick(sketches.take(stage, str), {key: each.take(key, int | str) for key in each})
        for stage in sketches
        for each in [choices.table(stage)]
    }


def _entry(table: Table) -> Entry:
    table = table.with_keys(("op", "match", "tuned", "stages"), "a schedule")
    kinds = typing.get_type_hints(Match)
    match = table.table("match").with_keys(kinds, "match")
    tuned = table.table("tuned").with_keys(("microseconds", "sketches", "choices"), "tuned")
    stages: dict[str, tuple[Directive, ...]] = {}
    for name, directives in _stages(table.table("stages")):
        if name in stages:
            raise Error(f"the stage {name!r} is scheduled twice", table.where)
        stages[name] = directives
    wanted = {key: match.take(key, kinds[key]) for key in match}
    wanted.update({key: wanted[key].lower() for key in ("target", "precision", "structure") if key in wanted})
    microseconds = tuned.take("microseconds", float, None)
    return Entry(table.take("op", str), stages, Match(**wanted), microseconds, _picks(tuned), table.where)


def parse_schedules(text: str, source: str = "<schedule>") -> list[Entry]:
    document = parse_toml(text, source)
    if document:  # a file that has only just been made holds nothing to misread
        document.require_version(VERSION, "schedule file")
    entries: dict[tuple[str, Match], Entry] = {}
    for entry in map(_entry, document.with_keys(("version", "schedule"), "a schedule file").tables("schedule")):
        first = entries.setdefault((entry.op, entry.match), entry)
        if first != entry:
            raise Error(f"{entry.op} already has a schedule at {first.where}: keep one of the two", entry.where)
    return list(entries.values())


def read_schedules(path: str | os.PathLike[str]) -> list[Entry]:
    return _parse_cached(read_text(path, "schedule file"), os.fspath(path))


# Keyed by the text, since an edit can leave both the size and the timestamp of a file as they were.
_parse_cached = functools.lru_cache(maxsize=32)(parse_schedules)


def format_directive(directive: Directive) -> str:
    name = next(name for name, kind in DIRECTIVES.items() if type(directive) is kind)
    values = {key: (getattr(directive, each.attribute), each.default) for key, each in directive_keys(name).items()}
    return format_value({key: value for key, (value, default) in values.items() if key == name or value != default})


def format_entry(entry: Entry) -> str:
    lines = ["[[schedule]]", f"op = {format_value(entry.op)}"]
    lines += [f"match.{key} = {format_value(value)}" for key, value in vars(entry.match).items() if value]
    if entry.microseconds is not None:
        lines.append(f"tuned.microseconds = {entry.microseconds:.2f}")
    for stage, pick in entry.picks.items():
        lines.append(f"tuned.sketches.{format_key(stage)} = {format_value(pick.sketch)}")
        lines.append(f"tuned.choices.{format_key(stage)} = {format_value(pick.choices)}")
    for stage, directives in entry.stages.items():
        items = [format_directive(directive) for directive in directives]
        body = "".join(items) if len(items) < 2 else "\n" + "".join(f"  {item},\n" for item in items)
        lines.append(f"stages.{format_key(stage)} = [{body}]")
    return "\n".join(lines) + "\n"


def format_schedule(op_name: str, directives: StageDirectives) -> str:
    """A whole file, with one entry that fits any shape."""
    return f"version = {VERSION}\n\n{format_entry(Entry(op_name, directives))}"
