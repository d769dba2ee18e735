"""The `split_reduction` directive: one stage reduces parts of an axis side by side, and another combines the parts."""

from __future__ import annotations

from dataclasses import replace

from tilewright.codegen.lower.plan import blame
from tilewright.codegen.normalise.reductions import restrict
from tilewright.codegen.normalise.rewrite import name_axes, simplify_stage, substitute_reduction, with_reduction
from tilewright.dsl.conditions import TRUE, all_of, less
from tilewright.dsl.errors import ScheduleError, suggest
from tilewright.dsl.expr import Array, Axis, Read, Reduce, fresh_axes, identity
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import ZERO, as_index, ceil_div, fresh_var
from tilewright.dsl.stages import Graph, Stage
from tilewright.schedules.directives import SplitReduction, StageDirectives


def split_reductions(graph: Graph, directives: StageDirectives) -> Graph:
    stages: list[Stage] = []
    for stage in graph.stages:
        for position, directive in enumerate(directives.get(stage.name, ())):
            if isinstance(directive, SplitReduction):
                with blame(stage.name, directive):
                    if position:
                        raise ScheduleError(
                            "split_reduction changes the stage's axes, so it must be its first directive"
                        )
                    if any(other.name == f"{stage.name}_partial" for other in graph.stages):
                        raise ScheduleError(f"the op already has a stage named {stage.name}_partial: rename that one")
                    partial, stage = split_reduction(stage, directive, graph.facts)
                stages.append(partial)
        stages.append(stage)
    return replace(graph, stages=tuple(stages)) if len(stages) > len(graph.stages) else graph


def split_reduction(stage: Stage, directive: SplitReduction, facts: Facts) -> tuple[Stage, Stage]:
    reduction, names = stage.reduction, {axis.var.name: axis for axis in stage.reduce_axes}
    if reduction is None or directive.axis not in names:
        raise ScheduleError(f"there is no reduction axis {directive.axis!r}. {suggest(directive.axis, names)}")
    if reduction.is_ordered:
        raise ScheduleError("the result of this reduction depends on the order of its terms, so it cannot be split")
    if not 1 <= directive.parts <= 2**20:
        raise ScheduleError(f"a reduction is split into 1 to 2**20 parts, not {directive.parts}")
    whole = names[directive.axis]
    part, total = (Axis(fresh_var(f"{directive.axis}_part"), as_index(directive.parts)) for _ in range(2))
    inner = Axis(fresh_var(directive.axis), ceil_div(whole.extent, directive.parts))
    own, values = fresh_axes(stage.axes)
    values[whole.var] = part.var.index * inner.extent + inner.var.index
    counted = restrict(reduction, all_of([less(whole.var.index, whole.extent), stage.domain]))
    counted = substitute_reduction(counted, [inner if axis is whole else axis for axis in reduction.axes], values)
    piece = Reduce(counted.kind, counted.axes, counted.term, counted.where, identity(counted.kind, counted.dtype), ZERO)
    axes = (part, *own)
    array = Array(f"{stage.name}_partial", tuple(axis.extent for axis in axes), reduction.dtype)
    partial = Stage(array, axes, tuple(axis.var.index for axis in axes), piece, reduction=piece)
    term = Read(array, tuple(axis.var.index for axis in (total, *stage.axes)))
    combined = with_reduction(stage, Reduce(reduction.kind, (total,), term, TRUE, reduction.init, ZERO))
    return name_axes(simplify_stage(partial, facts)), name_axes(combined)
