"""Bound analysis: which part of a tensor some loops touch, and how large that part can be.

Interval ends are propagated in our own index form. sympy derives the extent whenever the two ends do not simply
cancel; it is imported only then, never sees `Mod`, and each extent that it proposes is proved before it is used.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from tilewright.dsl.facts import INF, Facts
from tilewright.dsl.index import (
    ONE,
    ZERO,
    Atom,
    Choice,
    Div,
    Index,
    Max,
    Min,
    Mod,
    Product,
    Var,
    as_index,
    maximum,
    minimum,
    product,
)
from tilewright.dsl.simplify import simplify_index

_LARGEST_TILE = 2**16


class Span(NamedTuple):
    """Inclusive: may be loose, never too small."""

    lo: Index
    hi: Index


def span(index: Index, loops: Mapping[Var, Index], facts: Facts) -> Span | None:
    """The values of `index` as each of `loops` runs below its extent, in terms of the other variables."""
    lo = hi = as_index(index.offset)
    for atom, k in index.terms:
        inner = _atom_span(atom, loops, facts)
        if inner is None:
            return None
        lo, hi = lo + inner[k < 0] * k, hi + inner[k > 0] * k
    return Span(lo, hi)


def _atom_span(atom: Atom, loops: Mapping[Var, Index], facts: Facts) -> Span | None:
    if atom.variables.isdisjoint(loops):
        return Span(atom.index, atom.index)
    if isinstance(atom, Var):
        return Span(ZERO, loops[atom] - 1)
    if isinstance(atom, Div | Mod):
        if not atom.right.variables.isdisjoint(loops) or not facts.non_negative(atom.right):
            return None
        if isinstance(atom, Mod):
            return Span(ZERO, maximum(atom.right - 1, 0))
    wanted = atom.parts[1:] if isinstance(atom, Choice) else atom.parts
    parts = [part for part in (span(part, loops, facts) for part in wanted) if part]
    if len(parts) < len(wanted):
        return None
    los, his = [part.lo for part in parts], [part.hi for part in parts]
    match atom:
        case Div(_, divisor):
            return Span(los[0] // divisor, his[0] // divisor)
        case Min():
            return Span(minimum(*los), minimum(*his))
        case Max():
            return Span(maximum(*los), maximum(*his))
        case Product():
            return Span(product(los), product(his)) if all(map(facts.non_negative, los)) else None
    return Span(minimum(*los), maximum(*his))


def union(spans: Iterable[Span], facts: Facts) -> Span:
    los, his = zip(*spans, strict=True)

    def extreme(pick: Any, ends: Iterable[Index]) -> Index:
        return reduce(lambda a, b: simplify_index(pick(a, b), facts), [simplify_index(end, facts) for end in ends])

    return Span(extreme(minimum, los), extreme(maximum, his))


def largest_extent(region: Span, facts: Facts) -> Index | None:
    """A number of elements, in terms of sizes alone, that holds `region` in every iteration of the loops around it."""
    exact = simplify_index(region.hi - region.lo + 1, facts)
    if not exact.terms:
        return maximum(exact, 0)
    proposed = _relaxed_extent(exact)
    if proposed is not None and facts.non_negative(proposed - exact):
        return maximum(proposed, 0) if not facts.non_negative(proposed) else proposed
    most = facts.interval(exact)[1]
    # A huge bound on what depends on sizes only reflects the limit on sizes.
    limit = _LARGEST_TILE if any(var.is_size for var in exact.variables) else INF
    return as_index(max(most, 0)) if most < limit else None


@lru_cache(maxsize=1024)
def _relaxed_extent(extent: Index) -> Index | None:
    """Read divisions as exact and clamps as absent, so that the loop counters cancel; then round."""
    import sympy

    symbols: dict[Atom, Any] = {}

    def relax(index: Index, upward: bool) -> Any:
        return sympy.Add(index.offset, *[k * relax_atom(atom, upward == (k > 0)) for atom, k in index.terms])

    def relax_atom(atom: Atom, upward: bool) -> Any:
        moving = [part for part in atom.parts if not all(var.is_size for var in part.variables)]
        if isinstance(atom, Div) and moving and not atom.right.terms:
            return (relax(atom.left, upward) - (0 if upward else atom.right.offset - 1)) / sympy.Integer(
                atom.right.offset
            )
        if isinstance(atom, Min | Max) and len(moving) == 1:
            return relax(moving[0], upward)
        if isinstance(atom, Product):
            return sympy.Mul(*[relax_atom(factor, upward) for factor in atom.factors])
        return symbols.setdefault(atom, sympy.Symbol(f"a{len(symbols)}", integer=True))

    numerator, denominator = sympy.together(sympy.expand(relax(extent, True))).as_numer_denom()
    atoms = {symbol: atom for atom, symbol in symbols.items()}
    result = ZERO
    for monomial, k in sympy.expand(numerator).as_coefficients_dict().items():
        powers = monomial.as_powers_dict().items() if monomial != 1 else ()
        result += product([ONE * int(k), *[atoms[symbol].index for symbol, n in powers for _ in range(int(n))]])
    return result // int(denominator) if all(var.is_size for var in result.variables) else None
