"""The default scheduler for CPUs: a register tile for contractions, lanes along rows for reductions, else a stream."""

from __future__ import annotations

from tilewright.dsl.stages import Graph, Scatter, Stage
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.cpu.common import is_worth_threads
from tilewright.schedules.cpu.rows import rows_sketch
from tilewright.schedules.cpu.stream import stream_sketch
from tilewright.schedules.cpu.tile import tile_sketches
from tilewright.schedules.directives import Directive
from tilewright.schedules.patterns import Pattern
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Sketch


def sketches(stage: Stage, graph: Graph, target: CpuTarget) -> list[Sketch]:
    """Best first."""
    pattern = Pattern(stage, graph)
    if isinstance(stage, Scatter):
        return [_scatter_sketch(pattern, target)]
    found = [*tile_sketches(pattern, target), *_plain(pattern, target, alone=False, threads=True)]
    found.sort(key=lambda sketch: sketch.cost)
    return [sketch for sketch in found if sketch.cost <= 3 * found[0].cost]


def plain_loops(stage: Stage, graph: Graph, target: CpuTarget, inside_another: bool) -> tuple[Directive, ...]:
    pattern = Pattern(stage, graph)
    options = (
        [_scatter_sketch(pattern, target)]
        if isinstance(stage, Scatter)
        else _plain(pattern, target, True, not inside_another)
    )
    best = min(options, key=lambda sketch: sketch.cost)
    return (best.directives(best.default) or {})[stage.name]


def _plain(pattern: Pattern, target: CpuTarget, alone: bool, threads: bool) -> list[Sketch]:
    along_rows = rows_sketch(pattern, target, alone, threads)
    return [stream_sketch(pattern, target, alone, threads), *([along_rows] if along_rows else [])]


def _scatter_sketch(pattern: Pattern, target: CpuTarget) -> Sketch:
    """Threads take the axes along which targets never meet."""
    stage, recipe = pattern.stage, Recipe(pattern.stage, pattern.graph, target)
    apart = [axis.var.name for axis in stage.axes if axis.var in pattern.analysis.independent]
    leading = [axis.var.name for axis in stage.axes[: len(apart)] if axis.var.name in apart]
    if is_worth_threads(pattern, 4 * pattern.work) and apart and len(apart) < len(stage.axes):
        shared = leading or apart[:1]
        recipe.reorder([axis.var.name for axis in stage.axes if axis.var.name not in shared])
        recipe.parallel(shared)
    return Sketch("scatter", {}, {}, 4 * pattern.work, lambda _: {stage.name: recipe.finish()})
