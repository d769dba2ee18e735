"""The sketch for copies, elementwise maths and small windows: one pass in the output's order, in full-width stores.

This module says which choices there are and picks the defaults; `stream_loops` turns them into directives.

    vectors     in one step of the major dim
    rows        of the dim around it, unrolled
    interleave  whether the inner dims are interleaved at the store, or share the lanes
    phases      whether outer phases are unrolled
    planes      whether planes that read the same data are unrolled
    alike       points that gather from the same places in different planes, unrolled
    taps        how many reduction axes are unrolled
    partition   whether borders run apart from the interior
    strip       rows for which producers are computed at a time
    columns     of those rows, or 0 for all
    producerN   where each is computed, consumers first: see `placing`
    tasks       for the threads, at least
    prefetch    bytes ahead
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from tilewright.dsl.expr import Read, Select
from tilewright.dsl.work import CHAINS, is_one_chain, operations
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.cpu.common import BYTES_PER_CYCLE, ENOUGH_TASKS, memory_cycles
from tilewright.schedules.cpu.placing import COLUMNS, STRIPS, can_tile_columns, stays_in_registers, ways_to_place
from tilewright.schedules.cpu.stream_loops import stream_directives
from tilewright.schedules.cpu.sweep import Sweep
from tilewright.schedules.patterns import Pattern, size_of
from tilewright.schedules.sketch import Sketch

_LONG_BODY = 40  # operations


class _Offer(NamedTuple):
    applies: object
    values: tuple[int | str, ...]
    plainest: int | str


def stream_sketch(pattern: Pattern, target: CpuTarget, alone: bool, threads: bool) -> Sketch:
    sweep = Sweep(pattern, target, alone, threads)
    offers = {name: offer for name, offer in _offers(sweep).items() if offer.applies}
    attempts = ({name: wish.get(name, offer.plainest) for name, offer in offers.items()} for wish in _wishes(sweep))
    directives = partial(stream_directives, sweep)
    default = next(choices for choices in attempts if directives(choices))
    return Sketch("stream", {name: offer.values for name, offer in offers.items()}, default, sweep.cycles, directives)


def _offers(sweep: Sweep) -> dict[str, _Offer]:
    pattern, body = sweep.pattern, sweep.stage.expressions[0]
    is_copy = isinstance(body, Read) or isinstance(body, Select) and isinstance(body.then, Read)
    interleaves = any(dim in pattern.phases for dim in sweep.inner) and not is_copy
    members, slides, strip, columns = sweep.placement
    return {
        "vectors": _Offer(sweep.major, (1, 2, 3, 4, 6, 8), 1),
        "interleave": _Offer(sweep.inner, (0, 1), int(interleaves)),
        "phases": _Offer(len(sweep.plain) < len(sweep.outer), (0, 1), 1),
        "planes": _Offer(sweep.planes, (0, 1), 1),
        "alike": _Offer(sweep.alike, (1, 2, 3, 4, 8), 1),
        "rows": _Offer(sweep.plain, (1, 2, 3, 4, 5, 7, 8, 16), 1),
        "taps": _Offer(pattern.reducing, tuple(range(len(pattern.reducing) + 1)), len(pattern.reducing)),
        "partition": _Offer(pattern.analysis.tested, (0, 1), 1),
        "strip": _Offer(sweep.host, STRIPS, strip),
        "columns": _Offer(
            sweep.placement.overlaps and sweep.major and can_tile_columns(members, sweep.major), COLUMNS, columns
        ),
        **{
            f"producer{number}": _Offer(True, ways_to_place(pattern, each), "slide" if slides else "tile")
            for number, each in enumerate(members)
        },
        "tasks": _Offer(sweep.parallel, (1, 4, ENOUGH_TASKS, 256), ENOUGH_TASKS),
        "prefetch": _Offer(sweep.parallel, (0, 512, 2048, 8192), _prefetch_distance(sweep)),
    }


def _wishes(sweep: Sweep) -> list[dict[str, int | str]]:
    """Departures from the plainest choices, best first. The last always fits."""
    pattern, major = sweep.pattern, sweep.major
    taps = size_of(pattern.reducing)
    wishes: list[dict[str, int | str]] = []
    if sweep.alike:
        wishes += [{"alike": min(4, sweep.alike.size), **rolled} for rolled in ({}, {"taps": 0})]
    if sweep.plain and taps > 1 and not pattern.phases and pattern.overlaps(sweep.plain[-1]):  # rows share their loads
        wishes += [{"rows": min((4, 5, 3), key=lambda rows: -sweep.plain[-1].size % rows)}, {"rows": 2}]
    elif sweep.plain and not pattern.phases and not sweep.inner:
        wishes += _stencil_wishes(sweep)
    looks_up = any(read.static is None for read in sweep.stage.reads)
    if sweep.plain and taps > 1 and looks_up and major and major.fixed and major.size <= 4:  # more sums in flight
        wishes.append({"rows": 4, "taps": 0})
    if sweep.transposes:
        wishes += [{"rows": rows} for rows in (16, 8, 4) if rows <= sweep.lanes]
    row = -(-major.size // sweep.lanes) if major and major.fixed else 0  # in vectors
    loaded = [read for read in sweep.stage.reads if read.static is None]
    if major and taps > 4 and not sweep.inner and any(pattern.stride(read, major) == 1 for read in loaded):
        # Rows at loaded positions lie far apart, so each is read in one go.
        wishes += [{"taps": 0, "vectors": count} for count in (8, 6, 4, 3, 2) if count <= (row or 4)]
    if (
        major and 1 < row <= 8 and (major.var in pattern.analysis.tested or major.size % sweep.lanes)
    ):  # all of it in one step
        wishes.append({"vectors": next(count for count in (2, 3, 4, 6, 8) if count >= row)})
    elif major and (row >= 4 or not row and not pattern.analysis.tested) and not sweep.inner:
        # A long body keeps the core busy by itself, and a pipeline has many of them to compile.
        is_long = (sweep.host or sweep.inside_another) and operations(*sweep.stage.expressions) > _LONG_BODY
        wishes += [{"vectors": CHAINS}] if is_one_chain(*sweep.stage.expressions) and not is_long else []
        wishes.append({"vectors": 1 if is_long else 4 if taps == 1 and not pattern.phases else 2})
    wishes += [{"vectors": 2}] if sweep.planes and row >= 4 and not sweep.inner else []
    wishes += [{}, {"phases": 0}]
    for count in reversed(range(len(pattern.reducing))):  # rolled loops need several sums in flight
        wishes += [{"taps": count, "vectors": vectors} for vectors in (4, 2, 1) if not sweep.inner or vectors == 1]
    rolled: dict[str, int | str] = {"phases": 0, "taps": 0, "planes": 0}
    return [*wishes, {"planes": 0}, rolled, {**rolled, "interleave": 0}]


def _stencil_wishes(sweep: Sweep) -> list[dict[str, int | str]]:
    """Rows that are computed together share their loads, and what they make of them."""
    pattern, rows, members = sweep.pattern, sweep.plain[-1], sweep.placement.members
    if not pattern.shares_reads(rows) or sweep.host not in (None, rows) or sweep.host and sweep.placement.strip < 4:
        return []
    inlined = {f"producer{n}": "inline" for n, each in enumerate(members) if stays_in_registers(pattern, each)}
    # A window fills in whole steps, so one that is shorter than a step would be computed twice at every strip.
    count = 4 if len(inlined) == len(members) or all(each.rows.reach % 4 == 0 for each in members) else 2
    count = rows.size if rows.fixed and rows.size < count else count
    vectors = 1 if operations(*sweep.stage.expressions) > _LONG_BODY // 2 else 2
    return [{"rows": count, "vectors": vectors, **(inlined if count == 4 else {})}, {"rows": 2}]


def _prefetch_distance(sweep: Sweep) -> int:
    """Hardware prefetchers keep up with reads, less so with writes."""
    written = sweep.likely.bytes(sweep.stage.array)
    if written <= 2 * sweep.target.l2_bytes:
        return 0
    writes_most = written > 0.6 * memory_cycles(sweep.likely) * BYTES_PER_CYCLE
    return 2048 if writes_most else 512 if sweep.host else 0
