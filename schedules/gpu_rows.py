"""Sketches in which work-items share a row: long reductions, and stages such as softmax that first reduce their row."""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.dsl.conditions import TRUE
from tilewright.dsl.expr import Array, Axis, Read, can_fail
from tilewright.dsl.index import product
from tilewright.dsl.stages import Stage
from tilewright.dsl.work import widest_itemsize
from tilewright.schedules import directives as d
from tilewright.schedules.gpu_analysis import ACCESS_BYTES, Pen, Profile, moving, names
from tilewright.schedules.sketch import Choices, Sketch

_SHORTEST_ROW = 32
_UNROLLED_STEPS = 8


def row_sketches(profile: Profile) -> list[Sketch]:
    if profile.stage.combine:
        return []
    if _is_associative(profile.stage) and profile.size(*profile.taps) >= _SHORTEST_ROW:
        return [_reduction(profile)]
    for count in range(1, len(profile.axes) + 1) if not profile.taps else ():
        if profile.size(*profile.axes[-count:]) >= _SHORTEST_ROW and (helpers := _row_producers(profile, count)):
            return [_normalisation(profile, count, helpers)]
    return []


def _is_associative(stage: Stage) -> bool:
    return bool(moving(stage.reduce_axes) and stage.reduction and stage.reduction.kind in ("sum", "prod", "max", "min"))


