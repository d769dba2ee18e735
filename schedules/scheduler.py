"""Takes a graph through the planner stage by stage, with default loops wherever the directives leave them open."""

from __future__ import annotations

from dataclasses import replace

from tilewright.dsl.errors import ScheduleError, blame, suggest
from tilewright.dsl.expr import Axis
from tilewright.dsl.stages import Graph, Scatter, Stage
from tilewright.runtime.targets import Target
from tilewright.schedules import directives as d
from tilewright.schedules.default import plain_loops
from tilewright.schedules.plan.planner import Derived, Planner
from tilewright.schedules.plan.plans import Plan
from tilewright.schedules.plan.trimming import trim
from tilewright.schedules.rewrites import SETTLING


def plan_graph(graph: Graph, directives: d.StageDirectives, target: Target) -> tuple[list[Plan], d.StageDirectives]:
    """The stages that are computed whole, in the order in which they run; and every directive that shaped them."""
    planner, used = Planner(graph, target), dict(directives)
    pending = [Derived(stage, None) for stage in graph.stages if not _inlines(planner, stage, directives)]
    while pending:
        stage, place = pending.pop()
        is_fill = stage.name in planner.plans
        given = None if is_fill else directives.get(stage.name)
        placing = next((each for each in given or () if isinstance(each, d.ComputeAt)), None)
        storing = next((each for each in given or () if isinstance(each, d.StoreAt)), None)
        plan = planner.open(stage, place, placing, storing)
        shaping = tuple(each for each in given or () if not isinstance(each, SETTLING))
        if not shaping and given != ():
            # Folded rows do not follow each other in memory.
            seen = replace(graph, dense=False) if plan.place and plan.place.early else graph
            shaping = plain_loops(seen, target, _over_its_region(plan), plan.place is not None)
            if not is_fill and (shaping or given is None):
                used[stage.name] = (*(given or ()), *shaping)
        if isinstance(stage, Scatter):
            pending.append(Derived(stage.fill, None))
        pending += planner.shape(plan, shaping)
    known = [*planner.names, *sorted(graph.absorbed)]
    for name in directives.keys() - set(known):
        where = next((directive.where for directive in directives[name]), None)
        raise ScheduleError(f"there is no stage {name!r}. {suggest(name, known)}", where)
    for root in planner.roots if not target.can.work_groups else ():
        trim(root)
    return planner.roots[::-1], used


def _inlines(planner: Planner, stage: Stage, directives: d.StageDirectives) -> bool:
    listed = directives.get(stage.name, ())
    for directive in listed:
        if isinstance(directive, d.Inline) and directive.enabled:
            with blame(stage.name, directive.where):
                planner.inline(stage, directive)
                if len(listed) > 1:
                    raise ScheduleError("an inlined stage has no loops, so it takes no other directive")
            return True
    return False


def _over_its_region(plan: Plan) -> Stage:
    extents = {loop.name: loop.extent for loop in plan.loops.order}
    return replace(plan.stage, axes=tuple(Axis(var, extents[var.name]) for var, _ in plan.stage.axes))
