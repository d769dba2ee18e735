"""Spell legal values as OpenCL C, one scalar per lane: GPUs compute on scalars, and shuffles then cost nothing.

float16 and bfloat16 travel as `ushort`, so no device needs cl_khr_fp16.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from tilewright.codegen.ir import Shuffle, constant_lanes, fold, scope
from tilewright.codegen.opencl import nvidia
from tilewright.dsl.dots import DOTS, Dot
from tilewright.dsl.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, DType, is_float, is_narrow_float
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import Bitcast, Call, Cast, Select
from tilewright.dsl.nodes import Expr
from tilewright.runtime.targets import OpenClTarget

Lanes: TypeAlias = list[str]  # each a name, a literal or a member of a vector

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}
_OPERATORS = {
    **_WRAPPING,
    "offset_add": "+",
    "offset_mul": "*",
    "div": "/",
    "quot": "/",
    "rem": "%",
    "shr": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
}

_MAY_ALIAS = "__attribute__((may_alias))"
_HALF_BITS = f"typedef ushort {_MAY_ALIAS} tw_bits; tw_bits bits"  # also accessed as a half

# What a program must say first if its kernels contain the word.
PREAMBLES = {
    "double": "#pragma OPENCL EXTENSION cl_khr_fp64 : enable",
    "tw_words": "\n".join(f"typedef uint{n if n > 1 else ''} {_MAY_ALIAS} tw_words{n};" for n in (1, 2, 4)),
    "tw_widen": f"float tw_widen(ushort x) {{ {_HALF_BITS} = x; return vload_half(0, (const half *)&bits); }}",
    "tw_narrow": f"ushort tw_narrow(float x) {{ {_HALF_BITS}; vstore_half_rte(x, 0, (half *)&bits); return bits; }}",
    "tw_sampler": "__constant sampler_t tw_sampler = "
    "CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;",
}


def identifier(name: str, serial: int) -> str:
    """Recognisable, yet never a keyword, a built-in or a macro: none of those is in lower case and ends like this."""
    return f"{'_'.join(re.findall('[a-z][a-z0-9]*', name.lower()))[:40] or 't'}_{serial}"


def is_call(node: Expr) -> bool:
    """Whether it is spelled as a function, whose arguments Clang takes to be initialised."""
    if isinstance(node, Cast):
        return FLOAT16 in (node.value.dtype, node.dtype) or is_float(node.value.dtype) and not is_float(node.dtype)
    return isinstance(node, Call) and node.op not in (*_OPERATORS, "neg", "not")


def _saturated(number: str, dtype: DType, kind: str) -> str:
    """Narrow integers go by way of int, since NVIDIA's direct conversion can lose the sign in a later comparison."""
    if dtype.itemsize >= INT32.itemsize:
        return f"convert_{kind}_sat({number})"
    return f"({kind})clamp(convert_int_sat({number}), {np.iinfo(dtype).min}, {np.iinfo(dtype).max})"


