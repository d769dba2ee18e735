"""An operand's tile in local memory: how it is laid out, and how the work-group's items divide the copying."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.gpu.points import counting, flat_index
from tilewright.codegen.nest import (
    Arrive,
    Assign,
    AsyncCopy,
    Declare,
    Fetch,
    Nest,
    Node,
    Wait,
    When,
    in_loops,
    nodes,
    with_bodies,
)
from tilewright.dsl.analysis import main_read
from tilewright.dsl.conditions import TRUE, NonNegative, all_of, conjuncts, inside, less
from tilewright.dsl.dtypes import FLOAT32, UINT32
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import Bitcast, Read, Select, call, const, reads, select, substitute, substitute_cond
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import (
    ZERO,
    Cond,
    Index,
    Var,
    as_index,
    evaluate_index,
    product,
    substitute_index,
)
from tilewright.dsl.limits import MAX_UNROLLED_STATEMENTS
from tilewright.dsl.nodes import Expr
from tilewright.dsl.simplify import simplify, simplify_cond, simplify_index
from tilewright.dsl.stages import positions
from tilewright.dsl.work import ASSUMED_SIZE
from tilewright.runtime.targets import ACCESS_BYTES, Target
from tilewright.schedules.directives import Share
from tilewright.schedules.plan.arrays import Image, Local, Packed, Shared, dense_strides
from tilewright.schedules.plan.loops import Loop, Loops
from tilewright.schedules.plan.packing import guarded_reads

HALF_TF32_STEP = 1 << 12  # in the bits of a float32


@dataclass(frozen=True)
class Tile:
    """`value` at each iteration of `loops` lies in `array[slot, offset]`.

    With a `run`, items copy in the order of `loops`, so many elements at a time. Without, they follow the source.
    """

    value: Expr
    loops: Sequence[Loop]
    array: Shared
    slot: Index
    offset: Index
    run: int = 0

    @property
    def element(self) -> Read:
        return Read(self.array, (self.slot, self.offset))


def lay_out(value: Expr, share: Share, moving: Sequence[Loop], loops: Loops, slot: Index) -> Tile:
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
    shape = as_index(share.slots), as_index(size + -size % (ACCESS_BYTES // value.dtype.itemsize))
    return Tile(value, used, Shared(f"{share.tensor}_tile", shape, value.dtype, True), slot, offset)


def _offset(read: Read, facts: Facts) -> Index:
    """A loaded index counts as one that moves with the loops that choose it."""
    array = read.array
    at = [x if isinstance(x, Index) else sum((var.index for var in x.variables), ZERO) for x in read.indices]
    strides = array.strides if isinstance(array, Packed) and array.strides else dense_strides(array.shape)
    return simplify_index(sum((index * stride for index, stride in zip(at, strides, strict=True)), ZERO), facts)


def source_address(value: Expr, facts: Facts) -> Index:
    if not reads(value):
        raise ScheduleError("there is nothing to share: the loops are empty, or never reach the tensor")
    return _offset(main_read(value) or reads(value)[0], facts)


def _aligned_run(address: Index, var: Var) -> int:
    """What divides the start of each run along `var`, if that is dense; else 1."""
    others = [k for atom, k in address.terms if atom is not var]
    return math.gcd(address.offset, *others) if address.stride(var) == 1 else 1


def _following_source(tile: Tile, facts: Facts) -> tuple[Sequence[Loop], int]:
    address = source_address(tile.value, facts.over(loop.axis for loop in tile.loops))
    source = main_read(tile.value) or reads(tile.value)[0]
    order = sorted(tile.loops, key=lambda loop: -step_of(address, loop.var))
    widest = ACCESS_BYTES // min(source.dtype.itemsize, tile.value.dtype.itemsize)
    return order, math.gcd(widest, order[-1].extent.offset, _aligned_run(address, order[-1].var)) if order else 1


def copy_of(tile: Tile, items: Sequence[Loop], facts: Facts, slot: Index, rounded: bool, fetches: bool) -> AsyncCopy:
    """Each item's part of filling a slot of the tile: consecutive items take consecutive runs, so loads coalesce."""
    size, group_size = (math.prod(loop.extent.offset for loop in each) for each in (tile.loops, items))
    if not size or not group_size:
        raise ScheduleError("there is nothing to share: the loops are empty, or never reach the tensor")
    order, width = (tile.loops, tile.run) if tile.run else _following_source(tile, facts)
    turns = math.ceil(size / width / group_size)
    if turns * width > MAX_UNROLLED_STATEMENTS // 16:
        raise ScheduleError(f"each work-item would copy {turns * width} elements: use more items or a smaller tile")
    turn, lane = counting("turn", turns), counting("lane", width)
    run = flat_index([turn, *items])
    wanted, values = less(run, size // width), {}
    for loop in reversed(order):
        extent = loop.extent // width if loop is order[-1] else loop.extent
        values[loop.var], run = run % extent, run // extent
    if order:
        values[order[-1].var] = values[order[-1].var] * width + lane.var.index
    value, target = substitute(tile.value, values), Read(tile.array, (slot, substitute_index(tile.offset, values)))
    fetch = _as_fetch(value, target, lane, facts.over([turn.axis, lane.axis])) if fetches and not rounded else None
    return AsyncCopy((turn, lane), wanted, value, target, nearest_tf32(value) if rounded else None, fetch)


def _as_fetch(value: Expr, target: Read, lane: Loop, facts: Facts) -> Fetch | None:
    """If each run along `lane` is an aligned piece of one tensor, or else all zeros."""
    exists, count = TRUE, lane.extent.offset
    while isinstance(value, Select) and isinstance(value.cond, Cond) and value.otherwise is const(0, value.dtype):
        exists, value = all_of([exists, value.cond]), value.then
    if not isinstance(value, Read) or value.static is None or isinstance(value.array, Image):
        return None
    if not isinstance(value.array, Packed):
        exists = all_of([exists, inside(value.static, value.array.shape)])
    is_aligned = all(_aligned_run(_offset(read, facts), lane.var) % count == 0 for read in (value, target))
    if not is_aligned or count * value.dtype.itemsize not in (4, 8, 16):
        return None
    exists, first, last = simplify_cond(exists, facts), {lane.var: ZERO}, {lane.var: as_index(count - 1)}
    for cond in [cond for cond in conjuncts(exists) if lane.var in cond.variables]:
        is_range = isinstance(cond, NonNegative) and cond.index.stride(lane.var) is not None
        if not is_range or len({simplify_cond(substitute_cond(cond, end), facts) for end in (first, last)}) > 1:
            return None
    source, place = (
        Read(x.array, tuple(simplify(substitute(i, first), facts) for i in x.indices)) for x in (value, target)
    )
    return Fetch(source, place, count, substitute_cond(exists, first))


def nearest_tf32(value: Expr) -> Expr:
    """Tensor cores just drop the last 13 bits of a float32."""
    nearest = Bitcast(call("add", Bitcast(value, UINT32), const(HALF_TF32_STEP, UINT32)), FLOAT32)
    return select(call("eq", value, value), nearest, const(math.nan, FLOAT32))


def expand_copies(nest: Nest) -> Nest:
    """A copy that is no fetch loads into registers where it starts, and stores them where it is waited for.

    Nothing else touches them in between, since any use of a loaded value makes the item wait for it.
    """
    held: dict[AsyncCopy, Read] = {}

    def each_element(copy: AsyncCopy, statement: Assign) -> Nest:
        return in_loops(copy.loops[:1], (When(copy.guard, in_loops(copy.loops[1:], (statement,))),))

    def expand(nest: Nest) -> Nest:
        result: list[Node] = []
        for node in nest:
            if isinstance(node, AsyncCopy) and node.fetch:
                result += in_loops(node.loops[:1], (When(node.guard, (node.fetch,)),))
            elif isinstance(node, AsyncCopy):
                name, axes = (main_read(node.source) or reads(node.source)[0]).array.name, [x.axis for x in node.loops]
                array = Local(f"{name}_held", tuple(dict(axes).values()), node.source.dtype, True)
                held[node] = Read(array, positions(axes))
                result += [Declare(array), *each_element(node, Assign(array, positions(axes), node.source))]
            elif isinstance(node, Wait):
                for copy in [copy for copy in node.copies if not copy.fetch]:
                    value = swap(copy.arrival or copy.source, {copy.source: held[copy]})
                    result += each_element(copy, Assign(copy.target.array, copy.target.indices, value))
                result += [Arrive(node.pending)] if any(copy.fetch for copy in node.copies) else []
            else:
                result.append(with_bodies(node, expand))
        return tuple(result)

    return expand(nest)


def step_of(address: Index, var: Var) -> int:
    """How far the first step of `var` moves the address."""
    origin = {each: ASSUMED_SIZE if each.is_size else 0 for each in address.variables}
    return abs(evaluate_index(address, origin | {var: 1}) - evaluate_index(address, origin))


def guarded_operand(operand: Expr) -> Expr:
    """Zero where it would read outside a tensor."""
    return operand if isinstance(operand, Read) and isinstance(operand.array, Packed) else guarded_reads(operand)


def check_local_memory(nest: Nest, target: Target) -> None:
    arrays = {node.array for node in nodes(nest) if isinstance(node, Declare) and isinstance(node.array, Shared)}
    if varying := next((extent for array in arrays for extent in array.shape if extent.terms), None):
        raise ScheduleError(
            f"local memory needs a fixed size, and a tile has the extent {varying}: "
            "move that loop outside the reduction loops, or split it"
        )
    needed = sum(product(array.shape).offset * array.dtype.itemsize for array in arrays)
    if needed > target.can.local_bytes:
        raise ScheduleError(
            f"it needs {needed} bytes of local memory, and {target.name} has {target.can.local_bytes}: "
            "use smaller tiles"
        )
