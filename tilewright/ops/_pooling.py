"""Maximum and average pooling, and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.dsl.dtypes import INT32, is_float, value_range
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import Reduce
from tilewright.dsl.handles import Tensor, axis_values
from tilewright.dsl.scalars import Scalar
from tilewright.ops._attributes import Size, flag, pair, surely
from tilewright.ops._backward import adjoint, check_gradient
from tilewright.ops._layouts import Layout
from tilewright.ops._numbers import Mean, like, zero_of
from tilewright.ops._unpooling import route
from tilewright.ops._windows import Slide, Window, sliding


def _window(plane: tuple[Size, ...], kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any) -> Window:
    taps = pair("kernel", kernel)
    return sliding(plane, taps, taps if stride is None else stride, padding, dilation, flag("ceil_mode", ceil_mode))


def window_argmax(x: Tensor, image: Layout, window: Window, eligible: Callable[[Any], Any] | None = None) -> Tensor:
    """Where in its plane each window has its first maximum, or -1 if it has no eligible cell."""
    height, width = window.plane
    tw.require(height * width <= 2**31, "the positions in a plane of x do not fit int32")

    def element(n: Any, c: Any, y: Any, x_: Any) -> Any:
        def cell(ky: Any, kx: Any) -> Any:
            return x[image.at(n, c, *window.at(y, x_, ky, kx))]

        def counts(ky: Any, kx: Any) -> Any:
            inside = window.inside(y, x_, ky, kx)
            return inside if eligible is None else tw.where(inside, eligible(cell(ky, kx)), False)

        tap = tw.argmax(cell, over=window.taps, where=counts).node
        assert isinstance(tap, Reduce)
        # Labelled with the position itself, so that the winning tap need not be divided into row and column.
        label = window.flat(y, x_, *axis_values(tap.axes)).astype(INT32)
        return Scalar(tap.rebuild((tap.term, tap.where, tap.init, label.node)))

    return image.compute((*image.sizes("x", x)[:2], *window.counts), element)


def window_max(x: Tensor, image: Layout, window: Window, prepare: Callable[[Any], Any] = lambda v: v) -> Tensor:
    least = x.dtype.type(value_range(x.dtype)[0])

    def element(n: Any, c: Any, y: Any, x_: Any) -> Any:
        return tw.max(lambda ky, kx: prepare(x.get(image.at(n, c, *window.at(y, x_, ky, kx)), least)), over=window.taps)

    return like(x, image.compute((*image.sizes("x", x)[:2], *window.counts), element))


@tw.op
def max_pool2d(
    x: Tensor,
    *,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    layout: str = "NCHW",
) -> Any:
    """The maximum of each window and, if asked, its position in the plane. NaN wins, and padding never does."""
    image = Layout.named(layout)
    window = _window(image.sizes("x", x)[2:], kernel, stride, padding, dilation, ceil_mode)
    values = window_max(x, image, window)
    return (values, window_argmax(x, image, window)) if flag("return_indices", return_indices) else values


@tw.op
def max_pool2d_backward(
    dy: Tensor,
    indices: Tensor,
    *,
    input_size: Any,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    layout: str = "NCHW",
) -> Tensor:
    """The gradient of `max_pool2d`: each of `dy` is added to the cell that its index names."""
    image = Layout.named(layout)
    window = _window(image.plane("input_size", input_size), kernel, stride, padding, dilation, ceil_mode)
    check_gradient(dy, image, window)
    return route(dy, indices, image, window, "add")


def _cells(slide: Slide, window: Any, count_padding: bool) -> Any:
    """How many cells of a window count towards its average; 1 if none does."""
    low, high = (-slide.before, slide.size + slide.after) if count_padding else (0, slide.size)
    if surely(slide.at(0, 0) >= low) and surely(slide.at(slide.count - 1, slide.kernel) <= high):
        return slide.kernel
    start = slide.at(window, 0)
    return tw.maximum(tw.minimum(start + slide.kernel, high) - tw.maximum(start, low), 1)


def window_mean(
    x: Tensor, image: Layout, window: Window, count_padding: bool, overhangs: bool, scale: Any = None, zero: Any = None
) -> Tensor:
    """Unless a last window `overhangs` the padding, counting the padding gives every window the same divisor."""
    area = window.rows.kernel * window.columns.kernel
    mean = Mean(x, area, scale, zero)

    def element(n: Any, c: Any, y: Any, x_: Any) -> Any:
        def term(ky: Any, kx: Any) -> Any:
            return mean.term(x.get(image.at(n, c, *window.at(y, x_, ky, kx)), zero_of(x)))

        varying = _cells(window.rows, y, count_padding) * _cells(window.columns, x_, count_padding)
        return mean.of(tw.sum(term, over=window.taps), area if count_padding and not overhangs else varying)

    return mean.marked(image.compute((*image.sizes("x", x)[:2], *window.counts), element))


def window_mean_backward(dy: Tensor, image: Layout, window: Window, count_padding: bool, overhangs: bool) -> Tensor:
    check_gradient(dy, image, window)
    if not is_float(dy.dtype):
        raise Error(f"dy must hold floats, not {dy.dtype}")
    shape = image.shape(*image.sizes("dy", dy)[:2], *window.plane)
    return adjoint(lambda x: window_mean(x, image, window, count_padding, overhangs), shape, dy)


@tw.op
def avg_pool2d(
    x: Tensor,
    *,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str = "NCHW",
    out_scale: float | None = None,
    out_zero_point: int | None = None,
) -> Tensor:
    """The mean of each window. Integers are rounded to the nearest, ties to even."""
    image = Layout.named(layout)
    window = _window(image.sizes("x", x)[2:], kernel, stride, padding, 1, ceil_mode)
    count_padding = flag("count_include_pad", count_include_pad)
    return window_mean(x, image, window, count_padding, ceil_mode, out_scale, out_zero_point)


@tw.op
def avg_pool2d_backward(
    dy: Tensor,
    *,
    input_size: Any,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str = "NCHW",
) -> Tensor:
    """The gradient of `avg_pool2d`."""
    image = Layout.named(layout)
    window = _window(image.plane("input_size", input_size), kernel, stride, padding, 1, ceil_mode)
    return window_mean_backward(dy, image, window, flag("count_include_pad", count_include_pad), ceil_mode)
