"""Rewrite the language's operations, which have NumPy's meaning, into those that hardware has (listed in `ir`)."""

from __future__ import annotations

import functools
import math

from tilewright.codegen.ir import Module, apply, choose, constant_lanes, fold, like, map_bodies, map_values
from tilewright.codegen.vector_math import FUNCTIONS, at_most, with_sign_of
from tilewright.dsl.dots import DOTS, WIDENINGS, Field
from tilewright.dsl.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    UINT8,
    UINT16,
    UINT32,
    DType,
    is_bfloat16,
    is_float,
    is_narrow_float,
    value_range,
)
from tilewright.dsl.expr import Bitcast, Call, Cast, Const, const
from tilewright.dsl.nodes import Expr
from tilewright.runtime.targets import CpuTarget, Target

_ON_BOOL = {"add": "or", "maximum": "or", "max": "or", "mul": "and", "minimum": "and", "min": "and"}


def legalise(module: Module, target: Target) -> Module:
    legal = Legaliser(target)
    return map_bodies(module, lambda body: map_values(body, legal))


class Legaliser:
    """Called with a value, gives its legal form. Shared subexpressions are rewritten once."""

    def __init__(self, target: Target) -> None:
        self._cpu = target if isinstance(target, CpuTarget) else None
        # Without F16C, LLVM calls helpers that neither the JIT nor every C library has.
        self._converts_half = not self._cpu or "f16c" in self._cpu.features or self._cpu.triple.startswith("aarch64")
        self._dots = target.can.dot_products
        self._done: dict[Expr, Expr] = {}

    def __call__(self, value: Expr) -> Expr:
        return fold(value, self._done, self._rewrite)

    def _rewrite(self, node: Expr, operands: list[Expr]) -> Expr:
        if isinstance(node, Call):
            return self._call(node.op, *operands)
        if isinstance(node, Cast) or isinstance(node, Bitcast) and BOOL in (node.dtype, operands[0].dtype):
            return self._cast(operands[0], node.dtype)
        return node if tuple(operands) == node.operands else node.rebuild(operands)

    def _cast(self, value: Expr, dtype: DType) -> Expr:
        if value.dtype == dtype:
            return value
        if value.dtype == FLOAT16:
            return self._cast(Cast(value, FLOAT32) if self._converts_half else _widen_half(value), dtype)
        if is_bfloat16(value.dtype):
            return self._cast(Bitcast(apply("shl", Cast(Bitcast(value, UINT16), UINT32), 16), FLOAT32), dtype)
        if dtype == FLOAT16:
            single = _round_to_odd(value) if value.dtype == FLOAT64 else self._cast(value, FLOAT32)
            return Cast(single, FLOAT16) if self._converts_half else _narrow_to_half(single)
        if is_bfloat16(dtype):
            return _narrow_to_bfloat16(self._cast(_safe_to_round_twice(value), FLOAT32), dtype)
        if self._cpu and (quantised := _quantised(value, dtype)):
            return quantised
        return apply("ne", value, 0) if dtype == BOOL else Cast(value, dtype)

    def _call(self, op: str, *args: Expr) -> Expr:
        dtype = args[0].dtype
        if op in ("peak", "quick_exp2"):
            return Call(op, args)
        if is_narrow_float(dtype):
            if op == "fma":
                return self._call("add", self._call("mul", *args[:2]), args[2])
            wide = self._call(op, *[self._widen(arg) for arg in args])
            return wide if wide.dtype == BOOL else self._cast(wide, dtype)
        if dtype == BOOL:
            if op in ("lt", "le"):
                args = tuple(Cast(arg, UINT8) for arg in args)
            return args[0] if op == "abs" else Call(_ON_BOOL.get(op, op), args)
        if op in WIDENINGS and not self._cpu:
            low, high = (_part_of_word(args[0], WIDENINGS[op], n) for n in range(2))
            return apply("or", apply("shl", high, 16), apply("and", low, 0xFFFF))
        if op in DOTS:
            return Call(op, (like(args[0], 0), *args)) if op in self._dots else _spelled_out_dot(op, *args)
        if op == "add" and isinstance(dot := args[1], Call) and dot.op in DOTS and _uniform(dot.args[0]) == 0:
            return Call(dot.op, (args[0], *dot.args[1:]))
        if not is_float(dtype):
            return _integer_call(op, *args, in_floats=bool(self._cpu))
        if op in FUNCTIONS and self._cpu and dtype == FLOAT32:
            return FUNCTIONS[op](*args, self._cpu)
        if op == "rsqrt" and self._cpu:
            return apply("div", 1, apply("sqrt", *args))
        if op in ("maximum", "minimum"):
            return _extreme(op == "maximum", *args, all_ones=bool(self._cpu))
        return _float_call(op, *args)

    def _widen(self, half: Expr) -> Expr:
        known = _uniform(half)
        wide = self._cast(half, FLOAT32)
        return wide if known is None else like(wide, known)


