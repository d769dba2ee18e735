"""Convolution and transposed convolution, along one, two or three axes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.dsl.dtypes import FLOAT32, INT64, is_float, is_integer, working_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.ops._activations import activation_named
from tilewright.ops._attributes import Size, margins, settled, spatial_names, whole, wholes
from tilewright.ops._layouts import (
    LANES,
    Layout,
    need_tensor,
    of_rank,
    place_names,
    spatial_letters,
    tap_names,
    with_axes,
)
from tilewright.ops._numbers import output_scale, per_channel, stored, zero_of
from tilewright.ops._windows import Slide, Window, sliding


class _Filter:
    """The weights, read as (o, i, *taps) within a group. `whole_axis`, "O" or "I", runs over all groups."""

    def __init__(self, w: Any, weight_layout: Any, groups: Any, whole_axis: str, rank: int) -> None:
        self.w, self.whole_axis, self.letters = need_tensor("w", w), whole_axis, "OI" + spatial_letters(rank)
        self.order = str(weight_layout).strip().upper()
        if rank == 1:
            self.order = self.order.replace("L", "W")
        if sorted(self.order) != sorted(self.letters):
            listed = f"{', '.join(self.letters[:-1])} and W"
            raise Error(f"weight_layout must be the letters {listed} in some order, not {weight_layout!r}")
        if w.ndim != rank + 2:
            raise Error(f"w has shape {w.shape}, but weight_layout={self.order!r} has {rank + 2} axes")
        self.groups = whole("groups", groups, 1)
        sizes = dict(zip(self.order, w.shape, strict=True))
        total = sizes[whole_axis]
        tw.require(total % self.groups == 0, f"groups={groups} does not divide the {total} channels of w")
        for letter in self.letters[2:]:
            tw.require(sizes[letter] >= 1, f"the kernel of w, shape {w.shape}, is empty")
        sizes[whole_axis] = total // self.groups
        self.outputs, self.inputs, self.taps = sizes["O"], sizes["I"], [sizes[each] for each in self.letters[2:]]
        if w.axis not in (None, self.order.index("O")):
            raise Error(f"w may have a scale per output channel, axis {self.order.index('O')}, not axis {w.axis}")

    def __getitem__(self, position: tuple[Any, ...]) -> Any:
        at = dict(zip(self.letters, position, strict=True))
        return self.w[tuple(at[axis] for axis in self.order)]

    def for_each_output(self, values: Any) -> Any:
        """Scales or zero points along the O axis, for the outputs of all groups."""
        return np.tile(values, self.groups) if np.ndim(values) and self.whole_axis == "I" else values

    def check_channels(self, layout: Layout, channels: Size) -> None:
        taken = self.inputs * self.groups
        tw.require(
            channels == ((taken + LANES - 1) // LANES * LANES if layout.blocked else taken),
            f"x has {channels} channels in layout={layout.name!r}, but w of shape {self.w.shape} takes {taken} "
            f"with weight_layout={self.order!r} and groups={self.groups}",
        )


class _Arithmetic:
    """The products that a convolution adds up, and the way from their sum to an element of the result."""

    def __init__(
        self, x: Tensor, weights: _Filter, bias: Any, activation: Any, alpha: Any, out_scale: Any, out_zero_point: Any
    ) -> None:
        self.x, self.weights, self.bias = x, weights, bias
        self.dtype = working_dtype(x.dtype)
        self._activate = activation_named(activation, alpha)
        self._scales_freely = activation is None or activation.strip().lower() in ("relu", "leaky_relu")
        for name, other in {"w": weights.w, **({} if bias is None else {"bias": need_tensor("bias", bias)})}.items():
            alike = working_dtype(other.dtype) == self.dtype or name == "bias" and is_integer(self.dtype)
            if not alike or is_float(other.dtype) != is_float(x.dtype):
                wanted = self.dtype if name == "bias" and is_integer(self.dtype) else x.dtype
                raise Error(f"x is {x.dtype}, but {name} is {other.dtype}: convert {name} to {wanted}")
        if bias is not None:
            count = weights.outputs * weights.groups
            fits = bias.ndim == 1 and bias.shape[0] == count
            tw.require(fits, f"bias has shape {bias.shape}, but there are {count} output channels")
        if (x.scale is None) != (weights.w.scale is None):
            raise Error("x and w must both be quantised, or neither: give each a scale")
        if x.scale is not None and out_scale is None:
            raise Error("x is quantised, so out_scale is needed")
        if bias is not None and bias.scale is not None:
            self._check_bias_scale()
        if x.scale is not None and max(x.dtype.itemsize, weights.w.dtype.itemsize) > 1:
            self.dtype = INT64  # a few products of 16-bit values overflow int32
        self.scale, self.zero = output_scale(x, out_scale, 0 if x.scale and out_zero_point is None else out_zero_point)
        if is_integer(self.dtype) and x.scale is None and activation not in (None, "relu"):
            raise Error(f"activation={activation!r} needs floats or quantised data, not plain {x.dtype}")

    def _unit(self) -> Any:
        """What 1 in the sum of quantised products stands for, in each output channel."""
        return np.asarray(self.weights.for_each_output(self.weights.w.scale)) * self.x.scale

    def _check_bias_scale(self) -> None:
        """The bias is added to that sum as it is stored."""
        bias = self.bias
        if self.x.scale is None or np.any(bias.zero_point) or not np.allclose(bias.scale, self._unit(), 1e-4, 0):
            raise Error("a quantised bias must have zero_point 0, and the scale of x times that of w")

    def product(self, pixel: Any, weight: Any, channel: Any) -> Any:
        pixel, weight = pixel.astype(self.dtype), weight.astype(self.dtype)
        zeros = self.weights.for_each_output(self.weights.w.zero_point or 0)
        pixel = pixel - self.x.zero_point if self.x.zero_point else pixel
        return pixel * (weight - per_channel(zeros, channel, self.dtype) if np.any(zeros) else weight)

    def finish(self, total: Any, channel: Any) -> Any:
        if self.bias is not None:
            total = total + self.bias[channel].astype(self.dtype)
        if self.scale is None:
            return self._activate(total).astype(self.x.dtype if is_float(self.dtype) else self.dtype)
        unit = self._unit()
        if self._scales_freely:
            steps = self._activate(total.astype(FLOAT32) * per_channel(unit / self.scale, channel, FLOAT32))
        else:
            steps = self._activate(total.astype(FLOAT32) * per_channel(unit, channel, FLOAT32)) / self.scale
        return stored(steps, self.zero, self.x.dtype)


def _conv(rank: int) -> tw.Op:
    @of_rank(rank, "conv")
    def conv(
        x: Tensor,
        w: Tensor,
        bias: Tensor | None = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        activation: str | None = None,
        alpha: float | None = None,
        layout: str = "NC" + spatial_letters(rank),
        weight_layout: str = "OI" + spatial_letters(rank),
        out_scale: float | None = None,
        out_zero_point: int | None = None,
    ) -> Tensor:
        """Cross-correlate images with a filter, add a bias, and apply an activation."""
        image, weights = Layout.named(layout, rank=rank), _Filter(w, weight_layout, groups, "O", rank)
        batch, channels, *plane = image.sizes("x", x)
        weights.check_channels(image, channels)
        window = sliding(plane, weights.taps, stride, padding, dilation)
        arithmetic = _Arithmetic(x, weights, bias, activation, alpha, out_scale, out_zero_point)

        def element(n: Any, c: Any, *place: Any) -> Any:
            first = c // weights.outputs * weights.inputs if groups > 1 else 0

            def term(i: Any, *taps: Any) -> Any:
                pixel = x.get(image.at(n, first + i, *window.at(place, taps)), zero_of(x))
                return arithmetic.product(pixel, weights[c, i, *taps], c)

            total = tw.sum(with_axes(["i", *tap_names(rank)], term), over=(weights.inputs, *weights.taps))
            return arithmetic.finish(total, c)

        result = image.compute((batch, weights.outputs * groups, *window.counts), element)
        return result.quantised(arithmetic.scale, arithmetic.zero)

    return conv


def _spread(what: str, slide: Slide, padding: Any, extra: int, wanted: Size) -> Slide:
    """`slide` with the size of the output, and the cells cropped before it."""
    count, stride = slide.count, slide.stride
    tw.require(count >= 1, f"the {what} of x must be at least 1")
    tw.require(extra < max(stride, slide.dilation), f"output_padding={extra} must be less than the stride or dilation")
    full = (count - 1) * stride + slide.span + extra
    if padding == "same":
        size = count * stride if wanted is None else wanted
        least, most = (count - 1) * stride + 1, count * stride
        before = settled(tw.maximum(full - size, 0)) // 2
    else:
        before, after = (0, 0) if padding == "valid" else padding
        least = full - before - after
        size, most = least if wanted is None else wanted, least if extra else least + stride - 1
        tw.require(size >= 1, f"padding of {before} and {after} leaves nothing of the {what}, {full}")
    if wanted is not None:
        tw.require(
            (size >= least) & (size <= most),
            f"output_size asks for {what} {size}, but this stride and padding give {least} to {most}",
        )
    return replace(slide, size=size, before=before)


def _overlapping_copies(arithmetic: _Arithmetic, image: Layout, window: Window, batch: Size) -> Tensor:
    """The sum of a copy of the filter for each pixel of the input."""
    x, weights, rank = arithmetic.x, arithmetic.weights, image.rank
    over = {"g": weights.groups} if weights.groups > 1 else {}  # a single group needs no axis
    over.update(n=batch, i=weights.inputs, **dict(zip(place_names(rank), window.counts, strict=True)))
    over.update(c=weights.outputs, **dict(zip(tap_names(rank), window.taps, strict=True)))

    def parts(point: tuple[Any, ...]) -> tuple[Any, ...]:
        g, n, i, *rest = point if "g" in over else (0, *point)
        return g, n, i, rest[:rank], rest[rank], rest[rank + 1 :]

    def target(*point: Any) -> Any:
        g, n, _, place, c, taps = parts(point)
        return image.at(n, g * weights.outputs + c, *window.at(place, taps))

    def term(*point: Any) -> Any:
        g, n, i, place, c, taps = parts(point)
        source = g * weights.inputs + i
        return arithmetic.product(x[image.at(n, source, *place)], weights[c, source, *taps], g * weights.outputs + c)

    shape = image.shape(batch, weights.outputs * weights.groups, *window.plane)
    return tw.scatter(shape, list(over.values()), with_axes(list(over), target), term, name="sum")


def _deconv(rank: int) -> tw.Op:
    @of_rank(rank, "deconv")
    def deconv(
        x: Tensor,
        w: Tensor,
        bias: Tensor | None = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        output_size: Any = None,
        dilation: Any = 1,
        groups: int = 1,
        activation: str | None = None,
        alpha: float | None = None,
        layout: str = "NC" + spatial_letters(rank),
        weight_layout: str = "IO" + spatial_letters(rank),
        out_scale: float | None = None,
        out_zero_point: int | None = None,
    ) -> Tensor:
        """Transposed convolution: each pixel adds a copy of the filter to the output, whose border `padding` crops."""
        image, weights = Layout.named(layout, rank=rank), _Filter(w, weight_layout, groups, "I", rank)
        batch, channels, *plane = image.sizes("x", x)
        weights.check_channels(image, channels)
        steps = zip(weights.taps, wholes("stride", stride, rank), wholes("dilation", dilation, rank), strict=True)
        slides = [Slide(0, *each, 0, 0, count) for each, count in zip(steps, plane, strict=True)]
        wanted = (None,) * rank if output_size is None else image.plane("output_size", output_size)
        extra = wholes("output_padding", output_padding, rank, 0)
        window = Window(list(map(_spread, spatial_names(rank), slides, margins(padding, rank), extra, wanted)))
        arithmetic = _Arithmetic(x, weights, bias, activation, alpha, out_scale, out_zero_point)
        total = _overlapping_copies(arithmetic, image, window, batch)
        result = image.compute(
            (batch, weights.outputs * groups, *window.plane),
            lambda n, c, *place: arithmetic.finish(total[image.at(n, c, *place)], c),
        )
        return result.quantised(arithmetic.scale, arithmetic.zero)

    return deconv


conv1d, conv2d, conv3d = map(_conv, (1, 2, 3))
deconv1d, deconv2d, deconv3d = map(_deconv, (1, 2, 3))
