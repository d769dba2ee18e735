"""A sum of products as a register tile sees it, and what each shape of tile would cost in cycles.

One operand is streamed (an image, say) and the other packed (its weights). "Pixels" are the dims that only the first
moves with, "channels" those that only the second does.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from tilewright.dsl.analysis import is_constant
from tilewright.dsl.expr import Read, can_fail, walk
from tilewright.dsl.limits import MAX_VECTOR_LANES
from tilewright.dsl.work import operations
from tilewright.runtime.targets import CACHE_LINE, CpuTarget
from tilewright.schedules.cpu.common import lane_count, load_cycles
from tilewright.schedules.patterns import Dim, Pattern, size_of

LARGEST_BODY = 340  # multiply-adds in the unrolled body: it should fit the cache of decoded instructions
_PANEL_USES = 24  # of each weight, from which unpacking a whole panel once beats unpacking in every tile
_MANY_PLANES = 3  # vectors, in and out; with fewer, lines stay in L1, or too few products pay for the transposition


class Shape(NamedTuple):
    vectors: int
    rows: int  # of the dim that the vectors are reused across
    columns: int  # of one more pixel dim
    phases: int  # how many of the innermost phase dims are in the tile
    taps: int  # how many of the innermost window dims are unrolled


def contractions(pattern: Pattern, target: CpuTarget) -> list[Contraction]:
    """One for each dim that lanes could run along."""
    operands = pattern.analysis.operands
    if not operands or not pattern.reducing or can_fail(pattern.stage.expressions[0]) or operands[0] is operands[1]:
        return []

    def suits_packing(read: Read) -> tuple[bool, int, bool]:
        """Being constant; else moving with fewer dims; else lying along the output's rows."""
        moving = [dim for dim in pattern.spatial if dim.var in read.variables and dim not in pattern.phases]
        return is_constant(read), -len(moving), any(dim in moving for dim in pattern.spatial[-1:])

    streamed, packed = sorted(operands, key=suits_packing)
    dims = pattern.merged(pattern.spatial, packing=True)
    if any(pattern.overlaps(dim) for dim in dims):  # the copy of a strip of joined rows would hold whole planes
        joined = [dim for dim in dims[:-1] if dim.var in streamed.variables]
        apart = {dim: [each for each in pattern.spatial if each.axes[0] in dim.axes] for dim in joined}
        dims = [each for dim in dims for each in apart.get(dim, [dim])]
    every = [Contraction(pattern, target, streamed, packed, dims, dim) for dim in dims]
    every = [each for each in every if each.load_stride in range(-4, 5)]
    # Without channels or depth nothing is reused but the window, which a stream does as well and with no copy.
    reusing = [each for each in every if each.channels or each.pixels and (each.deep or each.along_pixels)]
    reusing = [each for each in reusing if each.channels or streamed.static is not None]
    return [each for each in reusing if each.vector not in each.phases]


