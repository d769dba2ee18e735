"""Products with too few rows for a tile. Their time goes into reading the other operand once.

So an item keeps all the rows in registers, and many items share the terms of each column.
"""

from __future__ import annotations

import math

from tilewright.dsl.conditions import TRUE
from tilewright.dsl.dtypes import is_narrow_float
from tilewright.dsl.expr import OPEN
from tilewright.runtime.targets import ACCESS_BYTES
from tilewright.schedules import directives as d
from tilewright.schedules.gpu.profile import WARP, Profile, names
from tilewright.schedules.gpu.sides import Side
from tilewright.schedules.patterns import size_of
from tilewright.schedules.sketch import Choices, Sketch

_MOST_ROWS, _MOST_TOTALS, _FEWEST_TERMS = 16, 64, 128


def few_rows_sketch(profile: Profile, sides: tuple[Side, Side]) -> Sketch | None:
    narrow, wide = sorted(sides, key=lambda side: size_of(side.dims))
    reduction, target, terms = profile.stage.reduction, profile.target, profile.merged(profile.reducing)
    if size_of(narrow.dims) > _MOST_ROWS or not wide.dims or len(terms) > 1 or size_of(terms) < _FEWEST_TERMS:
        return None
    if reduction is None or reduction.where is not TRUE or any(x.extent is OPEN for x in reduction.axes):
        return None
    if profile.phases or profile.unpacked is not None or not target.is_gpu or target.max_group_size < WARP:
        return None
    along_terms = wide.is_packed or profile.stride(wide.read, terms[0]) == 1
    run = ACCESS_BYTES // wide.read.dtype.itemsize
    rows, columns = min(size_of(narrow.dims), 8), size_of(wide.dims)
    batch = [dim for dim in profile.spatial if dim not in narrow.dims + wide.dims]
    sizes = tuple(n for n in (32, 64, 128, 256, 512, 1024) if n <= target.max_group_size)
    space = {"items": sizes, "beside": (1, 2, 4, 8, 16, 32), "columns": (1, 2, 4, 8, 16), "ahead": (1, 2, 4, 8)}

    def groups(choices: Choices) -> int:
        per_group = int(choices["beside"]) * int(choices["columns"])
        return size_of(batch) * math.ceil(size_of(narrow.dims) / rows) * math.ceil(columns / per_group)

    def fits(choices: Choices) -> bool:
        """`beside` items take different columns, and the rest of a group share their terms."""
        totals, items = rows * int(choices["columns"]), int(choices["items"])
        partials = items // (target.can.warp_size or 1) * int(choices["beside"]) if target.can.warp_size else 2 * items
        return totals <= _MOST_TOTALS and totals * items <= 2**14 and 8 * totals * partials <= target.local_bytes

    if along_terms:
        wanted = max(min(columns * size_of(batch) // (4 * target.compute_units), 4), 2 * (rows > 2), 1)
        across = max(min(size_of(terms) // (4 * run), 128), WARP)
        default = {"columns": 1 << wanted.bit_length() - 1, "beside": 128 >> across.bit_length() - 1, "items": 128}
        default["ahead"] = 4 if size_of(terms) >= 4 * run * WARP else 1
    else:
        beside = [n for n in (2, 4, 8) if n == 2 or groups({"beside": n, "columns": run}) >= 0.9 * target.compute_units]
        default = {
            "columns": run,
            "beside": beside[-1],
            "items": min(size_of(terms) * beside[-1] // 8, 1024),
            "ahead": 8,
        }
    for items in [n for n in reversed(sizes) if n <= default["items"]] or sizes[:1]:
        if fits(default := default | {"items": items}):
            break
    else:
        return None

    def directives(choices: Choices) -> d.StageDirectives | None:
        if not fits(choices):
            return None
        recipe, beside, each = profile.recipe(), int(choices["beside"]), int(choices["columns"])
        across, lanes = int(choices["items"]) // beside, run if along_terms else 1
        outer, held = names(batch), []
        group, tile = recipe.split(recipe.fuse(names(wide.dims)), beside * each, "pad", "group", "tile", "column")
        item, column = recipe.split(tile, each, "guard", "item", "lane", "column")
        outer.append(group)
        if narrow.dims:
            block, row = recipe.split(recipe.fuse(names(narrow.dims)), rows, "pad", "group", "lane", "row")
            outer, held = [*outer, block], [row]
        whole = across * lanes * int(choices["ahead"])
        step, rest = recipe.split(recipe.fuse(names(terms)), whole, "pad", "step", "in_step", "term")
        ahead, rest = recipe.split(rest, across * lanes, "guard", "ahead", "in_turn", "term")
        sharer, lane = recipe.split(rest, lanes, "guard", "item", "lane", "term")
        recipe.reorder([*outer, item, sharer, step, ahead, *held, column, lane])
        recipe.bind(outer, "group")
        recipe.bind([item], "item")
        recipe.unroll([ahead, *held, column, lane])
        recipe.add(d.ReduceAcross(sharer))
        recipe.add(*[] if along_terms else [d.Reorder((sharer, item))])
        if wide.is_packed:
            layout = step, ahead, item, column, sharer, lane
            recipe.add(d.Pack(wide.read.array.name, layout=layout, narrow=is_narrow_float(wide.read.dtype)))
        return {profile.stage.name: recipe.finish()}

    cost = profile.seconds(2 + 2 / rows if along_terms else 2.5 + 3 / rows, groups(default) * default["items"])
    return Sketch("few_rows", space, default, cost, directives)
