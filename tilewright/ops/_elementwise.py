"""Ops that treat each element alone: activations, arithmetic with broadcasting, and quantisation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.dsl.dtypes import FLOAT32, FLOAT64, as_dtype, is_float, working_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor, elementwise
from tilewright.dsl.spec import spec
from tilewright.ops import _activations
from tilewright.ops._activations import activation_named
from tilewright.ops._attributes import one_of, real
from tilewright.ops._layouts import need_tensor
from tilewright.ops._numbers import float_result, offset_dtype, per_channel, real_value, stored, unquantised


def _in_floats(function: Callable[[Any], Any], x: Tensor) -> Any:
    result = float_result(unquantised("x", x))
    return elementwise(lambda v: function(v.astype(working_dtype(result))).astype(result), x)


@tw.op
def relu(x: Tensor) -> Any:
    """`x` where it is positive, else 0."""
    return elementwise(_activations.relu, unquantised("x", x))


@tw.op
def relux(x: Tensor, *, alpha: float = 6.0) -> Any:
    """`x` held between 0 and `alpha`."""
    return _in_floats(activation_named("relux", alpha), x)


@tw.op
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Any:
    """`x` where it is positive, else `alpha * x`."""
    return _in_floats(activation_named("leaky_relu", alpha), x)


@tw.op
def elu(x: Tensor, *, alpha: float = 1.0) -> Any:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return _in_floats(activation_named("elu", alpha), x)


@tw.op
def tanh(x: Tensor) -> Any:
    """The hyperbolic tangent."""
    return _in_floats(tw.tanh, x)


@tw.op
def sigmoid(x: Tensor) -> Any:
    """`1 / (1 + exp(-x))`."""
    return _in_floats(_activations.sigmoid, x)


@tw.op
def hard_sigmoid(x: Tensor) -> Any:
    """`x / 6 + 1 / 2`, held between 0 and 1."""
    return _in_floats(_activations.hard_sigmoid, x)


@tw.op
def hard_swish(x: Tensor) -> Any:
    """`x * hard_sigmoid(x)`."""
    return _in_floats(lambda v: v * _activations.hard_sigmoid(v), x)


@tw.op
def silu(x: Tensor) -> Any:
    """`x * sigmoid(x)`."""
    return _in_floats(lambda v: v * _activations.sigmoid(v), x)


@tw.op
def gelu(x: Tensor, *, approximate: str | None = None) -> Any:
    """`x` times the standard normal distribution function of `x`, or its approximation with "tanh"."""
    exact = approximate is None or one_of("approximate", approximate, ("none", "tanh")) == "none"
    return _in_floats(_activations.gelu if exact else _activations.gelu_tanh, x)


@tw.op
def softplus(x: Tensor, *, beta: float = 1.0) -> Any:
    """`log(1 + exp(beta * x)) / beta`."""
    steepness = real("beta", beta)
    tw.require(0 < abs(steepness) < math.inf, f"beta must be finite and not 0, not {beta}")
    if steepness == 1:
        return _in_floats(_activations.softplus, x)

    def scaled(v: Any) -> Any:
        u = v * steepness
        return tw.where(u > 0, v, 0) + _activations.softplus(tw.where(u > 0, -u, u)) / steepness

    return _in_floats(scaled, x)


def _plain(name: str, operand: Any) -> Any:
    return unquantised(name, operand) if isinstance(operand, Tensor) else operand


@tw.op
def add(a: Tensor, b: Tensor) -> Any:
    """`a + b`, broadcast."""
    return _plain("a", a) + _plain("b", b)


@tw.op
def subtract(a: Tensor, b: Tensor) -> Any:
    """`a - b`, broadcast."""
    return _plain("a", a) - _plain("b", b)


@tw.op
def multiply(a: Tensor, b: Tensor) -> Any:
    """`a * b`, broadcast."""
    return _plain("a", a) * _plain("b", b)


@tw.op
def divide(a: Tensor, b: Tensor) -> Any:
    """`a / b`, broadcast."""
    return _plain("a", a) / _plain("b", b)


@tw.op
def quantize(x: Tensor, *, scale: Any, zero_point: Any = 0, dtype: Any = "int8", axis: int | None = None) -> Tensor:
    """`rint(x / scale) + zero_point`, saturated."""
    result = spec(unquantised("x", x).shape, dtype, scale=scale, zero_point=zero_point, axis=axis)
    working = working_dtype(x.dtype) if is_float(x.dtype) else FLOAT32 if x.dtype.itemsize < 4 else FLOAT64

    def element(*at: Any) -> Any:
        channel = None if result.axis is None else at[result.axis]
        steps = x[at].astype(working) / per_channel(result.scale, channel, working)
        return stored(steps, per_channel(result.zero_point, channel, result.dtype), result.dtype)

    return tw.compute(x.shape, element).quantised(result.scale, result.zero_point, axis=result.axis)


@tw.op
def dequantize(x: Tensor, *, dtype: Any = "float32") -> Tensor:
    """`scale * (x - zero_point)`."""
    if need_tensor("x", x).scale is None:
        raise Error("x is not quantised: give its tw.spec or tw.const a scale")
    if not is_float(as_dtype(dtype)):
        raise Error(f"dtype must be a float, not {dtype}")
    working = working_dtype(as_dtype(dtype))

    def element(*at: Any) -> Any:
        channel = None if x.axis is None else at[x.axis]
        scale, zero = per_channel(x.scale, channel, working), per_channel(x.zero_point, channel, offset_dtype(x.dtype))
        return real_value(x[at], scale, zero).astype(dtype)

    return tw.compute(x.shape, element)
