"""The `split_reduction` directive: one stage reduces parts of an axis side by side, and another combines the parts."""

from __future__ import annotations

from dataclasses import replace

from tilewright.dsl.conditions import TRUE, all_of, less
from tilewright.dsl.editing import name_axes, simplify_stage, substitute_reduction
from tilewright.dsl.errors import ScheduleError, blame, suggest
from tilewright.dsl.expr import Array, Axis, Read, Reduce, fresh_axes
from tilewright.dsl.index import as_index, ceil_div, fresh_var
from tilewright.dsl.names import Names
from tilewright.dsl.reducers import merging, restrict
from tilewright.dsl.stages import Gather, Graph, Stage, positions, totals_of
from tilewright.schedules.directives import SplitReduction, StageDirectives


def split_reductions(graph: Graph, directives: StageDirectives) -> Graph:
    stages: list[Stage] = []
    for stage in graph.stages:
        for position, directive in enumerate(directives.get(stage.name, ())):
            if isinstance(directive, SplitReduction):
                with blame(stage.name, directive.where):
                    if position:
                        raise ScheduleError(
                            "split_reduction changes the stage's axes, so it must be its first directive"
                        )
                    partial, stage = split_reduction(stage, directive, graph)
                stages.append(partial)
        stages.append(stage)
    return graph.with_stages(stages) if len(stages) > len(graph.stages) else graph


def split_reduction(stage: Stage, directive: SplitReduction, graph: Graph) -> tuple[Gather, Gather]:
    """The stage that computes the parts, whose first axis counts them; and the one that joins them."""
    taken = Names(array.name for array in graph.stage_of)
    if f"{stage.name}_partial" in taken:
        raise ScheduleError(f"the op already has a stage named {stage.name}_partial: rename that one")
    reduction, names = stage.reduction, {axis.var.name: axis for axis in stage.reduce_axes}
    if not isinstance(stage, Gather) or reduction is None or directive.axis not in names:
        raise ScheduleError(f"there is no reduction axis {directive.axis!r}. {suggest(directive.axis, names)}")
    if reduction.reducer.is_ordered:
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
    piece, axes = counted.having(init=reduction.reducer.init), (part, *own)
    shape = tuple(axis.extent for axis in axes)
    arrays = tuple(Array(taken.fresh(f"{stage.name}_partial"), shape, value.dtype) for value in piece.init)
    partial = Gather(arrays, axes, positions(axes), totals_of(piece), reduction=piece)
    terms = *[Read(array, positions([total, *stage.axes])) for array in arrays], *reduction.parameters
    joined = replace(stage, reduction=Reduce(merging(reduction.reducer), (total,), terms, TRUE, reduction.init))
    return name_axes(simplify_stage(partial, graph.facts)), name_axes(joined)
