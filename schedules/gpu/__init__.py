"""The default scheduler for OpenCL: the sketches that fit a stage, each with a rough cost in seconds."""

from __future__ import annotations

from tilewright.dsl.stages import Graph, Scan, Stage
from tilewright.runtime.targets import OpenClTarget
from tilewright.schedules.directives import Directive
from tilewright.schedules.gpu.points import point_sketches
from tilewright.schedules.gpu.profile import Profile
from tilewright.schedules.gpu.rows import row_sketches
from tilewright.schedules.gpu.scan import scan_sketch, stepwise_sketch
from tilewright.schedules.gpu.tiles import tile_sketches
from tilewright.schedules.sketch import Sketch
from tilewright.schedules.stepwise import is_worth_storing


def sketches(stage: Stage, graph: Graph, target: OpenClTarget) -> list[Sketch]:
    """Cheapest first. There is always one."""
    profile = Profile(stage, graph, target)
    if isinstance(stage, Scan):
        return [scan_sketch(profile, alone=False)]
    found = sorted([*point_sketches(profile), *tile_sketches(profile), *row_sketches(profile)], key=lambda s: s.cost)
    stepwise = stepwise_sketch(profile)
    if stepwise is None:
        return found
    return [*found, stepwise] if is_worth_storing(profile) else [stepwise, *found]


def plain_loops(stage: Stage, graph: Graph, target: OpenClTarget, inside_another: bool) -> tuple[Directive, ...]:
    """Inside another stage there is only one work-item, which runs the loops as written."""
    if inside_another:
        return ()
    profile = Profile(stage, graph, target)
    sketch = scan_sketch(profile, alone=True) if isinstance(stage, Scan) else point_sketches(profile)[0]
    return (sketch.directives(sketch.default) or {})[stage.name]
