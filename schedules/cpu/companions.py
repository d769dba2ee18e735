"""Which producers a stage can compute strip by strip inside its own loops, so that they stay in cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from tilewright.dsl.analysis import Analysis
from tilewright.dsl.bounds import span
from tilewright.dsl.expr import Array, Read
from tilewright.dsl.index import Index, Var
from tilewright.dsl.stages import Gather, Graph, Stage
from tilewright.schedules.patterns import Dim, Pattern, size_of
from tilewright.schedules.plan.sliding import unclamped

_WIDEST_REACH = 64
_MOST = 24  # each one adds to the halo of those before it


class Track(NamedTuple):
    """How an axis of a producer moves with a dim of the host. Lengths are in points of that dim."""

    var: Var
    rate: Fraction = Fraction(1)  # steps of `var` for each of the dim
    reach: Fraction = Fraction(0)  # what one step of its consumers reads beyond its own share
    halo: Fraction = Fraction(0)  # the same, summed along the way to the host


class Companion(NamedTuple):
    stage: Stage
    rows: Track
    columns: Track | None  # along the host's lanes, unless tiles of those would repeat all of its work


class Companions(NamedTuple):
    members: list[Companion]  # consumers first
    depth: int  # they are computed inside this many of the host's outer dims


def find_companions(pattern: Pattern, outer: Sequence[Dim], major: Dim | None) -> Companions:
    """As many as possible, as deep as possible; but not so shallow that threads go without work."""
    options = [_at_depth(pattern, outer[:depth], major) for depth in range(len(outer), 0, -1)]
    usable = [each for each in options if each.depth == len(outer) or size_of(outer[: each.depth]) >= 8]
    return max(usable, key=lambda each: len(each.members), default=Companions([], 0))


def _at_depth(pattern: Pattern, dims: Sequence[Dim], major: Dim | None) -> Companions:
    graph, host = pattern.graph, pattern.stage
    tracks = [{host.array: Track(dim.var)} for dim in dims]
    columns = {host.array: Track(major.var)} if major else {}
    found: list[Companion] = []
    pending = list(host.producers)
    while pending and len(found) < _MOST:
        stage = graph.stage_of.get(pending.pop(0))
        if not stage or stage.array in tracks[0] or graph.is_result(stage) or stage.name in graph.pinned:
            continue
        if not isinstance(stage, Gather) or len(stage.arrays) > 1 or Analysis(stage).transposes:
            continue
        own = [track for known in tracks if (track := _follow(stage, known, graph))]
        if len(own) < len(dims) or any(track.reach for track in own[:-1]) or _reuses(stage, pattern):
            continue
        for known, track in zip(tracks, own, strict=True):
            known[stage.array] = track
        if across := _follow(stage, columns, graph):
            columns[stage.array] = across
        found.append(Companion(stage, own[-1], across))
        pending += stage.producers
    return Companions(found, len(dims))


def _reuses(stage: Stage, host: Pattern) -> bool:
    """A contraction is better off with a register tile of its own."""
    own = Pattern(stage, host.graph)
    reuse = [size_of([dim for dim in own.spatial if dim.var not in factor.variables]) for factor in own.factors or ()]
    return bool(reuse) and (min(reuse) >= 8 or max(reuse) > 1 and size_of(own.reducing) > 32)


def _follow(stage: Stage, known: Mapping[Array, Track], graph: Graph) -> Track | None:
    """From the tracks of the stage's consumers; None if one has none, or if work would repeat."""
    consumers = graph.consumers[stage.array]
    if any(consumer.array not in known for consumer in consumers):
        return None
    ways: set[tuple[int, Fraction]] = set()
    ends: list[int] = []
    for consumer in consumers:
        track = known[consumer.array]
        for read in [read for read in consumer.reads if read.array is stage.array]:
            moved = _moved_by(read, track.var, consumer, graph)
            if moved is None:
                return None
            ways.add((moved.dim, moved.step * track.rate))
            ends += [moved.first, moved.last - moved.step + 1]
    if len(ways) != 1:
        return None
    ((dim, pace),) = ways
    at, beyond = stage.at[dim], max(max(ends) - min(ends), 0)
    if beyond > _WIDEST_REACH or not isinstance(at, Index) or not at.terms:
        return None
    major, period = max(at.terms, key=lambda term: term[1])
    assert isinstance(major, Var)
    return Track(major, pace / period, beyond / pace, beyond / pace + max(known[each.array].halo for each in consumers))


class _Move(NamedTuple):
    dim: int
    step: int
    first: int
    last: int


def _moved_by(read: Read, var: Var, consumer: Stage, graph: Graph) -> _Move | None:
    """The one dimension that `var` walks forward through, and what is read of it where `var` is zero.

    Dimensions with loaded indices are computed in full.
    """
    dims = [dim for dim, index in enumerate(read.indices) if var in index.variables and isinstance(index, Index)]
    index = read.indices[dims[0]] if len(dims) == 1 else None
    if not isinstance(index, Index):
        return None
    index = unclamped(index)
    step = index.stride(var)
    if step is None or step <= 0:
        return None
    others = dict([*consumer.axes, *consumer.reduce_axes, *consumer.nested_axes])
    region = span(index - var.index * step, others, graph.facts)
    first, last = [end.constant for end in region] if region else (None, None)
    return None if first is None or last is None else _Move(dims[0], step, first, last)
