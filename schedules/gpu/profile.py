"""What the OpenCL sketches need to know about a stage on a device."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from tilewright.dsl.dtypes import FLOAT16, FLOAT32
from tilewright.dsl.expr import Cast, Const, Read, Select, cast, select
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Graph, Stage
from tilewright.dsl.tensors import Constant
from tilewright.dsl.work import operations
from tilewright.runtime.targets import OpenClTarget
from tilewright.schedules.patterns import Dim, Pattern, size_of

ACCESS_BYTES = 16  # the widest load or store of one work-item
WARP = 32
TENSOR_CORE_CAPABILITY = 80  # the first NVIDIA generation with both instructions that we use
# For each compute unit of an H200. They only rank sketches.
_OPERATIONS_PER_SECOND, _BYTES_PER_SECOND, _BUSY_ITEMS = 2.4e11, 3e10, 256


class Profile(Pattern):
    def __init__(self, stage: Stage, graph: Graph, target: OpenClTarget) -> None:
        super().__init__(stage, graph)
        self.target = target
        self.busy_items = target.compute_units * (_BUSY_ITEMS if target.is_gpu else 1)  # enough to occupy the device
        self._read_bytes = sum(map(self.bytes, stage.producers))
        self._written_bytes = self.bytes(stage.array)
        self._final_operations = operations(stage.body) - (operations(stage.reduction) if stage.reduction else 0)

    def seconds(self, instructions_per_term: float, items: float, sector_visits: float = 1) -> float:
        """Each further store that touches the same 32-byte sector costs about a third of writing it."""
        work = size_of(self.spatial) * (size_of(self.reducing) * instructions_per_term + self._final_operations)
        moved = self._read_bytes + self._written_bytes * (2 + sector_visits) / 3
        busy = self.target.compute_units * min(items / self.busy_items, 1)
        shorter, longer = sorted((work / _OPERATIONS_PER_SECOND, moved / _BYTES_PER_SECOND))
        return (longer + shorter * (0.15 + 0.4 * shorter / (longer or 1))) / busy  # they overlap, but never fully


def names(dims: Iterable[Dim]) -> list[str]:
    return [name for dim in dims for name in dim.names]


def padding(extent: int, tile: int) -> float:
    """The work with whole tiles, over the work that is needed."""
    return math.ceil(extent / tile) * tile / extent


def as_float16(value: Expr) -> Expr | None:
    """The float16 expression that the float32 `value` merely widens, if there is one."""
    match value:
        case _ if value.dtype != FLOAT32:
            return None
        case Cast(narrow) if narrow.dtype == FLOAT16:
            return narrow
        case Const() if value.value == 0:
            return cast(value, FLOAT16)
        case Select(cond, then, otherwise) if (first := as_float16(then)) and (second := as_float16(otherwise)):
            return select(cond, first, second)
        case Read(Constant(data=data)):
            with np.errstate(over="ignore"):
                return Cast(value, FLOAT16) if np.array_equal(data.astype(FLOAT16), data) else None
    return None
