"""What planning produces, and lowering starts from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.dsl.expr import Array
from tilewright.dsl.index import Index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Stage
from tilewright.schedules import directives as d
from tilewright.schedules.plan.arrays import Local
from tilewright.schedules.plan.loops import Loop, Loops
from tilewright.schedules.plan.regions import Window
from tilewright.schedules.plan.sliding import counted_by


@dataclass(eq=False)
class Plan:
    """A stage whose expressions are in terms of its loops."""

    stage: Stage
    loops: Loops
    place: Place | None = None
    window: Window | None = None  # for a stage that has a place: the part of its arrays that it computes there
    storage: dict[Array, Local] = field(default_factory=dict)  # and what holds that part of each
    resumes: bool = False  # a scan that takes its next steps in each iteration of its place, and keeps its states
    outline: Plan | None = None  # a placed stage before its loops were cut, so without their overshoot
    attached: list[Plan] = field(default_factory=list)  # computed inside these loops; consumers first
    prefetches: list[Prefetching] = field(default_factory=list)
    shares: list[tuple[Array, Loop, d.Share]] = field(default_factory=list)
    tensor_cores: d.TensorCores | None = None
    chain: d.TileChain | None = None

    @property
    def counters(self) -> list[Loop]:
        """The loops around the stage, and its own."""
        return (self.place.around if self.place else []) + self.loops.order

    def stored_at(self, at: Sequence[Expr], user: Plan) -> tuple[Expr, ...]:
        """Where the storage holds the element `at`, in terms of the loops of `user`."""
        assert self.window and self.place
        own, theirs = self.place.counter, user.counters[len(self.place.around) - 1]
        origin = [counted_by(start, own, theirs) for start in self.window.origin]
        moved = [i - start if isinstance(i, Index) else i for i, start in zip(at, origin, strict=True)]
        if (fold := self.window.fold) and isinstance(row := moved[fold.dim], Index):
            moved[fold.dim] = row % self.window.shape[fold.dim]
        return tuple(moved)


@dataclass(frozen=True)
class Prefetching:
    array: Array
    at: Loop
    ahead: Loop
    distance: int
    spread: Loop | None = None


@dataclass(frozen=True)
class Place:
    host: Plan
    loop: Loop
    early: Loop | None = None  # stands for `loop`, and starts before it, to fill a sliding window

    @property
    def counter(self) -> Loop:
        return self.early or self.loop

    @property
    def around(self) -> list[Loop]:
        """Every loop that encloses this place, outermost first, as the stages here count it."""
        order = self.host.loops.order
        return [*(self.host.place.around if self.host.place else []), *order[: order.index(self.loop)], self.counter]

    @property
    def enclosing(self) -> list[Loop]:
        """The same loops, as their own stages count them."""
        order = self.host.loops.order
        return (self.host.place.enclosing if self.host.place else []) + order[: order.index(self.loop) + 1]
