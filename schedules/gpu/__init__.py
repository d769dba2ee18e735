"""The default scheduler for OpenCL: the sketches that fit a stage, each with a rough cost in seconds."""

from __future__ import annotations

from tilewright.dsl.stages import Graph, Stage
from tilewright.runtime.targets import OpenClTarget
from tilewright.schedules.directives import Directive
from tilewright.schedules.gpu.points import point_sketches
from tilewright.schedules.gpu.profile import Profile
from tilewright.schedules.gpu.rows import row_sketches
from tilewright.schedules.gpu.tiles import tile_sketches
from tilewright.schedules.sketch import Sketch


def sketches(stage: Stage, graph: Graph, target: OpenClTarget) -> list[Sketch]:
    """Cheapest first. There is always one."""
    profile = Profile(stage, graph, target)
    return sorted([*point_sketches(profile), *tile_sketches(profile), *row_sketches(profile)], key=lambda s: s.cost)


def plain_loops(stage: Stage, graph: Graph, target: OpenClTarget, inside_another: bool) -> tuple[Directive, ...]:
    """Inside another stage there is only one work-item, which runs the loops as written."""
    if inside_another:
        return ()
    sketch = point_sketches(Profile(stage, graph, target))[0]
    return (sketch.directives(sketch.default) or {})[stage.name]
