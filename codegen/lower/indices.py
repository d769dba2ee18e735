"""Index arithmetic and conditions as loop IR values, for one lane or several."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import NamedTuple

from tilewright.codegen import ir
from tilewright.codegen.lower.reach import Reach
from tilewright.dsl.conditions import FALSE, TRUE, AllOf, Comparison, IsZero, Junction, NonNegative
from tilewright.dsl.dtypes import BOOL, INT32, INT64, UINT32, UINT64, DType
from tilewright.dsl.expr import Call, cast, const
from tilewright.dsl.facts import INF, Facts
from tilewright.dsl.index import Atom, Choice, Cond, Div, Index, Max, Min, Mod, Product, Var, evaluate_index
from tilewright.dsl.nodes import Expr

_NARROW = 2**30  # leaves room to add a lane's offset in 32 bits


@dataclass(frozen=True, eq=False)
class Lanes:
    """The value of each vector loop's counter in each lane."""

    count: int
    tables: Mapping[Var, tuple[int, ...]]

    def pick(self, lanes: Sequence[int]) -> Lanes:
        return Lanes(len(lanes), {var: tuple(table[lane] for lane in lanes) for var, table in self.tables.items()})


ONE_LANE = Lanes(1, {})


class Spread(NamedTuple):
    """An index as `base + table[lane]`; `table` is None if the lanes differ by amounts known only at run time."""

    base: Index
    table: tuple[int, ...] | None


def spread(index: Index, lanes: Lanes) -> Spread:
    if index.variables.isdisjoint(lanes.tables):
        return Spread(index, (0,) * lanes.count)
    varying = Index(tuple(term for term in index.terms if not term[0].variables.isdisjoint(lanes.tables)), 0)
    if not varying.variables <= lanes.tables.keys():
        return Spread(index - varying, None)
    return Spread(index - varying, _table(varying, tuple(lanes.tables.items())))


@lru_cache(maxsize=1024)
def _table(index: Index, tables: tuple[tuple[Var, tuple[int, ...]], ...]) -> tuple[int, ...]:
    counters, columns = zip(*tables, strict=True)
    return tuple(evaluate_index(index, dict(zip(counters, row, strict=True))) for row in zip(*columns, strict=True))


def constant_vector(values: Sequence[int], dtype: DType) -> Expr:
    return _constant_vector(tuple(values), dtype)


@lru_cache(maxsize=1024)
def _constant_vector(values: tuple[int, ...], dtype: DType) -> Expr:
    return const(values[0], dtype) if len(set(values)) == 1 else ir.Vector(tuple(const(v, dtype) for v in values))


def lanewise(op: str, *args: Expr) -> Expr:
    """A `Call` whose scalar operands are broadcast to match the others."""
    lanes = max(arg.lanes for arg in args)
    return Call(op, tuple(ir.splat(arg, lanes) for arg in args))


def logic(op: str, left: Expr, right: Expr) -> Expr:
    """ "and" or "or", folded where an operand is known."""
    for one, other in ((left, right), (right, left)):
        if one in (TRUE, FALSE):
            return other if (one is TRUE) == (op == "and") else one
    known = [ir.constant_lanes(side) for side in (left, right) if isinstance(side, ir.Vector)]
    if len(known) == 2 and known[0] and known[1]:
        return constant_vector([a and b if op == "and" else a or b for a, b in zip(*known, strict=True)], BOOL)
    return left if left is right else lanewise(op, left, right)


