"""float32 functions for CPUs as branch-free arithmetic, since LLVM would call the C library once per lane.

The coefficients are minimax fits for the error of the final result, rounded to float32 one at a time. NaN, infinities,
signed zeros and denormals give what the C library gives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tilewright.codegen.ir import apply, choose, like
from tilewright.dsl.dtypes import FLOAT32, INT32, UINT32, DType
from tilewright.dsl.expr import Bitcast, Cast
from tilewright.dsl.nodes import Expr
from tilewright.runtime.targets import CpuTarget

# Bounds on the error in units of the last place, with or without fused multiply-add. Trying every float32 in the ranges
# where the polynomials matter (for log, 23 binades) gave at most 1.18, 0.91, 1.37 and 1.20 for the first four.
# Five million samples gave 1.66, 0.91, 4.07 and 2.09 for the others.
ULP_BOUNDS = {"exp": 1.5, "log": 1.0, "tanh": 1.5, "erf": 1.5, "expm1": 2.0, "log1p": 1.5, "erfc": 5.0, "atan2": 2.5}

_EXP = (1, 1, 0.49999994, 0.16666521, 0.041668266, 0.008368676, 0.0013820743)  # |r| <= ln(2) / 2
_LOG = (-0.49999988, 0.33333325, -0.250016, 0.20002, -0.16608763, 0.14181219, -0.13244689, 0.12908499, -0.07622862)
_TANH = (-0.3333328, 0.13331409, -0.053736918, 0.020629836, -0.005694468)  # |x| <= 0.625
_ERF = (0.12837915, -0.37612507, 0.11281961, -0.026772091, 0.0050014723, -0.00060342613)  # |x| <= 0.875
_LOG_ERFC = (-0.12862708, -0.6352388, -0.106091365, 0.023636142, -0.003582685, 0.00030805287, -9.753269e-06)  # to 4
_EXPM1 = (0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646)  # |r| <= ln(2) / 2
_ERFC = (1.7432424, -3.2837906, 1.6706367, 0.5440074, -0.44472796, -0.08467998, -0.42018107, 0.6091291, -0.20534727)
_ATAN = (-0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652, 0.0029203598)

_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding this rounds to an integer, which lands in the low bits
_SQRT_HALF_BITS = 0x3F3504F3


def bits_dtype(dtype: DType) -> DType:
    """The unsigned integers as wide as `dtype`."""
    return np.dtype(f"u{dtype.itemsize}")


def with_sign_of(magnitude: Expr, source: Expr) -> Expr:
    """The non-negative `magnitude` with the sign bit of `source`."""
    unsigned = bits_dtype(source.dtype)
    sign = apply("and", Bitcast(source, unsigned), 1 << 8 * unsigned.itemsize - 1)
    return Bitcast(apply("or", Bitcast(magnitude, unsigned), sign), source.dtype)


def at_most(x: Expr, limit: float) -> Expr:
    """Keeps NaN, and is one instruction on x86."""
    return choose(apply("lt", limit, x), limit, x)


def at_least(x: Expr, limit: float) -> Expr:
    return choose(apply("lt", x, limit), limit, x)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = apply("fma", total, x, coefficient)
    return total


def _power_of_two(biased: Expr) -> Expr:
    return Bitcast(apply("shl", biased, 23), FLOAT32)


def _doublings(x: Expr, bias: int) -> tuple[Expr, Expr]:
    """The whole number n nearest to x / ln 2, and an integer with n + `bias` in its low bits."""
    rounded = apply("fma", x, 1 / math.log(2), _ROUNDER + bias)
    return apply("sub", rounded, _ROUNDER + bias), Bitcast(rounded, UINT32)


def _less_doublings(x: Expr, n: Expr) -> Expr:
    return apply("fma", n, -_LN2_LOW, apply("fma", n, -_LN2_HIGH, x))


def _exp(x: Expr, target: CpuTarget, *, normal: bool = False, rest: Expr | None = None) -> Expr:
    """exp(x) = 2**n * exp(x - n * ln 2). `normal` promises that the result neither overflows nor is denormal.

    `rest` is a small part of the argument, whose low bits would be lost in `x`.
    """
    if not normal:
        x = at_least(at_most(x, 89), -104.5)
    n, biased = _doublings(x if rest is None else apply("add", x, rest), 127 if normal else 254)
    r = _less_doublings(x, n)
    reduced = _polynomial(r if rest is None else apply("add", r, rest), _EXP)
    if x.lanes == 16 and "avx512f" in target.features:
        return apply("scale", reduced, n)
    if normal:
        return apply("mul", reduced, _power_of_two(biased))
    half = apply("shr", biased, 1)  # 2**n may be out of range, but its two halves never are
    return apply("mul", apply("mul", reduced, _power_of_two(half)), _power_of_two(apply("sub", biased, half)))


def _expm1(x: Expr, target: CpuTarget) -> Expr:
    """expm1(x) = 2**n * expm1(r) + (2**n - 1). Half of that is computed, since 2**n may overflow where it does not."""
    held = at_least(at_most(x, 89), -18)
    n, biased = _doublings(held, 126)
    r, half_power = _less_doublings(held, n), _power_of_two(biased)
    reduced = apply("fma", apply("mul", r, r), _polynomial(r, _EXPM1), r)
    half = apply("fma", half_power, reduced, apply("sub", half_power, 0.5))
    return choose(apply("lt", apply("abs", x), 2.0**-25), x, apply("add", half, half))


def _log(x: Expr, target: CpuTarget, *, correction: Expr | None = None) -> Expr:
    """log(x) = n * ln 2 + log(1 + f), with 1 + f between sqrt(1/2) and sqrt(2). `correction` is added to it."""
    denormal = apply("lt", x, 2.0**-126)
    bits = Bitcast(choose(denormal, apply("mul", x, 2.0**23), x), INT32)
    exponent = apply("shr", apply("sub", bits, _SQRT_HALF_BITS), 23)
    f = apply("sub", Bitcast(apply("sub", bits, apply("shl", exponent, 23)), FLOAT32), 1)
    n = Cast(choose(denormal, apply("sub", exponent, 23), exponent), FLOAT32)
    least_terms = apply("mul", n, _LN2_LOW) if correction is None else apply("fma", n, _LN2_LOW, correction)
    small_terms = apply("fma", apply("mul", f, f), _polynomial(f, _LOG), least_terms)
    finite = apply("fma", n, _LN2_HIGH, apply("add", f, small_terms))
    not_positive = choose(apply("eq", x, 0), like(x, -math.inf), math.nan)
    return choose(apply("lt", 0, x), choose(apply("lt", x, math.inf), finite, x), not_positive)


def _log1p(x: Expr, target: CpuTarget) -> Expr:
    """log(u + lost) = log(u) + lost / u, where u is 1 + x rounded."""
    u = apply("add", x, 1)
    lost = apply("sub", x, apply("sub", u, 1))
    return choose(apply("eq", x, 0), x, _log(u, target, correction=apply("div", lost, u)))


def _tanh(x: Expr, target: CpuTarget) -> Expr:
    size = at_most(apply("abs", x), 10)
    square = apply("mul", size, size)
    near_zero = apply("fma", apply("mul", square, _polynomial(square, _TANH)), size, size)
    growth = _exp(apply("add", size, size), target, normal=True)
    far = apply("sub", 1, apply("div", 2, apply("add", growth, 1)))
    return with_sign_of(choose(apply("lt", 0.625, size), far, near_zero), x)


def _erf(x: Expr, target: CpuTarget) -> Expr:
    size = at_most(apply("abs", x), 4)
    near_zero = apply("fma", _polynomial(apply("mul", size, size), _ERF), size, size)
    log_erfc = apply("fma", _polynomial(size, _LOG_ERFC), size, apply("neg", size))
    far = apply("sub", 1, _exp(log_erfc, target, normal=True))
    return with_sign_of(choose(apply("lt", 0.875, size), far, near_zero), x)


def _erfc(x: Expr, target: CpuTarget) -> Expr:
    """(1 + 2 * a) * exp(a * a) * erfc(a) stays between 1 and 1.3, and is a polynomial in a / (a + 2)."""
    size = at_most(apply("abs", x), 10.1)
    t = apply("div", size, apply("add", size, 2))
    scaled = apply("div", _polynomial(t, (1, *_ERFC)), apply("fma", size, 2, 1))
    high = Bitcast(apply("and", Bitcast(size, UINT32), 0xFFFFF000), FLOAT32)  # twelve bits, so its square is exact
    rest = apply("mul", apply("sub", high, size), apply("add", high, size))
    tail = apply("mul", scaled, _exp(apply("neg", apply("mul", high, high)), target, rest=rest))
    return choose(apply("lt", x, 0), apply("sub", 2, tail), tail)


def _atan2(y: Expr, x: Expr, target: CpuTarget) -> Expr:
    """The angle in the first octant, mirrored into its own."""
    rise, run = apply("abs", y), apply("abs", x)
    steep = apply("lt", run, rise)
    ratio = apply("div", choose(steep, run, rise), choose(steep, rise, run))
    t = choose(apply("eq", run, rise), choose(apply("eq", run, 0), run, 1), ratio)  # 0 / 0 and inf / inf have angles
    square = apply("mul", t, t)
    angle = apply("fma", apply("mul", square, _polynomial(square, _ATAN)), t, t)
    angle = choose(steep, apply("sub", math.pi / 2, angle), angle)
    return with_sign_of(choose(apply("lt", Bitcast(x, INT32), 0), apply("sub", math.pi, angle), angle), y)


# Each takes its operands, and then the target.
FUNCTIONS: Mapping[str, Callable[..., Expr]] = {
    "exp": _exp, "expm1": _expm1, "log": _log, "log1p": _log1p, "tanh": _tanh, "erf": _erf, "erfc": _erfc,
    "atan2": _atan2,
}  # fmt: skip
