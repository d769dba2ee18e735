"""The constructs that declare stages: compute, scatter, the reductions, and conditions on sizes."""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dsl import dtypes
from tilewright.dsl.conditions import TRUE, is_zero, less
from tilewright.dsl.dtypes import DType
from tilewright.dsl.errors import Error, suggest
from tilewright.dsl.expr import (
    Axis,
    Cast,
    Fail,
    Read,
    Reduce,
    Reducer,
    cast,
    const,
    row_major,
    select,
    walk,
)
from tilewright.dsl.handles import (
    Tensor,
    array_of,
    as_position,
    axis_values,
    compute_stage,
    elementwise,
    in_range,
    make_axes,
    size_value,
)
from tilewright.dsl.index import ONE, Cond, product
from tilewright.dsl.nodes import Expr
from tilewright.dsl.recording import add_requirement, recording
from tilewright.dsl.reducers import adding, first_extreme, greatest, last, least, multiplying, reduce_with
from tilewright.dsl.scalars import Scalar, as_condition, as_scalar, as_term, common_dtype, convert, is_weak_float
from tilewright.dsl.spec import as_extent, as_extents
from tilewright.dsl.tensors import Scattered
from tilewright.dsl.weak_floats import widened_term

Formula = Callable[..., Any]
_COMBINE = {"add": adding, "max": greatest, "min": least, "set": last}


def size(value: Any) -> Any:
    """A size to compute with: a number stays one, and a string becomes the size of that name, given at call time."""
    return size_value(as_extent(value))


def require(condition: Any, message: str = "") -> None:
    """Refuse sizes that do not meet `condition`: when compiling or, if it has symbolic sizes, on each call."""
    cond = as_condition(condition)
    if not isinstance(cond, Cond) or not all(var.is_size for var in cond.variables):
        raise Error("tw.require takes a condition on sizes and attributes; check elements with tw.checked")
    add_requirement(cond, str(message) or "a tw.require of the op does not hold")