class Speller:
    """Knows the value of each size and loop counter. With `narrow`, scalars use 32 bits wherever bounds allow.

    With a `reach`, they also do where that only takes small enough sizes.
    """

    def __init__(self, narrow: bool) -> None:
        self.narrow = narrow
        self.reach: Reach | None = None
        self._values: dict[Var, Expr] = {}
        self._depths: dict[Var, int] = {}
        self._serials = itertools.count()

    def temp(self, name: str, dtype: DType, lanes: int = 1) -> ir.Temp:
        return ir.Temp(name, next(self._serials), dtype, lanes)

    def define(self, var: Var, dtype: DType = INT64) -> ir.Temp:
        temp = self._values[var] = self.temp(var.name, dtype)
        self._depths[var] = temp.serial
        return temp

    @contextmanager
    def rebound(self, var: Var, value: Expr) -> Iterator[None]:
        """Give a counter another value for a while."""
        earlier = self._values.get(var, value)
        self._values[var], self._depths[var] = value, next(self._serials)
        yield
        self._values[var] = earlier

    def dtype_for(self, index: Index, facts: Facts, vector: bool = False) -> DType:
        return INT32 if (self.narrow or vector) and self.fits(index, facts) else INT64

    def fits(self, index: Index, facts: Facts) -> bool:
        return _is_small(index, facts) or self.reach is not None and self.reach.admits(index, facts)

    def index(self, index: Index, facts: Facts, lanes: Lanes = ONE_LANE, dtype: DType | None = None) -> Expr:
        """Outer loops' terms are added first, so that partial sums can leave inner loops."""
        base, table = spread(index, lanes)
        dtype = dtype or self.dtype_for(index, facts, base is not index)
        exact = dtype == INT32 or all(abs(k) < 2**40 for _, k in index.terms)
        add, mul = ("offset_add", "offset_mul") if exact else ("add", "mul")

        def term(atom: Atom, k: int) -> Expr:
            value = cast(self._atom(atom, facts, lanes), dtype)
            return value if k == 1 else lanewise(mul, value, const(k, dtype))

        ordered = sorted(base.terms, key=lambda each: max(self._depths[var] for var in each[0].variables))
        parts = [term(atom, k) for atom, k in ordered]
        if table is None:
            parts += [const(base.offset, dtype)] * (base.offset != 0) + [term(*each) for each in (index - base).terms]
        elif any(table) or base.offset or not parts:
            parts.append(constant_vector([base.offset + offset for offset in table], dtype))
        return reduce(lambda total, part: lanewise(add, total, part), parts)

    def _atom(self, atom: Atom, facts: Facts, lanes: Lanes) -> Expr:
        if isinstance(atom, Var):
            return constant_vector(lanes.tables[atom], INT32) if atom in lanes.tables else self._values[atom]
        dtype = self.dtype_for(atom.index, facts, not atom.variables.isdisjoint(lanes.tables))
        if isinstance(atom, Div | Mod):
            return self._divide(atom, facts, lanes, dtype)
        parts = [self.index(part, facts, lanes, dtype) for part in atom.parts]
        if isinstance(atom, Choice):
            return ir.choose(lanewise("le", const(0, dtype), parts[0]), parts[1], parts[2])
        op = {Min: "min", Max: "max", Product: "mul"}[type(atom)]
        return reduce(lambda left, right: lanewise(op, left, right), parts)

    def _divide(self, atom: Div | Mod, facts: Facts, lanes: Lanes, dtype: DType) -> Expr:
        value, divisor = (self.index(part, facts, lanes, dtype) for part in atom.parts)
        by, is_div = atom.right.constant, isinstance(atom, Div)
        if by is not None and by & (by - 1) == 0:
            return lanewise("shr" if is_div else "and", value, const(by.bit_length() - 1 if is_div else by - 1, dtype))
        if not (facts.non_negative(atom.left) and facts.non_negative(atom.right - 1)):
            return lanewise("floordiv" if is_div else "mod", value, divisor)
        unsigned = UINT32 if dtype == INT32 else UINT64
        return cast(lanewise("quot" if is_div else "rem", cast(value, unsigned), cast(divisor, unsigned)), dtype)

    def condition(self, cond: Cond, facts: Facts, lanes: Lanes = ONE_LANE) -> Expr:
        if isinstance(cond, Junction):
            op, start = ("and", TRUE) if isinstance(cond, AllOf) else ("or", FALSE)
            parts = sorted((self.condition(part, facts, lanes) for part in cond.parts), key=lambda part: part.lanes)
            return reduce(lambda left, right: logic(op, left, right), parts, start)  # type: ignore[arg-type,return-value]
        assert isinstance(cond, Comparison)
        op = "le" if isinstance(cond, NonNegative) else "eq" if isinstance(cond, IsZero) else "ne"
        base, table = spread(cond.index, lanes)
        if table is not None and not base.terms:
            truth = {"le": int.__ge__, "eq": int.__eq__, "ne": int.__ne__}[op]
            return constant_vector([truth(base.offset + offset, 0) for offset in table], BOOL)
        if table is None or max(map(abs, table)) >= _NARROW // 2:
            value = self.index(cond.index, facts, lanes)
            return lanewise(op, const(0, value.dtype), value)
        if op == "le" and base is not cond.index:
            if facts.non_negative(base + min(table)):
                return TRUE
            if facts.non_negative(-base - max(table) - 1):
                return FALSE
        if len(set(table)) == 1:
            value = self.index(base - base.offset, facts, dtype=self.dtype_for(base + table[0], facts))
            return lanewise(op, const(-base.offset - table[0], value.dtype), value)
        value = self.index(base, facts)
        if not self.fits(base, facts):
            value = ir.apply("max", ir.apply("min", value, _NARROW), -_NARROW)
        return lanewise(op, constant_vector([-offset for offset in table], INT32), cast(value, INT32))


def _is_small(index: Index, facts: Facts) -> bool:
    """Whether the index, its parts and every partial sum fit in 32 bits."""
    reach: float = abs(index.offset)
    for atom, k in index.terms:
        reach += abs(k) * max(1, *map(abs, facts.interval(atom.index)))
        if reach == INF or not all(_is_small(part, facts) for part in atom.parts):
            return False
    return reach < 2 * _NARROW - 1


def known_multiple(base: Index, displacement: int) -> int:
    return math.gcd(64, base.offset + displacement, *[k for _, k in base.terms])
