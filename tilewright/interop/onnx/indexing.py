"""Operators that read or write where a tensor of indices says, or choose elements by position."""

from __future__ import annotations

import operator
from typing import Any

import tilewright as tw
from tilewright import ops
from tilewright.dsl.dtypes import INT64, UINT64, is_float, working_dtype
from tilewright.dsl.handles import Tensor
from tilewright.interop.onnx.known import fixed_number
from tilewright.interop.onnx.table import translates
from tilewright.ops._attributes import Size, axis_number, whole
from tilewright.ops._layouts import Formula, alike, need_shape, swapped
from tilewright.ops._numbers import zero_of
from tilewright.ops._running import top_positions
from tilewright.ops._taking import element_named, from_either_end, take


@translates("Gather", moves=True)
def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    size, fixed = x.shape[axis_number("axis", axis, x.ndim)], fixed_number(indices)
    if fixed is None:
        return take(x, indices, axis, from_either_end)
    tw.require((fixed >= -size) & (fixed < size), f"the index {fixed} lies outside an axis of size {size}")
    return take(x, indices, axis, lambda _, size: from_either_end(fixed, size))


def _slice_named(x: Tensor, indices: Tensor, shared: int) -> tuple[tuple[Size, ...], Any]:
    """The shape of the slices of `x` that the rows of `indices` name, and the position in `x` of each element."""
    message = f"indices of shape {indices.shape} do not fit data of shape {x.shape}"
    tw.require(0 <= shared < indices.ndim, message)
    rows, depth = indices.ndim - 1, whole("the last size of indices", indices.shape[-1])
    tw.require(shared + depth <= x.ndim, message)
    for d in range(shared):
        tw.require(indices.shape[d] == x.shape[d], message)

    def position(*at: Any) -> Any:
        named = [from_either_end(indices[*at[:rows], k], x.shape[shared + k]) for k in range(depth)]
        return [*at[:shared], *named, *at[rows:]]

    return (*indices.shape[:-1], *x.shape[shared + depth :]), position


@translates("GatherElements", moves=True)
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    position = element_named(x, indices, axis, from_either_end)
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
        return tw.where((from_either_end(index, size) if from_end else index) == at[d], values[1], values[0])

    return tw.compute((*indices.shape[:d], size, *indices.shape[d:]), element)


@translates("CumSum", known=("axis",))
def _cumulative_sum(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Any:
    (along,) = axis
    return ops.cumsum(x, axis=along, exclusive=bool(exclusive), reverse=bool(reverse))


@translates("TopK", known=("k",), results=2)
def _top(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    (count,), d = k, axis_number("axis", axis, x.ndim)
    positions = top_positions(x, count, d, bool(largest))
    return alike(x, positions.shape, lambda *at: x[swapped(at, {d: positions[at]})]), positions.astype(INT64)


_COMBINED = {"none": "set", "add": "add", "max": "max", "min": "min"}


def _scattered_mean(x: Tensor, updates: Tensor, position: Formula) -> Any:
    """Of each element and its updates. Each is divided before they are added, so that the sum cannot overflow."""
    wide = working_dtype(x.dtype) if is_float(x.dtype) else UINT64 if x.dtype == UINT64 else INT64
    counts = tw.scatter(x.shape, updates.shape, position, lambda *at: 1, init=1, outside="error").astype(wide)

    def total(share: Formula) -> Tensor:
        def term(*at: Any) -> Any:
            return share(updates[at].astype(wide), counts[position(*at)])

        return tw.scatter(x.shape, updates.shape, position, term, init=share(x.astype(wide), counts))

    return total(operator.truediv) if is_float(wide) else total(operator.floordiv) + total(operator.mod) // counts


def _scattered(x: Tensor, updates: Tensor, position: Formula, reduction: str, loaded: range, rows: range) -> Any:
    """`position` loads its axes `loaded` from the indices, which vary along the axes `rows` of `updates`."""
    if reduction == "mean":
        return _scattered_mean(x, updates, position)
    if reduction != "mul":
        how = _COMBINED[reduction]
        return tw.scatter(
            x.shape, updates.shape, position, lambda *at: updates[at], combine=how, init=x, outside="error"
        )

    def element(*at: Any) -> Any:
        """A scatter cannot multiply, so each element looks for its factors."""
        before, after = at[: loaded.start], at[loaded.stop :]

        def aims_here(*r: Any) -> Any:
            target, here = position(*before, *r, *after), True
            for d in loaded:
                inside = (target[d] >= 0) & (target[d] < x.shape[d])
                here = here & tw.checked(target[d] == at[d], inside, f"an index lies outside data of shape {x.shape}")
            return here

        covered = True
        for i, size in zip((*before, *after), updates.shape[: rows.start] + updates.shape[rows.stop :], strict=True):
            covered = covered & (i < size)
        factors = tw.prod(lambda *r: updates[*before, *r, *after], [updates.shape[d] for d in rows], where=aims_here)
        return tw.where(covered, x[at] * factors, x[at])

    return alike(x, x.shape, element)


@translates("ScatterElements", only={"reduction": (*_COMBINED, "mul", "mean")})
def _scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Any:
    need_shape("updates", updates, indices.shape)
    d = axis_number("axis", axis, x.ndim)
    return _scattered(
        x, updates, element_named(x, indices, d, from_either_end), reduction, range(d, d + 1), range(d, d + 1)
    )


@translates("ScatterND", only={"reduction": (*_COMBINED, "mul", "mean")})
def _scatter_slices(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Any:
    shape, position = _slice_named(x, indices, 0)
    need_shape("updates", updates, shape)
    return _scattered(x, updates, position, reduction, range(indices.shape[-1]), range(indices.ndim - 1))
