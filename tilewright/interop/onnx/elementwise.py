"""Activations, arithmetic and logic."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright import ops
from tilewright.dsl.dtypes import FLOAT64, INT64, UINT64, is_float, working_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor, elementwise
from tilewright.interop.onnx.known import fixed_number
from tilewright.interop.onnx.table import translates
from tilewright.ops import _trigonometry
from tilewright.ops._activations import elu, leaky_relu, mish, relux, sigmoid, softplus, softsign
from tilewright.ops._division import quotient, truncated_remainder


def _shifted(v: Any, amount: float) -> Any:
    """`v + amount`, which for integers is exact and then cut toward zero."""
    if is_float(v.dtype):
        return v + amount
    below = v.astype(INT64) + math.floor(amount)
    negative = below < 0 if v.dtype.kind == "i" else False
    return (tw.where(negative, below + 1, below) if amount % 1 else below).astype(v.dtype)


def _of_one(function: Callable[[Any], Any]) -> Callable[[Tensor], Any]:
    return lambda x: elementwise(function, x)


def _of_two(function: Callable[[Any, Any], Any]) -> Callable[[Tensor, Tensor], Any]:
    return lambda a, b: elementwise(function, a, b)


def _of_many(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda first, *others: functools.reduce(function, others, first)


_OF_ONE: dict[str, Callable[[Any], Any]] = {
    "Abs": tw.abs, "Neg": operator.neg, "Not": operator.invert, "BitwiseNot": operator.invert,
    "Floor": tw.floor, "Ceil": tw.ceil, "Round": tw.rint, "Sqrt": tw.sqrt, "Reciprocal": lambda v: 1 / v,
    "Exp": tw.exp, "Log": tw.log,  "Sin": tw.sin, "Cos": tw.cos, "Tanh": tw.tanh,
    "Erf": lambda v: tw.erf(v if is_float(v.dtype) else v.astype(FLOAT64)),
    "IsNaN": lambda v: v != v,
    "Sign": lambda v: tw.where(v != v, v, (v > 0).astype(v.dtype) - (v < 0).astype(v.dtype)),
}  # fmt: skip
_IN_STEPS: dict[str, Callable[[Any], Any]] = {
    "Softplus": softplus, "Softsign": softsign, "Mish": mish,
    "Tan": _trigonometry.tan, "Asin": _trigonometry.arcsin, "Acos": _trigonometry.arccos, "Atan": _trigonometry.arctan,
    "Sinh": _trigonometry.sinh, "Cosh": _trigonometry.cosh,
    "Asinh": _trigonometry.arcsinh, "Acosh": _trigonometry.arccosh, "Atanh": _trigonometry.arctanh,
}  # fmt: skip
_OF_TWO: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": quotient, "PRelu": leaky_relu,
    "And": operator.and_, "Or": operator.or_, "Xor": operator.xor,
    "BitwiseAnd": operator.and_, "BitwiseOr": operator.or_, "BitwiseXor": operator.xor,
    "Equal": operator.eq, "Less": operator.lt, "LessOrEqual": operator.le,
    "Greater": operator.gt, "GreaterOrEqual": operator.ge,
}  # fmt: skip
for _name, _unary in (_OF_ONE | _IN_STEPS).items():
    translates(_name, widens=_name in _IN_STEPS)(_of_one(_unary))
for _name, _binary in _OF_TWO.items():
    translates(_name, broadcasts=True)(_of_two(_binary))

translates("Sum", broadcasts=True, widens=True)(_of_many(operator.add))
translates("Mean", broadcasts=True, widens=True)(lambda first, *others: sum(others, first) / (1 + len(others)))
translates("Max", broadcasts=True)(_of_many(tw.maximum))
translates("Min", broadcasts=True)(_of_many(tw.minimum))
translates("Where", broadcasts=True)(tw.where)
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
    return elementwise(lambda v: tw.where(v > 0, v, tw.expm1(v / alpha) * alpha), x)


@translates("Gelu", widens=True, only={"approximate": ("none", "tanh")})
def _gelu(x: Tensor, *, approximate: str = "none") -> Any:
    return ops.gelu(x, approximate=approximate)


@translates("Shrink")
def _shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    low, high = (-lambd, lambd) if is_float(x.dtype) else (math.ceil(-lambd), math.floor(lambd))
    return elementwise(lambda v: tw.where(v < low, _shifted(v, bias), tw.where(v > high, _shifted(v, -bias), 0)), x)


@translates("IsInf")
def _is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return elementwise(lambda v: (v == math.inf) & bool(detect_positive) | (v == -math.inf) & bool(detect_negative), x)


@translates("Clip")
def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Any:
    return tw.clip(x, low, high)


@translates("Pow", broadcasts=True)
def _power(x: Tensor, y: Tensor) -> Any:
    exponent = fixed_number(y)
    if exponent in (1, 2, 3, 4) and y.ndim <= x.ndim:
        return functools.reduce(operator.mul, [x.astype(working_dtype(x.dtype))] * int(exponent))

    def element(base: Any, power: Any) -> Any:
        if is_float(x.dtype):
            return (base.astype(working_dtype(x.dtype)) ** power).astype(x.dtype)
        whole = power.astype(INT64)
        if power.dtype == UINT64:  # past 63 bits, the powers of an odd base repeat and those of an even one are 0
            whole = tw.where(whole < 0, whole & (2**62 - 1) | 2**62, whole)
        exact = (base.astype(INT64) ** whole).astype(x.dtype)
        if not is_float(y.dtype):
            return exact
        return tw.where(power == tw.floor(power), exact, (base.astype(FLOAT64) ** power).astype(x.dtype))

    return elementwise(element, x, y)


@translates("Mod", broadcasts=True, only={"fmod": (0, 1)})
def _remainder(a: Tensor, b: Tensor, *, fmod: int = 0) -> Any:
    return elementwise(truncated_remainder, a, b) if fmod else a % b


@translates("Dropout", known=("training_mode",), results=2)
def _dropout(x: Tensor, ratio: Any = None, training_mode: Any = (), *, seed: int = 0) -> Any:
    if any(training_mode):
        raise Error("training mode is not supported: export the model for inference")
    return x, tw.compute(x.shape, lambda *at: True)
