"""The default scheduler: the best-looking sketch, with its default choices, for every stage that has no schedule."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import reads
from tilewright.dsl.stages import Graph, Stage
from tilewright.runtime.targets import CpuTarget, Target
from tilewright.schedules import cpu, gpu
from tilewright.schedules.directives import Directive, Pack, StageDirectives
from tilewright.schedules.patterns import Pattern
from tilewright.schedules.rewrites import with_rewrites
from tilewright.schedules.sketch import Choices, Sketch
from tilewright.schedules.winograd.sketch import with_default_loops, with_winograd

Refused: TypeAlias = frozenset[tuple[str, str]]  # stages, each with a sketch that a later pass would not take
_PLAIN = "plain"


def _keeping_narrow(directives: StageDirectives, pattern: Pattern) -> StageDirectives:
    """No copy of the whole holds weights unpacked, whichever sketch asks for it."""
    if pattern.unpacked is None:
        return directives
    tensors, name = {read.array.name for read in reads(pattern.unpacked)}, pattern.stage.name

    def narrowed(each: Directive) -> Directive:
        if isinstance(each, Pack) and each.tensor in tensors and not each.at:
            return replace(each, narrow=True, image=False)
        return each

    return {**directives, name: tuple(map(narrowed, directives[name]))}


def _recording(sketch: Sketch, stage: Stage, graph: Graph) -> Sketch:
    """The sketch with the graph's rewrites in its directives, and with no directives where its loops refuse them."""

    def directives(choices: Choices) -> StageDirectives | None:
        try:
            found = sketch.directives(choices)
        except ScheduleError:
            return None
        return found and with_rewrites(_keeping_narrow(found, Pattern(stage, graph)), graph.rewrites)

    return replace(sketch, directives=directives)


def _ladder(stage: Stage, graph: Graph, target: Target, refused: Refused) -> tuple[list[Sketch], StageDirectives]:
    """The sketches from the best one whose default choices fit, and the directives of those."""
    found = cpu.sketches(stage, graph, target) if isinstance(target, CpuTarget) else gpu.sketches(stage, graph, target)
    sketches = [_recording(sketch, stage, graph) for sketch in with_winograd(found, stage, graph, target)]
    for best, sketch in enumerate(sketches):
        if (stage.name, sketch.name) not in refused and (directives := sketch.directives(sketch.default)):
            return sketches[best:], directives
    plain = with_rewrites({stage.name: ()}, graph.rewrites)
    return [Sketch(_PLAIN, {}, {}, found[-1].cost, lambda _: plain)], plain


def _choose(
    graph: Graph, target: Target, given: StageDirectives, refused: Refused = frozenset()
) -> Iterator[tuple[Stage, list[Sketch], StageDirectives]]:
    graph = replace(graph, pinned=frozenset(given))
    taken = set(given)
    for stage in reversed(graph.stages):
        if stage.name not in taken:
            sketches, directives = _ladder(stage, graph, target, refused)
            taken.update(directives)
            yield stage, sketches, directives


def survey(graph: Graph, target: Target, given: StageDirectives) -> list[tuple[Stage, list[Sketch]]]:
    """The sketches of each stage that is neither in `given` nor computed inside a consumer by that one's sketch."""
    return [(stage, sketches) for stage, sketches, _ in _choose(graph, target, given)][::-1]


def complete(graph: Graph, target: Target, given: StageDirectives, refused: Refused = frozenset()) -> StageDirectives:
    given = with_default_loops(graph, target, given)
    chosen = [directives for _, _, directives in _choose(graph, target, given, refused)]
    return {name: listed for directives in [*reversed(chosen), given] for name, listed in directives.items()}


def culprit(
    blamed: str | None, graph: Graph, target: Target, given: StageDirectives, refused: Refused
) -> tuple[str, str] | None:
    """The stage and the sketch that `complete` took the directives of `blamed` from, if there is a next one to try."""
    for stage, sketches, directives in _choose(graph, target, with_default_loops(graph, target, given), refused):
        if blamed in directives and (stage.name, sketches[0].name) not in refused and sketches[0].name != _PLAIN:
            return stage.name, sketches[0].name
    return None


def plain_loops(graph: Graph, target: Target, stage: Stage, inside_another: bool) -> tuple[Directive, ...]:
    """Directives for the loops of one stage alone: a pack, or a stage that a schedule has only placed."""
    if isinstance(target, CpuTarget):
        return cpu.plain_loops(stage, graph, target, inside_another)
    return gpu.plain_loops(stage, graph, target, inside_another)
