"""Operators that make tensors from shapes, or move elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import ops
from tilewright.dsl.dtypes import INT64, is_float, working_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.dsl.limits import MAX_EXTENT
from tilewright.interop.onnx.broadcasting import common_size, stretched
from tilewright.interop.onnx.integers import Dequantised
from tilewright.interop.onnx.known import fixed_number
from tilewright.interop.onnx.table import translates
from tilewright.ops._attributes import Size, axis_number, axis_numbers, simplest, surely, whole
from tilewright.ops._layouts import alike, swapped
from tilewright.ops._numbers import zero_of


def with_unit_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    sizes, rank = iter(x.shape), x.ndim + len(axes)
    shape = [1 if d in axes else next(sizes) for d in range(rank)]
    return tw.compute(shape, lambda *at: x[[i for d, i in enumerate(at) if d not in axes]])


def _listed(sizes: Sequence[Size]) -> Tensor:
    if all(isinstance(size, int) for size in sizes):
        return tw.const(np.array(sizes, INT64))
    return tw.compute(len(sizes), lambda i: sum(tw.where(i == d, size, 0) for d, size in enumerate(sizes)))


translates("Shape")(lambda x, *, start=0, end=None: _listed(x.shape[start:end]))
translates("Size")(lambda x: ops.reshape(_listed([math.prod(x.shape)]), shape=()))
translates("Concat")(lambda *parts, axis: ops.concat(*parts, axis=axis))
translates("Unsqueeze", moves=True, known=("axes",))(
    lambda x, axes: with_unit_axes(x, axis_numbers(axes, x.ndim + len(axes)))
)


@translates("Transpose")
def transpose(x: Tensor, *, perm: Any = None) -> Any:
    if not isinstance(x, Dequantised):
        return ops.transpose(x, axes=perm)
    values, axis = ops.transpose(x.stored.values, axes=perm), x.stored.axis
    order = axis_numbers(range(x.ndim)[::-1] if perm is None else perm, x.ndim)
    return replace(x.stored, values=values, axis=None if axis is None else order.index(axis)).real(x.dtype)


@translates("Constant")
def _constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    for given, dtype in (value, None), (value_float, "f4"), (value_floats, "f4"), (value_int, "i8"), (value_ints, "i8"):
        if given is not None:
            return tw.const(np.asarray(given, dtype))
    raise Error("it has no value")


@translates("ConstantOfShape", known=("shape",))
def _constant_of_shape(shape: list[Size], *, value: Any = None) -> Tensor:
    return tw.compute(shape, lambda *at: np.float32(0) if value is None else value.flat[0])


@translates("Range", known=("start", "limit", "delta"))
def _range(start: Any, limit: Any, delta: Any, *, dtype: Any, stash_type: int = 1) -> Tensor:
    (first,), (end,), (step,) = start, limit, delta
    if surely(step == 0):
        raise Error("delta is 0")
    if is_float(dtype):
        count, working = max(math.ceil((end - first) / step), 0), working_dtype(dtype)
        return tw.compute(count, lambda i: (i.astype(working) * step + first).astype(dtype))
    return tw.compute(simplest(tw.maximum(-((first - end) // step), 0)), lambda i: (first + i * step).astype(dtype))


@translates("Reshape", moves=True, known=("shape",))
def _reshape(x: Tensor, shape: list[Size], *, allowzero: int = 0) -> Any:
    sizes = [x.shape[d] if surely(size == 0) and not allowzero else size for d, size in enumerate(shape)]
    return ops.reshape(x, shape=sizes)


@translates("Flatten", moves=True)
def _flatten(x: Tensor, *, axis: int = 1) -> Any:
    cut = axis if axis == x.ndim else axis_number("axis", axis, x.ndim)
    return ops.reshape(x, shape=(math.prod(x.shape[:cut]), math.prod(x.shape[cut:])))


@translates("Squeeze", moves=True, known=("axes",))
def squeeze(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    gone = [d for d, size in enumerate(x.shape) if surely(size == 1)] if axes is None else axis_numbers(axes, x.ndim)
    kept = [d for d in range(x.ndim) if d not in gone]
    for d, size in enumerate(x.shape):
        if d in gone:
            tw.require(size == 1, f"axis {d} of shape {x.shape} cannot be squeezed")
        elif axes is None:
            tw.require(size != 1, f"a Squeeze without axes would drop {size} if that is 1: compile with fixed sizes")
    return tw.compute(
        [x.shape[d] for d in kept], lambda *at: x[swapped([0] * x.ndim, dict(zip(kept, at, strict=True)))]
    )


@translates("Expand", moves=True, known=("shape",))
def _expand(x: Tensor, shape: list[Size]) -> Tensor:
    rank = max(x.ndim, len(shape))
    own, wanted = ([1] * (rank - len(each)) + list(each) for each in (x.shape, shape))
    sizes = [common_size(pair) for pair in zip(own, wanted, strict=True)]
    x = stretched(x, sizes)
    own = [1] * (rank - x.ndim) + list(x.shape)
    message = f"shape {x.shape} does not broadcast to {tuple(shape)}"
    for a, b, size in zip(own, wanted, sizes, strict=True):
        tw.require(surely(a == 1) or a == size, message)
        tw.require((b == 1) | (b == size), message)
    return tw.compute(sizes, lambda *at: x[[0 if surely(own[d] == 1) else at[d] for d in range(rank - x.ndim, rank)]])


@translates("Tile", moves=True, known=("repeats",))
def _tile(x: Tensor, repeats: list[Size]) -> Tensor:
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    return alike(x, shape, lambda *at: x.get([i % size for i, size in zip(at, x.shape, strict=True)], zero_of(x)))


def _strided(x: Tensor, runs: dict[int, tuple[Size, int, Size]]) -> Tensor:
    """Along each axis in `runs`, `count` elements from `start` on, `step` apart."""
    shape = swapped(x.shape, {d: count for d, (_, _, count) in runs.items()})
    return alike(
        x, shape, lambda *at: x.get(swapped(at, {d: a + at[d] * b for d, (a, b, _) in runs.items()}), zero_of(x))
    )


def _bound(given: Size, size: Size, low: Size, high: Size) -> Size:
    if isinstance(given, int) and abs(given) >= (MAX_EXTENT if isinstance(size, int) else 2**31 - 1):
        tw.require(size < min(abs(given), 2**62), f"a slice to {given} was meant to reach the end of {size} elements")
        return high if given > 0 else simplest(tw.minimum(low, high))  # how exporters say "to the end"
    return simplest(tw.clip(tw.where(given < 0, given + size, given), low, high))


@translates("Slice", moves=True, known=("starts", "ends", "axes", "steps"))
def _slice(x: Tensor, starts: list[Size], ends: list[Size], axes: Any = None, steps: Any = None) -> Tensor:
    runs = {}
    along = axis_numbers(axes or range(len(starts)), x.ndim)
    for d, start, end, step in zip(along, starts, ends, steps or [1] * len(along), strict=True):
        size, step = x.shape[d], max(min(whole("steps", step), MAX_EXTENT), -MAX_EXTENT)
        tw.require(step != 0, "a step is 0")
        top = size if step > 0 else size - 1
        first, last = _bound(start, size, 0, top), _bound(end, size, 0 if step > 0 else -1, top)
        runs[d] = first, step, simplest(tw.maximum(-((first - last) // step), 0))
    return _strided(x, runs)


@translates("Split", moves=True, known=("split",), results=None)
def _split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int) -> Any:
    d = axis_number("axis", axis, x.ndim)
    size, count = x.shape[d], num_outputs or outputs
    most = (size + count - 1) // count
    parts = split or [most] * (count - 1) + [simplest(size - most * (count - 1))]
    tw.require(len(parts) >= outputs and sum(parts) == size, f"{outputs} parts of {parts} do not make up {size}")
    starts = itertools.accumulate(parts, initial=0)
    return [_strided(x, {d: (start, 1, part)}) for start, part in zip(starts, parts, strict=False)]


@translates("Pad", known=("pads", "axes"), only={"mode": ("constant", "edge", "reflect", "wrap")})
def _pad(x: Tensor, pads: list[Size], value: Any = None, axes: Any = None, *, mode: str = "constant") -> Any:
    along = axis_numbers(range(x.ndim) if axes is None else axes, x.ndim)
    given = dict(zip(along, zip(pads[: len(along)], pads[len(along) :], strict=True), strict=True))
    widths = swapped([(0, 0)] * x.ndim, given)
    if mode != "constant":  # the border is made of what cropping leaves
        cropped = ops.pad(x, padding=[[simplest(tw.minimum(side, 0)) for side in width] for width in widths])
        return ops.pad(
            cropped, padding=[[simplest(tw.maximum(side, 0)) for side in width] for width in widths], mode=mode
        )
    fill = zero_of(x) if value is None or 0 in value.shape else value[(0,) * value.ndim].astype(x.dtype)
    if value is not None and fixed_number(value) is not None:
        fill = x.dtype.type(fixed_number(value))
    shape = [simplest(size + before + after) for size, (before, after) in zip(x.shape, widths, strict=True)]
    return alike(x, shape, lambda *at: x.get([i - before for i, (before, _) in zip(at, widths, strict=True)], fill))


@translates("DepthToSpace", moves=True, only={"mode": ("DCR", "CRD")})
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Any:
    if mode == "CRD":
        return ops.pixel_shuffle(x, scale=blocksize)
    (batch, channels, height, width), b = x.shape, whole("blocksize", blocksize, 1)
    tw.require(channels % (b * b) == 0, f"blocksize={b} needs a multiple of {b * b} channels, not {channels}")
    depth = channels // (b * b)
    shape = batch, depth, height * b, width * b
    return alike(x, shape, lambda n, c, i, j: x[n, (i % b * b + j % b) * depth + c, i // b, j // b])


@translates("SpaceToDepth", moves=True, only={"mode": ("DCR", "CRD")})
def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), b = x.shape, whole("blocksize", blocksize, 1)
    tw.require((height % b == 0) & (width % b == 0), f"blocksize={b} does not divide {height} and {width}")

    def element(n: Any, c: Any, i: Any, j: Any) -> Any:
        cell, channel = divmod(c, channels) if mode == "DCR" else divmod(c, b * b)[::-1]
        return x.get((n, channel, i * b + cell // b, j * b + cell % b), zero_of(x))

    return alike(x, (batch, channels * b * b, height // b, width // b), element)
