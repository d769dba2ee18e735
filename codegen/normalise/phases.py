"""The stride-phase split, which removes division and modulo from inner loops.

An axis `y` that is divided by `s` becomes `s * y + y_phase`. A reduction that counts a tap `t` only where
`(y - t) % s == 0` then visits just those taps: `t` becomes `s * t + first`, with `first` fixed by the phase.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilewright.codegen.normalise.rewrite import simplify_stage, substitute_axes, substitute_reduction, with_reduction
from tilewright.dsl.conditions import TRUE, IsZero, all_of, comparisons, conjuncts, is_zero, less
from tilewright.dsl.expr import Axis, Reduce, call, split_condition, substitute_cond, walk
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Cond, Div, Index, Mod, Var, as_index, ceil_div, fresh_var, substitute_index
from tilewright.dsl.names import is_phase_name, phase_name
from tilewright.dsl.nodes import Expr
from tilewright.dsl.simplify import simplify_cond, simplify_index
from tilewright.dsl.stages import Stage

# A longer period is split off only where it divides the axis: otherwise the overhang would cost more than it saves.
_SHORT_PERIOD = 16


def indices_in(*roots: Expr) -> list[Index]:
    found: list[Index] = []
    for node in walk(*roots):
        found += [node] if isinstance(node, Index) else []
        found += [part.index for part in comparisons(node)] if isinstance(node, Cond) else []
    return found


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
            if period is None or period == axis.extent.constant and is_phase_name(axis.var.name):
                split.append(axis)
                continue
            whole, phase = fresh_var(axis.var.name), fresh_var(phase_name(axis.var.name))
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


def split_phases(stage: Stage, facts: Facts) -> Stage:
    if stage.combine:
        return stage
    axes, values, guard = split_periodic(stage.axes, indices_in(stage.body), facts)
    if values:
        stage = simplify_stage(replace(substitute_axes(stage, axes, values), domain=guard), facts)
    while stage.reduction and (solved := _solve_tap(stage.reduction)):
        stage = simplify_stage(with_reduction(stage, solved), facts)
    if stage.reduction:
        axes, values, _ = split_periodic(
            stage.reduction.axes, indices_in(stage.reduction), facts.over(stage.axes), True
        )
        if values:
            stage = simplify_stage(with_reduction(stage, substitute_reduction(stage.reduction, axes, values)), facts)
    return stage


def _solve_tap(reduction: Reduce) -> Reduce | None:
    """Use one condition (step * t + rest) % stride == 0 to skip the values of `t` that fail it."""
    static, data = split_condition(reduction.where)
    for cond in conjuncts(static):
        if not isinstance(cond, IsZero) or len(cond.index.terms) != 1:
            continue
        mod = cond.index.terms[0][0]
        if not isinstance(mod, Mod) or mod.right.terms or not 0 <= -cond.index.offset < mod.right.offset:
            continue
        involved = [axis for axis in reduction.axes if axis.var in mod.variables]
        step = mod.left.stride(involved[-1].var) if involved else None
        if not step:
            continue
        (tap, extent), stride = involved[-1], mod.right.offset
        rest = mod.left - tap.index * step + cond.index.offset
        common = math.gcd(step, stride)
        period = stride // common
        inverse = pow(step // common, -1, period)
        first = rest // common * (period - inverse) % period
        taken = Axis(fresh_var(tap.name), ceil_div(extent, period))
        others = [other for other in conjuncts(static) if other is not cond]
        where = call("and", all_of([*others, is_zero(rest % common), less(tap.index, extent)]), data)
        return substitute_reduction(
            Reduce(reduction.kind, reduction.axes, reduction.term, where, reduction.init, reduction.label),
            [taken if axis.var is tap else axis for axis in reduction.axes],
            {tap: taken.var.index * period + first},
        )
    return None
