"""Evaluate expressions with NumPy on a block of points at once: each axis is a dimension that broadcasts."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright.dsl.analysis import summed_factors
from tilewright.dsl.conditions import TRUE, AllOf, IsZero, Junction, NonNegative, NonZero
from tilewright.dsl.dtypes import FLOAT32, DType, float_limits, is_float
from tilewright.dsl.expr import (
    OPEN,
    Array,
    Axis,
    Below,
    Bitcast,
    Call,
    Cast,
    Const,
    Fail,
    Part,
    Read,
    Reduce,
    Select,
)
from tilewright.dsl.extents import longest_run
from tilewright.dsl.index import Atom, Choice, Cond, Div, Index, Max, Min, Mod, Var, as_index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import adding, extreme_of, last, slots, taken_apart
from tilewright.dsl.reference_scalars import (
    Data,
    Value,
    call_value,
    cast_value,
    either_fault,
    error_of,
    operate,
    pick,
    rounding,
    select_value,
    unbounded_where,
    wide,
)

BLOCK = 1 << 18  # elements in one temporary: small enough for the cache, large enough to hide Python
_FIRST_RUN = 1 << 10  # along an open axis, whose limit may be far beyond what its reads allow
_FACTOR_BLOCK = 1 << 21  # matrix products gain from longer rows
_TF32_EPS = 2.0**-9  # two operands, each cut to ten bits
# With precision="fast", a sum may be off by this many eps of the largest values near it: 2e-5 in float32.
_FAST_EPS = 167
_ON_INDICES: dict[type, np.ufunc] = {Div: np.floor_divide, Mod: np.remainder, Min: np.minimum, Max: np.maximum}


@dataclass
class Run:
    """What all the blocks of one evaluation share."""

    bounded: bool = False  # whether to follow rounding errors
    tf32: bool = False
    fast: bool = False
    largest: dict[Expr, float] = field(default_factory=dict)  # with `fast`, of each sum or any product of its factors
    arrays: dict[Array, Value] = field(default_factory=dict)  # dense
    failures: list[str] = field(default_factory=list)  # fault n is failures[n - 1]
    plans: dict[tuple[Expr, ...], list[tuple[Expr, list[Expr]]]] = field(default_factory=dict)


class Sum(NamedTuple):
    """A sum in progress, unrounded. With errors followed, `magnitude` adds up the sizes of its finite terms."""

    value: Value
    magnitude: Data


def _children(node: Expr) -> tuple[Expr, ...]:
    return () if isinstance(node, Reduce | Part) else node.operands


def _plan(roots: tuple[Expr, ...]) -> list[tuple[Expr, list[Expr]]]:
    """The nodes outside reductions, operands first, each with the operands that nothing needs after it."""
    order: dict[Expr, list[Expr]] = {}
    pending = list(roots)
    while pending:
        missing = [child for child in _children(pending[-1]) if child not in order]
        if missing:
            pending += missing
        else:
            order.setdefault(pending.pop(), [])
    for child, last_user in {child: node for node in order for child in _children(node)}.items():
        if child not in roots:
            order[last_user].append(child)
    return list(order.items())


def _corners(ranges: Sequence[range]) -> Iterator[tuple[int, ...]]:
    """As `itertools.product`, which would first list a range that a failed check is going to cut short."""
    if not ranges:
        return iter([()])
    return ((*rest, last) for rest in _corners(ranges[:-1]) for last in ranges[-1])


def _int64(number: int) -> Data:
    return np.int64((number + 2**63) % 2**64 - 2**63)


def flat_offsets(positions: Sequence[Data], shape: Sequence[int]) -> Data:
    """Where the nearest element inside a dense array lies."""
    parts = [np.clip(at, 0, shape[d] - 1) * math.prod(shape[d + 1 :]) for d, at in enumerate(positions)]
    return functools.reduce(np.add, sorted(parts, key=np.size), np.int64(0))


def round_total(total: Sum, dtype: DType, count: int, tf32: bool) -> Value:
    data, error = np.asarray(total.value.data).astype(dtype), total.value.error
    if total.magnitude is not None:
        # Errors of either sign grow as the root of the count. A bound for the worst case would hide a lost term.
        own = rounding(total.magnitude, dtype, 4 + math.sqrt(count))
        own = own + total.magnitude * (_TF32_EPS * (tf32 and dtype == FLOAT32))
        inherited = error_of(total.value)
        doubt = np.isinf(inherited) | (total.magnitude + own > float_limits(dtype).max)
        error = unbounded_where(doubt, np.where(np.isfinite(data), own + inherited, 0))
    return Value(data, error, total.value.fault)


class Block:
    """A box of points. The axes entered last are the leading dimensions, so outer values broadcast as they are."""

    def __init__(self, run: Run, values: Mapping[Var, Data], rank: int = 0) -> None:
        self.run, self.values, self.rank = run, values, rank
        self.spans: tuple[slice, ...] = ()  # of the axes entered last
        self.lengths: tuple[int, ...] = ()
        self._tuples: dict[Reduce, list[Value]] = {}  # so that the parts of a reduction share its evaluation

    def extent(self, extent: Index) -> int:
        return max(int(self.index(extent)), 0)

    def split(
        self, axes: Sequence[Axis], groups: Iterable[Iterable[Var]], ordered: bool = False, limit: int = BLOCK
    ) -> Iterator[Block]:
        """Cover `axes` with blocks in which no group of variables has more than `limit` points, if that can be done.

        With `ordered`, the blocks and the points in them come in row-major order.
        """
        extents = [self.extent(axis.extent) for axis in axes]
        if 0 in extents:
            return
        steps = {axis.var: extent for axis, extent in zip(axes, extents, strict=True)}
        for group in map(set, groups):
            while math.prod(steps[v] if v in steps else np.size(self.values[v]) for v in group) > limit:
                divisible = [var for var in steps if var in group and steps[var] > 1]
                if not divisible:
                    break
                var = divisible[0] if ordered else max(divisible, key=steps.__getitem__)
                steps[var] = (steps[var] + 1) // 2
        rank = self.rank + len(axes)
        for starts in _corners(list(map(range, [0] * len(axes), extents, steps.values()))):
            spans = tuple(
                slice(a, min(a + step, n)) for a, step, n in zip(starts, steps.values(), extents, strict=True)
            )
            values = dict(self.values)
            for d, (var, span) in enumerate(zip(steps, spans, strict=True)):
                values[var] = np.arange(span.start, span.stop, dtype=np.int64).reshape(-1, *[1] * (rank - d - 1))
            inner = Block(self.run, values, rank)
            inner.spans, inner.lengths = spans, tuple(span.stop - span.start for span in spans)
            yield inner

    def index(self, index: Index) -> Data:
        terms = sorted((self._atom(atom) * _int64(k) for atom, k in index.terms), key=np.size)
        return functools.reduce(np.add, terms, _int64(index.offset))

    def _atom(self, atom: Atom) -> Data:
        if isinstance(atom, Var):
            return self.values[atom]
        parts = [self.index(part) for part in atom.parts]
        if isinstance(atom, Choice):
            return np.where(parts[0] >= 0, parts[1], parts[2])
        return functools.reduce(_ON_INDICES.get(type(atom), np.multiply), parts)

    def holds(self, cond: Cond) -> Data:
        match cond:
            case NonNegative(index):
                return self.index(index) >= 0
            case IsZero(index):
                return self.index(index) == 0
            case NonZero(index):
                return self.index(index) != 0
        assert isinstance(cond, Junction)
        every = isinstance(cond, AllOf)
        parts = sorted(map(self.holds, cond.parts), key=np.size)
        return functools.reduce(np.logical_and if every else np.logical_or, parts, np.bool_(every))

    def evaluate(self, *roots: Expr, given: Mapping[Expr, Value] | None = None) -> list[Value]:
        if roots not in self.run.plans:
            self.run.plans[roots] = _plan(roots)
        known: dict[Expr, Value] = {}
        for node, finished in self.run.plans[roots]:
            if given and node in given:
                known[node] = given[node]
            else:
                known[node] = self._node(node, [known[child] for child in _children(node)])
            for child in finished:
                del known[child]
        return [known[root] for root in roots]

    def _node(self, node: Expr, args: list[Value]) -> Value:
        match node:
            case Index():
                return Value(self.index(node))
            case Cond():
                return Value(self.holds(node))
            case Const():
                return Value(np.frombuffer(node.data, node.dtype).reshape(()))
            case Read():
                return self._read(node.array, args)
            case Call():
                return call_value(node.op, args, self.run.bounded)
            case Cast():
                return cast_value(args[0], node.dtype)
            case Bitcast():
                return Value(args[0].data.view(node.dtype), unbounded_where(args[0].error, None), args[0].fault)
            case Select():
                return select_value(*args)
            case Below():
                return call_value("lt", args, False)
            case Fail():
                if node.message not in self.run.failures:
                    self.run.failures.append(node.message)
                return Value(np.zeros((), node.dtype), None, np.int32(self.run.failures.index(node.message) + 1))
            case Part(reduction, position):
                return self._totals(reduction)[position]
        assert isinstance(node, Reduce), node
        return self._totals(node)[0]

    def _totals(self, node: Reduce) -> list[Value]:
        if len(node.init) == 1:
            return self._reduce(node)
        if node not in self._tuples:
            totals = self._reduce(node)
            fault = either_fault(*[total.fault for total in totals])  # one loop gives them all, used or not
            self._tuples[node] = [total._replace(fault=fault) for total in totals]
        return self._tuples[node]

    def _reduce(self, node: Reduce) -> list[Value]:
        reducer = node.reducer
        if any(extent is OPEN for _, extent in node.axes):
            return self._reduce_open(node)
        if len(node.init) > 1 and (parts := taken_apart(node)):
            return [self._reduce(part)[0] for part in parts]
        operation = reducer.operation() if len(node.terms) == 1 else None
        if operation == "add":
            count = math.prod(self.extent(axis.extent) for axis in node.axes)
            total = self.add_up(node.axes, node.terms[0], node.where, node.init[0])
            return [round_total(total, node.dtype, count, self.run.tf32)]
        if operation == "mul":
            return [self._multiply(node)]
        if operation in ("maximum", "minimum") or reducer is last(node.dtype):
            return self._choose(node, operation)[:1]
        if extreme := extreme_of(reducer):
            return self._choose(node, extreme.operation())
        return self._fold_in_pairs(node)

    def _reduce_open(self, node: Reduce) -> list[Value]:
        """Ever further along an open axis, until each point has reached its limit or has failed a check."""
        at = next(at for at, axis in enumerate(node.axes) if axis.extent is OPEN)
        var, before, after = node.axes[at].var, node.axes[:at], node.axes[at + 1 :]
        (limit,) = self.evaluate(longest_run(var, node.where, before + after)[0])
        most = _FIRST_RUN
        while True:
            length = as_index(int(np.max(np.minimum(limit.data, most), initial=0)))
            totals = self._reduce(node.having(axes=(*before, Axis(var, length), *after)))
            fault = either_fault(limit.fault, *[total.fault for total in totals])
            if not np.any((limit.data > most) & (True if fault is None else fault == 0)):
                return [Value(data, unbounded_where(limit.error, error), fault) for data, error, _ in totals]
            most *= 16

    def _fold_in_pairs(self, node: Reduce) -> list[Value]:
        """Any reducer that can merge. Terms that do not count are passed over, rather than taken for its `init`."""
        count, merge = len(node.init), node.reducer.merge
        assert merge is not None
        totals, parameters = self.evaluate(*node.init), self.evaluate(*node.parameters)
        dtypes = [term.dtype for term in node.terms]
        places = slots(False, dtypes[:count]) + slots(True, dtypes)
        fault, doubt, length = either_fault(*[value.fault for value in totals]), None, 0

        def merged(first: Sequence[Value], second: Sequence[Value], has_first: Data, has_second: Data) -> list[Value]:
            both = self.evaluate(*merge, given=dict(zip(places, [*first, *second, *parameters], strict=True)))
            return [
                select_value(Value(has_second), select_value(Value(has_first), joined, b), a)
                for joined, a, b in zip(both, first, second, strict=True)
            ]

        for inner in self._whole(node, ordered=True):
            where, *terms = inner.evaluate(node.where, *node.terms[:count])
            refused = either_fault(*[value.fault for value in terms + parameters])
            faults = either_fault(where.fault, pick(where.data, refused, None))
            fault = either_fault(fault, inner._fold(np.maximum, faults))
            doubt = either_fault(doubt, inner._fold(np.maximum, where.error))
            counted, *parts = inner._rows(where.data, *[part for term in terms + parameters for part in term[:2]])
            rows = [Value(*parts[at : at + 2]) for at in range(0, 2 * count, 2)]
            length += len(counted)
            while len(counted) > 1:
                even = np.arange(0, len(counted), 2)
                odd = np.minimum(even + 1, len(counted) - 1)
                has_odd = counted[odd] & (odd > even).reshape(-1, *[1] * (counted.ndim - 1))
                rows = merged(_taken(rows, even), _taken(rows, odd), counted[even], has_odd)
                counted = counted[even] | has_odd
            totals = merged(totals, _taken(rows, 0), np.True_, counted[0])
        # A kernel may merge in a chain, where errors of either sign grow as the root of its length.
        errors = [None if total.error is None else total.error * (1 + math.sqrt(length)) for total in totals]
        pairs = zip(totals, errors, strict=True)
        return [Value(total.data, unbounded_where(doubt, error), fault) for total, error in pairs]

    def _read(self, array: Array, at: list[Value]) -> Value:
        """A read outside gives some other element: only a branch that is not taken can hold one."""
        data, error, _ = self.run.arrays[array]
        fault = either_fault(*[position.fault for position in at])
        if not data.size:
            return Value(np.zeros((), array.dtype), None, fault)
        offsets = flat_offsets([position.data for position in at], data.shape)
        error = None if error is None else error.take(offsets)
        for position in at:
            error = unbounded_where(position.error, error)
        return Value(data.take(offsets), error, fault)

    def _rows(self, *parts: Data) -> list[Data]:
        """Each part at full size, with the axes entered last merged into its first dimension."""
        outer = self.rank - len(self.lengths)
        shape = np.broadcast_shapes((*self.lengths, *[1] * outer), *[np.shape(part) for part in parts])
        rows = (math.prod(self.lengths), *shape[len(self.lengths) :])
        return [None if part is None else np.broadcast_to(part, shape).reshape(rows) for part in parts]

    def _fold(self, how: np.ufunc, part: Data) -> Data:
        return None if part is None else how.reduce(self._rows(part)[0], axis=0, dtype=np.asarray(part).dtype)

    def _counted(self, where: Value, term: Value, absent: Data) -> Value:
        """`term`, with `absent` in place of the terms that do not count."""
        if where.error is None and where.fault is None and np.all(where.data):
            return term
        return select_value(where, term, Value(np.asarray(absent, term.data.dtype)))

    def _whole(self, node: Reduce, ordered: bool = False) -> Iterator[Block]:
        return self.split(node.axes, [node.variables.union(axis.var for axis in node.axes)], ordered)

    def add_up(self, axes: Sequence[Axis], term: Expr, where: Expr, init: Expr) -> Sum:
        """Floats are multiplied and added in float64; integers wrap."""
        floats = is_float(term.dtype)
        followed = floats and self.run.bounded
        data, error, fault = self.evaluate(init)[0]
        data = wide(data) if floats else data
        magnitude = np.nan_to_num(np.abs(data), posinf=0) if followed else None
        for part in self._partial_sums(axes, term, where):
            data, fault = np.add(data, part.value.data), either_fault(fault, part.value.fault)
            error = error if part.value.error is None else part.value.error + (0 if error is None else error)
            magnitude = magnitude + part.magnitude if followed else None
        if followed and self.run.fast and axes and term.dtype.itemsize >= 4:
            spread = _FAST_EPS * float(float_limits(term.dtype).eps) * self._largest(term, data)
            error = np.full(np.shape(data), spread) + (0 if error is None else error)
        return Sum(Value(data, error, fault), magnitude)

    def _largest(self, term: Expr, *factors: Data) -> float:
        """So far, in any block, since a tile may straddle blocks. An infinity or a NaN may spread over its tile."""
        size = math.prod(float(np.abs(wide(factor)).max(initial=0)) for factor in factors)
        self.run.largest[term] = max(self.run.largest.get(term, 0), size if math.isfinite(size) else math.inf)
        return self.run.largest[term]

    def _partial_sums(self, axes: Sequence[Axis], term: Expr, where: Expr) -> Iterator[Sum]:
        own = {axis.var for axis in axes}
        factors = summed_factors(adding(term.dtype), term) or (term,)
        if not (len(factors) == 2 and own and isinstance(where, Cond)):
            yield from self._plain_sums(axes, factors, where)
            return
        left, right = sorted(factors, key=lambda factor: len(where.variables - factor.variables))
        for inner in self.split(axes, [own | left.variables | where.variables, own | right.variables],
                                limit=_FACTOR_BLOCK):  # fmt: skip
            a, b, counted = inner.evaluate(left, right, where)
            if self.run.fast:
                self._largest(term, a.data, b.data)
            product = inner._contract(inner._counted(counted, a, 0), b)
            if product is not None:
                yield product
                continue
            for piece in inner._pieces(axes, own | term.variables | where.variables, self):
                yield piece._plain_sum(factors, where)

    def _pieces(self, axes: Sequence[Axis], group: set[Var], outer: Block) -> Iterator[Block]:
        """This block, which `outer` split off, in smaller ones."""
        shorter = [Axis(axis.var, Index((), n)) for axis, n in zip(axes, self.lengths, strict=True)]
        for piece in outer.split(shorter, [group]):
            moved = {axis.var: piece.values[axis.var] + s.start for axis, s in zip(axes, self.spans, strict=True)}
            piece.values = {**piece.values, **moved}
            yield piece

    def _plain_sums(self, axes: Sequence[Axis], factors: Sequence[Expr], where: Expr) -> Iterator[Sum]:
        group = where.variables.union([axis.var for axis in axes], *[factor.variables for factor in factors])
        return (inner._plain_sum(factors, where) for inner in self.split(axes, [group]))

    def _plain_sum(self, factors: Sequence[Expr], where: Expr) -> Sum:
        counted, *values = self.evaluate(where, *factors)
        floats = is_float(factors[0].dtype)
        values = [value._replace(data=wide(value.data)) if floats else value for value in values]
        term = self._counted(counted, call_value("mul", values, False) if len(values) == 2 else values[0], 0)
        sizes = np.nan_to_num(np.abs(term.data), posinf=0) if floats and self.run.bounded else None
        value = Value(self._fold(np.add, term.data), self._fold(np.add, term.error), self._fold(np.maximum, term.fault))
        return Sum(value, self._fold(np.add, sizes))

    def _contract(self, a: Value, b: Value) -> Sum | None:
        """The sum of `a * b` as a matrix product, or None if that could give another answer."""
        parts = [part for value in (a, b) for part in value[:2] if part is not None]
        if a.fault is not None or b.fault is not None or not all(np.isfinite(part).all() for part in parts):
            return None
        left, right = wide(a.data), wide(b.data)
        floats = is_float(a.data.dtype)
        if not floats and np.abs(left).max() * np.abs(right).max() * math.prod(self.lengths) >= 2**53:
            return None
        data = self._dot(left, right)
        errors = [self._dot(np.abs(left) + error_of(a), b.error)] if b.error is not None else []
        errors += [self._dot(a.error, np.abs(right))] if a.error is not None else []
        magnitude = self._dot(np.abs(left), np.abs(right)) if floats and self.run.bounded else None
        data = data if floats else data.astype(np.int64).astype(a.data.dtype)
        return Sum(Value(data, sum(errors) if errors else None), magnitude)

    def _dot(self, left: Data, right: Data) -> Data:
        a, b = self._rows(wide(left))[0], self._rows(wide(right))[0]
        shape = np.broadcast_shapes(a.shape[1:], b.shape[1:])
        dims = range(1, a.ndim)
        batch = [d for d in dims if a.shape[d] == b.shape[d]]
        of_a, of_b = [d for d in dims if a.shape[d] > b.shape[d]], [d for d in dims if a.shape[d] < b.shape[d]]
        count = math.prod(a.shape[d] for d in batch)
        a = a.transpose(*batch, *of_b, 0, *of_a).reshape(count, len(a), -1)
        b = b.transpose(*batch, *of_a, 0, *of_b).reshape(count, len(b), -1)
        order = batch + of_a + of_b
        return np.matmul(a.swapaxes(1, 2), b).reshape([shape[d - 1] for d in order]).transpose(np.argsort(order))

    def _multiply(self, node: Reduce) -> Value:
        """Term by term in the dtype itself, so that it overflows and underflows where the definition does."""
        floats = is_float(node.dtype)
        data, error, fault = self.evaluate(*node.init)[0]
        upper, count = np.abs(wide(data)), 0
        for inner in self._whole(node, node.reducer.is_ordered):
            where, term = inner.evaluate(node.where, node.terms[-1])
            term = inner._counted(where, term, 1)
            terms, so_far = inner._rows(term.data, data)
            data = np.multiply.accumulate(np.concatenate([so_far[:1], terms]), dtype=node.dtype)[-1]
            fault, count = either_fault(fault, inner._fold(np.maximum, term.fault)), count + math.prod(inner.lengths)
            if floats and self.run.bounded:
                upper = upper * inner._fold(np.multiply, np.abs(wide(term.data)) + error_of(term))
            else:
                error = unbounded_where(inner._fold(np.maximum, term.error), error)
        result = np.asarray(data).astype(node.dtype)
        if floats and self.run.bounded:
            error = np.nan_to_num(np.abs(upper - np.abs(data)) + rounding(upper, node.dtype, count), posinf=np.inf)
        return Value(result, error, fault)

    def _choose(self, node: Reduce, op: str | None) -> list[Value]:
        """The reductions that pick one term, by `op` or else the last: its label if it has one, and its value."""
        labelled = len(node.terms) > 1
        result, error, fault = self.evaluate(node.init[0])[0]
        best, found = self.evaluate(node.init[-1])[0].data, np.bool_(not labelled)
        for inner in self._whole(node, ordered=True):
            where, term, label = inner.evaluate(node.where, node.terms[-1], node.terms[0] if labelled else TRUE)
            faults = either_fault(where.fault, pick(where.data, either_fault(term.fault, label.fault), None))
            errors = unbounded_where(where.error, pick(where.data, term.error, None))
            fault = either_fault(fault, inner._fold(np.maximum, faults))
            error = either_fault(error, inner._fold(np.maximum, errors))
            counted, terms, labels = inner._rows(where.data, term.data, label.data)
            position = _winner(counted, terms, op)[None]
            winner, any_counted = np.take_along_axis(terms, position, 0)[0], counted.any(axis=0)
            beaten = True if op is None else (operate(op, best, winner) != best) & (best == best) | ~found
            best, found = np.where(any_counted & beaten, winner, best), found | any_counted
            result = (
                np.where(any_counted & beaten, np.take_along_axis(labels, position, 0)[0], result) if labelled else best
            )
        doubt = unbounded_where(self._has_rival(node, best, error), None) if labelled and error is not None else error
        return [Value(result, doubt, fault), Value(best, error, fault)]

    def _has_rival(self, node: Reduce, best: Data, error: Data) -> Data:
        """Whether rounding could let another term win."""
        close = np.int64(0)
        for inner in self._whole(node):
            where, term = inner.evaluate(node.where, node.terms[-1])
            near = where.data & (np.abs(wide(term.data) - best) <= 2 * error)
            close = close + inner._fold(np.add, near.astype(np.int64))
        return (error > 0) & (close > 1) | np.isinf(error)


def _taken(values: Sequence[Value], rows: Data) -> list[Value]:
    return [Value(data[rows], None if error is None else error[rows]) for data, error, _ in values]


def _winner(counted: Data, terms: Data, op: str | None) -> Data:
    """The row of the first counted extreme (a NaN beats all) or, without `op`, of the last counted term."""
    if op is None:
        return np.asarray(len(counted) - 1 - counted[::-1].argmax(axis=0))
    filler = np.take_along_axis(terms, np.asarray(counted.argmax(axis=0))[None], 0)
    extreme = getattr(np, op).reduce(np.where(counted, terms, filler), axis=0)
    return np.asarray((counted & ((terms == extreme) | (terms != terms))).argmax(axis=0))