class Contraction:
    def __init__(
        self, pattern: Pattern, target: CpuTarget, streamed: Read, packed: Read, dims: list[Dim], vector: Dim
    ) -> None:
        self.pattern, self.target, self.streamed, self.packed = pattern, target, streamed, packed
        self.costs = target.costs
        dot = pattern.analysis.dot
        self.instructions = target.can.dot_products.get(dot.op, 1) if dot else 1  # of one multiply-add
        self.dims, self.vector, self.lanes = dims, vector, lane_count(pattern, target)
        self.phases = [dim for dim in dims if dim in pattern.phases and self._is_phase_of_pixels(dim)]
        plain = [dim for dim in dims if dim not in self.phases]
        self.pixels = [dim for dim in plain if dim.var not in packed.variables]
        self.channels = [dim for dim in plain if dim.var not in streamed.variables and dim not in self.pixels]
        self.shared = [dim for dim in plain if dim not in self.pixels + self.channels]
        self.along_pixels = vector in self.pixels
        across = self.channels if self.along_pixels else self.pixels
        self.row = across[-1] if across else None
        further = [dim for dim in self.pixels if dim not in (vector, self.row) and dim.size > 1]
        self.column = further[-1] if further else None
        self.taps = pattern.taps
        self.deep = [dim for dim in pattern.reducing if dim not in self.taps]
        self.load_stride = pattern.stride(streamed, vector)
        self.turned = self._axis_to_turn_inward()
        if self.turned is not None:
            self.load_stride = (streamed.static or ())[self.turned].stride(vector.var)
        self._planes = self._axis_of_planes()
        if vector in self.channels and self._planes is not None:
            self.turned = self._planes
        self.unpacked = pattern.unpacked if pattern.unpacked and packed in walk(pattern.unpacked) else None
        self.unpacks_panels = bool(self.unpacked) and not self.along_pixels and size_of(self.pixels) >= _PANEL_USES
        self._unpacking = operations(self.unpacked) if self.unpacked and not self.unpacks_panels else 0
        self._store_stride = pattern.stride(pattern.store, vector)
        self._epilogue = operations(*pattern.stage.expressions) - operations(*pattern.factors or ())
        self._guarded = [(p, t) for p in self.phases for t in self.taps if pattern.guards_together(p, t)]
        self._skips = [dim for dim in self.pixels if pattern.guards_together(dim)]

    def _axis_to_turn_inward(self) -> int | None:
        """With too few channels to fill lanes, a channel-last image is copied so that its rows are dense."""
        moving = [axis for axis, index in enumerate(self.streamed.indices) if self.vector.var in index.variables]
        wanted = self.pixels[-1:] == [self.vector] and self.load_stride not in range(-4, 5) and self.deep
        few = size_of(self.channels) < self.lanes and self.streamed.array is not self.packed.array
        few = few and self.streamed.static is not None
        return moving[0] if wanted and few and len(moving) == len(self.vector.axes) == 1 else None

    def _axis_of_planes(self) -> int | None:
        """That of an image's channels, if windows slide over many planes and feed many more.

        Each term then lies in another cache line, unless the copy that pads the image also turns it channel-last.
        """
        if not self.deep or self.streamed.array is self.packed.array or self.streamed.static is None:
            return None
        depth = self.deep[-1]
        moving = [axis for axis, index in enumerate(self.streamed.static) if depth.var in index.variables]
        apart = (self.pattern.stride(self.streamed, depth) or 0) * self.streamed.dtype.itemsize >= CACHE_LINE
        is_wide = min(depth.size, size_of(self.channels)) >= _MANY_PLANES * self.lanes
        slides = any(self.pattern.overlaps(dim) for dim in self.pixels)
        steps = [index.stride(dim.var) for index in self.streamed.static for dim in self.pixels + self.pattern.reducing]
        return moving[0] if len(moving) == 1 and apart and is_wide and slides and None not in steps else None

    def _is_phase_of_pixels(self, dim: Dim) -> bool:
        """Rather than the channels within a group."""
        position = next(at for at in self.pattern.stage.at if dim.var in at.variables)
        majors = position.variables - {phase.var for phase in self.pattern.phases}
        return majors.isdisjoint(self.packed.variables)

    def shapes(self) -> dict[str, tuple[int | str, ...]]:
        def counts(dim: Dim | None, most: int, lanes: int = 1) -> tuple[int, ...]:
            return tuple(range(1, (min(-(-dim.size // lanes), most) if dim.fixed else most) + 1)) if dim else (1,)

        return {
            "vectors": counts(self.vector, min(8 if self.deep else 4, MAX_VECTOR_LANES // self.lanes), self.lanes),
            "rows": counts(self.row, self.target.vector_registers - 4),
            "columns": counts(self.column, 4),
            "phases": tuple(range(len(self.phases) + 1)),
            "taps": tuple(range(len(self.taps) + 1)),
        }

    def unrolled(self, shape: Shape) -> tuple[list[Dim], list[Dim]]:
        return self.phases[len(self.phases) - shape.phases :], self.taps[len(self.taps) - shape.taps :]

    def factors(self, shape: Shape) -> dict[Dim, int]:
        pairs = (self.column, shape.columns), (self.row, shape.rows), (self.vector, shape.vectors * self.lanes)
        return {dim: factor for dim, factor in pairs if dim and factor > 1}

    def body(self, shape: Shape) -> int:
        return math.prod(shape[:3]) * size_of([dim for dims in self.unrolled(shape) for dim in dims])

    def panel_bytes(self, shape: Shape) -> int:
        width = shape.rows if self.along_pixels else shape.vectors * self.lanes
        held = self.unpacked if self.unpacked and self.unpacks_panels else self.packed
        return size_of(self.pattern.reducing + self.unrolled(shape)[0]) * width * held.dtype.itemsize

    def fits(self, shape: Shape) -> bool:
        """Live at once: the accumulators, the vectors that they share, and one broadcast."""
        phases, taps = self.unrolled(shape)
        live = math.prod(shape[:3]) * size_of(phases) + self._operands_held(shape, phases, taps)
        live += max(self.instructions, 1 if self.target.has_fma else 2)
        if self._unpacking:  # a scale for each vector, a mask and an offset
            live += shape.vectors + 2 - (shape.vectors - 1 if shape.rows == 1 else 0)
        if self.along_pixels and taps and self.target.triple.startswith("aarch64"):
            live += shape.rows  # with no broadcast from memory in a multiply-add, LLVM loads a row of them early
        branches = any(phase in phases and tap not in taps for phase, tap in self._guarded)
        largest = LARGEST_BODY // 4 if self._skips else LARGEST_BODY  # each term would carry a test of its own
        return live <= self.target.vector_registers and self.body(shape) <= largest and not branches

    def _operands_held(self, shape: Shape, phases: list[Dim], taps: list[Dim]) -> int:
        """Loaded values that a later multiply-add needs again."""
        if not self.along_pixels:
            held = shape.vectors * size_of(phases)
            return held + (shape.rows * shape.columns if taps and self.pattern.overlaps(self.row or self.vector) else 0)
        shifts = 1 + any(dim.var in self.streamed.variables for dim in phases)
        across_rows = len(taps) > 1 and (shape.columns > 1 or len(phases) > 1)  # the next row of taps reads them too
        per_column = (taps[-1].size + shifts - 1) if across_rows else shifts
        return shape.vectors * per_column * (shape.columns + (len(phases) > 1 and shifts > 1))

    def best_shape(self) -> tuple[float, Shape] | None:
        vectors, rows, *others = self.shapes().values()
        blocks = [(v, r) for v in map(int, vectors) for r in map(int, rows) if v * r < self.target.vector_registers]
        shapes = (Shape(*block, *map(int, rest)) for block in blocks for rest in itertools.product(*others))
        return min(((self.cycles(shape), shape) for shape in shapes if self.fits(shape)), default=None)

    def cycles(self, shape: Shape) -> float:
        phases, taps = self.unrolled(shape)
        terms, unrolled = size_of(self.pattern.reducing), size_of(taps)
        restarts = terms / (self.deep[-1].size if self.deep else 1) / unrolled
        cuts = (
            self._cut(self.vector, shape.vectors, self.lanes),
            self._cut(self.row, shape.rows),
            self._cut(self.column, shape.columns),
        )
        total, costs = 0.0, self.costs
        epilogue = self._epilogue / costs.epilogue_operations_per_cycle
        starting = costs.tile_start + costs.loop_restart * restarts
        for (vectors, a), (rows, b), (columns, c) in itertools.product(*cuts):
            part = shape._replace(vectors=vectors, rows=rows, columns=columns)
            finish = vectors * rows * columns * size_of(phases) * (self._store_cycles(phases) + epilogue)
            total += a * b * c * (terms * self._step_cycles(part, phases, taps) + starting + finish)
        versions = math.prod(map(len, cuts)) * self.body(shape)  # among equals, the least code
        if self._skips:
            total *= 1 + costs.tested_column * (shape.columns - 1)
        if self.along_pixels and self._planes is not None:
            total *= costs.many_planes
        if not self.channels and not self.deep:
            total *= costs.window_alone
        others = [dim for dim in self.dims if dim not in (self.vector, self.row, self.column, *phases)]
        return total * size_of(others) * (1 + versions / costs.code_size)

    def _step_cycles(self, shape: Shape, phases: list[Dim], taps: list[Dim]) -> float:
        """What limits one term of the tile: multipliers, loads, issue or latency."""
        vectors, rows, columns = shape[:3]
        accumulators = vectors * rows * columns * size_of(phases)
        shifts = min(size_of([dim for dim in phases if dim.var in self.streamed.variables]), 2)
        if self.along_pixels:
            streamed = vectors * columns * (min(shifts, 1 + 1 / taps[-1].size) if taps else shifts)
            straddles = 2 if self.taps and self.target.vector_bytes == 64 else 1  # two cache lines
            packed = rows * size_of(phases)
            loads = streamed * max(2 * load_cycles(self.load_stride, self.lanes), straddles) + packed
            panel = packed * self.packed.dtype.itemsize
        else:
            packed = vectors * size_of(phases)
            loads = rows * columns * shifts * (vectors if self.load_stride else 1) + packed
            panel = packed * self.target.vector_bytes
        costs = self.costs
        accumulators = accumulators * self.instructions + packed * self._unpacking // 2
        issued = (accumulators + loads + costs.loop_instructions / size_of(taps)) / costs.instructions_per_cycle
        cycles = max(accumulators / costs.multiply_adds_per_cycle, loads / costs.loads_per_cycle, issued, costs.latency)
        if self.along_pixels and size_of(self.deep) * costs.line_pair_bytes > self.target.l1_bytes:  # they come from L2
            cycles += (columns + (len(taps) > 1)) * (vectors + bool(self.taps)) / size_of(taps)
        cycles += costs.load * loads
        if (whole := self.panel_bytes(shape)) > self.target.l1_bytes:
            cycles += panel * (costs.l2_byte if whole <= self.target.l2_bytes // 2 else costs.far_byte)
        return cycles * costs.held_taps if taps and not self.along_pixels and size_of(self.deep) > 4 else cycles

    def _store_cycles(self, phases: list[Dim]) -> float:
        if self._store_stride == 1 or phases and self._store_stride == phases[-1].size:
            return 1.0 * (self._store_stride or 1)
        return self.costs.scattered_store * self.lanes

    def _cut(self, dim: Dim | None, factor: int, lanes: int = 1) -> list[tuple[int, float]]:
        """The sizes of the tiles along `dim`, in vectors of `lanes`, and how many there are of each."""
        if dim is None:
            return [(1, 1)]
        count = -(-dim.size // lanes)
        if dim.fixed:
            return [(factor, count // factor), (count % factor, 1)] if count % factor else [(factor, count // factor)]
        overhang = 1 + (factor * lanes - 1) / (1.5 * dim.size)  # whole tiles are computed
        return [(factor, -(-count // factor) * overhang * (self.costs.odd_symbolic_tile if 4 % factor else 1))]
