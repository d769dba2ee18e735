"""The stride-phase split, which removes division and modulo from inner loops.

An axis `y` that is divided by `s` becomes `s * y + y_phase`. A reduction that counts a tap `t` only where
`(y - t) % s == 0` then visits just those taps: `t` becomes `s * t + first`, with `first` fixed by the phase.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.dsl.analysis import indices_in
from tilewright.dsl.conditions import IsZero, all_of, conjuncts, is_zero, less
from tilewright.dsl.editing import simplify_stage, substitute_axes, substitute_reduction
from tilewright.dsl.expr import Axis, Reduce, call, split_condition
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Mod, ceil_div, fresh_var
from tilewright.dsl.phases import split_periodic
from tilewright.dsl.stages import Gather, Graph


def split_phases(graph: Graph) -> Graph:
    return graph.with_gathers(_split)


def _split(stage: Gather, facts: Facts) -> Gather:
    axes, values, guard = split_periodic(stage.axes, indices_in(*stage.expressions), facts)
    if values:
        stage = simplify_stage(replace(substitute_axes(stage, axes, values), domain=guard), facts)
    while stage.reduction and (solved := _solve_tap(stage.reduction)):
        stage = simplify_stage(replace(stage, reduction=solved), facts)
    if stage.reduction:
        axes, values, _ = split_periodic(
            stage.reduction.axes, indices_in(stage.reduction), facts.over(stage.axes), True
        )
        if values:
            stage = simplify_stage(replace(stage, reduction=substitute_reduction(stage.reduction, axes, values)), facts)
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
            reduction.having(where=where),
            [taken if axis.var is tap else axis for axis in reduction.axes],
            {tap: taken.var.index * period + first},
        )
    return None
