"""Winograd's stages on a CPU, block by block in cache, with lanes along the channels.

    for each block of tiles, in parallel:
        transform the block's input                          unless `input` is "whole", which does that beforehand
        for each panel of channels:                          and then shares the panels among the threads too
            products: a register tile of `rows` by `vectors`, for each point
            transform them back, and store the result

A `block` counts groups of `rows` tiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.dsl.analysis import motion
from tilewright.dsl.expr import Axis
from tilewright.dsl.formulas import Filtering, Matrix
from tilewright.dsl.index import ONE
from tilewright.dsl.limits import MAX_VECTOR_LANES
from tilewright.dsl.stages import Gather
from tilewright.dsl.work import operations, points
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules import directives as d
from tilewright.schedules.cpu.common import is_worth_threads, memory_cycles
from tilewright.schedules.patterns import Pattern
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices
from tilewright.schedules.winograd.rewrite import Rewritten, has_constant_weights
from tilewright.schedules.winograd.tiling import Tiling, is_dense
from tilewright.schedules.winograd.transforms import in_registers, names, point_names, transform_operations

_BLOCKS = (1, 2, 3, 4, 6, 8, 12, 16, 32)


class CpuBlocks:
    """The choices for one tiling, and what they cost in cycles of one core."""

    def __init__(self, tiling: Tiling, pattern: Pattern, target: CpuTarget) -> None:
        self.tiling, self.pattern, self.target, self.costs = tiling, pattern, target, target.costs
        self.itemsize = tiling.sliding.image.dtype.itemsize
        self.lanes = target.vector_bytes // self.itemsize
        self.tiles, self.shared, self.others = map(self._count, (tiling.pixels, tiling.shared, tiling.channels))
        self.width, self.depth, self.depths = map(self._count, ([tiling.channel], [tiling.depth], tiling.depths))
        self.points = math.prod(cut.points for cut in tiling.cuts)
        self.products = self.points * tiling.share_of_products()
        self.space: dict[str, tuple[int | str, ...]] = {
            "vectors": tuple(range(1, min(-(-self.width // self.lanes), 4, MAX_VECTOR_LANES // self.lanes) + 1)),
            "rows": tuple(range(1, min(target.vector_registers - 3, 16) + 1)),
            "block": _BLOCKS,
            "input": ("block", "whole"),
            "prefetch": (0, 1),
        }
        self._fixed_cycles = memory_cycles(pattern) * self.costs.exposed_memory + self._transform_cycles()

    def _count(self, axes: Sequence[Axis]) -> int:
        return max(points(axes, self.pattern.typical), 1)

    def _transform_cycles(self) -> float:
        of, costs, sliding = self.tiling, self.costs, self.tiling.sliding

        def each(matrix: Callable[[Filtering], Matrix], moved: int, extra: int, length: int, is_dense: bool) -> float:
            """For one tile: `moved` elements, with `extra` operations each, of all `length` channels."""
            access = costs.transform_access * (costs.unaligned_transform if length % self.lanes else 1)
            outer = access if is_dense else costs.transform_lane * min(self.lanes, length)
            arithmetic = transform_operations([matrix(cut.matrices) for cut in of.cuts]) + moved * extra
            cycles = arithmetic / costs.transform_operations_per_cycle + moved * outer + self.points * access
            return cycles * self.shared * -(-length // self.lanes)

        outputs, taps = math.prod(cut.tile for cut in of.cuts), math.prod(cut.taps for cut in of.cuts)
        image, weights, epilogue = sliding.image, sliding.weights, sliding.stage.epilogue
        stores_densely = motion(self.pattern.store, of.channel.var).step is ONE
        forward = each(lambda f: f.input, self.points, operations(image), self.depth, is_dense(image, of.depth))
        back = each(lambda f: f.output, outputs, operations(*epilogue), self.width, stores_densely)
        total = self.tiles * (self.depths * forward + self.others * back)
        if has_constant_weights(of):
            return total
        filters = each(lambda f: f.weights, taps, operations(weights), self.width, is_dense(weights, of.channel))
        written = self.points * self.shared * self.width * self.itemsize * costs.streamed_byte
        return total + self.others * self.depths * self.depth * (filters + written)

    def best(self) -> Choices:
        every = [
            {"vectors": vectors, "rows": rows, "block": block, "input": place, "prefetch": int(block > 1)}
            for vectors, rows in sorted(self._register_tiles(), key=lambda shape: self._product_cycles(*shape))[:12]
            for block in _BLOCKS
            for place in self.space["input"]
        ]
        return min(every, key=self.cost)

    def _register_tiles(self) -> list[tuple[int, int]]:
        every = [(int(vectors), int(rows)) for vectors in self.space["vectors"] for rows in self.space["rows"]]
        return [shape for shape in every if self._fits(*shape)]

    def _fits(self, vectors: int, rows: int) -> bool:
        """Live at once: the accumulators, one row of weights and one broadcast input."""
        return vectors * (rows + 1) + (1 if self.target.has_fma else 2) <= self.target.vector_registers

    def _panels(self, vectors: int) -> int:
        return self.others * -(-self.width // (vectors * self.lanes))

    def _product_cycles(self, vectors: int, rows: int) -> float:
        costs, totals, loads = self.costs, vectors * rows, vectors + rows
        issued = (totals + loads + costs.loop_instructions) / costs.instructions_per_cycle
        step = max(totals / costs.multiply_adds_per_cycle, loads / costs.loads_per_cycle, issued, costs.latency)
        step += costs.load * loads
        if 2 * self.depths * self.depth * vectors * self.target.vector_bytes > self.target.l1_bytes:
            step += vectors * self.target.vector_bytes * costs.l2_weight_byte
        tile = self.depths * (self.depth * step + costs.loop_restart) + costs.tile_start + totals
        return tile * self.products * -(-self.tiles // rows) * self._panels(vectors) * self.shared

    def _misses(self, held: float) -> float:
        """The share of `held` bytes that has left L2 before it is used again."""
        return min(max(2 * held / self.target.l2_bytes - 1, 0), 1)

    def cost(self, choices: Choices) -> float:
        vectors, rows, costs = int(choices["vectors"]), int(choices["rows"]), self.costs
        if not self._fits(vectors, rows):
            return math.inf
        groups, panels = -(-self.tiles // rows), self._panels(vectors)
        block = min(int(choices["block"]), groups)
        blocks, is_whole = -(-groups // block), choices["input"] == "whole"
        depth_bytes = self.points * self.depths * self.depth * self.itemsize
        weights = depth_bytes * vectors * self.lanes * panels * self.products / self.points
        inputs, products = depth_bytes * block * rows, self.points * block * rows * vectors * self.target.vector_bytes
        # What does not stay in the core's own cache is streamed again at each use.
        streamed = weights * (1 + (blocks - 1) * self._misses(weights + inputs + products))
        byte = costs.streamed_byte if weights * self.shared <= costs.shared_cache_bytes else costs.memory_byte
        multiplying = self._product_cycles(vectors, rows)
        shorter, longer = sorted([multiplying, self.shared * streamed * byte])
        # Weights that one group uses alone are read in one run, which the hardware follows.
        exposed = max(costs.exposed_stream, costs.exposed_first_use / (block if choices["prefetch"] else 1))
        missed = self._misses(inputs + products + costs.evicting_weights * weights / panels)
        handed = is_whole * (costs.whole_input + min(panels, costs.assumed_threads) / 2)
        far = inputs * max(missed * (panels + 1), handed)
        far += 2 * products * panels * self._misses(2 * products)
        near = weights + inputs * panels + 2 * products * panels
        cycles = longer + exposed * shorter + self._fixed_cycles
        cycles += self.shared * blocks * (far * costs.handed_byte + near * costs.l2_byte)
        cycles = multiplying + (cycles - multiplying) * costs.winograd_doubt
        if not is_worth_threads(self.pattern, cycles):
            return cycles
        share = block / (self.shared * (panels if is_whole else 1) * groups)  # of all work, in the longest task
        return cycles * max(1 + share * costs.assumed_threads * costs.idle_tasks, share * costs.assumed_threads)

    def directives(self, choices: Choices, tile: tuple[int, ...]) -> d.StageDirectives | None:
        vectors, rows = int(choices["vectors"]), int(choices["rows"])
        if not self._fits(vectors, rows):
            return None
        directive = d.Winograd(tile, rows, vectors * self.lanes)
        of, new = self.tiling, Rewritten(self.tiling, directive, self.pattern.graph)
        result, threads = new.outputs[-1], is_worth_threads(self.pattern, self._product_cycles(vectors, rows))
        recipe = self._recipe(result)
        size = min(int(choices["block"]), new.group.extent.constant or _BLOCKS[-1])
        block, within = recipe.split(new.group.var.name, size, "guard", "block", "within")
        tasks, panels = [*names(of.shared), block], names([*of.channels, new.panel])
        place = self._lanes(recipe, [*tasks, *panels, within, new.row.var.name], new.lane)
        is_whole = choices["input"] == "whole"
        if threads:
            recipe.parallel(tasks + panels if is_whole else tasks)
        found = in_registers(new.outputs, recipe, place, of, lanes=True)
        found[result.name] = directive, *found[result.name]
        found[new.products.name] = d.ComputeAt(f"{result.name}.{panels[-1]}"), *self._products(new, choices)
        inputs = self._transform(new.inputs, of.depth, threads and is_whole)
        if not is_whole:
            inputs[new.inputs[-1].name] = d.ComputeAt(f"{result.name}.{tasks[-1]}"), *inputs[new.inputs[-1].name]
        return ({} if new.is_constant else self._transform(new.weights, new.lane, threads)) | inputs | found

    def _recipe(self, stage: Gather) -> Recipe:
        return Recipe(stage, self.pattern.graph, self.target)

    def _lanes(self, recipe: Recipe, outer: list[str], axis: Axis) -> str:
        """Inside `outer`, the loop over vectors along `axis`, which is returned; and in that, one tile."""
        # A masked tail would keep the tile out of registers.
        lanes = min(self.lanes, axis.extent.constant or self.lanes)
        vector, lane = recipe.split(axis.var.name, lanes, "shift", "vector", "element")
        recipe.reorder([*outer, vector, *point_names(self.tiling), lane])
        recipe.vectorize([lane])
        return vector

    def _transform(self, chain: Sequence[Gather], axis: Axis, threads: bool) -> dict[str, tuple[d.Directive, ...]]:
        recipe = self._recipe(chain[-1])
        outer = [name for name in names(chain[-1].axes[:-1]) if name not in point_names(self.tiling)]
        place = self._lanes(recipe, outer, axis)
        if threads:
            recipe.parallel(outer)
        return in_registers(chain, recipe, place, self.tiling, lanes=True)

    def _products(self, new: Rewritten, choices: Choices) -> tuple[d.Directive, ...]:
        """Each point's weights stay in L1 for all the groups of a block, while those of the next point arrive."""
        recipe, points, terms = self._recipe(new.products), point_names(self.tiling), names(new.products.reduce_axes)
        vector, lane = recipe.split(new.lane.var.name, self.lanes, "guard", "vector", "element")
        recipe.reorder([*points, new.group.var.name, *terms, new.row.var.name, vector, lane])
        recipe.unroll([new.row.var.name, vector])
        recipe.vectorize([lane])
        if choices["prefetch"]:
            recipe.add(d.Prefetch(new.weights[-1].name, terms[-1], 1, points[-1], new.group.var.name))
        return recipe.finish()
