"""Barriers, and the rule that comes with them: every item of a work-group must reach each one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.codegen.gpu.points import at_point, flat_index, points_of
from tilewright.codegen.nest import (
    Assign,
    Barrier,
    Declare,
    Intrinsic,
    Issue,
    Let,
    Nest,
    Node,
    Repeat,
    Update,
    When,
    in_loops,
    nodes,
)
from tilewright.dsl.conditions import TRUE, all_of, conjuncts, is_zero, less
from tilewright.dsl.dtypes import FLOAT32
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import Read, Reducer, const, select
from tilewright.dsl.index import ZERO, Cond, Var, as_index, product
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import combine, merging
from tilewright.schedules.plan.arrays import Local, Shared
from tilewright.schedules.plan.loops import Loop

BARRIER = Barrier()
_FAN_IN = 16  # partial totals that an item combines between two barriers


def combine_across(
    totals: Sequence[Read],
    reducer: Reducer,
    parameters: Sequence[Expr],
    tile: Sequence[Loop],
    lane: Loop,
    items: Sequence[Loop],
    warp_size: int,
) -> Nest:
    """Afterwards each item's `totals` cover those of all iterations of `lane`, and are the same in all of them."""
    assert reducer.merge is not None
    others = [loop for loop in items if loop.var is not lane.var]
    near, steps = _combine_in_warps(totals, merging(reducer), parameters, tile, lane, items, warp_size)
    count, position = lane.extent.offset // near, lane.var.index // near
    first = is_zero(lane.var.index % near)  # one item speaks for those that already agree
    while count > 1:
        fan_in = count if count <= 2 * _FAN_IN else _FAN_IN
        shape = (product(loop.extent for loop in [*tile, *others]), as_index(count))
        partials, row = [Shared("partial", shape, total.dtype, False) for total in totals], flat_index([*tile, *others])
        block = position // fan_in * fan_in if count > fan_in else ZERO
        pairs = list(zip(partials, reducer.init, strict=True))
        values: list[Sequence[Expr]] = [
            [select(less(block + n, count), Read(partial, (row, block + n)), neutral) for partial, neutral in pairs]
            for n in range(fan_in)
        ]
        while len(values) > 1:
            values = [*values[2:], combine(reducer.merge, values[0], [*values[1], *parameters])]
        share = tuple(Assign(each, (row, position), total) for each, total in zip(partials, totals, strict=True))
        take = tuple(Assign(total.array, total.indices, value) for total, value in zip(totals, values[0], strict=True))
        steps += [*map(Declare, partials), *in_loops(tile, (When(first, share),)), BARRIER, *in_loops(tile, take)]
        first = all_of([first, is_zero(position % fan_in)])
        count, position = -(-count // fan_in), position // fan_in
    return tuple(steps)


def _combine_in_warps(
    totals: Sequence[Read],
    merger: Reducer,
    parameters: Sequence[Expr],
    tile: Sequence[Loop],
    lane: Loop,
    items: Sequence[Loop],
    warp_size: int,
) -> tuple[int, list[Node]]:
    """How many neighbouring iterations of `lane` can combine their totals by exchanging registers, and how."""
    place = flat_index(items)
    apart, group_size = place.coefficient(lane.var), product(loop.extent for loop in items).offset
    is_whole = warp_size and apart and group_size % warp_size == 0 == warp_size % apart
    is_held = all(loop.kind in ("unroll", "vector") for loop in tile) and all(x.dtype == FLOAT32 for x in totals)
    near = math.gcd(lane.extent.offset, warp_size // apart) if is_whole and is_held else 1
    theirs = [Read(Local("theirs", total.array.shape, FLOAT32, True), total.indices) for total in totals]
    steps: list[Node] = [Declare(each.array) for each in theirs if near > 1 and isinstance(each.array, Local)]
    for bit in range(near.bit_length() - 1):
        issues = [
            Issue((at_point(other, point),), ((at_point(own, point),), (const(apart << bit, FLOAT32),)))
            for point in points_of(tile)
            for own, other in zip(totals, theirs, strict=True)
        ]
        take = Update(tuple(x.array for x in totals), totals[0].indices, (*theirs, *parameters), merger)
        steps += [Intrinsic("exchange", tuple(issues)), *in_loops(tile, (take,))]
    return near, steps


def meets(nest: Nest) -> bool:
    """Whether items act together in it."""
    return any(isinstance(node, Barrier | Intrinsic) for node in nodes(nest))


def keep_together(nest: Nest, items: frozenset[Var], lanes: frozenset[Var], pending: Sequence[Cond] = ()) -> Nest:
    """Move the guards that differ between items inward, until none encloses a barrier.

    An item that a guard on one of `lanes` leaves without a point still has terms to add for the others, so those
    guards apply only after the last barrier.
    """
    last = max((position for position, node in enumerate(nest) if meets((node,))), default=-1)
    result: list[Node] = []
    for position, node in enumerate(nest):
        active = [cond for cond in pending if position >= last or lanes.isdisjoint(cond.variables)]
        if isinstance(node, Declare | Barrier | Intrinsic):
            result.append(node)
        elif not meets((node,)):
            guard, before = all_of(active), result[-1] if result else None
            if isinstance(before, When) and before.cond is guard and not before.otherwise and not meets(before.body):
                result[-1] = When(guard, (*before.body, node))
            else:
                result.append(node if guard is TRUE else When(guard, (node,)))
        elif isinstance(node, When):
            if not isinstance(node.cond, Cond):
                raise ScheduleError("work-items cannot cooperate under a condition that depends on data")
            uniform = [cond for cond in conjuncts(node.cond) if items.isdisjoint(cond.variables)]
            varying = [cond for cond in conjuncts(node.cond) if cond not in uniform]
            body = keep_together(node.body, items, lanes, [*active, *varying])
            result += [When(all_of(uniform), body)] if uniform else body
        else:
            if not isinstance(node, Repeat):
                raise ScheduleError("work-items cannot cooperate inside a loop whose extent depends on data")
            if not items.isdisjoint(node.extent.variables):
                raise ScheduleError(f"work-items cannot cooperate inside {node.var}, whose extent differs between them")
            body = keep_together(node.body, items, lanes, active)
            result.append(replace(node, body=body, partition=(), peel=()))
    return tuple(result)


def guard_reuse(nest: Nest) -> Nest:
    """End each loop that has barriers with one, so that no item overwrites what another still reads."""
    result: list[Node] = []
    for node in nest:
        if isinstance(node, When | Let) and meets(node.body):
            node = replace(node, body=guard_reuse(node.body))
        elif isinstance(node, Repeat) and meets(node.body):
            body = guard_reuse(node.body)
            repeats = node.kind in ("serial", "unroll") and node.extent.constant != 1
            node = replace(node, body=_ending_in_barrier(body) if repeats else body)
        result.append(node)
    return tuple(result)


def _ending_in_barrier(nest: Nest) -> Nest:
    last = nest[-1]
    if isinstance(last, When | Repeat | Let) and meets(last.body):
        return (*nest[:-1], replace(last, body=_ending_in_barrier(last.body)))
    return nest if isinstance(last, Barrier) else (*nest, BARRIER)
