"""Convolutions and pools. Pools of any rank are written here, on the library's geometry of a sliding window."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tilewright as tw
from tilewright import ops
from tilewright.dsl.dtypes import INT64, value_range
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.interop.onnx.known import simplest
from tilewright.interop.onnx.shapes import alike, squeeze, with_unit_axes
from tilewright.interop.onnx.table import Kind, translates
from tilewright.ops._attributes import Size, surely, whole
from tilewright.ops._layouts import Formula, with_axes
from tilewright.ops._numbers import zero_of
from tilewright.ops._windows import Slide

_AUTO_PAD = {"auto_pad": ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")}


def _per_axis(name: str, given: Any, count: int, least: int) -> list[int]:
    if given and len(given) != count:
        raise Error(f"{name}={given} should have {count} entries")
    return [whole(name, each, least) for each in given or [least] * count]


def _bare(plane: Sequence[Size], kernel: Sequence[Size], strides: Any, dilations: Any, pads: Any) -> list[Slide]:
    """With their explicit padding, and not yet counted."""
    rank = len(plane)
    tw.require(rank == len(kernel) > 0, f"a kernel of shape {tuple(kernel)} does not fit {rank} spatial axes")
    for taps in kernel:
        tw.require(taps >= 1, f"the kernel of shape {tuple(kernel)} is empty")
    sides = _per_axis("pads", pads, 2 * rank, 0)
    steps = _per_axis("strides", strides, rank, 1), _per_axis("dilations", dilations, rank, 1)
    return list(map(Slide, plane, kernel, *steps, sides[:rank], sides[rank:]))


def _sharing(slide: Slide, total: Size, auto_pad: str) -> Slide:
    total = simplest(tw.maximum(total, 0))
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return replace(slide, before=before, after=total - before)


def _counted(slide: Slide, auto_pad: str, ceil_mode: int = 0) -> Slide:
    if auto_pad.startswith("SAME"):
        count = (slide.size + slide.stride - 1) // slide.stride
        return replace(_sharing(slide, (count - 1) * slide.stride + slide.span - slide.size, auto_pad), count=count)
    if auto_pad == "VALID":
        return replace(slide, before=0, after=0).counted("image")
    slide = slide.counted("image", bool(ceil_mode))
    starts_outside = (slide.count - 1) * slide.stride >= slide.size + slide.before
    return replace(slide, count=simplest(slide.count - tw.where(starts_outside, 1, 0))) if ceil_mode else slide


def _at_most_two_axes(first: Kind) -> str | None:
    axes = 2 if first.rank is None else first.rank - 2
    return None if axes in (1, 2) else f"{axes} spatial axes (1 or 2 are supported)"


def _as_2d(op: Any, x: Tensor, w: Tensor, bias: Any, slides: list[Slide], **attributes: Any) -> Any:
    if refusal := _at_most_two_axes(Kind(rank=x.ndim)):
        raise Error(refusal)
    if x.ndim == 3:
        x, w = with_unit_axes(x, [2]), with_unit_axes(w, [2])
    rows, columns = [Slide(1, 1, 1, 1, 0, 0), *slides][-2:]
    attributes.update(stride=(rows.stride, columns.stride), dilation=(rows.dilation, columns.dilation))
    result = op(x, w, bias, padding=(rows.before, columns.before, rows.after, columns.after), **attributes)
    return result if len(slides) == 2 else squeeze(result, [2])


@translates("Conv", only=_AUTO_PAD, refuses=_at_most_two_axes)
def _conv(
    x: Tensor, w: Tensor, bias: Any = None, *, auto_pad: str = "NOTSET", dilations: Any = None, group: int = 1,
    kernel_shape: Any = None, pads: Any = None, strides: Any = None,
) -> Any:  # fmt: skip
    slides = [_counted(each, auto_pad) for each in _bare(x.shape[2:], w.shape[2:], strides, dilations, pads)]
    if not all(isinstance(slide.before, int) and isinstance(slide.after, int) for slide in slides):
        source, spans = x, [(slide.count - 1) * slide.stride + slide.span for slide in slides]
        shifts = [0, 0, *[slide.before for slide in slides]]
        x = alike(
            x, (*x.shape[:2], *spans), lambda *at: source.get(list(map(operator.sub, at, shifts)), zero_of(source))
        )
        slides = [replace(slide, before=0, after=0) for slide in slides]
    return _as_2d(ops.conv2d, x, w, bias, slides, groups=group)


@translates("ConvTranspose", only=_AUTO_PAD, refuses=_at_most_two_axes)
def _conv_transpose(
    x: Tensor, w: Tensor, bias: Any = None, *, auto_pad: str = "NOTSET", dilations: Any = None, group: int = 1,
    kernel_shape: Any = None, output_padding: Any = None, output_shape: Any = None, pads: Any = None,
    strides: Any = None,
) -> Any:  # fmt: skip
    slides = _bare(x.shape[2:], w.shape[2:], strides, dilations, None if auto_pad == "VALID" else pads)
    extras = _per_axis("output_padding", output_padding, len(slides), 0)
    for d, slide in enumerate(slides):
        full = (slide.size - 1) * slide.stride + slide.span
        size = full + extras[d] - slide.before - slide.after
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[d - len(slides)] if output_shape else slide.size * slide.stride
            slide = _sharing(slide, full + extras[d] - size, auto_pad)
        after = simplest(full - slide.before - size)
        if not isinstance(after, int):
            raise Error("output_shape needs an input of fixed size")
        slides[d], extras[d] = replace(slide, after=max(after, 0)), max(-after, 0)
    return _as_2d(ops.deconv2d, x, w, bias, slides, groups=group, output_padding=[0, *extras][-2:])


class _Pool:
    def __init__(
        self, x: Tensor, kernel: Any, strides: Any, dilations: Any, pads: Any, auto_pad: str, ceil: int
    ) -> None:
        self.x = x
        self.slides = [_counted(each, auto_pad, ceil) for each in _bare(x.shape[2:], kernel, strides, dilations, pads)]

    def compute(self, formula: Formula) -> Tensor:
        return alike(self.x, (*self.x.shape[:2], *[slide.count for slide in self.slides]), formula)

    def cell(self, at: Sequence[Any], taps: Sequence[Any]) -> list[Any]:
        return [*at[:2], *[slide.at(i, tap) for slide, i, tap in zip(self.slides, at[2:], taps, strict=True)]]

    def reduce(self, reduction: Formula, term: Formula, at: Sequence[Any], **keywords: Any) -> Any:
        names = [f"k{d}" for d in range(len(self.slides) - 2)] + ["ky", "kx"][-len(self.slides) :]
        over = [slide.kernel for slide in self.slides]
        return reduction(with_axes(names, lambda *taps: term(self.cell(at, taps))), over, **keywords)


@translates("MaxPool", only=_AUTO_PAD, results=2)
def _max_pool(
    x: Tensor, *, auto_pad: str = "NOTSET", ceil_mode: int = 0, dilations: Any = None, kernel_shape: Any,
    pads: Any = None, storage_order: int = 0, strides: Any = None, outputs: int,
) -> Any:  # fmt: skip
    pool = _Pool(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    least = x.dtype.type(value_range(x.dtype)[0])
    values = pool.compute(lambda *at: pool.reduce(tw.max, lambda cell: x.get(cell, least), at))

    def position(*at: Any) -> Any:
        """Counted over the whole tensor."""

        def inside(*taps: Any) -> Any:
            return functools.reduce(operator.and_, map(Slide.inside, pool.slides, at[2:], taps))

        winner = pool.reduce(tw.argmax, lambda cell: x[cell], at, where=inside)
        taps = [winner // math.prod(kernel_shape[d + 1 :]) % size for d, size in enumerate(kernel_shape)]
        cell, flat = pool.cell(at, [tap.astype(INT64) for tap in taps]), 0
        for d in [0, 1, *range(2, x.ndim)[:: -1 if storage_order else 1]]:
            flat = flat * x.shape[d] + cell[d]
        return tw.where(winner < 0, -1, flat)

    return values if outputs == 1 else (values, pool.compute(position))


def _cells(slide: Slide, window: Any, count_padding: int) -> Any:
    """How many taps of a window count towards its average."""
    low, high = (-slide.before, slide.size + slide.after) if count_padding else (0, slide.size)
    if surely(slide.at(0, 0) >= low) and surely(slide.at(slide.count - 1, slide.kernel - 1) < high):
        return slide.kernel
    first, end = (tw.clip(-((slide.at(window, 0) - edge) // slide.dilation), 0, slide.kernel) for edge in (low, high))
    return tw.maximum(end - first, 1)


@translates("AveragePool", only=_AUTO_PAD, widens=True)
def _average_pool(
    x: Tensor, *, auto_pad: str = "NOTSET", ceil_mode: int = 0, count_include_pad: int = 0, dilations: Any = None,
    kernel_shape: Any, pads: Any = None, strides: Any = None,
) -> Tensor:  # fmt: skip
    pool = _Pool(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)

    def element(*at: Any) -> Any:
        count = math.prod(_cells(slide, i, count_include_pad) for slide, i in zip(pool.slides, at[2:], strict=True))
        return pool.reduce(tw.sum, x.get, at) / count

    return pool.compute(element)


@translates("MaxUnpool", known=("output_shape",))
def _max_unpool(
    x: Tensor, indices: Tensor, output_shape: Any = None, *, kernel_shape: Any, pads: Any = None, strides: Any = None
) -> Any:
    """Unlike PyTorch's, these indices count over the whole result and need not lie in their windows."""
    slides = _bare(x.shape[2:], kernel_shape, strides, None, pads)
    shape = output_shape or (*x.shape[:2], *[(s.size - 1) * s.stride + s.kernel - s.before - s.after for s in slides])
    for own, other in zip(x.shape, indices.shape, strict=True):
        tw.require(own == other, f"the indices have shape {indices.shape}, but the values have {x.shape}")
    flat = tw.scatter(
        math.prod(shape), x.shape, lambda *at: indices[at], lambda *at: x[at], combine="set", outside="error"
    )
    return ops.reshape(flat, shape=shape)


@translates("Col2Im", known=("image_shape", "block_shape"))
def _col2im(
    x: Tensor, image_shape: Any, block_shape: Any, *, dilations: Any = None, pads: Any = None, strides: Any = None
) -> Any:
    slides = [slide.counted("image") for slide in _bare(image_shape, block_shape, strides, dilations, pads)]
    counts, area, rank = [slide.count for slide in slides], math.prod(block_shape), len(slides)
    tw.require(x.shape[2] == math.prod(counts), f"the input has {x.shape[2]} blocks, but the image holds {counts}")
    tw.require(x.shape[1] % area == 0, f"blocks of {area} cells do not divide the {x.shape[1]} rows of the input")
    blocks = ops.reshape(x, shape=(x.shape[0], x.shape[1] // area, *block_shape, *counts))
    return tw.scatter(
        (*blocks.shape[:2], *image_shape),
        blocks.shape,
        lambda n, c, *at: (n, c, *map(Slide.at, slides, at[rank:], at[:rank])),
        lambda *at: blocks[at],
    ).astype(x.dtype)
