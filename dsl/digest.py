"""The digest by which a tuned entry finds its op. It is stored in users' files as `VERSION:WORK:NAMES`.

WORK covers what is computed, with the shapes and dtypes and which tensors are constant. It does not depend on what
anything is called, nor on the order of operands that commute. NAMES covers the names that directives speak of.

The tags below are part of the format. Raise VERSION with a release that changes how the library's ops, gradients or
imported models are written: entries of earlier versions then find those by their name, tensors and attributes.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilewright.dsl import conditions, expr, index, tensors
from tilewright.dsl.nodes import Expr

VERSION = 2

_TAGS: dict[type, str] = {
    index.Div: "//", index.Mod: "%", index.Min: "least", index.Max: "greatest", index.Product: "product",
    index.Choice: "choice", conditions.NonNegative: ">=0", conditions.IsZero: "==0", conditions.NonZero: "!=0",
    conditions.AllOf: "all", conditions.AnyOf: "any", expr.Cast: "cast", expr.Bitcast: "bitcast",
    expr.Select: "select", expr.Fail: "fail", expr.Below: "below",
}  # fmt: skip
_COMMUTING = {"least", "greatest", "product", "all", "any"}
_COMMUTING |= {"add", "mul", "maximum", "minimum", "and", "or", "xor", "eq", "ne"}


class Digest(NamedTuple):
    version: int
    work: str
    names: str

    @staticmethod
    def parse(text: str) -> Digest:
        """Version 1 wrote a single hash, which covers the names too."""
        match text.split(":"):
            case [version, work, names] if version.isdecimal() and len(version) < 9:
                return Digest(int(version), work, names)
        return Digest(1, text, "")

    def __str__(self) -> str:
        return f"{self.version}:{self.work}:{self.names}"


def _hash(tag: str, parts: Iterable[str], *facts: object) -> str:
    words = [tag, *map(str, facts), "|", *(sorted(parts) if tag in _COMMUTING else parts)]
    return hashlib.blake2b(" ".join(words).encode(errors="surrogatepass"), digest_size=10).hexdigest()


class _Hashes:
    """Of the parts of one tensor's definition. An axis is known by its position, and by how deep it is nested."""

    def __init__(self, arrays: dict[expr.Array, str], sizes: dict[index.Atom, str]) -> None:
        self._arrays = arrays
        self._atoms = dict(sizes)
        self._nodes: dict[Expr, str] = {}
        self.names: list[str] = []

    def _bind(self, axes: Sequence[expr.Axis], level: int) -> None:
        for position, (var, extent) in enumerate(axes):
            self._atoms[var] = _hash("axis", [self.of_index(extent)], level, position)

    def _atom(self, atom: index.Atom) -> str:
        if atom not in self._atoms:
            self._atoms[atom] = _hash(_TAGS[type(atom)], map(self.of_index, atom.parts))
        return self._atoms[atom]

    def of_index(self, value: index.Index) -> str:
        return _hash("index", sorted(f"{k}*{self._atom(atom)}" for atom, k in value.terms), value.offset)

    def _condition(self, cond: index.Cond) -> str:
        if isinstance(cond, conditions.Junction):
            return _hash(_TAGS[type(cond)], map(self._condition, cond.parts))
        assert isinstance(cond, conditions.Comparison)
        # Which sign an equation is kept with depends on the names in it.
        forms = [cond.index] if isinstance(cond, conditions.NonNegative) else [cond.index, -cond.index]
        return _hash(_TAGS[type(cond)], [min(map(self.of_index, forms))])

    def _node(self, node: Expr) -> str:
        operands = [self._nodes[each] for each in node.operands]
        match node:
            case index.Index():
                return self.of_index(node)
            case index.Cond():
                return self._condition(node)
            case expr.Const():
                return _hash("number", [], node.dtype.name, node.data.hex())
            case expr.Read():
                return _hash("read", operands, self._arrays[node.array])
            case expr.Call():
                return _hash(node.op, operands)
            case expr.Reduce():
                counted = [*node.terms, node.where]  # the start follows from the reducer
                over = [self._atoms[var] for var, _ in node.axes]
                found = _hash(
                    "reduce", [*over, *[self._nodes[each] for each in counted]], self.of_reducer(node.reducer)
                )
                self.names.append(_hash(found, [var.name for var, _ in node.axes]))
                return found
            case expr.Part():
                return _hash("part", operands, node.position)
            case expr.Slot():
                return _hash("slot", [], node.joining, node.position, node.dtype.name)
        return _hash(_TAGS[type(node)], operands, node.dtype.name)

    def of_reducer(self, reducer: expr.Reducer) -> str:
        formulas = *reducer.init, *reducer.step
        for node in expr.walk(*formulas):
            self._nodes[node] = self._node(node)
        return _hash("reducer", [self._nodes[each] for each in formulas])

    def definition(self, axes: Sequence[expr.Axis], roots: Sequence[Expr]) -> list[str]:
        self._bind(axes, 0)
        levels: dict[Expr, int] = {}
        for node in expr.walk(*roots):
            levels[node] = max([levels[each] for each in node.operands], default=0) + isinstance(node, expr.Reduce)
            if isinstance(node, expr.Reduce):
                self._bind(node.axes, levels[node])
        for node in levels:
            self._nodes[node] = self._node(node)
        return [*[self._atoms[var] for var, _ in axes], *[self._nodes[root] for root in roots]]


def _kind_and_axes(array: expr.Array, program: tensors.Program) -> tuple[str, tuple[expr.Axis, ...]]:
    match array:
        case tensors.Input():
            return f"input {program.inputs.index(array)}", ()
        case tensors.Compute():
            return "compute", array.axes
        case tensors.Scattered():
            return f"scatter {array.reducer.operation()}", array.over + array.cells
        case tensors.Scanned(recurrence=recurrence):
            return f"scan {recurrence.along} {recurrence.reverse} {array.position}", recurrence.axes
    assert isinstance(array, tensors.Constant), array
    return "constant", ()


def digest(program: tensors.Program) -> Digest:
    sizes: dict[index.Atom, str] = {var: f"size{position}" for position, var in enumerate(program.sizes)}
    arrays: dict[expr.Array, str] = {}
    names = []
    for array in dict.fromkeys([*program.inputs, *tensors.topological(program.outputs)]):
        if isinstance(array, tensors.Scanned):
            arrays |= {state.previous: f"previous{at}" for at, state in enumerate(array.recurrence.states)}
        hashes, (kind, axes) = _Hashes(arrays, sizes), _kind_and_axes(array, program)
        parts = [*map(hashes.of_index, array.shape), *hashes.definition(axes, tensors.expressions(array))]
        arrays[array] = _hash(kind, parts, array.dtype.name, len(array.shape))
        names.append(_hash(arrays[array], sorted(hashes.names), array.name, *[var.name for var, _ in axes]))
    work = _hash("op", sorted(arrays.values()), *[arrays[output] for output in program.outputs])
    return Digest(VERSION, work, _hash("names", sorted(names))[:8])
