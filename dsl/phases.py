"""Axes that are divided by a constant, as a quotient and a phase."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tilewright.dsl.conditions import TRUE, all_of, less
from tilewright.dsl.expr import Axis, substitute_cond
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import (
    Cond,
    Div,
    Index,
    Mod,
    Phase,
    Var,
    as_index,
    ceil_div,
    fresh_phase,
    substitute_index,
)
from tilewright.dsl.simplify import simplify_cond, simplify_index

# A longer period is split off only where it divides the axis: otherwise the overhang would cost more than it saves.
_SHORT_PERIOD = 16


def _period(axis: Axis, indices: Iterable[Index], exact: bool) -> int | None:
    periods = {
        atom.right.offset // math.gcd(atom.right.offset, atom.left.coefficient(axis.var))
        for index in indices
        if axis.var in index.variables
        for atom in index.atoms()
        if isinstance(atom, Div | Mod) and not atom.right.terms
    }
    for period in sorted(periods - {1}):
        divides = (axis.extent % period).constant == 0
        if (divides or period <= _SHORT_PERIOD and not exact) and (axis.extent.terms or period <= axis.extent.offset):
            return period if period != axis.extent.constant or period <= _SHORT_PERIOD else None
    return None


def split_periodic(
    axes: Sequence[Axis], indices: Sequence[Index], facts: Facts, exact: bool = False
) -> tuple[list[Axis], dict[Var, Index], Cond]:
    """New axes, the old ones in terms of them, and the condition that keeps them in range (none if `exact`)."""
    result, guard = list(axes), TRUE
    values: dict[Var, Index] = {}
    for _ in range(3):  # each round takes one more digit off an axis
        step: dict[Var, Index] = {}
        split: list[Axis] = []
        for axis in result:
            period = _period(axis, indices, exact)
            if period is None or period == axis.extent.constant and isinstance(axis.var, Phase):
                split.append(axis)
                continue
            whole, phase = axis.var.fresh(), fresh_phase(axis.var)
            split += [Axis(whole, ceil_div(axis.extent, period)), Axis(phase, as_index(period))]
            step[axis.var] = whole.index * period + phase.index
            guard = all_of([guard, less(axis.var.index, axis.extent)])
        if not step:
            break
        result, inside = split, facts.over(split)
        values = {var: substitute_index(value, step) for var, value in values.items()} | step
        guard = simplify_cond(substitute_cond(guard, step), inside)
        indices = [simplify_index(substitute_index(index, step), inside) for index in indices]
    return result, values, guard
