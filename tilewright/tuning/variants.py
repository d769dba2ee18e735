"""Other graphs for the same op. Each differs from the default scheduler's in one kind of rewrite, or in one layout."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilewright.codegen.rewrite.layouts import dimension_names
from tilewright.compiler import graph_of
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.stages import Gather, Graph
from tilewright.dsl.work import estimate
from tilewright.runtime.targets import Target
from tilewright.schedules import default
from tilewright.schedules.directives import DIRECTIVES, Directive, Innermost, StageDirectives
from tilewright.schedules.file import Entry, Pick
from tilewright.schedules.replay import replay
from tilewright.schedules.rewrites import with_rewrites
from tilewright.schedules.sketch import Choices, Sketch
from tilewright.tuning.problem import Problem

_LARGEST_TENSORS = 3
_FEWEST_LANES = 8


def _changes(graph: Graph) -> Iterator[tuple[str, StageDirectives]]:
    """A name for each, and the rewrites that it asks of the stages that it changes."""
    chosen = with_rewrites({stage.name: () for stage in graph.stages}, graph.rewrites)

    def without(kind: type, name: str) -> tuple[Directive, ...]:
        return tuple(each for each in chosen[name] if not isinstance(each, kind))

    for word, kind in DIRECTIVES.items():
        if names := [name for name, listed in chosen.items() if any(isinstance(each, kind) for each in listed)]:
            yield f"no {word}", {name: without(kind, name) for name in names}
    between = [stage for stage in graph.stages if isinstance(stage, Gather) and not graph.is_result(stage)]
    between.sort(key=lambda stage: -math.prod(map(estimate, stage.array.shape)))
    for stage in between[:_LARGEST_TENSORS]:
        for dimension, extent in zip(dimension_names(stage)[:-1], stage.array.shape, strict=False):
            if estimate(extent) >= _FEWEST_LANES:
                others = without(Innermost, stage.name)
                yield f"{stage.name} along {dimension}", {stage.name: (*others, Innermost(dimension))}


class Variants:
    def __init__(self, problem: Problem, target: Target, graph: Graph) -> None:
        self._problem, self._target, self._changes = problem, target, dict(_changes(graph))

    def sketches(self, usual: StageDirectives) -> list[Sketch]:
        """Of the whole op: first `usual`, then each variant with its default schedule."""

        def directives(name: str, _: Choices) -> StageDirectives | None:
            return self.directives(name, {})

        others = [Sketch(name, {}, {}, 1.0, functools.partial(directives, name)) for name in self._changes]
        return [Sketch("usual rewrites", {}, {}, 1.0, lambda _: usual), *others]

    def directives(self, name: str, picks: Mapping[str, Pick]) -> StageDirectives | None:
        """A variant, with those of the choices made for the usual graph that it can take. None if it is refused."""
        problem, target = self._problem, self._target
        try:
            graph = graph_of(problem.program, target, self._changes[name], problem.precision)
            graph = replace(graph, typical=problem.sizes)
            roots = default.survey(graph, target, {}) if picks else []
            return default.complete(graph, target, replay(Entry("", {}, picks=picks), roots, trust_names=True))
        except ScheduleError:
            return None
