"""Extents of a reduction that depend on outer axes, or on data.

The first kind is the greatest such extent, with a condition that trims it. The second is `OPEN`, with a `Below`; its
axis is handed out as data, so that every read that it moves is checked.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.dsl import scalars
from tilewright.dsl.bounds import span
from tilewright.dsl.conditions import FALSE, TRUE, all_of
from tilewright.dsl.dtypes import INT64, UINT64, is_integer
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import OPEN, Axis, Below, Call, Reduce, Select, call, cast, const, select
from tilewright.dsl.facts import Facts
from tilewright.dsl.handles import Tensor, as_position
from tilewright.dsl.index import Index, Var, maximum
from tilewright.dsl.nodes import Expr
from tilewright.dsl.recording import recording
from tilewright.dsl.reducers import greatest
from tilewright.dsl.scalars import Scalar, as_condition, as_scalar
from tilewright.dsl.simplify import simplify_index
from tilewright.dsl.spec import as_extent


class Extent(NamedTuple):
    largest: Index
    actual: Scalar | None = None  # if that differs from point to point


def is_dependent(given: Any) -> bool:
    if isinstance(given, Tensor):
        return True
    return isinstance(given, Scalar) and as_fixed(given) is None


def as_fixed(value: Scalar) -> Index | None:
    index = scalars.as_index(value)
    return index if index is not None and all(var.is_size for var in index.variables) else None


def extent_of(given: Any) -> Extent:
    if not is_dependent(given):
        return Extent(as_extent(Scalar(as_position(given)) if isinstance(given, Scalar) else given))
    value = as_scalar(given[()] if isinstance(given, Tensor) and not given.ndim else given)
    if not is_integer(value.dtype):
        raise Error(f"an extent is a whole number, not {value.dtype}: convert it with .astype('int32')")
    index = scalars.as_index(value)
    around = recording().extents
    largest = None if index is None or OPEN in [around.get(var) for var in index.variables] else _most(index, around)
    return Extent(OPEN if largest is None else largest, value)


def _most(index: Index, around: Mapping[Var, Index]) -> Index | None:
    facts = Facts().assume(all_of(requirement.cond for requirement in recording().requirements))
    region = span(index, around, facts)
    return region and simplify_index(maximum(region.hi, 0), facts)


def counter_of(axis: Axis) -> Scalar:
    position = axis.var.index
    return Scalar(call("xor", position, const(0, INT64)) if axis.extent is OPEN else position, True)


def reaches(axis: Axis, actual: Scalar) -> Expr:
    """Whether the axis has not yet come to its actual extent."""
    if axis.extent is not OPEN:
        return as_condition(counter_of(axis) < actual)
    signed = scalars.binary("minimum", actual, OPEN.offset) if actual.dtype == UINT64 else actual
    return Below(axis.var.index, cast(signed.node, INT64))


def _in_turn(cond: Expr) -> Iterator[Expr]:
    """The parts of a conjunction, in the order in which they are evaluated."""
    match cond:
        case Call("and", (first, second)):
            yield from (*_in_turn(first), *_in_turn(second))
        case Select(first, second, otherwise) if otherwise is FALSE:
            yield from (*_in_turn(first), *_in_turn(second))
        case _:
            yield cond


def longest_run(var: Var, where: Expr, others: Sequence[Axis]) -> tuple[Expr, int]:
    """The furthest that `where` lets the open axis go at any point of `others`, and what a step of `var` adds to it."""
    parts = list(_in_turn(where))
    ends = [(at, part) for at, part in enumerate(parts) if isinstance(part, Below) and var in part.index.variables]
    if not ends:  # no term counts
        return const(0, INT64), 1
    at, below = ends[0]
    assert isinstance(below.index, Index)
    needed: Expr = TRUE
    for part in reversed(parts[:at]):
        if part.variables.isdisjoint(below.index.variables):
            needed = part if needed is TRUE else select(part, needed, FALSE)
    limit = call("minimum", below.limit, const(OPEN.offset, INT64))
    axes = tuple(axis for axis in others if axis.var in limit.variables | needed.variables)
    none = const(0, INT64)
    furthest = Reduce(greatest(INT64), axes, (limit,), needed, (none,)) if axes else select(needed, limit, none)
    return furthest, below.index.coefficient(var)
