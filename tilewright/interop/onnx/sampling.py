"""GridSample and RoiAlign."""

from __future__ import annotations

import functools
from typing import Any

import tilewright as tw
from tilewright import ops
from tilewright.dsl.dtypes import INT32
from tilewright.dsl.handles import Tensor
from tilewright.interop.onnx.table import translates
from tilewright.ops._attributes import Size, whole
from tilewright.ops._sampling import Taps, interpolated, linear_taps

_MODES = {"nearest": "nearest", "linear": "bilinear", "bilinear": "bilinear", "cubic": "bicubic", "bicubic": "bicubic"}


@translates("GridSample", only={"mode": _MODES, "padding_mode": ("zeros", "border", "reflection")})
def _grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Any:
    return ops.grid_sample(x, grid, mode=_MODES[mode], padding_mode=padding_mode, align_corners=bool(align_corners))


def _taps_within(position: Any, size: Size) -> Taps:
    held = linear_taps(tw.clip(position, 0, size - 1))
    return [(tw.clip(cell, 0, size - 1), weight) for cell, weight in held]


@translates(
    "RoiAlign",
    only={"mode": ("avg", "max"), "coordinate_transformation_mode": ("half_pixel", "output_half_pixel")},
    widens=True,
)
def _roi_align(
    x: Tensor, boxes: Tensor, images: Tensor, *, coordinate_transformation_mode: str = "half_pixel", mode: str = "avg",
    output_height: int = 1, output_width: int = 1, sampling_ratio: int = 0, spatial_scale: float = 1.0, opset: int,
) -> Tensor:  # fmt: skip
    _, channels, height, width = x.shape
    count, corners = boxes.shape
    tw.require((height >= 1) & (width >= 1), f"the input of shape {x.shape} is empty")
    tw.require(
        (corners == 4) & (images.shape[0] == count), f"{boxes.shape} and {images.shape} are not boxes and images"
    )
    centred = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    bins = whole("output_height", output_height, 1), whole("output_width", output_width, 1)

    def extent(box: Any, d: int) -> tuple[Any, Any, Any]:
        """Along the height or the width: where the box starts, the size of a bin, and its number of samples."""
        start, end = (boxes[box, corner - d] * spatial_scale - (0.5 if centred else 0) for corner in (1, 3))
        step = (end - start if centred else tw.maximum(end - start, 1)) / bins[d]
        return start, step, sampling_ratio if sampling_ratio > 0 else tw.maximum(tw.ceil(step).astype(INT32), 0)

    def element(box: Any, c: Any, y: Any, x_: Any) -> Any:
        (top, tall, rows), (left, wide, columns) = extent(box, 0), extent(box, 1)

        def sample(ky: Any, kx: Any) -> Any:
            row = top + y * tall + (ky + 0.5) * tall / rows
            column = left + x_ * wide + (kx + 0.5) * wide / columns
            down, across = _taps_within(row, height), _taps_within(column, width)
            if mode == "avg":
                value = interpolated(lambda i, j: x[images[box], c, i, j], [down, across])
            else:  # of the weighted corners, as ONNX defines it
                terms = [x[images[box], c, i, j] * (a * b) for i, a in down for j, b in across]
                value = functools.reduce(tw.maximum, terms)
            return tw.where((row < -1) | (row > height) | (column < -1) | (column > width), 0, value)

        if mode == "avg":
            return tw.sum(sample, (rows, columns)) / tw.maximum(rows * columns, 1)
        return tw.where(rows * columns > 0, tw.max(sample, (rows, columns), where=lambda ky, kx: True), 0)

    return tw.compute((count, channels, *bins), element)
