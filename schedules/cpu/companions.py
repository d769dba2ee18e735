"""Which producers a stage can compute strip by strip inside its own loops, so that they stay in cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.dsl.expr import Array, Read
from tilewright.dsl.index import Index, Var
from tilewright.dsl.stages import Gather, Stage
from tilewright.schedules.patterns import Dim, Pattern, size_of
from tilewright.schedules.plan.regions import Use, touched

_WIDEST_HALO = 8
_MOST = 24  # each one adds to the halo of those before it


class Companions(NamedTuple):
    stages: list[Stage]
    depth: int  # they are computed inside this many of the host's outer dims
    halo: int  # rows that neighbouring strips both need


def find_companions(pattern: Pattern, outer: Sequence[Dim]) -> Companions:
    """As many as possible, as deep as possible; but not so shallow that threads go without work."""
    options = [_at_depth(pattern, outer[:depth]) for depth in range(len(outer), 0, -1)]
    usable = [each for each in options if each.depth == len(outer) or size_of(outer[: each.depth]) >= 8]
    return max(usable, key=lambda each: len(each.stages), default=Companions([], 0, 0))


def _at_depth(pattern: Pattern, dims: Sequence[Dim]) -> Companions:
    graph, host = pattern.graph, pattern.stage
    followers: dict[Array, list[Var]] = {host.array: [dim.var for dim in dims]}  # the axes that move with `dims`
    halos = {host.array: 0}
    found: list[Stage] = []
    pending = list(host.producers)
    while pending and len(found) < _MOST:
        stage = graph.stage_of.get(pending.pop(0))
        if not stage or stage.array in followers or graph.is_result(stage) or stage.name in graph.pinned:
            continue
        consumers = graph.consumers[stage.array]
        if not isinstance(stage, Gather) or len(stage.arrays) > 1:
            continue
        if any(consumer.array not in followers for consumer in consumers) or _reuses(stage, pattern):
            continue
        followed = _follow(stage, consumers, followers, pattern)
        if followed:
            followers[stage.array] = followed[0]
            halos[stage.array] = followed[1] + max(halos[consumer.array] for consumer in consumers)
            found.append(stage)
            pending += stage.producers
    return Companions(found, len(dims), max(halos.values()))


def _reuses(stage: Stage, host: Pattern) -> bool:
    """A contraction is better off with a register tile of its own."""
    own = Pattern(stage, host.graph)
    reuse = [size_of([dim for dim in own.spatial if dim.var not in factor.variables]) for factor in own.factors or ()]
    return bool(reuse) and (min(reuse) >= 8 or max(reuse) > 1 and size_of(own.reducing) > 32)


def _follow(
    stage: Stage, consumers: Sequence[Stage], followers: dict[Array, list[Var]], host: Pattern
) -> tuple[list[Var], int] | None:
    """The stage's axes that move with those of its consumers, and the halo along the last; None if work repeats."""
    uses = [(c, read) for c in consumers for read in c.reads if read.array is stage.array]
    moving: list[Var] = []
    halo = 0
    for position in range(len(followers[consumers[0].array])):
        places: set[int] = set()
        ends: list[int] = []
        for consumer, read in uses:
            var = followers[consumer.array][position]
            moved = _moved_by(read, var, consumer, host)
            if moved is None:
                return None
            places.add(moved[0])
            ends += moved[1:]
        at = stage.at[places.pop()]
        reach = max(ends) - min(ends)
        is_last = position + 1 == len(followers[consumers[0].array])
        if places or reach > (_WIDEST_HALO if is_last else 0) or not isinstance(at, Index) or not at.terms:
            return None
        major = max(at.terms, key=lambda term: term[1])[0]
        assert isinstance(major, Var)
        moving.append(major)
        halo = reach
    return moving, halo


def _moved_by(read: Read, var: Var, consumer: Stage, host: Pattern) -> tuple[int, int, int] | None:
    """The one dimension that `var` walks forward through, and how far one value of it reaches beyond its own step."""
    dims = [dim for dim, index in enumerate(read.indices) if var in index.variables]
    index = read.indices[dims[0]] if len(dims) == 1 else None
    step = index.stride(var) if isinstance(index, Index) else None
    if step is None or step <= 0:
        return None
    others = dict([*consumer.axes, *consumer.reduce_axes, *consumer.nested_axes])
    del others[var]
    region = touched([Use(read, others)], dims[0], host.graph.facts)
    lo, hi = [(end - var.index * step).constant for end in region] if region else (None, None)
    return None if lo is None or hi is None else (dims[0], lo, hi - step + 1)
