"""Read images at positions that a tensor gives."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import tilewright as tw
from tilewright.dsl.dtypes import INT32, is_float, promote, working_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.dsl.scalars import as_scalar
from tilewright.ops._attributes import Size, flag, one_of
from tilewright.ops._layouts import Formula, place_names, with_axes
from tilewright.ops._numbers import unquantised
from tilewright.ops._resampling import cubic

Taps = list[tuple[Any, Any]]  # along one axis: cells, each with its weight


def linear_taps(position: Any) -> Taps:
    below = tw.floor(position)
    cell, past = below.astype(INT32), position - below
    return [(cell, 1 - past), (cell + 1, past)]


def interpolated(read: Formula, axes: Sequence[Taps]) -> Any:
    """The weighted sum of `read(*cells)`."""
    if not axes:
        return read()
    terms = [interpolated(functools.partial(read, cell), axes[1:]) * weight for cell, weight in axes[0]]
    return functools.reduce(operator.add, terms)


def _reflected(position: Any, low: float, span: Any) -> Any:
    """`position` folded into the `span` that starts at `low`."""
    distance = tw.where(position < low, low - position, position - low) % (2 * span)
    return tw.where(span == 0, 0, tw.where(distance < span, distance, 2 * span - distance) + low)


def _padded(position: Any, size: Any, padding_mode: str, aligned: bool) -> Any:
    if padding_mode == "zeros":
        return position
    if padding_mode == "reflection":
        position = _reflected(position, 0, size - 1) if aligned else _reflected(position, -0.5, size)
    # As in PyTorch, the edge itself has no gradient.
    return tw.where(position <= 0, 0, tw.where(position >= size - 1, size - 1, position))


def _taps(coordinate: Any, extent: Size, mode: str, padding_mode: str, aligned: bool) -> Taps:
    size = as_scalar(extent).astype(coordinate.dtype)
    position = (coordinate + 1) / 2 * (size - 1) if aligned else ((coordinate + 1) * size - 1) / 2
    if mode == "bicubic":  # each tap is padded, and not the position
        below = tw.floor(position)
        past = position - below
        distances = past + 1, past, 1 - past, 2 - past
        cells = [_padded(below + step, size, padding_mode, aligned).astype(INT32) for step in (-1, 0, 1, 2)]
        weights = [cubic(distance, -0.75) for distance in distances]
        return list(zip(cells, weights, strict=True))
    position = _padded(position, size, padding_mode, aligned)
    if mode == "bilinear":
        return linear_taps(position)
    return [(tw.where(position == position, tw.rint(position), -1).astype(INT32), 1)]


@tw.op
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = False
) -> Tensor:
    """Sample `x` (N, C, ...) where `grid` (N, ..., axes) says: from -1 to 1 across the image, the last axis first."""
    how = one_of("mode", mode, ("bilinear", "nearest", "bicubic"))
    padding = one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    aligned, rank = flag("align_corners", align_corners), unquantised("x", x).ndim - 2
    message = f"x has shape {x.shape}, so grid needs its batch, {rank} sizes and then {rank}"
    tw.require(rank >= 1, f"x has shape {x.shape}, but needs a batch, channels and at least one more axis")
    tw.require(unquantised("grid", grid).ndim == x.ndim, f"{message}, not {grid.shape}")
    tw.require((grid.shape[0] == x.shape[0]) & (grid.shape[-1] == rank), f"{message}, not {grid.shape}")
    for extent in x.shape[2:]:
        tw.require((extent >= 1) & (extent < 2**31), f"x of shape {x.shape} is empty, or has 2**31 cells along an axis")
    if not is_float(grid.dtype) or not (is_float(x.dtype) or how == "nearest"):
        raise Error(f"grid must hold floats, and so must x unless mode='nearest', but they are {grid.dtype}, {x.dtype}")
    dtype = promote(working_dtype(grid.dtype), working_dtype(x.dtype))

    def element(n: Any, c: Any, *place: Any) -> Any:
        coordinates = [grid[n, *place, rank - 1 - d].astype(dtype) for d in range(rank)]
        axes = [_taps(*each, how, padding, aligned) for each in zip(coordinates, x.shape[2:], strict=True)]
        if how == "nearest":
            return x.get((n, c, *[taps[0][0] for taps in axes]), x.dtype.type(0))
        return interpolated(lambda *cells: x.get((n, c, *cells)).astype(dtype), axes).astype(x.dtype)

    return tw.compute((*x.shape[:2], *grid.shape[1:-1]), with_axes(["n", "c", *place_names(rank)], element))
