"""The two products of a chain's step, on plain multiply-adds or on the target's `GroupUnit`.

The items that have the same rows divide the keys of a step for the first product, and the columns for the second.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.codegen.gpu import group_products as group
from tilewright.codegen.gpu.points import Point, at_point, count_of, counting, flat_index, points_of
from tilewright.codegen.gpu.ring import Ring
from tilewright.codegen.gpu.tensor_cores import as_stored, needs_rounding
from tilewright.codegen.gpu.tiles import Tile, copy_of, guarded_operand
from tilewright.codegen.gpu.together import BARRIER
from tilewright.codegen.nest import Assign, AsyncCopy, Declare, Nest, Settle, Update, Wait, in_loops
from tilewright.dsl.chains import ZERO as NOTHING
from tilewright.dsl.chains import Chain
from tilewright.dsl.conditions import less
from tilewright.dsl.dtypes import FLOAT32, DType
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import Read, call, const, reads, select, substitute
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import ZERO, Cond, Index, as_index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import adding
from tilewright.dsl.stages import positions
from tilewright.runtime.capabilities import Capabilities, GroupUnit
from tilewright.schedules.plan.arrays import Local, Shared
from tilewright.schedules.plan.loops import Loop

_RUN = 4  # float32 in one access to local memory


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
    items: Sequence[Loop]  # the last one tells apart the items that have the same rows
    keys: Loop  # of one step
    rows: Sequence[Loop]  # of one item
    columns: Sequence[Loop]
    own_keys: Loop  # those of `keys` whose scores the item computes
    is_key: Cond  # which of `keys` count for any row at all
    ring: Ring
    facts: Facts
    can: Capabilities

    @property
    def across(self) -> Loop:
        return self.items[-1]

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


def _padded_tile(name: str, value: Expr, lines: Sequence[Loop], along: Sequence[Loop], ring: Ring) -> Tile:
    """Lines start an odd number of runs apart, so that neighbouring ones lie in different banks."""
    pitch = (-(-count_of(along) // _RUN) | 1) * _RUN
    array = Shared(f"{name}_tile", (as_index(ring.buffers), as_index(count_of(lines) * pitch)), FLOAT32, True)
    return Tile(value, [*lines, *along], array, ring.reading, flat_index(lines) * pitch + flat_index(along))


class PlainProducts:
    """The weights change hands through local memory."""

    def __init__(self, of: Tiling) -> None:
        self._of, chain = of, of.chain
        self.key = of.own_keys.var.index * of.across.extent + of.across.var.index
        self._feature = counting("feature", -(-of.features // _RUN) * _RUN)
        lines, feature, once = [*of.rows, *of.items[:-1]], self._feature.var.index, Ring(1)
        self._queries = _padded_tile(_name(chain.query), of.operand(chain.query, feature), lines, [self._feature], once)
        self._keys = _padded_tile(_name(chain.key), of.operand(chain.key, feature), [of.keys], [self._feature], of.ring)
        columns = [*of.columns[:-1], of.across, *of.columns[-1:]]
        self._values = _padded_tile(_name(chain.value), of.value(), [of.keys], columns, of.ring)
        self._weights = _padded_tile("weights", NOTHING, lines, [of.across, of.own_keys], once)
        queries, tiles = of.copy(self._queries, ZERO), (self._queries, self._keys, self._values, self._weights)
        self.start: Nest = (*[Declare(tile.array) for tile in tiles], queries, Wait((queries,)))
        self.copies: tuple[AsyncCopy, ...] = tuple(of.copy(x, of.ring.filling) for x in (self._keys, self._values))

    def first(self, dots: Read) -> Nest:
        of, each = self._of, [*self._of.rows, self._of.own_keys]
        run, lane = counting("features", self._feature.extent.offset // _RUN, "serial"), counting("feature", _RUN)
        at = {self._feature.var: flat_index([run, lane]), of.keys.var: self.key}
        term = call("mul", at_point(self._queries.element, at), at_point(self._keys.element, at))
        return (*assign(each, dots, NOTHING), *add_up([run, lane, *each], dots, term))

    def second(self, weights: Read, totals: Read) -> Nest:
        of, shared = self._of, self._weights.element
        other = counting("other", of.across.extent.offset, "serial")
        theirs = {of.across.var: other.var.index}
        key = {of.keys.var: of.own_keys.var.index * of.across.extent + other.var.index}
        term = call("mul", at_point(shared, theirs), at_point(self._values.element, key))
        handed = assign([*of.rows, of.own_keys], shared, weights)
        return (*handed, BARRIER, *add_up([other, of.own_keys, *of.rows, *of.columns], totals, term))


class GroupProducts:
    """The queries stay in registers. So do the weights: the unit leaves totals where it takes its left operand."""

    def __init__(self, of: Tiling, unit: GroupUnit) -> None:
        self._of, self._unit, chain, dtype = of, unit, of.chain, of.chain.operand_dtype
        self._depth, across = unit.depth_bytes // dtype.itemsize, of.across.var.index
        self._rows = group.team_rows(unit, of.items, of.rows, chain.weight, chain.value)
        if count_of(of.rows) % 2 or count_of(of.columns) % 2 or of.keys.extent.offset % self._depth:
            raise ScheduleError(
                f"tensor cores need even numbers of rows and columns per item, and keys by the {self._depth}"
            )
        self.key = self._in_pairs(of.own_keys.var.index, across)
        features = -(-of.features // self._depth) * self._depth

        def key(point: Point, feature: Index) -> Expr:
            line = self._in_pairs(point[of.own_keys.var], point[of.across.var])
            return substitute(of.operand(chain.key, feature, dtype), {of.keys.var: line})

        def value(point: Point, term: Index) -> Expr:
            # Of float32, an item supplies every fourth term, so the keys that it has must be those.
            own = self._in_pairs(term // unit.item_columns, term % unit.item_columns) if dtype == FLOAT32 else term
            return substitute(of.value(dtype), point | {of.keys.var: own})

        def matrix(
            factor: Expr, element: Callable[[Point, Index], Expr], held: Sequence[Loop], depth: int
        ) -> group.Matrix:
            lines, ring = group.Lines((), [of.across], held, False), of.ring
            return group.lay_out_matrix(
                _name(factor), element, lines, depth, ring.buffers, ring.reading, of.facts, unit
            )

        self._keys = matrix(chain.key, key, [of.own_keys], features)
        self._values = matrix(chain.value, value, of.columns, of.keys.extent.offset)
        tiles = self._keys.tile, self._values.tile
        self.copies: tuple[AsyncCopy, ...] = tuple(of.copy(x, of.ring.filling, needs_rounding(x.value)) for x in tiles)
        self._own_features = own = counting("feature", features // unit.item_columns)
        feature = flat_index([own, of.across]) if dtype == FLOAT32 else self._in_pairs(own.var.index, across)
        self._queries = registers("queries", [*of.rows, own], dtype)
        loaded = assign([*of.rows, own], self._queries, of.operand(chain.query, feature, dtype))
        self.start: Nest = (*[Declare(tile.array) for tile in tiles], *declare(self._queries), *loaded)

    def _in_pairs(self, own: Index, item: Index) -> Index:
        """The items take turns, with two neighbours each."""
        return (own // 2 * self._unit.item_columns + item) * 2 + own % 2

    def _fragments(self, element: Read, own: Loop) -> Callable[[int, int], tuple[Expr, ...]]:
        rows, each = points_of(self._of.rows), self._depth // self._unit.item_columns // 2

        def fragment(pair: int, term: int) -> tuple[Expr, ...]:
            first, order = term // self._unit.item_columns, itertools.product(range(2), range(2), range(each))
            points = (rows[2 * pair + row] | {own.var: as_index(first + half * each + n)} for half, row, n in order)
            return tuple(at_point(element, point) for point in points)

        return fragment

    def first(self, dots: Read) -> Nest:
        queries = self._fragments(self._queries, self._own_features)
        products = group.multiply(self._unit, dots, self._rows, queries, self._keys, adds=False)
        return products, Settle(products.totals)

    def second(self, weights: Read, totals: Read) -> Nest:
        return (
            group.multiply(self._unit, totals, self._rows, self._fragments(weights, self._of.own_keys), self._values),
        )
