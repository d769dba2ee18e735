"""The sketch without lanes, for lookups that vectors would only have to take apart, and for short runs of terms."""

from __future__ import annotations

from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.cpu.common import is_worth_threads, memory_cycles, task_loops
from tilewright.schedules.directives import StageDirectives
from tilewright.schedules.patterns import Pattern, size_of
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices, Sketch

_OPERATIONS_PER_CYCLE = 3


def scalar_sketch(pattern: Pattern, target: CpuTarget, threads: bool) -> Sketch | None:
    stage = pattern.stage
    if all(read.static is not None for read in stage.reads) or not pattern.spatial:
        return None
    terms = size_of(pattern.spatial + pattern.reducing)
    cost = max(pattern.work / _OPERATIONS_PER_CYCLE, terms * target.costs.latency * bool(pattern.reducing))
    cost += memory_cycles(pattern) if threads else 0

    def directives(choices: Choices) -> StageDirectives:
        recipe = Recipe(stage, pattern.graph, target)
        if threads and is_worth_threads(pattern, cost):
            recipe.parallel(task_loops([(dim.var.name, dim.size) for dim in pattern.spatial]))
        return {stage.name: recipe.finish()}

    return Sketch("scalar", {}, {}, cost, directives)
