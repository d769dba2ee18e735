"""Conditions on indices, kept in negation normal form."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tilewright.dsl.cached import cached_property
from tilewright.dsl.index import Cond, Div, Index, IndexLike, Var, as_index, choice, evaluate_index


@dataclass(eq=False)
class Comparison(Cond):
    index: Index

    def __post_init__(self) -> None:
        self.variables = self.index.variables
        self.depth = 1

    @cached_property
    def weight(self) -> int:
        return self.index.weight

    def _spell(self, symbol: str, mirrored: str) -> str:
        left = Index(tuple(term for term in self.index.terms if term[1] > 0), 0)
        right = left - self.index
        return f"{left} {symbol} {right}" if left.terms else f"{right - right.offset} {mirrored} {-right.offset}"


class NonNegative(Comparison):
    def __str__(self) -> str:
        return self._spell(">=", "<=")


class IsZero(Comparison):
    def __str__(self) -> str:
        return self._spell("==", "==")


class NonZero(Comparison):
    def __str__(self) -> str:
        return self._spell("!=", "!=")


@dataclass(eq=False)
class Junction(Cond):
    parts: tuple[Cond, ...]

    def __post_init__(self) -> None:
        self.variables = frozenset().union(*[part.variables for part in self.parts])
        self.depth = 1

    @cached_property
    def weight(self) -> int:
        return sum(part.weight for part in self.parts)


class AllOf(Junction):
    def __str__(self) -> str:
        return " and ".join(map(str, self.parts)) or "True"


class AnyOf(Junction):
    def __str__(self) -> str:
        return f"({' or '.join(map(str, self.parts))})" if self.parts else "False"


TRUE: Cond = AllOf(())
FALSE: Cond = AnyOf(())


def _reduced(index: Index) -> tuple[Index, int]:
    """`index` divided by the common factor of its coefficients, rounding down, and what that left over."""
    common = math.gcd(*[k for _, k in index.terms])
    return Index(tuple([(atom, k // common) for atom, k in index.terms]), index.offset // common), index.offset % common


@lru_cache(maxsize=8192)
def non_negative(index: Index) -> Cond:
    if not index.terms:
        return TRUE if index.offset >= 0 else FALSE
    return NonNegative(_reduced(index)[0])


def is_zero(index: Index) -> Cond:
    if not index.terms:
        return FALSE if index.offset else TRUE
    reduced, left_over = _reduced(index)
    return FALSE if left_over else IsZero(reduced if reduced.terms[0][1] > 0 else -reduced)


def bound_on_dividend(quotient: Div, sign: int, rest: Index) -> Index:
    """`sign * quotient + rest >= 0` without the division: for d > 0, a // d >= c exactly where a >= c * d."""
    dividend, divisor = quotient.parts
    return dividend + rest * divisor if sign > 0 else (rest + 1) * divisor - 1 - dividend


def less(left: IndexLike, right: IndexLike) -> Cond:
    return non_negative(as_index(right) - left - 1)


@lru_cache(maxsize=8192)
def within(index: Index, extent: IndexLike) -> Cond:
    return all_of([non_negative(index), less(index, extent)])


def inside(indices: Sequence[Index], shape: Sequence[Index]) -> Cond:
    return all_of(within(index, extent) for index, extent in zip(indices, shape, strict=True))


def _join(kind: type[Junction], parts: Iterable[Cond], absorbing: Cond) -> Cond:
    flat: dict[Cond, None] = {}
    for part in parts:
        if part is absorbing:
            return absorbing
        flat.update(dict.fromkeys(part.parts if isinstance(part, kind) else (part,)))
    return next(iter(flat)) if len(flat) == 1 else kind(tuple(flat))


def all_of(parts: Iterable[Cond]) -> Cond:
    return _join(AllOf, parts, FALSE)


def any_of(parts: Iterable[Cond]) -> Cond:
    return _join(AnyOf, parts, TRUE)


def negate(cond: Cond) -> Cond:
    match cond:
        case NonNegative(index):
            return non_negative(-index - 1)
        case IsZero(index):
            return NonZero(index)
        case NonZero(index):
            return IsZero(index)
    assert isinstance(cond, Junction)
    return (any_of if isinstance(cond, AllOf) else all_of)(map(negate, cond.parts))


def conjuncts(cond: Cond) -> tuple[Cond, ...]:
    return cond.parts if isinstance(cond, AllOf) else (cond,)


def comparisons(cond: Cond) -> Iterator[Comparison]:
    if isinstance(cond, Comparison):
        yield cond
    elif isinstance(cond, Junction):
        for part in cond.parts:
            yield from comparisons(part)


def map_indices(cond: Cond, change: Callable[[Index], Index]) -> Cond:
    match cond:
        case NonNegative(index):
            return non_negative(change(index))
        case IsZero(index):
            return is_zero(change(index))
        case NonZero(index):
            return negate(is_zero(change(index)))
    assert isinstance(cond, Junction)
    return (all_of if isinstance(cond, AllOf) else any_of)(map_indices(part, change) for part in cond.parts)


def holds(cond: Cond, values: Mapping[Var, int]) -> bool:
    return map_indices(cond, lambda index: as_index(evaluate_index(index, values))) is TRUE


def choose_index(cond: Cond, then: Index, otherwise: Index) -> Index:
    """`then` where `cond` holds, else `otherwise`."""
    match cond:
        case NonNegative(index):
            return choice(index, then, otherwise)
        case IsZero(index):
            return choice(index, choice(-index, then, otherwise), otherwise)
        case AllOf(parts):
            for part in reversed(parts):
                then = choose_index(part, then, otherwise)
            return then
    return choose_index(negate(cond), otherwise, then)
