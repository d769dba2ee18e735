"""The `tensor_cores` directive: the products of one shared step as `mma.sync` instructions, or `wgmma`.

The instruction leaves an item two rows by two columns of the result, among 8 by 4 items. That is a register tile like
any other, so the same schedule is valid without it. Only the operands are read differently: of each 64 bytes of depth,
an item reads the quarter that belongs to its column. The order of the depth is free, as long as both operands agree.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.codegen.gpu.points import Point, at_point, point_of, points_of
from tilewright.codegen.gpu.tiles import HALF_TF32_STEP, Tile
from tilewright.codegen.nest import Intrinsic, Issue, Nest, Update, nodes
from tilewright.dsl.analysis import Analysis, narrowed, narrowest_float
from tilewright.dsl.conditions import TRUE, conjuncts
from tilewright.dsl.dtypes import FLOAT32, UINT32, DType, is_narrow_float
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import Cast, Read, split_condition, transform
from tilewright.dsl.index import ZERO
from tilewright.dsl.nodes import Expr
from tilewright.runtime.capabilities import MMA_SYNC
from tilewright.schedules.plan.arrays import Packed
from tilewright.schedules.plan.loops import Loop
from tilewright.schedules.plan.plans import Plan


class TensorProduct:
    def __init__(self, plan: Plan, inner: Sequence[Loop], items: Sequence[Loop], tf32: bool) -> None:
        reduction = plan.stage.reduction
        factors = Analysis(plan.stage).factors
        if reduction is None or factors is None or reduction.dtype != FLOAT32:
            raise ScheduleError("tensor cores compute sums of products that accumulate in float32")
        self.dtype = narrowest_float(*factors)
        if self.dtype == FLOAT32 and not tf32:
            raise ScheduleError('tensor cores round float32 operands to 10 bits: allow that with precision="tf32"')
        if [loop.extent.offset for loop in items[-2:]] != [MMA_SYNC.item_rows, MMA_SYNC.item_columns]:
            raise ScheduleError("tensor cores need the last two work-item loops to have 8 rows and 4 columns")
        self.row, self.column = (loop.var for loop in items[-2:])
        self.left, self.right = sorted(factors, key=lambda factor: self.column in factor.variables)
        self.depth = [loop for loop in inner if loop.reduces]
        self.chunk = MMA_SYNC.depth_bytes // self.dtype.itemsize
        self._idle = {loop.var: ZERO for loop in inner if loop.extent.constant == 1}
        self.held = [
            [x for x in inner if not x.reduces and x.var in side.variables] for side in (self.left, self.right)
        ]
        self.rows, self.columns = map(points_of, self.held)
        self.terms, held = (math.prod(loop.extent.offset for loop in each) for each in (self.depth, inner))
        crossed = self.row in self.right.variables or self.column in self.left.variables
        if any(loop.extent.terms or loop.accumulate for loop in inner) or self.terms % self.chunk:
            raise ScheduleError(f"tensor cores take a fixed multiple of {self.chunk} terms at a time")
        if (
            crossed
            or len(self.rows) % 2
            or len(self.columns) % 2
            or len(self.rows) * len(self.columns) * self.terms != held
        ):
            raise ScheduleError(
                "tensor cores need an even number of rows of one operand by columns of the other per item"
            )
        static, data = split_condition(reduction.where)
        limits = [*conjuncts(static), *[guard.cond for guard in plan.loops.guards if guard.of_terms]]
        varying = {loop.var for loop in [*inner, *items]}
        if data is not TRUE or any(cond.variables & varying for cond in limits) or plan.attached:
            raise ScheduleError('tensor cores count every term of a tile: split the reduction with tail = "pad"')

    def stored(self, operand: Expr) -> Expr:
        """The operand as local memory holds it."""
        if operand not in (self.left, self.right):
            raise ScheduleError("tensor cores need each factor to be one shared tensor")
        return as_stored(operand, self.dtype)

    def total_in(self, body: Nest) -> Read:
        update = next(node for node in nodes(body) if isinstance(node, Update))
        return at_point(Read(update.arrays[0], update.at), self._idle)

    def multiply(self, body: Nest, tiles: Mapping[Expr, Tile]) -> Nest:
        """In place of `body`, whose guards only spare points that are never stored."""
        total = self.total_in(body)
        left, right = tiles[self.left].element, tiles[self.right].element

        def at(read: Read, points: Sequence[Point]) -> tuple[Read, ...]:
            return tuple(at_point(read, point) for point in points)

        issues = []
        each = self.chunk // 8  # elements that an item gives one instruction from each row
        word = each // 2
        for chunk, half in itertools.product(range(0, self.terms, self.chunk), range(2)):
            first = chunk + self.column.index * 2 * each + half * each
            depths = [point_of(self.depth, first + n) for n in range(each)]
            for rows, columns in itertools.product(_pairs(self.rows), _pairs(self.columns)):
                a = [row | depth for part in (depths[:word], depths[word:]) for row in rows for depth in part]
                b = [self._column_of_row(columns) | depth for depth in depths]
                totals = at(total, [row | column for row in rows for column in columns])
                issues.append(Issue(totals, (totals, at(left, a), at(right, b))))
        return (Intrinsic("mma", tuple(issues)),)

    def _column_of_row(self, pair: Sequence[Point]) -> Point:
        """The items of row r supply column r of the instruction: of the pair that column r // 2 has, number r % 2."""
        odd = self.row.index % 2
        return {var: first + (pair[1][var] - first) * odd for var, first in pair[0].items()} | {
            self.column: self.row.index // 2
        }


def _pairs(points: Sequence[Point]) -> list[Sequence[Point]]:
    return [points[first : first + 2] for first in range(0, len(points), 2)]


def as_stored(operand: Expr, dtype: DType) -> Expr:
    """A factor as local memory holds it for tensor cores that multiply in `dtype`."""
    if dtype != FLOAT32:
        return transform(narrowed(operand, dtype) or operand, _narrow_constant)
    match operand:
        case Read(Packed(data=data) as array, indices):
            nearest = np.where(np.isnan(data), FLOAT32.type("nan"), (data.view(UINT32) + HALF_TF32_STEP).view(FLOAT32))
            return Read(replace(array, data=nearest), indices)
    return operand


def needs_rounding(stored: Expr) -> bool:
    """To tf32. Packed constants already are rounded."""
    return stored.dtype == FLOAT32 and not (isinstance(stored, Read) and isinstance(stored.array, Packed))


def _narrow_constant(node: Expr) -> Expr:
    match node:
        case Cast(Read(Packed() as array, indices), dtype) if is_narrow_float(dtype):
            return Read(replace(array, dtype=dtype, data=array.data.astype(dtype)), indices)
    return node
