"""Sums of products as implicit matrix products: a work-group shares tiles of both operands in local memory.

Axes that only one operand moves with become the rows or the columns; the rest tell work-groups apart.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from tilewright.dsl.conditions import TRUE, conjuncts
from tilewright.dsl.dtypes import FLOAT32
from tilewright.dsl.expr import Axis, Read, can_fail, reads, split_condition
from tilewright.dsl.index import product
from tilewright.dsl.tensors import Constant
from tilewright.schedules import directives as d
from tilewright.schedules.gpu_analysis import TENSOR_CORE_CAPABILITY, WARP, Pen, Profile, as_float16, names, padding
from tilewright.schedules.sketch import Choices, Sketch

_TILE_SIDES = (8, 16, 32, 64, 96, 128, 256)
_LOCAL_RESERVE = 64  # bytes that drivers keep for themselves


@dataclass(frozen=True)
class _Side:
    """One operand, and the axes that only it moves with."""

    name: str
    read: Read
    axes: list[Axis]


def tile_sketches(profile: Profile) -> list[Sketch]:
    stage = profile.stage
    sources = [reads(factor) for factor in profile.factors]
    if not sources or not profile.taps or stage.nested_axes or stage.reduction is None or can_fail(stage.reduction):
        return []
    if any(len(found) != 1 or found[0].static is None for found in sources) or reads(stage.reduction.where):
        return []
    (first,), (second,) = sources
    own = [
        (read, [axis for axis in profile.axes if axis.var in read.variables and axis.var not in other.variables])
        for read, other in zip((first, second), reversed(profile.factors), strict=True)
    ]
    if first.array is second.array or not all(axes and profile.size(*axes) >= 8 for _, axes in own):
        return []
    if any(not var.is_size for factor in profile.factors for var in factor.variables - reads(factor)[0].variables):
        return []
    densest_last = sorted(profile.axes, key=lambda axis: axis not in profile.phases)
    own.sort(key=lambda side: max(map(densest_last.index, side[1])))
    rows, columns = (_Side(name, *side) for name, side in zip(("row", "column"), own, strict=True))
    found = [_Tiles(profile, rows, columns).sketch()]
    if profile.target.nvidia_capability >= TENSOR_CORE_CAPABILITY and first.dtype.kind == second.dtype.kind == "f":
        tiles = _TensorTiles(profile, rows, columns)
        found += [tiles.sketch()] if tiles.allowed else []
    return [sketch for sketch in found if sketch]


class _Tiles:
    """Each item has a register tile of `item_rows` by `item_columns`, in runs of up to four."""

    name = "tiles"

    def __init__(self, profile: Profile, rows: _Side, columns: _Side) -> None:
        self.profile, self.sides = profile, (rows, columns)
        self.batch = [axis for axis in profile.axes if axis not in rows.axes + columns.axes]
        self.itemsize = profile.factors[0].dtype.itemsize
        assert profile.stage.reduction
        self.conditions = conjuncts(split_condition(profile.stage.reduction.where)[0])
        limited = {var for cond in self.conditions for var in cond.variables}
        self.depth = max(profile.taps, key=lambda axis: (axis.var not in limited, profile.size(axis)))
        self.may_fuse = profile.stage.reduction.where is TRUE and len(profile.taps) > 1

    def _space(self) -> dict[str, tuple[int, ...]]:
        return {"item_rows": (2, 4, 8, 16), "item_columns": (2, 4, 8, 16), "depth": (4, 8, 16, 32)}

    def _items(self, choices: Choices, side: _Side) -> int:
        tile, each = int(choices[f"{side.name}s"]), int(choices[f"item_{side.name}s"])
        return 0 if tile % each else tile // each

    def _depth_axes(self, choices: Choices) -> list[Axis]:
        return self.profile.taps if choices.get("fuse_taps") else [self.depth]

    def _fits(self, choices: Choices) -> bool:
        target = self.profile.target
        items = math.prod(self._items(choices, side) for side in self.sides)
        staged = (int(choices["rows"]) + int(choices["columns"]) + 8) * int(choices["depth"]) * self.itemsize
        registers = int(choices["item_rows"]) * int(choices["item_columns"]) + staged / 4 / max(items, 1)
        return (
            min(WARP if target.is_gpu else 4, target.max_group_size) <= items <= min(target.max_group_size, 256)
            and staged * int(choices["buffers"]) <= target.local_bytes - _LOCAL_RESERVE
            and registers <= 180
        )

    def _instructions(self, choices: Choices) -> float:
        """For each product: itself, and its share of reading local memory, of filling it and of barriers."""
        rows, columns, depth = int(choices["item_rows"]), int(choices["item_columns"]), int(choices["depth"])
        filling = 8 / int(choices["rows"]) + 8 / int(choices["columns"])
        return 1 + max(1 / rows + 1 / columns, 4 / rows + 4 / columns - 0.85) + filling + 50 / (rows * columns * depth)

    def _cost(self, choices: Choices) -> float:
        profile = self.profile
        tiles = [(profile.size(*side.axes), int(choices[f"{side.name}s"])) for side in self.sides]
        waste = math.prod(padding(*tile) for tile in tiles)
        waste *= padding(profile.size(*self._depth_axes(choices)), int(choices["depth"]))
        groups = profile.size(*self.batch) * math.prod(math.ceil(extent / tile) for extent, tile in tiles)
        items = math.prod(self._items(choices, side) for side in self.sides)
        waste *= padding(items, WARP) * (1.05 if items > 128 else 1) * (1.01 if choices.get("fuse_taps") else 1)
        starting = 1 + 2 * int(choices["depth"]) / profile.size(*profile.taps)
        units = profile.target.compute_units
        uneven = padding(groups, units) if groups > units else 1
        return profile.seconds(self._instructions(choices) * waste * starting * uneven, groups * items)

    def _is_usual(self, choices: Choices) -> bool:
        """Phones have fewer registers than NVIDIA's GPUs, and PoCL takes long to compile a large tile."""
        target = self.profile.target
        most = 64 if target.nvidia_capability else 32 if target.is_gpu else 16
        return int(choices["item_rows"]) * int(choices["item_columns"]) <= most and int(choices["depth"]) <= 16

    def sketch(self) -> Sketch | None:
        space = {
            f"{side.name}s": tuple(n for n in _TILE_SIDES if n < max(2 * self.profile.size(*side.axes), 33))
            for side in self.sides
        }
        space |= self._space() | ({"fuse_taps": (0, 1)} if self.may_fuse else {})
        buffers = 2 if self.profile.target.is_gpu else 1
        every = [
            dict(zip(space, values, strict=True), buffers=buffers) for values in itertools.product(*space.values())
        ]
        default = min(
            (each for each in every if self._is_usual(each) and self._fits(each)), key=self._cost, default=None
        )
        if default is None:
            return None
        cost = self._cost(default) * (1 if self.profile.target.is_gpu else 0.5)
        return Sketch(self.name, space | {"buffers": (1, 2)}, default, cost, self._directives)

    def _split(self, pen: Pen, side: _Side, tile: str, choices: Choices) -> dict[str, str]:
        """The loops of one side by role, from the largest step to the smallest. A warp covers 4 by 8 items."""
        name, items = side.name, self._items(choices, side)
        across = math.gcd(self._items(choices, self.sides[1]), 8)
        in_warp = across if side is self.sides[1] else math.gcd(items, WARP // across)
        lanes = min(int(choices[f"item_{name}s"]), 4)
        run, rest = pen.split(tile, items * lanes, f"{name}_run", f"{name}_rest")
        warp, rest = pen.split(rest, in_warp * lanes, f"{name}_warp", f"{name}_part")
        item, lane = pen.split(rest, lanes, f"{name}_item", f"{name}_lane")
        return {"run": run, "warp": warp, "item": item, "lane": lane}

    def _layout(self, side: _Side, loops: list[str], depth: str) -> tuple[list[str], int]:
        """Depth outermost, so that an item reads a run at once. Padding spreads a transposing copy over the banks."""
        return [depth, *loops], 4 if self._is_dense_in_depth(side) and not self._is_packed(side) else 0

    def _is_dense_in_depth(self, side: _Side) -> bool:
        return self.profile.stride(side.read, self.depth.var) == 1

    def _is_packed(self, side: _Side) -> bool:
        used = [axis for axis in self.profile.axes if axis.var in side.read.variables] + self.profile.taps
        fixed = not product(axis.extent for axis in used).terms and not any(v.is_size for v in side.read.variables)
        return (
            isinstance(side.read.array, Constant)
            and fixed
            and self.profile.size(*used) <= 4 * side.read.array.data.size
        )

    def _finish(self, pen: Pen, step: str, depth: str, rows: dict[str, str], columns: dict[str, str]) -> None:
        pen.unroll([depth] * self.profile.target.is_gpu + [rows["run"], rows["lane"], columns["run"]])
        pen.add(d.Vectorize(columns["lane"]))

    def _directives(self, choices: Choices) -> d.StageDirectives | None:
        if not self._fits(choices):
            return None
        profile, pen = self.profile, Pen(self.profile.stage)
        groups, loops = [], []
        for side in self.sides:
            whole = pen.fuse(names(side.axes), side.name)
            group, tile = pen.split(
                whole, int(choices[f"{side.name}s"]), f"{side.name}_group", f"{side.name}_tile", "pad"
            )
            groups.append(group)
            loops.append(self._split(pen, side, tile, choices))
        rows, columns = loops
        deep = self._depth_axes(choices)
        step, depth = pen.split(pen.fuse(names(deep), "term"), int(choices["depth"]), "step", "depth", "pad")
        # Groups that run together read the same part of the larger operand, which then stays in the cache.
        groups = groups[:: 1 if profile.size(*self.sides[0].axes) >= profile.size(*self.sides[1].axes) else -1]
        batch = names(axis for axis in self.batch if axis not in profile.phases)
        groups = [*batch, groups[0], *[name for name in names(self.batch) if name not in batch], groups[1]]
        items = [rows["warp"], columns["warp"], rows["item"], columns["item"]]
        outer = [*names(axis for axis in profile.stage.reduce_axes if axis not in deep), step]
        registers = [side[role] for side in loops for role in ("run", "lane") if role in side]
        idle = names(axis for axis in profile.stage.axes if axis not in profile.axes)
        pen.reorder([*groups, *items, *idle, *outer, depth, *registers])
        pen.bind(groups, "group")
        pen.bind(items, "item")
        self._finish(pen, step, depth, rows, columns)
        for side, own in zip(self.sides, loops, strict=True):
            layout, pad = self._layout(side, list(own.values()), depth)
            if self._is_packed(side):
                pen.add(d.Pack(side.read.array.name, layout=tuple(layout)))
            pen.add(d.Share(side.read.array.name, step, tuple(layout), pad, choices["buffers"] == 2))
        return {profile.stage.name: tuple(pen.directives)}


class _TensorTiles(_Tiles):
    """A warp is 8 by 4 items, as `mma.sync` has it, so it covers 8 * `item_rows` by 4 * `item_columns` points."""

    name = "tensor_cores"

    def __init__(self, profile: Profile, rows: _Side, columns: _Side) -> None:
        super().__init__(profile, rows, columns)
        halves = all(as_float16(factor) for factor in profile.factors)
        self.itemsize = 2 if halves else 4
        inner = {axis.var for axis in [*rows.axes, *columns.axes, self.depth]}
        self.allowed = (
            profile.factors[0].dtype == FLOAT32
            and (halves or profile.graph.precision == "tf32")
            and all(inner.isdisjoint(cond.variables) for cond in self.conditions)
        )

    def _space(self) -> dict[str, tuple[int, ...]]:
        return {"item_rows": (2, 4, 8), "item_columns": (2, 4, 8, 16), "depth": (64 // self.itemsize,)}

    def _fits(self, choices: Choices) -> bool:
        rows, columns = (self._items(choices, side) for side in self.sides)
        return rows % 8 == 0 == columns % 4 and super()._fits(choices)

    def _is_usual(self, choices: Choices) -> bool:
        return True

    def _instructions(self, choices: Choices) -> float:
        reading = 0.3 / int(choices["item_rows"]) + 0.6 / int(choices["item_columns"])
        return (0.1 + reading + 12 / int(choices["rows"]) + 12 / int(choices["columns"])) * self.itemsize / 4

    def _split(self, pen: Pen, side: _Side, tile: str, choices: Choices) -> dict[str, str]:
        name, each = side.name, int(choices[f"item_{side.name}s"])
        if side is self.sides[0]:
            warp, rest = pen.split(tile, 8 * each, "row_warp", "row_rest")
            run, item = pen.split(rest, 8, "row_run", "row_item")
            return {"warp": warp, "run": run, "item": item}
        warp, rest = pen.split(tile, 4 * each, f"{name}_warp", f"{name}_rest")
        run, rest = pen.split(rest, 4 * min(each, 4), f"{name}_run", f"{name}_part")
        item, lane = pen.split(rest, min(each, 4), f"{name}_item", f"{name}_lane")
        return {"warp": warp, "run": run, "item": item, "lane": lane}

    def _layout(self, side: _Side, loops: list[str], depth: str) -> tuple[list[str], int]:
        """With depth innermost, an item's part of a row is one 16-byte read."""
        if self._is_dense_in_depth(side) or self._is_packed(side):
            return [*loops, depth], 0
        return [depth, *loops], 2

    def _finish(self, pen: Pen, step: str, depth: str, rows: dict[str, str], columns: dict[str, str]) -> None:
        pen.unroll([depth, rows["run"], columns["run"], columns["lane"]])
        pen.add(d.TensorCores(step))
