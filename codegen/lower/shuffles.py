"""Vectors made of the lanes of other vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from tilewright.codegen import ir
from tilewright.dsl.nodes import Expr

Lane: TypeAlias = tuple[Expr, int]
Picks: TypeAlias = Sequence[Lane | None]  # None is any value


def _origin(lane: Lane | None) -> Lane | None:
    """Look through shuffles."""
    while lane and isinstance(shuffle := lane[0], ir.Shuffle):
        position = shuffle.picks[lane[1]]
        lane = None
        for source in shuffle.sources if position >= 0 else ():
            if position < source.lanes:
                lane = source, position
                break
            position -= source.lanes
    return lane


def _origins(lanes: Picks) -> Picks:
    """If no lane has a value that matters, they stay as they are: a shuffle needs a source."""
    traced = [_origin(lane) for lane in lanes]
    return traced if any(traced) else lanes


def _shuffle(lanes: Picks) -> Expr:
    starts: dict[Expr, int] = {}
    for source, _ in filter(None, lanes):
        starts.setdefault(source, sum(value.lanes for value in starts))
    picks = tuple(starts[lane[0]] + lane[1] if lane else -1 for lane in lanes)
    only = next(iter(starts))
    if len(starts) == 1 and only.lanes == len(picks) and all(p in (-1, lane) for lane, p in enumerate(picks)):
        return only
    return ir.Shuffle(tuple(starts), picks)


def pick(lanes: Picks) -> Expr:
    return _shuffle(_origins(lanes))


def pick_together(wanted: Sequence[Picks]) -> list[Expr]:
    """Like `pick` for each. Vectors that draw on the same sources, as in a transposition, share their shuffles."""
    traced = [_origins(lanes) for lanes in wanted]
    groups: dict[frozenset[Expr], list[int]] = {}
    for position, lanes in enumerate(traced):
        groups.setdefault(frozenset(source for source, _ in filter(None, lanes)), []).append(position)
    built: dict[int, Expr] = {}
    for members in groups.values():
        built.update(zip(members, _butterfly([traced[position] for position in members]), strict=True))
    return [built[position] for position in range(len(wanted))]


def _butterfly(wanted: Sequence[Picks]) -> list[Expr]:
    """n vectors from n sources in n log n two-input shuffles: each half of them needs half of each pair of sources."""
    sources = list(dict.fromkeys(source for lanes in wanted for source, _ in filter(None, lanes)))
    width = max(source.lanes for source in sources)
    if len(sources) < 4 or len(wanted) < 4:
        return [_shuffle(lanes) for lanes in wanted]
    built: list[Expr] = []
    for half in wanted[: len(wanted) // 2], wanted[len(wanted) // 2 :]:
        moved: dict[Lane, Lane] = {}
        for pair in (sources[start : start + 2] for start in range(0, len(sources), 2)):
            needed = list(dict.fromkeys(lane for lanes in half for lane in lanes if lane and lane[0] in pair))
            if len(pair) == 2 and 0 < len(needed) <= width:
                both = _shuffle([*needed, *[None] * (width - len(needed))])
                moved |= {lane: (both, position) for position, lane in enumerate(needed)}
        built += _butterfly([[lane and moved.get(lane, lane) for lane in lanes] for lanes in half])
    return built
