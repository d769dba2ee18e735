"""The values that users compute with inside an op: NumPy's operators and promotion, building expressions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dsl import index as ix
from tilewright.dsl.conditions import FALSE, TRUE, choose_index, is_zero, negate, non_negative
from tilewright.dsl.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT64,
    UINT8,
    UINT64,
    DType,
    as_dtype,
    exact_integers,
    float_for,
    is_float,
    is_integer,
    promote,
    value_range,
    working_dtype,
)
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import Bitcast, call, cast, const, constant_value, reads, select
from tilewright.dsl.index import Cond, Index
from tilewright.dsl.limits import MAX_EXPRESSION_DEPTH, MAX_INDEX_FACTOR, MAX_INDEX_WEIGHT
from tilewright.dsl.nodes import Expr
from tilewright.dsl.weak_floats import ask_for_float64, may_outgrow_float16, rounded_like_float16, weak_float

# The low bits of a sum or a product follow from those of its operands. The low bits of these do not.
_NEED_WHOLE_OPERANDS = ("maximum", "minimum", "floordiv", "mod", "shl", "shr", "pow")
_BITWISE = ("and", "or", "xor", "shl", "shr")


def _operator(name: str, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Operand, other: Any) -> Any:
        owner = other if isinstance(other, Operand) and isinstance(self, Scalar) else self
        return owner._apply(lambda a, b: binary(name, a, b), *((other, self) if swapped else (self, other)))

    return method


class Operand:
    """The operators that scalars and whole tensors share."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def _apply(self, function: Callable[..., Scalar], *operands: Any) -> Any:
        return function(*operands)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return self._apply(lambda a: unary("neg", a), self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self._apply(lambda a: unary("abs", a), self)

    def __invert__(self) -> Any:
        return self._apply(lambda a: unary("not", a), self)

    def astype(self, dtype: Any) -> Any:
        """Convert. Integers wrap; float to integer truncates and saturates, with NaN giving 0."""
        return self._apply(lambda a: Scalar(_cast(as_scalar(a), as_dtype(dtype))), self)


def _outgrows_indices(node: Expr) -> bool:
    """Such arithmetic is done on int64 values instead: those wrap, as a hash needs, and share their parts."""
    if isinstance(node, Index) and any(max(abs(k), abs(node.offset)) > MAX_INDEX_FACTOR for _, k in node.terms):
        return True
    return isinstance(node, Index | Cond) and node.weight > MAX_INDEX_WEIGHT


class Scalar(Operand):
    """One value inside an op. A weak one (made of literals, axes and sizes) takes the dtype of what it meets."""

    def __init__(self, node: Expr, weak: bool = False) -> None:
        if node.depth > MAX_EXPRESSION_DEPTH:
            raise Error(f"an expression is nested over {MAX_EXPRESSION_DEPTH} deep: use a reduction, or more stages")
        self.node = call("xor", node, const(0, node.dtype)) if _outgrows_indices(node) else node
        self.weak = weak

    @property
    def dtype(self) -> DType:
        return FLOAT32 if self.weak and is_float(self.node.dtype) else self.node.dtype

    def _known(self, use: str) -> Any:
        value = constant_value(self.node)
        if value is None:
            what = str(self.node) if isinstance(self.node, Index | Cond) else "a tensor's element"
            raise Error(f"{what} is known only when the kernel runs, so {use}")
        return value

    def __bool__(self) -> bool:
        advice = "use tw.where, & | ~, tw.minimum and tw.maximum for values, or tw.require for sizes"
        return bool(self._known(f"Python cannot branch on it: {advice}"))

    def __int__(self) -> int:
        return int(self._known("it cannot be a Python int: loop with tw.compute or tw.sum"))

    def __index__(self) -> int:
        if is_float(self.dtype):
            raise TypeError(f"a {self.dtype} value cannot stand for an integer")
        return int(self)

    def __float__(self) -> float:
        return float(self._known("it cannot be a Python float: use .astype and tw's own functions"))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __repr__(self) -> str:
        return str(self.node) if isinstance(self.node, Index | Cond) else f"<{self.dtype} scalar>"


def as_scalar(value: Any) -> Scalar:
    if isinstance(value, Scalar):
        return value
    if isinstance(value, np.generic) or isinstance(value, np.ndarray) and not value.ndim:
        return Scalar(const(value.item(), as_dtype(value.dtype)))
    if isinstance(value, bool):
        return Scalar(const(value, BOOL))
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise Error(f"the integer {value} does not fit in 64 bits")
        return Scalar(ix.as_index(value), True)
    if isinstance(value, float):
        return Scalar(const(value, np.dtype(float)), True)
    if isinstance(value, Operand):
        raise Error(f"expected one value, but got the whole of {value!r}: index it, as in x[i, j]")
    hint = ": wrap it in tw.const and index that" if isinstance(value, np.ndarray) else ""
    raise Error(f"expected a number or an expression, but got {type(value).__name__}{hint}")


def as_index(value: Scalar) -> Index | None:
    """The value as index arithmetic, if it depends on no data."""
    if isinstance(value.node, Index):
        return value.node
    known = constant_value(value.node) if is_integer(value.dtype) else None
    return None if known is None else ix.as_index(known)


def as_condition(value: Any) -> Expr:
    return cast(as_scalar(value).node, BOOL)


def is_weak_float(value: Scalar) -> bool:
    return value.weak and is_float(value.dtype)


def _cast(value: Scalar, dtype: DType) -> Expr:
    if value.weak and (value.node.dtype, dtype) == (FLOAT32, FLOAT64):
        ask_for_float64()
    return cast(value.node, dtype)


def convert(value: Scalar, dtype: DType) -> Expr:
    """`value` as `dtype`. Like NumPy, this refuses a literal that does not fit."""
    known = constant_value(value.node) if value.weak else None
    if known is not None and is_integer(dtype) and isinstance(known, int):
        least, greatest = value_range(dtype)
        if not least <= known <= greatest:
            raise Error(f"the integer {known} does not fit {dtype}: widen the other operand with .astype")
        return const(known, dtype)
    if isinstance(known, int) and is_float(dtype):
        return const(float(known), dtype)
    return _cast(value, dtype)


def as_term(value: Scalar, asked: Any = None) -> Expr:
    """The node of a value that meets no tensor, but may be on its way into the dtype `asked`."""
    if not is_weak_float(value):
        return convert(value, value.dtype)
    return convert(value, FLOAT64 if asked is not None and as_dtype(asked) == FLOAT64 else weak_float())


def _is_plain_choice(value: Scalar) -> bool:
    """Whether `value * 0.1` counts as `where(value, 0.1, 0)`. A loaded mask does only in an op that works in float64:
    elsewhere its product is float32, also beside float16."""
    return value.dtype == BOOL and (weak_float() == FLOAT64 or not reads(value.node))


def _settled(dtype: DType, *operands: Scalar) -> tuple[DType, bool]:
    """What to compute in, where promotion gives `dtype`, and whether the result is weak."""
    if not is_float(dtype):
        return dtype, is_integer(dtype) and all(value.weak for value in operands)
    weak = all(value.weak or _is_plain_choice(value) for value in operands)
    return (weak_float(), True) if weak and any(value.weak for value in operands) else (dtype, False)


def common_dtype(left: Scalar, right: Scalar) -> DType:
    if left.weak == right.weak:
        return promote(left.dtype, right.dtype)
    weak, strong = (left, right) if left.weak else (right, left)
    return strong.dtype if is_float(strong.dtype) or is_integer(strong.dtype) and is_integer(weak.dtype) else weak.dtype


def _index_binary(op: str, left: Index, right: Index) -> Expr | None:
    match op:
        case "add" | "sub":
            return left + right if op == "add" else left - right
        case "mul":
            return left * right if len(left.terms) * len(right.terms) <= 64 else None
        case "floordiv" | "mod":
            return left // right if op == "floordiv" else left % right
        case "maximum" | "minimum":
            return ix.maximum(left, right) if op == "maximum" else ix.minimum(left, right)
        case "lt" | "le":
            return non_negative(right - left - (op == "lt"))
        case "eq" | "ne":
            return is_zero(left - right) if op == "eq" else negate(is_zero(left - right))
        case "shl" | "shr" if not right.terms and 0 <= right.offset < 32:
            return left * (1 << right.offset) if op == "shl" else left // (1 << right.offset)
        case "and" if not right.terms and right.offset >= 0 and right.offset & (right.offset + 1) == 0:
            return left % (right.offset + 1)
    return None


def _compare_integers(op: str, left: Scalar, right: Scalar) -> Expr:
    """Exact, whatever the two dtypes."""
    dtype = common_dtype(left, right)
    least, greatest = value_range(dtype)
    weak = [constant_value(value.node) for value in (left, right) if value.weak]
    if not is_float(dtype) and all(known is not None and least <= known <= greatest for known in weak):
        return call(op, convert(left, dtype), convert(right, dtype))
    huge = [value.dtype == UINT64 or (constant_value(value.node) or 0) >= 2**63 for value in (left, right)]
    if not any(huge):
        return call(op, cast(left.node, INT64), cast(right.node, INT64))
    signed_is_left = not huge[0]
    negative = call("lt", cast((left if signed_is_left else right).node, INT64), const(0, INT64))
    if_negative = op == "ne" or op != "eq" and signed_is_left
    return select(negative, const(if_negative, BOOL), call(op, cast(left.node, UINT64), cast(right.node, UINT64)))


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    dtype, known = common_dtype(base, exponent), constant_value(exponent.node)
    dtype, weak = _settled(INT8 if dtype == BOOL else dtype, base, exponent)
    if is_integer(dtype) and known is None:
        return Scalar(_call("pow", base, exponent, dtype), weak)
    result = base = Scalar(convert(base, dtype), weak)
    if known == 0:
        return Scalar(const(1, dtype), weak)
    if known in (1, 2) or is_integer(dtype) and known is not None and known > 0:
        for bit in bin(int(known))[3:]:
            result = result * result * base if bit == "1" else result * result
        return result
    if not is_float(dtype):
        raise Error(f"an integer cannot be raised to the power {known}: convert it with .astype('float32')")
    if known == 0.5:
        return Scalar(call("sqrt", base.node), weak)
    if is_integer(exponent.dtype):
        return _whole_power(base, exponent)
    return Scalar(call("pow", base.node, convert(exponent, dtype)), weak)


def _whole_power(base: Scalar, exponent: Scalar) -> Scalar:
    """A float to an integer power. An exponent that is too large for a float rounds to an even one."""
    dtype, known = base.node.dtype, constant_value(exponent.node)
    reach = abs(known) if known is not None else max(map(abs, value_range(exponent.dtype)))
    if reach <= exact_integers(dtype):
        return Scalar(call("pow", base.node, convert(exponent, dtype)), base.weak)
    wide = working_dtype(dtype)
    power, limit = Scalar(call("pow", cast(base.node, wide), convert(exponent, wide))), exact_integers(wide)
    if reach > limit and not (constant_value(base.node) or 0) > 0:
        lost_odd = ((exponent > limit) | (exponent < -limit)) & (exponent & 1 == 1)
        power = where(lost_odd, where((base < 0) | (1 / base < 0), -power, power), power)
    return Scalar(cast(power.node, dtype), base.weak)


def _is_axis_or_size(value: Scalar) -> bool:
    return value.weak and isinstance(value.node, Index) and bool(value.node.terms)


def _call(op: str, left: Scalar, right: Scalar, dtype: DType) -> Expr:
    if op in _NEED_WHOLE_OPERANDS and is_integer(dtype) and any(map(_is_axis_or_size, (left, right))):
        wide = working_dtype(dtype)  # the index may not fit 8 or 16 bits where the result does
        return cast(call(op, convert(left, wide), convert(right, wide)), dtype)
    return call(op, convert(left, dtype), convert(right, dtype))


def _in_float32(op: str, left: Scalar, right: Scalar) -> Scalar:
    """float16 with a weak value, which may lie beyond its range where the result does not."""
    operands = [
        Scalar(rounded_like_float16(convert(x, FLOAT32)) if x.weak else cast(x.node, FLOAT32)) for x in (left, right)
    ]
    result = binary(op, *operands)
    return result if result.dtype == BOOL else Scalar(cast(result.node, FLOAT16))


def binary(op: str, first: Any, second: Any) -> Scalar:
    left, right = as_scalar(first), as_scalar(second)
    if left.weak and right.weak and isinstance(left.node, Index) and isinstance(right.node, Index):
        result = _index_binary(op, left.node, right.node)
        if result is not None:
            return Scalar(result, isinstance(result, Index))
    stays_whole = op in _BITWISE or op == "pow" and is_integer(right.dtype)
    outgrows = any(value.weak and may_outgrow_float16(value.node) for value in (left, right))
    if outgrows and not stays_whole and common_dtype(left, right) == FLOAT16:
        return _in_float32(op, left, right)
    if op == "pow":
        return _power(left, right)
    if op in ("lt", "le", "eq", "ne") and is_integer(left.dtype) and is_integer(right.dtype):
        return Scalar(_compare_integers(op, left, right))
    dtype = common_dtype(left, right)
    if op == "div" and not is_float(dtype):
        dtype = FLOAT32
    elif op == "atan2":
        dtype = float_for(dtype)
    elif op in _BITWISE and is_float(dtype):
        raise Error(f"& | ^ << >> need integers or bool, not {left.dtype} and {right.dtype}; bracket each comparison")
    elif dtype == BOOL:
        if op == "sub":
            raise Error("bool values cannot be subtracted: use ^, or convert them with .astype")
        op = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}.get(op, op)
        dtype = BOOL if op in ("and", "or", "xor", "eq", "ne") else INT8
    dtype, weak = _settled(dtype, left, right)
    node = _call(op, left, right, dtype)
    return Scalar(node, weak and node.dtype != BOOL)


