"""The `winograd` directive: which stages may take it, and the pass that carries it out."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.dsl.dtypes import FLOAT32, FLOAT64
from tilewright.dsl.errors import ScheduleError, blame
from tilewright.dsl.sliding import Sliding, sliding_windows
from tilewright.dsl.stages import Graph, Stage
from tilewright.schedules import directives as d
from tilewright.schedules.winograd.phases import with_common_windows
from tilewright.schedules.winograd.rewrite import Rewritten
from tilewright.schedules.winograd.tiling import Tiling


def windows_of(stage: Stage, graph: Graph) -> Sliding:
    """Or the reason why the stage cannot be rewritten."""
    if graph.precision != "fast":
        raise ScheduleError('winograd changes how the sum rounds: allow that with precision="fast"')
    sliding = sliding_windows(stage)
    if sliding is None:
        raise ScheduleError("winograd needs a sum of products whose windows overlap, such as x[y + k] * w[k]")
    if sliding.image.dtype not in (FLOAT32, FLOAT64):
        raise ScheduleError(f"winograd needs a sum in float32 or float64, and this one is in {sliding.image.dtype}")
    return with_common_windows(sliding)


def directive_in(name: str, listed: Sequence[d.Directive]) -> d.Winograd | None:
    found = [each for each in listed if isinstance(each, d.Winograd)]
    if not found:
        return None
    with blame(name, found[-1].where):
        if len(found) > 1 or listed[0] is not found[0]:
            raise ScheduleError("winograd changes the stage's axes, so it must be its first directive, and only that")
        if any(isinstance(each, d.ComputeAt) or each == d.Inline() for each in listed):
            raise ScheduleError("a stage with winograd is computed whole, so it cannot be moved or inlined")
    return found[0]


def apply_winograd(graph: Graph, directives: d.StageDirectives) -> Graph:
    stages: list[Stage] = []
    for stage in graph.stages:
        if directive := directive_in(stage.name, directives.get(stage.name, ())):
            with blame(stage.name, directive.where):
                stages += Rewritten(Tiling(windows_of(stage, graph), directive.tile), directive, graph).stages()
        else:
            stages.append(stage)
    return graph.with_stages(stages) if len(stages) > len(graph.stages) else graph
