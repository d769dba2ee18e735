"""Sketches in which work-items share a row: long reductions, and stages such as softmax that first reduce their row."""

from __future__ import annotations

import math

from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import Array, Axis, Read, can_fail
from tilewright.dsl.stages import Gather, Scatter, Stage, positions
from tilewright.dsl.work import widest_itemsize
from tilewright.runtime.targets import ACCESS_BYTES
from tilewright.schedules import directives as d
from tilewright.schedules.gpu.profile import WARP, Profile, names
from tilewright.schedules.patterns import Dim, Pattern, size_of
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices, Sketch
from tilewright.schedules.splitting import split_reduction

_SHORTEST_ROW = 16
_UNROLLED_STEPS = 8


def row_sketches(profile: Profile) -> list[Sketch]:
    if isinstance(profile.stage, Scatter):
        return []
    if _is_associative(profile.stage) and size_of(profile.reducing) >= 2 * _SHORTEST_ROW:
        is_across = bool(profile.spatial) and any(_runs_across(profile, read) for read in profile.stage.reads)
        return [_reduction(profile, columns) for columns in [False, True][: 1 + (is_across and profile.target.is_gpu)]]
    for count in range(1, len(profile.spatial) + 1) if not profile.reducing else ():
        if size_of(profile.spatial[-count:]) >= _SHORTEST_ROW and (helpers := _row_producers(profile, count)):
            return [_normalisation(profile, count, helpers)]
    return []


def _runs_across(profile: Profile, read: Read) -> bool:
    """Whether neighbouring points, rather than neighbouring terms, read neighbouring elements."""
    return profile.stride(read, profile.spatial[-1]) == 1 and profile.stride(read, profile.reducing[-1]) not in (0, 1)


def _moving(axes: tuple[Axis, ...]) -> list[Axis]:
    return [axis for axis in axes if axis.extent.constant != 1]


def _is_associative(stage: Stage) -> bool:
    return bool(_moving(stage.reduce_axes) and stage.reduction and not stage.reduction.reducer.is_ordered)


def _space(profile: Profile, row: list[Dim], rows: int) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
    """`across` items share a row, and a group of `items` takes several rows if that is more."""
    sizes = tuple(n for n in (1, 2, 4, 8, 16, 32, 64, 128, 256) if n <= profile.target.max_group_size)
    widest = ACCESS_BYTES // max(widest_itemsize(*profile.stage.expressions), 2)
    lanes = math.gcd(size_of(row), widest) if all(dim.fixed for dim in row) else 1
    steps = size_of(row) / lanes
    wanted = min(max(steps / 3, 4, profile.busy_items / rows), steps) if profile.target.is_gpu else 8
    across = next((n for n in sizes if n >= wanted), sizes[-1])
    default = {"across": across, "items": min(128 if profile.target.is_gpu else 32, sizes[-1]), "lanes": lanes}
    return {"across": sizes, "items": sizes[-4:], "lanes": (1, 2, 4, 8)}, default


def _walk_row(recipe: Recipe, row: list[Dim], choices: Choices) -> str:
    """Neighbouring items take neighbouring runs of the row. Returns the loop that tells them apart."""
    across, lanes = int(choices["across"]), int(choices["lanes"])
    step, rest = recipe.split(recipe.fuse(names(row)), across * lanes, "guard", "step", "in_step", "row")
    item, lane = recipe.split(rest, lanes, "guard", "item", "lane", "row")
    short = size_of(row) <= _UNROLLED_STEPS * across * lanes and all(dim.fixed for dim in row)
    recipe.unroll([step, lane] if short else [lane])
    return item


