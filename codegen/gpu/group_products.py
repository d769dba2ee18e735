"""Products on the target's `GroupUnit`: the swizzled tiles that it reads, and the instructions for one step.

It leaves each item two rows by some pairs of columns of the result. Which point of the stage each row and column is,
is ours to choose: the loops decide that, and the tiles are filled to suit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.codegen.gpu.points import Point, at_point, count_of, counting, flat_index, point_of, points_of
from tilewright.codegen.gpu.ring import Ring
from tilewright.codegen.gpu.tiles import Tile, source_address, step_of
from tilewright.codegen.nest import Assign, Declare, Intrinsic, Issue, Multiply, Nest, Node, Panel, Product
from tilewright.dsl.conditions import non_negative
from tilewright.dsl.dtypes import FLOAT32
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import Read, const, select, substitute
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import ZERO, Index, IndexLike, as_index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.simplify import simplify
from tilewright.runtime.capabilities import GroupUnit
from tilewright.runtime.targets import ACCESS_BYTES
from tilewright.schedules.plan.arrays import Local, Swizzled
from tilewright.schedules.plan.loops import Loop

Element: TypeAlias = Callable[[Point, Index], Expr]  # of an operand, for a line's point and the number of a term


@dataclass(frozen=True)
class Lines:
    """The rows, or the columns, of a work-group's product, in the order in which the unit counts them."""

    teams: Sequence[Loop]  # item loops that give each four warps other lines
    items: Sequence[Loop]  # those that tell lines apart within the four
    held: Sequence[Loop]  # the lines of one item, which come in pairs
    is_rows: bool
    traded: bool = False  # columns: the unit leaves each item pairs that it has to `trade` for its own

    @property
    def per_team(self) -> int:
        return count_of([*self.items, *self.held])

    @property
    def count(self) -> int:
        return count_of(self.teams) * self.per_team

    @property
    def first(self) -> Index:
        """Of this item's team."""
        return flat_index(self.teams) * self.per_team

    def point(self, line: Index) -> Point:
        """The values of the loops for which the unit has this line."""
        if self.is_rows:
            warp, item = self.items
            own = {item.var: line % item.extent, warp.var: line // (2 * item.extent) % warp.extent}
            in_pair = line // item.extent % 2
        else:
            (item,) = self.items
            own, in_pair = {item.var: line // 2 % item.extent}, line % 2
        pair = line // (2 * count_of(self.items)) % (count_of(self.held) // 2)
        if self.traded:
            own, pair = {item.var: pair % item.extent}, pair - pair % item.extent + own[item.var]
        return own | point_of(self.held, 2 * pair + in_pair) | point_of(self.teams, line // self.per_team)


@dataclass(frozen=True)
class Matrix:
    """An operand's tile. Its rows in memory hold the terms of a line or, if `transposed`, the lines of a term."""

    tile: Tile
    lines: Lines
    depth: int
    transposed: bool
    width: int  # of those rows; longer ones are cut into blocks

    def at(self, line: IndexLike, term: IndexLike) -> Read:
        row, along = map(as_index, (term, line) if self.transposed else (line, term))
        return Read(
            self.tile.array, (self.tile.slot, along // self.width * self.block + row * self.width + along % self.width)
        )

    @property
    def block(self) -> int:
        return self.width * (self.depth if self.transposed else self.lines.count)

    def panel(self, line: int, term: int) -> Panel:
        return Panel(self.at(self.lines.first + line, term), self.block * self.transposed)


def lay_out_matrix(
    name: str,
    value: Element,
    lines: Lines,
    depth: int,
    ring: Ring,
    facts: Facts,
    unit: GroupUnit,
) -> Matrix:
    line, term = counting("line", lines.count), counting("term", depth)
    facts = facts.over([line.axis, term.axis])
    element = simplify(value(lines.point(line.var.index), term.var.index), facts)
    address, size = source_address(element, facts), element.dtype.itemsize
    may_transpose = element.dtype != FLOAT32 and (lines.is_rows or lines.per_team * size % unit.depth_bytes == 0)
    transposed = may_transpose and address.stride(line.var) == 1 != address.stride(term.var)
    along = (unit.rows if lines.is_rows else lines.per_team) if transposed else depth
    row_bytes = math.gcd(along * size, unit.widest_row_bytes)
    array = Swizzled(
        f"{name}_tile", (as_index(ring.buffers), as_index(lines.count * depth)), element.dtype, True, row_bytes
    )
    run = ACCESS_BYTES // size
    matrix = Matrix(Tile(element, (), array, ring.reading, ZERO, run), lines, depth, transposed, row_bytes // size)
    offset = matrix.at(line.var.index, term.var.index).indices[1]
    assert isinstance(offset, Index)
    tile = replace(matrix.tile, loops=(term, line) if transposed else (line, term), offset=offset)
    if not transposed and step_of(address, line.var) < step_of(address, term.var):
        # Neighbouring items then load neighbouring lines, and each still stores a whole piece.
        piece, inside = counting("piece", depth // run), counting("in_piece", run)
        moved = {term.var: piece.var.index * run + inside.var.index}
        offset = substitute(offset, moved)
        assert isinstance(offset, Index)
        tile = replace(tile, value=substitute(element, moved), loops=(piece, line, inside), offset=offset)
    return replace(matrix, tile=tile)


def team_rows(unit: GroupUnit, items: Sequence[Loop], held: Sequence[Loop], moving: Expr, other: Expr) -> Lines:
    """The rows, which `moving` differs between and `other` does not."""
    shape = [unit.warps, unit.item_rows, unit.item_columns]
    if [loop.extent.offset for loop in items[-3:]] != shape or any(x.var in other.variables for x in items[-3:-1]):
        raise ScheduleError(
            f"{unit.warps} warps multiply together if the last three work-item loops have {unit.warps} blocks of rows, "
            f"{unit.item_rows} rows and {unit.item_columns} columns"
        )
    return Lines([loop for loop in items[:-3] if loop.var in moving.variables], items[-3:-1], held, True)


def multiply(
    unit: GroupUnit,
    total: Read,
    rows: Lines,
    left: Matrix | Callable[[int, int], tuple[Expr, ...]],
    right: Matrix,
    adds: bool = True,
) -> Multiply:
    """`total` moves with the held loops of both sides. A function gives the fragment for a pair of rows and a term."""
    if right.lines.per_team > unit.most_columns:
        raise ScheduleError(f"{unit.warps} warps multiply at most {unit.most_columns} columns together")
    products = []
    for term in range(0, right.depth, unit.depth_bytes // right.tile.array.dtype.itemsize):
        for pair, totals in enumerate(totals_by_pair(total, rows, right.lines)):
            first = left.panel(pair * unit.rows, term) if isinstance(left, Matrix) else left(pair, term)
            products.append(Product(totals, first, right.panel(0, term), adds or term > 0))
    return Multiply(tuple(products))


def totals_by_pair(total: Read, rows: Lines, columns: Lines) -> list[tuple[Read, ...]]:
    """For each pair of rows, the item's totals in the unit's order."""
    down, across = points_of(rows.held), points_of(columns.held)
    return [
        tuple(
            at_point(total, row | column)
            for left in range(0, len(across), 2)
            for row in down[top : top + 2]
            for column in across[left : left + 2]
        )
        for top in range(0, len(down), 2)
    ]


def trade(total: Read, rows: Lines, columns: Lines) -> Nest:
    """In each run of as many pairs of columns as there are items in a row, pair p of item c becomes pair c of item p.

    That gives an item a run of neighbours to store, where the unit can only give it every fourth pair.
    """
    (item,), pairs = columns.items, count_of(columns.held) // 2
    lines = list(itertools.product(points_of(rows.held), range(2)))
    nest: list[Node] = []
    for bit in (1 << n for n in range(item.extent.offset.bit_length() - 1)):
        is_upper = non_negative(item.var.index // bit % 2 - 1)
        for (row, side), pair in itertools.product(lines, [pair for pair in range(pairs) if not pair & bit]):
            lower, upper = (
                at_point(total, row | point_of(columns.held, 2 * each + side)) for each in (pair, pair + bit)
            )
            got = Read(array := Local("traded", (), FLOAT32, True), ())
            swap = Issue((got,), ((select(is_upper, lower, upper),), (const(bit, FLOAT32),)))
            nest += [Declare(array), Intrinsic("exchange", (swap,))]
            nest += [
                Assign(x.array, x.indices, select(is_upper, *sides))
                for x, sides in ((lower, (got, lower)), (upper, (upper, got)))
            ]
    return tuple(nest)


def loaded_fragments(unit: GroupUnit, matrix: Matrix, column: Loop) -> Callable[[int, int], tuple[Expr, ...]]:
    """Of a float32 left operand, which gets rounded on its way through the registers."""
    warp, item = matrix.lines.items

    def fragment(pair: int, term: int) -> tuple[Expr, ...]:
        top = matrix.lines.first + pair * unit.rows + warp.var.index * 2 * unit.item_rows + item.var.index
        terms = (term + column.var.index + half * unit.item_columns for half in range(2))
        return tuple(matrix.at(top + half * unit.item_rows, each) for each in terms for half in range(2))

    return fragment
