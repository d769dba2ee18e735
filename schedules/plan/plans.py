"""What planning produces, and lowering starts from."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.dsl.expr import Array
from tilewright.dsl.stages import Stage
from tilewright.schedules import directives as d
from tilewright.schedules.plan.arrays import Local
from tilewright.schedules.plan.loops import Loop, Loops
from tilewright.schedules.plan.regions import Window


@dataclass(eq=False)
class Plan:
    """A stage whose expressions are in terms of its loops."""

    stage: Stage
    loops: Loops
    place: Place | None = None
    window: Window | None = None  # for a stage that has a place: the part of its arrays that it computes there
    storage: dict[Array, Local] = field(default_factory=dict)  # and what holds that part of each
    resumes: bool = False  # a scan that takes its next steps in each iteration of its place, and keeps its states
    attached: list[Plan] = field(default_factory=list)  # computed inside these loops; consumers first
    prefetches: list[Prefetching] = field(default_factory=list)
    shares: list[tuple[Array, Loop, d.Share]] = field(default_factory=list)
    tensor_cores: d.TensorCores | None = None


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

    @property
    def around(self) -> list[Loop]:
        """Every loop that encloses this place, outermost first."""
        order = self.host.loops.order
        return (self.host.place.around if self.host.place else []) + order[: order.index(self.loop) + 1]
