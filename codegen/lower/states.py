"""Where a scan keeps its states between steps.

Each point of the loops inside the steps has its own, in registers if there are few. Along coupled dimensions a state is
held whole, and twice: each step reads one copy and writes the other.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TypeVar

from tilewright.codegen.nest import Assign, Declare, Nest, Update
from tilewright.dsl.analysis import Role
from tilewright.dsl.expr import Array, Read
from tilewright.dsl.index import ZERO, Index, as_index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import last
from tilewright.dsl.stages import Scan
from tilewright.schedules.plan.arrays import Local, Shared
from tilewright.schedules.plan.plans import Plan

_Part = TypeVar("_Part", bound=Expr)


class States:
    def __init__(self, plan: Plan, stage: Scan) -> None:
        order, self._stage = plan.loops.order, stage
        self.first = 0 if plan.resumes else next(at for at, loop in enumerate(order) if loop.role is Role.STEP)
        self.are_shared = any(loop.role is Role.COUPLED and loop.kind == "item" for loop in order)
        apart = [loop for loop in order[: self.first] if loop.kind == "item" and self.are_shared] + order[self.first :]
        self._tile = [loop for loop in apart if loop.role is Role.POINT]
        self._copies = 2 if any(stage.coupled) else 1
        kind = Shared if self.are_shared else Local
        self._arrays: dict[Array, Local] = {}
        for number, (previous, _, _) in enumerate(stage.states):
            shape = self._at(as_index(2), [loop.extent for loop in self._tile], previous.shape)
            name = f"{stage.name}_state{number + 1 if number else ''}"
            self._arrays[previous] = kind(name, shape, previous.dtype, self._copies == 1)

    def _at(self, copy: Index, tile: Sequence[Index], cells: Sequence[_Part]) -> tuple[Index | _Part, ...]:
        coupled = itertools.compress(cells, self._stage.coupled)
        return (copy, *tile, *coupled) if self._copies > 1 else tuple(tile)

    def _cell(self, step: Index, cells: Sequence[Expr]) -> tuple[Expr, ...]:
        return self._at(step % 2, [loop.var.index for loop in self._tile], cells)

    @property
    def declared(self) -> Nest:
        return tuple(map(Declare, self._arrays.values()))

    def start(self, *values: Expr) -> Nest:
        at = self._cell(ZERO, self._stage.cells)
        return tuple(Assign(array, at, value) for array, value in zip(self._arrays.values(), values, strict=True))

    def read(self, read: Read) -> Read:
        return Read(self._arrays[read.array], self._cell(self._stage.step, read.indices))

    def advance(self, values: Sequence[Expr]) -> Nest:
        """All at once, since each may read the others."""
        at, arrays = self._cell(self._stage.step + 1, self._stage.cells), tuple(self._arrays.values())
        return (Update(arrays, at, tuple(values), last(*[array.dtype for array in arrays])),)
