"""The sketch for contractions: a register tile of accumulators, fed by one streamed and one packed operand.

Choices, beyond the tile's shape: the `order` of the loops around it (by "strips" of the streamed operand, by "panels"
of the packed one, or all panels for each tile of "pixels"); tiles in a `strip`; whether to `copy` the streamed operand;
the `depth` of a reduction block that stays in L1; and how far to `unroll` the reduction.
"""

from __future__ import annotations

import bisect
import functools
import math

from tilewright.dsl.analysis import codes_in, is_constant, main_read
from tilewright.dsl.expr import can_fail, reads, walk
from tilewright.dsl.stages import Gather
from tilewright.dsl.work import operations
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.cpu.common import ENOUGH_TASKS, is_worth_threads, memory_cycles, single_terms
from tilewright.schedules.cpu.contraction import LARGEST_BODY, Contraction, Shape, contractions
from tilewright.schedules.directives import Directive, Inline, Pack, StageDirectives, Tail
from tilewright.schedules.patterns import Dim, Pattern, size_of
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices, Sketch

_STRIPS = (1, 2, 3, 4, 6, 8, 12, 16, 32)


def tile_sketches(pattern: Pattern, target: CpuTarget) -> list[Sketch]:
    """One for each axis that lanes could run along."""
    return [sketch for each in contractions(pattern, target) if (sketch := _Tile(each).sketch())]


def _shape_of(choices: Choices) -> Shape:
    return Shape(*[int(choices[key]) for key in Shape._fields])


