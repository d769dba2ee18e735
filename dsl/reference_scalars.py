"""What each operation on values means, in NumPy, and how far a correct kernel's rounding can move its result."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.dsl.dots import DOTS, WIDENINGS, evaluate_on_words
from tilewright.dsl.dtypes import FLOAT16, DType, float_limits, is_float, is_integer, value_range

Data: TypeAlias = Any  # a NumPy array or scalar


class Value(NamedTuple):
    """A block of elements. The three parts broadcast against each other."""

    data: Data
    error: Data = None  # how far a correct kernel may be from `data`; None if exact, infinite if anything goes
    fault: Data = None  # the number of the `Fail` reached, or 0; None if there can be none


def _first_extreme(beats: np.ufunc) -> Callable[[Data, Data], Data]:
    return lambda a, b: np.where(beats(b, a) | (b != b) & (a == a), b, a)


_PLAIN: dict[str, Callable[..., Data]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "abs": np.abs,
    "floordiv": np.floor_divide, "mod": np.remainder, "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil,
    "rint": np.rint, "maximum": _first_extreme(np.greater), "minimum": _first_extreme(np.less), "lt": np.less,
    "le": np.less_equal, "eq": np.equal, "ne": np.not_equal, "shl": np.left_shift, "shr": np.right_shift,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
}  # fmt: skip
_TRANSCENDENTAL: dict[str, Callable[..., Data]] = {
    "pow": np.float_power,  # np.power takes a lone 0.5 for a square root, which differs at -0 and -inf
    "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "tanh": np.tanh, "sin": np.sin, "cos": np.cos,
    "atan2": np.arctan2, "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf, otypes=[float]), "erfc": np.vectorize(math.erfc, otypes=[float]),
}  # fmt: skip
# Rounding allowed to each operation, in units of eps. Those above 1 follow OpenCL's limits.
_ULPS = {"add": 1, "sub": 1, "mul": 1, "div": 3, "sqrt": 3, "mod": 1, "floordiv": 1, "exp": 4, "log": 4, "sin": 4,
         "cos": 4, "tanh": 5, "erf": 16, "pow": 16, "rsqrt": 3, "expm1": 4, "log1p": 4, "erfc": 16,
         "atan2": 6}  # fmt: skip


def wide(data: Data) -> Data:
    return np.asarray(data, np.float64)


def _integer_power(base: Data, exponent: Data) -> Data:
    """A negative power, which NumPy refuses, is truncated: it is 0 unless the base is 1 or -1."""
    negative = exponent < 0
    power = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (base != 1) & (base != -1), 0, power)


def operate(op: str, *args: Data) -> Data:
    if op == "pow" and is_integer(args[0].dtype):
        return _integer_power(*args)
    if op in _TRANSCENDENTAL:
        return np.asarray(_TRANSCENDENTAL[op](*map(wide, args))).astype(args[0].dtype)
    return evaluate_on_words(op, *args) if op in DOTS or op in WIDENINGS else _PLAIN[op](*args)


def convert(data: Data, dtype: DType) -> Data:
    if not (is_float(data.dtype) and is_integer(dtype)):
        return data.astype(dtype)
    least, greatest = value_range(dtype)
    whole = np.trunc(wide(data))
    too_large = whole >= float(greatest + 1)  # a power of two, so exact where `greatest` itself is not
    inside = np.where(too_large | np.isnan(whole), 0, np.maximum(whole, least)).astype(dtype)
    return np.where(too_large, dtype.type(greatest), inside)


def either_fault(*faults: Data) -> Data:
    present = [fault for fault in faults if fault is not None]
    return functools.reduce(np.maximum, present) if present else None


def pick(cond: Data, then: Data, otherwise: Data) -> Data:
    """`np.where` on errors or faults, where None stands for zeros."""
    if then is None and otherwise is None:
        return None
    return np.where(cond, 0 if then is None else then, 0 if otherwise is None else otherwise)


def error_of(value: Value) -> Data:
    return 0.0 if value.error is None else value.error


def unbounded_where(doubt: Data, error: Data) -> Data:
    """`error`, but infinite wherever the error `doubt` is not zero."""
    return error if doubt is None else pick(doubt > 0, np.inf, error)


def rounding(magnitude: Data, dtype: DType, ulps: float = 1) -> Data:
    """Devices may flush denormals, but for float16, which they compute in float32."""
    limits = float_limits(dtype)
    floor = limits.smallest_subnormal if dtype == FLOAT16 else limits.smallest_normal
    return magnitude * (ulps * limits.eps) + ulps * floor


def _settle(result: Data, error: Data, args: Sequence[Value]) -> Data:
    """A NaN or infinity must be matched exactly, unless rounding could have been what caused or prevented it."""
    error = np.where(np.isnan(error), np.inf, error)
    if not is_float(result.dtype):
        return error
    may_overflow = np.abs(wide(result)) + error > float_limits(result.dtype).max
    incoming = functools.reduce(np.maximum, map(error_of, args))  # if unbounded, it may be a NaN, which tanh passes on
    if not may_overflow.any() and np.isfinite(result).all() and not np.isinf(incoming).any():
        return error
    finite = functools.reduce(np.logical_and, [np.isfinite(arg.data) for arg in args])
    doubtful = np.where(np.isfinite(result), may_overflow & finite & (error > 0), finite & (incoming > 0))
    return np.where(doubtful | np.isinf(incoming), np.inf, np.where(np.isfinite(result), error, 0))


def _spread(function: Callable[..., Data], args: Sequence[Value]) -> Data:
    """The most that a function which is monotonic in each argument moves within their errors."""
    centre = wide(function(*[wide(arg.data) for arg in args]))
    ends = [[wide(a.data)] if a.error is None else [wide(a.data) - a.error, wide(a.data) + a.error] for a in args]
    corners = [wide(function(*corner)) for corner in itertools.product(*ends)]
    return functools.reduce(np.maximum, [np.where(c == centre, 0, np.abs(c - centre)) for c in corners])


def _inherited_error(op: str, args: Sequence[Value]) -> Data:
    first, last = args[0], args[-1]
    total = sum(map(error_of, args))
    match op:
        case "add" | "sub" | "neg" | "abs" | "sin" | "cos":
            return total
        case "mul":
            a, b = error_of(first), error_of(last)
            return np.abs(wide(first.data)) * b + np.abs(wide(last.data)) * a + a * b
        case "lt" | "le" | "eq" | "ne":
            return wide((total > 0) & (np.abs(wide(first.data) - last.data) <= total) | np.isinf(total))
        case "shl" | "shr" | "and" | "or" | "xor" | "not":
            return np.where(total > 0, np.inf, 0)
        case "pow" if is_integer(first.data.dtype):
            return np.where(total > 0, np.inf, 0)
        case "mod":
            quotient = np.abs(np.floor_divide(wide(first.data), last.data))
            return unbounded_where(_inherited_error("floordiv", args), error_of(first) + quotient * error_of(last))
    spread = _spread(functools.partial(operate, op), args)
    if op == "atan2":  # around the origin lies every angle
        near = [np.abs(wide(arg.data)) <= error_of(arg) for arg in args]
        return unbounded_where(near[0] & near[1] & (total > 0), spread)
    pole = last if op in ("div", "floordiv") else first if op == "pow" else None
    if pole is None or pole.error is None:
        return spread
    return unbounded_where((pole.error > 0) & (np.abs(wide(pole.data)) <= pole.error), spread)


def call_value(op: str, args: Sequence[Value], bounded: bool) -> Value:
    result = operate(op, *[arg.data for arg in args])
    error = _inherited_error(op, args) if any(arg.error is not None for arg in args) else None
    if bounded and is_float(result.dtype) and op in _ULPS:
        magnitude = np.abs(wide(result))
        if op in ("add", "sub"):  # sums may be reordered
            magnitude = np.abs(wide(args[0].data)) + np.abs(wide(args[1].data))
        error = rounding(magnitude, result.dtype, _ULPS[op]) + (0 if error is None else error)
    error = None if error is None else _settle(result, error, args)
    for small, large in (args, args[::-1]) if op == "mul" and error is not None else ():
        if small.error is not None and np.isinf(large.data).any():  # of what may be 0, it may be NaN or either infinity
            error = unbounded_where(np.isinf(large.data) & (np.abs(wide(small.data)) < small.error), error)
    return Value(result, error, either_fault(*[arg.fault for arg in args]))


def cast_value(value: Value, dtype: DType) -> Value:
    result = convert(value.data, dtype)
    if value.error is None:
        return Value(result, None, value.fault)
    if is_float(dtype):
        error = value.error + np.where(value.error > 0, rounding(np.abs(wide(result)), dtype), 0)
    elif is_integer(dtype) and is_float(value.data.dtype):
        error = _spread(lambda data: convert(data, dtype), [value])
    elif is_integer(dtype):
        least, greatest = value_range(dtype)
        wraps = (wide(result) - value.error < least) | (wide(result) + value.error > greatest)
        error = unbounded_where(wraps, value.error)
    else:
        error = wide((value.error > 0) & (np.abs(wide(value.data)) <= value.error) | np.isinf(value.error))
    return Value(result, _settle(result, error, [value]), value.fault)


def select_value(cond: Value, then: Value, otherwise: Value) -> Value:
    error = pick(cond.data, then.error, otherwise.error)
    if cond.error is not None:
        gap = np.abs(wide(then.data) - otherwise.data) + error_of(then) + error_of(otherwise)
        error = pick(cond.error > 0, np.where(np.isnan(gap), np.inf, gap), error)
    fault = either_fault(cond.fault, pick(cond.data, then.fault, otherwise.fault))
    return Value(np.where(cond.data, then.data, otherwise.data), error, fault)
