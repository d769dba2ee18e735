"""An operand's tile in local memory: how it is laid out, and how the work-group's items divide the copying."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.gpu.together import flat_index
from tilewright.codegen.nest import Assign, AsyncCopy, Declare, Nest, Node, Wait, When, in_loops, with_bodies
from tilewright.dsl.analysis import Role, main_read
from tilewright.dsl.conditions import less
from tilewright.dsl.dtypes import FLOAT32, UINT32
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import Bitcast, Read, call, const, reads, select, substitute
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.index import ZERO, Index, Var, as_index, evaluate_index, fresh_var, substitute_index
from tilewright.dsl.limits import MAX_UNROLLED_STATEMENTS
from tilewright.dsl.nodes import Expr
from tilewright.dsl.simplify import simplify_index
from tilewright.dsl.stages import positions
from tilewright.dsl.work import ASSUMED_SIZE
from tilewright.runtime.targets import ACCESS_BYTES
from tilewright.schedules.directives import Share
from tilewright.schedules.plan.arrays import Local, Shared, dense_strides
from tilewright.schedules.plan.loops import Loop, Loops

HALF_TF32_STEP = 1 << 12  # in the bits of a float32


@dataclass(frozen=True)
class Tile:
    """`value` at each iteration of `loops` lies in `array[half, offset]`."""

    value: Expr
    loops: Sequence[Loop]
    array: Shared
    half: Index
    offset: Index

    @property
    def element(self) -> Read:
        return Read(self.array, (self.half, self.offset))


def lay_out(value: Expr, share: Share, moving: Sequence[Loop], loops: Loops, half: Index) -> Tile:
    """`moving` are the loops that run, or that tell items apart, within one iteration of the directive's loop."""
    layout = [loops.find(name) for name in share.layout]
    for loop in layout:
        if loop not in moving or layout.count(loop) > 1:
            raise ScheduleError(
                f"the layout names work-item loops and those inside `at`, once each, but has {loop.name!r}"
            )
    if not 0 <= share.pad <= 1024:
        raise ScheduleError(f"pad is a number of elements from 0 to 1024, not {share.pad}")
    used = [loop for loop in [each for each in moving if each not in layout] + layout if loop.var in value.variables]
    offset, size = ZERO, 1
    for loop in reversed(used):
        if loop.extent.terms:
            raise ScheduleError(
                f"local memory has a fixed size, but {loop.name!r} has the extent {loop.extent}: split it"
            )
        size += share.pad if loop in layout[:1] else 0
        offset, size = offset + loop.var.index * size, size * loop.extent.offset
    shape = as_index(1 + share.double), as_index(size + -size % (ACCESS_BYTES // value.dtype.itemsize))
    return Tile(value, used, Shared(f"{share.tensor}_tile", shape, value.dtype, True), half, offset)


def copy_of(tile: Tile, items: Sequence[Loop], loops: Loops, half: Index, rounded: bool) -> AsyncCopy:
    """Each item's part of filling `half` of the tile: consecutive items take consecutive runs, so loads coalesce."""
    size, group_size = (math.prod(loop.extent.offset for loop in each) for each in (tile.loops, items))
    if not size or not group_size or not reads(tile.value):
        raise ScheduleError("there is nothing to share: the loops are empty, or never reach the tensor")
    source = main_read(tile.value) or reads(tile.value)[0]
    strides = zip(source.static or (), dense_strides(source.array.shape), strict=True)
    address = simplify_index(sum((index * stride for index, stride in strides), ZERO), loops.inside)
    order = sorted(tile.loops, key=lambda loop: -_step(address, loop.var))
    width = 1
    if order and address.stride(order[-1].var) == 1:
        others = [k for atom, k in address.terms if atom is not order[-1].var]
        widest = ACCESS_BYTES // min(source.dtype.itemsize, tile.value.dtype.itemsize)
        width = math.gcd(widest, order[-1].extent.offset, address.offset, *others)
    turns = math.ceil(size / width / group_size)
    if turns * width > MAX_UNROLLED_STATEMENTS // 16:
        raise ScheduleError(f"each work-item would copy {turns * width} elements: use more items or a smaller tile")
    turn = Loop(fresh_var("turn"), as_index(turns), Role.POINT, (), "unroll")
    lane = Loop(fresh_var("lane"), as_index(width), Role.POINT, (), "unroll")
    run = flat_index([turn, *items])
    wanted, values = less(run, size // width), {}
    for loop in reversed(order):
        extent = loop.extent // width if loop is order[-1] else loop.extent
        values[loop.var], run = run % extent, run // extent
    if order:
        values[order[-1].var] = values[order[-1].var] * width + lane.var.index
    value, target = substitute(tile.value, values), Read(tile.array, (half, substitute_index(tile.offset, values)))
    return AsyncCopy((turn, lane), wanted, value, target, nearest_tf32(value) if rounded else None)


def nearest_tf32(value: Expr) -> Expr:
    """Tensor cores just drop the last 13 bits of a float32."""
    nearest = Bitcast(call("add", Bitcast(value, UINT32), const(HALF_TF32_STEP, UINT32)), FLOAT32)
    return select(call("eq", value, value), nearest, const(math.nan, FLOAT32))


def copy_through_registers(nest: Nest) -> Nest:
    """A copy loads into registers where it starts, and stores them where it is waited for.

    Nothing else touches them in between, since any use of a loaded value makes the item wait for it.
    """
    held: dict[AsyncCopy, Read] = {}

    def each_element(copy: AsyncCopy, statement: Assign) -> Nest:
        return in_loops(copy.loops[:1], (When(copy.guard, in_loops(copy.loops[1:], (statement,))),))

    def expand(nest: Nest) -> Nest:
        result: list[Node] = []
        for node in nest:
            if isinstance(node, AsyncCopy):
                name, axes = (main_read(node.source) or reads(node.source)[0]).array.name, [x.axis for x in node.loops]
                array = Local(f"{name}_held", tuple(dict(axes).values()), node.source.dtype, True)
                held[node] = Read(array, positions(axes))
                result += [Declare(array), *each_element(node, Assign(array, positions(axes), node.source))]
            elif isinstance(node, Wait):
                for copy in node.copies:
                    value = swap(copy.arrival or copy.source, {copy.source: held[copy]})
                    result += each_element(copy, Assign(copy.target.array, copy.target.indices, value))
            else:
                result.append(with_bodies(node, expand))
        return tuple(result)

    return expand(nest)


def _step(address: Index, var: Var) -> int:
    """How far the first step of `var` moves the address."""
    origin = {each: ASSUMED_SIZE if each.is_size else 0 for each in address.variables}
    return abs(evaluate_index(address, origin | {var: 1}) - evaluate_index(address, origin))
