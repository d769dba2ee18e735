"""The values that an integer expression can take, from its dtypes and from the data of its constants."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.dsl.dtypes import BOOL, is_float, value_range
from tilewright.dsl.expr import Call, Cast, Const, Read, Select, walk
from tilewright.dsl.nodes import Expr
from tilewright.dsl.tensors import Constant


class Range(NamedTuple):
    """Inclusive. It may be loose, but is never too small."""

    least: int
    greatest: int

    def within(self, least: int, greatest: int) -> bool:
        return least <= self.least and self.greatest <= greatest


def range_of(root: Expr) -> Range:
    known: dict[Expr, Range] = {}
    for node in walk(root):
        if not is_float(node.dtype):
            whole = Range(0, 1) if node.dtype == BOOL else Range(*value_range(node.dtype))
            found = _unwrapped(node, known)
            known[node] = found if found and found.within(*whole) else whole
    return known[root]


def _unwrapped(node: Expr, known: dict[Expr, Range]) -> Range | None:
    """If the node's dtype were wide enough for any result."""
    match node:
        case Const():
            return Range(node.value, node.value)
        case Read(Constant(data=data)) if data.size:
            return Range(int(data.min()), int(data.max()))
        case Cast(value):
            return known.get(value)
        case Select(_, then, otherwise):
            ends = *known[then], *known[otherwise]
            return Range(min(ends), max(ends))
        case Call(op, (left, right)) if node.dtype != BOOL:
            return _combined(op, known[left], known[right])
    return None


def _combined(op: str, a: Range, b: Range) -> Range | None:
    match op:
        case "add":
            return Range(a.least + b.least, a.greatest + b.greatest)
        case "sub":
            return Range(a.least - b.greatest, a.greatest - b.least)
        case "minimum":
            return Range(*map(min, a, b))
        case "maximum":
            return Range(*map(max, a, b))
        case "and" if max(a.least, b.least) >= 0:
            return Range(0, min(each.greatest for each in (a, b) if each.least >= 0))
        case "shr":
            return Range(min(a.least, 0), max(a.greatest, 0))
    return None
