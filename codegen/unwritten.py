"""Which private arrays have to start as zeros.

Lanes past a tail may read elements that nothing wrote, and their results are dropped. To LLVM, and so to OpenCL
compilers, such a value may differ at each use: an index could pass its bounds test and still point outside.
"""

from __future__ import annotations

from collections.abc import Callable

from tilewright.codegen import ir
from tilewright.dsl.expr import Call
from tilewright.dsl.nodes import Expr


def arrays_to_clear(body: ir.Block, is_call: Callable[[Expr], bool] = lambda node: False) -> set[ir.Buffer]:
    """Those whose contents can reach an address, a mask, a branch, a divisor, or a node that `is_call`."""
    origins: dict[Expr, frozenset[ir.Buffer]] = {}
    filled_from: dict[ir.Buffer, set[ir.Buffer]] = {}
    cleared: set[ir.Buffer] = set()

    def visit(node: Expr, operands: list[frozenset[ir.Buffer]]) -> frozenset[ir.Buffer]:
        if is_call(node):
            cleared.update(*operands)
        elif isinstance(node, Call) and node.op in ("quot", "rem"):
            cleared.update(operands[1])
        return frozenset().union(*operands)

    def origin(value: Expr | None) -> frozenset[ir.Buffer]:
        return frozenset() if value is None else ir.fold(value, origins, visit)

    for statement in ir.statements(body):
        match statement:
            case ir.Let(target, value):
                origins[target] = origin(value)
            case ir.Load(target, address, mask):
                cleared.update(origin(address.base), origin(address.origin), origin(mask))
                origins[target] = frozenset([address.buffer] if address.buffer.memory == "private" else [])
            case ir.Store(address, value, mask) | ir.Atomic(_, address, value, mask):
                cleared.update(origin(address.base), origin(address.origin), origin(mask))
                filled_from.setdefault(address.buffer, set()).update(origin(value))
            case ir.If(cond) | ir.Check(cond) | ir.For(stop=cond):
                cleared.update(origin(cond))
    pending = list(cleared)
    while pending:
        sources = filled_from.get(pending.pop(), set()) - cleared
        cleared |= sources
        pending += sources
    return cleared
