"""Copy out every window of an image, and add such copies back."""

from __future__ import annotations

from typing import Any

import tilewright as tw
from tilewright.dsl.handles import Tensor
from tilewright.ops._attributes import wholes
from tilewright.ops._backward import adjoint, check_gradient
from tilewright.ops._layouts import Layout, need_tensor
from tilewright.ops._numbers import like, zero_of
from tilewright.ops._windows import Window, sliding


def _layout(layout: Any, image_rank: int) -> Layout:
    return Layout.named(layout if layout is not None else "NHWCD4" if image_rank == 5 else "NCHW")


def _patches(x: Tensor, image: Layout, window: Window) -> Tensor:
    return image.of_patches().compute(
        (*image.sizes("x", x)[:2], *window.counts, *window.taps),
        lambda n, c, y, x_, ky, kx: x.get(image.at(n, c, *window.at((y, x_), (ky, kx))), zero_of(x)),
    )


@tw.op
def images2neibs(
    x: Tensor, *, kernel: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, layout: str | None = None
) -> Tensor:
    """Every window, on two new axes after the width. `layout` defaults to NCHW, or NHWCD4 for five axes."""
    image = _layout(layout, need_tensor("x", x).ndim)
    window = sliding(image.sizes("x", x)[2:], wholes("kernel", kernel), stride, padding, dilation)
    return like(x, _patches(x, image, window))


@tw.op
def images2neibs_backward(
    dy: Tensor,
    *,
    input_size: Any,
    kernel: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    layout: str | None = None,
) -> Tensor:
    """The gradient of `images2neibs`: each cell gets the sum of the elements of `dy` that were read from it."""
    image = _layout(layout, need_tensor("dy", dy).ndim - 2)
    window = sliding(image.plane("input_size", input_size), wholes("kernel", kernel), stride, padding, dilation)
    batch, channels, _, _, *taps = image.of_patches().sizes("dy", dy)
    tw.require(
        (taps[0] == window.taps[0]) & (taps[1] == window.taps[1]),
        f"dy holds windows of {tuple(taps)}, but kernel={kernel}",
    )
    check_gradient(dy, image.of_patches(), window)
    return adjoint(lambda x: _patches(x, image, window), image.shape(batch, channels, *window.plane), dy)