class Writer:
    """The lines of one kernel's body."""

    def __init__(self, target: OpenClTarget) -> None:
        self.target = target
        self.lines: list[str] = []
        self.values: dict[Expr, Lanes] = {}
        self._serials = itertools.count()
        self._indent = "    "

    def fresh(self, name: str) -> str:
        return identifier(name, next(self._serials))

    def do(self, line: str) -> None:
        self.lines.append(self._indent + line)

    def declare(self, kind: str, text: str, name: str = "") -> str:
        name = self.fresh(name)
        self.do(f"{kind} {name} = {text};")
        return name

    @contextmanager
    def braces(self, header: str) -> Iterator[None]:
        self.do(header + " {")
        self._indent += "    "
        with scope(self.values):
            yield
        self._indent = self._indent[4:]
        self.do("}")

    def type_of(self, dtype: DType) -> str:
        if dtype == FLOAT64 and not self.target.has_fp64:
            raise Error(f"{self.target.device} has no float64. Use float32, or compile for target='cpu'.")
        if dtype in (FLOAT32, FLOAT64, BOOL):
            return "float" if dtype == FLOAT32 else "double" if dtype == FLOAT64 else "bool"
        return "u" * (dtype.kind != "i") + _INTEGERS[dtype.itemsize]

    def stored_type(self, dtype: DType) -> str:
        return "uchar" if dtype == BOOL else self.type_of(dtype)

    def value(self, expr: Expr) -> Lanes:
        return fold(expr, self.values, self._spell)

    def scalar(self, expr: Expr) -> str:
        (lane,) = self.value(expr)
        return lane

    def _spell(self, node: Expr, operands: list[Lanes]) -> Lanes:
        if isinstance(node, Shuffle):
            joined = list(itertools.chain.from_iterable(operands))
            return [joined[pick] for pick in node.picks]
        if not operands:
            known = constant_lanes(node)
            assert known, node
            return [self._literal(number, node.dtype) for number in known]
        if isinstance(node, Call) and node.op == "mma":
            return self._mma(node.args[1].dtype, *operands)
        kind = self.type_of(node.dtype)
        if isinstance(node, Call) and node.op in DOTS:
            return [self._dp4a(DOTS[node.op], *lane) for lane in zip(*operands, strict=True)]
        if isinstance(node, Call) and node.op in nvidia.INSTRUCTIONS:
            return [self._instruction(node, *lane) for lane in zip(*operands, strict=True)]
        lanes = list(zip(*[operand * (node.lanes // len(operand)) for operand in operands], strict=True))
        names = {args: self.declare(kind, self._shielded(node, kind, *args)) for args in dict.fromkeys(lanes)}
        return [names[args] for args in lanes]

    def _shielded(self, node: Expr, kind: str, *args: str) -> str:
        """The operation, in a form that the device's compiler gets right."""
        if not self.target.nvidia_capability:
            return self._operation(node, *args)
        operands = [
            self.declare(kind, nvidia.hidden(arg, kind)) if nvidia.hides_operand(node, position) else arg
            for position, arg in enumerate(args)
        ]
        text = self._operation(node, *operands)
        return nvidia.hidden(text, kind) if nvidia.hides_result(node) else text

    def _instruction(self, node: Call, *args: str) -> str:
        result = self.declare(self.type_of(node.dtype), "0", node.op)
        self.do(nvidia.instruction(node.op, node.dtype, result, *args))
        return result

    def _dp4a(self, dot: Dot, total: str, left: str, right: str) -> str:
        kinds = ".".join("s32" if field.is_signed else "u32" for field in (dot.left, dot.right))
        result = self.declare("int", total, "total")
        self.do(f'asm("dp4a.{kinds} %0, %1, %2, %0;" : "+r"({result}) : "r"({left}), "r"({right}));')
        return result

    def _mma(self, dtype: DType, totals: Lanes, *fragments: Lanes) -> Lanes:
        lanes = list(itertools.chain(*fragments))
        if is_narrow_float(dtype):
            lanes = list(map("(ushort2)({}, {})".format, lanes[::2], lanes[1::2]))
        kind = nvidia.matrix_type(dtype)
        shape = f"m16n8k{32 // dtype.itemsize}.row.col.f32.{kind}.{kind}.f32"
        results = [self.declare("float", total, "total") for total in totals]
        outputs, inputs = ", ".join(f'"+f"({x})' for x in results), ", ".join(f'"r"(as_uint({x}))' for x in lanes)
        registers = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
        self.do(f'asm volatile("mma.sync.aligned.{shape} {registers};" : {outputs} : {inputs});')
        return results

    def _literal(self, number: Any, dtype: DType) -> str:
        kind = self.type_of(dtype)
        if dtype == BOOL:
            return str(number).lower()
        if is_narrow_float(dtype):
            return f"(ushort){np.array(number, dtype).view(np.uint16)}"
        if is_float(dtype):
            if math.isfinite(number):
                with np.printoptions(legacy=False):  # the user's options could drop digits
                    return f"{dtype.type(number)!s}{'f' * (dtype == FLOAT32)}"
            return f"({kind}){'NAN' if math.isnan(number) else '-' * (number < 0) + 'INFINITY'}"
        if dtype.kind == "i" and dtype.itemsize >= 4 and number == np.iinfo(dtype).min:
            return f"{kind.upper()}_MIN"
        suffix = {"int": "", "uint": "U", "long": "L", "ulong": "UL"}.get(kind)
        return f"({kind}){number}" if suffix is None else f"{number}{suffix}"

    def _operation(self, node: Expr, *args: str) -> str:
        kind = self.type_of(node.dtype)
        match node:
            case Select():
                return "{} ? {} : {}".format(*args)
            case Bitcast():
                return f"as_{kind}({args[0]})"
            case Cast(value) if FLOAT16 in (value.dtype, node.dtype):
                return f"tw_{'narrow' if node.dtype == FLOAT16 else 'widen'}({args[0]})"
            case Cast(value) if is_float(value.dtype) and not is_float(node.dtype):
                return f"isnan({args[0]}) ? 0 : {_saturated(args[0], node.dtype, kind)}"  # drivers differ about NaN
            case Cast():
                return f"({kind}){args[0]}"
        assert isinstance(node, Call), node
        op, dtype = node.op, node.args[0].dtype
        if op == "neg":
            return f"-({args[0]})"
        if op in _WRAPPING and not is_float(dtype):  # signed overflow is undefined, and narrow types promote to int
            unsigned = "ulong" if dtype.itemsize > INT32.itemsize else "uint"
            return f"({kind})(({unsigned}){args[0]} {_WRAPPING[op]} ({unsigned}){args[1]})"
        if op in _OPERATORS:
            return f"{args[0]} {_OPERATORS[op]} {args[1]}"
        if op == "not":
            return ("!" if dtype == BOOL else "~") + args[0]
        return f"{'fabs' if op == 'abs' else op}({', '.join(args)})"
