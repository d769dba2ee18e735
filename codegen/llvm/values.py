"""Spell legal values as LLVM instructions. Narrow floats travel as i16: only float16's conversions involve `half`."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.codegen.ir import Shuffle, Temp, constant_lanes, fold
from tilewright.dsl.dots import DOTS, WIDENINGS
from tilewright.dsl.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    DType,
    is_float,
    is_narrow_float,
    value_range,
)
from tilewright.dsl.expr import Bitcast, Call, Cast, Select
from tilewright.dsl.nodes import Expr
from tilewright.runtime.targets import CpuTarget

# Instructions by operation, then for signed, unsigned (or bool) and float operands.
_INSTRUCTIONS = {
    "add": ("add", "add", "fadd"),
    "sub": ("sub", "sub", "fsub"),
    "mul": ("mul", "mul", "fmul"),
    "offset_add": ("add nsw", "", ""),
    "offset_mul": ("mul nsw", "", ""),
    "div": ("", "", "fdiv"),
    "quot": ("sdiv", "udiv", ""),
    "rem": ("srem", "urem", ""),
    "fmod": ("", "", "frem"),
    "shl": ("shl", "shl", ""),
    "shr": ("ashr", "lshr", ""),
    "and": ("and", "and", ""),
    "or": ("or", "or", ""),
    "xor": ("xor", "xor", ""),
    "lt": ("icmp slt", "icmp ult", "fcmp olt"),
    "le": ("icmp sle", "icmp ule", "fcmp ole"),
    "eq": ("icmp eq", "icmp eq", "fcmp oeq"),
    "ne": ("icmp ne", "icmp ne", "fcmp une"),
}
_FLOATS = {FLOAT32: "float", FLOAT64: "double"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "rint": "roundeven", "fma": "fma"}
_ARM_DOTS = {"dot_s8s8": "sdot", "dot_u8u8": "udot"}
# By the lanes of the totals.
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def suffix(self) -> str:
        """As in the names of intrinsics."""
        element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(self.element, self.element)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def of(self, element: str) -> Type:
        return Type(element, self.lanes)


class Value(NamedTuple):
    """Prints with its type, as an operand."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


VOID, POINTER, I1, I32, I64 = Type("void"), Type("ptr"), Type("i1"), Type("i32"), Type("i64")


def type_of(dtype: DType, lanes: int = 1) -> Type:
    if is_float(dtype) and not is_narrow_float(dtype):
        return Type(_FLOATS[dtype], lanes)
    return Type("i1" if dtype == BOOL else f"i{8 * dtype.itemsize}", lanes)


def constant(numbers: Sequence[Any], dtype: DType) -> Value:
    if is_narrow_float(dtype):
        texts = list(map(str, np.array(numbers, dtype).view(np.int16).tolist()))
    else:
        texts = ["0x" + struct.pack(">d", number).hex() if is_float(dtype) else str(int(number)) for number in numbers]
    kind = type_of(dtype, len(texts))
    if len(set(texts)) == 1:
        return Value(kind, texts[0] if len(texts) == 1 else f"splat ({kind.element} {texts[0]})")
    return Value(kind, "<" + ", ".join([f"{kind.element} {text}" for text in texts]) + ">")


def zero(kind: Type) -> Value:
    return Value(kind, "zeroinitializer")


