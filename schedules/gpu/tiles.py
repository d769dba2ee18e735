"""Sums of products as implicit matrix products: a work-group shares tiles of both operands in local memory.

Axes that only one operand moves with become the rows or the columns; the rest tell work-groups apart.
"""

from __future__ import annotations

import itertools
import math

from tilewright.dsl.analysis import narrowest_float
from tilewright.dsl.conditions import TRUE, conjuncts
from tilewright.dsl.dtypes import FLOAT32
from tilewright.dsl.expr import split_condition
from tilewright.schedules import directives as d
from tilewright.schedules.gpu.profile import WARP, Profile, names, padding
from tilewright.schedules.gpu.sides import Side
from tilewright.schedules.patterns import Dim, size_of
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices, Sketch

_TILE_SIDES = (8, 16, 32, 48, 64, 96, 128, 256)
_BAND = 16  # tiles
_LOCAL_RESERVE = 64  # bytes that drivers keep for themselves


class Tiles:
    """Each item has a register tile of `item_rows` by `item_columns`, in runs of up to four."""

    name = "tiles"

    def __init__(self, profile: Profile, sides: tuple[Side, Side]) -> None:
        reduction = profile.stage.reduction
        assert reduction is not None
        self.profile, self.sides, self.costs = profile, sides, profile.costs
        self.batch = [dim for dim in profile.spatial if dim not in sides[0].dims + sides[1].dims]
        self.itemsize = reduction.dtype.itemsize
        self.limited = {var for cond in conjuncts(split_condition(reduction.where)[0]) for var in cond.variables}
        self._strides = {
            (side.name, dim): abs(profile.stride(side.read, dim) or 1)
            for side in sides
            for dim in side.dims + profile.reducing
        }
        larger = max(sides, key=lambda side: profile.elements(side.read.array)).name
        self._in_memory_order = sorted(profile.reducing, key=lambda dim: -self._strides[larger, dim])
        self.depth = max(profile.reducing, key=lambda dim: (dim.var not in self.limited, dim.size))
        self.may_fuse = reduction.where is TRUE and len(profile.reducing) > 1

    def _sides_space(self) -> dict[str, tuple[int, ...]]:
        return {f"{x.name}s": tuple(n for n in _TILE_SIDES if n < max(2 * size_of(x.dims), 33)) for x in self.sides}

    def _space(self) -> dict[str, tuple[int, ...]]:
        return {"item_rows": (2, 4, 8, 16), "item_columns": (2, 4, 8, 16), "depth": (4, 8, 16, 32)}

    def _items(self, choices: Choices, side: Side) -> int:
        tile, each = int(choices[f"{side.name}s"]), int(choices[f"item_{side.name}s"])
        return 0 if tile % each else tile // each

    def _depth_dims(self, choices: Choices) -> list[Dim]:
        return self._in_memory_order if choices.get("fuse_taps") else [self.depth]

    def _fits(self, choices: Choices) -> bool:
        target = self.profile.target
        items = math.prod(self._items(choices, side) for side in self.sides)
        staged = (int(choices["rows"]) + int(choices["columns"]) + 8) * int(choices["depth"]) * self.itemsize
        held = int(choices["item_rows"]) * int(choices["item_columns"]) * max(self.itemsize // 4, 1)
        return (
            min(WARP if target.is_gpu else 4, target.max_group_size) <= items <= min(target.max_group_size, 256)
            and staged * int(choices["buffers"]) <= target.local_bytes - _LOCAL_RESERVE
            and held + staged / 4 / items <= 200
        )

    def _instructions(self, choices: Choices) -> float:
        """For each product: itself, and its share of reading local memory, of filling it and of barriers."""
        rows, columns, depth = int(choices["item_rows"]), int(choices["item_columns"]), int(choices["depth"])
        reading = self.costs.local_row_read / rows + 1 / columns
        return 1 + reading + self._filling(choices) + self.costs.barrier / (rows * columns * depth)

    def _filling(self, choices: Choices) -> float:
        """The items copy a tile in whole turns."""
        items, total = math.prod(self._items(choices, side) for side in self.sides), 0.0
        for side, other in (self.sides, self.sides[::-1]):
            turns = padding(int(choices[f"{side.name}s"]) * int(choices["depth"]), 4 * items)
            total += self._copying(side, choices) * turns / int(choices[f"{other.name}s"])
        return total

    def _copying(self, side: Side, choices: Choices) -> float:
        """What it costs to bring one element to local memory, which is least for long and aligned runs."""
        costs = self.costs
        if side.is_packed:
            return costs.aligned_copy
        deepest = self._depth_dims(choices)[-1]
        if self._strides[side.name, deepest] == 1:
            each = costs.unaligned_copy if deepest.size % 4 else costs.aligned_copy
            return each + costs.row_start / int(choices["depth"])
        step = self._strides[side.name, side.dims[-1]]
        aligned = side.dims[-1].size % 4 == 0 and not self.profile.taps
        if step == 1 and aligned:
            return costs.transposing_copy
        return costs.strided_copy + costs.stride_element * min(step, 8)

    def _cost(self, choices: Choices) -> float:
        profile, costs = self.profile, self.costs
        tiles = [(size_of(side.dims), int(choices[f"{side.name}s"])) for side in self.sides]
        waste = math.prod(padding(*tile) for tile in tiles)
        waste *= padding(size_of(self._depth_dims(choices)), int(choices["depth"]))
        groups = size_of(self.batch) * math.prod(math.ceil(extent / tile) for extent, tile in tiles)
        items = math.prod(self._items(choices, side) for side in self.sides)
        held = int(choices["item_rows"]) * int(choices["item_columns"])
        waste *= padding(items, WARP) * (costs.crowding if held * items > costs.crowded_registers else 1)
        waste *= costs.fused_taps if choices.get("fuse_taps") else 1
        waste *= 1 if items.bit_count() == 1 else costs.uneven_warps
        starting = 1 + held * costs.start_per_accumulator / size_of(profile.reducing)
        units = profile.target.compute_units
        uneven = padding(groups, units) if groups > units else 1
        uneven *= 1 + costs.few_warps * profile.busy_items / (groups * items + profile.busy_items)
        scattered = 2 * min(profile.spatial[-1].size, 4) if profile.spatial[-1] in self.batch else 1
        return profile.seconds(self._instructions(choices) * waste * starting * uneven, groups * items, scattered)

    def _is_usual(self, choices: Choices) -> bool:
        """Phones have fewer registers than NVIDIA's GPUs, and PoCL takes long to compile a large tile."""
        target, depth = self.profile.target, int(choices["depth"])
        held = int(choices["item_rows"]) * int(choices["item_columns"])
        most = 128 if target.nvidia_capability else 32 if target.is_gpu else 16
        return held <= most and depth <= 16 and held * depth <= 1024 and choices["buffers"] == 1 + target.is_gpu

    def sketch(self) -> Sketch | None:
        space = self._sides_space() | self._space() | ({"fuse_taps": (0, 1)} if self.may_fuse else {})
        space.setdefault("buffers", (1, 2))
        every = [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]
        usual = [each for each in every if self._is_usual(each) and self._fits(each)]
        if not usual:
            return None
        default = min(usual, key=self._cost)
        return Sketch(self.name, space, default, self._cost(default), self._directives, self._estimate)

    def _estimate(self, choices: Choices) -> float:
        return self._cost(choices) if self._fits(choices) else math.inf

    def _split(self, recipe: Recipe, side: Side, tile: str, choices: Choices) -> dict[str, str]:
        """The loops of one side by role, from the largest step to the smallest. A warp covers 4 by 8 items."""
        items, across = self._items(choices, side), math.gcd(self._items(choices, self.sides[1]), 8)
        in_warp = across if side is self.sides[1] else math.gcd(items, WARP // across)
        lanes = min(int(choices[f"item_{side.name}s"]), 4)
        pairs = (
            {"pair": 2 * lanes} if side is self.sides[0] and in_warp % 2 == 0 and self.costs.pairs_share_reads else {}
        )
        steps = {"run": items * lanes, "warp": in_warp * lanes, **pairs, "item": lanes, "lane": 1}
        return digits(recipe, side.name, tile, steps)

    def _item_loops(self, rows: dict[str, str], columns: dict[str, str]) -> list[str]:
        """A read takes half the time where the items of a pair, or two pairs, read the same."""
        inner = [rows["pair"], columns["item"], rows["item"]] if "pair" in rows else [rows["item"], columns["item"]]
        return [rows["warp"], columns["warp"], *inner]

    def _split_depth(self, recipe: Recipe, depth: str, choices: Choices) -> list[str]:
        return [depth]

    def _layout(self, side: Side, loops: list[str], depths: list[str]) -> tuple[list[str], int]:
        """Depth outermost, so that an item reads a run at once. Padding spreads a transposing copy over the banks."""
        return [*depths, *loops], 4 if self._is_dense_in_depth(side) and not side.is_packed else 0

    def _is_dense_in_depth(self, side: Side) -> bool:
        return self._strides[side.name, side.dims[-1]] > min(
            self._strides[side.name, dim] for dim in self.profile.reducing
        )

    def _band(self, choices: Choices) -> int:
        side = max(self.sides, key=lambda side: size_of(side.dims))
        tiles = math.ceil(size_of(side.dims) / int(choices[f"{side.name}s"]))
        return math.gcd(tiles, _BAND) if all(dim.fixed for dim in side.dims) else 1

    def _finish(self, recipe: Recipe, step: str, depths: list[str], registers: list[str]) -> None:
        recipe.unroll([*depths, *registers[:-1]] if self.profile.target.is_gpu else registers[:-1])
        recipe.vectorize(registers[-1:])

    def _directives(self, choices: Choices) -> d.StageDirectives | None:
        if not self._fits(choices):
            return None
        profile, recipe = self.profile, self.profile.recipe()
        groups, loops = [], []
        for side in self.sides:
            whole, size = recipe.fuse(names(side.dims)), int(choices[f"{side.name}s"])
            group, tile = recipe.split(whole, size, "pad", "group", "tile", side.name)
            groups.append(group)
            loops.append(self._split(recipe, side, tile, choices))
        rows, columns = loops
        deep = self._depth_dims(choices)
        step, depth = recipe.split(recipe.fuse(names(deep)), int(choices["depth"]), "pad", "step", "depth", "term")
        depths = self._split_depth(recipe, depth, choices)
        # Groups that run together read the same part of the larger operand, which then stays in the cache.
        larger, smaller = groups[:: 1 if size_of(self.sides[0].dims) >= size_of(self.sides[1].dims) else -1]
        phases = [dim for dim in self.batch if dim in profile.phases]
        groups = [*names(dim for dim in self.batch if dim not in phases), larger, *names(phases), smaller]
        if min(profile.bytes(side.read.array) for side in self.sides) > self.costs.cache_bytes:
            # Then not even the smaller operand stays there, so they cover a band that needs a part of each.
            bands, inside = recipe.split(larger, self._band(choices), "guard", "band", "in_band")
            groups = [*[bands if loop == larger else loop for loop in groups], inside]
        items = self._item_loops(rows, columns)
        outer = [axis.var.name for axis in profile.stage.reduce_axes if axis.var.name not in names(deep)]
        registers = [side[role] for side in loops for role in ("run", "lane") if role in side]
        recipe.reorder([*groups, *items, *outer, step, *depths, *registers])
        recipe.bind(groups, "group")
        recipe.bind(items, "item")
        self._finish(recipe, step, depths, registers)
        for side, own in zip(self.sides, loops, strict=True):
            layout, pad = self._layout(side, list(own.values()), depths)
            if side.is_packed:
                recipe.add(d.Pack(side.read.array.name, layout=tuple(layout)))
            recipe.add(d.Share(side.read.array.name, step, tuple(layout), pad, buffers=int(choices["buffers"])))
        return {profile.stage.name: recipe.finish()}


def digits(recipe: Recipe, stem: str, loop: str, steps: dict[str, int]) -> dict[str, str]:
    """Split `loop` into one loop for each of `steps`, which descend to 1."""
    *roles, last = steps
    loops = {}
    for role in roles:
        inner = last if role == roles[-1] else f"in_{role}"
        loops[role], loop = recipe.split(loop, steps[role], "guard", role, inner, stem)
    return loops | {last: loop}


class TensorTiles(Tiles):
    """A warp is 8 by 4 items, as `mma.sync` has it, so it covers 8 * `item_rows` by 4 * `item_columns` points."""

    name = "tensor_cores"

    def sketch(self) -> Sketch | None:
        unit = self.profile.target.can.matrix_unit
        assert unit is not None
        self.itemsize = narrowest_float(*[side.factor for side in self.sides]).itemsize
        halves = self.itemsize == 2
        self._chunk = unit.depth_bytes // self.itemsize  # of depth, which four items read as 16 bytes each
        inner = {dim.var for dim in [*self.sides[0].dims, *self.sides[1].dims, self.depth]}
        allowed = self.sides[0].factor.dtype == FLOAT32 and (halves or self.profile.graph.precision == "tf32")
        is_product = all(self.depth.var in side.read.variables for side in self.sides)
        return super().sketch() if allowed and is_product and inner.isdisjoint(self.limited) else None

    def _space(self) -> dict[str, tuple[int, ...]]:
        return {"item_rows": (2, 4, 8), "item_columns": (2, 4, 8, 16), "depth": (self._chunk, 2 * self._chunk)}

    def _fits(self, choices: Choices) -> bool:
        rows, columns = (self._items(choices, side) for side in self.sides)
        return rows % 8 == 0 == columns % 4 and super()._fits(choices)

    def _is_usual(self, choices: Choices) -> bool:
        """Rows that are dense in depth load faster a whole cache line at a time, which leaves room for one buffer."""
        dense = all(self._is_dense_in_depth(side) or side.is_packed for side in self.sides)
        whole_lines = dense and size_of(self._depth_dims(choices)) % (2 * self._chunk) == 0
        return (choices["depth"], choices["buffers"]) == ((2 * self._chunk, 1) if whole_lines else (self._chunk, 2))

    def _instructions(self, choices: Choices) -> float:
        costs = self.costs
        reading = costs.matrix_row_read / int(choices["item_rows"])
        reading += costs.matrix_column_read / int(choices["item_columns"])
        return (costs.matrix_product + reading + 2 * self._filling(choices)) * self.itemsize / 4

    def _split(self, recipe: Recipe, side: Side, tile: str, choices: Choices) -> dict[str, str]:
        each = int(choices[f"item_{side.name}s"])
        if side is self.sides[0]:
            return digits(recipe, side.name, tile, {"warp": 8 * each, "run": 8, "item": 1})
        return digits(
            recipe, side.name, tile, {"warp": 4 * each, "run": 4 * min(each, 4), "item": min(each, 4), "lane": 1}
        )

    def _split_depth(self, recipe: Recipe, depth: str, choices: Choices) -> list[str]:
        several = int(choices["depth"]) > self._chunk
        return list(recipe.split(depth, self._chunk, "guard", "chunk", "in_chunk", "term")) if several else [depth]

    def _layout(self, side: Side, loops: list[str], depths: list[str]) -> tuple[list[str], int]:
        """With depth innermost, an item's part of a row is one 16-byte read."""
        if self._is_dense_in_depth(side) or side.is_packed:
            return [*depths[:-1], *loops, depths[-1]], self._chunk * (len(depths) > 1 and not side.is_packed)
        return [depths[-1], *depths[:-1], *loops], 2

    def _finish(self, recipe: Recipe, step: str, depths: list[str], registers: list[str]) -> None:
        recipe.unroll([*depths, *registers])
        recipe.add(d.TensorCores(step))