def _space(profile: Profile, row: list[Axis], rows: int) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
    """`across` items share a row, and a group of `items` takes several rows if that is more."""
    sizes = tuple(n for n in (1, 2, 4, 8, 16, 32, 64, 128, 256) if n <= profile.target.max_group_size)
    length = product(axis.extent for axis in row)
    lanes = 1 if length.terms else math.gcd(length.offset, ACCESS_BYTES // max(widest_itemsize(profile.stage.body), 2))
    steps = profile.size(*row) / lanes
    wanted = min(max(steps / 6, profile.busy_items / rows), steps) if profile.target.is_gpu else 8
    across = next((n for n in sizes if n >= wanted), sizes[-1])
    default = {"across": across, "items": min(128 if profile.target.is_gpu else 32, sizes[-1]), "lanes": lanes}
    return {"across": sizes, "items": sizes[-4:], "lanes": (1, 2, 4, 8)}, default


def _walk_row(pen: Pen, row: list[Axis], choices: Choices, length: int) -> tuple[str, str, str]:
    """Neighbouring items take neighbouring runs of the row."""
    across, lanes = int(choices["across"]), int(choices["lanes"])
    step, rest = pen.split(pen.fuse(names(row), "position"), across * lanes, "step", "rest")
    item, lane = pen.split(rest, lanes, "across", "lane")
    short = length <= _UNROLLED_STEPS * across * lanes and not any(axis.extent.terms for axis in row)
    pen.unroll([step] * short + [lane])
    return step, item, lane


def _spread_rows(pen: Pen, rows: list[str], choices: Choices, count: int) -> None:
    if rows:
        together = max(min(int(choices["items"]) // int(choices["across"]), count), 1)
        group, item = pen.split(pen.fuse(rows, "row"), together, "group", "item")
        pen.add(d.Bind(group, "group"), d.Bind(item, "item"))


def _reduce_row(profile: Profile, pen: Pen, choices: Choices) -> None:
    pen.add(d.ReduceAcross(_walk_row(pen, profile.taps, choices, profile.size(*profile.taps))[1]))


def _reduction(profile: Profile) -> Sketch:
    """With too few rows to fill the device, `parts` groups take a part of each row, and a second kernel joins them."""
    stage, rows, length = profile.stage, profile.size(*profile.axes), profile.size(*profile.taps)
    space, default = _space(profile, profile.taps, rows)
    longest = max(profile.taps, key=profile.size)
    partial_name = f"{stage.name}_partial"
    taken = {*names(stage.axes + stage.reduce_axes), *[other.name for other in profile.graph.stages]}
    may_split = taken.isdisjoint((partial_name, f"{longest.var.name}_part"))
    most = min(profile.size(longest), length // (16 * default["across"])) if may_split else 1
    space["parts"] = tuple(4**n for n in range(6) if 4**n <= max(most, 1))
    wanted = 4 * profile.busy_items / (rows * default["across"])
    default["parts"] = next((n for n in space["parts"] if n >= wanted), space["parts"][-1])

    def directives(choices: Choices) -> d.StageDirectives:
        pen, parts = Pen(stage), int(choices["parts"])
        if parts == 1:
            _spread_rows(pen, names(profile.axes), choices, rows)
            _reduce_row(profile, pen, choices)
            return {stage.name: tuple(pen.directives)}
        part = f"{longest.var.name}_part"
        _spread_rows(pen, [part, *names(profile.axes)], choices, rows * parts)
        _reduce_row(profile, pen, choices)
        join, across = Pen(stage), min(parts, int(choices["across"]))
        join.add(d.SplitReduction(longest.var.name, parts))
        _spread_rows(join, names(profile.axes), {**choices, "across": across}, rows)
        join.add(d.ReduceAcross(join.split(part, across, "step", "across")[1]))
        return {stage.name: tuple(join.directives), partial_name: tuple(pen.directives)}

    # Loads are slow unless neighbouring items read neighbouring elements.
    strides = [profile.stride(read, profile.taps[-1].var) for read in stage.reads]
    per_term = sum(4 if stride <= 1 else 32 for stride in strides if stride) + 40 * default["across"] / length
    cost = profile.seconds(1 + per_term, rows * default["across"] * default["parts"])
    return Sketch("rows", space, default, cost, directives)


def _row_producers(profile: Profile, count: int) -> dict[Stage, bool]:
    """Stages that only this one needs, a row at a time: True for one value per row, False for whole rows to inline."""
    graph, host = profile.graph, profile.stage
    row_shape = [axis.extent for axis in profile.axes[:-count]]
    shape = [axis.extent for axis in profile.axes]
    found: dict[Array, bool] = {host.array: False}

    def reads_own_row(reader: Stage, read: Read) -> bool:
        indices = [index for index, n in zip(read.indices, read.array.shape, strict=True) if n.constant != 1]
        return indices[: len(row_shape)] == [axis.var.index for axis in moving(reader.axes)[: len(row_shape)]]

    if profile.phases or moving(host.axes) != profile.axes:
        return {}
    for stage in reversed(graph.stages[: graph.stages.index(host)]):
        readers, own = graph.consumers[stage.array], [axis.extent for axis in moving(stage.axes)]
        plain = not stage.combine and stage.domain is TRUE and len(stage.axes) == len(stage.array.shape)
        if not readers or not all(reader.array in found for reader in readers) or stage.array in graph.outputs:
            continue
        uses = [(reader, read) for reader in readers for read in reader.reads if read.array is stage.array]
        if (
            not plain
            or stage.name in graph.pinned
            or can_fail(stage.body)
            or not all(read.static is not None and reads_own_row(r, read) for r, read in uses)
        ):
            continue
        if own == row_shape and (_is_associative(stage) or not stage.reduction) and not stage.nested_axes:
            found[stage.array] = True
        elif own == shape and not stage.reduction and not stage.nested_axes:
            found[stage.array] = False
    del found[host.array]
    helpers = {graph.stage_of[array]: per_row for array, per_row in found.items()}
    return helpers if any(stage.reduction for stage in helpers) else {}


def _normalisation(profile: Profile, count: int, helpers: dict[Stage, bool]) -> Sketch:
    """One kernel: the items that write a row first reduce it together, and find it in the cache afterwards."""
    host, rows, row = profile.stage, profile.axes[:-count], profile.axes[-count:]
    space, default = _space(profile, row, profile.size(*rows))

    def directives(choices: Choices) -> d.StageDirectives:
        pen = Pen(host)
        _spread_rows(pen, names(rows), choices, profile.size(*rows))
        across = _walk_row(pen, row, choices, profile.size(*row))[1]
        pen.bind([across], "item")
        result = {host.name: tuple(pen.directives)}
        for stage, per_row in helpers.items():
            pen = Pen(stage)
            pen.add(d.ComputeAt(f"{host.name}.{across}") if per_row else d.Inline())
            if stage.reduction:
                _reduce_row(replace(profile, stage=stage), pen, choices)
            result[stage.name] = tuple(pen.directives)
        return result

    # It saves the producers' passes over memory, which the other sketches' costs leave out.
    cost = profile.seconds(1, profile.size(*rows) * default["across"]) / (2 + len(helpers))
    return Sketch("rows", space, default, cost, directives)
