"""The two products of a chain's step, on plain multiply-adds or on the target's `GroupUnit`.

The items that have the same rows divide the keys of a step for the first product, and the columns for the second.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.codegen.gpu import group_products as group
from tilewright.codegen.gpu.points import Point, at_point, count_of, counting, flat_index, point_of, points_of
from tilewright.codegen.gpu.ring import Ring
from tilewright.codegen.gpu.tensor_cores import as_stored, needs_rounding
from tilewright.codegen.gpu.tiles import Tile, copy_of, guarded_operand
from tilewright.codegen.nest import Assign, AsyncCopy, Barrier, Declare, Nest, Settle, Update, Wait, in_loops
from tilewright.dsl.chains import ZERO as NOTHING
from tilewright.dsl.chains import Chain
from tilewright.dsl.conditions import less
from tilewright.dsl.dtypes import FLOAT32, DType
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import Read, call, const, reads, select, substitute
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import ZERO, Cond, Index, as_index, substitute_index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import adding
from tilewright.dsl.stages import positions
from tilewright.runtime.capabilities import Capabilities, GroupUnit
from tilewright.schedules.plan.arrays import Local, Shared
from tilewright.schedules.plan.loops import Loop

_RUN = 4  # float32 in one access to local memory
_UNROLLED_TERMS = 8


def registers(name: str, loops: Sequence[Loop], dtype: DType = FLOAT32, kind: type[Local] = Local) -> Read:
    """The element, for this iteration of `loops`, of a new array of the item's own."""
    return Read(kind(name, tuple(loop.extent for loop in loops), dtype, True), positions(loop.axis for loop in loops))


def declare(*elements: Read) -> Nest:
    return tuple(Declare(each.array) for each in elements if isinstance(each.array, Local))


def assign(loops: Sequence[Loop], element: Read, value: Expr) -> Nest:
    return in_loops(loops, (Assign(element.array, element.indices, value),))


def add_up(loops: Sequence[Loop], total: Read, term: Expr) -> Nest:
    return in_loops(loops, (Update((total.array,), total.indices, (term,), adding(FLOAT32)),))


@dataclass(frozen=True)
class Tiling:
    """A chain in terms of its stage's loops."""

    chain: Chain
    items: Sequence[Loop]
    across: Loop  # of those, the one that tells apart the items that have the same rows
    keys: Loop  # of one step
    rows: Sequence[Loop]  # of one item
    columns: Sequence[Loop]
    own_keys: Loop  # those of `keys` whose scores the item computes
    is_key: Cond  # which of `keys` count for any row at all
    ring: Ring
    facts: Facts
    can: Capabilities

    @property
    def features(self) -> int:
        return self.chain.inner.axes[0].extent.offset

    def operand(self, factor: Expr, feature: Index, dtype: DType = FLOAT32) -> Expr:
        """A factor of the first product, which is zero beyond its last feature."""
        value = substitute(guarded_operand(as_stored(factor, dtype)), {self.chain.inner.axes[0].var: feature})
        return select(less(feature, self.features), value, const(0, dtype))

    def value(self, dtype: DType = FLOAT32) -> Expr:
        return select(self.is_key, guarded_operand(as_stored(self.chain.value, dtype)), const(0, dtype))

    def copy(self, tile: Tile, slot: Index, rounded: bool = False) -> AsyncCopy:
        return copy_of(tile, self.items, self.facts, slot, rounded, self.can.async_copies)


class Products(Protocol):
    key: Index  # the iteration of `keys` that one of `own_keys` is
    start: Nest  # before the first step
    copies: tuple[AsyncCopy, ...]

    def first(self, dots: Read) -> Nest: ...

    def second(self, weights: Read, totals: Read) -> Nest:
        """Adds to `totals`."""


def _name(factor: Expr) -> str:
    return reads(factor)[0].array.name


