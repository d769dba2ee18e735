"""The constructs that declare stages, compute and scatter, and conditions on sizes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.dsl import dtypes
from tilewright.dsl.conditions import TRUE, is_zero
from tilewright.dsl.dtypes import DType
from tilewright.dsl.errors import Error, suggest
from tilewright.dsl.expr import (
    Axis,
    Fail,
    Read,
    Reduce,
    const,
    constant_value,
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
from tilewright.dsl.index import ONE, Cond, Index
from tilewright.dsl.recording import add_requirement, recording
from tilewright.dsl.reducers import adding, greatest, last, least
from tilewright.dsl.scalars import Scalar, as_condition, as_scalar, common_dtype, convert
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


def axes_of(function: Formula, extents: Sequence[Index], prefix: str) -> tuple[Axis, ...]:
    """One axis per extent, named after the parameters of `function`."""
    if not callable(function):
        raise Error(f"expected a function of the axes, such as `lambda i, j: ...`, but got {function!r}")
    signature = inspect.signature(function)
    try:
        signature.bind(*extents)
    except TypeError:
        raise Error(f"there are {len(extents)} extents, but the function takes {signature}: give one each") from None
    names = [p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return make_axes((names + [f"{prefix}{d}" for d in range(len(names), len(extents))])[: len(extents)], extents)


def stage_name(name: str | None) -> str:
    if name is not None and not (isinstance(name, str) and name):
        raise Error(f"the name of a stage is some text, not {name!r}")
    return name or ""


def compute(shape: Any, formula: Formula, *, name: str | None = None) -> Tensor:
    """The tensor whose element at each position is `formula(*position)`; or a tuple of them, if that gives a tuple."""
    axes = axes_of(formula, as_extents(shape), "i")
    result = formula(*axis_values(axes))
    if isinstance(result, tuple):
        # What a lambda gives is untyped, so overloads could not tell the two apart.
        return tuple(compute_stage(axes, one_value(each), stage_name(name)) for each in result)  # type: ignore[return-value]
    return compute_stage(axes, one_value(result), stage_name(name))


def one_value(result: Any) -> Scalar:
    return as_scalar(result[()] if isinstance(result, Tensor) and not result.ndim else result)


def as_tuple(result: Any, init: Any, what: str) -> list[Scalar]:
    """The values that a user's function gave: as many as `init` has if that is a tuple, or else one."""
    count, given = (len(each) if isinstance(each, tuple | list) else None for each in (init, result))
    if count != given:
        wanted, got = ("one value" if each is None else f"a tuple of {each}" for each in (count, given))
        raise Error(f"`init` is {wanted}, but {what} gives {got}")
    return list(map(one_value, [result] if count is None else result))


def holding(value: Scalar, start: Scalar) -> DType:
    """The dtype of a total or a state that begins as `start`. A whole number takes that of the values."""
    known = constant_value(start.node)
    is_whole = start.weak and known is not None and float(known).is_integer()
    return value.dtype if is_whole and not value.weak else common_dtype(value, start)


def accumulator(value: dtypes.DType, asked: Any) -> tuple[dtypes.DType, dtypes.DType]:
    """The dtype that a sum or product is gathered in, and that of its result."""
    if asked is not None:
        return dtypes.as_dtype(asked), dtypes.as_dtype(asked)
    gathered = dtypes.working_dtype(value)
    return gathered, value if dtypes.is_float(value) else gathered


def start_at(init: Any, cells: tuple[Axis, ...], owner: str) -> Scalar:
    """What the element at `cells` starts as."""
    if isinstance(init, Scalar):
        if not all(var.is_size for var in init.node.variables):
            raise Error(f"the `init` of a {owner} is a number or a tensor, and cannot depend on an axis")
        if any(isinstance(node, Read | Reduce | Fail) for node in walk(init.node)):
            init = compute_stage((), init)
    start = elementwise(lambda value: value, init) if isinstance(init, np.ndarray) else init
    if not isinstance(start, Tensor):
        return as_scalar(start)
    shape = ", ".join(str(axis.extent) for axis in cells)
    message = f"the `init` of a {owner}, {start!r}, does not broadcast to the shape ({shape})"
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
    extents, axes = as_extents(shape), axes_of(at, as_extents(over), "r")
    own_axes = make_axes([f"i{d}" for d in range(len(extents))], extents)
    point = axis_values(axes)
    given = at(*point)
    target = tuple(map(as_position, given if isinstance(given, tuple | list) else (given,)))
    if len(target) != len(extents):
        raise Error(f"the tensor has {len(extents)} axes, but `at` gives {len(target)} indices")
    term, start = one_value(value(*point)), start_at(init, own_axes, "scatter")
    is_tensor = any(isinstance(node, Read) for node in walk(start.node))
    gathered = result = common_dtype(term, start) if term.dtype != dtypes.BOOL or is_tensor else term.dtype
    keeps_dtype = is_tensor and not dtypes.is_float(result)  # so that it can be updated in place
    if combine == "add" and not keeps_dtype or dtype is not None:
        gathered, result = accumulator(result, dtype)
    how = _COMBINE[combine]
    if gathered == dtypes.BOOL and not (is_tensor and how is last):  # held as 0 or 1, of which a sum is the greatest
        term, start = (Scalar(as_condition(each)) for each in (term, start))
        gathered, how = dtypes.UINT8, greatest if how is adding else how
    counted = TRUE if where is None else as_condition(where(*point))
    if outside == "error":
        message = f"a scatter's target lies outside its tensor of shape ({', '.join(map(str, extents))})"
        landed = select(in_range(list(zip(target, extents, strict=True))), TRUE, Fail(message, dtypes.BOOL))
        counted = select(counted, landed, const(False, dtypes.BOOL))
    node = convert(term, gathered) if term.weak else widened_term(term.node, gathered)
    label = stage_name(name)
    own_name = label if gathered == result else ""
    first, cells = convert(start, gathered), own_axes if is_tensor else ()
    stage = Scattered(own_name, extents, gathered, axes, target, node, counted, how(gathered), first, cells)
    recording().add_stage(stage)
    if gathered == result:
        return Tensor(stage)
    return compute_stage(own_axes, Tensor(stage)[axis_values(own_axes)].astype(result), label)
