"""Change the height and width of images."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
from tilewright.dsl.dtypes import is_float
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.dsl.scalars import as_scalar
from tilewright.ops._attributes import Size, flag, one_of, per_axis, real, simple_fraction, whole
from tilewright.ops._layouts import Layout
from tilewright.ops._numbers import Mean, like, output_scale
from tilewright.ops._resampling import LINES, Line, Stretch, to_size


def _nearest(stretch: Stretch, y: Any) -> Any:
    line = LINES["asymmetric"](stretch)
    cell = line.top(y) // line.unit
    return cell if isinstance(line.unit, int) and isinstance(line.step, int) else stretch.clamp(cell)


def _neighbours(stretch: Stretch, line: Line, y: Any) -> list[tuple[Any, Any]]:
    """The two cells around the source of `y`, each with a whole-number weight. The weights add up to `line.unit`."""
    cell, past = divmod(line.top(y), line.unit)
    return [(stretch.clamp(cell), line.unit - past), (stretch.clamp(cell + 1), past)]


def _stretch(what: str, size: Size, scale: Any, wanted: Size) -> Stretch:
    tw.require(size >= 1, f"the {what} of x must be at least 1")
    if wanted is not None:
        return to_size(size, wanted)
    if not 0 < real("scale", scale) < math.inf:
        raise Error(f"scale must be positive and finite, not {scale}")
    up, down = simple_fraction(float(scale)).as_integer_ratio()
    tw.require(size * up >= down, f"scale={scale} leaves nothing of the {what}, {size}")
    return Stretch(size, size * up // down, up, down)


@tw.op
def upsample2d(
    x: Tensor,
    *,
    scale: Any = None,
    size: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    layout: str = "NCHW",
    out_scale: float | None = None,
    out_zero_point: int | None = None,
) -> Tensor:
    """Resize by `scale` or to `size`, as PyTorch's `interpolate` does. "nearest" copies bits."""
    image, aligned = Layout.named(layout), flag("align_corners", align_corners)
    batch, channels, *plane = image.sizes("x", x)
    if (scale is None) == (size is None):
        raise Error("give either scale or size")
    wanted = (None, None) if size is None else image.plane("size", size)
    rows, columns = map(_stretch, ("height", "width"), plane, per_axis("scale", scale), wanted)
    sizes = batch, channels, rows.result, columns.result
    if one_of("mode", mode, ("nearest", "bilinear")) == "nearest":
        tw.require(not aligned, "align_corners has a meaning only with mode='bilinear'")
        kept = output_scale(x, out_scale, out_zero_point) == (x.scale, x.zero_point)
        tw.require(kept, "mode='nearest' copies values, so out_scale and out_zero_point must be those of x")
        return like(
            x, image.compute(sizes, lambda n, c, y, x_: x[image.at(n, c, _nearest(rows, y), _nearest(columns, x_))])
        )

    down, across = map(LINES["align_corners" if aligned else "half_pixel"], (rows, columns))
    totals = down.unit, across.unit
    mean = Mean(x, totals[0] * totals[1], out_scale, out_zero_point)

    def blend(weighted: list[tuple[Any, Any]], total: Size) -> Any:
        shares = [as_scalar(weight).astype(mean.dtype) for _, weight in weighted]
        first, second = [share / total for share in shares] if is_float(x.dtype) else shares
        return weighted[0][0] * first + weighted[1][0] * second

    def element(n: Any, c: Any, y: Any, x_: Any) -> Any:
        def along(row: Any) -> Any:
            cells = _neighbours(columns, across, x_)
            return blend([(mean.term(x[image.at(n, c, row, column)]), weight) for column, weight in cells], totals[1])

        value = blend([(along(row), weight) for row, weight in _neighbours(rows, down, y)], totals[0])
        return value.astype(x.dtype) if is_float(x.dtype) else mean.of(value, totals[0] * totals[1])

    return mean.marked(image.compute(sizes, element))


@tw.op
def pixel_shuffle(x: Tensor, *, scale: Any, layout: str = "NCHW") -> Tensor:
    """Turn each run of `scale * scale` channels into a tile of one channel."""
    image = Layout.named(layout)
    batch, channels, height, width = image.sizes("x", x)
    tall, wide = (whole("scale", each, 1) for each in per_axis("scale", scale))
    tw.require(
        channels % (tall * wide) == 0, f"scale={scale} needs a multiple of {tall * wide} channels, not {channels}"
    )

    def element(n: Any, c: Any, y: Any, x_: Any) -> Any:
        return x[image.at(n, (c * tall + y % tall) * wide + x_ % wide, y // tall, x_ // wide)]

    return like(x, image.compute((batch, channels // (tall * wide), height * tall, width * wide), element))
