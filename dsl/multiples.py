"""Sizes that many equations together make multiples of a number, as the levels of a pyramid do."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.dsl.conditions import IsZero
from tilewright.dsl.index import Cond, Div, Mod, Var, evaluate_index

_FEWEST = 3  # equations on one size; the prover copes with fewer
_LONGEST_PERIOD = 4096


def find_multiples(conds: Sequence[Cond]) -> dict[Var, tuple[int, list[Cond]]]:
    """By size, a number, and the equations that hold exactly where the size is a multiple of it."""
    equations: dict[Var, list[IsZero]] = {}
    for cond in conds:
        if isinstance(cond, IsZero) and len(cond.variables) == 1 and all(map(_is_periodic, cond.index.atoms())):
            equations.setdefault(next(iter(cond.variables)), []).append(cond)
    found: dict[Var, tuple[int, list[Cond]]] = {}
    for size, own in equations.items():
        atoms = [atom for cond in own for atom in cond.index.atoms()]
        period = math.lcm(*[atom.right.offset for atom in atoms if isinstance(atom, Div | Mod)])
        if len(own) < _FEWEST or period > _LONGEST_PERIOD:
            continue
        # Each side gains the same in every period, so an equation that holds at both ends of one repeats for ever.
        solutions = [n for n in range(period + 1) if not any(evaluate_index(cond.index, {size: n}) for cond in own)]
        if solutions == [0, period]:
            found[size] = period, list(own)
    return found


def _is_periodic(atom: object) -> bool:
    if isinstance(atom, Div | Mod):
        return not atom.right.terms and isinstance(atom.left.atom, Var)
    return isinstance(atom, Var) and atom.is_size
