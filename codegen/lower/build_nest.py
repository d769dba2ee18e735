"""From a planned stage to its loop nest: guards as far out as they go, and the stages inside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby

from tilewright.codegen.gpu.chains import TiledChain
from tilewright.codegen.gpu.together import combine_across
from tilewright.codegen.lower.accumulation import Accumulation
from tilewright.codegen.lower.loaded import hint_loaded
from tilewright.codegen.lower.states import States
from tilewright.codegen.lower.transposed_steps import transposable_block, transposed_steps
from tilewright.codegen.lower.warm_up import with_warm_up
from tilewright.codegen.nest import Assign, Barrier, Declare, Hint, Nest, Node, Repeat, Update, When, guarded
from tilewright.dsl.analysis import Role
from tilewright.dsl.bounds import span
from tilewright.dsl.conditions import TRUE, NonNegative, all_of, conjuncts, is_zero, non_negative
from tilewright.dsl.errors import blame
from tilewright.dsl.expr import (
    Array,
    Read,
    Reduce,
    can_fail,
    path_to,
    reached,
    reads,
    select,
    split_condition,
    substitute,
    transform,
)
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.handles import in_range
from tilewright.dsl.index import ZERO, minimum, substitute_index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import restrict
from tilewright.dsl.stages import Gather, Scan, Scatter, totals_of
from tilewright.dsl.tensors import Previous
from tilewright.dsl.work import widest_itemsize
from tilewright.runtime.targets import Target
from tilewright.schedules.plan.loops import Guard, Loop
from tilewright.schedules.plan.plans import Plan, Prefetching

_CHAINED = ("parallel", "group", "item", "vector")  # adjacent loops of these kinds run as one


def build_nest(plan: Plan, target: Target, tf32: bool) -> Nest:
    if plan.chain is None:
        return _Builder(plan, target, {}).build()
    with blame(plan.stage.name, plan.chain.where):
        return _Builder(plan, target, {}).finish_chain(TiledChain(plan, target, tf32))


class _Builder:
    def __init__(self, plan: Plan, target: Target, stored: dict[Array, Plan]) -> None:
        self.plan, self.stage, self.target = plan, plan.stage, target
        self.stored = stored | {array: each for each in plan.attached for array in each.stage.arrays}
        self.vector_lanes = target.can.register_bytes // widest_itemsize(*self.stage.expressions)
        self.totals = Accumulation(plan, self.loops, self.evaluate)
        self.states = States(plan, plan.stage) if isinstance(plan.stage, Scan) else None
        self.hosted = {each: _Builder(each, target, self.stored) for each in reversed(plan.attached)}

    def build(self) -> Nest:
        stage, order, guards = self.stage, self.plan.loops.order, self.plan.loops.guards
        if isinstance(stage, Scatter):
            first = next((position for position, loop in enumerate(order) if loop.open), len(order))
            return self._around(order[:first], order[first:], guards, partial(self._scatter, stage))
        if isinstance(stage, Scan) and self.states:
            first = self.states.first
            return self._around(order[:first], order[first:], guards, partial(self._scan, stage, self.states))
        return self._points(stage, order, guards)

    def finish_chain(self, chain: TiledChain) -> Nest:
        """All items go through every step, since they copy for each other. Only the stores are guarded."""
        stage, loops = self.stage, self.plan.loops
        assert isinstance(stage, Gather) and stage.reduction
        store = self._finish(stage, dict(zip(totals_of(stage.reduction), chain.totals, strict=True)))
        stores = self.loops(chain.tile, [guard for guard in loops.guards if not guard.of_terms], store)
        return chain.in_groups(loops.order, (*chain.nest(), *stores))

    def _around(
        self,
        outer: list[Loop],
        inner: list[Loop],
        guards: list[Guard],
        build: Callable[[list[Loop], list[Guard]], Nest],
    ) -> Nest:
        """`outer` around what `build` makes of `inner` and of the guards that those need."""
        rest = [g for g in guards if any(loop.var in g.cond.variables for loop in inner) or g.of_terms and inner]
        return self.loops(outer, [guard for guard in guards if guard not in rest], build(inner, rest), True)

    def _points(self, stage: Gather | Scan, loops: list[Loop], guards: list[Guard]) -> Nest:
        """`loops` around the reduction and the epilogue."""
        if stage.reduction is None:
            return self.loops(loops, guards, self._finish(stage, {}), True)
        first = next(position for position, loop in enumerate(loops) if loop.reduces)
        if loops[first].kind == "vector":  # the lanes are one vector, whichever of them reduce
            first = next(position for position, loop in enumerate(loops) if loop.kind == "vector")
        counted = [Guard(cond, of_terms=True) for cond in conjuncts(split_condition(stage.reduction.where)[0])]
        return self._around(
            loops[:first], loops[first:], guards + counted, partial(self._reduce, stage, stage.reduction)
        )

    def _scan(self, stage: Scan, states: States, loops: list[Loop], guards: list[Guard]) -> Nest:
        """The states are set, and then `loops` take the steps."""
        cells = [loop for loop in loops if loop.role in (Role.POINT, Role.COUPLED)]
        later = {loop.var for loop in loops if loop not in cells}
        starts = [state.start for state in stage.states]
        needed = [guard for guard in guards if later.isdisjoint(guard.cond.variables) and not guard.of_terms]
        start = self.loops(
            cells, needed if any(stage.coupled) or can_fail(*starts) else [], self.evaluate(starts, states.start, cells)
        )
        meet: Nest = (Barrier(),) if states.are_shared else ()
        last = max(position for position, loop in enumerate(loops) if loop.role is Role.STEP)
        if block := transposable_block(stage, self.plan, loops, guards):
            turned = partial(transposed_steps, stage, states, self.loops, self._localise)
            steps = self._around(loops[:last], block, guards, turned)
        else:
            steps = self._around(
                loops[: last + 1], loops[last + 1 :], guards, lambda *inner: self._points(stage, *inner) + meet
            )
        if self.plan.resumes and self.plan.place:
            return (When(is_zero(self.plan.place.loop.var.index), start), *steps)
        return (*states.declared, *start, *meet, *steps)

    def loops(self, loops: Sequence[Loop], guards: Sequence[Guard], body: Nest, hosts: bool = False) -> Nest:
        """Wrap `body` in `loops`. With `hosts`, they also hold the stages that are computed at them."""
        pending = [*guards, *(() if self.target.can.work_groups else _any_lane(loops, guards))]
        chains = [list(run) for _, run in groupby(loops, lambda loop: loop.kind if loop.kind in _CHAINED else loop)]
        for *around, last in reversed(chains):
            counters = {loop.var for loop in (*around, last)}
            here = [guard for guard in pending if not counters.isdisjoint(guard.cond.variables)]
            pending = [guard for guard in pending if counters.isdisjoint(guard.cond.variables)]
            body = guarded(all_of(guard.cond for guard in here), (self._hosted(last) if hosts else ()) + body)
            versioned = hosts and last.kind != "vector"
            partition = tuple(loop.var for loop in (*around, last) if loop.partition and versioned)
            peel = tuple(guard.cond for guard in self.plan.loops.guards if guard.peel in counters and versioned)
            start, length = last.block or (ZERO, None)
            stop = last.extent if length is None else minimum(start + length, last.extent)
            early = [(each.plan, each.build()) for each in self._placed_at(last, early=True) if hosts]
            marks = self.vector_lanes, partition, peel, TRUE, last.open
            body = (
                *(self._kept(last) if hosts else ()),
                *with_warm_up(Repeat(last.var, last.extent, last.kind, body, start, stop, *marks), early),
            )
            for loop in reversed(around):
                body = (Repeat(loop.var, loop.extent, loop.kind, body, ZERO, loop.extent, self.vector_lanes),)
        return guarded(all_of(guard.cond for guard in pending), body)

    def _placed_at(self, loop: Loop, early: bool = False) -> list[_Builder]:
        places = [(builder, each.place) for each, builder in self.hosted.items() if each.place]
        return [builder for builder, place in places if place.loop.var is loop.var and bool(place.early) == early]

    def _kept(self, loop: Loop) -> Nest:
        """The states of the scans that resume in each iteration of `loop`."""
        resumed = [each.states for each in self._placed_at(loop) if each.plan.resumes]
        return tuple(node for states in resumed if states for node in states.declared)

    def _hosted(self, loop: Loop) -> Nest:
        hosted: list[Node] = []
        for builder in self._placed_at(loop):
            hosted += [*map(Declare, builder.plan.storage.values()), *builder.build()]
        hosted += [hint for each in self.plan.prefetches if each.at.var is loop.var for hint in self._prefetch(each)]
        return tuple(hosted)

    def _prefetch(self, wanted: Prefetching) -> Nest:
        """Hints for what the unrolled and vector loops inside `wanted.at` will touch first."""
        order = self.plan.loops.order
        inner = order[order.index(wanted.at) + 1 :]
        tile = [loop for loop in inner if loop.kind in ("unroll", "vector")]
        ahead = dict.fromkeys([*[loop.var for loop in inner if loop not in tile], *dict(self.stage.nested_axes)], ZERO)
        ahead[wanted.ahead.var] = wanted.ahead.var.index + wanted.distance
        if (spread := wanted.spread) and (shares := spread.extent.constant):
            step = ahead.get(wanted.at.var, wanted.at.var.index)
            ahead[wanted.at.var] = (spread.var.index * wanted.at.extent + step) // shares
        hints: list[Node] = []
        for access in [*self.stage.reads, Read(self.stage.array, self.stage.at)]:
            # What is computed inside a loop is in the cache already.
            if access.array is wanted.array and access.array not in self.stored and access.static is not None:
                hint = Hint(access.array, tuple(substitute_index(index, ahead) for index in access.static))
                hints += self.loops([loop for loop in tile if loop.var in access.variables], [], (hint,))
            elif access.array is wanted.array and self.stored.keys().isdisjoint(x.array for x in reads(access)):
                hints += hint_loaded(substitute(access, ahead), tile, lambda loops, body: self.loops(loops, [], body))
        return tuple(hints)

    def _localise(self, node: Expr) -> Expr:
        """Reads of a stage that is computed inside a loop go to the part of it that is stored."""
        if self.states and isinstance(node, Read) and isinstance(node.array, Previous):
            return self.states.read(node)
        plan = self.stored.get(node.array) if isinstance(node, Read) else None
        if not isinstance(node, Read) or plan is None or plan.window is None:
            return node
        return Read(plan.storage[node.array], plan.stored_at(node.indices, self.plan))

    def evaluate(self, values: Sequence[Expr], use: Callable[..., Nest], around: Sequence[Loop] | None = None) -> Nest:
        """`use(*values)`, after loops for the reductions in them. By default, all the stage's loops are `around`."""
        lanes = [loop for loop in (self.plan.loops.order if around is None else around) if loop.kind == "vector"]
        before: list[Node] = []
        values = [transform(value, self._localise) for value in values]
        while first := next((n for value in values for n in reversed(reached(value)) if isinstance(n, Reduce)), None):
            reduction, path = _first_needed(values, first)
            statements, totals = self.totals.as_written(restrict(reduction, path), lanes)
            before += statements
            values = [swap(value, dict(zip(reduction.totals, totals, strict=True))) for value in values]
        return (*before, *use(*values))

    def _finish(self, stage: Gather | Scan, totals: Mapping[Expr, Expr]) -> Nest:
        """Store the results of a point and, for a scan, advance its states."""
        places = [self._localise(Read(array, stage.at)) for array in stage.arrays]
        following = [state.next for state in stage.states] if isinstance(stage, Scan) else []

        def finish(*known: Expr) -> Nest:
            pairs = zip(places, known, strict=False)
            store = tuple(Assign(at.array, at.indices, value) for at, value in pairs if isinstance(at, Read))
            if isinstance(stage, Scan) and self.states:
                return (*guarded(stage.stored, store), *self.states.advance(known[len(places) :]))
            return store

        points = [loop for loop in self.plan.loops.order if not loop.reduces]
        return self.evaluate([swap(value, totals) for value in (*stage.epilogue, *following)], finish, points)

    def _scatter(self, stage: Scatter, loops: list[Loop], guards: list[Guard]) -> Nest:
        """`loops` start at the first open one, if there is any."""

        def update(*at: Expr) -> Nest:
            write = self.evaluate(
                stage.terms, lambda *terms: (Update(stage.arrays, at, terms, stage.reducer, self.plan.loops.atomic),)
            )
            return guarded(in_range(list(zip(at, stage.array.shape, strict=True))), write)

        closed, bind = self.totals.close(loops, guards, stage.where)
        body = self.evaluate([stage.where], lambda where: guarded(where, self.evaluate(stage.at, update)))
        return bind(self.loops(closed, guards, body, True))

    def _reduce(self, stage: Gather | Scan, reduction: Reduce, loops: list[Loop], guards: list[Guard]) -> Nest:
        """The loops from the first reduction loop inward, then the epilogue on their totals."""
        points = [guard for guard in guards if not guard.of_terms]
        lanes = {loop.var for loop in loops if loop.kind == "vector"}
        skipped = [g for g in points if can_fail(reduction) or not g.padded and lanes.isdisjoint(g.cond.variables)]
        counted = skipped + [guard for guard in guards if guard.of_terms]
        tile = [loop for loop in loops if not loop.reduces]
        lane = self.plan.loops.across
        leader = is_zero(lane.var.index) if lane else TRUE
        init = [select(leader, *pair) for pair in zip(reduction.init, reduction.reducer.init, strict=True)]
        terms, totals = self.totals.scheduled(reduction.having(init=tuple(init)), loops, counted)
        if lane:
            items = [
                x for x in (self.plan.place.around if self.plan.place else self.plan.loops.order) if x.kind == "item"
            ]
            terms += self.evaluate(
                reduction.parameters,
                lambda *known: combine_across(
                    totals, reduction.reducer, known, tile, lane, items, self.target.can.warp_size
                ),
                (),
            )
            points += [] if self.plan.place else [Guard(leader)]
        gathered: dict[Expr, Expr] = dict(zip(totals_of(reduction), totals, strict=True))
        return (*terms, *self._store_tile(tile, points, self._finish(stage, gathered)))

    def _store_tile(self, tile: list[Loop], guards: list[Guard], store: Nest) -> Nest:
        """Where masks are dear, a tile that lies wholly inside is stored without those that symbolic sizes need."""
        masked = self.loops(tile, guards, store)
        open_ended = [g for g in guards if g.padded and any(var.is_size for var in g.cond.variables)]
        lanes = {loop.var for loop in tile if loop.kind == "vector"}
        if self.target.can.free_predicates or not any(lanes & guard.cond.variables for guard in open_ended):
            return masked
        extents = {loop.var: loop.extent for loop in tile}
        spans = [
            span(g.cond.index, extents, self.plan.loops.inside) for g in open_ended if isinstance(g.cond, NonNegative)
        ]
        least = [each.lo for each in spans if each]
        if len(least) < len(open_ended):
            return masked
        rest = [guard for guard in guards if guard not in open_ended]
        return (When(all_of(map(non_negative, least)), self.loops(tile, rest, store), masked),)


