"""The default scheduler for CPUs: a register tile for contractions, lanes along rows for reductions, else a stream."""

from __future__ import annotations

from tilewright.dsl.stages import Graph, Scan, Scatter, Stage
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.cpu.placing import with_likely_sizes
from tilewright.schedules.cpu.rows import rows_sketch
from tilewright.schedules.cpu.scalar import scalar_sketch
from tilewright.schedules.cpu.scan import scan_sketch, stepwise_sketch
from tilewright.schedules.cpu.scatter import scatter_sketch
from tilewright.schedules.cpu.stream import stream_sketch
from tilewright.schedules.cpu.strips import strips_sketch
from tilewright.schedules.cpu.tile import tile_sketches
from tilewright.schedules.directives import Directive
from tilewright.schedules.patterns import Pattern
from tilewright.schedules.sketch import Sketch
from tilewright.schedules.stepwise import is_worth_storing


def sketches(stage: Stage, graph: Graph, target: CpuTarget) -> list[Sketch]:
    """Best first."""
    pattern = Pattern(stage, graph)
    if isinstance(stage, Scatter):
        return [scatter_sketch(pattern, target)]
    if isinstance(stage, Scan):
        return [scan_sketch(with_likely_sizes(pattern), target, alone=False, threads=True)]
    found = [*tile_sketches(pattern, target), *_plain(pattern, target, alone=False, threads=True)]
    found.sort(key=lambda sketch: sketch.cost)
    found = [sketch for sketch in found if sketch.cost <= 3 * found[0].cost]
    if by_strips := strips_sketch(pattern, target, found[0].cost):  # its cost includes that of the producers
        return [by_strips, *found]
    stepwise = stepwise_sketch(pattern, target)
    if stepwise is None:
        return found
    return [*found, stepwise] if is_worth_storing(pattern) else [stepwise, *found]


def plain_loops(stage: Stage, graph: Graph, target: CpuTarget, inside_another: bool) -> tuple[Directive, ...]:
    pattern = Pattern(stage, graph)
    if isinstance(stage, Scatter):
        best = scatter_sketch(pattern, target)
    elif isinstance(stage, Scan):
        best = scan_sketch(with_likely_sizes(pattern), target, True, not inside_another)
    else:
        best = min(_plain(pattern, target, True, not inside_another), key=lambda sketch: sketch.cost)
    return (best.directives(best.default) or {})[stage.name]


def _plain(pattern: Pattern, target: CpuTarget, alone: bool, threads: bool) -> list[Sketch]:
    others = rows_sketch(pattern, target, alone, threads), scalar_sketch(pattern, target, threads)
    return [stream_sketch(pattern, target, alone, threads), *filter(None, others)]
