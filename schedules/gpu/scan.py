"""The sketches for scans: a work-item for each cell, which takes the steps with its state in registers.

Cells that read each other share a work-group and its local memory. One long running total is cut into `parts`.
"""

from __future__ import annotations

import math

from tilewright.dsl.analysis import Role, has_fixed_sizes
from tilewright.dsl.expr import can_fail
from tilewright.dsl.stages import Scan
from tilewright.dsl.work import operations
from tilewright.schedules import directives as d
from tilewright.schedules.gpu.points import group_sizes
from tilewright.schedules.gpu.profile import Profile, names
from tilewright.schedules.patterns import Dim, size_of
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices, Sketch
from tilewright.schedules.stepwise import stepwise_scan

_SHORTEST_PART = 64  # steps
_STATE_SHARE = 0.5  # of local memory
_SMALL_SCAN = 64 << 20  # bytes


def _spread(recipe: Recipe, dims: list[Dim], items: int) -> list[str]:
    """A work-item for each point of `dims`. Returns the loops of the groups and of their items."""
    if not dims:
        return []
    group, item = recipe.split(recipe.fuse(names(dims)), min(items, size_of(dims)), "guard", "group", "item")
    recipe.add(d.Bind(group, "group"), d.Bind(item, "item"))
    return [group, item]


def scan_sketch(profile: Profile, alone: bool) -> Sketch:
    stage, roles, target = profile.stage, profile.analysis.roles, profile.target
    assert isinstance(stage, Scan)
    points, coupled, steps = (
        [dim for dim in profile.spatial if roles[dim.var] is role] for role in (Role.POINT, Role.COUPLED, Role.STEP)
    )
    held = 2 * size_of(coupled) * sum(state.previous.dtype.itemsize for state in stage.states)
    shares = bool(coupled) and all(dim.fixed for dim in coupled) and held <= _STATE_SHARE * target.can.local_bytes
    sizes, usual = group_sizes(profile)
    space, default = {"items": sizes, "unroll": (1, 4, 8, 16, 32, 64)}, {"items": usual, "unroll": 1}
    if target.is_gpu and not coupled and not stage.reduction and operations(*stage.expressions) <= 64:
        default["unroll"] = 8  # so that the loads of several steps are under way at once
        if size_of(points) < profile.busy_items // 4:  # and with few items, that is all that hides their wait
            default = {"items": sizes[0], "unroll": 32 if operations(*stage.expressions) <= 16 else 16}
    if profile.analysis.running_total and not can_fail(*stage.expressions) and not alone and steps:
        # Each item takes the steps of a part twice, and one takes a step for each part.
        length = steps[0].size
        most = min(length // _SHORTEST_PART, 2 * math.isqrt(length))
        space["parts"] = tuple(4**n for n in range(8) if 4**n <= max(most, 1))
        default["parts"] = max(n for n in space["parts"] if n == 1 or 4 <= n <= profile.busy_items / size_of(points))

    def directives(choices: Choices) -> d.StageDirectives:
        recipe, step, items = profile.recipe(), [str(stage.step)], int(choices["items"])
        if int(choices.get("parts", 1)) > 1:
            return {stage.name: (d.SplitReduction(step[0], int(choices["parts"])),)}
        outer, cells = _spread(recipe, points, 1 if shares else items), names(coupled)
        if shares:
            turn, item = recipe.split(recipe.fuse(cells), min(items, size_of(coupled)), "guard", "turn", "item")
            recipe.bind([item], "item")
            outer, cells = [*outer, item], [turn]
        if int(choices["unroll"]) > 1:
            step = list(recipe.split(step[0], int(choices["unroll"]), "peel", "block", "step"))
            recipe.unroll(step[1:])
        recipe.reorder([*outer, *step, *cells, *[axis.var.name for axis in stage.reduce_axes]])
        return {stage.name: recipe.finish()}

    return Sketch("scan", space, default, profile.seconds(4, size_of(points + coupled)), directives)


def is_quicker_stored(profile: Profile) -> bool:
    """A few items that walk the steps wait for memory at each. Stored, the scan has an item for every cell."""
    found = stepwise_scan(profile)
    if found is None or not profile.target.is_gpu or not has_fixed_sizes(found.scan):
        return False
    return (
        size_of(found.blocked) < profile.busy_items // 4 and sum(map(profile.bytes, found.scan.arrays)) <= _SMALL_SCAN
    )


def stepwise_sketch(profile: Profile) -> Sketch | None:
    """Each work-item walks the steps, with the cells of the scan that its points need."""
    found = stepwise_scan(profile)
    if found is None or any(found.scan.coupled):
        return None
    (scan, step, blocked), stage = found, profile.stage

    def directives(choices: Choices) -> d.StageDirectives:
        recipe = profile.recipe()
        outer = _spread(recipe, blocked, int(choices["items"]))
        recipe.reorder([step.var.name, *[loop for loop in recipe.order if loop not in (*outer, step.var.name)]])
        return {stage.name: recipe.finish(), scan.name: (d.ComputeAt(f"{stage.name}.{step.var.name}"),)}

    sizes, _ = group_sizes(profile)
    return Sketch("stepwise", {"items": sizes}, {"items": sizes[0]}, profile.seconds(4, size_of(blocked)), directives)
