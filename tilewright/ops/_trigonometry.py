"""Circular and hyperbolic functions of one value that the language lacks, in forms that neither cancel nor overflow."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw

_HUGE = 1e9  # from here on, 1 is lost beside a square even in float64


def tan(v: Any) -> Any:
    return tw.sin(v) / tw.cos(v)


def arctan(v: Any) -> Any:
    return tw.arctan2(v, 1)


def _other_side(v: Any) -> Any:
    return tw.sqrt((1 - v) * (1 + v))


def arcsin(v: Any) -> Any:
    return tw.arctan2(v, _other_side(v))


def arccos(v: Any) -> Any:
    return tw.arctan2(_other_side(v), v)


def _sinh_of_half(v: Any) -> Any:
    return (tw.expm1(v / 2) - tw.expm1(-v / 2)) / 2


def sinh(v: Any) -> Any:
    return _sinh_of_half(v) * (tw.exp(v / 2) + tw.exp(-v / 2))


def cosh(v: Any) -> Any:
    return 1 + 2 * _sinh_of_half(v) ** 2


def arcsinh(v: Any) -> Any:
    size = tw.where(v < 0, -v, v)
    near = tw.log1p(size + size * size / (1 + tw.sqrt(1 + size * size)))
    result = tw.where(size > _HUGE, tw.log(size) + math.log(2), near)
    return tw.where(v < 0, -result, result)


def arccosh(v: Any) -> Any:
    return tw.where(v > _HUGE, tw.log(v) + math.log(2), tw.log1p(v - 1 + tw.sqrt(v - 1) * tw.sqrt(v + 1)))


def arctanh(v: Any) -> Any:
    return (tw.log1p(v) - tw.log1p(-v)) / 2
