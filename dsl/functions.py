"""The functions of the language that work on one value, or on each element of whole tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.dsl import scalars
from tilewright.dsl.expr import Fail, select
from tilewright.dsl.handles import elementwise


def _unary(op: str, meaning: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        return elementwise(lambda value: scalars.unary(op, value), x)

    function.__name__ = function.__qualname__ = op
    function.__doc__ = meaning
    return function


abs = _unary("abs", "The magnitude.")
floor = _unary("floor", "Round down.")
ceil = _unary("ceil", "Round up.")
rint = _unary("rint", "Round to the nearest whole number, ties to even.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`.")
exp = _unary("exp", "The exponential.")
expm1 = _unary("expm1", "`exp(x) - 1`, accurate near 0 too.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "`log(1 + x)`, accurate near 0 too.")
tanh = _unary("tanh", "The hyperbolic tangent.")
erf = _unary("erf", "The error function.")
erfc = _unary("erfc", "`1 - erf(x)`, accurate for large `x` too.")
sin = _unary("sin", "The sine of an angle in radians.")
cos = _unary("cos", "The cosine of an angle in radians.")


def arctan2(y: Any, x: Any) -> Any:
    """The angle of the point (x, y) in radians, from -pi to pi."""
    return elementwise(lambda a, b: scalars.binary("atan2", a, b), y, x)


def where(condition: Any, x: Any, y: Any) -> Any:
    """`x` where `condition` holds, else `y`. A read in the branch not taken may lie outside its tensor."""
    return elementwise(scalars.where, condition, x, y)


def maximum(x: Any, y: Any) -> Any:
    """The greater value; NaN if either is."""
    return elementwise(lambda a, b: scalars.binary("maximum", a, b), x, y)


def minimum(x: Any, y: Any) -> Any:
    """The lesser value; NaN if either is."""
    return elementwise(lambda a, b: scalars.binary("minimum", a, b), x, y)


def clip(x: Any, low: Any, high: Any) -> Any:
    """`x` held between `low` and `high`, either of which may be None."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def bitcast(x: Any, dtype: Any) -> Any:
    """The same bits, read as another dtype of the same size."""
    return elementwise(lambda value: scalars.bitcast(value, dtype), x)


def checked(value: Any, condition: Any, message: str) -> Any:
    """`value`; but if it is needed where `condition` is false, the call raises `message`."""

    def check(given: Any, valid: Any) -> scalars.Scalar:
        result = scalars.as_scalar(given)
        node = scalars.as_term(result)
        node = select(scalars.as_condition(valid), node, Fail(str(message), node.dtype))
        return scalars.Scalar(node, scalars.is_weak_float(result))

    return elementwise(check, value, condition)
