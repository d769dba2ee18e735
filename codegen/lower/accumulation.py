"""The part of a nest that gathers a reduction: its accumulators, level by level, and the loops that fill them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from tilewright.codegen.lower.blocks import Level, chain, is_innermost, next_level
from tilewright.codegen.nest import Assign, Declare, Let, Nest, Update, When, guarded
from tilewright.dsl.analysis import Role
from tilewright.dsl.dtypes import INT32, INT64, is_float
from tilewright.dsl.expr import OPEN, Read, Reduce, Reducer, call, const, reads, split_condition
from tilewright.dsl.extents import longest_run
from tilewright.dsl.index import Index, ceil_div, fresh_var
from tilewright.dsl.limits import MOST_ROUNDINGS
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import accumulates_rounding, compensated, greatest, merging
from tilewright.dsl.stages import positions
from tilewright.schedules.plan.arrays import Local, Spilled
from tilewright.schedules.plan.loops import Guard, Loop
from tilewright.schedules.plan.plans import Plan

_NARROW_ROOM = 2**13  # times as many roundings in float32 stay within the eps of float16, bfloat16 or tf32
_LARGE_TILE = 32  # accumulators; with a second set of so many in its registers, an H200 can take twice as long


class Wrap(Protocol):
    def __call__(self, loops: Sequence[Loop], guards: Sequence[Guard], body: Nest, hosts: bool = False) -> Nest: ...


class Evaluate(Protocol):
    def __call__(
        self, values: Sequence[Expr], use: Callable[..., Nest], around: Sequence[Loop] | None = None
    ) -> Nest: ...


class _Totals(NamedTuple):
    """Accumulators with an element for each iteration of `tile`."""

    arrays: tuple[Local, ...]
    tile: Sequence[Loop]

    @property
    def at(self) -> tuple[Index, ...]:
        return positions(loop.axis for loop in self.tile)

    @property
    def elements(self) -> list[Read]:
        return [Read(array, self.at) for array in self.arrays]


class Accumulation:
    """`wrap` puts statements in loops, and `evaluate` gives values to statements, as the stage's builder does."""

    def __init__(self, plan: Plan, wrap: Wrap, evaluate: Evaluate) -> None:
        self._plan, self._wrap, self._evaluate = plan, wrap, evaluate
        self._declared = 0  # counted to give each accumulator its own name

    def scheduled(self, reduction: Reduce, loops: list[Loop], guards: list[Guard]) -> tuple[Nest, list[Read]]:
        """The stage's own reduction, whose conditions on indices are among `guards`; and where its totals are."""
        together = [loop for loop in loops if loop.reduces and loop.kind == "vector"]
        together += [self._plan.loops.across] if self._plan.loops.across else []
        halvings = sum(max(loop.extent.offset - 1, 0).bit_length() for loop in together)
        room = max(self._room(reduction) - halvings, 8)
        on_data = reduction.having(where=split_condition(reduction.where)[1])
        tile = [loop for loop in loops if not loop.reduces]
        return self._total(on_data, tile, (), loops, guards, room, False)

    def as_written(self, reduction: Reduce, lanes: Sequence[Loop]) -> tuple[Nest, list[Read]]:
        """One inside the statement being built, each of whose `lanes` has totals of its own."""
        loops = [Loop(x.var, x.extent, Role.TERM, (at,), open=x.extent is OPEN) for at, x in enumerate(reduction.axes)]
        return self._total(reduction, [], lanes, loops, [], self._room(reduction), True)

    def _total(
        self,
        reduction: Reduce,
        tile: Sequence[Loop],
        lanes: Sequence[Loop],
        loops: list[Loop],
        guards: list[Guard],
        room: float,
        fresh: bool,
    ) -> tuple[Nest, list[Read]]:
        closed, bind = self.close(loops, guards, reduction.where, lanes)
        nest, totals = self._gather(reduction, tile, lanes, closed, guards, room, fresh)
        declared = tuple(node for node in nest if isinstance(node, Declare)) if closed != loops else ()
        rest = tuple(node for node in nest if node not in declared) if declared else nest
        return (*declared, *bind(rest)), totals.elements[: len(reduction.init)]

    def close(
        self, loops: list[Loop], guards: list[Guard], where: Expr, lanes: Sequence[Loop] = ()
    ) -> tuple[list[Loop], Callable[[Nest], Nest]]:
        """`loops` with an end for each open one, the furthest that any of their points needs; and what finds those."""
        closed, searches = list(loops), []
        for at, loop in enumerate(loops):
            if not loop.open:
                continue
            limit, step = longest_run(loop.var, where, ())
            own = {each.var for each in loops if each.rank[0] == loop.rank[0]}
            known = [guard for guard in guards if own.isdisjoint(guard.cond.variables)]
            moving = limit.variables.union(*[guard.cond.variables for guard in known])
            self._declared += 1
            furthest, count = Local(f"count{self._declared}", (), INT64, True), fresh_var(f"{loop.name}_count")
            over = [each for each in closed if each.var in moving and each.var not in own]
            widen = self._update(_Totals((furthest,), ()), [limit], greatest(INT64), [*over, *lanes])
            search = self._wrap(over, known, widen)
            searches.append((count, furthest, search))
            closed[at] = replace(loop, extent=ceil_div(count.index, step))

        def bind(body: Nest) -> Nest:
            for count, furthest, search in reversed(searches):
                start = Declare(furthest), Assign(furthest, (), const(0, INT64))
                body = (*start, *search, Let(count, OPEN + 1, Read(furthest, ()), body))
            return body

        return closed, bind

    def _room(self, reduction: Reduce) -> float:
        """How many additions a term may pass through."""
        if not accumulates_rounding(reduction.reducer):
            return math.inf
        ends = [*[read.dtype for read in reads(*reduction.terms)], *[each.dtype for each in self._plan.stage.arrays]]
        is_narrow = reduction.dtype.itemsize > 2 and all(is_float(dtype) and dtype.itemsize == 2 for dtype in ends)
        return MOST_ROUNDINGS * (_NARROW_ROOM if is_narrow or self._plan.tensor_cores else 1)

    def _declare(
        self, start: Sequence[Expr], tile: Sequence[Loop], lanes: Sequence[Loop], kind: type[Local] = Local
    ) -> tuple[Nest, _Totals]:
        self._declared += 1
        stem = f"total{self._declared}" if self._declared > 1 else "total"
        shape = tuple(loop.extent for loop in [*tile, *lanes])
        names = [stem, *[f"{stem}_{position}" for position in range(1, len(start))]]
        arrays = tuple(kind(name, shape, value.dtype, True) for name, value in zip(names, start, strict=True))
        totals = _Totals(arrays, [*tile, *lanes])
        return (*map(Declare, arrays), *self._wrap(tile, [], self._set(totals, start))), totals

    def _set(self, totals: _Totals, values: Sequence[Expr]) -> Nest:
        def assign(*known: Expr) -> Nest:
            return tuple(Assign(array, totals.at, value) for array, value in zip(totals.arrays, known, strict=True))

        return self._evaluate(values, assign, totals.tile)

    def _update(
        self, totals: _Totals, terms: Sequence[Expr], reducer: Reducer, around: Sequence[Loop] | None = None
    ) -> Nest:
        return self._evaluate(terms, lambda *known: (Update(totals.arrays, totals.at, known, reducer),), around)

    def _step(self, reduction: Reduce, totals: _Totals) -> Nest:
        """Count one term."""
        update = self._update(totals, reduction.terms, reduction.reducer)
        return self._evaluate([reduction.where], lambda where: guarded(where, update))

    def _gather(
        self,
        reduction: Reduce,
        tile: Sequence[Loop],
        lanes: Sequence[Loop],
        loops: list[Loop],
        guards: list[Guard],
        room: float,
        fresh: bool,
    ) -> tuple[Nest, _Totals]:
        """Accumulators over `tile`, and over the `lanes` that run around them, with the terms of `loops` in them."""
        level = None if reduction.reducer.is_ordered else next_level(loops, fresh, room)
        if level is None:
            declared, totals = self._declare(reduction.init, tile, lanes)
            return (*declared, *self._wrap(loops, guards, self._step(reduction, totals), True)), totals
        merger = merging(reduction.reducer)
        merger = compensated(merger) if level.compensated else merger
        is_large = math.prod(loop.extent.offset for loop in tile) >= _LARGE_TILE
        start = [*reduction.init, *merger.init[len(reduction.init) :]]
        declared, totals = self._declare(start, tile, lanes, Spilled if is_large else Local)
        emptied = reduction.having(init=reduction.reducer.init)
        if level.room == math.inf > room and (period := self._pipelined_period(loops, level)):
            return (*declared, *self._gather_counting(emptied, totals, merger, loops, guards, *period)), totals
        inner = level.inner
        own = [loop for loop in inner if not loop.reduces or loop.kind == "vector" and is_innermost(inner)]
        inside = [guard for guard in guards if any(loop.var in guard.cond.variables for loop in inner)]
        body, part = self._gather(emptied, own, lanes, inner, inside, level.room, True)
        terms = [*part.elements[: len(reduction.init)], *reduction.parameters]
        body += self._wrap(own, [], self._update(totals, terms, merger, part.tile))
        return (*declared, *self._wrap(level.outer, [g for g in guards if g not in inside], body, True)), totals

    def _pipelined_period(self, loops: list[Loop], level: Level) -> tuple[int, int] | None:
        """The position of a double-buffered loop that `level` would restart, and its iterations in one block."""
        doubled = {loop.var for _, loop, share in self._plan.shares if share.slots > 1}
        at = next((at for at, loop in enumerate(loops) if loop.var in doubled), None)
        if at is None or self._plan.tensor_cores or not all(loop.reduces for loop in loops[: at + 1]):
            return None
        is_restarted = any(loop.var in doubled for loop in level.inner)
        return (at, int(chain(level.inner) // max(chain(loops[at + 1 :]), 1))) if is_restarted else None

    def _gather_counting(
        self,
        reduction: Reduce,
        totals: _Totals,
        merger: Reducer,
        loops: list[Loop],
        guards: list[Guard],
        at: int,
        period: int,
    ) -> Nest:
        """The same blocks with no loop of their own: every `period` iterations of `loops[at]`, the part is merged."""
        declared, part = self._declare(reduction.init, totals.tile, ())
        merge = self._update(totals, [*part.elements, *reduction.parameters], merger, part.tile)
        count = Local("steps", (), INT32, True)
        reset, counted = Assign(count, (), const(0, INT32)), call("add", Read(count, ()), const(1, INT32))
        flush = (*self._wrap(totals.tile, [], merge + self._set(part, reduction.init)), reset)
        inside = [guard for guard in guards if any(loop.var in guard.cond.variables for loop in loops[at + 1 :])]
        body = (
            *self._wrap(loops[at + 1 :], inside, self._step(reduction, part), True),
            Assign(count, (), counted),
            When(call("eq", Read(count, ()), const(period, INT32)), flush),
        )
        steps = self._wrap(loops[: at + 1], [guard for guard in guards if guard not in inside], body, True)
        return (*declared, Declare(count), reset, *steps, *self._wrap(totals.tile, [], merge))
