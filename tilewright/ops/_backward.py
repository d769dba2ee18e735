"""What the hand-declared gradients of windowed ops share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.dsl.grad import pull_back
from tilewright.dsl.handles import Tensor, array_of
from tilewright.dsl.spec import as_extents
from tilewright.dsl.tensors import Input
from tilewright.ops._layouts import Layout
from tilewright.ops._numbers import unquantised
from tilewright.ops._windows import Window


def adjoint(linear: Callable[[Tensor], Tensor], shape: Any, dy: Tensor) -> Tensor:
    """The transpose of a linear function of a tensor of `shape`, applied to `dy`."""
    x = Input("x", as_extents(shape), dy.dtype)
    return Tensor(pull_back([array_of(linear(Tensor(x)))], [array_of(dy)], [x])[0])


def check_gradient(dy: Tensor, image: Layout, window: Window) -> None:
    height, width = image.sizes("dy", unquantised("dy", dy))[2:4]
    tw.require(
        (height == window.counts[0]) & (width == window.counts[1]),
        f"dy has height and width {height, width}, but input_size={window.plane} with this kernel, stride and "
        f"padding gives {window.counts}",
    )