def _spread_rows(recipe: Recipe, rows: list[str], choices: Choices, count: int) -> str | None:
    """Returns the loop that tells the rows of a group apart."""
    if rows:
        together = max(min(int(choices["items"]) // int(choices["across"]), count), 1)
        group, item = recipe.split(recipe.fuse(rows), together, "guard", "group", "item")
        recipe.add(d.Bind(group, "group"), d.Bind(item, "item"))
        return item
    return None


def _across(profile: Profile, stage: Stage, choices: Choices, columns: bool) -> tuple[d.Directive, ...]:
    """Items share the terms of each row of `stage`. With `columns`, neighbouring items take neighbouring points."""
    own, recipe = Pattern(stage, profile.graph), profile.recipe(stage)
    beside = _spread_rows(recipe, names(own.spatial), choices, size_of(own.spatial))
    sharer = _walk_row(recipe, own.reducing, choices)
    recipe.add(d.ReduceAcross(sharer), *[d.Reorder((sharer, beside))] if columns and beside else [])
    return recipe.finish()


def _reduction(profile: Profile, columns: bool) -> Sketch:
    """With too few rows to fill the device, `parts` groups take a part of each row, and a second kernel joins them."""
    stage, rows, length = profile.stage, size_of(profile.spatial), size_of(profile.reducing)
    space, default = _space(profile, profile.reducing, rows)
    if columns:
        items = space["items"][-1]
        default = {"items": items, "across": max(items // min(WARP, 1 << rows.bit_length() - 1), 1), "lanes": 4}
    longest = max(profile.reducing, key=lambda dim: dim.size)
    most = min(longest.size // 2, length // (16 * default["across"]))
    try:
        split_reduction(stage, d.SplitReduction(longest.var.name, 1), profile.graph)
    except ScheduleError:
        most = 1
    space["parts"] = tuple(4**n for n in range(6) if 4**n <= max(most, 1))
    wanted = 4 * profile.busy_items / (rows * default["across"])
    default["parts"] = next((n for n in space["parts"] if n >= wanted), space["parts"][-1])

    def directives(choices: Choices) -> d.StageDirectives:
        parts = int(choices["parts"])
        if parts == 1:
            return {stage.name: _across(profile, stage, choices, columns)}
        split = d.SplitReduction(longest.var.name, parts)
        partial, joined = split_reduction(stage, split, profile.graph)
        join, across = profile.recipe(joined), min(parts, int(choices["across"]))
        _spread_rows(join, names(profile.spatial), {**choices, "across": across}, rows)
        join.add(d.ReduceAcross(join.split(joined.reduce_axes[0].var.name, across, "guard", "step", "item")[1]))
        return {stage.name: (split, *join.finish()), partial.name: _across(profile, partial, choices, columns)}

    # Loads are slow unless neighbouring items read neighbouring elements.
    strides = [profile.stride(read, (profile.spatial if columns else profile.reducing)[-1]) for read in stage.reads]
    per_term = (
        sum((10 if columns else 6) if stride == 1 else 36 for stride in strides if stride != 0)
        + 40 * default["across"] / length
    )
    per_term += 20 * (len(profile.merged(profile.reducing)) - 1)  # taking the fused loop apart
    cost = profile.seconds(1 + per_term, rows * default["across"] * default["parts"])
    return Sketch("columns" if columns else "rows", space, default, cost, directives)


def _row_producers(profile: Profile, count: int) -> dict[Stage, bool]:
    """Stages that only this one needs, a row at a time: True for one value per row, False for whole rows to inline."""
    graph, host = profile.graph, profile.stage
    shape = [axis.extent for axis in _moving(host.axes)]
    row_shape = shape[:-count]
    found: dict[Array, bool] = {host.array: False}

    def reads_own_row(reader: Stage, read: Read) -> bool:
        indices = [index for index, n in zip(read.indices, read.array.shape, strict=True) if n.constant != 1]
        own = [axis.var.index for axis in _moving(reader.axes)[: len(row_shape)]]
        return read.static is not None and indices[: len(row_shape)] == own

    for stage in reversed(graph.stages[: graph.stages.index(host)]) if not profile.phases else ():
        readers, own = graph.consumers[stage.array], [axis.extent for axis in _moving(stage.axes)]
        if not readers or not all(reader.array in found for reader in readers) or graph.is_result(stage):
            continue
        plain = isinstance(stage, Gather) and stage.at == positions(stage.axes) and len(stage.arrays) == 1
        if not plain or stage.nested_axes or stage.name in graph.pinned or can_fail(*stage.expressions):
            continue
        if all(reads_own_row(reader, read) for reader in readers for read in reader.reads if read.array is stage.array):
            if own == row_shape and (_is_associative(stage) or not stage.reduction):
                found[stage.array] = True
            elif own == shape and not stage.reduction:
                found[stage.array] = False
    del found[host.array]
    helpers = {graph.stage_of[array]: per_row for array, per_row in found.items()}
    return helpers if any(stage.reduction for stage in helpers) else {}


def _normalisation(profile: Profile, count: int, helpers: dict[Stage, bool]) -> Sketch:
    """One kernel: the items that write a row first reduce it together, and find it in the cache afterwards."""
    host, rows, row = profile.stage, profile.spatial[:-count], profile.spatial[-count:]
    space, default = _space(profile, row, size_of(rows))

    def directives(choices: Choices) -> d.StageDirectives:
        recipe = profile.recipe()
        _spread_rows(recipe, names(rows), choices, size_of(rows))
        across = _walk_row(recipe, row, choices)
        recipe.bind([across], "item")
        result = {host.name: recipe.finish()}
        for stage, per_row in helpers.items():
            recipe = profile.recipe(stage)
            recipe.add(d.ComputeAt(f"{host.name}.{across}") if per_row else d.Inline())
            if stage.reduction:
                recipe.add(d.ReduceAcross(_walk_row(recipe, Pattern(stage, profile.graph).reducing, choices)))
            result[stage.name] = recipe.finish()
        return result

    # It saves the producers' passes over memory, which the other sketches' costs leave out.
    cost = profile.seconds(1, size_of(rows) * default["across"]) / (2 + len(helpers))
    return Sketch("rows", space, default, cost, directives)
