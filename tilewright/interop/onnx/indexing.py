"""Operators that read or write where a tensor of indices says, or choose elements by position."""

from __future__ import annotations

from typing import Any

import tilewright as tw
from tilewright.dsl.dtypes import INT64, is_float
from tilewright.dsl.handles import Tensor
from tilewright.interop.onnx.known import fixed_number
from tilewright.interop.onnx.table import translates
from tilewright.ops._attributes import Size, axis_number, whole
from tilewright.ops._layouts import alike, swapped
from tilewright.ops._numbers import zero_of


def _from_either_end(index: Any, size: Size) -> Any:
    index = index if isinstance(index, int) else index.astype(INT64)
    return tw.where(index < 0, index + size, index)


@translates("Gather", moves=True)
def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    d = axis_number("axis", axis, x.ndim)
    size, fixed, end = x.shape[d], fixed_number(indices), d + indices.ndim
    if fixed is not None:
        tw.require((fixed >= -size) & (fixed < size), f"the index {fixed} lies outside an axis of size {size}")

    def element(*at: Any) -> Any:
        return x[(*at[:d], _from_either_end(indices[at[d:end]] if fixed is None else fixed, size), *at[end:])]

    return tw.compute((*x.shape[:d], *indices.shape, *x.shape[d + 1 :]), element)


def _element_named(x: Tensor, indices: Tensor, axis: int) -> Any:
    """The position in `x` that goes with one in `indices`."""
    d = axis_number("axis", axis, x.ndim)
    message = f"indices of shape {indices.shape} do not fit data of shape {x.shape}"
    tw.require(indices.ndim == x.ndim, message)
    for other in set(range(x.ndim)) - {d}:
        tw.require(indices.shape[other] <= x.shape[other], message)
    return lambda *at: swapped(at, {d: _from_either_end(indices[at], x.shape[d])})


def _slice_named(x: Tensor, indices: Tensor, shared: int) -> tuple[tuple[Size, ...], Any]:
    """The shape of the slices of `x` that the rows of `indices` name, and the position in `x` of each element."""
    message = f"indices of shape {indices.shape} do not fit data of shape {x.shape}"
    tw.require(0 <= shared < indices.ndim, message)
    rows, depth = indices.ndim - 1, whole("the last size of indices", indices.shape[-1])
    tw.require(shared + depth <= x.ndim, message)
    for d in range(shared):
        tw.require(indices.shape[d] == x.shape[d], message)

    def position(*at: Any) -> Any:
        named = [_from_either_end(indices[*at[:rows], k], x.shape[shared + k]) for k in range(depth)]
        return [*at[:shared], *named, *at[rows:]]

    return (*indices.shape[:-1], *x.shape[shared + depth :]), position


@translates("GatherElements", moves=True)
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    position = _element_named(x, indices, axis)
    return alike(x, indices.shape, lambda *at: x[position(*at)])


@translates("GatherND", moves=True)
def _gather_slices(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    shape, position = _slice_named(x, indices, batch_dims)
    return tw.compute(shape, lambda *at: x[position(*at)])


@translates("Trilu")
def _triangle(x: Tensor, k: Any = None, *, upper: int = 1) -> Tensor:
    tw.require(x.ndim >= 2, f"the input must have two axes or more, but has shape {x.shape}")
    fixed = 0 if k is None else fixed_number(k)

    def element(*at: Any) -> Any:
        diagonal = k[(0,) * k.ndim] if fixed is None else max(min(fixed, 2**38), -(2**38))
        kept = at[-1] - at[-2] >= diagonal if upper else at[-1] - at[-2] <= diagonal
        return tw.where(kept, x[at], zero_of(x))

    return alike(x, x.shape, element)


@translates("OneHot", known=("depth",))
def _one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1, opset: int) -> Tensor:
    d, (size,) = axis_number("axis", axis, indices.ndim + 1), depth
    size = int(size) if isinstance(size, float) else size
    tw.require(values.ndim == 1 and values.shape[0] == 2, f"values must be (off, on), but has shape {values.shape}")

    def element(*at: Any) -> Any:
        index = indices[*at[:d], *at[d + 1 :]]
        index = index.astype(INT64) if is_float(index.dtype) else index
        from_end = opset >= 11 and index.dtype.kind != "u"
        return tw.where((_from_either_end(index, size) if from_end else index) == at[d], values[1], values[0])

    return tw.compute((*indices.shape[:d], size, *indices.shape[d:]), element)
