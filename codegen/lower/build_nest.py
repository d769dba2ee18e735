"""From a planned stage to its loop nest: guards as far out as they go, accumulators, and the stages inside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby

from tilewright.codegen.bounds import span
from tilewright.codegen.gpu.together import combine_across
from tilewright.codegen.lower.loops import Guard, Loop
from tilewright.codegen.lower.nest import Assign, Declare, Hint, Local, Nest, Node, Repeat, When
from tilewright.codegen.lower.plan import Plan, Prefetching
from tilewright.codegen.normalise.reductions import restrict
from tilewright.dsl.conditions import TRUE, NonNegative, all_of, conjuncts, is_zero, non_negative
from tilewright.dsl.dtypes import is_float
from tilewright.dsl.expr import (
    Array,
    Read,
    Reduce,
    call,
    can_fail,
    const,
    identity,
    reached,
    select,
    split_condition,
    transform,
)
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.handles import in_range
from tilewright.dsl.index import ZERO, Index, substitute_index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.work import widest_itemsize
from tilewright.runtime.targets import CpuTarget, Target

_CHAINED = ("parallel", "group", "item", "vector")  # adjacent loops of these kinds run as one


def build_nest(plan: Plan, target: Target, stored: dict[Array, Plan] | None = None) -> Nest:
    return _Builder(plan, target, dict(stored or {})).build()


def _guarded(cond: Expr, body: Nest) -> Nest:
    return body if cond is TRUE else (When(cond, body),)


class _Builder:
    def __init__(self, plan: Plan, target: Target, stored: dict[Array, Plan]) -> None:
        self.plan, self.stage, self.target = plan, plan.stage, target
        self.stored = stored | {each.stage.array: each for each in plan.attached}
        self.totals = 0  # counted to give each its own name
        self.itemsize = widest_itemsize(self.stage.body)
        self.lanes = [loop for loop in plan.loops.order if loop.kind == "vector"]  # around the statement being built

    def build(self) -> Nest:
        stage, order, guards = self.stage, self.plan.loops.order, self.plan.loops.guards
        if stage.combine:
            return self._loops(order, guards, self._scatter(), True)
        if stage.reduction is None:
            return self._loops(order, guards, self._assign(stage.array, stage.at, stage.body), True)
        first = next(position for position, loop in enumerate(order) if loop.reduces)
        inner = order[first:]
        if inner[0].kind == "vector":  # the lanes are one vector, whichever of them reduce
            first = next(position for position, loop in enumerate(order) if loop.kind == "vector")
            inner = order[first:]
        counted = conjuncts(split_condition(stage.reduction.where)[0])
        guards = guards + [Guard(cond, of_terms=True) for cond in counted]
        rest = [g for g in guards if g.of_terms or any(loop.var in g.cond.variables for loop in inner)]
        outer = [guard for guard in guards if guard not in rest]
        return self._loops(order[:first], outer, self._reduce(stage.reduction, inner, rest), True)

    def _loops(self, loops: Sequence[Loop], guards: Sequence[Guard], body: Nest, hosts: bool = False) -> Nest:
        """Wrap `body` in `loops`. With `hosts`, they also hold the stages that are computed at them."""
        pending = list(guards)
        lanes = self.target.vector_bytes // self.itemsize if isinstance(self.target, CpuTarget) else 0
        chains = [list(run) for _, run in groupby(loops, lambda loop: loop.kind if loop.kind in _CHAINED else loop)]
        for *around, last in reversed(chains):
            counters = {loop.var for loop in (*around, last)}
            here = [guard for guard in pending if not counters.isdisjoint(guard.cond.variables)]
            pending = [guard for guard in pending if counters.isdisjoint(guard.cond.variables)]
            body = _guarded(all_of(guard.cond for guard in here), (self._hosted(last) if hosts else ()) + body)
            versioned = hosts and last.kind != "vector"
            partition = tuple(loop.var for loop in (*around, last) if loop.partition and versioned)
            peel = tuple(guard.cond for guard in self.plan.loops.guards if guard.peel in counters and versioned)
            body = (Repeat(last.var, last.extent, last.kind, body, ZERO, last.extent, lanes, partition, peel),)
            for loop in reversed(around):
                body = (Repeat(loop.var, loop.extent, loop.kind, body, ZERO, loop.extent, lanes),)
        return _guarded(all_of(guard.cond for guard in pending), body)

    def _hosted(self, loop: Loop) -> Nest:
        hosted: list[Node] = []
        for each in reversed(self.plan.attached):
            if each.place and each.place.loop == loop and each.storage:
                hosted += [Declare(each.storage), *build_nest(each, self.target, self.stored)]
        hosted += [hint for each in self.plan.prefetches if each.at == loop for hint in self._prefetch(each)]
        return tuple(hosted)

    def _prefetch(self, wanted: Prefetching) -> Nest:
        """Hints for what the unrolled and vector loops inside `wanted.at` will touch first."""
        order = self.plan.loops.order
        inner = order[order.index(wanted.at) + 1 :]
        tile = [loop for loop in inner if loop.kind in ("unroll", "vector")]
        ahead = dict.fromkeys([*[loop.var for loop in inner if loop not in tile], *dict(self.stage.nested_axes)], ZERO)
        ahead[wanted.ahead.var] = wanted.ahead.var.index + wanted.distance
        hints: list[Node] = []
        for access in [*self.stage.reads, Read(self.stage.array, self.stage.at)]:
            located = self._localise(access)
            if access.array is wanted.array and isinstance(located, Read) and located.static is not None:
                hint = Hint(located.array, tuple(substitute_index(index, ahead) for index in located.static))
                hints += self._loops([loop for loop in tile if loop.var in access.variables], [], (hint,))
        return tuple(hints)

    def _localise(self, node: Expr) -> Expr:
        """Reads of a stage that is computed inside a loop go to the part of it that is stored."""
        plan = self.stored.get(node.array) if isinstance(node, Read) else None
        if plan is None or plan.storage is None:
            return node
        pairs = zip(node.operands, plan.origin, strict=True)
        return Read(plan.storage, tuple(i - start if isinstance(i, Index) else i for i, start in pairs))

    def _evaluate(self, values: Sequence[Expr], use: Callable[..., Nest]) -> Nest:
        """`use(*values)`, after loops for the reductions in them."""
        before: list[Node] = []
        values = [transform(value, self._localise) for value in values]
        for position in range(len(values)):
            while reduction := next(
                (n for n in reversed(list(reached(values[position]))) if isinstance(n, Reduce)), None
            ):
                reduction, path = _first_needed(values[position], reduction)
                statements, total = self._reduce_as_written(restrict(reduction, path))
                before += statements
                values = [swap(value, {reduction: total}) for value in values]
        return (*before, *use(*values))

    def _assign(self, array: Array, at: tuple[Expr, ...], value: Expr) -> Nest:
        place = self._localise(Read(array, at))
        assert isinstance(place, Read)
        return self._evaluate([value], lambda known: (Assign(place.array, place.indices, known),))

    def _scatter(self) -> Nest:
        stage = self.stage

        def update(*at: Expr) -> Nest:
            write = self._evaluate([stage.body], lambda value: (Assign(stage.array, at, value, stage.combine),))
            return _guarded(in_range(list(zip(at, stage.array.shape, strict=True))), write)

        return self._evaluate([stage.where], lambda where: _guarded(where, self._evaluate(stage.at, update)))

    def _accumulators(self, reduction: Reduce, tile: Sequence[Loop], start: Expr) -> tuple[Nest, list[Read]]:
        """The total and, for a position, the extreme so far. Inside vector loops each lane has its own."""
        starts = [start]
        if reduction.kind in ("argmax", "argmin"):
            starts.append(identity(reduction.kind, reduction.term.dtype))
        shape, at = tuple(loop.extent for loop in tile), tuple(loop.var.index for loop in tile)
        names = [f"{name}{self.totals + 1 if self.totals else ''}" for name in ("total", "extreme")]
        self.totals += 1
        arrays = [Local(name, shape, s.dtype, True) for name, s in zip(names, starts, strict=False)]
        clear = tuple(Assign(array, at, value) for array, value in zip(arrays, starts, strict=True))
        return (*map(Declare, arrays), *clear), [Read(array, at) for array in arrays]

    def _step(self, reduction: Reduce, totals: list[Read], where: Expr) -> Nest:
        """Count one term."""
        total = totals[0]

        def update(term: Expr, label: Expr) -> Nest:
            if len(totals) == 1:
                return (Assign(total.array, total.indices, term, reduction.kind),)
            extreme = totals[1]
            better = call("lt", *((extreme, term) if reduction.kind == "argmax" else (term, extreme)))
            if is_float(term.dtype):
                better = call("or", better, call("and", call("ne", term, term), call("eq", extreme, extreme)))
            better = call("or", better, call("lt", total, const(0, total.dtype)))
            keep = Assign(total.array, total.indices, label), Assign(extreme.array, extreme.indices, term)
            return (When(better, keep),)

        counted = self._evaluate([reduction.term, reduction.label], update)
        return self._evaluate([where], lambda known: _guarded(known, counted))

    def _reduce_as_written(self, reduction: Reduce) -> tuple[Nest, Expr]:
        start, totals = self._accumulators(reduction, self.lanes, reduction.init)
        body = self._step(reduction, totals, reduction.where)
        for var, extent in reversed(reduction.axes):
            body = (Repeat(var, extent, "serial", body, ZERO, extent),)
        return (*start, *body), totals[0]

    def _reduce(self, reduction: Reduce, loops: list[Loop], guards: list[Guard]) -> Nest:
        """The loops from the first reduction loop inward, then the rest of the body on their totals."""
        stage = self.stage
        points = [guard for guard in guards if not guard.of_terms]
        lanes = {loop.var for loop in loops if loop.kind == "vector"}
        skipped = [g for g in points if can_fail(reduction) or not g.padded and lanes.isdisjoint(g.cond.variables)]
        counted = skipped + [guard for guard in guards if guard.of_terms]

        def store(total: Expr) -> Nest:
            self.lanes = [loop for loop in self.lanes if not loop.reduces]
            return self._assign(stage.array, stage.at, swap(stage.body, {reduction: total}))

        tile = [loop for loop in loops if not loop.reduces]
        lane = self.plan.loops.across
        leader = is_zero(lane.var.index) if lane else TRUE
        init = select(leader, reduction.init, identity(reduction.kind, reduction.dtype))
        start, totals = self._accumulators(reduction, tile, init)
        terms = self._gather(reduction, totals, loops, counted, False)
        if lane:
            around = self.plan.place.around if self.plan.place else self.plan.loops.order
            terms += combine_across(totals[0], reduction.kind, tile, lane, [x for x in around if x.kind == "item"])
            points += [] if self.plan.place else [Guard(leader)]
        return (*self._start(start, tile), *terms, *self._store_tile(tile, points, store(totals[0])))

    def _store_tile(self, tile: list[Loop], guards: list[Guard], store: Nest) -> Nest:
        """On a CPU, a tile that lies wholly inside is stored without the masks that symbolic sizes would need."""
        masked = self._loops(tile, guards, store)
        open_ended = [g for g in guards if g.padded and any(var.is_size for var in g.cond.variables)]
        extents = {loop.var: loop.extent for loop in tile}
        spans = [
            span(g.cond.index, extents, self.plan.loops.inside) for g in open_ended if isinstance(g.cond, NonNegative)
        ]
        least = [each.lo for each in spans if each]
        lanes = {loop.var for loop in tile if loop.kind == "vector"}
        on_lanes = any(lanes & guard.cond.variables for guard in open_ended)
        if not isinstance(self.target, CpuTarget) or not on_lanes or len(least) < len(open_ended):
            return masked
        rest = [guard for guard in guards if guard not in open_ended]
        return (When(all_of(map(non_negative, least)), self._loops(tile, rest, store), masked),)

    def _start(self, start: Nest, tile: Sequence[Loop]) -> Nest:
        clear = tuple(node for node in start if not isinstance(node, Declare))
        return (*[node for node in start if isinstance(node, Declare)], *self._loops(tile, [], clear))

    def _gather(
        self, reduction: Reduce, totals: list[Read], loops: list[Loop], guards: list[Guard], fresh: bool
    ) -> Nest:
        """Add the terms of `loops` to `totals`, through inner accumulators where those keep the work in registers."""
        cut = None if self.plan.loops.ordered else _inner_accumulators(loops, fresh)
        if cut is None:
            return self._loops(loops, guards, self._step(reduction, totals, split_condition(reduction.where)[1]), True)
        inner = loops[cut:]
        last = _inner_accumulators(inner, True) is None
        tile = [loop for loop in inner if not loop.reduces or last and loop.kind == "vector"]
        start, partial = self._accumulators(reduction, tile, identity(reduction.kind, reduction.dtype))
        inside = [guard for guard in guards if any(loop.var in guard.cond.variables for loop in inner)]
        merge = Assign(totals[0].array, totals[0].indices, partial[0], reduction.kind)
        body = (
            *self._start(start, tile),
            *self._gather(reduction, partial, inner, inside, True),
            *self._loops(tile, [], (merge,)),
        )
        return self._loops(loops[:cut], [guard for guard in guards if guard not in inside], body, True)


def _inner_accumulators(loops: list[Loop], fresh: bool) -> int | None:
    """Where the next level of accumulators starts. With `fresh`, one has just started at the first loop."""
    rolled = [position for position, loop in enumerate(loops) if not loop.reduces and loop.kind == "serial"]
    for position, loop in enumerate(loops):
        after_rolled = rolled and position > rolled[-1] and not any(e.reduces for e in loops[rolled[-1] : position])
        if position and loop.reduces and loop.kind != "vector" and (loop.accumulate or after_rolled):
            return position
    return 0 if not fresh and any(loop.reduces and loop.kind == "vector" for loop in loops) else None


def _first_needed(root: Expr, reduction: Reduce) -> tuple[Reduce, Expr]:
    """A reduction of `root` to evaluate next, with the condition under which its checks count."""
    path = reached(root, reduction)[reduction] if can_fail(reduction) else TRUE
    blocking = [node for node in reached(path) if isinstance(node, Reduce)]
    return _first_needed(root, blocking[0]) if blocking else (reduction, path)
