"""The default scheduler for OpenCL: the sketches that fit a stage, each with a rough cost in seconds."""

from __future__ import annotations

from tilewright.dsl.stages import Graph, Stage
from tilewright.runtime.targets import OpenClTarget
from tilewright.schedules.directives import Directive
from tilewright.schedules.gpu_analysis import Profile
from tilewright.schedules.gpu_points import point_sketch
from tilewright.schedules.gpu_rows import row_sketches
from tilewright.schedules.gpu_tiles import tile_sketches
from tilewright.schedules.sketch import Sketch


def sketches(stage: Stage, graph: Graph, target: OpenClTarget) -> list[Sketch]:
    """Cheapest first. There is always one."""
    profile = Profile(stage, graph, target)
    found = [point_sketch(profile), *tile_sketches(profile), *row_sketches(profile)]
    return sorted(found, key=lambda sketch: sketch.cost)


def plain_loops(stage: Stage, graph: Graph, target: OpenClTarget, inside_another: bool) -> tuple[Directive, ...]:
    """Inside another stage there is only one work-item, which runs the loops as written."""
    if inside_another:
        return ()
    sketch = point_sketch(Profile(stage, graph, target))
    return (sketch.directives(sketch.default) or {})[stage.name]