def _uniform(value: Expr) -> float | None:
    """The number that every lane holds, if there is one and it is not NaN."""
    known = constant_lanes(value)
    return known[0] if known and len(set(map(repr, known))) == 1 and not math.isnan(known[0]) else None


def _integer_call(op: str, *args: Expr, in_floats: bool) -> Expr:
    match op:
        case "floordiv" | "mod":
            return _integer_divmod(*args, in_floats=in_floats)[op == "mod"]
        case "shl" | "shr":
            return _shift(op, *args)
        case "pow":
            return _integer_power(*args)
        case "maximum" | "minimum":
            return Call(op[:3], args)
        case "neg":
            return _negated(args[0])
        case "abs":
            return args[0] if args[0].dtype.kind == "u" else apply("max", args[0], _negated(args[0]))
        case "fma":
            return apply("add", apply("mul", *args[:2]), args[2])
    return Call(op, args)


def _part_of_word(word: Expr, field: Field, position: int) -> Expr:
    if field.is_signed:
        return apply("shr", apply("shl", word, 32 - field.bits * (position + 1)), 32 - field.bits)
    return apply("and", apply("shr", word, field.bits * position), (1 << field.bits) - 1)


def _spelled_out_dot(op: str, left: Expr, right: Expr) -> Expr:
    dot = DOTS[op]
    pairs = [(_part_of_word(left, dot.left, n), _part_of_word(right, dot.right, n)) for n in range(dot.terms)]
    products = [apply("mul", *pair) for pair in pairs]
    return functools.reduce(lambda total, product: apply("add", total, product), products)


def _negated(integer: Expr) -> Expr:
    return apply("sub", like(integer, 0), integer)


def _quotient(a: Expr, b: Expr, in_floats: bool) -> Expr:
    """No CPU divides vectors of integers. A float with more digits than `a` cannot round across a whole number."""
    if not in_floats or a.lanes == 1 or a.dtype.itemsize > 4:
        return apply("quot", a, b)
    wide = FLOAT64 if a.dtype.itemsize == 4 else FLOAT32
    return Cast(apply("div", Cast(a, wide), Cast(b, wide)), a.dtype)


