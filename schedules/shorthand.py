"""Shorthand for the commonest runs of directives. It is expanded when read, so nothing else knows of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from tilewright.dsl.errors import Error
from tilewright.schedules.directives import Directive, Parallel, Reorder, Split, Tail, Unroll, Vectorize
from tilewright.schedules.toml_text import convert

SHORTHANDS = "tile", "vectorize", "unroll", "parallel"
OPTIONS = "by", "into", "tail"
_INNER_NAMES = {"vectorize": "lane", "unroll": "unrolled", "parallel": "task"}


def is_shorthand(name: str, keys: Collection[str]) -> bool:
    return name == "tile" or name in SHORTHANDS and any(option in keys for option in OPTIONS)


def expand(name: str, values: Mapping[str, Any], where: str | None) -> tuple[Directive, ...]:
    if "by" not in values:
        raise Error(f"{name} also needs the key 'by', which says how to split", where)
    into = convert(values.get("into", ()), tuple[str, ...], "into", where)
    tail = convert(values.get("tail", "guard"), Tail, "tail", where)
    if name == "tile":
        loops = convert(values[name], tuple[str, ...], name, where)
        return _tile(loops, convert(values["by"], tuple[int, ...], "by", where), into, tail, where)
    loop = convert(values[name], str, name, where)
    # As in Halide, the outer loop keeps the name, so that `.vectorize("j", 8).unroll("j", 2)` reads naturally.
    into = into or (loop, f"{loop}_{_INNER_NAMES[name]}")
    split = Split(loop, convert(values["by"], int, "by", where), into, tail, where=where)
    if name == "parallel":
        return split, Parallel(into[0], where=where)
    return split, (Vectorize if name == "vectorize" else Unroll)(into[-1], where=where)


def _tile(
    loops: tuple[str, ...], sizes: tuple[int, ...], into: tuple[str, ...], tail: Tail, where: str | None
) -> tuple[Directive, ...]:
    count = len(loops)
    if not loops or len(set(loops)) < count:
        raise Error(f"tile takes different loops, outermost first, not {list(loops)}", where)
    if len(sizes) not in (1, count):
        raise Error(f"tile takes one size, or one for each of its {count} loops, not {len(sizes)}", where)
    if len(into) not in (0, 2 * count):
        raise Error(f"tile gives {count} outer and {count} inner loops, but `into` names {len(into)}", where)
    names = into or tuple(f"{loop}_{side}" for side in ("outer", "inner") for loop in loops)
    splits = [
        Split(loop, sizes[position % len(sizes)], into[position::count], tail, where=where)
        for position, loop in enumerate(loops)
    ]
    return *splits, Reorder(names, where=where)
