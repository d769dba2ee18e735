"""Maximum and average pooling, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.dsl.dtypes import INT32, is_float, value_range
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import Reduce
from tilewright.dsl.handles import Tensor, axis_values
from tilewright.dsl.scalars import Scalar
from tilewright.ops._attributes import Size, flag, wholes
from tilewright.ops._backward import adjoint, check_gradient
from tilewright.ops._layouts import Formula, Layout, of_rank, spatial_letters
from tilewright.ops._numbers import Mean, like, zero_of
from tilewright.ops._unpooling import route
from tilewright.ops._windows import Window, sliding


def _window(plane: tuple[Size, ...], kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any) -> Window:
    taps = wholes("kernel", kernel, len(plane))
    return sliding(plane, taps, taps if stride is None else stride, padding, dilation, flag("ceil_mode", ceil_mode))


def window_argmax(x: Tensor, image: Layout, window: Window, eligible: Callable[[Any], Any] | None = None) -> Tensor:
    """Where in its plane each window has its first maximum, or -1 if it has no eligible cell."""
    tw.require(math.prod(window.plane) <= 2**31, "the positions in a plane of x do not fit int32")

    def element(n: Any, c: Any, *place: Any) -> Any:
        def cell(*taps: Any) -> Any:
            return x[image.at(n, c, *window.at(place, taps))]

        def counts(*taps: Any) -> Any:
            inside = window.inside(place, taps)
            return inside if eligible is None else tw.where(inside, eligible(cell(*taps)), False)

        tap = window.reduce(tw.argmax, cell, where=counts).node
        assert isinstance(tap, Reduce)
        # Labelled with the position itself, so that the winning tap need not be divided into row and column.
        label = window.flat(place, axis_values(tap.axes)).astype(INT32)
        return Scalar(tap.having(terms=(label.node, tap.terms[1])))

    return image.compute((*image.sizes("x", x)[:2], *window.counts), element)


def window_max(x: Tensor, image: Layout, window: Window, prepare: Callable[[Any], Any] = lambda v: v) -> Tensor:
    least = x.dtype.type(value_range(x.dtype)[0])

    def element(n: Any, c: Any, *place: Any) -> Any:
        return window.reduce(tw.max, lambda *taps: prepare(x.get(image.at(n, c, *window.at(place, taps)), least)))

    return like(x, image.compute((*image.sizes("x", x)[:2], *window.counts), element))


def _max_pool(rank: int) -> tw.Op:
    @of_rank(rank, "max_pool")
    def pool(
        x: Tensor,
        *,
        kernel: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        layout: str = "NC" + spatial_letters(rank),
    ) -> Any:
        """The maximum of each window and, if asked, its position in the plane. NaN wins, and padding never does."""
        image = Layout.named(layout, rank=rank)
        window = _window(image.sizes("x", x)[2:], kernel, stride, padding, dilation, ceil_mode)
        values = window_max(x, image, window)
        return (values, window_argmax(x, image, window)) if flag("return_indices", return_indices) else values

    return pool


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))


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


def window_sum(x: Tensor, image: Layout, window: Window, finish: Formula, term: Formula = lambda v: v) -> Tensor:
    """`finish(total, place)` for each window, where `total` adds up `term(value)`."""

    def element(n: Any, c: Any, *place: Any) -> Any:
        total = window.reduce(tw.sum, lambda *taps: term(x.get(image.at(n, c, *window.at(place, taps)), zero_of(x))))
        return finish(total, place)

    return image.compute((*image.sizes("x", x)[:2], *window.counts), element)


def window_mean(
    x: Tensor, image: Layout, window: Window, count_padding: bool, overhangs: bool, scale: Any = None, zero: Any = None
) -> Tensor:
    """Unless a last window `overhangs` the padding, counting the padding gives every window the same divisor."""
    area = math.prod(window.taps)
    mean = Mean(x, area, scale, zero)

    def finish(total: Any, place: Any) -> Any:
        return mean.of(
            total, area if count_padding and not overhangs else window.cells(place, count_padding, dense=True)
        )

    return mean.marked(window_sum(x, image, window, finish, mean.term))


def window_mean_backward(dy: Tensor, image: Layout, window: Window, count_padding: bool, overhangs: bool) -> Tensor:
    check_gradient(dy, image, window)
    if not is_float(dy.dtype):
        raise Error(f"dy must hold floats, not {dy.dtype}")
    shape = image.shape(*image.sizes("dy", dy)[:2], *window.plane)
    return adjoint(lambda x: window_mean(x, image, window, count_padding, overhangs), shape, dy)


def _avg_pool(rank: int) -> tw.Op:
    @of_rank(rank, "avg_pool")
    def pool(
        x: Tensor,
        *,
        kernel: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        layout: str = "NC" + spatial_letters(rank),
        out_scale: float | None = None,
        out_zero_point: int | None = None,
    ) -> Tensor:
        """The mean of each window. Integers are rounded to the nearest, ties to even."""
        image = Layout.named(layout, rank=rank)
        window = _window(image.sizes("x", x)[2:], kernel, stride, padding, 1, ceil_mode)
        count_padding = flag("count_include_pad", count_include_pad)
        return window_mean(x, image, window, count_padding, ceil_mode, out_scale, out_zero_point)

    return pool


avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))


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
