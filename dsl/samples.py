"""A few hundred sample values of every variable. One that refutes a claim spares the prover a hopeless search."""

from __future__ import annotations

import zlib
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tilewright.dsl.cached import cached_property
from tilewright.dsl.conditions import AllOf, Comparison, IsZero, Junction, NonNegative, conjuncts
from tilewright.dsl.expr import Axis
from tilewright.dsl.index import Atom, Choice, Cond, Div, Index, Max, Min, Mod, Var

_COUNT = 512
_Column: TypeAlias = npt.NDArray[Any]


@lru_cache(maxsize=512)
def _fractions(name: str, position: int) -> _Column:
    """In [0, 1), and often at an end, where claims fail. Seeded by name, so that every run compiles alike."""
    drawn = np.random.default_rng([zlib.crc32(name.encode(errors="replace")), position]).random(_COUNT)
    return np.clip(drawn * 2 - 0.5, 0, 1 - 1e-15)


class Samples:
    """Floats, which hold every index that matters here and cannot overflow."""

    def __init__(
        self, columns: dict[Atom, _Column] | None = None, valid: _Column | None = None, loops: int = 0
    ) -> None:
        self._columns = columns or {}
        self._valid = np.ones(_COUNT, bool) if valid is None else valid
        self._loops = loops

    def over(self, axis: Axis) -> Samples:
        extent = self._values(axis.extent)
        if axis.var in self._columns:
            return self.where((self._columns[axis.var] >= 0) & (self._columns[axis.var] < extent))
        counter = np.floor(_fractions(axis.var.name, self._loops) * extent)
        return Samples({**self._columns, axis.var: counter}, self._valid & (extent > 0), self._loops + 1)

    def where(self, kept: _Column) -> Samples:
        return Samples(dict(self._columns), self._valid & kept, self._loops)

    def scaled(self, periods: dict[Var, int]) -> Samples:
        """With sizes that have not been drawn yet as multiples of these numbers."""
        drawn: dict[Atom, _Column] = {size: self._column(size) * period for size, period in periods.items()}
        return Samples(drawn | self._columns, self._valid, self._loops) if drawn else self

    def assume(self, cond: Cond) -> Samples:
        """Chance rarely meets an equation, so a size that one defines is computed from it rather than drawn."""
        met = self.where(self._valid)
        for zero in [part.index for part in conjuncts(cond) if isinstance(part, IsZero)]:
            for var, k in reversed(zero.terms):
                if isinstance(var, Var) and var.is_size and var not in met._columns and zero.stride(var) in (1, -1):
                    met._columns[var] = met._values(var.index - zero * k)
                    met._valid = met._valid & (met._columns[var] >= 0)
        return met.where(met.holds(cond))

    @cached_property
    def empty(self) -> bool:
        return not self._valid.any()

    def refute(self, index: Index) -> bool:
        """Whether `index` is negative at some sample."""
        return bool((self._valid & (self._values(index) < 0)).any())

    def holds(self, cond: Cond) -> _Column:
        if isinstance(cond, Junction):
            every = isinstance(cond, AllOf)
            parts = map(self.holds, cond.parts)
            return reduce(np.logical_and if every else np.logical_or, parts, np.full(_COUNT, every))
        assert isinstance(cond, Comparison)
        values = self._values(cond.index)
        result: _Column = values >= 0 if isinstance(cond, NonNegative) else (values == 0) == isinstance(cond, IsZero)
        return result

    def _values(self, index: Index) -> Any:
        total: Any = float(index.offset)
        for atom, k in index.terms:
            column = self._columns.get(atom)
            if column is None:
                column = self._columns[atom] = self._column(atom)
            total = total + column * float(k)
        return total

    def _column(self, atom: Atom) -> Any:
        if isinstance(atom, Var):
            spread = np.floor(np.random.default_rng(zlib.crc32(repr(atom.name).encode())).random(_COUNT) ** 3 * 200)
            return spread if atom.is_size else spread - 20
        parts = [self._values(part) for part in atom.parts]
        match atom:
            case Div() | Mod():
                quotient = np.floor(parts[0] / np.where(parts[1] == 0, np.inf, parts[1]))
                return quotient if isinstance(atom, Div) else (parts[0] - quotient * parts[1]) * (parts[1] != 0)
            case Min() | Max():
                return (np.minimum if isinstance(atom, Min) else np.maximum)(*parts)
            case Choice():
                return np.where(parts[0] >= 0, parts[1], parts[2])
        return reduce(np.multiply, parts)
