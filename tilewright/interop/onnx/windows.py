"""Convolutions and pools: ONNX's ways to describe a window, in terms of the library's."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tilewright as tw
from tilewright import ops
from tilewright.dsl.dtypes import INT64
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.interop.onnx.integers import Dequantised, along, integer_product
from tilewright.interop.onnx.known import fixed_number
from tilewright.interop.onnx.table import Kind, translates
from tilewright.ops._attributes import Size, simplest, whole
from tilewright.ops._layouts import Layout, alike
from tilewright.ops._numbers import zero_of
from tilewright.ops._pooling import window_argmax, window_max, window_sum
from tilewright.ops._windows import Slide, Window

AUTO_PAD = {"auto_pad": ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")}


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


def _counted(slide: Slide, auto_pad: str, ceil_mode: int = 0) -> Slide:
    if auto_pad.startswith("SAME"):
        slide = slide.counted_same("image", auto_pad == "SAME_LOWER")
        return replace(slide, before=simplest(slide.before), after=simplest(slide.after))
    if auto_pad == "VALID":
        return replace(slide, before=0, after=0).counted("image")
    slide = slide.counted("image", bool(ceil_mode))
    starts_outside = (slide.count - 1) * slide.stride >= slide.size + slide.before
    return replace(slide, count=simplest(slide.count - tw.where(starts_outside, 1, 0))) if ceil_mode else slide


def at_most_three_axes(first: Kind) -> str | None:
    axes = 2 if first.rank is None else first.rank - 2
    return None if axes in (1, 2, 3) else f"{axes} spatial axes (1 to 3 are supported)"


def _by_rank(choices: Sequence[tw.Op], x: Tensor, w: Tensor, bias: Any, slides: list[Slide], **attributes: Any) -> Any:
    if refusal := at_most_three_axes(Kind(rank=x.ndim)):
        raise Error(refusal)
    attributes.update(stride=[slide.stride for slide in slides], dilation=[slide.dilation for slide in slides])
    padding = [slide.before for slide in slides] + [slide.after for slide in slides]
    return choices[len(slides) - 1](x, w, bias, padding=padding, **attributes)


def _with_bias(product: Any, x: Tensor, w: Tensor, bias: Any, depth: Size, channel_axis: int | None) -> Any:
    """`product(x, w, bias)`, as a sum of integers if that is what `x` and `w` stand for."""
    real = integer_product(product, x, w, depth, (channel_axis, 1))
    if real is None:
        return product(x, w, bias)
    return real if bias is None else real + along(bias, 1, real.ndim)


@translates("Conv", only=AUTO_PAD, refuses=at_most_three_axes)
def conv(
    x: Tensor, w: Tensor, bias: Any = None, *, auto_pad: str = "NOTSET", dilations: Any = None, group: int = 1,
    kernel_shape: Any = None, pads: Any = None, strides: Any = None,
) -> Any:  # fmt: skip
    slides = [_counted(each, auto_pad) for each in _bare(x.shape[2:], w.shape[2:], strides, dilations, pads)]
    product = functools.partial(_convolved, slides=slides, group=group)
    return _with_bias(product, x, w, bias, math.prod(w.shape[1:]), 0)


def _convolved(x: Tensor, w: Tensor, bias: Any = None, *, slides: list[Slide], group: int) -> Any:
    if not all(isinstance(slide.before, int) and isinstance(slide.after, int) for slide in slides):
        source, spans = x, [(slide.count - 1) * slide.stride + slide.span for slide in slides]
        shifts = [0, 0, *[slide.before for slide in slides]]
        x = alike(
            x, (*x.shape[:2], *spans), lambda *at: source.get(list(map(operator.sub, at, shifts)), zero_of(source))
        )
        slides = [replace(slide, before=0, after=0) for slide in slides]
    return _by_rank((ops.conv1d, ops.conv2d, ops.conv3d), x, w, bias, slides, groups=group)


@translates("ConvTranspose", only=AUTO_PAD, refuses=at_most_three_axes)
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
            slide = slide.sharing(simplest(tw.maximum(full + extras[d] - size, 0)), auto_pad != "SAME_UPPER")
        after = simplest(full - slide.before - size)
        if not isinstance(after, int):
            raise Error("output_shape needs an input of fixed size")
        slides[d], extras[d] = replace(slide, after=max(after, 0)), max(-after, 0)

    def product(x: Tensor, w: Tensor, bias: Any = None) -> Any:
        choices = ops.deconv1d, ops.deconv2d, ops.deconv3d
        return _by_rank(choices, x, w, bias, slides, groups=group, output_padding=extras)

    return _with_bias(product, x, w, bias, w.shape[0] * math.prod(w.shape[2:]), 1 if group == 1 else None)


def _pooling(x: Tensor, kernel: Any, strides: Any, dilations: Any, pads: Any, auto_pad: str, ceil: int) -> Window:
    return Window([_counted(each, auto_pad, ceil) for each in _bare(x.shape[2:], kernel, strides, dilations, pads)])


@translates("MaxPool", only=AUTO_PAD, results=2)
def _max_pool(
    x: Tensor, *, auto_pad: str = "NOTSET", ceil_mode: int = 0, dilations: Any = None, kernel_shape: Any,
    pads: Any = None, storage_order: int = 0, strides: Any = None, outputs: int,
) -> Any:  # fmt: skip
    window, image = _pooling(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode), Layout.channels_first(x)
    if (
        outputs == 1
        and isinstance(x, Dequantised)
        and x.stored.axis is None
        and (fixed_number(x.stored.scale) or 0) > 0
    ):
        return replace(x.stored, values=window_max(x.stored.values, image, window)).real(x.dtype)
    values = window_max(x, image, window)
    if outputs == 1:
        return values
    in_plane, plane = window_argmax(x, image, window), window.plane

    def position(n: Any, c: Any, *place: Any) -> Any:
        """Counted over the whole tensor."""
        found = flat = in_plane[n, c, *place].astype(INT64)
        if storage_order:
            flat = sum(found // math.prod(plane[d + 1 :]) % size * math.prod(plane[:d]) for d, size in enumerate(plane))
        return tw.where(found < 0, -1, (n * x.shape[1] + c) * math.prod(plane) + flat)

    return values, alike(x, values.shape, position)


@translates("AveragePool", only=AUTO_PAD, widens=True)
def _average_pool(
    x: Tensor, *, auto_pad: str = "NOTSET", ceil_mode: int = 0, count_include_pad: int = 0, dilations: Any = None,
    kernel_shape: Any, pads: Any = None, strides: Any = None,
) -> Tensor:  # fmt: skip
    window = _pooling(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    image, count_padding = Layout.channels_first(x), bool(count_include_pad)
    return window_sum(x, image, window, lambda total, place: total / window.cells(place, count_padding))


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
