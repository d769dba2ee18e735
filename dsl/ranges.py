"""The values that an integer expression can take, from its dtypes, its operations and what is known of its leaves."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilewright.dsl.dtypes import BOOL, is_float, value_range
from tilewright.dsl.expr import Call, Cast, Const, Read, Select, walk
from tilewright.dsl.facts import INF, Facts
from tilewright.dsl.index import Index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.tensors import Constant


class Range(NamedTuple):
    """Inclusive. It may be loose, but is never too small."""

    least: int
    greatest: int

    def within(self, least: int, greatest: int) -> bool:
        return least <= self.least and self.greatest <= greatest


def range_of(root: Expr) -> Range:
    def of_constants(node: Expr) -> Range | None:
        data = node.array.data if isinstance(node, Read) and isinstance(node.array, Constant) else None
        return Range(int(data.min()), int(data.max())) if data is not None and data.size else None

    return _range(root, of_constants)


def range_whatever_is_read(root: Expr, facts: Facts) -> Range:
    """It holds in lanes that are masked too, whose reads give any value."""

    def of_indices(node: Expr) -> Range | None:
        least, greatest = facts.interval(node) if isinstance(node, Index) else (-INF, INF)
        return Range(int(least), int(greatest)) if least > -INF and greatest < INF else None

    return _range(root, of_indices)


def _range(root: Expr, given: Callable[[Expr], Range | None]) -> Range:
    known: dict[Expr, Range] = {}
    for node in walk(root, operands=_integer_operands):
        if node.dtype == BOOL:
            known[node] = Range(0, 1)
        else:
            whole, found = Range(*value_range(node.dtype)), given(node) or _unwrapped(node, known)
            known[node] = found if found and found.within(*whole) else whole
    return known[root]


def _integer_operands(node: Expr) -> list[Expr]:
    is_arithmetic = isinstance(node, Call | Cast | Select) and node.dtype != BOOL
    return [each for each in node.operands if not is_float(each.dtype)] if is_arithmetic else []


def _unwrapped(node: Expr, known: dict[Expr, Range]) -> Range | None:
    """If the node's dtype were wide enough for any result."""
    match node:
        case Const():
            return Range(node.value, node.value)
        case Cast(value):
            return known.get(value)
        case Select(_, then, otherwise):
            ends = *known[then], *known[otherwise]
            return Range(min(ends), max(ends))
        case Call(op, (left, right)):
            return _combined(op, known[left], known[right])
    return None


def _combined(op: str, a: Range, b: Range) -> Range | None:
    match op:
        case "add":
            return Range(a.least + b.least, a.greatest + b.greatest)
        case "sub":
            return Range(a.least - b.greatest, a.greatest - b.least)
        case "mul":
            products = [x * y for x in a for y in b]
            return Range(min(products), max(products))
        case "floordiv" if b.least > 0:
            quotients = [x // y for x in a for y in b]
            return Range(min(quotients), max(quotients))
        case "mod" if b.least > 0:
            return Range(0, b.greatest - 1)
        case "shr" if b.least == b.greatest and 0 <= b.least < 64:
            return Range(a.least >> b.least, a.greatest >> b.least)
        case "minimum":
            return Range(*map(min, a, b))
        case "maximum":
            return Range(*map(max, a, b))
        case "and" if max(a.least, b.least) >= 0:
            return Range(0, min(each.greatest for each in (a, b) if each.least >= 0))
        case "shr":
            return Range(min(a.least, 0), max(a.greatest, 0))
    return None
