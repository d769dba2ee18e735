"""The geometry of a window that slides over any number of axes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tilewright as tw
from tilewright.ops._attributes import Size, margins, settled, spatial_names, surely, wholes
from tilewright.ops._layouts import Formula, tap_names, with_axes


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

    def counted_same(self, what: str, extra_first: bool = False) -> Slide:
        """With a window for each `stride` cells, and the padding that takes. An odd cell of it goes at the end."""
        tw.require(self.size >= 1, f"the {what} of the image must be at least 1")
        count = (self.size + self.stride - 1) // self.stride
        if self.stride == 1:
            return replace(self.sharing(self.span - 1, extra_first), count=count)
        needed = settled(tw.maximum((count - 1) * self.stride + self.span - self.size, 0))
        return replace(self.sharing(needed, extra_first), count=count)

    def sharing(self, total: Size, extra_first: bool = False) -> Slide:
        """With `total` cells of padding between the two ends."""
        before = total - total // 2 if extra_first else total // 2
        return replace(self, before=before, after=total - before)

    def cells(self, window: Any, count_padding: bool, dense: bool) -> Any:
        """How many taps of a window count towards its average; 1 if none does. `dense` promises a dilation of 1."""
        low, high = (-self.before, self.size + self.after) if count_padding else (0, self.size)
        if surely(self.at(0, 0) >= low) and surely(self.at(self.count - 1, self.kernel - 1) < high):
            return self.kernel
        start = self.at(window, 0)
        if dense:
            return tw.maximum(tw.minimum(start + self.kernel, high) - tw.maximum(start, low), 1)
        first, end = (tw.clip(-((start - edge) // self.dilation), 0, self.kernel) for edge in (low, high))
        return tw.maximum(end - first, 1)


@dataclass(frozen=True)
class Window:
    """A slide for each spatial axis. A `place` says which window, and `taps` which of its cells."""

    slides: Sequence[Slide]

    @property
    def taps(self) -> tuple[Size, ...]:
        return tuple(slide.kernel for slide in self.slides)

    @property
    def counts(self) -> tuple[Size, ...]:
        return tuple(slide.count for slide in self.slides)

    @property
    def plane(self) -> tuple[Size, ...]:
        return tuple(slide.size for slide in self.slides)

    def at(self, place: Sequence[Any], taps: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(Slide.at, self.slides, place, taps))

    def inside(self, place: Sequence[Any], taps: Sequence[Any]) -> Any:
        return functools.reduce(operator.and_, map(Slide.inside, self.slides, place, taps))

    def flat(self, place: Sequence[Any], taps: Sequence[Any]) -> Any:
        """The row-major position of a tap in the plane."""
        position = 0
        for size, cell in zip(self.plane, self.at(place, taps), strict=True):
            position = position * size + cell
        return position

    def cells(self, place: Sequence[Any], count_padding: bool, dense: bool = False) -> Any:
        return math.prod(slide.cells(i, count_padding, dense) for slide, i in zip(self.slides, place, strict=True))

    def reduce(self, reduction: Formula, term: Formula, **keywords: Any) -> Any:
        """`reduction` of `term(*taps)`."""
        return reduction(with_axes(tap_names(len(self.slides)), term), over=self.taps, **keywords)


def _slide(what: str, size: Size, kernel: Size, stride: int, dilation: int, padding: Any, ceil_mode: bool) -> Slide:
    bare = Slide(size, kernel, stride, dilation, 0, 0)
    if padding == "same":
        return bare.counted_same(what)
    padded = bare if padding == "valid" else replace(bare, before=padding[0], after=padding[1])
    slide = padded.counted(what, ceil_mode)
    if not ceil_mode or slide.after + stride <= slide.span:
        return slide
    # As in PyTorch, the window that rounding up adds must start before the image ends.
    if slide.after >= slide.span:
        return padded.counted(what)
    return replace(slide, count=(size + slide.before + stride - 1) // stride)


def sliding(
    plane: Sequence[Size], taps: Sequence[Size], stride: Any, padding: Any, dilation: Any, ceil_mode: bool = False
) -> Window:
    rank = len(plane)
    steps = wholes("stride", stride, rank), wholes("dilation", dilation, rank)
    return Window(
        list(map(_slide, spatial_names(rank), plane, taps, *steps, margins(padding, rank), [ceil_mode] * rank))
    )
