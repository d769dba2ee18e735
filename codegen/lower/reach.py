"""How large index arithmetic can get, in terms of the sizes. A call in which it stays small can use 32 bits."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from tilewright.dsl.expr import Axis
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import ZERO, Atom, Div, Index, Mod, Product, Var, as_index, maximum, product
from tilewright.runtime.artifact import NARROW_LIMIT

_SMALL = 2**16  # a larger bound may be one that the sizes improve on


class _Unbounded(Exception):
    """The sizes do not limit it, or no call could meet the limit."""


class Reach:
    """Collects what has to be below `NARROW_LIMIT`. Each bound is a sum of terms that are never negative."""

    def __init__(self) -> None:
        self._extents: dict[Var, set[Index]] = {}
        self._bounds: dict[tuple[tuple[Atom, int], ...], int] = {}  # the greatest offset, by terms
        self.admitted = 0

    def count(self, axes: Iterable[Axis]) -> None:
        for var, extent in axes:
            self._extents.setdefault(var, set()).add(extent)

    def admits(self, index: Index, facts: Facts) -> bool:
        """Whether the index, its parts and every partial sum fit, given that the bounds are met."""
        found: list[Index] = []
        try:
            self._bound(index, facts, found)
        except _Unbounded:
            return False
        for bound in found:
            self._bounds[bound.terms] = max(bound.offset, self._bounds.get(bound.terms, 0))
        self.admitted += 1
        return True

    @property
    def bounds(self) -> tuple[Index, ...]:
        """Without those that another implies."""
        every = [Index(terms, offset) for terms, offset in self._bounds.items()]

        def implies(larger: Index, smaller: Index) -> bool:
            excess = larger - smaller
            return larger is not smaller and excess.offset >= 0 and all(k > 0 for _, k in excess.terms)

        return tuple(bound for bound in every if not any(implies(other, bound) for other in every))

    def _bound(self, index: Index, facts: Facts, found: list[Index]) -> Index:
        bound = sum((self._atom(atom, facts, found) * abs(k) for atom, k in index.terms), as_index(abs(index.offset)))
        if any(
            abs(k) >= NARROW_LIMIT for k in (bound.offset, *dict(index.terms).values(), *dict(bound.terms).values())
        ):
            raise _Unbounded
        found.append(bound)
        return bound

    def _atom(self, atom: Atom, facts: Facts, found: list[Index]) -> Index:
        parts = [self._bound(part, facts, found) for part in atom.parts]
        known = max(map(abs, facts.interval(atom.index)))
        if known < _SMALL:
            return as_index(known)
        match atom:
            case Var() if atom.is_size:
                return atom.index
            case Var() if atom in self._extents:
                extents = sorted(self._extents[atom], key=lambda extent: extent.order)
                return functools.reduce(maximum, [self._bound(extent, facts, found) for extent in extents])
            case Var():
                if known >= NARROW_LIMIT:
                    raise _Unbounded
                return as_index(known)
            case Div(_, divisor) if all(var.is_size for var in divisor.variables) and facts.non_negative(divisor):
                return parts[0] // maximum(divisor, 1) + 1
            case Div():
                return parts[0]
            case Mod():
                return parts[1]
            case Product():
                return product(parts)
        return functools.reduce(maximum, parts, ZERO)
