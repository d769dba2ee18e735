"""Put pooled values back where their indices say: PyTorch's positions in a plane, and XNNPACK's in a window."""

from __future__ import annotations

import functools
import operator
from dataclasses import replace
from typing import Any

import tilewright as tw
from tilewright.dsl.dtypes import INT32, INT64, UINT32, UINT64, is_integer
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.ops._attributes import Size, margins, surely, wholes
from tilewright.ops._layouts import Layout, need_tensor, with_axes
from tilewright.ops._numbers import like, zero_of
from tilewright.ops._windows import Slide, Window, sliding

_MOST_ROWS_COMPARED = 8  # beyond this, one division is cheaper than a comparison for each row


def _check_indices(name: str, indices: Any, values: Tensor) -> None:
    if not is_integer(need_tensor(name, indices).dtype):
        raise Error(f"{name} must hold integers, not {indices.dtype}")
    message = f"{name} has shape {indices.shape}, but the values have {values.shape}"
    tw.require(indices.ndim == values.ndim, message)
    for own, other in zip(indices.shape, values.shape, strict=True):
        tw.require(own == other, message)


def _below(value: Any, limit: Any) -> Any:
    """Whether 0 <= value < limit, in one comparison."""
    unsigned = UINT64 if value.dtype.itemsize == 8 else UINT32
    return value.astype(unsigned) < (limit if isinstance(limit, int) else limit.astype(unsigned))


def _names_tap(slide: Slide, window: Any, cell: Any) -> Any:
    offset = cell - slide.at(window, 0)
    return _below(cell, slide.size) & _below(offset, slide.span) & (offset % slide.dilation == 0)


