"""Counting through loops of fixed extent: the items of a group, or the registers of one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from tilewright.dsl.analysis import Role
from tilewright.dsl.expr import Read, row_major, substitute
from tilewright.dsl.index import Index, IndexLike, Var, as_index, fresh_var
from tilewright.schedules.plan.loops import Loop, LoopKind

Point: TypeAlias = dict[Var, Index]


def counting(name: str, count: int, kind: LoopKind = "unroll") -> Loop:
    return Loop(fresh_var(name), as_index(count), Role.POINT, (), kind)


def count_of(loops: Sequence[Loop]) -> int:
    return math.prod(loop.extent.offset for loop in loops)


def flat_index(loops: Sequence[Loop]) -> Index:
    """The number of an iteration of `loops`, counted in row-major order."""
    return row_major([loop.axis for loop in loops])


def point_of(loops: Sequence[Loop], number: IndexLike) -> Point:
    """The iteration of `loops` that has this number."""
    point, rest = {}, as_index(number)
    for loop in reversed(loops):
        point[loop.var], rest = rest % loop.extent, rest // loop.extent
    return point


def points_of(loops: Sequence[Loop]) -> list[Point]:
    return [point_of(loops, number) for number in range(count_of(loops))]


def at_point(read: Read, point: Point) -> Read:
    return Read(read.array, tuple(substitute(index, point) for index in read.indices))
