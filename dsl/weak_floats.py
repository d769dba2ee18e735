"""Float arithmetic on literals, sizes and axes, which has no dtype of its own until it meets a tensor.

An op does all of it in one dtype: float32, unless the op computes with float64. Choosing for each value apart would let
`floor(position)` disagree with the fraction that is left over, when one becomes an index and the other a weight.
"""

from __future__ import annotations

import numpy as np

from tilewright.dsl.dtypes import FLOAT16, FLOAT32, DType, float_limits, is_float, is_narrow_float
from tilewright.dsl.expr import Call, Cast, Select, call, cast, const, constant_value, select
from tilewright.dsl.nodes import Expr
from tilewright.dsl.recording import is_recording, recording

_HALF_OVERFLOW = 65520  # the least number that rounds to infinity


def weak_float() -> DType:
    """What the op that is being traced does such arithmetic in."""
    return recording().weak_float if is_recording() else FLOAT32


def ask_for_float64() -> None:
    """Note that a result in float32 is about to be widened, so that the op is traced again."""
    if is_recording():
        recording().wants_float64 = True


def may_outgrow_float16(weak: Expr) -> bool:
    known = constant_value(weak)
    return known is None or _HALF_OVERFLOW <= abs(known) < np.inf


def rounded_like_float16(single: Expr) -> Expr:
    """Rounded as a literal would be, but only within the range where float16 has its full precision."""
    if constant_value(single) is not None:
        return single
    size = call("abs", single)
    least, limit = const(float_limits(FLOAT16).smallest_normal, FLOAT32), const(_HALF_OVERFLOW, FLOAT32)
    fits = call("and", call("le", least, size), call("lt", size, limit))
    return select(fits, Cast(Cast(single, FLOAT16), FLOAT32), single)


def _is_rounded_like_float16(node: Expr) -> bool:
    return isinstance(node, Select) and node.dtype == FLOAT32 and node is rounded_like_float16(node.otherwise)


def widened_term(term: Expr, dtype: DType) -> Expr:
    """A sum's term as `dtype`. A product of narrow floats is formed in that, so that only the total is rounded."""
    if is_narrow_float(term.dtype) and is_float(dtype):
        match term:
            case Call("mul", factors):
                return call("mul", *[cast(factor, dtype) for factor in factors])
            case Cast(Call("mul", factors) as product) if any(map(_is_rounded_like_float16, factors)):
                return cast(product, dtype)
            case Select(cond, then, otherwise):
                return select(cond, widened_term(then, dtype), widened_term(otherwise, dtype))
    return cast(term, dtype)
