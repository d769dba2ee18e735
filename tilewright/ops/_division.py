"""Division as C has it, and with it ONNX and PyTorch's "trunc" mode. The language's own rounds down."""

from __future__ import annotations

from typing import Any

import tilewright as tw
from tilewright.dsl.dtypes import is_float


def quotient(a: Any, b: Any) -> Any:
    """Of integers, rounded toward zero; of floats, not rounded."""
    if is_float(a.dtype):
        return a / b
    signs_differ = (a < 0) & (b > 0) | (a > 0) & (b < 0)
    return tw.where(signs_differ & (a % b != 0), a // b + 1, a // b)


def truncated_remainder(a: Any, b: Any) -> Any:
    """It has the sign of `a`."""
    if not is_float(a.dtype):
        return a - quotient(a, b) * b
    return tw.where(a < 0, -(-a % abs(b)), a % abs(b))
