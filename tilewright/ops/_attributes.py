"""Read the attributes that library ops share, refusing bad ones by name."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

import tilewright as tw
from tilewright.dsl.conditions import all_of
from tilewright.dsl.errors import Error, suggest
from tilewright.dsl.expr import constant_value
from tilewright.dsl.facts import Facts
from tilewright.dsl.handles import size_value
from tilewright.dsl.index import Cond, Index
from tilewright.dsl.recording import recording
from tilewright.dsl.scalars import Scalar, as_scalar
from tilewright.dsl.simplify import simplify_index

Size: TypeAlias = Any  # an int, or a scalar that depends on sizes given at call time


def surely(condition: Any) -> bool:
    """Whether a condition holds whatever the symbolic sizes are, as far as its form shows."""
    return constant_value(as_scalar(condition).node) is True


def settled(value: Scalar) -> Size:
    """An int in place of a scalar that is one."""
    known = constant_value(value.node)
    return value if known is None else known


def known_of_sizes() -> Facts:
    """What the op being traced has required so far."""
    return Facts().assume(all_of(requirement.cond for requirement in recording().requirements))


def proved(condition: Any) -> bool:
    """Whether a condition on sizes follows from what is required of them so far."""
    node = as_scalar(condition).node
    known = constant_value(node)
    return isinstance(node, Cond) and known_of_sizes().proves(node) if known is None else bool(known)


def simplest(size: Size) -> Size:
    """An int if what is required of the sizes so far settles `size`, else the size in its simplest form."""
    index = as_scalar(size).node
    assert isinstance(index, Index)
    return size_value(simplify_index(index, known_of_sizes()) if index.terms else index)


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or isinstance(value, np.ndarray) and value.ndim > 0


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    """The choice that `value` spells, in either case."""
    known = {choice.lower(): choice for choice in choices}
    if not isinstance(value, str) or value.strip().lower() not in known:
        raise Error(f"unknown {name}={value!r}. {suggest(value, known.values())}")
    return known[value.strip().lower()]


def flag(name: str, value: Any) -> bool:
    if value is not None and not (isinstance(value, int | np.integer | np.bool_) and value in (0, 1)):
        raise Error(f"{name} must be True or False, not {value!r}")
    return bool(value)


def whole(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise Error(f"{name} takes whole numbers, not {value!r}")
    if least is not None and int(value) < least:
        raise Error(f"{name} must be at least {least}, not {value}")
    return int(value)


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or math.isnan(value):
        raise Error(f"{name} must be a number, not {value!r}")
    return float(value)


def size(name: str, value: Any, least: int = 1) -> Size:
    """A whole number, the name of a size given at call time, or arithmetic on such sizes."""
    given = tw.size(value) if isinstance(value, str | Scalar) else whole(name, value)
    tw.require(given >= least, f"{name} must be at least {least}, not {value}")
    return given


def spatial_names(rank: int) -> list[str]:
    """What messages call the axes that a window slides along."""
    if rank == 1:
        return ["length"]
    return ["depth", "height", "width"][-rank:] if rank <= 3 else [f"spatial axis {d}" for d in range(rank)]


def per_axis(name: str, value: Any, rank: int = 2) -> tuple[Any, ...]:
    """A value for each spatial axis, from one for all or one for each."""
    values = tuple(value) if is_sequence(value) else (value,)
    if len(values) not in (1, rank):
        raise Error(f"{name} is one number or ({', '.join(spatial_names(rank))}), not {value!r}")
    return values * (rank // len(values))


def wholes(name: str, value: Any, rank: int = 2, least: int = 1) -> tuple[int, ...]:
    return tuple(whole(name, each, least) for each in per_axis(name, value, rank))


_PADDINGS = {
    1: " or (left, right)",
    2: ", (height, width) or (top, left, bottom, right)",
    3: ", (depth, height, width) or (front, top, left, back, bottom, right)",
}


def margins(padding: Any, rank: int = 2, named: tuple[str, ...] = ("same", "valid")) -> list[Any]:
    """For each spatial axis: (before, after), or one of the `named` modes."""
    if isinstance(padding, str):
        return [one_of("padding", padding, named)] * rank
    values = [whole("padding", side, 0) for side in (padding if is_sequence(padding) else (padding,))]
    if len(values) not in (1, rank, 2 * rank):
        raise Error(f"padding is one number{_PADDINGS[rank]}, not {padding!r}")
    sides = values * (2 * rank // len(values))
    return list(zip(sides[:rank], sides[rank:], strict=True))


def axis_number(name: str, value: Any, rank: int) -> int:
    if not -rank <= whole(name, value) < rank:
        raise Error(f"{name}={value} is not one of the {rank} axes")
    return int(value) % rank


def axis_numbers(axes: Iterable[Any], rank: int) -> list[int]:
    numbers = [axis_number("axes", axis, rank) for axis in axes]
    if len(set(numbers)) < len(numbers):
        raise Error(f"axes={list(axes)} names an axis twice")
    return numbers


def simple_fraction(value: float) -> Fraction:
    """The fraction that a positive float stands for: 1/3 for 0.3333333, also when it has been through float32."""
    exact = Fraction(value)
    close = (exact.limit_denominator(2**bits) for bits in range(64))
    return next((fraction for fraction in close if abs(fraction - exact) <= exact / 2**23), exact)
