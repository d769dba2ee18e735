"""Reads along one axis at positions that a tensor holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.dsl.dtypes import INT64
from tilewright.dsl.handles import Tensor
from tilewright.ops._attributes import Size, axis_number
from tilewright.ops._layouts import swapped

Place = Callable[[Any, Size], Any]  # the position that an index names on an axis of a size


def from_the_start(index: Any, size: Size) -> Any:
    return index


def from_either_end(index: Any, size: Size) -> Any:
    index = index if isinstance(index, int) else index.astype(INT64)
    return tw.where(index < 0, index + size, index)


def take(x: Tensor, indices: Tensor, axis: int, place: Place = from_the_start) -> Tensor:
    """The axes of `indices` stand in for `axis`."""
    d = axis_number("axis", axis, x.ndim)
    end = d + indices.ndim

    def element(*at: Any) -> Any:
        return x[(*at[:d], place(indices[at[d:end]], x.shape[d]), *at[end:])]

    return tw.compute((*x.shape[:d], *indices.shape, *x.shape[d + 1 :]), element)


def element_named(x: Tensor, indices: Tensor, axis: int, place: Place = from_the_start) -> Any:
    """The position in `x` that goes with one in `indices`."""
    d = axis_number("axis", axis, x.ndim)
    message = f"indices of shape {indices.shape} do not fit data of shape {x.shape}"
    tw.require(indices.ndim == x.ndim, message)
    for other in set(range(x.ndim)) - {d}:
        tw.require(indices.shape[other] <= x.shape[other], message)
    return lambda *at: swapped(at, {d: place(indices[at], x.shape[d])})