def _in_window(index: Any, window: Window, y: Any, x: Any) -> Any:
    rows, columns = window.slides
    if columns.dilation > 1 or rows.kernel > _MOST_ROWS_COMPARED:
        return _names_tap(rows, y, index // columns.size) & _names_tap(columns, x, index % columns.size)
    left = tw.maximum(columns.at(x, 0), 0)
    length = tw.maximum(tw.minimum(columns.at(x, columns.kernel), columns.size) - left, 0)
    in_row = [
        rows.inside(y, ky) & _below(index - (rows.at(y, ky) * columns.size + left), length) for ky in range(rows.kernel)
    ]
    return functools.reduce(operator.or_, in_row)


def _is_checking_tap(slide: Slide, tap: Any) -> Any:
    """An index needs checking once: at a tap that is inside the image in every window, if there is one."""
    if not isinstance(slide.before, int) or slide.before % slide.dilation or slide.before >= slide.span:
        return True
    always_inside = surely((slide.count - 1) * slide.stride < slide.size) or (
        slide.before == 0 and surely(slide.after < slide.span)
    )
    return tap == slide.before // slide.dilation if always_inside else True


def route(values: Tensor, indices: Any, image: Layout, window: Window, combine: str, skip: int | None = None) -> Tensor:
    """Combine each value into the cell of its window that its index names. An index of `skip` names none.

    Every tap compares its own position with the index. That keeps the targets affine, so this compiles to a gather.
    """
    _check_indices("indices", indices, values)
    sizes, (rows, columns) = image.sizes("the values", values), window.slides
    tw.require(rows.size * columns.size <= 2**31, "the positions in a plane do not fit int32")
    compared = INT64 if indices.dtype.itemsize == 8 else INT32
    message = (
        "an entry of indices lies outside its own window: indices count within one plane (row * width + column), "
        "and kernel, stride, padding and the size of the result must be those of the pooling that made them"
    )

    def target(*point: Any) -> Any:
        n, c, y, x = image.position(point[:-2])
        return image.at(n, c, *window.at((y, x), point[-2:]))

    def chosen(*point: Any) -> Any:
        (_, _, y, x), (ky, kx) = image.position(point[:-2]), point[-2:]
        index = indices[point[:-2]].astype(compared)
        valid = _in_window(index, window, y, x)
        match = index == window.flat((y, x), (ky, kx)).astype(compared)
        checked = tw.checked(match, valid if skip is None else valid | (index == skip), message)
        checks = _is_checking_tap(rows, ky) & _is_checking_tap(columns, kx)
        return tw.where(window.inside((y, x), (ky, kx)), tw.where(checks, checked, match), False)

    placed = tw.scatter(
        image.shape(*sizes[:2], *window.plane),
        over=(*values.shape, *window.taps),
        at=with_axes((*image.axes, "ky", "kx"), target),
        value=lambda *point: values[point[:-2]],
        where=chosen,
        combine=combine,
        init=zero_of(values),
    )
    return like(values, placed) if placed.dtype == values.dtype else placed.astype(values.dtype)


def _unpooled(what: str, slide: Slide, padding: Any, wanted: Size) -> Slide:
    before, after = (0, 0) if padding == "valid" else padding
    last = (slide.count - 1) * slide.stride - before
    natural = last + slide.kernel - after
    size = natural if wanted is None else wanted
    tw.require(slide.count >= 1, f"the {what} of x must be at least 1")
    tw.require(max(before, after) < slide.kernel, f"padding must be less than the kernel, {slide.kernel}")
    tw.require(size >= 1, f"padding of {before} and {after} leaves nothing of the {what}")
    if wanted is not None:
        least, most = tw.maximum(natural - slide.stride, last) + 1, natural + slide.stride - 1
        tw.require(
            (size >= least) & (size <= most),
            f"output_size asks for {what} {size}, but this kernel, stride and padding give {least} to {most}",
        )
    return replace(slide, size=size, before=before, after=after)


@tw.op
def max_unpool2d(
    x: Tensor,
    indices: Tensor,
    *,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
    layout: str = "NCHW",
) -> Tensor:
    """Zeros, with each of `x` at the position that `max_pool2d` gave for it. Of values that meet, the last stays."""
    image, taps = Layout.named(layout), wholes("kernel", kernel)
    counts, strides = image.sizes("x", x)[2:], taps if stride is None else wholes("stride", stride)
    slides = [Slide(0, taps[d], strides[d], 1, 0, 0, counts[d]) for d in (0, 1)]
    wanted = (None, None) if output_size is None else image.plane("output_size", output_size)
    window = Window(list(map(_unpooled, ("height", "width"), slides, margins(padding, named=("valid",)), wanted)))
    return route(x, indices, image, window, "set")


def _tile(kernel: Any) -> tuple[int, ...]:
    taps = wholes("kernel", kernel)
    tw.require(taps != (1, 1), "kernel must cover more than one cell")
    return taps


def _clamped(slide: Slide, window: Any, tap: Any) -> Any:
    cell = slide.at(window, tap)
    cell = cell if surely(slide.before == 0) else tw.maximum(cell, 0)
    return cell if surely(slide.after == 0) else tw.minimum(cell, slide.size - 1)


@tw.op
def argmax_pool2d(x: Tensor, *, kernel: Any, padding: Any = 0, layout: str = "NHWC") -> tuple[Tensor, Tensor]:
    """The maximum of each tile, and its column-major position in the tile. Padding repeats the edge."""
    image, taps = Layout.named(layout), _tile(kernel)
    batch, channels, *plane = image.sizes("x", x)
    rows, columns = sliding(tuple(plane), taps, taps, padding, 1).slides

    def pooled(reduction: Any) -> Tensor:
        def element(n: Any, c: Any, y: Any, x_: Any) -> Any:
            return reduction(
                lambda kx, ky: x[image.at(n, c, _clamped(rows, y, ky), _clamped(columns, x_, kx))], over=taps[::-1]
            )

        return image.compute((batch, channels, rows.count, columns.count), element)

    return like(x, pooled(tw.max)), pooled(tw.argmax)


@tw.op
def unpool2d(x: Tensor, index: Tensor, *, kernel: Any, padding: Any = 0, layout: str = "NHWC") -> Tensor:
    """Undo `argmax_pool2d`. A value aimed at the border that `padding` removes goes to the nearest cell instead."""
    image, taps = Layout.named(layout), _tile(kernel)
    batch, channels, *counts = image.sizes("x", x)
    _check_indices("index", index, x)
    tw.require(channels >= 1, "x has no channels")
    slides = [Slide(0, taps[d], taps[d], 1, 0, 0, counts[d]) for d in (0, 1)]
    rows, columns = map(_unpooled, ("height", "width"), slides, margins(padding, named=("valid",)), (None, None))
    area = taps[0] * taps[1]

    def element(n: Any, c: Any, y: Any, x_: Any) -> Any:
        (tile_y, ky), (tile_x, kx) = divmod(y + rows.before, taps[0]), divmod(x_ + columns.before, taps[1])
        source = image.at(n, c, tile_y, tile_x)
        message = f"an entry of index is not below {area}, the number of cells in the kernel"
        tap = tw.checked(index[source], _below(index[source], area), message).astype(INT32)
        if rows.before or rows.after or columns.before or columns.after:
            in_row = _clamped(rows, tile_y, tap % taps[0]) == y.astype(INT32)
            lands = in_row & (_clamped(columns, tile_x, tap // taps[0]) == x_.astype(INT32))
        else:
            lands = tap == (kx * taps[0] + ky).astype(INT32)
        return tw.where(lands, x[source], zero_of(x))

    return like(x, image.compute((batch, channels, rows.size, columns.size), element))
