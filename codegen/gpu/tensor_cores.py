"""The `tensor_cores` directive: the products of one shared step as `mma.sync` instructions.

The instruction leaves an item two rows by two columns of the result, among 8 by 4 items. That is a register tile like
any other, so the same schedule is valid without it. Only the operands are read differently: of each 64 bytes of depth,
an item reads the quarter that belongs to its column. The order of the depth is free, as long as both operands agree.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.gpu.tiles import Tile
from tilewright.codegen.lower.indices import ONE_LANE
from tilewright.codegen.lower.loops import Loop
from tilewright.codegen.lower.nest import Assign, Nest, Packed, Special, nodes
from tilewright.codegen.lower.plan import Plan
from tilewright.codegen.lower.shuffles import pick
from tilewright.dsl.conditions import TRUE, conjuncts
from tilewright.dsl.dtypes import FLOAT16, FLOAT32, UINT32
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import Bitcast, Call, Cast, Read, split_condition, substitute, transform
from tilewright.dsl.index import ZERO, Index, IndexLike, Var, as_index
from tilewright.dsl.nodes import Expr
from tilewright.runtime.targets import OpenClTarget
from tilewright.schedules.gpu.profile import TENSOR_CORE_CAPABILITY, as_float16

if TYPE_CHECKING:
    from tilewright.codegen.lower.vectorise import Context, Vectoriser

_Point = dict[Var, Index]
_HALF_STEP = 1 << 12  # of a tf32 number, in the bits of a float32


class TensorProduct:
    def __init__(self, plan: Plan, inner: Sequence[Loop], items: Sequence[Loop], tf32: bool) -> None:
        reduction = plan.stage.reduction
        term = reduction.term if reduction and reduction.kind == "sum" else None
        if reduction is None or not isinstance(term, Call) or term.op != "mul" or term.dtype != FLOAT32:
            raise ScheduleError("tensor cores compute sums of products that accumulate in float32")
        self.halves = all(as_float16(factor) for factor in term.args)
        if not self.halves and not tf32:
            raise ScheduleError('tensor cores round float32 operands to 10 bits: allow that with precision="tf32"')
        if [loop.extent.offset for loop in items[-2:]] != [8, 4]:
            raise ScheduleError("tensor cores need the last two work-item loops to have 8 rows and 4 columns")
        self.row, self.column = (loop.var for loop in items[-2:])
        self.left, self.right = sorted(term.args, key=lambda factor: self.column in factor.variables)
        self.depth = [loop for loop in inner if loop.reduces]
        self.chunk = 32 if self.halves else 16
        self._idle = {loop.var: ZERO for loop in inner if loop.extent.constant == 1}
        self.rows, self.columns = (
            _points([loop for loop in inner if not loop.reduces and loop.var in factor.variables])
            for factor in (self.left, self.right)
        )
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

    @staticmethod
    def runs_on(target: OpenClTarget) -> bool:
        return target.nvidia_capability >= TENSOR_CORE_CAPABILITY

    def stored(self, operand: Expr) -> Expr:
        """The operand as local memory holds it."""
        if operand not in (self.left, self.right):
            raise ScheduleError("tensor cores need each factor to be one shared tensor")
        if self.halves:
            return transform(as_float16(operand) or operand, _narrow_constant)
        match operand:
            case Read(Packed(data=data) as array, indices):
                nearest = np.where(np.isnan(data), FLOAT32.type("nan"), (data.view(UINT32) + _HALF_STEP).view(FLOAT32))
                return Read(replace(array, data=nearest), indices)
        return operand

    def rounded(self, tile: Tile, loaded: Expr) -> Expr:
        """The hardware just drops the last 13 bits of a float32. Packed constants are already prepared for that."""
        if self.halves or isinstance(tile.value, Read) and isinstance(tile.value.array, Packed):
            return loaded
        nearest = Bitcast(ir.apply("add", Bitcast(loaded, UINT32), _HALF_STEP), FLOAT32)
        return ir.choose(Call("eq", (loaded, loaded)), nearest, math.nan)

    def multiply(self, body: Nest, tiles: Mapping[Expr, Tile]) -> Nest:
        """In place of `body`, whose guards only spare points that are never stored."""
        if self.left not in tiles or self.right not in tiles:
            raise ScheduleError("tensor cores read local memory: share both operands")
        update = next(node for node in nodes(body) if isinstance(node, Assign) and node.combine)
        total = Read(update.array, tuple(substitute(index, self._idle) for index in update.at))
        left, right = tiles[self.left].element, tiles[self.right].element

        def emit(vectoriser: Vectoriser, context: Context) -> None:
            def values(read: Read, points: Sequence[_Point]) -> list[tuple[Expr, int]]:
                return [(vectoriser.value(context.known(substitute(read, point)), context), 0) for point in points]

            each = self.chunk // 8  # elements that an item gives one instruction from each row
            word = each // 2
            for chunk, half in itertools.product(range(0, self.terms, self.chunk), range(2)):
                first = chunk + self.column.index * 2 * each + half * each
                depths = [_point(self.depth, first + n) for n in range(each)]
                for rows, columns in itertools.product(_pairs(self.rows), _pairs(self.columns)):
                    a = [row | depth for part in (depths[:word], depths[word:]) for row in rows for depth in part]
                    b = values(right, [self._column_of_row(columns) | depth for depth in depths])
                    points = [row | column for row in rows for column in columns]
                    result = Call("mma", (pick(values(total, points)), pick(values(left, a)), pick(b)))
                    for lane, point in enumerate(points):
                        place = context.known(substitute(total, point))
                        assert isinstance(place, Read) and place.static is not None
                        storage, value = vectoriser.memory[total.array], pick([(result, lane)])
                        vectoriser.code.store(storage, place.static, value, TRUE, context.facts, ONE_LANE)

        text = f"{total.array.name} += tensor_core_product({left.array.name}, {right.array.name})"
        return (Special(text, emit),)

    def _column_of_row(self, pair: Sequence[_Point]) -> _Point:
        """The items of row r supply column r of the instruction: of the pair that column r // 2 has, number r % 2."""
        odd = self.row.index % 2
        return {var: first + (pair[1][var] - first) * odd for var, first in pair[0].items()} | {
            self.column: self.row.index // 2
        }


def _point(loops: Sequence[Loop], number: IndexLike) -> _Point:
    point, rest = {}, as_index(number)
    for loop in reversed(loops):
        point[loop.var], rest = rest % loop.extent, rest // loop.extent
    return point


def _points(loops: Sequence[Loop]) -> list[_Point]:
    return [_point(loops, number) for number in range(math.prod(loop.extent.offset for loop in loops))]


def _pairs(points: Sequence[_Point]) -> list[Sequence[_Point]]:
    return [points[first : first + 2] for first in range(0, len(points), 2)]


def _narrow_constant(node: Expr) -> Expr:
    match node:
        case Cast(Read(Packed() as array, indices), dtype) if dtype == FLOAT16:
            return Read(replace(array, dtype=FLOAT16, data=array.data.astype(FLOAT16)), indices)
    return node
