"""How a pass over a stage in the output's order divides the dims among loops and lanes, and what that costs."""

from __future__ import annotations

from tilewright.dsl.analysis import Walk, is_constant, motion
from tilewright.dsl.cached import cached_property
from tilewright.dsl.expr import Below, reads, walk
from tilewright.dsl.limits import MAX_VECTOR_LANES
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.cpu.common import BYTES_PER_CYCLE, is_worth_threads, lane_count, load_cycles, memory_cycles
from tilewright.schedules.cpu.companions import find_companions
from tilewright.schedules.cpu.placing import Placement, place, with_likely_sizes
from tilewright.schedules.patterns import Dim, Pattern, size_of

_MOST_PLANES = 4
_UNEVEN_RUNS = 3  # the longest of a few vectors of them, over their mean
_LONG_ROW = 32  # vectors


class Sweep:
    """From the outside in, the dims are `outer`, then `major`, along which the lanes run, then `inner`.

    The inner dims are too short to fill vectors on their own. The outer ones are phases, or else `plain`.
    Producers are computed, as `placement` says, for strips of the outer dim `host`. Apart from all these is `planes`,
    a few planes that read the same data, and are therefore computed together.

    With `alone`, only the stage's own loops are scheduled: no packs, and no producers inside them. Without `threads`,
    the stage runs inside another.
    """

    def __init__(self, pattern: Pattern, target: CpuTarget, alone: bool, threads: bool) -> None:
        self.pattern, self.target, self.stage = pattern, target, pattern.stage
        self.lanes, self.inside_another = lane_count(pattern, target), not threads
        terms = reads(self.stage.reduction) if self.stage.reduction and not alone else []
        self.weights = [read for read in terms if is_constant(read) and self.stage.has_loops_for(read)]

        # Dims are merged only inside the host, which is found among the unmerged ones.
        self._divide([], pattern.spatial)
        self.planes = next((dim for dim in reversed(self.plain[:-1]) if self._shares_reads(dim)), None)
        spatial, plain = ([dim for dim in dims if dim is not self.planes] for dims in (pattern.spatial, self.plain))
        members, depth = ([], 0) if alone else find_companions(pattern, plain, self.major)
        self.placement = (
            place(pattern, members, plain[:depth], self.major, target) if members and self.major else Placement([])
        )
        self.host = plain[depth - 1] if self.placement.members else None
        kept = spatial.index(self.host) + 1 if self.host else 0
        self._divide(spatial[:kept], spatial[kept:] if self.placement.columns else self._merged(spatial[kept:]))

        self.likely = with_likely_sizes(pattern) if self.placement.overlaps else pattern
        self.cycles = self._compute_cycles() + (memory_cycles(pattern) - self._spared_cycles() if threads else 0.0)
        # No part of `cycles`, since producers have to be computed whichever sketch is chosen.
        inside = sum(Pattern(stage, pattern.graph).work for stage, *_ in self.placement.members) / self.lanes
        self.parallel = threads and is_worth_threads(pattern, self.cycles + inside)

    def _spared_cycles(self) -> float:
        """What the producers would take to go through memory, as they do under any other sketch."""
        hosted = [stage.array for stage, *_ in self.placement.members if stage.array in self.stage.producers]
        large = sum(size for size in map(self.pattern.bytes, hosted) if size > self.target.l2_bytes)
        return min(2 * large / BYTES_PER_CYCLE, memory_cycles(self.pattern))

    def _shares_reads(self, dim: Dim) -> bool:
        """Whether `dim` is short, and its points read the same image, or interleaved ones."""
        if not dim.fixed or dim.size > _MOST_PLANES or not self.major or self.weights:
            return False
        images = [read for read in self.stage.reads if {self.plain[-1].var, self.major.var} <= read.variables]
        steps = [self.pattern.stride(read, dim) for read in images]
        return any(step is not None and abs(step) <= 1 for step in steps)

    @cached_property
    def alike(self) -> Dim | None:
        """An outer dim whose points all gather from the same places, each in a plane of its own."""
        gathers = [x for x in self.stage.reads if self.major and motion(x, self.major.var).walk is Walk.LOADED]
        for dim in reversed(self.plain):
            walks = {motion(read, dim.var).walk for read in gathers}
            if Walk.STRIDED in walks and Walk.LOADED not in walks and dim is not self.host and dim.size > 1:
                return dim
        return None

    def _merged(self, dims: list[Dim]) -> list[Dim]:
        """Inside another stage, long rows stay apart: which of them are needed would be tested in every lane."""
        for count in range(len(dims) - 1, 0, -1) if self.inside_another else ():
            if size_of(dims[count:]) >= _LONG_ROW * self.lanes or not dims[count].fixed:
                return self.pattern.merged(dims[:count]) + self.pattern.merged(dims[count:])
        return self.pattern.merged(dims)

    def _divide(self, outside: list[Dim], dims: list[Dim]) -> None:
        count = len(dims)
        while count > 1 and self._is_short(dims[count - 2], dims[count - 1 :]):
            count -= 1
        self.outer, self.inner = outside + dims[: max(count - 1, 0)], dims[count:]
        self.major = dims[count - 1] if count else None
        self.plain = [dim for dim in self.outer if dim not in self.pattern.phases]

    def _is_short(self, before: Dim, last: list[Dim]) -> bool:
        """Whether the lanes had better run along the dim `before` the `last` ones than along the first of those."""
        dim = last[0]
        if not dim.fixed or size_of(last) > 4 * self.lanes:
            return False
        if dim in self.pattern.phases:
            return True
        if len(last) == 1 and dim.size > 2 and self._looks_up_pixels(before, dim):
            return False
        if len(last) > 1:
            return dim.size <= 7 or size_of(last) < self.lanes
        # Shuffling windows out of short pixels is code enough without borders that are known only at run time.
        has_windows = self.pattern.taps or before.var in self.pattern.analysis.tested
        if dim.size > 2 and self.pattern.reducing and has_windows and not before.fixed:
            return False
        return dim.size <= self.lanes // 2

    def _looks_up_pixels(self, before: Dim, channels: Dim) -> bool:
        """Whether loaded indices choose whole pixels. One load fetches each, where wider lanes would have to gather."""
        chosen = [read for read in self.stage.reads if motion(read, before.var).walk is Walk.LOADED]
        return bool(chosen) and all(self.pattern.stride(read, channels) == 1 for read in chosen)

    def _compute_cycles(self) -> float:
        pattern, major = self.pattern, self.major
        step = size_of([dim for dim in self.inner if dim not in pattern.phases])
        along = [pattern.stride(read, major) if major else 0 for read in self.stage.reads if read not in self.weights]
        loads = sum(load_cycles(stride and max(abs(stride) // step, 1), self.lanes) for stride in along)
        filled: float = min((major.size if major else 1) * step, self.lanes)
        ends = [node.limit for node in walk(*self.stage.expressions) if isinstance(node, Below)]
        if major and any(major.var in end.variables for end in ends):  # every lane waits for the longest run
            filled /= _UNEVEN_RUNS
        return (pattern.work / 3 + size_of(pattern.spatial + pattern.reducing) * loads) / filled

    @cached_property
    def transposes(self) -> bool:
        """Whether all that is read lies along the rows rather than the lanes."""
        if not self.major or not self.plain or self.inner or self.stage.reduction:
            return False
        dims = self.plain[-1], self.major
        steps = [[self.pattern.stride(read, dim) or 0 for dim in dims] for read in self.stage.reads]
        moving = [(row, lane) for row, lane in steps if row and lane]
        return bool(moving) and all(row == 1 and lane > 4 for row, lane in moving)

    def step(self, flat: int, vectors: int) -> int:
        """Points of the major dim in one step, where each takes `flat` lanes.

        That is enough to fill whole vectors, as far as the limit on lanes allows.
        """
        step = self.lanes
        while step > 1 and (step // 2 * flat % self.lanes == 0 or step * flat > MAX_VECTOR_LANES):
            step //= 2
        return min(step * vectors, self.major.size) if self.major and self.major.fixed else step * vectors
