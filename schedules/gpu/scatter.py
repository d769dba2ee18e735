"""The sketch for a scatter whose targets may meet: a work-item for each point, and atomic updates.

Updates of one element wait for each other, so a small target is gathered in several `parts`, which are then joined.
"""

from __future__ import annotations

from tilewright.dsl.expr import OPEN
from tilewright.dsl.stages import Scatter
from tilewright.schedules import directives as d
from tilewright.schedules.gpu.points import group_sizes, point_sketches
from tilewright.schedules.gpu.profile import Profile, names
from tilewright.schedules.gpu.rows import row_sketches
from tilewright.schedules.patterns import size_of
from tilewright.schedules.plan.loops import why_not_atomic
from tilewright.schedules.sketch import Choices, Sketch
from tilewright.schedules.splitting import split_scatter

_ENOUGH_TARGETS = 1 << 16  # for updates to spread over the whole cache
_UPDATES_PER_TARGET = 16  # at least, or clearing and joining the parts would take longer
_ATOMIC_INSTRUCTIONS = 100  # that an update takes as long as


def _joining(profile: Profile) -> tuple[d.Directive, ...]:
    best = min([*point_sketches(profile), *row_sketches(profile)], key=lambda sketch: sketch.cost)
    return (best.directives({**best.default, "parts": 1}) or {})[profile.stage.name]


def atomic_sketch(profile: Profile) -> Sketch | None:
    stage, graph, target = profile.stage, profile.graph, profile.target
    meeting = [dim for dim in profile.spatial if dim.var not in profile.analysis.independent]
    if not isinstance(stage, Scatter) or not meeting or not target.is_gpu or why_not_atomic(stage, target):
        return None
    if any(extent is OPEN for _, extent in stage.axes):
        return None
    sizes, usual = group_sizes(profile)
    axis, points, targets = meeting[0], size_of(profile.spatial), max(profile.elements(stage.array), 1)
    is_known = all(dim.fixed for dim in meeting)
    most = min(axis.size, points // targets // _UPDATES_PER_TARGET) if is_known else _ENOUGH_TARGETS // targets
    is_named = any(array.name == f"{stage.name}_partial" for array in graph.stage_of)  # as the parts would be
    most = 1 if is_named or any(extent.terms for extent in stage.array.shape) else max(most, 1)
    parts = tuple(4**n for n in range(5) if 4**n <= most)
    default = {"items": usual, "parts": max(n for n in parts if n == 1 or n * targets <= _ENOUGH_TARGETS)}

    def spread(scatter: Scatter, choices: Choices) -> tuple[d.Directive, ...]:
        recipe = profile.recipe(scatter)
        recipe.add(d.Atomic())
        group, item = recipe.split(recipe.fuse(names(profile.spatial)), int(choices["items"]), "guard", "group", "item")
        recipe.bind([group], "group")
        recipe.bind([item], "item")
        return recipe.finish()

    def directives(choices: Choices) -> d.StageDirectives:
        if choices["parts"] == 1:
            return {stage.name: spread(stage, choices)}
        split = d.SplitReduction(axis.var.name, int(choices["parts"]))
        partial, joined = split_scatter(stage, split, graph)
        join = _joining(Profile(joined, graph, target))
        return {stage.name: (split, *join), partial.name: spread(partial, choices)}

    cost = profile.seconds(_ATOMIC_INSTRUCTIONS, points)
    return Sketch("atomic", {"items": sizes, "parts": parts}, default, cost, directives)