class _Tile:
    def __init__(self, contraction: Contraction) -> None:
        self.of, self.pattern, self.target = contraction, contraction.pattern, contraction.target
        self.stage, streamed = self.pattern.stage, contraction.streamed
        self.strip = contraction.column or (contraction.pixels[-1] if contraction.pixels else None)
        self.overlaps = any(self.pattern.overlaps(dim) for dim in contraction.pixels + contraction.shared)
        moving = [dim for dim in self.pattern.spatial + self.pattern.reducing if dim not in contraction.phases]
        affine = all(index.stride(dim.var) is not None for index in streamed.static or () for dim in moving)
        # A tensor that is both operands is packed once for each, by the one directive that names it.
        self.can_copy = (
            affine or not self.overlaps and contraction.turned is None
        ) and streamed.array is not contraction.packed.array
        self.can_copy &= streamed.static is not None
        # A whole copy would repeat an operand at a loaded base for all that choose it, so each task copies its panel.
        self.by_panel = contraction.packed.static is None or contraction.unpacks_panels  # or would hold floats
        self.turns = contraction.turned is not None
        self.producer = self._inlined_producer() if self.can_copy else None
        self.is_bare = streamed in (self.pattern.factors or ()) and not self.producer and not self.turns
        self.parallel = False

    def _inlined_producer(self) -> str | None:
        """A stage that only this operand reads is computed as the operand is copied."""
        graph, streamed = self.pattern.graph, self.of.streamed
        stage = graph.stage_of.get(streamed.array)
        if not isinstance(stage, Gather) or graph.is_result(stage) or stage.name in graph.pinned or stage.reduction:
            return None
        uses = [read for each in graph.consumers[stage.array] for read in each.reads if read.array is stage.array]
        simple = (
            len(stage.arrays) == 1
            and not stage.nested_axes
            and not can_fail(*stage.expressions)
            and operations(*stage.expressions) <= (48 if self.pattern.analysis.dot else 24)
        )
        return stage.name if simple and uses == [streamed] else None

    def sketch(self) -> Sketch | None:
        of = self.of
        best = of.best_shape()
        if best is None or self.turns and not self.can_copy:
            return None
        cycles, shape = best
        self.parallel = is_worth_threads(self.pattern, cycles)
        default = {**shape._asdict(), **self._outer_choices(shape)}
        copies = ("none", "strip", "whole")[bool(self.producer or self.turns) :] if self.can_copy else ("none",)
        longest = self.strip.size if self.strip and self.strip.fixed else _STRIPS[-1] if self.strip else 1
        space = of.shapes() | {
            "order": ("strips", "panels", "pixels"),
            "strip": _STRIPS[: bisect.bisect_left(_STRIPS, longest) + 1],
            "copy": copies,
            "depth": (0, *[depth for depth in (32, 64, 128, 256) if of.deep and depth <= of.deep[-1].size]),
            "unroll": (1, 2, 4),
        }
        moving = memory_cycles(self.pattern) + (0 if is_constant(of.packed) else self.pattern.elements(of.packed.array))
        if default["copy"] != "none":
            moving += self.pattern.elements(of.streamed.array) * (12 if self.turns else 3) / of.lanes
        tile_cycles = functools.cache(lambda shape: of.cycles(shape) if of.fits(shape) else math.inf)

        def estimate(choices: Choices) -> float:
            """Of the tile alone: only a trial can judge the loops around it."""
            return moving + tile_cycles(_shape_of({**default, **choices}))

        def directives(choices: Choices) -> StageDirectives | None:
            return self.directives({**default, **choices})

        varying = {key: values for key, values in space.items() if len(values) > 1}
        chosen = {key: default[key] for key in varying}
        return Sketch(f"tile along {of.vector.var}", varying, chosen, cycles + moving, directives, estimate)

    def _outer_choices(self, shape: Shape) -> dict[str, int | str]:
        """Keep in cache whichever operand saves more traffic."""
        of, pattern, room = self.of, self.pattern, self.target.l2_bytes // 2
        groups = size_of(of.shared)
        weights, image = (pattern.elements(read.array) * read.dtype.itemsize for read in (of.packed, of.streamed))
        tiles = self._strip_tiles(shape)
        count = tiles * groups * size_of(of.pixels[: of.pixels.index(self.strip)] if self.strip else [])
        wanted = min(room // 3 * count // max(image, 1), count // (ENOUGH_TASKS // 2), tiles)
        if self.strip and not self.strip.fixed:  # it may be much shorter than was guessed
            wanted = min(wanted, 8 if of.column is None else 4 // shape.columns)
        strip = max([size for size in _STRIPS[:-1] if size <= wanted], default=1)
        panels = max(weights // groups // of.panel_bytes(shape), 1)
        by_strips = weights // groups * count / strip if weights // groups > room else 0
        by_panels = image * (panels if image // groups > room else 1)
        few = count < 8 <= panels  # too few strips to be the threads' only tasks
        order = "panels" if by_panels < by_strips or few and image // groups <= room else "strips"
        order = "panels" if self.by_panel else order
        # Windows that reach across the loops outside a strip would have each part of the image turned several times.
        outside = of.pixels[: of.pixels.index(self.strip)] if self.strip else []
        repeats = self.turns and any(pattern.overlaps(dim) for dim in outside)
        copy = "strip" if order == "strips" and not few and not repeats else "whole"
        if not self.can_copy or self.is_bare and not (panels >= 4 and self._is_scattered()):
            copy = "none"
        return {"order": order, "strip": strip, "copy": copy, "depth": 0, "unroll": 1}

    def _is_scattered(self) -> bool:
        """Whether the elements that a tile reads in place would crowd a few cache sets, or lie on many pages."""
        of = self.of
        across = of.deep[-1] if of.along_pixels and of.deep else of.row
        step = (self.pattern.stride(of.streamed, across) or 0) * of.streamed.dtype.itemsize if across else 0
        return step >= 1024 if of.along_pixels else step > 0 and step % 2048 == 0

    def _strip_tiles(self, shape: Shape) -> int:
        return -(-self.strip.size // self.of.factors(shape).get(self.strip, 1)) if self.strip else 1

    def _fits(self, shape: Shape, choices: Choices) -> bool:
        of, order, unroll = self.of, choices["order"], int(choices["unroll"])
        return not (
            not of.fits(shape)
            or choices["depth"] and order == "pixels"
            or self.by_panel and order != "panels"
            or unroll > 1 and (not of.deep or of.body(shape) * unroll > LARGEST_BODY)
        )  # fmt: skip

    def directives(self, choices: Choices) -> StageDirectives | None:
        of, recipe = self.of, Recipe(self.stage, self.pattern.graph, self.target)
        shape = _shape_of(choices)
        if not self._fits(shape, choices):
            return None
        order, copy, depth = choices["order"], choices["copy"], int(choices["depth"])
        # Choices that contradict others give way, so that the tuner can change one at a time.
        copy = "whole" if copy == "strip" and order == "panels" else copy
        strip = int(choices["strip"])
        strip = min(strip, self._strip_tiles(shape)) if self.strip and self.strip.fixed else strip
        phases, taps = of.unrolled(shape)
        loops, tile = self._cut_tiles(recipe, shape, copy != "none")
        pixels = [dim for dim in of.pixels if dim in loops]
        cut = len([dim for dim in pixels if self.strip and of.pixels.index(dim) <= of.pixels.index(self.strip)])
        strips, within = [loops[dim] for dim in pixels[:cut]], [loops[dim] for dim in pixels[cut:]]
        if self.strip in loops and strip > 1:
            strips[-1], rest = recipe.split(strips[-1], strip, "guard", "strip", "within")
            within.insert(0, rest)
        if self.by_panel:
            strips, within = [], strips + within
        if depth and not within:
            return None
        panels = [loops[dim] for dim in of.phases + of.channels if dim in loops and dim not in phases]
        tasks = [loops[dim] for dim in of.shared if dim in loops] + (panels if order == "panels" else []) + strips

        terms = [dim.var.name for dim in of.taps + of.deep if dim not in taps]
        blocks: list[str] = []
        if depth:
            block, term = recipe.split(terms[-1], depth, "guard", "block", "term")
            blocks, terms = [*terms[:-1], block], [term]
        middle = within + panels if order == "pixels" else (panels if order == "strips" else []) + blocks + within
        unrolled = [dim.var.name for dim in taps]
        if of.unpacked and not of.unpacks_panels and len(terms) > 1 and self._picks_bits(terms[-1]):
            unrolled.insert(0, terms.pop())
        if int(choices["unroll"]) > 1:
            terms[-1], step = recipe.split(terms[-1], int(choices["unroll"]), "peel", "step", "unrolled")
            unrolled.insert(0, step)
        lane = tile.pop(of.vector)
        registers = [*tile.values(), *[loops[dim] for dim in phases]]
        if of.along_pixels and of.column in tile:  # innermost, so that each broadcast serves them all and is dropped
            registers.append(registers.pop(0))
        recipe.reorder([*tasks, *middle, *single_terms(self.pattern), *terms, *unrolled, *registers, lane])
        recipe.unroll([*unrolled, *registers])
        recipe.vectorize([lane])
        if self.parallel:
            shares_panels = order == "strips" and copy == "whole"
            recipe.parallel(tasks + panels * shares_panels or [loop for loop in middle[:1] if loop not in blocks])
        inner = (*terms, *unrolled, *registers, lane)
        if copy == "none":
            recipe.partition(loops[dim] for dim in pixels[cut:] if dim.var in self.pattern.analysis.tested)
        else:
            by_rows = (*registers, *terms, *unrolled)  # the order in which a channel-last tensor already lies
            layout = () if self.overlaps or self.turns else inner if of.along_pixels else (*by_rows, lane)
            recipe.add(
                Pack(
                    of.streamed.array.name,
                    tasks[-1] if copy == "strip" and tasks else "",
                    layout,
                    last=-1 if of.turned is None else of.turned,
                )
            )
        recipe.add(*self._packs(tasks[-1] if self.by_panel and tasks else "", (*blocks, *inner)))
        inlined: dict[str, tuple[Directive, ...]] = {self.producer: (Inline(),)} if self.producer else {}
        return {self.stage.name: recipe.finish(), **inlined}

    def _cut_tiles(self, recipe: Recipe, shape: Shape, copied: bool) -> tuple[dict[Dim, str], dict[Dim, str]]:
        """For each dim, the loop over its tiles and the loop within a tile, where it has them."""
        loops = {dim: recipe.fuse(dim.names) for dim in self.of.dims}
        tile: dict[Dim, str] = {}
        for dim, factor in self.of.factors(shape).items():
            covered = copied or dim.var not in self.of.streamed.variables
            # Weights that are padded to whole vectors load without masks.
            fills = dim is self.of.vector and dim in self.of.channels and dim.size < factor < dim.size + self.of.lanes
            fills = fills and is_constant(self.of.packed) and dim.size.bit_count() > 1
            if dim.fixed and dim.size <= factor and not fills:
                tile[dim] = loops.pop(dim)
                continue
            tail: Tail = "peel" if dim.fixed and not fills else "pad" if covered else "shift"
            loops[dim], tile[dim] = recipe.split(
                loops[dim], factor, tail, "tile", "lane" if dim is self.of.vector else "row"
            )
        return loops, tile

    def _picks_bits(self, loop: str) -> bool:
        """Whether the loop only chooses among the weights that share one element."""
        return any(x.var.name == loop and x.size <= 8 and x.var not in self.of.packed.variables for x in self.of.deep)

    def _packs(self, panel: str, layout: tuple[str, ...]) -> list[Pack]:
        """`panel` is the loop in which a task copies its own part of the packed operand, if it does."""
        of, weights = self.of, self.of.packed.array.name
        if of.unpacked:
            constants = [read.array.name for read in reads(of.unpacked) if is_constant(read)]
            names = dict.fromkeys([*constants, *[name for name in self._packed() if name != weights or not panel]])
            packs = [Pack(name, layout=layout) for name in names]
            return [*packs, Pack(weights, panel, layout)] if panel else packs
        # Bytes are widened as a vector of them is loaded, but widening each broadcast would cost half as much again.
        narrow = bool(self.pattern.analysis.dot) and of.packed.dtype.itemsize < 4 and not of.along_pixels
        return [Pack(name, panel if name == weights else "", layout, narrow=narrow) for name in self._packed()]

    def _packed(self) -> list[str]:
        """The tensors to lay out by loops. A copy on every call pays only if it is used often or saves gathers."""
        of = self.of
        joined = {axis.var for dim in of.channels if len(dim.axes) > 1 for axis in dim.axes}
        wanted = [read for read in self.stage.reads if is_constant(read) and read.variables & joined]
        is_read_once = [read for read in self.stage.reads if read.array is of.packed.array] == [of.packed]
        if (is_read_once or not self.by_panel) and (
            is_constant(of.packed)
            or size_of(of.pixels) >= 32
            or self.pattern.stride(of.packed, of.vector) not in (0, 1)
        ):
            operand = next(
                factor for factor in self.pattern.factors or () if of.packed in (main_read(factor), codes_in(factor))
            )
            wanted = [of.packed, *[read for read in wanted if read not in walk(operand)]]
        return list(dict.fromkeys(read.array.name for read in wanted))
