"""The default scheduler for OpenCL: the sketches that fit a stage, each with a rough cost in seconds."""

from __future__ import annotations

from tilewright.dsl.stages import Graph, Stage
from tilewright.runtime.targets import OpenClTarget
from tilewright.schedules.gpu_analysis import Profile
from tilewright.schedules.gpu_points import point_sketches
from tilewright.schedules.sketch import Sketch


def sketches(stage: Stage, graph: Graph, target: OpenClTarget) -> list[Sketch]:
    """Cheapest first. There is always one."""
    profile = Profile(stage, graph, target)
    found = [*point_sketches(profile)]
    return sorted(found, key=lambda sketch: sketch.cost)