def _axes_of(function: Formula, sizes: Any, prefix: str) -> tuple[Axis, ...]:
    """One axis per extent, named after the parameters of `function`."""
    extents = as_extents(sizes)
    if not callable(function):
        raise Error(f"expected a function of the axes, such as `lambda i, j: ...`, but got {function!r}")
    signature = inspect.signature(function)
    try:
        signature.bind(*extents)
    except TypeError:
        raise Error(f"there are {len(extents)} extents, but the function takes {signature}: give one each") from None
    names = [p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return make_axes((names + [f"{prefix}{d}" for d in range(len(names), len(extents))])[: len(extents)], extents)


def _stage_name(name: str | None) -> str:
    if name is not None and not (isinstance(name, str) and name):
        raise Error(f"the name of a stage is some text, not {name!r}")
    return name or ""


def compute(shape: Any, formula: Formula, *, name: str | None = None) -> Tensor:
    """The tensor whose element at each position is `formula(*position)`."""
    axes = _axes_of(formula, shape, "i")
    return compute_stage(axes, _one_value(formula(*axis_values(axes))), _stage_name(name))


def _one_value(result: Any) -> Scalar:
    return as_scalar(result[()] if isinstance(result, Tensor) and not result.ndim else result)


def _accumulator(value: dtypes.DType, asked: Any) -> tuple[dtypes.DType, dtypes.DType]:
    """The dtype that a sum or product is gathered in, and that of its result."""
    if asked is not None:
        return dtypes.as_dtype(asked), dtypes.as_dtype(asked)
    gathered = dtypes.working_dtype(value)
    return gathered, value if dtypes.is_float(value) else gathered


def _terms(term: Formula, over: Any, where: Formula | None) -> tuple[tuple[Axis, ...], Any, Expr]:
    """The axes of a reduction, what `term` gives on them, and where that counts."""
    axes = _axes_of(term, over, "r")
    at = axis_values(axes)
    return axes, term(*at), TRUE if where is None else as_condition(where(*at))


def _term(result: Any, dtype: Any) -> tuple[Expr, bool]:
    """A term, and whether its total is a weak float."""
    value = _one_value(result)
    return as_term(value, dtype), is_weak_float(value) and dtype is None


def _require_terms(name: str, axes: tuple[Axis, ...], where: Formula | None) -> None:
    for var, extent in axes if where is None else ():
        add_requirement(less(0, extent), f"tw.{name} over {var} of extent {extent} has no terms")


def _total(reducer: Callable[[DType], Reducer], axes: tuple[Axis, ...], term: Expr, where: Expr, dtype: DType) -> Expr:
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
        axes, value, counted = _terms(term, over, where)
        node, weak = _term(value, dtype)
        gathered, result = _accumulator(node.dtype, dtype)
        return Scalar(_total(reducer, axes, widened_term(node, gathered), counted, result), weak)

    return _described(reduction, name, meaning)


def _extreme(name: str, reducer: Callable[[DType], Reducer], meaning: str) -> Callable[..., Scalar]:
    def reduction(term: Formula, over: Any, *, where: Formula | None = None, dtype: Any = None) -> Scalar:
        axes, value, counted = _terms(term, over, where)
        node, weak = _term(value, dtype)
        _require_terms(name, axes, where)
        result = node.dtype if dtype is None else dtypes.as_dtype(dtype)
        return Scalar(_total(reducer, axes, cast(node, result), counted, result), weak)

    return _described(reduction, name, meaning)


def _position_of_extreme(name: str, reducer: Callable[[DType], Reducer], meaning: str) -> Callable[..., Scalar]:
    def reduction(term: Formula, over: Any, *, where: Formula | None = None, dtype: Any = None) -> Scalar:
        axes, value, counted = _terms(term, over, where)
        node, _ = _term(value, dtype)
        _require_terms(name, axes, where)
        count = product(axis.extent for axis in axes)
        result = dtypes.INT32 if dtype is None else dtypes.as_dtype(dtype)
        if not dtypes.is_integer(result):
            raise Error(f"tw.{name} gives a position, so its dtype must be an integer, not {result}")
        gathered = dtypes.INT64 if result.itemsize == 8 else dtypes.INT32
        most = builtins.min(int(dtypes.value_range(result)[1]), int(dtypes.value_range(gathered)[1])) + 1
        if gathered == dtypes.INT32:
            message = f"{count} positions do not fit {result}: pass dtype='int64' to tw.{name}"
            add_requirement(less(count, most + 1), message)
        node = cast(node, dtypes.UINT8) if node.dtype == dtypes.BOOL else node
        terms = cast(row_major(axes), gathered), node
        return Scalar(cast(reduce_with(first_extreme(reducer(node.dtype), gathered), axes, terms, counted), result))

    return _described(reduction, name, f"The row-major position (-1 if none) of the first NaN, or else {meaning}, of")


sum = _accumulating("sum", adding, "The sum of")
prod = _accumulating("prod", multiplying, "The product of")
max = _extreme("max", greatest, "The greatest (NaN if any is) of")
min = _extreme("min", least, "The least (NaN if any is) of")
argmax = _position_of_extreme("argmax", greatest, "first greatest")
argmin = _position_of_extreme("argmin", least, "first least")


def _start_of_scatter(init: Any, cells: tuple[Axis, ...]) -> Scalar:
    """What the element at `cells` starts as."""
    if isinstance(init, Scalar):
        if not all(var.is_size for var in init.node.variables):
            raise Error("the `init` of a scatter is a number or a tensor, and cannot depend on an axis")
        if any(isinstance(node, Read | Reduce | Fail) for node in walk(init.node)):
            init = compute_stage((), init)
    start = elementwise(lambda value: value, init) if isinstance(init, np.ndarray) else init
    if not isinstance(start, Tensor):
        return as_scalar(start)
    shape = ", ".join(str(axis.extent) for axis in cells)
    message = f"the `init` of a scatter, {start!r}, does not broadcast to the shape ({shape})"
    if start.ndim > len(cells):
        raise Error(message)
    position: list[Any] = []
    for (var, extent), given in zip(cells[len(cells) - start.ndim :], array_of(start).shape, strict=True):
        is_spread = given is ONE and extent is not ONE
        add_requirement(TRUE if is_spread else is_zero(given - extent), message)
        position.append(0 if is_spread else Scalar(var.index, True))
    return as_scalar(start[tuple(position)])


def scatter(
    shape: Any,
    over: Any,
    at: Formula,
    value: Formula,
    *,
    where: Formula | None = None,
    combine: str = "add",
    init: Any = 0,
    outside: str = "drop",
    dtype: Any = None,
    name: str | None = None,
) -> Tensor:
    """A tensor that starts as `init`; for every `r` below `over`, `value(*r)` is combined into the element `at(*r)`.

    `combine` is "add", "max", "min" or "set" (the last wins). A target outside the tensor is dropped or, with
    `outside="error"`, fails the call. Points where `where(*r)` is false are left out. `dtype` is as for `tw.sum`.
    `init` is a number or a tensor. If it is an input of the op, a call with that array as `out=` updates it in place.
    """
    if combine not in _COMBINE:
        raise Error(f"unknown combine={combine!r}. {suggest(combine, _COMBINE)}")
    if outside not in ("drop", "error"):
        raise Error(f"unknown outside={outside!r}. {suggest(outside, ('drop', 'error'))}")
    extents, axes = as_extents(shape), _axes_of(at, over, "r")
    own_axes = make_axes([f"i{d}" for d in range(len(extents))], extents)
    point = axis_values(axes)
    given = at(*point)
    target = tuple(map(as_position, given if isinstance(given, tuple | list) else (given,)))
    if len(target) != len(extents):
        raise Error(f"the tensor has {len(extents)} axes, but `at` gives {len(target)} indices")
    term, start = _one_value(value(*point)), _start_of_scatter(init, own_axes)
    is_tensor = any(isinstance(node, Read) for node in walk(start.node))
    gathered = result = common_dtype(term, start) if term.dtype != dtypes.BOOL or is_tensor else term.dtype
    keeps_dtype = is_tensor and not dtypes.is_float(result)  # so that it can be updated in place
    if combine == "add" and not keeps_dtype or dtype is not None:
        gathered, result = _accumulator(result, dtype)
    how = _COMBINE[combine]
    if gathered == dtypes.BOOL:  # held as 0 or 1, of which a sum is the greatest
        term, start = (Scalar(as_condition(each)) for each in (term, start))
        gathered, how = dtypes.UINT8, greatest if how is adding else how
    counted = TRUE if where is None else as_condition(where(*point))
    if outside == "error":
        message = f"a scatter's target lies outside its tensor of shape ({', '.join(map(str, extents))})"
        landed = select(in_range(list(zip(target, extents, strict=True))), TRUE, Fail(message, dtypes.BOOL))
        counted = select(counted, landed, const(False, dtypes.BOOL))
    node = convert(term, gathered) if term.weak else widened_term(term.node, gathered)
    label = _stage_name(name)
    own_name = label if gathered == result else ""
    first, cells = convert(start, gathered), own_axes if is_tensor else ()
    stage = Scattered(own_name, extents, gathered, axes, target, node, counted, how(gathered), first, cells)
    recording().add_stage(stage)
    if gathered == result:
        return Tensor(stage)
    return compute_stage(own_axes, Tensor(stage)[axis_values(own_axes)].astype(result), label)
