"""What the OpenCL sketches need to know about a stage on a device."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tilewright.dsl.expr import OPEN
from tilewright.dsl.stages import Graph, Stage
from tilewright.dsl.work import ASSUMED_SIZE, operations, points
from tilewright.runtime.targets import OpenClTarget
from tilewright.schedules.patterns import Dim, Pattern, size_of
from tilewright.schedules.recipe import Recipe

WARP = 32
_LARGE_STAGE = 2**22  # points and terms


class Profile(Pattern):
    def __init__(self, stage: Stage, graph: Graph, target: OpenClTarget) -> None:
        super().__init__(stage, graph)
        self.target, self.costs = target, target.costs
        if target.is_gpu and not self.analysis.factors:
            self.typical = self._large_sizes() | self.typical
        self.busy_items = target.compute_units * self.costs.busy_items  # enough to occupy the device
        self._read_bytes = sum(map(self.bytes, stage.producers))
        self._written_bytes = self.bytes(stage.array)
        self._final_operations = operations(*stage.expressions) - (
            operations(stage.reduction) if stage.reduction else 0
        )

    def _large_sizes(self) -> dict[str, int]:
        """Sizes that would keep the device busy. With smaller ones, a call takes about a launch in any schedule."""
        axes, size = self.stage.axes + self.stage.reduce_axes, ASSUMED_SIZE
        unknown = {var.name for _, extent in axes if extent is not OPEN for var in extent.variables if var.is_size}
        while size < _LARGE_STAGE and points(axes, dict.fromkeys(unknown, size) | self.typical) < _LARGE_STAGE:
            size *= 2
        return dict.fromkeys(unknown, size)

    def seconds(self, instructions_per_term: float, items: float, sector_visits: float = 1) -> float:
        """Each further store that touches the same 32-byte sector costs about a third of writing it."""
        work = size_of(self.spatial) * (size_of(self.reducing) * instructions_per_term + self._final_operations)
        computing = work / self.costs.operations_per_second / self.target.compute_units
        return self.beside_memory(computing, sector_visits) / min(items / self.busy_items, 1)

    def beside_memory(self, computing: float, sector_visits: float = 1) -> float:
        """The time of the whole device for so many seconds of computing, and for the stage's traffic."""
        moved = self._read_bytes + self._written_bytes * (2 + sector_visits) / 3
        shorter, longer = sorted((computing, moved / self.costs.bytes_per_second / self.target.compute_units))
        return longer + shorter * (
            self.costs.least_overlap_loss + self.costs.even_overlap_loss * shorter / (longer or 1)
        )

    def recipe(self, stage: Stage | None = None) -> Recipe:
        return Recipe(stage or self.stage, self.graph, self.target)


def names(dims: Iterable[Dim]) -> list[str]:
    return [name for dim in dims for name in dim.names]


def padding(extent: int, tile: int) -> float:
    """The work with whole tiles, over the work that is needed."""
    return math.ceil(extent / tile) * tile / extent
