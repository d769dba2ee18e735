"""Activations, arithmetic and logic."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright import ops
from tilewright.dsl.dtypes import FLOAT64, is_float, working_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor, elementwise
from tilewright.interop.onnx.known import fixed_number
from tilewright.interop.onnx.table import Kind, translates
from tilewright.ops._activations import elu, leaky_relu, relux, sigmoid


def divide(a: Any, b: Any) -> Any:
    """Integer quotients are rounded toward zero."""
    if is_float(a.dtype):
        return a / b
    return tw.where(_signs_differ(a, b) & (a % b != 0), a // b + 1, a // b)


def _signs_differ(a: Any, b: Any) -> Any:
    return (a < 0) & (b > 0) | (a > 0) & (b < 0)


def log_of_one_plus(v: Any) -> Any:
    total = 1 + v  # the last factor below makes up for the digits of `v` that this sum loses
    return tw.where(total == 1, v, tw.log(total) * (v / (total - 1)))


def _softplus(v: Any) -> Any:
    return tw.maximum(v, 0) + log_of_one_plus(tw.exp(-abs(v)))


def _of_one(function: Callable[[Any], Any]) -> Callable[[Tensor], Any]:
    return lambda x: elementwise(function, x)


def _of_two(function: Callable[[Any, Any], Any]) -> Callable[[Tensor, Tensor], Any]:
    return lambda a, b: elementwise(function, a, b)


def _of_many(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda first, *others: functools.reduce(function, others, first)


_OF_ONE: dict[str, Callable[[Any], Any]] = {
    "Abs": tw.abs, "Neg": operator.neg, "Not": operator.invert, "BitwiseNot": operator.invert,
    "Floor": tw.floor, "Ceil": tw.ceil, "Round": tw.rint, "Sqrt": tw.sqrt, "Reciprocal": lambda v: 1 / v,
    "Exp": tw.exp, "Log": tw.log, "Erf": tw.erf, "Sin": tw.sin, "Cos": tw.cos, "Tanh": tw.tanh,
    "IsNaN": lambda v: v != v,
    "Sign": lambda v: tw.where(v != v, v, (v > 0).astype(v.dtype) - (v < 0).astype(v.dtype)),
}  # fmt: skip
_IN_STEPS: dict[str, Callable[[Any], Any]] = {
    "Softplus": _softplus,
    "Softsign": lambda v: v / (1 + abs(v)),
    "Mish": lambda v: v * tw.tanh(_softplus(v)),
    "Tan": lambda v: tw.sin(v) / tw.cos(v),
}
_OF_TWO: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": divide, "PRelu": leaky_relu,
    "And": operator.and_, "Or": operator.or_, "Xor": operator.xor,
    "BitwiseAnd": operator.and_, "BitwiseOr": operator.or_, "BitwiseXor": operator.xor,
    "Equal": operator.eq, "Less": operator.lt, "LessOrEqual": operator.le,
    "Greater": operator.gt, "GreaterOrEqual": operator.ge,
}  # fmt: skip
for _name, _unary in (_OF_ONE | _IN_STEPS).items():
    translates(_name, widens=_name in _IN_STEPS)(_of_one(_unary))
for _name, _binary in _OF_TWO.items():
    translates(_name)(_of_two(_binary))

translates("Sum", widens=True)(_of_many(operator.add))
translates("Mean", widens=True)(lambda first, *others: sum(others, first) / (1 + len(others)))
translates("Max")(_of_many(tw.maximum))
translates("Min")(_of_many(tw.minimum))
translates("Where")(tw.where)
translates("Identity")(lambda x: x)
translates("Relu")(lambda x: ops.relu(x))
translates("Sigmoid")(lambda x: ops.sigmoid(x))
translates("HardSwish")(lambda x: ops.hard_swish(x))
translates("LeakyRelu")(lambda x, *, alpha=0.01: ops.leaky_relu(x, alpha=alpha))
translates("Elu")(lambda x, *, alpha=1.0: ops.elu(x, alpha=alpha))
translates("ThresholdedRelu")(lambda x, *, alpha=1.0: elementwise(lambda v: tw.where(v > alpha, v, 0), x))
translates("Swish", widens=True)(lambda x, *, alpha=1.0: elementwise(lambda v: v * sigmoid(v * alpha), x))
# `saturate` and `round_mode` concern only the 8-bit floats, which are refused.
translates("Cast")(lambda x, *, to, saturate=1, round_mode="up": x.astype(to))
translates("CastLike")(lambda x, like, *, saturate=1, round_mode="up": x.astype(like.dtype))


@translates("HardSigmoid", widens=True)
def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return elementwise(lambda v: relux(v * alpha + beta, 1), x)


@translates("Selu", widens=True)
def _selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Any:
    return elementwise(lambda v: elu(v, alpha) * gamma, x)


@translates("Celu", widens=True)
def _celu(x: Tensor, *, alpha: float = 1.0) -> Any:
    return elementwise(lambda v: tw.where(v > 0, v, (tw.exp(v / alpha) - 1) * alpha), x)


@translates("Gelu", widens=True, only={"approximate": ("none", "tanh")})
def _gelu(x: Tensor, *, approximate: str = "none") -> Any:
    if approximate == "none":
        return ops.gelu(x)
    return elementwise(lambda v: v * sigmoid(math.sqrt(8 / math.pi) * (v + 0.044715 * v * v * v)), x)


@translates("Shrink")
def _shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    return elementwise(lambda v: tw.where(v < -lambd, v + bias, tw.where(v > lambd, v - bias, 0)).astype(x.dtype), x)


@translates("IsInf")
def _is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return elementwise(lambda v: (v == math.inf) & bool(detect_positive) | (v == -math.inf) & bool(detect_negative), x)


@translates("Clip")
def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Any:
    return tw.clip(x, low, high)


@translates("Pow")
def _power(x: Tensor, y: Tensor) -> Any:
    exponent = fixed_number(y)
    if exponent in (1, 2, 3, 4) and y.ndim <= x.ndim:
        return functools.reduce(operator.mul, [x.astype(working_dtype(x.dtype))] * int(exponent)).astype(x.dtype)
    dtype = working_dtype(x.dtype) if is_float(x.dtype) else FLOAT64

    def element(base: Any, power: Any) -> Any:
        power = power.astype(dtype)
        result = base.astype(dtype) ** power
        if not is_float(x.dtype):  # a whole result must not be cut to the integer below it
            result = tw.where((power >= 0) & (power == tw.floor(power)), tw.rint(result), result)
        return result.astype(x.dtype)

    return elementwise(element, x, y)


def _no_floats(first: Kind) -> str | None:
    return "a remainder of floats" if first.dtype is not None and is_float(first.dtype) else None


@translates("Mod", refuses=_no_floats)
def _remainder(a: Tensor, b: Tensor, *, fmod: int = 0) -> Any:
    if refusal := _no_floats(Kind(a.dtype)):
        raise Error(refusal)
    return elementwise(lambda u, v: u - divide(u, v) * v, a, b) if fmod else a % b


@translates("Dropout", known=("training_mode",), results=2)
def _dropout(x: Tensor, ratio: Any = None, training_mode: Any = (), *, seed: int = 0) -> Any:
    if any(training_mode):
        raise Error("training mode is not supported: export the model for inference")
    return x, tw.compute(x.shape, lambda *at: True)
