"""Arithmetic on sizes as straight-line code, which the object and the OpenCL host file spell differently."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tilewright.dsl import index
from tilewright.dsl.conditions import AllOf, AnyOf, IsZero, NonNegative, NonZero
from tilewright.dsl.index import Atom, Cond, Index, Var
from tilewright.dsl.limits import MAX_EXTENT
from tilewright.dsl.spec import extents
from tilewright.export.interface import FIRST_OWN_STATUS, Interface, Status

_OPERATIONS = {index.Div: "div", index.Mod: "mod", index.Min: "min", index.Max: "max", index.Choice: "choice"}


class Arithmetic:
    """Builds on the operations add, mul, div, mod, min, max and choice, of which the first two notice overflow.

    `emit(operation, operands)` writes one step and returns the name of its result.
    """

    def __init__(self, sizes: Sequence[tuple[Var, str]], emit: Callable[[str, tuple[str, ...]], str]) -> None:
        self._sizes = dict(sizes)
        self._emit = functools.cache(emit)
        self._values: dict[Index, str] = {}

    def apply(self, operation: str, *operands: str) -> str:
        return self._emit(operation, operands)

    def _fold(self, operation: str, operands: Sequence[str], empty: str) -> str:
        return functools.reduce(functools.partial(self.apply, operation), operands) if operands else empty

    def _number(self, number: int) -> str:
        return str(number) if abs(number) < 2**63 else self.apply("mul", str(2**62), "4")  # overflows, as it should

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return self._sizes[atom]
        parts = [self.value(part) for part in atom.parts]
        if isinstance(atom, index.Product):
            return self._fold("mul", parts, "1")
        return self.apply(_OPERATIONS[type(atom)], *parts)

    def value(self, size: Index) -> str:
        if size not in self._values:
            terms = [
                self._atom(atom) if k == 1 else self.apply("mul", self._atom(atom), self._number(k))
                for atom, k in size.terms
            ]
            self._values[size] = self._fold("add", terms + [self._number(size.offset)] * bool(size.offset), "0")
        return self._values[size]

    def _margin(self, cond: Cond) -> str:
        """A value that is negative exactly where `cond` does not hold."""
        match cond:
            case NonNegative(size):
                return self.value(size)
            case IsZero(size):
                return self.apply("min", self.value(size), self.value(-size))
            case NonZero(size):
                return self.apply("max", self.value(size - 1), self.value(-size - 1))
            case AllOf(parts):
                return self._fold("min", [self._margin(part) for part in parts], "0")
        assert isinstance(cond, AnyOf)
        return self._fold("max", [self._margin(part) for part in cond.parts], "-1")

    def _in_range(self, size: Index) -> str:
        return self.apply("min", self.value(size), self.value(MAX_EXTENT - size))

    def status(self, interface: Interface) -> str:
        """0 if the sizes are fit for a call, or the status of the first rule that they break."""
        signature = interface.artifact.signature
        shapes = [extents(tensor.spec) for tensor in interface.tensors]
        rules = [(self._in_range(var.index), int(Status.BAD_SIZE)) for var in signature.sizes]
        rules += [(self._margin(cond), code) for code, (cond, _) in enumerate(signature.requirements, FIRST_OWN_STATUS)]
        rules += [(self._in_range(extent), Status.BAD_SIZE) for shape in shapes for extent in shape if extent.terms]
        status = "0"
        for margin, code in reversed(list(dict.fromkeys(rules))):
            status = self.apply("choice", margin, status, str(int(code)))
        return status

    def tensor_bytes(self, interface: Interface) -> list[str]:
        return [
            self._fold("mul", [str(tensor.spec.dtype.itemsize), *map(self.value, extents(tensor.spec))], "1")
            for tensor in interface.tensors
        ]
