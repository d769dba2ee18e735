"""What ops compute in, and how they get back to the dtype and scale of their result."""

from __future__ import annotations

from typing import Any

import numpy as np

import tilewright as tw
from tilewright.dsl.dtypes import FLOAT32, INT32, INT64, UINT64, DType, is_float, is_integer, value_range, working_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.dsl.scalars import as_scalar
from tilewright.ops._attributes import Size, real, simple_fraction, whole
from tilewright.ops._layouts import need_tensor


def zero_of(x: Tensor) -> Any:
    """The stored value that stands for 0."""
    return x.dtype.type(x.zero_point or 0)


def like(x: Tensor, result: Tensor) -> Tensor:
    """`result`, which holds values moved from `x`, with its scale and zero point."""
    return result.quantised(x.scale, x.zero_point)


def unquantised(name: str, given: Any) -> Tensor:
    if need_tensor(name, given).scale is not None:
        raise Error(f"{name} is quantised, which this op does not take: pass it through ops.dequantize")
    return need_tensor(name, given)


def per_channel(values: Any, channel: Any, dtype: DType) -> Any:
    """One number, or that of `channel` if there is one for each."""
    array = np.asarray(values, dtype)
    return tw.const(array)[channel] if np.unique(array).size > 1 else array.flat[0]


def saturate(value: Any, dtype: DType) -> Any:
    """A whole number, held to the range of an integer dtype."""
    if is_float(value.dtype) or value.dtype == dtype:
        return value.astype(dtype)
    return tw.clip(value, *value_range(dtype)).astype(dtype)


def offset_dtype(dtype: DType) -> DType:
    """What holds the difference of two stored values."""
    return INT32 if dtype.itemsize < 4 else INT64


def stored(steps: Any, zero: Any, dtype: DType) -> Any:
    """What a quantised tensor holds for a float number of `steps` from its `zero` point."""
    whole_steps = tw.rint(steps)
    if dtype.itemsize < 4:
        return saturate(whole_steps + as_scalar(zero).astype(steps.dtype), dtype)
    # A float cannot hold every such zero point, so the steps are held to the room on their side of it, and added.
    zero = as_scalar(zero).astype(dtype)
    least, greatest = (as_scalar(dtype.type(end)) for end in value_range(dtype))
    distance = abs(whole_steps).astype(UINT64)
    up, down = (high.astype(UINT64) - low.astype(UINT64) for low, high in ((zero, greatest), (least, zero)))
    moved = tw.where(whole_steps < 0, -tw.minimum(distance, down), tw.minimum(distance, up))
    return (zero.astype(UINT64) + moved).astype(dtype)


def real_value(value: Any, scale: Any, zero: Any) -> Any:
    """What a stored `value` stands for, in the dtype of `scale`."""
    signed = offset_dtype(value.dtype)
    return (value.astype(signed) - as_scalar(zero).astype(signed)).astype(scale.dtype) * scale


def float_result(x: Tensor) -> DType:
    return x.dtype if is_float(x.dtype) else FLOAT32


def output_scale(x: Tensor, out_scale: Any, out_zero_point: Any) -> tuple[float | None, int | None]:
    """The scale and zero point of a result, which default to those of `x`."""
    if x.scale is None:
        if out_scale is not None or out_zero_point is not None:
            raise Error("out_scale and out_zero_point need a quantised input: give its tw.spec or tw.const a scale")
        return None, None
    scale = real("out_scale", x.scale if out_scale is None else out_scale)
    zero = whole("out_zero_point", x.zero_point if out_zero_point is None else out_zero_point)
    least, greatest = value_range(x.dtype)
    if not 0 < scale < np.inf:
        raise Error(f"out_scale must be positive and finite, not {out_scale}")
    if not least <= zero <= greatest:
        raise Error(f"out_zero_point={zero} does not fit {x.dtype}")
    return scale, zero


class Mean:
    """Weighted means of elements of `x`, whose whole-number weights add up to `most` or less.

    Integers are rounded to the nearest, ties to even. That is done in integers wherever the scales are in a simple
    ratio, since a float quotient can land on either side of a tie.
    """

    def __init__(self, x: Tensor, most: Size, out_scale: Any, out_zero_point: Any) -> None:
        if not (is_float(x.dtype) or is_integer(x.dtype)):
            raise Error(f"{x.dtype} values cannot be averaged: convert them with .astype")
        self._x = x
        self._scale, self._zero = output_scale(x, out_scale, out_zero_point)
        self._ratio = 1.0 if self._scale is None else real("scale", x.scale) / self._scale
        self._fraction = simple_fraction(self._ratio)
        self._exact = max(self._fraction.as_integer_ratio()) <= 1024
        reach = max(self._fraction.as_integer_ratio()) if self._exact else 1
        small = isinstance(most, int) and most * reach * 256**x.dtype.itemsize < 2**29
        self.dtype = working_dtype(x.dtype) if is_float(x.dtype) else INT32 if small else INT64

    def term(self, stored: Any) -> Any:
        value = stored.astype(self.dtype)
        return value - self._x.zero_point if self._x.zero_point else value

    def of(self, total: Any, weight: Any) -> Any:
        dtype = self._x.dtype
        if is_float(dtype):
            return (total * (1 / weight) if isinstance(weight, int) else total / weight).astype(dtype)
        if not self._exact:
            return stored(total.astype(FLOAT32) * self._ratio / weight, self._zero, dtype)
        divisor = weight * self._fraction.denominator
        halves = total * (2 * self._fraction.numerator) + divisor
        nearest = halves // (2 * divisor)
        even = tw.where(halves == nearest * (2 * divisor), nearest & -2, nearest)
        return even.astype(dtype) if self._scale is None else saturate(even + self._zero, dtype)

    def marked(self, result: Tensor) -> Tensor:
        return result.quantised(self._scale, self._zero)