def _integer_divmod(a: Expr, b: Expr, *, in_floats: bool) -> tuple[Expr, Expr]:
    known = int(_uniform(b) or 0)
    if known > 0 and known.bit_count() == 1:
        return apply("shr", a, known.bit_length() - 1), apply("and", a, known - 1)
    signed = a.dtype.kind == "i"
    if known > 0 and signed:  # a // b == ~(~a // b) for a negative a
        sign = apply("shr", a, 8 * a.dtype.itemsize - 1)
        quotient = apply("xor", apply("quot", apply("xor", a, sign), b), sign)
        return quotient, apply("sub", a, apply("mul", quotient, b))
    zero, minus_one = apply("eq", b, 0), apply("eq", b, -1)
    safe = choose(apply("or", zero, minus_one) if signed else zero, 1, b)
    quotient = _quotient(a, safe, in_floats and constant_lanes(b) is None)
    rest = apply("sub", a, apply("mul", quotient, safe))
    if signed:
        rounded_up = apply("and", apply("ne", rest, 0), apply("lt", apply("xor", rest, b), 0))
        quotient = choose(minus_one, _negated(a), choose(rounded_up, apply("sub", quotient, 1), quotient))
        rest = choose(rounded_up, apply("add", rest, b), rest)
    return choose(zero, 0, quotient), rest


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By squaring, with a step for each bit. A negative power is truncated, so it is 0 unless the base is 1 or -1."""
    signed = base.dtype.kind == "i"
    result, square = like(base, 1), base
    for bit in range(8 * base.dtype.itemsize - signed):
        result = choose(apply("ne", apply("and", exponent, 1 << bit), 0), apply("mul", result, square), result)
        square = apply("mul", square, square)
    if not signed:
        return result
    vanishes = apply("and", apply("lt", exponent, 0), apply("and", apply("ne", base, 1), apply("ne", base, -1)))
    return choose(vanishes, 0, result)


def _shift(op: str, value: Expr, count: Expr) -> Expr:
    """A count that is negative or too large shifts everything out."""
    width = 8 * value.dtype.itemsize
    known = constant_lanes(count)
    if known and all(0 <= lane < width for lane in known):
        return apply(op, value, count)
    fits = apply("eq", apply("and", count, ~(width - 1)), 0)
    if op == "shr" and value.dtype.kind == "i":
        return apply(op, value, choose(fits, count, width - 1))
    return choose(fits, apply(op, value, apply("and", count, width - 1)), 0)


def _float_call(op: str, *args: Expr) -> Expr:
    match op:
        case "floordiv" | "mod":
            return _float_divmod(*args)[op == "mod"]
        case "pow" if _uniform(args[1]) == 2:
            return apply("mul", args[0], args[0])
    return Call(op, args)


def _extreme(greatest: bool, a: Expr, b: Expr, *, all_ones: bool) -> Expr:
    """`x < y ? y : x` is x if either is NaN, and is the form that x86 has an instruction for.

    The NaN with `all_ones` for its bits is what the test for NaN gives, so that an `or` can stand for a blend.
    """

    def beats(op: str, x: Expr, y: Expr) -> Expr:
        return apply(op, y, x) if greatest else apply(op, x, y)

    if (known := _uniform(a)) is not None:
        return choose(beats("lt" if known else "le", a, b), a, b)  # only zeros can tie and yet differ
    ordered = choose(beats("lt", b, a), b, a)  # a constant NaN below keeps LLVM from merging the two selects
    nan = Const(b"\xff" * a.dtype.itemsize, a.dtype) if all_ones else const(math.nan, a.dtype)
    return ordered if _uniform(b) is not None else choose(apply("ne", b, b), nan, ordered)


def _float_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The remainder is exact and has the sign of `b`; the quotient is the integer that goes with it."""
    zero = like(a, 0)
    rest = apply("fmod", a, b)
    inexact = apply("ne", rest, 0)
    wrong_side = apply("and", inexact, apply("xor", apply("lt", b, 0), apply("lt", rest, 0)))
    near = apply("div", apply("sub", a, rest), b)
    near = choose(wrong_side, apply("sub", near, 1), near)
    whole = apply("floor", near)
    whole = choose(apply("lt", 0.5, apply("sub", near, whole)), apply("add", whole, 1), whole)
    ratio = apply("div", a, b)
    quotient = choose(apply("eq", b, 0), ratio, choose(apply("ne", near, 0), whole, with_sign_of(zero, ratio)))
    return quotient, choose(wrong_side, apply("add", rest, b), choose(inexact, rest, with_sign_of(zero, b)))


