"""Barriers, and the rule that comes with them: every item of a work-group must reach each one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.codegen import ir
from tilewright.codegen.lower.loops import Loop
from tilewright.codegen.lower.nest import Assign, Declare, Nest, Node, Repeat, Shared, Special, When, nodes
from tilewright.dsl.conditions import TRUE, all_of, conjuncts, is_zero, less
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import Read, ReduceKind, combine, identity, row_major, select
from tilewright.dsl.index import ZERO, Cond, Index, Var, as_index, product
from tilewright.dsl.nodes import Expr

BARRIER = Special("barrier()", lambda vectoriser, context: vectoriser.code.add(ir.Barrier()))
_FAN_IN = 16  # partial totals that an item combines between two barriers


def flat_index(loops: Sequence[Loop]) -> Index:
    """The number of an iteration of `loops`, counted in row-major order."""
    return row_major([loop.axis for loop in loops])


def in_loops(loops: Sequence[Loop], body: Nest) -> Nest:
    for loop in reversed(loops):
        body = (Repeat(loop.var, loop.extent, loop.kind, body, ZERO, loop.extent),)
    return body


def combine_across(total: Read, kind: ReduceKind, tile: Sequence[Loop], lane: Loop, items: Sequence[Loop]) -> Nest:
    """Afterwards each item's `total` covers those of all iterations of `lane`, and is the same in all of them."""
    others = [loop for loop in items if loop.var is not lane.var]
    steps: list[Node] = []
    count, position = lane.extent.offset, lane.var.index
    first: Cond = TRUE  # one item speaks for those that already agree
    while count > 1:
        fan_in = count if count <= 2 * _FAN_IN else _FAN_IN
        shape = (product(loop.extent for loop in [*tile, *others]), as_index(count))
        partial, row = Shared("partial", shape, total.dtype, False), flat_index([*tile, *others])
        block = position // fan_in * fan_in if count > fan_in else ZERO
        values: list[Expr] = [
            select(less(block + n, count), Read(partial, (row, block + n)), identity(kind, total.dtype))
            for n in range(fan_in)
        ]
        while len(values) > 1:
            values = [*values[2:], combine(kind, *values[:2])]
        steps += [
            Declare(partial),
            *in_loops(tile, (When(first, (Assign(partial, (row, position), total),)),)),
            BARRIER,
        ]
        steps += in_loops(tile, (Assign(total.array, total.indices, values[0]),))
        first = all_of([first, is_zero(position % fan_in)])
        count, position = -(-count // fan_in), position // fan_in
    return tuple(steps)


def meets(nest: Nest) -> bool:
    return any(isinstance(node, Special) for node in nodes(nest))


def keep_together(nest: Nest, items: frozenset[Var], lanes: frozenset[Var], pending: Sequence[Cond] = ()) -> Nest:
    """Move the guards that differ between items inward, until none encloses a barrier.

    An item that a guard on one of `lanes` leaves without a point still has terms to add for the others, so those
    guards apply only after the last barrier.
    """
    last = max((position for position, node in enumerate(nest) if meets((node,))), default=-1)
    result: list[Node] = []
    for position, node in enumerate(nest):
        active = [cond for cond in pending if position >= last or lanes.isdisjoint(cond.variables)]
        if isinstance(node, Declare | Special):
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
            assert isinstance(node, Repeat)
            if not items.isdisjoint(node.extent.variables):
                raise ScheduleError(f"work-items cannot cooperate inside {node.var}, whose extent differs between them")
            body = keep_together(node.body, items, lanes, active)
            result.append(replace(node, body=body, partition=(), peel=()))
    return tuple(result)


def guard_reuse(nest: Nest) -> Nest:
    """End each loop that has barriers with one, so that no item overwrites what another still reads."""
    result: list[Node] = []
    for node in nest:
        if isinstance(node, When) and meets(node.body):
            node = replace(node, body=guard_reuse(node.body))
        elif isinstance(node, Repeat) and meets(node.body):
            body = guard_reuse(node.body)
            repeats = node.kind in ("serial", "unroll") and node.extent.constant != 1
            node = replace(node, body=_ending_in_barrier(body) if repeats else body)
        result.append(node)
    return tuple(result)


def _ending_in_barrier(nest: Nest) -> Nest:
    last = nest[-1]
    if isinstance(last, When | Repeat) and meets(last.body):
        return (*nest[:-1], replace(last, body=_ending_in_barrier(last.body)))
    return nest if last is BARRIER else (*nest, BARRIER)
