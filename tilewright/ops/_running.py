"""Ops whose elements follow one from another along an axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.dsl.dtypes import INT32, INT64, DType, is_float, value_range, working_dtype
from tilewright.dsl.handles import Tensor, elementwise
from tilewright.ops._attributes import Size, axis_number, flag, surely
from tilewright.ops._layouts import Formula, swapped
from tilewright.ops._numbers import unquantised

# Floats added one by one drift: by a thousandth after two million. With blocks of blocks, no run is long.
_BLOCK, _LEVELS = 64, 4


def _across(at: tuple[Any, ...], axis: int) -> tuple[Any, ...]:
    return at[:axis] + at[axis + 1 :]


def _running(shape: Sequence[Size], term: Formula, axis: int, dtype: DType, levels: int) -> Any:
    """The running sum of `term(*position)`, as sums within blocks plus the running sum of the blocks before."""
    length = shape[axis]
    if not levels or surely(length <= 2 * _BLOCK):
        return tw.scan(shape, lambda prev, *at: prev[_across(at, axis)] + term(*at), axis=axis, dtype=dtype)
    outer = swapped(shape, {axis: (length + _BLOCK - 1) // _BLOCK})

    def in_block(*at: Any) -> Any:
        i = at[axis] * _BLOCK + at[axis + 1]
        return tw.where(i < length, term(*at[:axis], i, *at[axis + 2 :]), 0)

    within = _running([*outer[: axis + 1], _BLOCK, *outer[axis + 1 :]], in_block, axis + 1, dtype, 0)
    ends = _running(outer, lambda *at: within[*at[: axis + 1], _BLOCK - 1, *at[axis + 1 :]], axis, dtype, levels - 1)

    def element(*at: Any) -> Any:
        block, cell = divmod(at[axis], _BLOCK)
        return ends.get(swapped(at, {axis: block - 1})) + within[*at[:axis], block, cell, *at[axis + 1 :]]

    return tw.compute(shape, element)


@tw.op
def cumsum(x: Tensor, *, axis: int = -1, reverse: bool = False, exclusive: bool = False) -> Any:
    """The sum of the elements up to each along `axis`, without it if `exclusive`. Narrow integers give int32."""
    along, backwards = axis_number("axis", axis, unquantised("x", x).ndim), flag("reverse", reverse)
    dtype, lag = working_dtype(x.dtype), int(flag("exclusive", exclusive))

    def in_order(at: tuple[Any, ...], back: int = 0) -> list[Any]:
        i = at[along] - back
        return swapped(at, {along: x.shape[along] - 1 - i if backwards else i})

    def term(*at: Any) -> Any:
        return x.get(in_order(at, lag), x.dtype.type(0)).astype(dtype)

    total = _running(x.shape, term, along, dtype, _LEVELS if is_float(dtype) else 0)
    result = tw.compute(x.shape, lambda *at: total[in_order(at)]) if backwards else total
    return result.astype(x.dtype) if is_float(x.dtype) else result


def _ordered_bits(v: Any) -> Any:
    """An integer that compares as the float `v` does, with NaN above all."""
    signed = np.dtype(f"i{working_dtype(v.dtype).itemsize}")
    size = tw.bitcast(abs(v.astype(working_dtype(v.dtype))), signed)
    return tw.where(v != v, value_range(signed)[1], tw.where(v < 0, -size, size))


def top_positions(x: Tensor, count: Size, axis: int, largest: bool) -> Any:
    """Where the `count` largest or smallest elements lie, in that order. Of equal ones, the first comes first."""
    length = x.shape[axis]
    tw.require((count >= 0) & (count <= length), f"an axis of size {length} has no top {count}")
    keys = elementwise(_ordered_bits, x) if is_float(x.dtype) else x
    keys = keys if largest else ~keys
    dtype = INT32 if surely(length < 2**31) else INT64

    def step(prev: Tensor, *at: Any) -> Any:
        """The best of those that rank below the one found before."""
        last = prev[_across(at, axis)]
        bar = keys.get(swapped(at, {axis: last}))

        def key(r: Any) -> Any:
            return keys[swapped(at, {axis: r})]

        def is_left(r: Any) -> Any:
            return (last < 0) | (key(r) < bar) | (key(r) == bar) & (last < r)

        return tw.argmax(key, length, where=is_left, dtype=dtype)

    return tw.scan(swapped(x.shape, {axis: count}), step, axis=axis, init=-1, dtype=dtype, name="rank")
