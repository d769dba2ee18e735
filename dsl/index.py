"""Integer arithmetic on axes and sizes, in one normal form: a constant plus multiples of atoms.

Indices are mathematical integers. Division and modulo round down, and give 0 for a divisor of 0. The rules here hold
for every value of the variables; those that need ranges are in `facts`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

from tilewright.dsl.cached import cached_property
from tilewright.dsl.dtypes import BOOL, INT64
from tilewright.dsl.nodes import Expr, Node
from tilewright.dsl.serials import SERIALS


class Atom(Node):
    """A term that is not a sum."""

    variables: frozenset[Var]
    order: tuple[Any, ...]  # sorts terms the same way in every process

    @property
    def parts(self) -> tuple[Index, ...]:
        return ()

    @property
    def index(self) -> Index:
        return Index(((self, 1),), 0)

    def __post_init__(self) -> None:
        self.variables = frozenset().union(*[part.variables for part in self.parts])
        self.order = (1, type(self).__name__, *[part.order for part in self.parts])


@dataclass(eq=False)
class Var(Atom):
    """An axis, a loop counter or, with serial 0, a size that is given at call time."""

    name: str
    serial: int

    def __post_init__(self) -> None:
        self.variables = frozenset((self,))
        self.order = (0, self.name, self.serial)

    @property
    def is_size(self) -> bool:
        return self.serial == 0

    def __str__(self) -> str:
        return self.name

    def fresh(self, name: str = "") -> Var:
        """Another variable in the same role."""
        return type(self)(name or self.name, SERIALS.fresh())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled_var, (type(self), self.name, self.serial)


class Phase(Var):
    """The minor digit of an axis that was split by its period. Loops and copies of the axis keep that role."""


def _unpickled_var(role: type[Var], name: str, serial: int) -> Var:
    SERIALS.continue_after(serial)
    return role(name, serial)


def fresh_phase(axis: Var) -> Var:
    """Schedule files know it by this name."""
    return Phase(f"{axis.name}_phase", SERIALS.fresh())


def fresh_var(name: str) -> Var:
    return Var(name, SERIALS.fresh())


def size_var(name: str) -> Var:
    return Var(name, 0)


@dataclass(eq=False)
class _Pair(Atom):
    left: Index
    right: Index

    @property
    def parts(self) -> tuple[Index, ...]:
        return self.left, self.right


class Div(_Pair):
    def __str__(self) -> str:
        return f"({_grouped(self.left)} // {_grouped(self.right)})"


class Mod(_Pair):
    def __str__(self) -> str:
        return f"({_grouped(self.left)} % {_grouped(self.right)})"


class Min(_Pair):
    def __str__(self) -> str:
        return f"min({self.left}, {self.right})"


class Max(_Pair):
    def __str__(self) -> str:
        return f"max({self.left}, {self.right})"


@dataclass(eq=False)
class Product(Atom):
    factors: tuple[Atom, ...]

    @property
    def parts(self) -> tuple[Index, ...]:
        return tuple(factor.index for factor in self.factors)

    def __str__(self) -> str:
        return " * ".join(map(str, self.factors))


@dataclass(eq=False)
class Choice(Atom):
    """`then` where `test >= 0`, else `otherwise`."""

    test: Index
    then: Index
    otherwise: Index

    @property
    def parts(self) -> tuple[Index, ...]:
        return self.test, self.then, self.otherwise

    def __str__(self) -> str:
        return f"({self.then} if {self.test} >= 0 else {self.otherwise})"


@dataclass(eq=False, repr=False)
class Index(Expr):
    """`offset + sum(coefficient * atom)`. Build one with `as_index` and the operators."""

    terms: tuple[tuple[Atom, int], ...]
    offset: int

    dtype = INT64
    lanes = 1

    def __post_init__(self) -> None:
        self.variables = frozenset().union(*[atom.variables for atom, _ in self.terms])
        self.depth = 1

    @cached_property
    def order(self) -> tuple[Any, ...]:
        return tuple([(atom.order, k) for atom, k in self.terms]), self.offset

    @cached_property
    def weight(self) -> int:
        """How many terms it has when written out, shared ones each time."""
        return sum(1 + sum(part.weight for part in atom.parts) for atom, _ in self.terms)

    @property
    def constant(self) -> int | None:
        return None if self.terms else self.offset

    @property
    def atom(self) -> Atom | None:
        """The atom that this index consists of, if it is nothing more."""
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.offset else None

    def coefficient(self, atom: Atom) -> int:
        for term, k in self.terms:
            if term is atom:
                return k
        return 0

    def stride(self, var: Var) -> int | None:
        """How much a step of `var` adds, or None if that varies."""
        linear = all(atom is var or var not in atom.variables for atom, _ in self.terms)
        return self.coefficient(var) if linear else None

    def atoms(self) -> Iterator[Atom]:
        """Every atom, outer ones first."""
        for atom, _ in self.terms:
            yield atom
            for part in atom.parts:
                yield from part.atoms()

    def __add__(self, other: IndexLike) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other) if other else self
        return _sum(self, other)

    __radd__ = __add__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: IndexLike) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __mul__(self, other: IndexLike) -> Index:
        if isinstance(other, int) or not other.terms:
            return _scaled(self, other if isinstance(other, int) else other.offset)
        crossed = [(_product(a, b), j * k) for a, j in self.terms for b, k in other.terms]
        scaled = [(a, j * other.offset) for a, j in self.terms] + [(b, k * self.offset) for b, k in other.terms]
        return linear(crossed + scaled, self.offset * other.offset)

    __rmul__ = __mul__

    def __floordiv__(self, other: IndexLike) -> Index:
        divisor = as_index(other)
        if divisor.terms:
            return ZERO if self is ZERO else Div(self, divisor).index
        return _divide(self, divisor.offset)

    def __mod__(self, other: IndexLike) -> Index:
        divisor = as_index(other)
        if divisor.terms:
            return ZERO if self is ZERO else Mod(self, divisor).index
        return _remainder(self, divisor.offset)

    def __str__(self) -> str:
        text = ""
        for atom, k in sorted(self.terms, key=lambda term: (term[1] < 0, -abs(term[1]))):
            sign = (" - " if k < 0 else " + ") if text else "-" * (k < 0)
            text += sign + (f"{abs(k)} * {atom}" if abs(k) != 1 else str(atom))
        if not text:
            return str(self.offset)
        return text + (f" {'-' if self.offset < 0 else '+'} {abs(self.offset)}" if self.offset else "")

    __repr__ = __str__


IndexLike: TypeAlias = Index | int
ZERO = Index((), 0)
ONE = Index((), 1)


def as_index(value: IndexLike) -> Index:
    return value if isinstance(value, Index) else Index((), int(value))


def linear(terms: Iterable[tuple[Atom, int]], offset: int = 0) -> Index:
    merged: dict[Atom, int] = {}
    for atom, k in terms:
        merged[atom] = merged.get(atom, 0) + k
    kept = [term for term in merged.items() if term[1]]
    kept.sort(key=lambda term: term[0].order)
    return Index(tuple(kept), offset)


@lru_cache(maxsize=8192)
def _sum(left: Index, right: Index) -> Index:
    return linear([*left.terms, *right.terms], left.offset + right.offset)


@lru_cache(maxsize=8192)
def _scaled(index: Index, by: int) -> Index:
    return Index(tuple([(atom, k * by) for atom, k in index.terms]) if by else (), index.offset * by)


def product(factors: Iterable[IndexLike]) -> Index:
    return math.prod(factors, start=ONE)  # type: ignore[return-value]


def ceil_div(value: Index, divisor: int) -> Index:
    return (value + (divisor - 1)) // divisor


def minimum(left: IndexLike, right: IndexLike) -> Index:
    a, b = sorted((as_index(left), as_index(right)), key=lambda index: index.order)
    return a if a.terms == b.terms else Min(a, b).index


def maximum(left: IndexLike, right: IndexLike) -> Index:
    a, b = sorted((as_index(left), as_index(right)), key=lambda index: index.order)
    return b if a.terms == b.terms else Max(a, b).index


def choice(test: Index, then: Index, otherwise: Index) -> Index:
    if not test.terms or then is otherwise:
        return then if test.offset >= 0 else otherwise
    return Choice(test, then, otherwise).index


def factors_of(atom: Atom) -> tuple[Atom, ...]:
    return atom.factors if isinstance(atom, Product) else (atom,)


def _product(left: Atom, right: Atom) -> Atom:
    return Product(tuple(sorted(factors_of(left) + factors_of(right), key=lambda atom: atom.order)))


def _split_multiples(value: Index, divisor: int) -> tuple[Index, Index]:
    """`whole` and `rest` with value = divisor * whole + rest, where the offset of `rest` is below `divisor`."""
    whole = tuple([(atom, k // divisor) for atom, k in value.terms if k % divisor == 0])
    rest = tuple([(atom, k) for atom, k in value.terms if k % divisor])
    return Index(whole, value.offset // divisor), Index(rest, value.offset % divisor)


def _divide(value: Index, divisor: int) -> Index:
    if divisor <= 0:
        return _divide(-value, -divisor) if divisor else ZERO
    whole, rest = _split_multiples(value, divisor)
    if not rest.terms:
        return whole
    common = math.gcd(divisor, *[k for _, k in rest.terms])
    if common > 1:  # (g * a + c) // (g * d) == (a + c // g) // d
        return whole + _divide(_split_multiples(rest, common)[0], divisor // common)
    (atom, k), *others = rest.terms
    if isinstance(atom, Div) and k == 1 and not others and not atom.right.terms:
        inner = atom.right.offset  # (a // e + c) // d == (a + c * e) // (e * d)
        return whole + _divide(atom.left + rest.offset * inner, inner * divisor)
    return whole + Div(rest, as_index(divisor)).index


def _remainder(value: Index, divisor: int) -> Index:
    if divisor <= 0:
        return -_remainder(-value, -divisor) if divisor else ZERO
    for atom, k in value.terms:
        if isinstance(atom, Mod) and not atom.right.terms and k * atom.right.offset % divisor == 0:
            return _remainder(value + (atom.left - atom.index) * k, divisor)  # they differ by a multiple of divisor
    rest = _split_multiples(value, divisor)[1]
    if not rest.terms:
        return rest
    common = math.gcd(divisor, *[k for _, k in rest.terms])
    if common > 1:  # (g * a + c) % (g * d) == g * ((a + c // g) % d) + c % g
        scaled, small = _split_multiples(rest, common)
        return _remainder(scaled, divisor // common) * common + small
    return Mod(rest, as_index(divisor)).index


def _grouped(index: Index) -> str:
    return str(index) if index.atom and not isinstance(index.atom, Product) or not index.terms else f"({index})"


def rebuild_atom(atom: Atom, parts: list[Index]) -> Index:
    """The operation of `atom` applied to other parts."""
    match atom:
        case Div():
            return parts[0] // parts[1]
        case Mod():
            return parts[0] % parts[1]
        case Min():
            return minimum(*parts)
        case Max():
            return maximum(*parts)
        case Choice():
            return choice(*parts)
        case Product():
            return product(parts)
    return atom.index


def substitute_index(index: Index, values: Mapping[Var, Index]) -> Index:
    if index.variables.isdisjoint(values):
        return index
    terms: list[tuple[Atom, int]] = []
    offset = index.offset
    for atom, k in index.terms:
        if atom.variables.isdisjoint(values):
            terms.append((atom, k))
            continue
        if isinstance(atom, Var):
            new = values[atom]
        else:
            new = rebuild_atom(atom, [substitute_index(part, values) for part in atom.parts])
        terms += [(inner, j * k) for inner, j in new.terms]
        offset += new.offset * k
    return linear(terms, offset)


def evaluate_index(index: Index, values: Mapping[Var, int]) -> int:
    total = index.offset
    for atom, k in index.terms:
        if isinstance(atom, Var):
            total += k * values[atom]
        else:
            total += k * rebuild_atom(atom, [as_index(evaluate_index(part, values)) for part in atom.parts]).offset
    return total


class Cond(Expr):
    """A condition on indices alone, which the compiler can reason about. See `conditions`."""

    dtype = BOOL
    lanes = 1

    @cached_property
    def weight(self) -> int:
        raise NotImplementedError
