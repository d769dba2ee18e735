"""Vector loads and stores for any pattern of lanes: dense if possible, else shuffled from or into dense runs.

A load is masked by its own bounds wherever those cannot be proved, so memory safety never rests on guards around it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tilewright.codegen import ir
from tilewright.codegen.lower.indices import (
    Lanes,
    Speller,
    constant_vector,
    known_multiple,
    lanewise,
    logic,
    spread,
)
from tilewright.codegen.lower.shuffles import Lane, pick, pick_together
from tilewright.codegen.lower.storage import Storage
from tilewright.dsl.conditions import FALSE, TRUE, all_of, comparisons, conjuncts, inside, non_negative, within
from tilewright.dsl.dtypes import BOOL, INT32, INT64, DType
from tilewright.dsl.expr import cast, const
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import ZERO, Cond, Index, Max, Min, Mod, Var, as_index, factors_of, substitute_index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.simplify import simplify_cond, simplify_index
from tilewright.runtime.capabilities import Capabilities
from tilewright.runtime.targets import CACHE_LINE

# By a row's start, which may be known only at run time, and then by displacement: a value and its mask.
_Rows: TypeAlias = dict[Index, dict[int, tuple[Lane, Lane]]]


@dataclass
class _Waiting:
    """Lanes of sparse stores, held back in case the next stores fill the gaps between them."""

    storage: Storage
    base: Index
    facts: Facts
    rows: _Rows = field(default_factory=dict)


def _lane(value: Expr, lane: int) -> Lane:
    return value, lane if value.lanes > 1 else 0


class Accesses:
    """Appends to one straight run of statements."""

    def __init__(self, speller: Speller, can: Capabilities) -> None:
        self.speller, self.can = speller, can
        self.statements: list[ir.Statement] = []
        self.masks: dict[Expr, Expr] = {}  # of loads, whose other lanes are zero
        self._loaded: dict[ir.Buffer, dict[tuple[ir.Address, int, Expr], ir.Temp]] = {}
        self._waiting: _Waiting | None = None
        self._hints: set[ir.Prefetch] = set()
        self._checked: set[Expr] = set()

    def add(self, statement: ir.Statement) -> None:
        """Append a statement that may touch any memory."""
        self.flush()
        self._loaded.clear()
        self.statements.append(statement)

    def finish(self) -> ir.Block:
        self.flush()
        return tuple(self.statements)

    def _width(self, storage: Storage) -> int:
        return self.can.access_bytes // storage.buffer.dtype.itemsize

    def address(self, storage: Storage, base: Index, displacement: int, facts: Facts) -> ir.Address:
        dtype = self.speller.dtype_for(base + displacement, facts)
        start = self.speller.index(base - base.offset, facts, dtype=dtype)
        return ir.Address(storage.buffer, start, base.offset + displacement, known_multiple(base, displacement))

    def _addresses(self, storage: Storage, offset: Index, facts: Facts, lanes: Lanes) -> ir.Address:
        """One for each lane, even where they all agree: a single address would stand for a dense run."""
        return ir.Address(storage.buffer, ir.splat(self.speller.index(offset, facts, lanes), lanes.count))

    def load_at(self, address: ir.Address, lanes: int, mask: Expr) -> Expr:
        if self._waiting and self._waiting.storage.buffer is address.buffer:
            self.flush()
        known = self._loaded.setdefault(address.buffer, {})
        key = replace(address, multiple=1), lanes, mask
        if key not in known:
            known[key] = self.speller.temp(address.buffer.name, address.buffer.dtype, lanes)
            self.statements.append(ir.Load(known[key], address, None if mask is TRUE else mask))
            self.masks[known[key]] = mask
        return known[key]

    def _store(self, address: ir.Address, value: Expr, mask: Expr) -> None:
        if mask is not TRUE and self._is_in_registers(address, value.lanes):  # a blend keeps it there
            value, mask = ir.choose(mask, value, self.load_at(address, value.lanes, TRUE)), TRUE
        self._loaded.pop(address.buffer, None)
        self.statements.append(ir.Store(address, value, None if mask is TRUE else mask))

    def _is_in_registers(self, address: ir.Address, lanes: int) -> bool:
        start = (
            ir.constant_lanes(address.base) if address.buffer.memory == "private" and address.base.lanes == 1 else None
        )
        return start is not None and 0 <= start[0] + address.displacement <= address.buffer.size.offset - lanes

    def load(self, storage: Storage, at: Sequence[Index], facts: Facts, lanes: Lanes) -> Expr:
        """Lanes that lie outside have unspecified values."""
        bounds = TRUE if storage.covers_loops else simplify_cond(inside(at, storage.shape), facts)
        offset = _offset(storage, at, facts)
        base, table = spread(offset, lanes)
        mask = self.speller.condition(bounds, facts, lanes)
        if mask is FALSE:
            return const(0, storage.buffer.dtype)
        if table is None:
            return (
                self._load_clamped(storage, at, facts, lanes)
                or self._load_by_rows(storage, at, offset, facts, lanes)
                or self.load_scattered(self._addresses(storage, offset, facts, lanes), mask)
            )
        if len(set(table)) == 1 and mask.lanes == 1:
            return self.load_at(self.address(storage, base, table[0], facts), 1, mask)
        if any(spread(part.index, lanes).table is None for part in comparisons(bounds)) and storage.dense:
            bounds = simplify_cond(within(offset - storage.start, storage.buffer.size), facts)  # cheaper, and as safe
            mask = self.speller.condition(bounds, facts, lanes)
        if _is_dense(table) and lanes.count <= self._width(storage):
            return self.load_at(self.address(storage, base, table[0], facts), lanes.count, mask)
        return self._load_windows(storage, base, table, bounds, facts, lanes) or self.load_scattered(
            self._addresses(storage, offset, facts, lanes), mask
        )

    def _load_clamped(self, storage: Storage, at: Sequence[Index], facts: Facts, lanes: Lanes) -> Expr | None:
        """x[min(i, n)] is x[i] in some lanes and x[n] in the others, and neither needs a gather."""
        for dim, index in enumerate(at):
            for atom, k in index.terms:
                varying = [part for part in atom.parts if not part.variables.isdisjoint(lanes.tables)]
                if isinstance(atom, Min | Max) and len(varying) == 1:
                    checked = replace(storage, covers_loops=False)
                    sides = [[*at[:dim], index + (part - atom.index) * k, *at[dim + 1 :]] for part in atom.parts]
                    takes_left = non_negative((atom.right - atom.left) * (1 if isinstance(atom, Min) else -1))
                    test = self.speller.condition(simplify_cond(takes_left, facts), facts, lanes)
                    return ir.choose(test, *[self.load(checked, side, facts, lanes) for side in sides])
        return None

    def _load_by_rows(
        self, storage: Storage, at: Sequence[Index], offset: Index, facts: Facts, lanes: Lanes
    ) -> Expr | None:
        """Lanes that lie in a few rows, whose distance is known only at run time, are loaded row by row."""
        rows = _rows(offset, lanes)
        if len(rows) > max(lanes.count // (3 if self.can.gathers or self.can.work_groups else 2), 1):
            return None
        found: dict[int, Lane] = {}
        for fixed, members in rows:
            value = self.load(storage, [substitute_index(index, fixed) for index in at], facts, lanes.pick(members))
            found |= {lane: _lane(value, position) for position, lane in enumerate(members)}
        return pick([found[lane] for lane in range(lanes.count)])

    def _load_windows(
        self, storage: Storage, base: Index, table: tuple[int, ...], bounds: Cond, facts: Facts, lanes: Lanes
    ) -> Expr | None:
        """Load the dense windows that hold the lanes, and shuffle; None where a gather is needed or quicker."""
        tests = {part: self.speller.condition(part, facts, lanes) for part in conjuncts(bounds)}
        changing = all_of(part for part, test in tests.items() if test.lanes > 1 and not isinstance(test, ir.Vector))
        uniform = self.speller.condition(all_of(part for part, test in tests.items() if test.lanes == 1), facts, lanes)
        fixed = [ir.constant_lanes(test) or [] for test in tests.values() if isinstance(test, ir.Vector)]
        active = [lane for lane in range(lanes.count) if all(test[lane] for test in fixed)]
        owner = {table[lane]: lane for lane in active}
        if not active:
            return const(0, storage.buffer.dtype)
        for part in comparisons(changing):  # a window's mask needs lanes that share an element to share their bounds
            limits = spread(part.index, lanes).table
            if limits is None or any(limits[lane] != limits[owner[table[lane]]] for lane in active):
                return None
        windows = self._windows(storage, base, sorted(owner), changing is TRUE, facts)
        gathers = self.can.gathers and storage.buffer.dtype.itemsize >= 4
        if len(windows) > 8 and gathers and not storage.buffer.may_be_registers:
            return None
        found: dict[int, Lane] = {}
        for window in windows:
            mask = uniform
            if changing is not TRUE:
                stand_in = next(owner[offset] for offset in window if offset in owner)
                owners = lanes.pick([owner.get(offset, stand_in) for offset in window])
                needed = constant_vector([offset in owner for offset in window], BOOL)
                mask = logic("and", logic("and", mask, needed), self.speller.condition(changing, facts, owners))
            value = self.load_at(self.address(storage, base, window.start, facts), len(window), mask)
            found |= {offset: (value, lane) for lane, offset in enumerate(window)}
        return pick([found[table[lane]] if lane in active else None for lane in range(lanes.count)])

    def _windows(self, storage: Storage, base: Index, offsets: list[int], unmasked: bool, facts: Facts) -> list[range]:
        """Memory between two elements of an array is safe to read, so windows may hold more than is needed."""
        width, first, last = self._width(storage), offsets[0], offsets[-1]
        windows: list[range] = []
        while offsets:
            held = [offset for offset in offsets if offset < offsets[0] + width]
            if not self.can.wide_windows:
                held = [offset for lane, offset in enumerate(held) if offset == held[0] + lane]
            offsets = offsets[len(held) :]
            start, stop = held[0], held[-1] + 1
            length = 1 << (stop - start - 1).bit_length()
            if self.can.wide_windows and not storage.buffer.may_be_registers:
                room = storage.buffer.size - (base + start + length)
                if not unmasked or start + length - 1 <= last or storage.dense and facts.non_negative(room):
                    stop = start + length
                elif stop - length >= first:
                    start = stop - length
            windows.append(range(start, stop))
        return windows

    def prefetch(self, storage: Storage, at: Sequence[Index], facts: Facts, lanes: Lanes) -> None:
        """One hint for each cache line."""
        base, table = spread(_offset(storage, at, facts), lanes)
        per_line = CACHE_LINE // storage.buffer.dtype.itemsize
        for line in sorted({(base.offset + lane) // per_line for lane in table or ()}):
            hint = ir.Prefetch(self.address(storage, base - base.offset, line * per_line, facts))
            if hint not in self._hints:
                self._hints.add(hint)
                self.statements.append(hint)

    def scattered_address(
        self, storage: Storage, at: Sequence[Expr], facts: Facts, lanes: Lanes, dtype: DType | None = None
    ) -> ir.Address:
        """For a position of which some indices, already loop IR values, were loaded."""
        shared = [i if isinstance(i, Index) and i.variables.isdisjoint(lanes.tables) else ZERO for i in at]
        origin = _offset(storage, shared, facts) if lanes.count > 1 and not self.can.work_groups else ZERO
        known = _offset(storage, [index if isinstance(index, Index) else ZERO for index in at], facts) - origin
        is_small = facts.interval(storage.buffer.size)[1] < 2**31 or self.speller.fits(storage.buffer.size, facts)
        dtype = dtype or (INT32 if storage.dense and is_small else INT64)
        offset = cast(self.speller.index(known, facts, lanes), dtype)
        for index, stride in zip(at, storage.strides, strict=True):
            if not isinstance(index, Index):
                step = cast(self.speller.index(stride, facts), dtype)
                offset = lanewise("add", offset, lanewise("mul", cast(index, dtype), step))
        return ir.Address(storage.buffer, offset, origin=None if origin is ZERO else self.speller.index(origin, facts))

    def load_scattered(self, address: ir.Address, mask: Expr) -> Expr:
        count = max(address.base.lanes, mask.lanes)
        return self.load_at(replace(address, base=ir.splat(address.base, count)), count, mask)

    def store_scattered(self, address: ir.Address, value: Expr, mask: Expr) -> None:
        self.flush()
        count = max(address.base.lanes, mask.lanes, value.lanes)
        self._store(replace(address, base=ir.splat(address.base, count)), ir.splat(value, count), mask)

    def check(self, check: ir.Check) -> None:
        """A second test of one condition could never be the first to fail."""
        if check.failed not in self._checked:
            self._checked.add(check.failed)
            self.statements.append(check)

    def store(self, storage: Storage, at: Sequence[Index], value: Expr, mask: Expr, facts: Facts, lanes: Lanes) -> None:
        offset = _offset(storage, at, facts)
        base, table = spread(offset, lanes)
        if table is None:
            if not self._store_by_rows(storage, at, value, mask, facts, lanes):
                self.store_scattered(self._addresses(storage, offset, facts, lanes), value, mask)
            return
        known = ir.constant_lanes(mask) if isinstance(mask, ir.Vector) else None
        placed = {base.offset + table[lane]: lane for lane in range(lanes.count) if known is None or known[lane]}
        # Lanes meet where tails overlap or overshoot. Which of them count is known only at run time: store them all.
        if known is None and mask.lanes > 1 and len(placed) < lanes.count:
            for part in (sorted(set(range(lanes.count)) - set(placed.values())), list(placed.values())):
                some = [pick([_lane(whole, lane) for lane in part]) for whole in (value, mask)]
                self.store(storage, at, some[0], some[1], facts, lanes.pick(part))
            return
        known_mask = TRUE if known else mask
        elements = {
            displacement: (_lane(value, lane), _lane(known_mask, lane)) for displacement, lane in placed.items()
        }
        if not self._joins(storage, base - base.offset, {ZERO: elements}) and _is_dense(table):
            self.flush()
            self._store(self.address(storage, base, table[0], facts), ir.splat(value, lanes.count), mask)
            return
        held = self._hold(storage, base - base.offset, facts, {ZERO: elements})[ZERO]
        if not held or max(held) - min(held) + 1 == len(held):
            self.flush()

    def _store_by_rows(
        self, storage: Storage, at: Sequence[Index], value: Expr, mask: Expr, facts: Facts, lanes: Lanes
    ) -> bool:
        """Each lane in a row of its own, as in a transposition of symbolic size. Later stores may extend the rows."""
        moving = [index for index in at if not index.variables.isdisjoint(lanes.tables)]
        if self.can.work_groups or mask.lanes > 1 or len(moving) > 1 or len(lanes.tables) > 1:
            return False
        ((var, table),) = lanes.tables.items()
        offset = _offset(storage, at, facts)
        if not moving[0].stride(var) or len(set(table)) < lanes.count or not _is_linear(offset, var):
            return False
        start = substitute_index(offset, {var: ZERO})
        rows = {
            substitute_index(offset, {var: as_index(row)}) - start: {start.offset: (_lane(value, lane), (mask, 0))}
            for lane, row in enumerate(table)
        }
        held = self._hold(storage, start - start.offset, facts, rows)
        if all(len(elements) >= self._width(storage) for elements in held.values()):
            self.flush()
        return True

    def _joins(self, storage: Storage, base: Index, rows: _Rows) -> bool:
        waiting = self._waiting
        if waiting is None or waiting.storage is not storage or waiting.base is not base:
            return False
        return waiting.rows.keys() == rows.keys() and all(
            waiting.rows[row].keys().isdisjoint(rows[row]) for row in rows
        )

    def _hold(self, storage: Storage, base: Index, facts: Facts, rows: _Rows) -> _Rows:
        """Returns all that is now waiting."""
        if not self._joins(storage, base, rows):
            self.flush()
        self._waiting = self._waiting or _Waiting(storage, base, facts)
        self._loaded.pop(storage.buffer, None)
        for row, elements in rows.items():
            self._waiting.rows.setdefault(row, {}).update(elements)
        return self._waiting.rows

    def _pieces(self, storage: Storage, offsets: list[int]) -> Iterator[range]:
        while offsets:
            held = [offset for offset in offsets[: self._width(storage)] if offset < offsets[0] + self._width(storage)]
            run = [offset for lane, offset in enumerate(held) if offset == held[0] + lane]
            if not self.can.gapped_stores or len(run) > 3 or len(held) < 4 or storage.buffer.may_be_registers:
                held = run
            offsets = offsets[len(held) :]
            yield range(held[0], held[-1] + 1)

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            return
        storage, rows = waiting.storage, waiting.rows
        pieces = [(row, piece) for row in rows for piece in self._pieces(storage, sorted(rows[row]))]
        contents = [[rows[row].get(offset) for offset in piece] for row, piece in pieces]
        values = pick_together([[element and element[0] for element in elements] for elements in contents])
        for (row, piece), elements, value in zip(pieces, contents, values, strict=True):
            masks = [element[1] if element else (FALSE, 0) for element in elements]
            fixed = all(mask in (TRUE, FALSE) for mask, _ in masks)
            mask = constant_vector([mask is TRUE for mask, _ in masks], BOOL) if fixed else pick(masks)
            self._store(self.address(storage, waiting.base + row, piece.start, waiting.facts), value, mask)


def _is_linear(offset: Index, var: Var) -> bool:
    """Whether each step of `var` adds the same amount, which may be symbolic."""
    moving = [factors_of(atom) for atom, _ in offset.terms if var in atom.variables]
    return all([factor for factor in factors if var in factor.variables] == [var] for factors in moving)


def _offset(storage: Storage, at: Sequence[Index], facts: Facts) -> Index:
    """Right wherever `at` lies inside. No extent is zero then, so the divisions of fused loops cancel."""
    offset = simplify_index(storage.offset(at), facts)
    divisors = {atom.right for atom in offset.atoms() if isinstance(atom, Mod) and atom.right.terms}
    filled = all_of(non_negative(extent - 1) for extent in storage.shape if simplify_index(extent, facts) in divisors)
    return simplify_index(offset, facts.assume(filled))


def _rows(offset: Index, lanes: Lanes) -> list[tuple[dict[Var, Index], list[int]]]:
    """The lanes in groups within which `offset` moves by known steps, each with the counters that set it apart."""
    mixed = [atom for atom, _ in offset.terms if not atom.variables <= lanes.tables.keys()]
    deciding = [var for var in lanes.tables if any(var in atom.variables for atom in mixed)]
    rows: dict[tuple[int, ...], list[int]] = {}
    for lane in range(lanes.count):
        rows.setdefault(tuple(lanes.tables[var][lane] for var in deciding), []).append(lane)
    return [(dict(zip(deciding, map(as_index, row), strict=True)), members) for row, members in rows.items()]


def _is_dense(table: Sequence[int]) -> bool:
    return all(offset == table[0] + lane for lane, offset in enumerate(table))
