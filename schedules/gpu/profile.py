"""What the OpenCL sketches need to know about a stage on a device."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tilewright.dsl.stages import Graph, Stage
from tilewright.dsl.work import operations
from tilewright.runtime.targets import OpenClTarget
from tilewright.schedules.patterns import Dim, Pattern, size_of
from tilewright.schedules.recipe import Recipe

WARP = 32


class Profile(Pattern):
    def __init__(self, stage: Stage, graph: Graph, target: OpenClTarget) -> None:
        super().__init__(stage, graph)
        self.target, self.costs = target, target.costs
        self.busy_items = target.compute_units * self.costs.busy_items  # enough to occupy the device
        self._read_bytes = sum(map(self.bytes, stage.producers))
        self._written_bytes = self.bytes(stage.array)
        self._final_operations = operations(*stage.expressions) - (
            operations(stage.reduction) if stage.reduction else 0
        )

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
