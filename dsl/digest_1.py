"""Version 1 of the digest that finds a tuned entry, as release 0.1.0 computed it.

Users' files hold these digests, so the bytes that are hashed here must never change: when a type is renamed or
reshaped, keep spelling it the old way. What that release could not express may hash to anything.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from tilewright.dsl import conditions, expr, index, tensors
from tilewright.dsl.nodes import Expr

_SPELLINGS: dict[type, str] = {
    index.Index: "Index", index.Div: "Div", index.Mod: "Mod", index.Min: "Min", index.Max: "Max",
    index.Product: "Product", index.Choice: "Choice", conditions.NonNegative: "NonNegative",
    conditions.IsZero: "IsZero", conditions.NonZero: "NonZero", conditions.AllOf: "AllOf", conditions.AnyOf: "AnyOf",
    expr.Const: "Const", expr.Read: "Read", expr.Call: "Call", expr.Cast: "Cast", expr.Bitcast: "Bitcast",
    expr.Select: "Select", expr.Fail: "Fail", expr.Reduce: "Reduce", tensors.Input: "Input",
    tensors.Constant: "Constant", tensors.Compute: "Compute", tensors.Scattered: "Scatter",
}  # fmt: skip


def _operands(node: Expr) -> tuple[Expr, ...]:
    """A reduction had one term, a condition, a start, and a label that only the position of an extreme used."""
    if not isinstance(node, expr.Reduce):
        return node.operands
    return node.terms[-1], node.where, node.init[0], node.terms[0] if len(node.terms) > 1 else index.ZERO


class _Transcript:
    """Arrays, axes and expressions are numbered as they appear."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self._numbers: dict[object, int] = {}

    def _write(self, *items: object) -> None:
        self.hash.update(repr(items).encode())

    def _number(self, thing: object) -> int:
        return self._numbers.setdefault(thing, len(self._numbers))

    def _atom(self, atom: index.Atom) -> str:
        if isinstance(atom, index.Var):
            return repr(atom.name) if atom.is_size else f"{self._number(atom)}{atom.name}"
        return f"{_SPELLINGS.get(type(atom))}{[self._index(part) for part in atom.parts]}"

    def _index(self, value: index.Index) -> str:
        return " ".join([*sorted(f"{k}*{self._atom(atom)}" for atom, k in value.terms), str(value.offset)])

    def _axes(self, axes: Iterable[expr.Axis]) -> None:
        self._write([(self._atom(var), self._index(extent)) for var, extent in axes])

    def _mention(self, array: expr.Array) -> None:
        self._write(self._number(array), array.name, [self._index(extent) for extent in array.shape], array.dtype.name)

    def _expressions(self, *roots: Expr) -> None:
        for node in expr.walk(*roots, operands=_operands):
            if node in self._numbers:
                continue
            match node:
                case index.Index():
                    self._write(self._index(node))
                case conditions.Comparison():
                    self._write(self._index(node.index))
                case conditions.Junction():
                    self._expressions(*node.parts)
                case expr.Const():
                    self._write(node.data)
                case expr.Read():
                    self._mention(node.array)
                case expr.Call():
                    self._write(node.op)
                case expr.Reduce():
                    self._write(node.reducer.name)
                    self._axes(node.axes)
            self._write(_SPELLINGS.get(type(node)), node.dtype.name, [self._numbers[each] for each in _operands(node)])
            self._number(node)
        self._write([self._numbers[root] for root in roots])

    def define(self, array: expr.Array) -> None:
        self._write(_SPELLINGS.get(type(array)))
        self._mention(array)
        if isinstance(array, tensors.Compute):
            self._axes(array.axes)
        elif isinstance(array, tensors.Scattered):
            self._write(array.reducer.name)
            self._axes(array.over)
        self._expressions(*tensors.expressions(array))


def digest_1(program: tensors.Program) -> str:
    transcript = _Transcript()
    for array in [*program.inputs, *tensors.topological(program.outputs), *program.outputs]:
        transcript.define(array)
    return transcript.hash.hexdigest()[:20]
