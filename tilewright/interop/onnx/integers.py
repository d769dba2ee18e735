"""Floats that stand for quantised integers, and sums of products that are taken over those integers instead."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilewright as tw
from tilewright import ops
from tilewright.dsl.dtypes import INT16, INT64, DType, working_dtype
from tilewright.dsl.handles import Tensor, array_of, elementwise
from tilewright.dsl.tensors import Constant
from tilewright.interop.onnx.known import fixed_number
from tilewright.ops._attributes import Size, axis_number, surely
from tilewright.ops._numbers import real_value


def is_single(parameter: Tensor | None) -> bool:
    return parameter is None or surely(math.prod(parameter.shape) == 1)


def along(parameter: Tensor, axis: int | None, rank: int) -> Tensor:
    """A scale, zero point or bias, shaped so that it broadcasts along `axis` of a tensor of `rank` axes."""
    if is_single(parameter):
        return ops.reshape(parameter, shape=()) if parameter.ndim else parameter
    tw.require(
        parameter.ndim == 1 and axis is not None, f"a scale or zero point of shape {parameter.shape} does not fit"
    )
    later = rank - 1 - axis_number("axis", axis, rank)
    return ops.reshape(parameter, shape=(parameter.shape[0], *[1] * later)) if later else parameter


def centred(values: Tensor, zero: Tensor | None, axis: int | None, dtype: DType = INT16) -> Any:
    """`values` less their zero point, so that padding reads as 0. int16 holds any difference of two bytes."""
    fixed = None if zero is None else array_of(zero)
    if zero is None or isinstance(fixed, Constant) and not fixed.data.any():
        return values if dtype == INT16 else values.astype(dtype)
    shaped = zero if zero.ndim > 1 else along(zero, axis, values.ndim)
    return elementwise(lambda v, z: v.astype(dtype) - z.astype(dtype), values, shaped)


@dataclass(frozen=True)
class Stored:
    """Integers with one scale and zero point, or with one of each for every position along `axis`."""

    values: Tensor
    scale: Tensor
    zero: Tensor | None
    axis: int | None

    def has(self, scale: Tensor, zero: Tensor | None) -> bool:
        """Whether these are known to be its one scale and zero point."""
        given = [0 if x is None else fixed_number(x) for x in (self.scale, self.zero, scale, zero)]
        own, other = given[:2], given[2:]
        return None not in own and own == other and 0 < own[0] < math.inf

    def real(self, dtype: DType) -> Dequantised:
        given = [along(each, self.axis, self.values.ndim) for each in (self.scale, self.zero) if each is not None]
        return Dequantised(dequantised(self.values, dtype, *given), self)


def dequantised(values: Tensor, dtype: DType, scale: Tensor, zero: Any = 0) -> Any:
    working = working_dtype(dtype)
    return elementwise(lambda v, s, z: real_value(v, s.astype(working), z).astype(dtype), values, scale, zero)


class Dequantised(Tensor):
    """The stage that computes these floats is dropped if all its consumers take `stored` instead."""

    def __init__(self, real: Tensor, stored: Stored) -> None:
        super().__init__(array_of(real))
        self.stored = stored


def integer_product(
    product: Callable[[Tensor, Tensor], Tensor], x: Any, w: Any, depth: Size, channels: tuple[int | None, int]
) -> Any:
    """`product(x, w)`, which sums `depth` terms, from the integers behind both; None if they have none that will do.

    `channels` is the axis along which `w` may have its scales, and the axis of the result that goes with it.
    """
    if not (isinstance(x, Dequantised) and isinstance(w, Dequantised)):
        return None
    pair = x.stored, w.stored
    if x.stored.axis is not None or w.stored.axis not in (None, channels[0]):
        return None
    bits = [8 * each.values.dtype.itemsize for each in pair]
    if max(bits) > 16:
        return None
    dtype = INT16 if max(bits) == 8 and surely(depth * 255**2 < 2**31) else INT64  # the sum must not wrap
    total = product(*[centred(each.values, each.zero, each.axis, dtype) for each in pair])
    working = working_dtype(x.dtype)
    first, second = (along(each.scale, channels[1], total.ndim).astype(working) for each in pair)
    return elementwise(lambda v, unit: v.astype(working) * unit, total, first * second)