def _any_lane(loops: Sequence[Loop], guards: Sequence[Guard]) -> Iterator[Guard]:
    """That some lane passes. In the last tile of a row, this ends the loop over vectors where the row does."""
    lanes = {loop.var: loop.extent for loop in loops if loop.kind == "vector"}
    steps = {loop.var for loop in loops if loop.kind == "serial"}
    for cond in (guard.cond for guard in guards if isinstance(guard.cond, NonNegative)):
        strides = {var: cond.index.stride(var) for var in lanes if var in cond.variables}
        counters = [var for var in cond.variables if not var.is_size and var not in lanes]
        if strides and None not in strides.values() and len(counters) > 1 and not steps.isdisjoint(counters):
            ends = {var: lanes[var] - 1 if (stride or 0) > 0 else ZERO for var, stride in strides.items()}
            yield Guard(non_negative(substitute_index(cond.index, ends)))


def _first_needed(roots: Sequence[Expr], reduction: Reduce) -> tuple[Reduce, Expr]:
    """A reduction of `roots` to evaluate next, with the condition under which its checks count."""
    path = path_to(reduction, *roots) if can_fail(reduction) else TRUE
    blocking = [node for node in reached(path) if isinstance(node, Reduce)]
    return _first_needed(roots, blocking[0]) if blocking else (reduction, path)
