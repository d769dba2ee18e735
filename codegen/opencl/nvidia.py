"""What NVIDIA's compiler must not see through. A value combined with a zero known only at run time is opaque to it.

On an H200 it drops the sign in `max(max(a, -b), -c)` and in `(-a >> 1) + b`, does not wrap the negation of the least
int16, and takes a 0.0 / 0.0 that it has worked out for equal to itself. It loses a read of a private array whose
index has a negative part, or holds the sign of a hidden value. Its optimiser crashes on a loop from 0 to a run-time
end, if a branch in it is taken for one value of the counter alone.
"""

from __future__ import annotations

from tilewright.codegen.ir import Address, For, If, Let, constant_lanes, fold, statements
from tilewright.dsl.dtypes import FLOAT32, DType
from tilewright.dsl.expr import Call, Cast, Select
from tilewright.dsl.nodes import Expr

# For the operations of the loop IR that only these cards get. The first field is the result.
INSTRUCTIONS = {
    "exchange": 'asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"({}) : "f"({}), "r"((int){}));',
    "peak": 'asm("max.NaN.{kind} %0, %1, %2;" : "={held}"({}) : "{held}"({}), "{held}"({}));',
    "quick_exp2": 'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"({}) : "f"({}));',
}
WARP_BARRIER = 'asm volatile("bar.warp.sync -1;" ::: "memory");'


def matrix_type(dtype: DType) -> str:
    """What tensor cores call it."""
    return {"float16": "f16", "bfloat16": "bf16", "float32": "tf32"}[dtype.name]


def instruction(op: str, dtype: DType, *names: str) -> str:
    kind, held = ("f32", "f") if dtype == FLOAT32 else (matrix_type(dtype), "h")
    return INSTRUCTIONS[op].format(*names, kind=kind, held=held)


def hidden(value: str, kind: str) -> str:
    if bits := {"float": "uint", "double": "ulong"}.get(kind):
        return f"as_{kind}({hidden(f'as_{bits}({value})', bits)})"
    return f"({value}) ^ ({kind})get_global_offset(0)"


def hides_result(node: Expr) -> bool:
    """Differences from a constant, shifts of a hidden operand, and the links of a chain of extremes.

    The driver turns some selects into such links.
    """
    op = node.op if isinstance(node, Call) else None
    if op == "shr" and hides_operand(node, 0):
        return True
    negates = op == "sub" and constant_lanes(node.operands[0]) is not None
    is_link = op in ("min", "max") or isinstance(node, Select)
    return (negates or is_link) and node.dtype.kind in "iu" and node.dtype.itemsize <= 4


def hides_operand(node: Expr, position: int) -> bool:
    """A divisor that may be 0 under a 0; constants that could make a negation; a possible negation that is shifted."""
    if not isinstance(node, Call):
        return False
    if node.op == "div":
        return position == 1 and not any(all(constant_lanes(arg) or [0]) for arg in node.args)
    if node.op in ("add", "sub", "mul"):
        return node.dtype.itemsize == 2 and constant_lanes(node.args[position]) is not None
    return node.op in ("shr", "quot", "rem") and position == 0 and _subtracts(node.args[0])


def hides_index(address: Address) -> bool:
    """The driver would add a negative part to the pointer first, and then take the access for one outside the array."""
    return address.buffer.memory == "private" and _subtracts(address.base)


def hides_start(loop: For) -> bool:
    """Any branch on the counter counts, since the driver finds the single value in inequalities too.

    So does a start that is known only at run time, as the driver may peel off the case in which that is 0.
    """
    if any(constant_lanes(loop.start) or ()) or constant_lanes(loop.stop) is not None:
        return False
    varies: dict[Expr, bool] = {loop.counter: True}
    for each in statements(loop.body):
        if isinstance(each, Let):
            varies[each.target] = fold(each.value, varies, lambda _, operands: any(operands))
        elif isinstance(each, If) and fold(each.cond, varies, lambda _, operands: any(operands)):
            return True
    return False


def _subtracts(root: Expr) -> bool:
    pending, seen = [root], {root}
    while pending:
        node = pending.pop()
        op = node.op.removeprefix("offset_") if isinstance(node, Call) else None
        factors = [number for side in node.operands for number in constant_lanes(side) or ()] if op == "mul" else []
        if op in ("sub", "not") or any(number < 0 for number in factors):
            return True
        if op in ("add", "mul", "shl") or isinstance(node, Cast):
            pending += [operand for operand in node.operands if operand not in seen]
            seen.update(node.operands)
    return False
