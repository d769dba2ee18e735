"""The reducers that the language and the compiler use, and what can be done with any reducer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache

from tilewright.dsl.conditions import FALSE, TRUE
from tilewright.dsl.dtypes import UINT32, UINT64, DType, is_float, value_range
from tilewright.dsl.expr import Axis, Call, Reduce, Reducer, Slot, call, can_fail, cast, const, replace, select, walk
from tilewright.dsl.nodes import Expr


def slots(joining: bool, dtypes: Sequence[DType], first: int = 0) -> tuple[Expr, ...]:
    return tuple(Slot(joining, position, dtype) for position, dtype in enumerate(dtypes, first))


def _by_operation(name: str, op: str, neutral: float, dtype: DType, ordered: bool = False) -> Reducer:
    step = (call(op, Slot(False, 0, dtype), Slot(True, 0, dtype)),)
    return Reducer(name, (const(neutral, dtype),), step, None if ordered else step)


@cache
def adding(dtype: DType) -> Reducer:
    return _by_operation("sum", "add", 0, dtype)


@cache
def multiplying(dtype: DType) -> Reducer:
    """The order of a float product decides whether it overflows before it meets a 0."""
    return _by_operation("prod", "mul", 1, dtype, is_float(dtype))


@cache
def greatest(dtype: DType) -> Reducer:
    return _by_operation("max", "maximum", value_range(dtype)[0], dtype)


@cache
def least(dtype: DType) -> Reducer:
    return _by_operation("min", "minimum", value_range(dtype)[1], dtype)


@cache
def last(*dtypes: DType) -> Reducer:
    return Reducer("last", tuple(const(0, dtype) for dtype in dtypes), slots(True, dtypes), None)


@cache
def first_extreme(extreme: Reducer, label: DType) -> Reducer:
    """Over pairs of a label and a value: the pair with the first NaN, or else the first value that `extreme` picks.

    A label is never negative, and the total's is -1 if there is no term.
    """
    dtype = extreme.init[0].dtype
    (kept, best), (offered, value) = (slots(joining, (label, dtype)) for joining in (False, True))
    better = call("lt", best, value) if extreme is greatest(dtype) else call("lt", value, best)
    if is_float(dtype):
        better = call("or", better, call("and", call("ne", value, value), call("eq", best, best)))
    better = call("or", better, call("lt", kept, const(0, label)))
    step = select(better, offered, kept), select(better, value, best)
    return Reducer(f"arg{extreme.name}", (const(-1, label), *extreme.init), step, None)


@cache
def lowest_extreme(extreme: Reducer, label: DType) -> Reducer:
    """`first_extreme` for terms in any order: as labels rise with the terms, the lower one breaks a tie."""
    dtype = extreme.init[0].dtype
    (kept, best), (offered, value) = (slots(joining, (label, dtype)) for joining in (False, True))

    def matches(one: Expr, other: Expr) -> Expr:
        reaches = call("le", other, one) if extreme is greatest(dtype) else call("le", one, other)
        return call("or", reaches, call("ne", one, one)) if is_float(dtype) else reaches

    unsigned = UINT32 if label.itemsize <= 4 else UINT64  # in which -1, for no term, is the highest
    earlier = call("lt", cast(offered, unsigned), cast(kept, unsigned))
    better = call("and", matches(value, best), call("or", call("not", matches(best, value)), earlier))
    step = select(better, offered, kept), select(better, value, best)
    return Reducer(f"arg{extreme.name}", (const(-1, label), *extreme.init), step, step)


def extreme_of(reducer: Reducer) -> Reducer | None:
    """What picks the value, if `reducer` is a `first_extreme` or a `lowest_extreme`."""
    label, dtype = reducer.init[0].dtype, reducer.init[-1].dtype
    for extreme in (greatest(dtype), least(dtype)):
        if reducer in (first_extreme(extreme, label), lowest_extreme(extreme, label)):
            return extreme
    return None


def side_by_side(reducers: Sequence[Reducer]) -> Reducer:
    """All of `reducers` in one pass. None of them has parameters."""
    init: list[Expr] = []
    step: list[Expr] = []
    merge: list[Expr] = []
    for reducer in reducers:
        dtypes = [value.dtype for value in reducer.init]
        moved = slots(False, dtypes, len(init)), slots(True, dtypes, len(init))
        step += combine(reducer.step, *moved)
        merge += combine(reducer.merge or (), *moved)
        init += reducer.init
    return Reducer("reduce", tuple(init), tuple(step), tuple(merge) if len(merge) == len(step) else None)


def merging(reducer: Reducer) -> Reducer:
    """The reducer whose terms are totals of `reducer`."""
    assert reducer.merge is not None
    return Reducer(reducer.name, reducer.init, reducer.merge, reducer.merge)


@lru_cache(maxsize=256)
def reads_totals(reducer: Reducer) -> bool:
    return any(isinstance(node, Slot) and not node.joining for node in walk(*reducer.step))


def float_sums(reducer: Reducer) -> list[int]:
    """The positions of the totals that only add up floats."""
    return [at for at, value in enumerate(reducer.init) if is_float(value.dtype) and reducer.operation(at) == "add"]


def accumulates_rounding(reducer: Reducer) -> bool:
    """Whether each step adds its own rounding error to a total, which merging shorter runs would lessen."""
    return any(
        isinstance(node, Call) and node.op in ("add", "sub") and is_float(node.dtype)
        for node in walk(*reducer.merge or ())
    )


def compensated(reducer: Reducer) -> Reducer:
    """`reducer` with one more total for each float sum: what rounding has added to that sum (Kahan's summation).

    The error of a sum is then two roundings, however long it is. Its terms are those of `reducer`.
    """
    init, step = list(reducer.init), list(reducer.step)
    for position in float_sums(reducer):
        dtype = init[position].dtype
        total, zero = Slot(False, position, dtype), const(0, dtype)
        term = call("sub", Slot(True, position, dtype), Slot(False, len(init), dtype))
        step[position] = call("add", total, term)
        excess = call("sub", call("sub", step[position], total), term)
        init.append(zero)
        step.append(select(call("eq", call("sub", excess, excess), zero), excess, zero))  # an infinity stays one
    return Reducer(reducer.name, tuple(init), tuple(step), reducer.merge)


def slot_values(totals: Sequence[Expr], terms: Sequence[Expr]) -> dict[Expr, Expr]:
    sides = (False, totals), (True, terms)
    return {Slot(joining, at, value.dtype): value for joining, values in sides for at, value in enumerate(values)}


def combine(formulas: Sequence[Expr], totals: Sequence[Expr], terms: Sequence[Expr]) -> tuple[Expr, ...]:
    """A reducer's `step` or `merge` of these values."""
    values = slot_values(totals, terms)
    return tuple(replace(formula, values) for formula in formulas)


def reduce_with(reducer: Reducer, axes: Sequence[Axis], terms: Sequence[Expr], where: Expr = TRUE) -> Reduce:
    return Reduce(reducer, tuple(axes), tuple(terms), where, reducer.init)


def only_if(first: Expr, second: Expr) -> Expr:
    """Both conditions, of which the second is checked only where the first holds."""
    return select(first, second, FALSE) if can_fail(second) else call("and", first, second)


def restrict(reduction: Reduce, cond: Expr) -> Reduce:
    """The reduction with only the terms where `cond` holds."""
    return reduction.having(where=only_if(cond, reduction.where))


def taken_apart(reduction: Reduce) -> list[Reduce] | None:
    """A reduction for each total, if each is one operation on its own term."""
    reducer, found = reduction.reducer, []
    for position, (term, start) in enumerate(zip(reduction.terms, reduction.init, strict=False)):
        operation = reducer.operation(position)
        if operation is None:
            return None
        step = (call(operation, Slot(False, 0, start.dtype), Slot(True, 0, start.dtype)),)
        alone = Reducer(reducer.name, (reducer.init[position],), step, reducer.merge and step)
        found.append(Reduce(alone, reduction.axes, (term,), reduction.where, (start,)))
    return found
