"""The sketch for contractions: a register tile of accumulators, fed by one streamed and one packed operand.

The streamed operand (an image, say) is walked in strips; the other (its weights) is cut into panels, one per tile.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from tilewright.dsl.expr import Read, can_fail
from tilewright.dsl.limits import MAX_VECTOR_LANES
from tilewright.dsl.tensors import Constant
from tilewright.dsl.work import operations
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.cpu.common import (
    BYTES_PER_CYCLE,
    ENOUGH_TASKS,
    is_worth_threads,
    lane_count,
    load_cycles,
    memory_cycles,
    sum_in_blocks,
)
from tilewright.schedules.directives import Directive, Inline, Pack, Prefetch, StageDirectives, Tail
from tilewright.schedules.patterns import Dim, Pattern, main_read, size_of
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices, Sketch

_LARGEST_BODY = 340  # multiply-adds in the unrolled body: it should fit the cache of decoded instructions
_LATENCY = 4  # cycles before an accumulator can take its next term
_L2_BYTES_PER_CYCLE = 24


def tile_sketches(pattern: Pattern, target: CpuTarget) -> list[Sketch]:
    """One for each axis that lanes could run along."""
    if not pattern.factors or not pattern.reducing or can_fail(pattern.stage.body):
        return []
    reads = [read for read in map(main_read, pattern.factors) if read]
    innermost = pattern.spatial[-1:]
    # The constant operand is the one to pack; failing that, the smaller, or the one that lies along the output's rows.
    reads.sort(key=lambda read: (isinstance(read.array, Constant), -len([d for d in pattern.spatial if d.var in read.variables and d not in pattern.phases]), any(d.var in read.variables for d in innermost)))  # fmt: skip
    streamed, packed = reads
    dims = pattern.merged(pattern.spatial)
    if streamed.array is packed.array:
        return []
    tiles = [_Tile(pattern, target, streamed, packed, dims, dim) for dim in dims if dim not in pattern.phases]
    return [sketch for tile in tiles if tile.is_plausible() and (sketch := tile.sketch())]


@dataclass
class _Tile:
    pattern: Pattern
    target: CpuTarget
    streamed: Read
    packed: Read
    dims: list[Dim]
    vector: Dim

    def __post_init__(self) -> None:
        pattern = self.pattern
        self.stage, self.lanes = pattern.stage, lane_count(pattern, self.target)
        self.phases = [dim for dim in self.dims if dim in pattern.phases and self._is_phase(dim)]
        plain = [dim for dim in self.dims if dim not in self.phases]
        self.pixels = [dim for dim in plain if dim.var not in self.packed.variables]
        self.channels = [dim for dim in plain if dim.var not in self.streamed.variables and dim not in self.pixels]
        self.shared = [dim for dim in plain if dim not in self.pixels + self.channels]
        self.along_pixels = self.vector in self.pixels
        across = self.channels if self.along_pixels else self.pixels
        self.row = across[-1] if across else None
        further = [dim for dim in self.pixels if dim not in (self.vector, self.row)]
        self.column = further[-1] if further else None
        self.strip = self.column or (self.pixels[-1] if self.pixels else None)
        self.taps = pattern.taps
        self.deep = [dim for dim in pattern.reducing if dim not in self.taps]
        operand = next(factor for factor in pattern.factors or () if main_read(factor) is self.streamed)
        self.producer = self._inlined_producer()
        self.needs_copy = operand is not self.streamed or self.producer is not None
        self.can_copy = all(
            index.stride(dim.var) is not None
            for index in self.streamed.static or ()
            for dim in plain + pattern.reducing
        )

    def _is_phase(self, dim: Dim) -> bool:
        """A phase of the output's rows or columns, rather than the channels within a group."""
        position = next(at for at in self.stage.at if dim.var in at.variables)
        return not any(
            var in self.packed.variables
            for var in position.variables
            if var is not dim.var and not var.name.endswith("_phase")
        )

    def _inlined_producer(self) -> str | None:
        """A stage that only this operand reads is computed as the operand is copied."""
        graph = self.pattern.graph
        stage = graph.stage_of.get(self.streamed.array)
        if not stage or stage.array in graph.outputs or stage.name in graph.pinned or stage.reduction or stage.combine:
            return None
        only_here = [read for c in graph.consumers[stage.array] for read in c.reads if read.array is stage.array]
        simple = not stage.nested_axes and not can_fail(stage.body) and operations(stage.body) <= 24
        return (
            stage.name if simple and only_here == [self.streamed] and len(graph.consumers[stage.array]) == 1 else None
        )

    def is_plausible(self) -> bool:
        stride = self.pattern.stride(self.streamed, self.vector)
        return stride is not None and abs(stride) <= 4 and bool(self.pixels or self.channels)

    def sketch(self) -> Sketch | None:
        registers = self.target.vector_registers
        most_vectors = min(
            -(-self.vector.size // self.lanes) if self.vector.fixed else 8, 8, MAX_VECTOR_LANES // self.lanes
        )
        space: dict[str, tuple[int | str, ...]] = {
            "vectors": tuple(range(1, most_vectors + 1)),
            "rows": _counts(self.row, registers - 4),
            "columns": _counts(self.column, 4),
            "phases": tuple(range(len(self.phases) + 1)),
            "taps": tuple(range(len(self.taps) + 1)),
        }
        shapes = [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]
        timed = [(cycles, shape) for shape in shapes if (cycles := self._tile_cycles(shape))]
        if not timed:
            return None
        cycles, default = min(timed, key=lambda each: each[0])
        space |= {"order": ("strips", "panels", "pixels"), "strip": (1, 2, 3, 4, 6, 8, 12, 16, 32), "unroll": (1, 2, 4)}
        space["copy"] = ("none", "strip", "whole")[self.producer is not None :] if self.can_copy else ("none",)
        space["depth"] = (0, *[depth for depth in (32, 64, 128, 256) if self.deep and depth <= self.deep[-1].size])
        space["prefetch"] = (0, 4, 8, 16)
        if self.producer and not self.can_copy:
            self.producer = None
        default |= self._outer_choices(default) | {"unroll": 1, "depth": 0, "prefetch": 0}
        self.parallel = is_worth_threads(self.pattern, cycles)
        cycles += memory_cycles(self.pattern) / 2
        if not isinstance(self.packed.array, Constant):
            cycles += self.pattern.elements(self.packed.array)
        space = {key: values for key, values in space.items() if len(values) > 1}
        fixed = {key: value for key, value in default.items() if key not in space}
        default = {key: default[key] for key in space}
        return Sketch(
            f"tile along {self.vector.var}", space, default, cycles, lambda c: self.directives({**fixed, **c})
        )

    def _parts(self, choices: Choices) -> tuple[int, int, int, list[Dim], list[Dim]]:
        phases = self.phases[len(self.phases) - int(choices["phases"]) :]
        taps = self.taps[len(self.taps) - int(choices["taps"]) :]
        return int(choices["vectors"]), int(choices["rows"]), int(choices["columns"]), phases, taps

    def _fits(self, choices: Choices) -> bool:
        vectors, rows, columns, phases, taps = self._parts(choices)
        accumulators = vectors * rows * columns * size_of(phases)
        held = vectors * (columns * (1 + bool(phases and taps)) if self.along_pixels else size_of(phases))
        spare = 1 if self.target.has_fma else 2
        branches = any(self.pattern.guards_together(p, t) for p in phases for t in self.taps if t not in taps)
        small = accumulators * size_of(taps) <= _LARGEST_BODY
        return accumulators + held + spare <= self.target.vector_registers and small and not branches

    def _tile_cycles(self, choices: Choices) -> float | None:
        """For the whole stage, from what limits one step of the tile: multipliers, loads, decoding or latency."""
        if not self._fits(choices):
            return None
        vectors, rows, columns, phases, taps = self._parts(choices)
        pattern = self.pattern
        total = 0.0
        cuts = [_cut(self.vector, vectors, self.lanes), _cut(self.row, rows), _cut(self.column, columns)]
        for (v, v_count), (r, r_count), (c, c_count) in itertools.product(*cuts):
            accumulators = v * r * c * size_of(phases)
            moving = size_of([dim for dim in phases if dim.var in self.streamed.variables])
            stride = pattern.stride(self.streamed, self.vector)
            if self.along_pixels:
                streamed = v * c * (min(moving, 1 + 1 / size_of(taps[-1:])) if taps else min(moving, 2))
                packed, panel = r * size_of(phases), r * size_of(phases) * 4
                unaligned = 2 if self.taps and self.target.vector_bytes == 64 else 1
                loads = streamed * max(2 * load_cycles(stride, self.lanes), unaligned) + packed
            else:
                streamed, packed = r * c * min(moving, 2) * (v if stride else 1), v * size_of(phases)
                loads, panel = streamed + packed, packed * self.target.vector_bytes
            step = max(accumulators / 2, loads / 2, (accumulators + loads + 3 / size_of(taps)) / 4, _LATENCY)
            step += 0.06 * loads + (
                panel / _L2_BYTES_PER_CYCLE * 0.15 if self._panel_bytes(choices) > self.target.l1_bytes else 0
            )
            if taps and not self.along_pixels and size_of(self.deep) > 4:
                step *= 1.2  # inputs that neighbouring taps share would be held in registers
            terms = size_of(pattern.reducing)
            restarts = terms / (self.deep[-1].size if self.deep else 1) / size_of(taps)
            finish = accumulators * (self._store_cycles(r, phases) + operations(self.stage.body) / 4) + 20
            total += v_count * r_count * c_count * (terms * step + restarts * 6 + finish)
        others = [dim for dim in self.dims if dim not in (self.vector, self.row, self.column, *phases)]
        return total * size_of(others)

    def _store_cycles(self, rows: int, phases: list[Dim]) -> float:
        stride = self.pattern.stride(self.pattern.store, self.vector)
        if stride == 1:
            return 1
        if phases and stride == phases[-1].size:
            return 1.0 * stride
        return 1.2 * self.lanes + (min(stride or self.lanes, 8) if self.along_pixels else 0)

    def _panel_bytes(self, choices: Choices) -> int:
        vectors, rows, _, phases, _ = self._parts(choices)
        width = rows if self.along_pixels else vectors * self.lanes
        return size_of(self.pattern.reducing) * width * size_of(phases) * self.packed.dtype.itemsize

    def _outer_choices(self, shape: Choices) -> dict[str, int | str]:
        """Keep in cache whichever operand saves more traffic."""
        pattern, room = self.pattern, self.target.l2_bytes // 2
        weights, image = (pattern.elements(r.array) * r.dtype.itemsize for r in (self.packed, self.streamed))
        weights, image = weights // size_of(self.shared), image // size_of(self.shared)
        tiles = self._strip_tiles(shape)
        count = (
            size_of(
                [
                    dim
                    for dim in self.shared + self.pixels
                    if self.strip and self.dims.index(dim) < self.dims.index(self.strip)
                ]
            )
            * tiles
        )
        tile_bytes = max(image * size_of(self.shared) // count, 1)
        wanted = min(room // 3 // tile_bytes, count // (ENOUGH_TASKS // 2), tiles)
        strip = max([size for size in (1, 2, 3, 4, 6, 8, 12, 16) if size <= wanted], default=1)
        panels = max(weights // self._panel_bytes(shape), 1)
        by_strips = weights * count / strip if weights > room else 0
        by_panels = image * (panels if image > room else 1)
        few_strips = count < 8 <= panels
        order = "panels" if by_panels / BYTES_PER_CYCLE < by_strips / BYTES_PER_CYCLE or few_strips else "strips"
        copy = "none" if not (self.needs_copy and self.can_copy) else "strip" if order == "strips" else "whole"
        return {"order": order, "strip": strip, "copy": copy}

    def _strip_tiles(self, choices: Choices) -> int:
        if not self.strip:
            return 1
        return -(-self.strip.size // self._factors(choices).get(self.strip, 1))

    def _factors(self, choices: Choices) -> dict[Dim, int]:
        vectors, rows, columns, _, _ = self._parts(choices)
        pairs = [(self.column, columns), (self.row, rows), (self.vector, vectors * self.lanes)]
        return {dim: factor for dim, factor in pairs if dim and factor > 1}

    def directives(self, choices: Choices) -> StageDirectives | None:
        order, copy, depth = choices["order"], choices["copy"], int(choices["depth"])
        if not self._fits(choices) or copy == "strip" and (order == "panels" or not self.strip):
            return None
        if (
            int(choices["strip"]) > self._strip_tiles(choices)
            and self.strip
            and self.strip.fixed
            or depth
            and order == "pixels"
        ):
            return None
        pattern, recipe = self.pattern, Recipe(self.stage)
        _, _, _, phases, taps = self._parts(choices)
        loops = {dim: recipe.fuse(dim.names) for dim in self.dims}
        tile: dict[Dim, str] = {}
        for dim, factor in self._factors(choices).items():
            if dim.fixed and dim.size <= factor:
                tile[dim] = loops.pop(dim)
            else:
                covered = copy != "none" or dim not in self.pixels + self.shared
                tail: Tail = "peel" if dim.fixed else "pad" if covered else "shift"
                loops[dim], tile[dim] = recipe.split(
                    loops[dim], factor, tail, "tile", "lane" if dim is self.vector else "row"
                )
        pixels = [dim for dim in self.pixels if dim in loops]
        cut = len([dim for dim in pixels if self.strip and self.pixels.index(dim) <= self.pixels.index(self.strip)])
        strips, within = [loops[dim] for dim in pixels[:cut]], [loops[dim] for dim in pixels[cut:]]
        if self.strip in loops and int(choices["strip"]) > 1:
            strips[-1], rest = recipe.split(strips[-1], int(choices["strip"]), "guard", "strip", "within")
            within.insert(0, rest)
        panels = [loops[dim] for dim in self.phases + self.channels if dim in loops and dim not in phases]
        shared = [loops[dim] for dim in self.shared if dim in loops]
        tasks = shared + (panels + strips if order == "panels" else strips)
        middle = {"strips": panels + within, "panels": within, "pixels": within + panels}[str(order)]

        rolled = [(dim.var.name, dim) for dim in self.taps + self.deep if dim not in taps]
        unrolled = [dim.var.name for dim in taps]
        blocks: list[str] = []
        unroll = int(choices["unroll"])
        accumulators = math.prod(self._parts(choices)[:3]) * size_of(phases)
        if unroll > 1 and (not self.deep or accumulators * size_of(taps) * unroll > _LARGEST_BODY):
            return None
        if depth:
            if not within:
                return None
            block, term = recipe.split(rolled[-1][0], depth, "guard", "block", "term")
            blocks, reducing = [*[name for name, _ in rolled[:-1]], block], [term]
            middle = [loop for loop in middle if loop not in within] + blocks + within
        else:
            reducing = sum_in_blocks(recipe, pattern, rolled, 4608 // size_of(taps))
        if unroll > 1:
            reducing[-1], step = recipe.split(reducing[-1], unroll, "peel", "step", "unrolled")
            unrolled.insert(0, step)
        lane = tile.pop(self.vector)
        registers = [*tile.values(), *[loops[dim] for dim in phases]]
        single = [axis.var.name for axis in self.stage.reduce_axes if axis.extent.constant == 1]
        recipe.reorder([*tasks, *middle, *single, *reducing, *unrolled, *registers, lane])
        recipe.unroll([*unrolled, *registers])
        recipe.vectorize([lane])
        if self.parallel:
            recipe.parallel(tasks or ([] if depth or copy == "strip" else middle[:1]))
        if copy != "none":
            recipe.add(Pack(self.streamed.array.name, at=tasks[-1] if copy == "strip" and tasks else ""))
        else:
            recipe.partition(loops[dim] for dim in pixels[cut:] if dim.var in pattern.tested)
        if self._packs_weights():
            recipe.add(Pack(self.packed.array.name, layout=(*blocks, *reducing, *unrolled, *registers, lane)))
        if choices["prefetch"] and reducing:
            source = self.streamed if self.along_pixels else self.packed
            recipe.add(Prefetch(source.array.name, reducing[-1], int(choices["prefetch"])))
        inlined: dict[str, tuple[Directive, ...]] = {self.producer: (Inline(),)} if self.producer else {}
        return {self.stage.name: recipe.finish(), **inlined}

    def _packs_weights(self) -> bool:
        """A copy made on every call pays only if it is used often, or if the lanes would otherwise gather."""
        if isinstance(self.packed.array, Constant):
            return True
        return size_of(self.pixels) >= 32 or self.pattern.stride(self.packed, self.vector) not in (0, 1)


def _counts(dim: Dim | None, most: int) -> tuple[int, ...]:
    return tuple(range(1, (min(dim.size, most) if dim.fixed else most) + 1)) if dim else (1,)


def _cut(dim: Dim | None, factor: int, lanes: int = 1) -> list[tuple[int, float]]:
    """The sizes of the tiles along `dim`, in vectors of `lanes`, and how many there are of each."""
    if dim is None:
        return [(1, 1)]
    count = -(-dim.size // lanes)
    if not dim.fixed:  # whole tiles are computed, and real sizes are often small multiples of four
        return [(factor, -(-count // factor) * (1 + (factor * lanes - 1) / 96) * (1 if 4 % factor == 0 else 1.05))]
    return [(factor, count // factor), *[(count % factor, 1)] * bool(count % factor)]
