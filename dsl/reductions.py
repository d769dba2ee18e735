"""The reductions of the language: each gives one value, or with `reduce` a tuple of them."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Any

from tilewright.dsl import dtypes
from tilewright.dsl.conditions import TRUE, less
from tilewright.dsl.dtypes import DType
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import (
    OPEN,
    Cast,
    Fail,
    Read,
    Reduce,
    Reducer,
    Slot,
    cast,
    const,
    constant_value,
    replace,
    walk,
)
from tilewright.dsl.extents import Extent, counter_of, extent_of, is_dependent, reaches
from tilewright.dsl.handles import as_position
from tilewright.dsl.index import product
from tilewright.dsl.language import Formula, accumulator, as_tuple, axes_of, holding, one_value
from tilewright.dsl.nodes import Expr
from tilewright.dsl.recording import add_requirement
from tilewright.dsl.reducers import adding, first_extreme, greatest, least, multiplying, only_if, reduce_with, slots
from tilewright.dsl.scalars import Scalar, as_condition, as_scalar, as_term, common_dtype, convert, is_weak_float
from tilewright.dsl.spec import as_extents
from tilewright.dsl.weak_floats import widened_term


class _Points:
    """The axes of a reduction, what `term` gives on them, and where that counts."""

    def __init__(self, term: Formula, over: Any, where: Formula | None) -> None:
        listed = over if isinstance(over, tuple | list) else [over]
        depends = any(map(is_dependent, listed))
        self.extents = list(map(extent_of, listed) if depends else map(Extent, as_extents(over)))
        self.axes = axes_of(term, [extent.largest for extent in self.extents], "r")
        at = list(map(counter_of, self.axes))
        self.term = term(*at)
        self.where = TRUE if where is None else as_condition(where(*at))
        self.may_be_empty = depends or where is not None
        for axis, extent in reversed(list(zip(self.axes, self.extents, strict=True))):
            if extent.actual is not None:
                self.where = only_if(reaches(axis, extent.actual), self.where)

    def require_terms(self, name: str) -> None:
        for var, extent in () if self.may_be_empty else self.axes:
            add_requirement(less(0, extent), f"tw.{name} over {var} of extent {extent} has no terms")

    @property
    def position(self) -> Expr:
        """The row-major number of the point, among those that there are."""
        position = as_scalar(0)
        for axis, extent in zip(self.axes, self.extents, strict=True):
            count = Scalar(axis.extent, True) if extent.actual is None else Scalar(as_position(extent.actual), True)
            position = Scalar(axis.var.index, True) + (0 if axis is self.axes[0] else position * count)
        return position.node


def _term(result: Any, dtype: Any) -> tuple[Expr, bool]:
    """A term, and whether its total is a weak float."""
    value = one_value(result)
    return as_term(value, dtype), is_weak_float(value) and dtype is None


def _total(reducer: Callable[[DType], Reducer], points: _Points, term: Expr, dtype: DType) -> Expr:
    axes, where = points.axes, points.where
    if term.dtype != dtypes.BOOL:
        return cast(reduce_with(reducer(term.dtype), axes, [term], where), dtype)
    any_true = reducer in (adding, greatest)
    extreme = (greatest if any_true else least)(dtypes.UINT8)
    start = const(not any_true, dtypes.UINT8)
    return Cast(Reduce(extreme, axes, (cast(term, start.dtype),), where, (start,)), dtype)


def _described(reduction: Callable[..., Scalar], name: str, meaning: str) -> Callable[..., Scalar]:
    reduction.__name__ = reduction.__qualname__ = name
    reduction.__doc__ = f"{meaning} `term(*r)` for every `r` below `over` where `where(*r)` holds."
    return reduction


def _accumulating(name: str, reducer: Callable[[DType], Reducer], meaning: str) -> Callable[..., Scalar]:
    def reduction(term: Formula, over: Any, *, where: Formula | None = None, dtype: Any = None) -> Scalar:
        points = _Points(term, over, where)
        node, weak = _term(points.term, dtype)
        gathered, result = accumulator(node.dtype, dtype)
        return Scalar(_total(reducer, points, widened_term(node, gathered), result), weak)

    return _described(reduction, name, meaning)


def _extreme(name: str, reducer: Callable[[DType], Reducer], meaning: str) -> Callable[..., Scalar]:
    def reduction(term: Formula, over: Any, *, where: Formula | None = None, dtype: Any = None) -> Scalar:
        points = _Points(term, over, where)
        node, weak = _term(points.term, dtype)
        points.require_terms(name)
        result = node.dtype if dtype is None else dtypes.as_dtype(dtype)
        return Scalar(_total(reducer, points, cast(node, result), result), weak)

    return _described(reduction, name, meaning)


def _position_of_extreme(name: str, reducer: Callable[[DType], Reducer], meaning: str) -> Callable[..., Scalar]:
    def reduction(term: Formula, over: Any, *, where: Formula | None = None, dtype: Any = None) -> Scalar:
        points = _Points(term, over, where)
        node, _ = _term(points.term, dtype)
        points.require_terms(name)
        count = product(extent for _, extent in points.axes if extent is not OPEN)
        result = dtypes.INT32 if dtype is None else dtypes.as_dtype(dtype)
        if not dtypes.is_integer(result):
            raise Error(f"tw.{name} gives a position, so its dtype must be an integer, not {result}")
        gathered = dtypes.INT64 if result.itemsize == 8 else dtypes.INT32
        most = builtins.min(int(dtypes.value_range(result)[1]), int(dtypes.value_range(gathered)[1])) + 1
        if gathered == dtypes.INT32:
            message = f"{count} positions do not fit {result}: pass dtype='int64' to tw.{name}"
            add_requirement(less(count, most + 1), message)
        node = cast(node, dtypes.UINT8) if node.dtype == dtypes.BOOL else node
        terms = cast(points.position, gathered), node
        found = reduce_with(first_extreme(reducer(node.dtype), gathered), points.axes, terms, points.where)
        return Scalar(cast(found, result))

    return _described(reduction, name, f"The row-major position (-1 if none) of the first NaN, or else {meaning}, of")


sum = _accumulating("sum", adding, "The sum of")
prod = _accumulating("prod", multiplying, "The product of")
max = _extreme("max", greatest, "The greatest (NaN if any is) of")
min = _extreme("min", least, "The least (NaN if any is) of")
argmax = _position_of_extreme("argmax", greatest, "first greatest")
argmin = _position_of_extreme("argmin", least, "first least")


def reduce(term: Formula, over: Any, *, combine: Formula, init: Any, where: Formula | None = None) -> Any:
    """`init` combined with `term(*r)` for every `r` below `over` where `where(*r)` holds, in any order.

    `combine(a, b)` must be associative and commutative up to rounding, with `init` as its identity. If `init` is a
    tuple, so are the terms, the two arguments of `combine` and the result.
    """
    is_tuple = isinstance(init, tuple | list)
    starts = [as_scalar(each) for each in (init if is_tuple else [init])]
    if not starts or any(constant_value(start.node) is None for start in starts):
        raise Error("the `init` of tw.reduce is the identity of `combine`: a number, or a tuple of numbers")
    if not callable(combine):
        raise Error(f"`combine` is a function of two totals, such as `lambda a, b: a + b`, not {combine!r}")
    points = _Points(term, over, where)
    values = as_tuple(points.term, init, "`term`")
    terms = [convert(value, holding(value, start)) for value, start in zip(values, starts, strict=True)]
    while True:  # a total takes the dtype that `combine` gives it
        sides = [tuple(map(Scalar, slots(joining, [each.dtype for each in terms]))) for joining in (False, True)]
        merged = as_tuple(combine(*sides) if is_tuple else combine(sides[0][0], sides[1][0]), init, "`combine`")
        wider = [cast(old, common_dtype(Scalar(old), new)) for old, new in zip(terms, merged, strict=True)]
        if wider == terms:
            break
        terms = wider
    step, parameters = _closed([convert(new, old.dtype) for old, new in zip(terms, merged, strict=True)])
    neutral = tuple(convert(start, old.dtype) for old, start in zip(terms, starts, strict=True))
    totals = reduce_with(Reducer("reduce", neutral, step, step), points.axes, terms + parameters, points.where).totals
    return tuple(map(Scalar, totals)) if is_tuple else Scalar(totals[0])


def _closed(formulas: list[Expr]) -> tuple[tuple[Expr, ...], list[Expr]]:
    """`formulas` with a slot for each value that comes from outside the reduction; and those values."""
    on_slots: set[Expr] = set()
    outside: dict[Expr, Expr] = {}
    for node in walk(*formulas):
        if isinstance(node, Slot) or not on_slots.isdisjoint(node.operands):
            on_slots.add(node)
    for node in [*[operand for user in walk(*formulas) if user in on_slots for operand in user.operands], *formulas]:
        if isinstance(node, Fail) or node in on_slots and isinstance(node, Read | Reduce):
            raise Error(
                "`combine` cannot check its totals, index with them or reduce them: carry what it needs in the tuple"
            )
        if node not in on_slots and constant_value(node) is None:
            outside.setdefault(node, Slot(True, len(formulas) + len(outside), node.dtype))
    return tuple(replace(formula, outside) for formula in formulas), list(outside)
