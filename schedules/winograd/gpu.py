"""Winograd's stages on an OpenCL device: a launch for each transform, and the products as any batch of matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.dsl.analysis import motion
from tilewright.dsl.cached import cached_property
from tilewright.dsl.index import ONE
from tilewright.dsl.stages import Gather
from tilewright.dsl.work import points
from tilewright.runtime.targets import OpenClTarget
from tilewright.schedules import directives as d
from tilewright.schedules import gpu
from tilewright.schedules.patterns import Pattern
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices, Sketch
from tilewright.schedules.winograd.rewrite import Rewritten
from tilewright.schedules.winograd.tiling import Tiling, is_dense
from tilewright.schedules.winograd.transforms import in_registers, names, point_names

_ITEMS = (32, 64, 128, 256)


class GpuLaunches:
    """The choices for one tiling, and what they cost in seconds. `products` ranks the sketches of that stage."""

    def __init__(self, tiling: Tiling, pattern: Pattern, target: OpenClTarget) -> None:
        self.tiling, self.pattern, self.target = tiling, pattern, target
        self.new = Rewritten(tiling, d.Winograd(()), pattern.graph)
        self.space: dict[str, tuple[int | str, ...]] = {
            "items": tuple(count for count in _ITEMS if count <= target.max_group_size) or (1,),
            "products": (0, 1, 2),
        }

    @cached_property
    def _products(self) -> list[Sketch]:
        return gpu.sketches(self.new.products, self.pattern.graph, self.target)

    def _sketch(self, choices: Choices) -> Sketch:
        return self._products[min(int(choices["products"]), len(self._products) - 1)]

    def best(self) -> Choices:
        return {"items": self.space["items"][:3][-1], "products": 0}

    def cost(self, choices: Choices) -> float:
        of, new, sliding = self.tiling, self.new, self.tiling.sliding
        stores_densely = motion(self.pattern.store, of.channel.var).step is ONE
        seconds = self._seconds(new.inputs[-1], new.inputs[-1], is_dense(sliding.image, of.depth))
        seconds += self._seconds(new.outputs[-1], new.products, stores_densely)
        if not new.is_constant:
            seconds += self._seconds(new.weights[-1], new.weights[-1], is_dense(sliding.weights, of.channel))
        return seconds + self._sketch(choices).cost

    def _seconds(self, stage: Gather, transformed: Gather, is_dense: bool) -> float:
        """A transform takes the time to move its data."""
        costs, typical = self.target.costs, self.pattern.typical
        moved = self.pattern.bytes(transformed.array) * (costs.dense_transform if is_dense else costs.strided_transform)
        items = points(stage.axes, typical) / math.prod(cut.points for cut in self.tiling.cuts)
        busy = min(max(items, 1) / costs.busy_items, self.target.compute_units)
        return moved / costs.bytes_per_second / busy + costs.launch_seconds

    def directives(self, choices: Choices, tile: tuple[int, ...]) -> d.StageDirectives | None:
        new, sketch, items = self.new, self._sketch(choices), int(choices["items"])
        products = sketch.directives(sketch.default)
        if products is None:
            return None
        found = {} if new.is_constant else self._transform(new.weights, items)
        found |= {**self._transform(new.inputs, items), **products, **self._transform(new.outputs, items)}
        return found | {new.outputs[-1].name: (d.Winograd(tile), *found[new.outputs[-1].name])}

    def _transform(self, chain: Sequence[Gather], items: int) -> dict[str, tuple[d.Directive, ...]]:
        """A work-item takes one tile of one channel."""
        recipe, points = Recipe(chain[-1], self.pattern.graph, self.target), point_names(self.tiling)
        outer = [name for name in names(chain[-1].axes) if name not in points]
        recipe.reorder([*outer, *points])
        group, item = recipe.split(recipe.fuse(outer), items, "guard", "group", "item", stem="tile")
        recipe.bind([group], "group")
        recipe.bind([item], "item")
        return in_registers(chain, recipe, item, self.tiling, lanes=False)
