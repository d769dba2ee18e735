"""The default scheduler: the best-looking sketch, with its default choices, for every stage that has no schedule."""

from __future__ import annotations

from dataclasses import replace

from tilewright.dsl.stages import Graph, Stage
from tilewright.runtime.targets import CpuTarget, Target
from tilewright.schedules import cpu, gpu
from tilewright.schedules.directives import Directive, Inline, Innermost, StageDirectives
from tilewright.schedules.sketch import Choices, Sketch


def _default_directives(sketch: Sketch) -> StageDirectives:
    directives = sketch.directives(sketch.default)
    assert directives is not None, f"the default choices of {sketch.name} must fit the target"
    return directives


def _with_layouts(sketch: Sketch, graph: Graph) -> Sketch:
    """A stage that has a schedule is stored as declared unless that says otherwise, so sketches have to say it."""

    def directives(choices: Choices) -> StageDirectives | None:
        found = sketch.directives(choices)
        return found and {
            name: (*listed, Innermost(graph.innermost[name]))
            if name in graph.innermost and Inline() not in listed
            else listed
            for name, listed in found.items()
        }

    return replace(sketch, directives=directives)


def survey(graph: Graph, target: Target, given: StageDirectives) -> list[tuple[Stage, list[Sketch]]]:
    """The sketches of each stage that is neither in `given` nor computed inside a consumer by that one's sketch."""
    graph = replace(graph, pinned=frozenset(given))
    taken = set(given)
    found: list[tuple[Stage, list[Sketch]]] = []
    for stage in reversed(graph.stages):
        if stage.name not in taken:
            on_cpu = isinstance(target, CpuTarget)
            sketches = cpu.sketches(stage, graph, target) if on_cpu else gpu.sketches(stage, graph, target)  # type: ignore[arg-type]
            taken.update(_default_directives(sketches[0]))
            found.append((stage, [_with_layouts(sketch, graph) for sketch in sketches]))
    return found[::-1]


def complete(graph: Graph, target: Target, given: StageDirectives) -> StageDirectives:
    chosen: dict[str, tuple[Directive, ...]] = {}
    for _, sketches in survey(graph, target, given):
        chosen.update(_default_directives(sketches[0]))
    return {**chosen, **given}


def plain_loops(graph: Graph, target: Target, stage: Stage, inside_another: bool) -> tuple[Directive, ...]:
    """Directives for the loops of one stage alone: a pack, or a stage that a schedule has only placed."""
    if isinstance(target, CpuTarget):
        return cpu.plain_loops(stage, graph, target, inside_another)
    return gpu.plain_loops(stage, graph, target, inside_another)
