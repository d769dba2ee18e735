"""Where a stage's companions are computed, by the cost of repeated work against that of leaving the cache.

inline  wherever it is read
slide   row by row, in a window that holds only the rows that are still needed
tile    for a whole strip at a time
whole   before the stage, through memory
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.dsl.expr import can_fail, reductions
from tilewright.dsl.stages import Stage
from tilewright.dsl.work import operations
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.cpu.common import BYTES_PER_CYCLE, lane_count
from tilewright.schedules.cpu.companions import Companion
from tilewright.schedules.directives import ComputeAt, Directive, Inline, StageDirectives, StoreAt
from tilewright.schedules.patterns import Dim, Pattern, size_of
from tilewright.schedules.sketch import Choices

STRIPS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
COLUMNS = (0, 128, 256, 512, 1024, 2048)  # 0 is the whole width
_OUTWARD = ("slide", "tile", "whole")  # no producer lies further in than its consumer
_LIKELY_SIDE = 1024  # of an image whose size is symbolic: too large a guess costs little, too small a one much
_ROW_CYCLES = 12  # to start on one row of one stage
_STREAM_CYCLES = 600  # until the hardware prefetches a row of a tile again
_L2_BYTES_PER_CYCLE = 32
_OPERATIONS_PER_CYCLE = 2
_LEAST_EXPOSED = 0.2  # share of the traffic that no amount of arithmetic hides
_TILED_COLUMNS = 1.05  # factor: every row of every tile has borders
_MOST_INLINED = 250  # operations
_CHEAP_ROW = 10  # operations, that cost less to repeat for a few more rows than to store and load


class Placement(NamedTuple):
    members: list[Companion]  # the others are computed whole
    slides: bool = False
    strip: int = 1
    columns: int = 0

    @property
    def overlaps(self) -> bool:
        """Whether neighbouring strips need some of the same rows."""
        return any(each.rows.halo for each in self.members)


def with_likely_sizes(pattern: Pattern) -> Pattern:
    if len(pattern.stage.array.shape) >= 4:  # a batch of feature maps, which are small
        return pattern
    sizes = {var.name: _LIKELY_SIDE for extent in pattern.stage.array.shape for var in extent.variables}
    return Pattern(pattern.stage, replace(pattern.graph, typical=sizes | pattern.typical))


def place(pattern: Pattern, members: list[Companion], dims: Sequence[Dim], major: Dim, target: CpuTarget) -> Placement:
    """`members` follow `dims`, the last of which is cut into strips."""
    if Placement(members).overlaps:
        return _Costs(with_likely_sizes(pattern), members, dims, major, target).best()
    rows = size_of(dims)
    row_bytes = max(sum(pattern.bytes(each.stage.array) for each in members) // rows, 1)
    most = min(target.l1_bytes // 8 // row_bytes, rows // 8, dims[-1].size, 32)
    return Placement(members, strip=max(count for count in STRIPS if count <= max(most, 1)))


def can_tile_columns(members: Sequence[Companion], major: Dim) -> bool:
    return len(major.axes) == 1 and all(each.columns for each in members)


class _Costs:
    """In cycles, for the whole stage."""

    def __init__(
        self, pattern: Pattern, members: list[Companion], dims: Sequence[Dim], major: Dim, target: CpuTarget
    ) -> None:
        self.graph, self.members, self.target, self.major = pattern.graph, members, target, major
        sizes = {dim.var: dim.size for dim in pattern.spatial}
        *outer, self.rows = [sizes.get(dim.var, dim.size) for dim in dims]
        self.planes, self.width = math.prod(outer), sizes[major.var]
        patterns = [pattern, *[Pattern(each.stage, pattern.graph) for each in members]]
        self.lanes = {each.stage: lane_count(each, target) for each in patterns}
        self.work = {each.stage: each.work / self.lanes[each.stage] / _OPERATIONS_PER_CYCLE for each in patterns}
        self.bytes = {each.stage: each.bytes(each.stage.array) for each in patterns}
        self.host_cycles = self.work[pattern.stage] + 2 * self.bytes[pattern.stage] / BYTES_PER_CYCLE

    def best(self) -> Placement:
        """All of them, or those after the one cut that saves the most. What lies before it finds its own host."""
        cuts = [each for each in self.members if each.rows.halo]
        options = [self._cheapest(self.members, 0), *map(self._cut_at, cuts)]
        return min(options, key=lambda option: option[0])[1]

    def _cut_at(self, last: Companion) -> tuple[float, Placement]:
        cut = {last.stage}
        for each in self.members:
            if not cut.isdisjoint(self.graph.consumers[each.stage.array]):
                cut.add(each.stage)
        stored = [stage for stage in cut if not cut.issuperset(self.graph.consumers[stage.array])]
        cycles, kept = self._cheapest([each for each in self.members if each.stage not in cut], 0)
        earlier = self._cheapest([each for each in self.members if each.stage in cut], float(last.rows.halo))[0]
        moved = sum(self._traffic(self.bytes[stage], self.bytes[stage]) for stage in stored)
        return cycles + earlier - self.host_cycles + moved, kept

    def _cheapest(self, members: list[Companion], spared: float) -> tuple[float, Placement]:
        """`spared` is the part of each one's halo that does not count."""
        slides = (True, False) if all(each.rows.rate.denominator == 1 for each in members) else (False,)
        strips = [count for count in STRIPS if count < 2 * self.rows]
        columns = [count for count in COLUMNS if count < self.width] if can_tile_columns(members, self.major) else [0]
        options = [Placement(members, *choice) for choice in itertools.product(slides, strips, columns)]
        return min(((self._cycles(option, spared), option) for option in options), key=lambda option: option[0])

    def _cycles(self, placement: Placement, spared: float) -> float:
        members, slides, strip, columns = placement
        strips, tiles = -(-self.rows // strip), -(-self.width // (columns or self.width))
        rows = self.planes * self.rows
        cycles = self.host_cycles + (tiles > 1) * tiles * rows * _STREAM_CYCLES
        held = moved = 0.0
        for stage, down, across in members:
            halo = max(float(down.halo) - spared, 0)
            beside = float(across.halo) + self.lanes[stage] / 2 if across and columns else 0
            repeats = (1 + halo * strips / self.rows) * (1 + beside * tiles / self.width)
            cycles += self.work[stage] * repeats + slides * tiles * rows * _ROW_CYCLES
            share = ((columns or self.width) + beside) / self.width / rows
            held += self.bytes[stage] * share * (1 + float(down.reach) if slides else strip + halo)
            moved += self.bytes[stage] * repeats
        idle = 1 / (self.planes * strips * tiles)  # threads wait for the last task
        traffic = self._traffic(moved, held)
        exposed = max(traffic - cycles / 2, traffic * _LEAST_EXPOSED)
        return (cycles + exposed) * (1 + idle) * (_TILED_COLUMNS if tiles > 1 else 1)

    def _traffic(self, moved: float, held: float) -> float:
        """To store and load `moved` bytes, of which `held` are alive at once."""
        if held <= self.target.l1_bytes // 2:
            return 0
        return 2 * moved / (_L2_BYTES_PER_CYCLE if held <= self.target.l2_bytes // 2 else BYTES_PER_CYCLE)


def ways_to_place(pattern: Pattern, member: Companion) -> tuple[str, ...]:
    stage = member.stage
    uses = [read for each in pattern.graph.consumers[stage.array] for read in each.reads if read.array is stage.array]
    is_simple = not reductions(*stage.expressions) and not can_fail(*stage.expressions)
    is_short = len(uses) * operations(*stage.expressions) <= _MOST_INLINED
    inlines = is_simple and is_short and all(read.static is not None for read in uses)
    return ("inline",) * inlines + _OUTWARD


def stays_in_registers(pattern: Pattern, member: Companion) -> bool:
    """Whether a host that takes several rows at a time had better compute it in place: those rows share its values."""
    stage, down, across = member
    is_own = pattern.graph.consumers[stage.array] == [pattern.stage] and not pattern.reducing
    is_column = across is not None and not across.reach and down.rate == 1 and 0 < down.reach <= 2
    is_cheap = operations(*stage.expressions) <= _CHEAP_ROW
    return is_own and is_column and is_cheap and "inline" in ways_to_place(pattern, member)


def placing_directives(
    pattern: Pattern, members: Sequence[Companion], choices: Choices, strips: str, rows: str
) -> StageDirectives:
    """`strips` and `rows` name the host's loops. A choice that a consumer's rules out moves outward."""
    host = pattern.stage
    levels = {host: 0}
    inlined: set[Stage] = set()
    found: dict[str, tuple[Directive, ...]] = {}
    placed = [
        (ComputeAt(f"{host.name}.{rows}"), StoreAt(f"{host.name}.{strips}")),
        (ComputeAt(f"{host.name}.{strips}"),),
        (Inline(False),),
    ]
    for number, (stage, *_) in enumerate(members):
        way, consumers = choices[f"producer{number}"], pattern.graph.consumers[stage.array]
        levels[stage] = max(_OUTWARD.index(way) if way in _OUTWARD else 0, *[levels[each] for each in consumers])
        if way == "inline" and inlined.isdisjoint(consumers):  # along a chain, bodies would multiply
            inlined.add(stage)
        found[stage.name] = (Inline(),) if stage in inlined else placed[levels[stage]]
    return found
