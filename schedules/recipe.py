"""Writes one stage's directives for a sketch, and makes up loop names that no axis has."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from tilewright.dsl.names import Names
from tilewright.dsl.stages import Stage
from tilewright.schedules import directives as d


class Recipe:
    def __init__(self, stage: Stage) -> None:
        self._directives: list[d.Directive] = []
        self._order = [axis.var.name for axis in stage.axes + stage.reduce_axes]
        self._names = Names(self._order)

    def add(self, *directives: d.Directive) -> None:
        self._directives += directives

    def expect(self, loops: Sequence[str]) -> None:
        """Take note of outermost loops that the stage gains from `split_reduction`."""
        self._order[:0] = loops
        self._names = Names([*self._names, *loops])

    def finish(self) -> tuple[d.Directive, ...]:
        return tuple(self._directives)

    def split(self, loop: str, by: int, tail: d.Tail, outer: str, inner: str, stem: str = "") -> tuple[str, str]:
        """The two new loops, whose names start with `stem`, or else with `loop`, and end in `outer` and `inner`."""
        names = self._names.fresh(f"{stem or loop}_{outer}"), self._names.fresh(f"{stem or loop}_{inner}")
        at = self._order.index(loop)
        self._order[at : at + 1] = names
        self.add(d.Split(loop, by, names, tail))
        return names

    def fuse(self, loops: Sequence[str]) -> str:
        if len(loops) == 1:
            return loops[0]
        name = self._order[self._order.index(loops[0])] = self._names.fresh("_".join(loops))
        self._order = [loop for loop in self._order if loop not in loops]
        self.add(d.Fuse(tuple(loops), name))
        return name

    def reorder(self, loops: Iterable[str]) -> None:
        """Put `loops` innermost, in this order. The rest stay outside them."""
        inner = list(loops)
        order = [loop for loop in self._order if loop not in inner] + inner
        if order != self._order:
            self._order = order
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
