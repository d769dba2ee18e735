"""The values of NumPy's reductions and contractions, with NumPy's dtypes, in terms of the language's own reductions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tilewright.dsl.conditions import less
from tilewright.dsl.dtypes import (
    BOOL,
    FLOAT32,
    INT64,
    UINT8,
    UINT64,
    DType,
    as_dtype,
    is_float,
    working_dtype,
)
from tilewright.dsl.expr import Axis, Reducer, cast, const
from tilewright.dsl.index import product
from tilewright.dsl.nodes import Expr
from tilewright.dsl.recording import add_requirement
from tilewright.dsl.reducers import adding, greatest, least, reduce_with
from tilewright.dsl.scalars import Scalar, as_term, common_dtype, is_weak_float

Axes: TypeAlias = tuple[Axis, ...]
Total: TypeAlias = Callable[[Scalar, Axes], Scalar]


def _reduced(reducer: Callable[[DType], Reducer], term: Expr, over: Axes) -> Expr:
    return reduce_with(reducer(term.dtype), over, [term]) if over else term


def _added_up(term: Expr, over: Axes, dtype: DType) -> Expr:
    """The sum as `dtype`'s working dtype, still to be rounded or wrapped."""
    return _reduced(adding, cast(term, working_dtype(dtype)), over)


def total(term: Scalar, over: Axes, dtype: Any) -> Scalar:
    """Integers add up in 64 bits, unless `dtype` says otherwise."""
    node = as_term(term, dtype)
    usual = node.dtype if is_float(node.dtype) else UINT64 if node.dtype.kind == "u" else INT64
    result = usual if dtype is None else as_dtype(dtype)
    return Scalar(cast(_added_up(cast(node, result), over, result), result), is_weak_float(term) and dtype is None)


def mean(term: Scalar, over: Axes, dtype: Any) -> Scalar:
    node = as_term(term, dtype)
    result = as_dtype(dtype) if dtype is not None else node.dtype if is_float(node.dtype) else FLOAT32
    wide = working_dtype(result) if is_float(result) else FLOAT32
    adds_exactly = not is_float(node.dtype) and node.dtype.itemsize < INT64.itemsize
    summed = Scalar(cast(_added_up(node, over, INT64 if adds_exactly else wide), wide))
    quotient = summed / Scalar(product(axis.extent for axis in over), True)
    return Scalar(cast(quotient.node, result), is_weak_float(term) and dtype is None)


def extreme(term: Scalar, over: Axes, is_max: bool) -> Scalar:
    name, node = "max" if is_max else "min", as_term(term)
    for var, extent in over:
        add_requirement(less(0, extent), f".{name}() over the axis {var} of extent {extent} has no terms")
    found = _reduced(greatest if is_max else least, cast(node, UINT8) if node.dtype == BOOL else node, over)
    return Scalar(cast(found, node.dtype), is_weak_float(term))


def product_dtype(elements: Sequence[Scalar]) -> DType:
    """That of the product of these, in whichever order."""
    strong_first = sorted(elements, key=lambda element: element.weak)
    dtype = strong_first[0].dtype
    for element in strong_first[1:]:
        dtype = common_dtype(Scalar(const(0, dtype)), element)
    return dtype


def sum_of_products(factors: Sequence[Scalar], over: Axes, dtype: DType, is_last: bool) -> Scalar:
    """One step of a contraction whose result is `dtype`. Only the last rounds to that."""
    term = functools.reduce(operator.mul, [factor.astype(working_dtype(dtype)) for factor in factors])
    summed = _added_up(term.node, over, dtype)
    return Scalar(cast(summed, dtype) if is_last or dtype == BOOL else summed)
