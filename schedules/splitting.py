"""The `split_reduction` directive: one stage reduces parts of an axis side by side, and another combines the parts."""

from __future__ import annotations

from dataclasses import replace

from tilewright.dsl.analysis import Analysis
from tilewright.dsl.conditions import TRUE, all_of, is_zero, less
from tilewright.dsl.editing import name_axes, simplify_stage, substitute_axes, substitute_reduction, swap_reads
from tilewright.dsl.errors import ScheduleError, blame, suggest
from tilewright.dsl.expr import OPEN, Array, Axis, Read, Reduce, can_fail, fresh_axes, select, substitute
from tilewright.dsl.index import as_index, ceil_div, fresh_var
from tilewright.dsl.names import Names
from tilewright.dsl.reducers import combine, merging, reduce_with, restrict
from tilewright.dsl.stages import Gather, Graph, Scan, Scatter, Stage, plain_gather, positions, totals_of
from tilewright.dsl.tensors import Previous, State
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
                    before: list[Stage]
                    if isinstance(stage, Scan):
                        *before, stage = split_scan(stage, directive, graph)
                    elif isinstance(stage, Scatter):
                        *before, stage = split_scatter(stage, directive, graph)
                    else:
                        *before, stage = split_reduction(stage, directive, graph)
                stages += before
        stages.append(stage)
    return graph.with_stages(stages) if len(stages) > len(graph.stages) else graph


def _names_for_parts(stage: Stage, directive: SplitReduction, graph: Graph) -> Names:
    if not 1 <= directive.parts <= 2**20:
        raise ScheduleError(f"a reduction is split into 1 to 2**20 parts, not {directive.parts}")
    taken = Names(array.name for array in graph.stage_of)
    if f"{stage.name}_partial" in taken:
        raise ScheduleError(f"the op already has a stage named {stage.name}_partial: rename that one")
    return taken


def split_reduction(stage: Stage, directive: SplitReduction, graph: Graph) -> tuple[Gather, Gather]:
    """The stage that computes the parts, whose first axis counts them; and the one that joins them."""
    taken = _names_for_parts(stage, directive, graph)
    reduction, names = stage.reduction, {axis.var.name: axis for axis in stage.reduce_axes}
    if not isinstance(stage, Gather) or reduction is None or directive.axis not in names:
        raise ScheduleError(f"there is no reduction axis {directive.axis!r}. {suggest(directive.axis, names)}")
    if reduction.reducer.is_ordered:
        raise ScheduleError("the result of this reduction depends on the order of its terms, so it cannot be split")
    whole = names[directive.axis]
    if whole.extent is OPEN:
        raise ScheduleError(f"the extent of {directive.axis!r} depends on data, so it cannot be cut into equal parts")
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


def split_scatter(stage: Scatter, directive: SplitReduction, graph: Graph) -> tuple[Scatter, Gather]:
    """A scatter into one copy of the target for each part, which takes every so-manyth point; and their join."""
    taken, names = _names_for_parts(stage, directive, graph), {axis.var.name: axis for axis in stage.axes}
    if directive.axis not in names:
        raise ScheduleError(f"there is no axis {directive.axis!r}. {suggest(directive.axis, names)}")
    if stage.reducer.is_ordered or len(stage.arrays) > 1:
        raise ScheduleError("the result of this scatter depends on the order of its points, so it cannot be split")
    count, fill = as_index(directive.parts), stage.fill
    array = Array(taken.fresh(f"{stage.name}_partial"), (count, *stage.array.shape), stage.array.dtype)
    cells = [Axis(fresh_var(f"i{dim}"), extent) for dim, extent in enumerate(array.shape)]
    at = names[directive.axis].var.index % count, *stage.at
    partial = replace(stage, arrays=(array,), at=at, fill=plain_gather([array], cells, stage.reducer.init))
    part = Axis(fresh_var(f"{directive.axis}_part"), count)
    joined = Reduce(merging(stage.reducer), (part,), (Read(array, (part.var.index, *fill.at)),), TRUE, fill.values)
    return partial, name_axes(replace(fill, epilogue=totals_of(joined), reduction=joined))


def split_scan(stage: Scan, directive: SplitReduction, graph: Graph) -> tuple[Gather, Scan, Scan]:
    """The total of each part; the running total of those; and the scan within all parts at once, from there on."""
    taken, running = _names_for_parts(stage, directive, graph), Analysis(stage).running_total
    ((step, count),) = [axis for axis in stage.axes if axis.var.index is stage.step]
    if directive.axis != step.name:
        raise ScheduleError(f"a scan is split along its steps, {step.name!r}, and not along {directive.axis!r}")
    if running is None or can_fail(*stage.expressions):
        raise ScheduleError("only a running sum, maximum or minimum that checks nothing can be split")
    (reducer, term), (state,) = running, stage.states
    part = Axis(fresh_var(f"{step.name}_part"), as_index(directive.parts))
    within = Axis(step.fresh(), ceil_div(count, directive.parts))
    values = {step: part.var.index * within.extent + within.var.index}
    exists, others = less(values[step], count), [axis for axis in stage.axes if axis.var is not step]
    axes, dtype = (*others, part), state.previous.dtype
    shape, at = tuple(dict(axes).values()), positions(axes)
    totals, ends = (Array(taken.fresh(f"{stage.name}_{role}"), shape, dtype) for role in ("partial", "ends"))

    piece = reduce_with(reducer, [within], [substitute(term, values)], exists)
    partial = Gather((totals,), axes, at, totals_of(piece), reduction=piece)
    (joined,) = combine(reducer.step, [Read(state.previous, stage.cells)], [Read(totals, at)])
    across = replace(stage, arrays=(ends,), axes=axes, at=at, epilogue=(joined,), step=part.var.index, stored=TRUE)
    across = replace(across, states=(state._replace(next=joined),))

    previous = Previous("prev", shape, dtype)
    inside = substitute_axes(stage, (*axes, within), values)
    inside = swap_reads(inside, lambda read: Read(previous, at) if read.array is state.previous else read)
    start = select(is_zero(part.var.index), state.start, Read(ends, (*at[:-1], part.var.index - 1)))
    inside = replace(inside, step=within.var.index, cells=at, coupled=(False,) * len(at), domain=exists)
    inside = replace(inside, states=(State(previous, start, inside.states[0].next),))
    return name_axes(simplify_stage(partial, graph.facts)), name_axes(across), name_axes(inside)
