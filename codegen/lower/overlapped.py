"""The nodes that run beside the work-items, as statements of the loop IR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, assert_never

from tilewright.codegen import ir
from tilewright.codegen.nest import Arrive, Fetch, Multiply, Overlapped, Panel, Product, Publish, Settle
from tilewright.dsl.expr import Read
from tilewright.dsl.nodes import Expr


class Operands(Protocol):
    def vector(self, values: Sequence[Expr]) -> Expr: ...
    def address(self, element: Read) -> ir.Address: ...


def lower_overlapped(node: Overlapped, operands: Operands) -> ir.Statement:
    def panel(given: Panel) -> ir.Panel:
        return ir.Panel(operands.address(given.corner), given.step)

    def product(given: Product) -> ir.Product:
        left = panel(given.left) if isinstance(given.left, Panel) else operands.vector(given.left)
        return ir.Product(tuple(map(operands.address, given.totals)), left, panel(given.right), given.adds)

    match node:
        case Fetch(source, target, count, exists):
            places = operands.address(target), operands.address(source)
            return ir.Instruction("fetch", places, (operands.vector([exists]),), (count,))
        case Arrive(pending):
            return ir.Instruction("arrive", numbers=(pending,))
        case Publish():
            return ir.Instruction("publish")
        case Multiply(products):
            return ir.Multiply(tuple(map(product, products)))
        case Settle(totals, pending):
            return ir.Instruction("settle", tuple(map(operands.address, totals)), numbers=(pending,))
    assert_never(node)
