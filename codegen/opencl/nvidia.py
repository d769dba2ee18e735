"""Where NVIDIA's assembler must be kept from folding an integer negation into the instruction that uses it.

On an H200 it drops the sign in `max(max(a, -b), -c)` and in `(-a >> 1) + b`. A value that has been combined with a zero
known only at run time is opaque to it.
"""

from __future__ import annotations

from tilewright.codegen.ir import constant_lanes
from tilewright.dsl.expr import Call, Cast, Select
from tilewright.dsl.nodes import Expr


def hidden(value: str, kind: str) -> str:
    return f"({value}) ^ ({kind})get_global_offset(0)"


def hides_result(node: Expr) -> bool:
    """Negations, and the links of a chain of extremes; the driver turns some selects into those."""
    is_link = isinstance(node, Select) or isinstance(node, Call) and node.op in ("neg", "min", "max")
    return is_link and node.dtype.kind in "iu" and node.dtype.itemsize <= 4


def hides_operand(node: Expr) -> bool:
    """Whether `node` shifts or divides a sum that the driver may find to be a mere negation."""
    return isinstance(node, Call) and node.op in ("shr", "quot", "rem") and _subtracts(node.args[0])


def _subtracts(root: Expr) -> bool:
    pending, seen = [root], {root}
    while pending:
        node = pending.pop()
        op = node.op.removeprefix("offset_") if isinstance(node, Call) else None
        factors = [number for side in node.operands for number in constant_lanes(side) or ()] if op == "mul" else []
        if op in ("sub", "neg", "not") or any(number < 0 for number in factors):
            return True
        if op in ("add", "mul", "shl") or isinstance(node, Cast):
            pending += [operand for operand in node.operands if operand not in seen]
            seen.update(node.operands)
    return False
