"""Shapes one stage's real loops for a sketch, and keeps the directives that did it. A refusal is a `ScheduleError`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from tilewright.dsl.expr import OPEN
from tilewright.dsl.names import Names
from tilewright.dsl.stages import Graph, Stage
from tilewright.runtime.targets import Target
from tilewright.schedules import directives as d
from tilewright.schedules.plan.loops import Loops


class Recipe:
    def __init__(self, stage: Stage, graph: Graph, target: Target) -> None:
        self._loops, self._target = Loops.of(stage, graph.facts, {}), target
        self._directives: list[d.Directive] = []
        self._names = Names(self.order)
        loaded = {axis.var for axis in stage.reduce_axes if axis.extent is OPEN}
        self._endless = {read.array.name for read in stage.reads if read.variables & loaded}

    @property
    def order(self) -> list[str]:
        return [loop.name for loop in self._loops.order]

    def add(self, *directives: d.Directive) -> None:
        """A copy is left out if the data decide how much of the tensor is read. The stage then reads it in place."""
        for directive in directives:
            if not (isinstance(directive, d.Pack) and directive.tensor in self._endless):
                self._loops.apply(directive, self._target)
                self._directives.append(directive)

    def finish(self) -> tuple[d.Directive, ...]:
        return tuple(self._directives)

    def split(self, loop: str, by: int, tail: d.Tail, outer: str, inner: str, stem: str = "") -> tuple[str, str]:
        """The two new loops, whose names start with `stem`, or else with `loop`, and end in `outer` and `inner`."""
        names = self._names.fresh(f"{stem or loop}_{outer}"), self._names.fresh(f"{stem or loop}_{inner}")
        self.add(d.Split(loop, by, names, tail))
        return names

    def fuse(self, loops: Sequence[str]) -> str:
        if len(loops) == 1:
            return loops[0]
        name = self._names.fresh("_".join(loops))
        self.add(d.Fuse(tuple(loops), name))
        return name

    def reorder(self, loops: Iterable[str]) -> None:
        """Put `loops` innermost, in this order. The rest stay outside them."""
        inner = list(loops)
        order = [loop for loop in self.order if loop not in inner] + inner
        if order != self.order:
            self.add(d.Reorder(tuple(order)))

    def unroll(self, loops: Iterable[str]) -> None:
        self.add(*map(d.Unroll, loops))

    def vectorize(self, loops: Iterable[str]) -> None:
        self.add(*map(d.Vectorize, loops))

    def parallel(self, loops: Iterable[str]) -> None:
        self.add(*map(d.Parallel, loops))

    def partition(self, loops: Iterable[str]) -> None:
        self.add(*map(d.Partition, loops))

    def bind(self, loops: Iterable[str], to: Literal["group", "item"]) -> None:
        self.add(*[d.Bind(loop, to) for loop in loops])