class Builder:
    """The text of one function's body. `declarations` is shared by the module."""

    def __init__(self, target: CpuTarget, declarations: dict[str, None]) -> None:
        self.target = target
        self.declarations = declarations
        self.lines: list[str] = []
        self.block = "%entry"
        self.values: dict[Expr, Value] = {}
        self.captured: dict[Expr, Value] = {}  # used here but defined outside: these become parameters
        self.stores = itertools.count(1)
        self._serials = itertools.count()

    def fresh(self, prefix: str) -> str:
        return f"%{prefix}{next(self._serials)}"

    def do(self, instruction: str) -> None:
        self.lines.append("  " + instruction)

    def make(self, kind: Type, instruction: str) -> Value:
        name = self.fresh("v")
        self.lines.append(f"  {name} = {instruction}")
        return Value(kind, name)

    def start(self, label: str) -> None:
        self.block = label
        self.lines.append(label[1:] + ":")

    def call(self, kind: Type, name: str, *args: Value) -> Value:
        self.declarations[f"declare {kind} @{name}({', '.join([str(arg.type) for arg in args])})"] = None
        text = f"call {kind} @{name}({', '.join(map(str, args))})"
        if kind == VOID:
            self.do(text)
            return Value(VOID, "")
        return self.make(kind, text)

    def convert(self, instruction: str, value: Value, element: str) -> Value:
        kind = value.type.of(element)
        return value if kind == value.type else self.make(kind, f"{instruction} {value} to {kind}")

    def select(self, cond: Value, then: Value, otherwise: Value) -> Value:
        return self.make(then.type, f"select {cond}, {then}, {otherwise}")

    def reduce(self, op: str, mask: Value) -> Value:
        """Of a mask. LLVM would test any number of lanes but a power of two one by one."""
        lanes = mask.type.lanes
        mask = self.shuffle([mask], [min(lane, lanes - 1) for lane in range(1 << (lanes - 1).bit_length())])
        return mask if mask.type == I1 else self.call(I1, f"llvm.vector.reduce.{op}.{mask.type.suffix}", mask)

    def value(self, expr: Expr) -> Value:
        return fold(expr, self.values, self._spell)

    def _spell(self, node: Expr, operands: list[Value]) -> Value:
        match node:
            case Call():
                return self.operate(node.op, node.args[0].dtype, *operands)
            case Temp():
                if node not in self.captured:
                    self.captured[node] = Value(type_of(node.dtype, node.lanes), self.fresh("value"))
                return self.captured[node]
            case Select():
                return self.select(*operands)
            case Cast():
                return self._cast(operands[0], node.value.dtype, node.dtype)
            case Bitcast():
                return self.convert("bitcast", operands[0], type_of(node.dtype).element)
        if known := constant_lanes(node):
            return constant(known, node.dtype)
        assert isinstance(node, Shuffle), node
        picked = self.shuffle(operands, node.picks)
        return self.make(picked.type, f"freeze {picked}") if -1 in node.picks else picked

    def operate(self, op: str, dtype: DType, *args: Value) -> Value:
        first = args[0]
        kind = first.type
        if op in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[op]["iuf".find(dtype.kind.replace("b", "u"))]
            assert instruction, (op, dtype)
            return self.make(kind.of("i1") if "cmp" in instruction else kind, f"{instruction} {first}, {args[1].name}")
        match op:
            case "neg":
                return self.make(kind, f"fneg {first}")
            case "not":
                return self.operate("xor", dtype, first, constant([1 if dtype == BOOL else -1] * kind.lanes, dtype))
            case "min" | "max":
                return self.call(kind, f"llvm.{'s' if dtype.kind == 'i' else 'u'}{op}.{kind.suffix}", *args)
            case "fma" if not self.target.has_fma:
                return self.operate("add", dtype, self.operate("mul", dtype, *args[:2]), args[2])
            case "scale":
                every_lane, current_rounding = Value(Type("i16"), "-1"), Value(I32, "4")
                return self.call(kind, "llvm.x86.avx512.mask.scalef.ps.512", *args, first, every_lane, current_rounding)
            case _ if op in WIDENINGS:
                pairs = Type("i8", 2 * kind.lanes)
                narrow = self.make(pairs, f"bitcast {self.convert('trunc', first, 'i16')} to {pairs}")
                wide = self.convert("sext" if WIDENINGS[op].is_signed else "zext", narrow, "i16")
                return self.make(kind, f"bitcast {wide} to {kind}")
            case _ if op in DOTS:
                return self._add_dots(op, *args)
            case _ if op in _INTRINSICS:
                return self.call(kind, f"llvm.{_INTRINSICS[op]}.{kind.suffix}", *args)
        name = op + "f" * (dtype == FLOAT32)
        lanes = [[self.shuffle([arg], [lane]) for arg in args] for lane in range(kind.lanes)]
        return self.shuffle([self.call(Type(kind.element), name, *lane) for lane in lanes], range(kind.lanes))

    def _add_dots(self, op: str, *operands: Value) -> Value:
        """The instructions take whole registers, of four lanes or more."""
        lanes = operands[0].type.lanes
        width = min(max(1 << (lanes - 1).bit_length(), 4), self.target.vector_bytes // INT32.itemsize)
        results = []
        for start in range(0, lanes, width):
            picks = [lane if lane < lanes else -1 for lane in range(start, start + width)]
            results.append(self._add_dot(op, *[self.shuffle([each], picks) for each in operands]))
        return self.shuffle(results, range(lanes))

    def _add_dot(self, op: str, totals: Value, left: Value, right: Value) -> Value:
        kind = totals.type
        pairs, quads = Type("i16", 2 * kind.lanes), Type("i8", 4 * kind.lanes)

        def seen_as(other: Type, *values: Value) -> list[Value]:
            return [self.make(other, f"bitcast {value} to {other}") for value in values]

        if op in _ARM_DOTS:
            name = f"llvm.aarch64.neon.{_ARM_DOTS[op]}.{kind.suffix}.{quads.suffix}"
            return self.call(kind, name, totals, *seen_as(quads, left, right))
        if self.target.has_vnni:
            name = f"llvm.x86.avx512.vpdp{'busd' if op == 'dot_u8s8' else 'wssd'}.{32 * kind.lanes}"
            return self.call(kind, name, totals, left, right)
        if op == "dot_u8s7":
            products = self.call(pairs, f"llvm.x86.{_PMADDUBSW[kind.lanes]}", *seen_as(quads, left, right))
            factors = [products, constant([1] * pairs.lanes, INT16)]
        else:
            factors = seen_as(pairs, left, right)
        return self.operate("add", INT32, totals, self.call(kind, f"llvm.x86.{_PMADDWD[kind.lanes]}", *factors))

    def _cast(self, value: Value, source: DType, dtype: DType) -> Value:
        element = type_of(dtype).element
        wider = dtype.itemsize > source.itemsize or source == BOOL
        if source == FLOAT16:
            return self.convert("fpext", self.convert("bitcast", value, "half"), element)
        if dtype == FLOAT16:
            return self.convert("bitcast", self.convert("fptrunc", value, "half"), element)
        if is_float(source):
            if is_float(dtype):
                return self.convert("fpext" if wider else "fptrunc", value, element)
            return self._saturate(value, source, dtype)
        signed = source.kind == "i"
        if is_float(dtype):
            return self.convert("sitofp" if signed else "uitofp", value, element)
        return self.convert("trunc" if not wider else "sext" if signed else "zext", value, element)

    def _saturate(self, value: Value, source: DType, dtype: DType) -> Value:
        lanes = value.type.lanes
        kind = type_of(dtype, lanes)
        instruction = "fptosi" if dtype.kind == "i" else "fptoui"
        if lanes == 1 or not self.target.triple.startswith("x86"):
            return self.call(kind, f"llvm.{instruction}.sat.{kind.suffix}.{value.type.suffix}", value)
        # On x86 that intrinsic converts lane by lane.
        least, greatest = value_range(dtype)
        highest = np.nextafter(source.type(greatest + 1), -math.inf, dtype=source)
        low, high = constant([least] * lanes, source), constant([highest] * lanes, source)
        clamped = self.select(self.operate("lt", source, low, value), value, low)
        clamped = self.select(self.operate("lt", source, clamped, high), clamped, high)
        if dtype.itemsize < INT32.itemsize:
            result = self.convert("trunc", self.convert("fptosi", clamped, "i32"), kind.element)
        else:
            result = self.convert(instruction, clamped, kind.element)
        if int(highest) < greatest:
            result = self.select(self.operate("lt", source, high, value), constant([greatest] * lanes, dtype), result)
        return self.select(self.operate("ne", source, value, value), zero(kind), result) if least else result

    def shuffle(self, sources: Sequence[Value], picks: Sequence[int]) -> Value:
        """Lanes of `sources` laid end to end. Those picked by -1 hold some value."""
        places = [(source, lane) for source in sources for lane in range(source.type.lanes)]
        wanted: dict[Value, dict[int, int]] = {}  # by source, the lane for each position of the result
        for position, pick in enumerate(picks):
            if pick >= 0:
                wanted.setdefault(places[pick][0], {})[position] = places[pick][1]
        kind = Type(sources[0].type.element, len(picks))
        if kind.lanes == 1 and wanted:
            source, lane = places[picks[0]]
            return source if source.type == kind else self.make(kind, f"extractelement {source}, i32 {lane}")
        singles = {source: lanes for source, lanes in wanted.items() if source.type.lanes == len(lanes) == 1}
        parts = [(source, lanes) for source, lanes in wanted.items() if source not in singles]
        for number, (source, lanes) in enumerate(parts):
            if source.type.lanes == 1:
                parts[number] = self._insert(Value(kind, "poison"), source, 0), lanes
        result = self._merge(parts, kind) if parts else Value(kind, "poison")
        for source, lanes in singles.items():
            result = self._insert(result, source, *lanes)
        # Poison would survive a false mask, and could reach a divisor, an address or the mask itself.
        return self.make(kind, f"freeze {result}") if -1 in picks else result

    def _insert(self, vector: Value, scalar: Value, position: int) -> Value:
        return self.make(vector.type, f"insertelement {vector}, {scalar}, i32 {position}")

    def _merge(self, parts: Sequence[tuple[Value, dict[int, int]]], kind: Type) -> Value:
        """A tree of two-input shuffles. Each part is a vector, and its lane for some positions of the result."""
        if len(parts) > 2 or parts[0][0].type != parts[-1][0].type:
            half = 1 << (len(parts) - 1).bit_length() - 1
            parts = [
                (self._merge(side, kind), {position: position for _, lanes in side for position in lanes})
                for side in (parts[:half], parts[half:])
            ]
        left, lanes = parts[0]
        right = Value(left.type, "poison")
        if len(parts) == 2:
            right = parts[1][0]
            lanes = lanes | {position: left.type.lanes + lane for position, lane in parts[1][1].items()}
        elif left.type == kind and all(position == lane for position, lane in lanes.items()):
            return left
        mask = ", ".join([f"i32 {lanes.get(position, 'poison')}" for position in range(kind.lanes)])
        return self.make(kind, f"shufflevector {left}, {right}, {kind.of('i32')} <{mask}>")
