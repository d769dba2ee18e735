"""Bound analysis: the part of a tensor that some loops touch, how large that can be, and where a condition holds.

Wherever an answer holds a size or a loop counter, sympy derives it (`formulas`) and the prover checks it. Both work on
the question's shape, in which all that stands still is a parameter, so each shape is derived and proved once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

from tilewright.dsl import formulas
from tilewright.dsl.conditions import IsZero, NonNegative, all_of, conjuncts, non_negative
from tilewright.dsl.expr import Axis, substitute_cond
from tilewright.dsl.facts import INF, Facts
from tilewright.dsl.index import (
    ZERO,
    Atom,
    Choice,
    Cond,
    Div,
    Index,
    Mod,
    Product,
    Var,
    as_index,
    ceil_div,
    choice,
    maximum,
    minimum,
    product,
    rebuild_atom,
    size_var,
    substitute_index,
)
from tilewright.dsl.serials import SERIALS
from tilewright.dsl.simplify import simplify_cond, simplify_index

_LARGEST_TILE = 2**16
_COUNTERS = 1000  # the prover eliminates high serials first, so a shape's counters come above its parameters


class Span(NamedTuple):
    """Inclusive: may be loose, never too small."""

    lo: Index
    hi: Index


class _Unbounded(Exception):
    """The index is not monotonic in its loops, as far as is known."""


class _Shape:
    """An index with numbered counters for the loops that it moves with, and parameters for the rest."""

    def __init__(self, loops: Mapping[Var, Index], facts: Facts) -> None:
        self._loops, self._facts = loops, facts
        self._counters: dict[Atom, Var] = {}
        self.extents: dict[Var, Index] = {}
        self.values: dict[Var, Index] = {}

    def _parameter(self, value: Index, least: int | None = None) -> Index:
        """One that stands for `value`, and of which the prover knows only that it is at least `least`."""
        if least is not None and not self._facts.non_negative(value - least):
            raise _Unbounded
        number = len(self.values) + 1
        var = Var("parameter", number) if least is None else size_var(f"parameter {number}")
        self.values[var] = value - (least or 0)
        return var.index + (least or 0)

    def _counter(self, atom: Atom, extent: Index) -> Index:
        if atom not in self._counters:
            counter = self._counters[atom] = Var("counter", _COUNTERS + len(self._counters))
            size = size_var(f"extent {len(self.values) + 1}")
            self.extents[counter], self.values[size] = size.index, extent
        return self._counters[atom].index

    def of(self, index: Index, least: int | None = None) -> Index:
        """With `least`, the part that stands still is known to be that or more."""
        moving = Index(tuple(term for term in index.terms if not term[0].variables.isdisjoint(self._loops)), 0)
        still = index - moving
        start = still if least is not None and not still.terms else self._parameter(still, least)
        return sum((self._atom(atom, least) * k for atom, k in moving.terms), start)

    def _atom(self, atom: Atom, least: int | None) -> Index:
        if isinstance(atom, Div | Mod) and not atom.right.variables.isdisjoint(self._loops):
            raise _Unbounded
        match atom:
            case Var():
                return self._counter(atom, self._loops[atom])
            case Mod(_, divisor):
                if not self._facts.non_negative(divisor):
                    raise _Unbounded
                return self._counter(atom, maximum(divisor, 1))
            case Div(value, divisor):
                return self.of(value, least) // (self._parameter(divisor, 1) if divisor.terms else divisor)
            case Product(factors):
                return product(self.of(factor.index, 0) for factor in factors)
            case Choice(_, then, otherwise):
                return choice(self._parameter(ZERO), self.of(then, least), self.of(otherwise, least))
        return rebuild_atom(atom, [self.of(part, least) for part in atom.parts])


def span(index: Index, loops: Mapping[Var, Index], facts: Facts) -> Span | None:
    """The values of `index` as each of `loops` runs below its extent, in terms of the other variables."""
    if index.variables.isdisjoint(loops):
        return Span(index, index)
    if all(var in loops and not loops[var].terms for var in index.variables):  # mere numbers
        lo, hi = Facts().over(Axis(var, maximum(loops[var], 1)) for var in index.variables).interval(index)
        return Span(as_index(lo), as_index(hi)) if hi - lo < INF else None
    # Each curved term is a question of its own: the prover would lose its way in a sum of several.
    curved = [term for term in index.terms if term[0].parts and not term[0].variables.isdisjoint(loops)]
    total = _shaped_span(index - Index(tuple(curved), 0), loops, facts)
    for atom, k in curved:
        part = _shaped_span(atom.index, loops, facts)
        if total is None or part is None:
            return None
        first, second = (part.lo, part.hi) if k > 0 else (part.hi, part.lo)
        total = Span(total.lo + first * k, total.hi + second * k)
    return total


def _shaped_span(index: Index, loops: Mapping[Var, Index], facts: Facts) -> Span | None:
    shape = _Shape(loops, facts)
    try:
        ends = _proved_ends(shape.of(index), tuple(Axis(*pair) for pair in shape.extents.items()))
    except _Unbounded:
        return None
    return ends and Span(*[substitute_index(end, shape.values) for end in ends])


@lru_cache(maxsize=4096)
def _proved_ends(index: Index, counters: tuple[Axis, ...]) -> Span | None:
    lo, hi = formulas.ends(index, dict(counters))
    facts = Facts().over(counters)
    return Span(lo, hi) if facts.non_negative(index - lo) and facts.non_negative(hi - index) else None


def union(spans: Iterable[Span], facts: Facts) -> Span:
    los, his = zip(*spans, strict=True)

    def extreme(pick: Callable[[Index, Index], Index], ends: Iterable[Index]) -> Index:
        return reduce(lambda a, b: simplify_index(pick(a, b), facts), [simplify_index(end, facts) for end in ends])

    return Span(extreme(minimum, los), extreme(maximum, his))


def largest_extent(region: Span, facts: Facts) -> Index | None:
    """A number of elements, in terms of sizes alone, that holds `region` in every iteration of the loops around it."""
    exact = simplify_index(region.hi - region.lo + 1, facts)
    if not exact.terms:
        return maximum(exact, 0)
    counters = dict.fromkeys(atom for atom in exact.atoms() if isinstance(atom, Var) and not atom.is_size)
    numbered = {var: Var("counter", _COUNTERS + number).index for number, var in enumerate(counters)}
    proposed = _relaxed(substitute_index(exact, numbered))
    if all(var.is_size for var in proposed.variables) and facts.non_negative(proposed - exact):
        return proposed if facts.non_negative(proposed) else maximum(proposed, 0)
    most = facts.interval(exact)[1]
    # A huge bound on what depends on sizes only reflects the limit on sizes.
    limit = _LARGEST_TILE if any(var.is_size for var in exact.variables) else INF
    return as_index(max(most, 0)) if most < limit else None


_relaxed = lru_cache(maxsize=1024)(formulas.relaxed)


class Range(NamedTuple):
    """From `start` to below `stop`. None is no limit."""

    start: Index | None
    stop: Index | None


def where_holds(cond: Cond, var: Var) -> Range | None:
    """Exactly the values of `var` that meet `cond`, if they are a range."""
    step = cond.index.stride(var) if isinstance(cond, NonNegative) else None
    if not isinstance(cond, NonNegative) or not step:
        return None
    rest = cond.index - var.index * step
    if not rest.terms:  # mere numbers
        return Range(ceil_div(-rest, step), None) if step > 0 else Range(None, rest // -step + 1)
    found = _proved_range(step)
    return found and Range(*[end and substitute_index(end, {_REST: rest}) for end in found])


_REST, _COUNTER = Var("parameter", 1), Var("counter", _COUNTERS)


@lru_cache(maxsize=1024)
def _proved_range(step: int) -> Range | None:
    cond = non_negative(_COUNTER.index * step + _REST.index)
    down, up = formulas.root(_COUNTER.index * step + _REST.index, _COUNTER) or (ZERO, ZERO)
    inside = non_negative(_COUNTER.index - up if step > 0 else down - _COUNTER.index)
    if Facts().assume(cond).proves(inside) and Facts().assume(inside).proves(cond):
        return Range(up, None) if step > 0 else Range(None, down + 1)
    return None


def proves_by_divisibility(claim: Cond, axes: Sequence[Axis], given: Cond) -> bool:
    """Whether `claim` holds throughout `axes` once each size that `given` makes a multiple is written as one.

    With `H % G == 0`, that is `H = G * times`, and `a // (H // G)` becomes `a // times`.
    """
    for _ in conjuncts(given):
        facts = Facts().assume(given)
        solved = next((found for part in conjuncts(given) if (found := _as_multiple(part, facts))), None)
        if solved is None:
            break
        claim, given = (substitute_cond(cond, solved) for cond in (claim, given))
        axes = [Axis(var, substitute_index(extent, solved)) for var, extent in axes]
        given = simplify_cond(all_of([given, *map(non_negative, solved.values())]), Facts())  # no size is negative
    sizes = Facts().assume(all_of(part for part in conjuncts(given) if all(var.is_size for var in part.variables)))
    facts = sizes.over(Axis(var, simplify_index(extent, sizes)) for var, extent in axes).assume(given)
    return facts.proves(simplify_cond(claim, facts))


def _as_multiple(cond: Cond, facts: Facts) -> dict[Var, Index]:
    """From `a % d == c` on sizes, one size of `a` in terms of the others and of a new size, `a // d`."""
    if not isinstance(cond, IsZero) or not all(var.is_size for var in cond.variables):
        return {}
    mod = (cond.index - cond.index.offset).atom
    if not isinstance(mod, Mod) or not facts.non_negative(mod.right - 1) or not facts.non_negative(mod.left):
        return {}
    times = size_var(f"times {SERIALS.fresh()}").index
    equation = mod.left - mod.right * times + cond.index.offset
    for var in [atom for atom, k in mod.left.terms if isinstance(atom, Var) and abs(k) == 1]:
        value = (formulas.root(equation, var) or (var.index,))[0]
        if var not in value.variables and substitute_index(equation, {var: value}) is ZERO:
            return {var: value}
    return {}
