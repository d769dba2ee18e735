"""What is known about axes and sizes at some point, and what follows from it. Answers are sound, never complete."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any, TypeAlias

from tilewright.dsl.cached import cached_property
from tilewright.dsl.conditions import (
    AllOf,
    AnyOf,
    IsZero,
    NonNegative,
    NonZero,
    bound_on_dividend,
    conjuncts,
    non_negative,
)
from tilewright.dsl.expr import Axis
from tilewright.dsl.index import (
    ZERO,
    Atom,
    Choice,
    Cond,
    Div,
    Index,
    Max,
    Min,
    Mod,
    Product,
    Var,
    as_index,
    factors_of,
    product,
    substitute_index,
)
from tilewright.dsl.multiples import find_multiples
from tilewright.dsl.samples import Samples

Bound: TypeAlias = Any  # an int, or an infinity
Interval: TypeAlias = tuple[Bound, Bound]
INF = math.inf
_PROOF_STEPS = 400  # real proofs take under fifty; this caps the time spent on false claims
_PROOF_DEPTH = 24


class Facts:
    """Immutable apart from its caches. Sizes are never negative."""

    def __init__(self) -> None:
        self._limits: dict[Atom, Interval] = {}
        self._relations: tuple[Index, ...] = ()  # each is at least zero
        self._assumed: frozenset[Cond] = frozenset()
        self._multiples: dict[Var, Index] = {}  # a size, as so many times its quotient
        self.units: frozenset[Atom] = frozenset()  # those quotients, which are never looked into
        self._intervals: dict[Atom, Interval] = {}
        self._proofs: dict[Index, bool] = {}
        self._inner: dict[object, Facts] = {}  # so that asking again finds their caches filled
        self._steps, self._patience = 0, _PROOF_STEPS
        self._sample: Callable[[], Samples] = Samples
        self.simplified: dict[Any, Any] = {}  # the simplifier's cache

    def over(self, axes: Iterable[Axis]) -> Facts:
        """The facts inside loops over `axes`."""
        axes = tuple(axes)
        if axes in self._inner:
            return self._inner[axes]
        facts = self._inner[axes] = self._copy()
        facts._sample = lambda: reduce(Samples.over, axes, self._samples)
        for var, extent in axes:
            facts._limits[var] = (0, INF)
            facts._learn(extent - 1 - var.index)
            if len(extent.terms) == 1 and not extent.offset:
                for factor in factors_of(extent.terms[0][0]):  # a product that is positive has no zero factor
                    if facts._atom_interval(factor)[0] == 0:
                        facts._learn(factor.index - 1)
        return facts

    def assume(self, cond: Cond) -> Facts:
        parts = conjuncts(cond)
        if not parts:
            return self
        if cond in self._inner:
            return self._inner[cond]
        facts = self._inner[cond] = self._copy()
        facts._assumed = self._assumed.union(parts)
        multiples = {size: each for size, each in find_multiples(parts).items() if size not in self._multiples}
        for size, (period, equations) in multiples.items():
            facts._multiples = {**facts._multiples, size: size.index // period * period}
            facts.units |= {atom for atom, _ in facts._multiples[size].terms}
            parts = tuple(part for part in parts if part not in equations)
        facts._sample = lambda: self._samples.scaled({size: each[0] for size, each in multiples.items()}).assume(cond)
        for part in parts:
            if isinstance(part, NonNegative | IsZero):
                facts._learn(part.index)
            if isinstance(part, IsZero):
                facts._learn(-part.index)
        for part in parts:
            if isinstance(part, NonZero):
                for signed in (part.index, -part.index):
                    if facts.non_negative(signed):
                        facts._learn(signed - 1)
        return facts

    def canonical(self, index: Index) -> Index:
        """With one spelling for all the quotients of a size that is a multiple."""
        return substitute_index(index, self._multiples) if self._multiples else index

    @cached_property
    def _samples(self) -> Samples:
        """Points that meet all the facts."""
        return self._sample()

    def _copy(self) -> Facts:
        facts = Facts()
        facts._limits, facts._relations, facts._assumed = dict(self._limits), self._relations, self._assumed
        facts._multiples, facts.units, facts._patience = self._multiples, self.units, self._patience
        return facts

    def _learn(self, index: Index) -> None:
        reduced = non_negative(self.canonical(index))
        if not isinstance(reduced, NonNegative):
            return
        index = reduced.index
        if len(index.terms) > 1:
            self._relations += (index,)
        for atom, k in index.terms:
            rest = self.interval(index - atom.index * k)[1]
            if rest < INF:
                lo, hi = self._atom_interval(atom)
                self._limits[atom] = (max(lo, -(rest // k)), hi) if k > 0 else (lo, min(hi, rest // -k))
                self._intervals.clear()
        self._proofs.clear()
        for atom, k in index.terms:  # a fact about a quotient or an extreme is also one about its parts
            rest = index - atom.index * k
            if isinstance(atom, Div) and abs(k) == 1 and not atom.right.terms and atom not in self.units:
                self._learn(bound_on_dividend(atom, k, rest))
                break
            if isinstance(atom, Min if k > 0 else Max):
                for part in atom.parts:
                    self._learn(rest + part * k)
                break

    def interval(self, index: Index) -> Interval:
        """An inclusive range holding every value of `index`: may be loose, never too small."""
        lo = hi = index.offset
        for atom, k in index.terms:
            a, b = self._intervals.get(atom) or self._atom_interval(atom)
            lo, hi = (lo + k * a, hi + k * b) if k > 0 else (lo + k * b, hi + k * a)
        return lo, hi

    def _atom_interval(self, atom: Atom) -> Interval:
        lo, hi = self._structural_interval(atom)
        known_lo, known_hi = self._limits.get(atom, (lo, hi))
        self._intervals[atom] = result = max(lo, known_lo), min(hi, known_hi)
        return result

    def _structural_interval(self, atom: Atom) -> Interval:
        if isinstance(atom, Var):
            return 0 if atom.is_size else -INF, INF
        parts = [self.interval(part) for part in atom.parts]
        (lo, hi), (other_lo, other_hi) = parts[-2:]
        match atom:
            case Div() if other_lo == other_hi > 0:
                return lo // other_lo if lo > -INF else lo, hi // other_lo if hi < INF else hi
            case Div() if other_lo >= 0:
                return min(lo, 0), max(hi, 0) // max(other_lo, 1) if hi < INF else hi
            case Mod() if other_lo >= 0:
                return 0, min(max(other_hi - 1, 0), hi if lo >= 0 else INF)
            case Min():
                return min(lo, other_lo), min(hi, other_hi)
            case Max():
                return max(lo, other_lo), max(hi, other_hi)
            case Choice():
                return min(lo, other_lo), max(hi, other_hi)
            case Product():
                for factor in parts[:-1]:
                    corners = [a * b if a and b else 0 for a in factor for b in (other_lo, other_hi)]
                    other_lo, other_hi = min(corners), max(corners)
                return other_lo, other_hi
        return -INF, INF

    def proves(self, cond: Cond) -> bool:
        if cond in self._assumed:
            return True
        match cond:
            case NonNegative(index):
                return self.non_negative(index)
            case IsZero(index):
                return self.non_negative(index) and self.non_negative(-index)
            case NonZero(index):
                return self.non_negative(index - 1) or self.non_negative(-index - 1)
            case AllOf(parts):
                return all(map(self.proves, parts))
        assert isinstance(cond, AnyOf)
        return any(map(self.proves, cond.parts))

    def proves_by_cases(self, cond: Cond) -> bool:
        """Like `proves`, but also tries each side of an `or` that was assumed."""
        return self.proves(cond) or any(
            all(self.assume(case).proves(cond) for case in either.parts)
            for either in self._assumed
            if isinstance(either, AnyOf)
        )

    def non_negative(self, index: Index) -> bool:
        known = self._proofs.get(index)
        if known is None:
            self._steps = self._patience
            known = self._proofs[index] = self._prove(self.canonical(index), _PROOF_DEPTH, frozenset())
            if self._steps < 0:  # where one search was hopeless, hundreds more tend to follow
                self._patience = max(self._patience // 2, _PROOF_STEPS // 8)
        return known

    def _prove(self, goal: Index, depth: int, used: frozenset[Index]) -> bool:
        """Eliminate the innermost atom through each of its bounds in turn, as Fourier and Motzkin would."""
        lo, hi = self.interval(goal)
        if lo >= 0:
            return True
        self._steps -= 1
        if hi < 0 or not depth or self._steps < 0:
            return False
        if not self._relations and all(isinstance(atom, Var) for atom, _ in goal.terms):
            return False
        if self._samples.refute(goal):
            return False
        self._steps -= 7 * self._samples.empty  # nothing prunes the search, and such a place is rarely reached
        if any(self.interval(goal - fact)[0] >= 0 for fact in self._relations if fact.variables & goal.variables):
            return True
        atom, k = max(goal.terms, key=lambda term: _rank(term[0]))
        if isinstance(atom, Choice):
            rest = goal - atom.index * k
            cases = (atom.test, atom.then), (-atom.test - 1, atom.otherwise)
            if all(self._prove_where(test, rest + value * k, depth - 1, used) for test, value in cases):
                return True
        for fact in self._relations:
            through = fact.coefficient(atom) * k > 0 and fact not in used
            if through and self._prove(_eliminate(goal, fact, atom), depth - 1, used | {fact}):
                return True
        return any(
            all(self._prove(subgoal, depth - 1, used) for subgoal in subgoals)
            for subgoals in self._sufficient(goal, atom, k)
        )

    def _prove_where(self, test: Index, goal: Index, depth: int, used: frozenset[Index]) -> bool:
        """One case of a proof. It shares the budget, since a fact can bring the same choice up again."""
        case = self.assume(non_negative(test))
        case._steps = self._steps
        proved = case._prove(goal, depth, used)
        self._steps = case._steps
        return proved

    def _sufficient(self, goal: Index, atom: Atom, k: int) -> Iterator[list[Index]]:
        """Lists of claims without `atom`; each list implies `goal >= 0`."""
        rest = goal - atom.index * k
        match atom:
            case Div() if atom in self.units:
                pass
            case Div(value, divisor) if not divisor.terms:
                gap = value - atom.index * divisor
                yield [_eliminate(goal, divisor - 1 - gap if k > 0 else gap, atom)]
            case Div(_, divisor) if abs(k) == 1:
                yield [divisor - 1, bound_on_dividend(atom, k, rest)]
            case Mod(value, divisor):
                if k < 0:
                    yield [divisor - 1, rest + (divisor - 1) * k]
                if not divisor.terms:
                    yield [rest + (value - value // divisor * divisor) * k]
            case Min() | Max():
                sides = [rest + part * k for part in atom.parts]
                yield from [sides] if isinstance(atom, Min) == (k > 0) else [[side] for side in sides]
            case Product(factors):
                yield from self._monotonic(goal, max(factors, key=_rank))
        limit = self._atom_interval(atom)[0 if k > 0 else 1]
        if abs(limit) < INF:
            yield [rest + limit * k]

    def _monotonic(self, goal: Index, factor: Atom) -> Iterator[list[Index]]:
        """With goal = slope * factor + rest, a slope of known sign puts the minimum at one of the factor's ends."""
        slope = ZERO
        for atom, k in goal.terms:
            others = list(factors_of(atom))
            if factor in others:
                others.remove(factor)
                slope += product(other.index for other in others) * k
        rest = goal - slope * factor.index
        for sign, limit in zip((1, -1), self._atom_interval(factor), strict=True):
            ends = [factor.index - fact * sign for fact in self._relations if fact.coefficient(factor) == sign]
            ends += [as_index(limit)] if abs(limit) < INF else []
            for end in ends:
                yield [slope * sign, slope * end + rest]
        if isinstance(factor, Mod):
            yield [-slope, factor.right - 1, slope * (factor.right - 1) + rest]
        if isinstance(factor, Div) and slope is -factor.right:  # d * (n // d) <= n
            yield [factor.right - 1, rest - factor.left]


def _rank(atom: Atom) -> tuple[int, int, Any]:
    nesting = sum(1 for _ in atom.index.atoms())
    return max(var.serial for var in atom.variables), nesting, atom.order


def _eliminate(goal: Index, fact: Index, atom: Atom) -> Index:
    """A claim without `atom` that, with `fact >= 0`, implies `goal >= 0`."""
    in_goal, in_fact = abs(goal.coefficient(atom)), abs(fact.coefficient(atom))
    common = math.gcd(in_goal, in_fact)
    scale = in_fact // common
    claim = non_negative(goal * scale - fact * (in_goal // common) + (scale - 1))  # integers above -1 are at least 0
    return claim.index if isinstance(claim, NonNegative) else as_index(0 if isinstance(claim, AllOf) else -1)