def _quantised(value: Expr, dtype: DType) -> Expr | None:
    """`rint(x) + zero` as a narrow integer. One addition does the rounding, and leaves the result in the low bits."""
    if value.dtype != FLOAT32 or dtype.kind not in "iu" or dtype.itemsize > 2:
        return None
    is_offset = isinstance(value, Call) and value.op == "add"
    rounded, zero = (value.operands[0], _uniform(value.operands[1])) if is_offset else (value, 0.0)
    if not isinstance(rounded, Call) or rounded.op != "rint" or zero is None or abs(zero) > 2**16 or zero % 1:
        return None
    (x,), (least, greatest) = rounded.args, value_range(dtype)
    held = choose(apply("lt", like(x, least - zero), x), x, least - zero)
    held = choose(apply("lt", held, greatest - zero), held, greatest - zero)
    if least:  # NaN is to give 0
        held = choose(apply("ne", x, x), -zero, held)
    odd = int(zero) % 2  # it would send ties the other way
    bits = Bitcast(apply("add", held, 1.5 * 2**23 + zero - odd), UINT32)
    return Cast(apply("add", bits, 1) if odd else bits, dtype)


def _round_to_odd(double: Expr) -> Expr:
    """The float32 whose last bit says whether any were lost, so that rounding it again equals rounding once."""
    nearest = Cast(double, FLOAT32)
    size, rounded_size = apply("abs", double), apply("abs", Cast(nearest, FLOAT64))
    truncated = apply("sub", Bitcast(nearest, UINT32), Cast(apply("lt", size, rounded_size), UINT32))
    return Bitcast(apply("or", truncated, Cast(apply("ne", size, rounded_size), UINT32)), FLOAT32)


def _safe_to_round_twice(value: Expr) -> Expr:
    """A value that float32 holds exactly, and that has the same nearest bfloat16."""
    if value.dtype == FLOAT64:
        return _round_to_odd(value)
    if is_float(value.dtype) or value.dtype.itemsize < FLOAT32.itemsize:
        return value
    size, lost = apply("abs", Cast(value, FLOAT32)), like(value, 0)
    for bits in range(14, 8 * value.dtype.itemsize - 10, 14):  # this leaves from 11 to 24 bits
        lost = choose(apply("lt", size, 2.0 ** (bits + 10)), lost, (1 << bits) - 1)
    any_lost = apply("add", apply("and", value, lost), lost)  # carries into the last bit that is kept
    return apply("and", apply("or", value, any_lost), apply("not", lost))


def _narrow_to_bfloat16(single: Expr, dtype: DType) -> Expr:
    """The upper half, rounded to even. A NaN is made quiet instead, since rounding could make it infinite."""
    bits = Bitcast(single, UINT32)
    rounded = apply("add", apply("add", bits, apply("and", apply("shr", bits, 16), 1)), 0x7FFF)
    kept = choose(apply("ne", single, single), apply("or", bits, 1 << 22), rounded)
    return Bitcast(Cast(apply("shr", kept, 16), UINT16), dtype)


def _widen_half(half: Expr) -> Expr:
    bits = Cast(Bitcast(half, UINT16), UINT32)
    moved = apply("shl", apply("and", bits, 0x7FFF), 13)
    rebiased = Bitcast(apply("mul", Bitcast(moved, FLOAT32), 2.0 ** (127 - 15)), UINT32)
    size = choose(apply("lt", moved, 0x7C00 << 13), rebiased, apply("or", moved, 0xFF << 23))
    return Bitcast(apply("or", size, apply("shl", apply("and", bits, 0x8000), 16)), FLOAT32)


def _narrow_to_half(single: Expr) -> Expr:
    size = at_most(apply("abs", single), 2.0**16)  # which has the bits of infinity
    bits = Bitcast(size, UINT32)
    odd = apply("and", apply("shr", bits, 13), 1)
    normal = apply("shr", apply("add", apply("add", bits, odd), 0xFFF - (127 - 15 << 23)), 13)
    denormal = apply("and", Bitcast(apply("add", size, 0.5), UINT32), 0x7FF)  # a step there is the least float16
    narrow = choose(apply("ne", size, size), 0x7E00, choose(apply("lt", size, 2.0**-14), denormal, normal))
    sign = apply("and", apply("shr", Bitcast(single, UINT32), 16), 0x8000)
    return Bitcast(Cast(apply("or", narrow, sign), UINT16), FLOAT16)
