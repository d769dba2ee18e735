"""Activations of one value. At a corner each has PyTorch's gradient, and NaN passes through all of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.ops._attributes import one_of, real


def relu(v: Any) -> Any:
    return tw.where(v <= 0, 0, v)


def relux(v: Any, limit: float) -> Any:
    return tw.where(v <= 0, 0, tw.where(v >= limit, limit, v))


def leaky_relu(v: Any, slope: float) -> Any:
    return tw.where(v > 0, v, v * slope)


def elu(v: Any, scale: float) -> Any:
    return tw.where(v > 0, v, tw.expm1(v) * scale)


def sigmoid(v: Any) -> Any:
    small = tw.exp(tw.where(v > 0, -v, v))  # never overflows, so the gradient stays finite
    return tw.where(v > 0, 1, small) / (1 + small)


def hard_sigmoid(v: Any) -> Any:
    return relux(v + 3, 6) / 6


def gelu(v: Any) -> Any:
    return 0.5 * v * tw.erfc(v * -math.sqrt(0.5))  # 1 + erf would cancel in the negative tail


def gelu_tanh(v: Any) -> Any:
    held = tw.clip(v, -100, 100)  # far past where the sigmoid is flat; an overflow would make the gradient NaN
    return v * sigmoid(math.sqrt(8 / math.pi) * (held + 0.044715 * held * held * held))


def softplus(v: Any) -> Any:
    """Each side of 0 is the whole function, so the gradient is right where they meet."""
    return tw.where(v > 0, v, 0) + tw.log1p(tw.exp(tw.where(v > 0, -v, v)))


def mish(v: Any) -> Any:
    return v * tw.tanh(softplus(v))


def softsign(v: Any) -> Any:
    rest = 1 / (1 + abs(v))  # far out, the gradient of the plain quotient cancels
    return tw.where(v > 1, 1 - rest, tw.where(v < -1, rest - 1, v * rest))


_PLAIN = {"relu": relu, "tanh": tw.tanh, "sigmoid": sigmoid, "hard_sigmoid": hard_sigmoid}
_WITH_ALPHA: dict[str, tuple[Callable[[Any, float], Any], float]] = {
    "relux": (relux, 6.0),
    "leaky_relu": (leaky_relu, 0.01),
    "elu": (elu, 1.0),
}


def activation_named(activation: Any, alpha: Any) -> Callable[[Any], Any]:
    if activation is None:
        return lambda v: v
    name = one_of("activation", activation, [*_PLAIN, *_WITH_ALPHA])
    if name in _PLAIN:
        return _PLAIN[name]
    function, default = _WITH_ALPHA[name]
    setting = default if alpha is None else real("alpha", alpha)
    tw.require(name != "relux" or setting >= 0, f"alpha, the limit of relux, must be at least 0, not {alpha}")
    return lambda v: function(v, setting)
