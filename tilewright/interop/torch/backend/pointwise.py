"""Rules for operators that treat each element alone, or make a tensor from numbers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

import tilewright as tw
from tilewright import ops
from tilewright.dsl.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    DType,
    as_dtype,
    is_float,
    is_integer,
    working_dtype,
)
from tilewright.dsl.handles import Tensor, elementwise
from tilewright.dsl.scalars import Scalar, as_scalar
from tilewright.interop.torch.backend.shapes import expand
from tilewright.interop.torch.backend.table import Expected, Rule, converted, only_if, rule, widened
from tilewright.ops import _trigonometry
from tilewright.ops._division import quotient, truncated_remainder


def _operands(out: Expected, *values: Any) -> list[Any]:
    """In the dtype that PyTorch does the arithmetic in."""
    dtype = working_dtype(out.dtype) if is_float(out.dtype) else INT32 if out.dtype == BOOL else out.dtype
    return [None if value is None else converted(value, dtype) for value in values]


def _arithmetic(function: Callable[..., Any]) -> Rule:
    return lambda out, *values: function(*_operands(out, *values))


def _rounding(function: Callable[[Any], Any]) -> Rule:
    return lambda out, x: function(widened(x)) if is_float(x.dtype) else x


def _truncated(x: Any) -> Any:
    return tw.where(x < 0, tw.ceil(x), tw.floor(x))


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "mul": operator.mul,
    "neg": operator.neg,
    "pow": operator.pow,
    "maximum": tw.maximum,
    "minimum": tw.minimum,
    "atan2": tw.arctan2,
    "reciprocal": lambda x: 1 / x,
    "log2": lambda x: tw.log(x) / math.log(2),
    "log10": lambda x: tw.log(x) / math.log(10),
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "relu": ops.relu,
    "sigmoid": ops.sigmoid,
    "silu": ops.silu,
    "hardsigmoid": ops.hard_sigmoid,
    "hardswish": ops.hard_swish,
    **{name: getattr(tw, name) for name in "abs sqrt rsqrt exp expm1 log log1p tanh erf erfc sin cos".split()},  # noqa: SIM905
}
for _name, _function in _ARITHMETIC.items():
    rule(_name)(_arithmetic(_function))
for _name in "tan", "sinh", "cosh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh":
    rule(_name.replace("arc", "a"))(_arithmetic(functools.partial(elementwise, getattr(_trigonometry, _name))))
for _name, _function in {"floor": tw.floor, "ceil": tw.ceil, "round.default": tw.rint, "trunc": _truncated}.items():
    rule(_name)(_rounding(_function))


def _scaled(out: Expected, value: Any, factor: Any) -> Any:
    value, wide = _operands(out, value, factor)
    if isinstance(factor, int | float) and factor == 1:
        return value
    return (value if isinstance(value, Tensor) else as_scalar(value)) * wide


@rule("add")
def add(out: Expected, a: Any, b: Any, alpha: Any = 1) -> Any:
    return _scaled(out, a, 1) + _scaled(out, b, alpha)


@rule("sub")
def sub(out: Expected, a: Any, b: Any, alpha: Any = 1) -> Any:
    return _scaled(out, a, 1) - _scaled(out, b, alpha)


def _divided(function: Callable[[Any, Any], Any], out: Expected, a: Any, b: Any) -> Any:
    if not is_float(out.dtype):
        only_if(not isinstance(b, Tensor), "PyTorch raises if an integer divisor is 0")
        tw.require(b != 0, "an integer is divided by 0")
    return elementwise(lambda top, bottom: function(as_scalar(top), as_scalar(bottom)), *_operands(out, a, b))


@rule("div")
def div(out: Expected, a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    result = _divided(operator.floordiv if rounding_mode == "floor" else quotient, out, a, b)
    return _truncated(converted(result, out.dtype)) if rounding_mode == "trunc" and is_float(out.dtype) else result


rule("remainder")(functools.partial(_divided, operator.mod))
rule("fmod")(functools.partial(_divided, truncated_remainder))


@rule("clamp")
def clamp(out: Expected, x: Any, min: Any = None, max: Any = None) -> Any:
    return tw.clip(*_operands(out, x, min, max))


@rule("hardtanh")
def hardtanh(out: Expected, x: Any, min_val: Any = -1, max_val: Any = 1) -> Any:
    return clamp(out, x, min_val, max_val)


@rule("gelu")
def gelu(out: Expected, x: Any, *, approximate: str = "none") -> Any:
    return ops.gelu(x, approximate=None if approximate == "none" else approximate)


@rule("leaky_relu")
def leaky_relu(out: Expected, x: Any, negative_slope: float = 0.01) -> Any:
    return ops.leaky_relu(x, alpha=negative_slope)


@rule("elu")
def elu(out: Expected, x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    only_if(input_scale == 1, "input_scale is not 1")
    return _scaled(out, ops.elu(widened(x), alpha=alpha), scale)


@rule("where.self")
def where(out: Expected, condition: Any, a: Any, b: Any) -> Any:
    return tw.where(converted(condition, BOOL), converted(a, out.dtype), converted(b, out.dtype))


def _common_dtype(*values: Any) -> DType:
    """By PyTorch's promotion, in which a tensor without axes counts for less than one with."""

    def stand_in(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty((1,) if value.ndim else (), dtype=getattr(torch, value.dtype.name), device="meta")
        if isinstance(value, Scalar):
            return 1.0 if is_float(value.dtype) else 1
        return value

    return as_dtype(torch.result_type(*map(stand_in, values)))


def _comparison(compare: Callable[[Any, Any], Any]) -> Rule:
    def apply(out: Expected, a: Any, b: Any) -> Any:
        dtype = _common_dtype(a, b)
        return compare(converted(a, dtype), converted(b, dtype))

    return apply


def _bitwise(function: Callable[..., Any]) -> Rule:
    return lambda out, *values: function(*[converted(value, out.dtype) for value in values])


for _name in "eq", "ne", "lt", "le", "gt", "ge":
    rule(_name)(_comparison(getattr(operator, _name)))
for _name, _method in ("and", "and_"), ("or", "or_"), ("xor", "xor"), ("not", "inv"):
    rule(f"bitwise_{_name}", f"logical_{_name}")(_bitwise(getattr(operator, _method)))
rule("isnan")(lambda out, x: x != x)
rule("isinf")(lambda out, x: abs(converted(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)) == math.inf)


@rule("_to_copy", "clone", "lift_fresh_copy")
def to_copy(out: Expected, x: Any, **placement: Any) -> Any:
    only_if(not placement.get("pin_memory"), "the result is pinned")
    if is_float(x.dtype) and is_integer(out.dtype) and out.dtype.itemsize < INT32.itemsize:
        return x.astype(INT64)  # and from there it wraps, as in PyTorch
    return x


rule("prims.convert_element_type")(lambda out, x, dtype: to_copy(out, x))


@rule("copy")
def copy(out: Expected, _: Any, source: Any, non_blocking: bool = False) -> Any:
    return expand(out, to_copy(out, source))


@rule("scalar_tensor")
def filled(out: Expected, value: Any, **placement: Any) -> Any:
    only_if(not placement.get("pin_memory"), "the result is pinned")
    return tw.compute(out.shape, lambda *at: as_scalar(converted(value, out.dtype)))


@rule("full", "full_like")
def full(out: Expected, _: Any, value: Any, **placement: Any) -> Any:
    return filled(out, value, **placement)


@rule("arange.start_step")
def arange(out: Expected, start: Any, end: Any, step: Any = 1, **placement: Any) -> Any:
    only_if(not placement.get("pin_memory"), "the result is pinned")
    if is_float(as_scalar(start).dtype) or is_float(as_scalar(step).dtype):
        only_if(is_float(out.dtype), "it counts integers in steps of a float")
        return tw.compute(out.shape, lambda i: i.astype(FLOAT64) * step + start)
    return tw.compute(out.shape, lambda i: (i * step + start).astype(INT64))
