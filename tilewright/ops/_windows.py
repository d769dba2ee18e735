"""The geometry of a window that slides over an image."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops._attributes import Size, margins, pair, settled


@dataclass(frozen=True)
class Slide:
    """Along one axis of `size` cells, `count` windows of `kernel` taps, the first starting at `-before`."""

    size: Size
    kernel: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    count: Size = 0

    @property
    def span(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    def at(self, window: Any, tap: Any) -> Any:
        return window * self.stride + tap * self.dilation - self.before

    def inside(self, window: Any, tap: Any) -> Any:
        cell = self.at(window, tap)
        return (cell >= 0) & (cell < self.size)

    def counted(self, what: str, round_up: bool = False) -> Slide:
        """With as many windows as fit. `round_up` adds one for cells left over."""
        room = self.size + self.before + self.after - self.span + (self.stride - 1) * round_up
        tw.require(self.size >= 1, f"the {what} of the image must be at least 1")
        tw.require(
            room >= 0,
            f"kernel {self.kernel} with dilation {self.dilation} does not fit the {what}, "
            f"{self.size} with padding {self.before} and {self.after}",
        )
        return replace(self, count=room // self.stride + 1)


class Window(NamedTuple):
    rows: Slide
    columns: Slide

    @property
    def taps(self) -> tuple[Size, Size]:
        return self.rows.kernel, self.columns.kernel

    @property
    def counts(self) -> tuple[Size, Size]:
        return self.rows.count, self.columns.count

    @property
    def plane(self) -> tuple[Size, Size]:
        return self.rows.size, self.columns.size

    def at(self, y: Any, x: Any, ky: Any, kx: Any) -> tuple[Any, Any]:
        return self.rows.at(y, ky), self.columns.at(x, kx)

    def inside(self, y: Any, x: Any, ky: Any, kx: Any) -> Any:
        return self.rows.inside(y, ky) & self.columns.inside(x, kx)

    def flat(self, y: Any, x: Any, ky: Any, kx: Any) -> Any:
        """The row-major position of a tap in the plane."""
        return self.rows.at(y, ky) * self.columns.size + self.columns.at(x, kx)


def _slide(what: str, size: Size, kernel: Size, stride: int, dilation: int, padding: Any, ceil_mode: bool) -> Slide:
    bare = Slide(size, kernel, stride, dilation, 0, 0)
    if padding == "same":
        count = (size + stride - 1) // stride
        needed = bare.span - 1 if stride == 1 else settled(tw.maximum((count - 1) * stride + bare.span - size, 0))
        tw.require(size >= 1, f"the {what} of the image must be at least 1")
        return replace(bare, before=needed // 2, after=needed - needed // 2, count=count)
    padded = bare if padding == "valid" else replace(bare, before=padding[0], after=padding[1])
    slide = padded.counted(what, ceil_mode)
    if not ceil_mode or slide.after + stride <= slide.span:
        return slide
    # As in PyTorch, the window that rounding up adds must start before the image ends.
    if slide.after >= slide.span:
        return padded.counted(what)
    return replace(slide, count=(size + slide.before + stride - 1) // stride)


def sliding(
    plane: tuple[Size, ...], taps: tuple[Size, Size], stride: Any, padding: Any, dilation: Any, ceil_mode: bool = False
) -> Window:
    settings = ("height", "width"), plane, taps, pair("stride", stride), pair("dilation", dilation), margins(padding)
    return Window(*map(_slide, *settings, (ceil_mode, ceil_mode)))