@dataclass(frozen=True)
class _Runs:
    """The lines of a tile, of which the `items` take turns to hold a run."""

    held: Sequence[Loop]
    items: Sequence[Loop]

    @property
    def _length(self) -> int:
        return math.gcd(count_of(self.held), _RUN)

    @property
    def count(self) -> int:
        return count_of([*self.held, *self.items])

    @property
    def line(self) -> Index:
        own, length = flat_index(self.held), self._length
        return (own // length * count_of(self.items) + flat_index(self.items)) * length + own % length

    def point(self, line: Index) -> Point:
        run, length, items = line // self._length, self._length, count_of(self.items)
        return point_of(self.items, run % items) | point_of(self.held, run // items * length + line % length)


class _Table:
    """A tile with a row for each term, so that one read brings a run of lines. Registers then seldom share a bank."""

    def __init__(self, name: str, lines: _Runs, terms: int, ring: Ring) -> None:
        self._lines, self._terms, self._ring = lines, terms, ring
        self._pitch = (-(-lines.count // _RUN) | 1) * _RUN  # an odd number of runs, for the banks of local memory
        self.array = Shared(f"{name}_tile", (as_index(ring.buffers), as_index(terms * self._pitch)), FLOAT32, True)

    def at(self, term: Index) -> Read:
        return Read(self.array, (self._ring.reading, term * self._pitch + self._lines.line))

    def tile(self, element: group.Element, transposing: bool) -> Tile:
        """In `transposing`, two items read a sector of the source, and their neighbours the same of the next lines."""
        line, piece = counting("line", self._lines.count), math.gcd(self._terms, 2 * _RUN)
        terms = [counting("piece", self._terms // piece), counting("term", piece)]
        term = flat_index(terms)
        value, offset = element(self._lines.point(line.var.index), term), term * self._pitch + line.var.index
        if transposing:
            return Tile(value, [terms[0], line, terms[1]], self.array, self._ring.reading, offset, min(piece, _RUN))
        return Tile(value, [*terms, line], self.array, self._ring.reading, offset)


class PlainProducts:
    """The weights change hands through local memory."""

    def __init__(self, of: Tiling) -> None:
        self._of, chain, count = of, of.chain, of.keys.extent.offset
        rows = _Runs(of.rows, [loop for loop in of.items if loop is not of.across])
        keys, columns = _Runs([of.own_keys], [of.across]), _Runs(of.columns, [of.across])
        self.key, self._features = keys.line, -(-of.features // _RUN) * _RUN
        self._queries = _Table(_name(chain.query), rows, self._features, Ring(1))
        self._keys = _Table(_name(chain.key), keys, self._features, of.ring)
        self._values = _Table(_name(chain.value), columns, count, of.ring)
        self._weights = _Table("weights", rows, count, Ring(1))

        def query(point: Point, feature: Index) -> Expr:
            return substitute(of.operand(chain.query, feature), point)

        def key(point: Point, feature: Index) -> Expr:
            return substitute(of.operand(chain.key, feature), {of.keys.var: substitute_index(self.key, point)})

        def value(point: Point, term: Index) -> Expr:
            return substitute(of.value(), point | {of.keys.var: term})

        tiles = self._keys.tile(key, True), self._values.tile(value, False)
        self.copies: tuple[AsyncCopy, ...] = tuple(of.copy(tile, of.ring.filling) for tile in tiles)
        queries = of.copy(self._queries.tile(query, True), ZERO)
        tables = self._queries, self._keys, self._values, self._weights
        self.start: Nest = (*[Declare(table.array) for table in tables], queries, Wait((queries,)))

    def _product(self, left: _Table, right: _Table, terms: int, loops: Sequence[Loop], totals: Read) -> Nest:
        unrolled = math.gcd(terms, _UNROLLED_TERMS)
        steps = [counting("terms", terms // unrolled, "serial"), counting("term", unrolled)]
        term, along = flat_index(steps), points_of(loops)
        # To and fro, so that each multiply-add has an operand of the one before, which needs no register port.
        points = [row | x for n, row in enumerate(points_of(self._of.rows)) for x in along[:: -1 if n % 2 else 1]]
        product = call("mul", left.at(term), right.at(term))
        updates = [x for at in points for x in add_up((), at_point(totals, at), substitute(product, at))]
        return in_loops(steps, tuple(updates))

    def first(self, dots: Read) -> Nest:
        own = [self._of.own_keys]
        cleared = assign([*self._of.rows, *own], dots, NOTHING)
        return (*cleared, *self._product(self._queries, self._keys, self._features, own, dots))

    def second(self, weights: Read, totals: Read) -> Nest:
        of, warp = self._of, self._of.can.warp_size
        sharing = flat_index(of.items).coefficient(of.across.var) * of.across.extent.offset  # a span of items
        in_warp = bool(warp and sharing) and warp % sharing == 0 == count_of(of.items) % warp
        handed = assign([of.own_keys, *of.rows], self._weights.at(self.key), weights)
        product = self._product(self._weights, self._values, of.keys.extent.offset, of.columns, totals)
        return (*handed, Barrier(in_warp), *product)


class GroupProducts:
    """The weights stay in registers, since the unit leaves its totals just where it takes its left operand.

    The queries do not: NVIDIA's assembler (13.0) overwrites an operand in registers that stays the same in a loop.
    """

    def __init__(self, of: Tiling, unit: GroupUnit) -> None:
        self._of, self._unit, chain, dtype = of, unit, of.chain, of.chain.operand_dtype
        self._depth = unit.depth_bytes // dtype.itemsize
        self._rows = group.team_rows(unit, of.items, of.rows, chain.weight, chain.value)
        if count_of(of.rows) % 2 or count_of(of.columns) % 2 or of.keys.extent.offset % self._depth:
            raise ScheduleError(
                f"tensor cores need even numbers of rows and columns per item, and keys by the {self._depth}"
            )
        self.key = self._in_pairs(of.own_keys.var.index, of.across.var.index)
        features = -(-of.features // self._depth) * self._depth

        def query(point: Point, feature: Index) -> Expr:
            return substitute(of.operand(chain.query, feature, dtype), point)

        def key(point: Point, feature: Index) -> Expr:
            line = self._in_pairs(point[of.own_keys.var], point[of.across.var])
            return substitute(of.operand(chain.key, feature, dtype), {of.keys.var: line})

        def value(point: Point, term: Index) -> Expr:
            # Of float32, an item supplies every fourth term, so the keys that it has must be those.
            own = self._in_pairs(term // unit.item_columns, term % unit.item_columns) if dtype == FLOAT32 else term
            return substitute(of.value(dtype), point | {of.keys.var: own})

        def matrix(factor: Expr, element: group.Element, lines: group.Lines, depth: int, ring: Ring) -> group.Matrix:
            return group.lay_out_matrix(_name(factor), element, lines, depth, ring, of.facts, unit)

        keys, columns = (group.Lines((), [of.across], held, False) for held in ([of.own_keys], of.columns))
        self._queries = matrix(chain.query, query, self._rows, features, Ring(1))
        self._keys = matrix(chain.key, key, keys, features, of.ring)
        self._values = matrix(chain.value, value, columns, of.keys.extent.offset, of.ring)
        queries, *tiles = self._queries.tile, self._keys.tile, self._values.tile
        self.copies: tuple[AsyncCopy, ...] = tuple(of.copy(x, of.ring.filling, needs_rounding(x.value)) for x in tiles)
        first = of.copy(queries, ZERO, needs_rounding(queries.value))
        # Queries that are fetched arrive with the first keys, if those are fetched too.
        waiting = Wait((first,), pending=int(any(copy.fetch for copy in self.copies)))
        self.start: Nest = (*[Declare(tile.array) for tile in (queries, *tiles)], first, waiting)

    def _in_pairs(self, own: Index, item: Index) -> Index:
        """The items take turns, with two neighbours each."""
        return (own // 2 * self._unit.item_columns + item) * 2 + own % 2

    def first(self, dots: Read) -> Nest:
        products = group.multiply(self._unit, dots, self._rows, self._queries, self._keys, adds=False)
        return products, Settle(products.totals)

    def second(self, weights: Read, totals: Read) -> Nest:
        of, each = self._of, self._depth // self._unit.item_columns // 2
        rows = points_of(of.rows)

        def fragment(pair: int, term: int) -> tuple[Expr, ...]:
            first, order = term // self._unit.item_columns, itertools.product(range(2), range(2), range(each))
            points = (
                rows[2 * pair + row] | {of.own_keys.var: as_index(first + half * each + n)} for half, row, n in order
            )
            return tuple(at_point(weights, point) for point in points)

        products = group.multiply(self._unit, totals, self._rows, fragment, self._values)
        return products, Settle(products.totals)
