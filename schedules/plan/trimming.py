"""Conditions that cut across a stage, as `j <= i` does, trim its loops and those of the stages computed inside it.

Such a condition stays where it is, innermost. The loops around it gain what follows from it, and so end early:

    for j_tile in range(64):                    for j_tile in range((i + 64) // 64):
        for j_lane in lanes(64):                    if 64 * j_tile + 63 <= i: ...    # a version without the test
            if 64 * j_tile + j_lane <= i: ...       else: ...
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilewright.dsl.bounds import Span, span, union
from tilewright.dsl.conditions import NonNegative, conjuncts, non_negative
from tilewright.dsl.expr import Read, can_fail, reads, split_condition
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Cond, Index, Var
from tilewright.dsl.stages import Gather, Scan
from tilewright.schedules.plan.loops import Guard
from tilewright.schedules.plan.plans import Plan

LONG = 16  # values on each side of a condition; with fewer it is a border, as that of a window is


def is_diagonal(cond: Cond, facts: Facts) -> bool:
    """Whether long loops count towards `cond`, and others against it."""
    if not isinstance(cond, NonNegative):
        return False
    counters = [(atom, k) for atom, k in cond.index.terms if isinstance(atom, Var) and not atom.is_size]
    sides = (Index(tuple(term for term in counters if term[1] * sign > 0), 0) for sign in (1, -1))
    return all(hi - lo + 1 >= LONG for lo, hi in map(facts.interval, sides))


def trim(root: Plan) -> None:
    """Add guards to a stage that is computed whole, and to those inside it."""
    family = list(_family(root))
    if any(map(_looks_ahead, family)):
        return
    for plan in family:
        if plan.place and not can_fail(*plan.stage.expressions):
            plan.loops.guards += map(Guard, _needed(plan, family))
    for plan in family:
        if isinstance(plan.stage, Gather):
            guards = [*plan.loops.guards, *[Guard(cond, of_terms=True) for cond in _counted(plan)]]
            diagonal = [guard for guard in guards if is_diagonal(guard.cond, plan.loops.inside)]
            plan.loops.guards += [each for guard in diagonal for each in _implied(guard, plan)]


def _looks_ahead(plan: Plan) -> bool:
    """Whether what it computes is kept for later iterations, whose needs the guards would not know."""
    return isinstance(plan.stage, Scan) or bool(plan.place and plan.place.early)


def _family(plan: Plan) -> Iterator[Plan]:
    """Consumers first."""
    yield plan
    for each in plan.attached:
        yield from _family(each)


def _counted(plan: Plan) -> tuple[Cond, ...]:
    reduction = plan.stage.reduction
    return conjuncts(split_condition(reduction.where)[0]) if reduction else ()


def _span(index: Index, inner: Mapping[Var, Index], facts: Facts) -> Span | None:
    found = span(index, inner, facts)
    return found if found and all(end.variables.isdisjoint(inner) for end in found) else None


def _implied(guard: Guard, plan: Plan) -> Iterator[Guard]:
    """The guard's weaker form at each loop around the tile. The last of those has a version without the guard."""
    assert isinstance(guard.cond, NonNegative)
    order, facts = plan.loops.order, plan.loops.inside
    cuts = [loop for loop in order if loop.kind in ("serial", "parallel") and loop.var in guard.cond.variables]
    for loop in cuts if not any(each.open for each in order) else ():
        inner = {each.var: each.extent for each in order[order.index(loop) + 1 :]}
        reach = _span(guard.cond.index, inner, facts)
        if reach and not guard.cond.variables.isdisjoint(inner):
            yield Guard(non_negative(reach.hi), of_terms=guard.of_terms)
            if loop is cuts[-1]:
                yield replace(guard, peel=loop.var)


def _needed(plan: Plan, family: Sequence[Plan]) -> Iterator[Cond]:
    """Limits on the stage's position that hold wherever a reader makes use of it."""
    assert plan.place
    uses = [(each, read) for each in family for read in each.stage.reads if read.array in plan.stage.arrays]
    for dim, position in enumerate(plan.stage.at):
        for sign in (1, -1):
            limits = [_limit(reader, read, dim, sign, plan) for reader, read in uses]
            known = [Span(limit, limit) for limit in limits if limit is not None]
            if known and len(known) == len(limits) and isinstance(position, Index):
                yield non_negative(union(known, plan.loops.facts).hi - position * sign)


def _limit(reader: Plan, read: Read, dim: int, sign: int, producer: Plan) -> Index | None:
    """The most that `sign` times an index of `read` is where it counts, in one iteration of the producer's place."""
    stage, index = reader.stage, read.indices[dim]
    if not isinstance(stage, Gather) or not isinstance(index, Index) or producer.place is None:
        return None
    always = reads(*stage.epilogue, *stage.reduction.init, *stage.reduction.parameters) if stage.reduction else [read]
    holding = [guard.cond for guard in reader.loops.guards if not guard.of_terms or read not in always]
    holding += _counted(reader) if read not in always else ()
    outside = {loop.var for loop in producer.place.around}
    loops = (reader.place.around if reader.place else []) + reader.loops.order
    inner = {loop.var: loop.extent for loop in loops if loop.var not in outside} | dict(stage.nested_axes)
    for cond in holding:
        if isinstance(cond, NonNegative) and is_diagonal(cond, reader.loops.inside):
            above = index * sign + cond.index  # adding what is not negative, in the hope that the loops cancel
            cancels = not index.variables.isdisjoint(inner) and (index.variables & above.variables).isdisjoint(inner)
            if cancels and (reach := _span(above, inner, reader.loops.inside)):
                return reach.hi
    return None
