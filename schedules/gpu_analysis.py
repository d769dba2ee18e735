"""What the OpenCL sketches need to know about a stage, and the pen that they write directives with."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from tilewright.dsl.dtypes import FLOAT16, FLOAT32
from tilewright.dsl.expr import Axis, Call, Cast, Const, Read, Select, cast, select
from tilewright.dsl.index import Index, Var
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Graph, Stage
from tilewright.dsl.tensors import Constant
from tilewright.dsl.work import estimate, operations
from tilewright.runtime.targets import OpenClTarget
from tilewright.schedules import directives as d

ACCESS_BYTES = 16  # the widest load or store of one work-item
WARP = 32
TENSOR_CORE_CAPABILITY = 80  # the first NVIDIA generation with both instructions that we use
# For each compute unit, roughly as on a large GPU. They only rank sketches.
_OPERATIONS_PER_SECOND, _BYTES_PER_SECOND, _BUSY_ITEMS = 2e11, 2.2e10, 256


@dataclass(frozen=True)
class Profile:
    stage: Stage
    graph: Graph
    target: OpenClTarget

    def size(self, *axes: Axis) -> int:
        return math.prod(max(estimate(axis.extent, self.graph.typical), 1) for axis in axes)

    def stride(self, read: Read, var: Var) -> int:
        """In elements; at least 1 if the read moves with `var` at all."""
        total = 0
        for index, extent in zip(read.indices, read.array.shape, strict=True):
            step = index.stride(var) if isinstance(index, Index) else None
            total = total * estimate(extent, self.graph.typical) + (abs(step or 1) if var in index.variables else 0)
        return total

    @cached_property
    def written(self) -> Read:
        return Read(self.stage.array, self.stage.at)

    @cached_property
    def axes(self) -> list[Axis]:
        """Those with more than one point, the one along which the result is dense last."""
        return sorted(moving(self.stage.axes), key=lambda axis: -self.stride(self.written, axis.var))

    @cached_property
    def taps(self) -> list[Axis]:
        return moving(self.stage.reduce_axes)

    @cached_property
    def phases(self) -> list[Axis]:
        indices = [index for index in self.stage.at if isinstance(index, Index)]
        minor = {atom for index in indices for atom, k in index.terms if k < max(j for _, j in index.terms)}
        return [axis for axis in self.axes if axis.var in minor]

    @cached_property
    def factors(self) -> tuple[Expr, ...]:
        """The two operands, if the stage is a sum of products."""
        reduction = self.stage.reduction
        if reduction and reduction.kind == "sum" and isinstance(reduction.term, Call) and reduction.term.op == "mul":
            return reduction.term.args
        return ()

    @property
    def busy_items(self) -> int:
        """How many work-items it takes to occupy the device."""
        return self.target.compute_units * (_BUSY_ITEMS if self.target.is_gpu else 1)

    def seconds(self, instructions_per_term: float, items: float) -> float:
        stage = self.stage
        arrays = [stage.array, *stage.producers]
        moved = sum(a.dtype.itemsize * math.prod(estimate(n, self.graph.typical) for n in a.shape) for a in arrays)
        work = self.size(*self.axes) * (self.size(*self.taps) * instructions_per_term + operations(stage.body))
        busy = self.target.compute_units * min(items / self.busy_items, 1)
        return math.hypot(work / _OPERATIONS_PER_SECOND, moved / _BYTES_PER_SECOND) / busy


def moving(axes: Iterable[Axis]) -> list[Axis]:
    return [axis for axis in axes if axis.extent.constant != 1]


def names(axes: Iterable[Axis]) -> list[str]:
    return [axis.var.name for axis in axes]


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


class Pen:
    """Collects the directives of one stage, and gives new loops names that the stage's own axes do not have."""

    def __init__(self, stage: Stage) -> None:
        self.directives: list[d.Directive] = []
        self._taken = set(names(stage.axes + stage.reduce_axes))

    def add(self, *directives: d.Directive) -> None:
        self.directives += directives

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def fuse(self, loops: Sequence[str], into: str) -> str:
        if len(loops) == 1:
            return loops[0]
        into = self._fresh(into)
        self.add(d.Fuse(tuple(loops), into))
        return into

    def split(self, loop: str, by: int, outer: str, inner: str, tail: d.Tail = "guard") -> tuple[str, str]:
        into = self._fresh(outer), self._fresh(inner)
        self.add(d.Split(loop, by, into, tail))
        return into

    def reorder(self, loops: Sequence[str]) -> None:
        if len(loops) > 1:
            self.add(d.Reorder(tuple(loops)))

    def bind(self, loops: Iterable[str], to: Literal["group", "item"]) -> None:
        self.add(*[d.Bind(loop, to) for loop in loops])

    def unroll(self, loops: Iterable[str]) -> None:
        self.add(*map(d.Unroll, loops))
