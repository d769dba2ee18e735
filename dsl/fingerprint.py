"""Digests of what an op computes, the same in every process. None is stored for good: `digest` has that one."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from tilewright.dsl.conditions import Comparison, Junction
from tilewright.dsl.expr import Array, Axis, Call, Const, Fail, Part, Read, Reduce, Reducer, Slot, walk
from tilewright.dsl.index import Atom, Index, Var
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Scan, Scatter, Stage, Total
from tilewright.dsl.tensors import Compute, Constant, Program, Scanned, Scattered, expressions, topological


class _Digest:
    """Arrays and axes are numbered as they appear; with `names`, what they are called counts too."""

    def __init__(self, names: bool, messages: bool = False) -> None:
        self._hash = hashlib.sha256()
        self._names, self._messages = names, messages
        self._numbers: dict[object, int] = {}

    def add(self, *items: object) -> None:
        self._hash.update(repr(items).encode())

    def finish(self) -> str:
        return self._hash.hexdigest()

    def _number(self, thing: object) -> int:
        return self._numbers.setdefault(thing, len(self._numbers))

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return repr(atom.name) if atom.is_size else f"{self._number(atom)}{atom.name if self._names else ''}"
        return f"{type(atom).__name__}{[self.index(part) for part in atom.parts]}"

    def index(self, index: Index) -> str:
        return " ".join([*sorted(f"{k}*{self._atom(atom)}" for atom, k in index.terms), str(index.offset)])

    def axes(self, axes: Iterable[Axis]) -> None:
        self.add([(self._atom(var), self.index(extent)) for var, extent in axes])

    def array(self, array: Array) -> None:
        name = array.name if self._names else isinstance(array, Constant)
        self.add(self._number(array), name, [self.index(extent) for extent in array.shape], array.dtype.name)

    def expressions(self, *roots: Expr) -> None:
        for node in walk(*roots):
            if node in self._numbers:
                continue
            match node:
                case Index():
                    self.add(self.index(node))
                case Comparison(index):
                    self.add(self.index(index))
                case Junction(parts):
                    self.expressions(*parts)
                case Const(data):
                    self.add(data)
                case Read(array):
                    self.array(array)
                case Call(op):
                    self.add(op)
                case Fail(message) if self._messages:
                    self.add(message)
                case Part(_, position) | Total(position):
                    self.add(position)
                case Slot(joining, position):
                    self.add(joining, position)
                case Reduce(reducer, axes):
                    self.reducer(reducer)
                    self.axes(axes)
            self.add(type(node).__name__, node.dtype.name, [self._numbers[operand] for operand in node.operands])
            self._number(node)
        self.add([self._numbers[root] for root in roots])

    def reducer(self, reducer: Reducer) -> None:
        self.add(reducer.name, reducer.is_ordered)
        self.expressions(*reducer.init, *reducer.step)

    def program(self, program: Program) -> None:
        for array in [*program.inputs, *topological(program.outputs), *program.outputs]:
            self.add(type(array).__name__)
            self.array(array)
            if isinstance(array, Compute):
                self.axes(array.axes)
            elif isinstance(array, Scattered):
                self.reducer(array.reducer)
                self.axes(array.over + array.cells)
            elif isinstance(array, Scanned):
                recurrence = array.recurrence
                self.add(array.position, recurrence.along, recurrence.reverse)
                self.axes(recurrence.axes)
                for state in recurrence.states:
                    self.array(state.previous)
            self.expressions(*expressions(array))


def contents(program: Program, *, with_data: bool = True) -> str:
    """Covers everything that a kernel is built from, the values of constants included."""
    digest = _Digest(names=True, messages=True)
    digest.program(program)
    digest.expressions(*[requirement.cond for requirement in program.requirements])
    digest.add([requirement.message for requirement in program.requirements], program.name, program.returns_tuple)
    digest.add(program.input_specs, program.output_specs, program.sizes, dict(program.attributes))
    for array in topological(program.outputs):
        if isinstance(array, Constant) and with_data:
            digest.add(hashlib.sha256(array.data.reshape(-1).view("uint8").data).hexdigest())
    return digest.finish()


def stage_structure(stage: Stage) -> str:
    """Equal for stages that do the same work on other tensors, so that one tuning serves them all."""
    digest = _Digest(names=False)
    digest.array(stage.array)
    digest.axes(stage.axes + stage.reduce_axes)
    if isinstance(stage, Scatter):
        digest.reducer(stage.reducer)
        digest.expressions(*stage.fill.expressions)
    if isinstance(stage, Scan):
        for state in stage.states:
            digest.array(state.previous)
        digest.expressions(stage.step, stage.stored)
    digest.expressions(*stage.expressions, stage.domain, *stage.at)
    return digest.finish()[:20]
