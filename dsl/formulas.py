"""The one interface to sympy, which derives the formulas of the bound analysis and Winograd's matrices.

`bounds` proves each formula before use.

sympy is imported on first use, as that takes longer than loading a kernel. It never sees a remainder, since it
simplifies nested ones wrongly. Extremes and division by a size are functions that it does not look into.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from tilewright.dsl.index import (
    ZERO,
    Atom,
    Choice,
    Div,
    Index,
    Max,
    Min,
    Product,
    Var,
    as_index,
    factors_of,
    maximum,
    minimum,
    product,
)

Formula: TypeAlias = Any  # a sympy expression
Matrix: TypeAlias = tuple[tuple[Fraction, ...], ...]


class _Algebra:
    """Translates indices to formulas and back."""

    def __init__(self) -> None:
        import sympy

        self.sympy = sympy
        self._symbols: dict[Atom, Formula] = {}
        self.least, self.greatest, self.quotient = (
            sympy.Function(name, integer=True) for name in ("least", "greatest", "quotient")
        )

    def symbol(self, atom: Atom) -> Formula:
        if atom not in self._symbols:
            self._symbols[atom] = self.sympy.Symbol(f"a{len(self._symbols)}", integer=True)
        return self._symbols[atom]

    def polynomial(self, index: Index) -> Formula:
        """With a symbol for each atom that is not a product."""
        terms = [self.sympy.Mul(k, *map(self.symbol, factors_of(atom))) for atom, k in index.terms]
        return self.sympy.Add(index.offset, *terms)

    def divided(self, value: Formula, divisor: Index) -> Formula:
        if divisor.terms:
            return self.quotient(value, self.polynomial(divisor))
        return self.sympy.floor(value / divisor.offset, evaluate=False)

    def index(self, formula: Formula) -> Index:
        """A fraction is rounded down."""
        numerator, denominator = self.sympy.expand(formula, deep=False).as_numer_denom()
        return self._whole(numerator) // self._whole(denominator)

    def _whole(self, formula: Formula) -> Index:
        if formula.is_Integer:
            return as_index(int(formula))
        if formula.is_Symbol:
            return next(atom.index for atom, symbol in self._symbols.items() if symbol == formula)
        if formula.func is self.sympy.floor:
            return self.index(formula.args[0])
        parts = [self._whole(part) for part in formula.args]
        if formula.is_Add:
            return sum(parts, ZERO)
        if formula.is_Mul or formula.is_Pow:
            return product(parts if formula.is_Mul else [parts[0]] * parts[1].offset)
        if formula.func == self.quotient:
            return parts[0] // parts[1]
        return minimum(*parts) if formula.func == self.least else maximum(*parts)


def ends(index: Index, extents: Mapping[Var, Index]) -> tuple[Index, Index]:
    """The least and greatest value as each counter runs below its extent, if no factor or divisor is negative."""
    algebra = _Algebra()

    def end(index: Index, upper: bool) -> Formula:
        return algebra.sympy.Add(index.offset, *[k * end_of(atom, upper == (k > 0)) for atom, k in index.terms])

    def end_of(atom: Atom, upper: bool) -> Formula:
        match atom:
            case Var() if atom in extents:
                return algebra.polynomial(extents[atom] - 1 if upper else ZERO)
            case Div(value, divisor):
                return algebra.divided(end(value, upper), divisor)
            case Min(left, right):
                return algebra.least(end(left, upper), end(right, upper))
            case Max(left, right):
                return algebra.greatest(end(left, upper), end(right, upper))
            case Choice(_, then, otherwise):
                return (algebra.greatest if upper else algebra.least)(end(then, upper), end(otherwise, upper))
            case Product(factors):
                return algebra.sympy.Mul(*[end_of(factor, upper) for factor in factors])
        return algebra.symbol(atom)

    return algebra.index(end(index, False)), algebra.index(end(index, True))


def relaxed(extent: Index) -> Index:
    """An upper estimate, with divisions read as exact and clamps as absent, so that loop counters may cancel."""
    algebra = _Algebra()

    def relax(index: Index, upward: bool) -> Formula:
        return algebra.sympy.Add(index.offset, *[k * relax_atom(atom, upward == (k > 0)) for atom, k in index.terms])

    def relax_atom(atom: Atom, upward: bool) -> Formula:
        moving = [part for part in atom.parts if not all(var.is_size for var in part.variables)]
        if isinstance(atom, Div) and moving and not atom.right.terms:
            return (relax(atom.left, upward) - (0 if upward else atom.right.offset - 1)) / atom.right.offset
        if isinstance(atom, Min | Max) and len(moving) == 1:
            return relax(moving[0], upward)
        if isinstance(atom, Product):
            return algebra.sympy.Mul(*[relax_atom(factor, upward) for factor in atom.factors])
        return algebra.symbol(atom)

    return algebra.index(relax(extent, True))


def root(index: Index, var: Var) -> tuple[Index, Index] | None:
    """The value of `var` that makes `index` zero, rounded down and up, if it moves that by a fixed step."""
    if not index.stride(var):
        return None
    algebra = _Algebra()
    rest, moving = algebra.polynomial(index).as_independent(algebra.symbol(var), as_Add=True)
    solution = -rest / moving.coeff(algebra.symbol(var))
    return algebra.index(solution), -algebra.index(-solution)


class Filtering(NamedTuple):
    """`output @ ((weights @ w) * (input @ x))` is `sum(x[y + k] * w[k] for k in taps)` for each `y` of a tile.

    The first product uses the first weight alone, and the last product the last.
    """

    input: Matrix
    weights: Matrix
    output: Matrix


@functools.cache
def minimal_filtering(tile: int, taps: int) -> Filtering:
    """Winograd's F(tile, taps): polynomials multiplied at `tile + taps - 1` points, and that scheme transposed."""
    import sympy

    count = tile + taps - 1
    # Small numbers beside their negated reciprocals round least. The last point is infinity.
    pairs = [(sympy.Integer(sign * n), sympy.Rational(-sign, n)) for n in range(2, count) for sign in (1, -1)]
    points = [0, 1, -1, *[point for pair in pairs for point in pair]][: count - 1]

    def evaluation(terms: int) -> Formula:
        return sympy.Matrix([*[[point**k for k in range(terms)] for point in points], [0] * (terms - 1) + [1]])

    def exact(matrix: Formula) -> Matrix:
        return tuple(tuple(Fraction(each.p, each.q) for each in row) for row in matrix.tolist())

    interpolation = evaluation(count).inv().T
    # The weights take the awkward divisions, so that the input is multiplied by numbers that floats hold exactly.
    scales = sympy.diag(*[[each for each in row if each][-1] for row in interpolation.tolist()])
    return Filtering(exact(scales.inv() * interpolation), exact(scales * evaluation(taps)), exact(evaluation(tile).T))