def unary(op: str, operand: Any) -> Scalar:
    value = as_scalar(operand)
    dtype = value.dtype
    if value.weak and isinstance(value.node, Index) and op in ("neg", "abs", "not"):
        index = value.node
        return Scalar({"neg": -index, "abs": ix.maximum(index, -index), "not": -index - 1}[op], True)
    if op in ("floor", "ceil") and not is_float(dtype) or op == "abs" and dtype.kind in "ub":
        return value
    if op == "not" and is_float(dtype) or op == "neg" and dtype == BOOL:
        raise Error(f"{'~' if op == 'not' else '-'} does not apply to {dtype}")
    if op not in ("neg", "abs", "not"):
        dtype = float_for(dtype)
    dtype, weak = _settled(dtype, value)
    return Scalar(call(op, convert(value, dtype)), weak)


def where(condition: Any, if_true: Any, if_false: Any) -> Scalar:
    cond, then, otherwise = as_condition(condition), as_scalar(if_true), as_scalar(if_false)
    dtype, weak = _settled(common_dtype(then, otherwise), then, otherwise)
    if weak and isinstance(cond, Cond) and isinstance(then.node, Index) and isinstance(otherwise.node, Index):
        return Scalar(choose_index(cond, then.node, otherwise.node), True)
    if (then.node, otherwise.node) == (TRUE, FALSE):
        return Scalar(cond)
    return Scalar(select(cond, convert(then, dtype), convert(otherwise, dtype)), weak)


def bitcast(operand: Any, dtype: Any) -> Scalar:
    value, wanted = as_scalar(operand), as_dtype(dtype)
    if wanted.itemsize != value.dtype.itemsize:
        raise Error(f"cannot bitcast {value.dtype} to {wanted}: their sizes differ; use .astype to convert")
    node = convert(value, UINT8 if value.dtype == BOOL else value.dtype)
    return Scalar(cast(node, wanted) if wanted in (BOOL, node.dtype) else Bitcast(node, wanted))
