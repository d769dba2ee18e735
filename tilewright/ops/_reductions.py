"""Reductions over chosen axes of a tensor, which keep those axes with size 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.dsl.dtypes import INT32, INT64
from tilewright.dsl.handles import Tensor, elementwise
from tilewright.ops._attributes import surely
from tilewright.ops._layouts import Formula, alike, swapped


def reduced(reduction: Formula, x: Tensor, axes: Sequence[int], name: str | None = None, **keywords: Any) -> Tensor:
    """Over no elements, this gives the identity of `reduction`."""

    def element(*at: Any) -> Any:
        def term(*r: Any) -> Any:
            return x[swapped(at, dict(zip(axes, r, strict=True)))]

        return reduction(term, [x.shape[d] for d in axes], where=lambda *r: True, **keywords) if axes else term()

    return alike(x, swapped(x.shape, dict.fromkeys(axes, 1)), element, name)


class Peak:
    """The sum of `exp(x)` over `axes` is `exp(peak) * (1 + others)`.

    With the first maximum's own 1 kept apart, the logarithm is accurate however small the others are. That element
    is chosen by position, as the gradient of `peak` is, so every derivative is right at ties too.
    """

    def __init__(self, x: Tensor, axes: Sequence[int]) -> None:
        self._x, self._axes = x, axes
        self._peak = reduced(tw.max, x, axes, "max")
        few = surely(math.prod(x.shape[d] for d in axes) < 2**31)
        self._first = reduced(tw.argmax, x, axes, "first", dtype=INT32 if few else INT64)
        powers = alike(x, x.shape, lambda *at: tw.where(self._is_first(at), 0, tw.exp(self._below(at))), "exp")
        self._log_total = tw.log1p(reduced(tw.sum, powers, axes, "others"))

    def _row(self, at: Sequence[Any]) -> list[Any]:
        return swapped(at, dict.fromkeys(self._axes, 0))

    def _is_first(self, at: Sequence[Any]) -> Any:
        position: Any = 0
        for d in self._axes:
            position = position * self._x.shape[d] + at[d]
        return self._first[self._row(at)] == position.astype(self._first.dtype)

    def _below(self, at: Sequence[Any]) -> Any:
        return self._x[at] - self._peak[self._row(at)]

    def log_shares(self) -> Tensor:
        """The logarithm of each element's share of the sum."""

        def element(*at: Any) -> Any:
            below = self._below(at)
            # Left as a difference, the maximum's gradient would be added and subtracted, and swallow a small rest.
            return tw.where(self._is_first(at) & (below == 0), 0, below) - self._log_total[self._row(at)]

        return alike(self._x, self._x.shape, element)

    def log_sum(self) -> Any:
        return elementwise(
            lambda top, rest: tw.where(abs(top) < math.inf, top + rest, top), self._peak, self._log_total
        )


def _power_of_two_below(v: Any) -> Any:
    """Always finite and normal, and without a gradient."""
    limits, bits = np.finfo(v.dtype), np.dtype(f"u{v.dtype.itemsize}")
    exponent = np.array(np.inf, v.dtype).view(bits)[()]
    return tw.bitcast(tw.bitcast(tw.clip(v, limits.tiny, limits.max / 4), bits) & exponent, v.dtype)


def scaled_norm(x: Tensor, axes: Sequence[int], p: int) -> tuple[Any, Any]:
    """A power of two, and the p-norm of `x` in units of it, in which no power overflows or vanishes.

    The gradient of a norm of 0 is 0.
    """
    unit = elementwise(_power_of_two_below, reduced(tw.max, abs(x), axes))
    total = reduced(tw.sum, elementwise(lambda v, u: (v / u) ** 2 if p == 2 else abs(v / u) ** p, x, unit), axes)
    return unit, elementwise(lambda v: tw.where(v == 0, 0, v ** (1 / p)), total)
