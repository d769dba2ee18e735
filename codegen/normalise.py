"""From a traced op to a graph of stages. This depends on neither the target nor the schedule."""

from __future__ import annotations

from dataclasses import replace

from tilewright.dsl.analysis import Analysis
from tilewright.dsl.conditions import all_of
from tilewright.dsl.editing import simplify_stage
from tilewright.dsl.expr import Array
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Index, product
from tilewright.dsl.inversion import invert
from tilewright.dsl.limits import MOST_ROUNDINGS
from tilewright.dsl.names import Names
from tilewright.dsl.reducers import compensated, float_sums
from tilewright.dsl.stages import Graph, Precision, Scatter, Stage, stages_as_written
from tilewright.dsl.tensors import Program, topological


def normalise(program: Program, precision: Precision = "exact") -> Graph:
    facts = Facts().assume(all_of(requirement.cond for requirement in program.requirements))
    declared = tuple(topological(program.outputs))
    names = Names(array.name for array in declared)
    stages: list[Stage] = []
    for stage in stages_as_written(program.outputs):
        if isinstance(stage, Scatter):
            stage = invert(stage, facts) or _with_accurate_sums(stage, names)
        stages.append(simplify_stage(stage, facts))
    return Graph(program.inputs, program.outputs, tuple(stages), facts, precision, declared)


def _with_accurate_sums(stage: Scatter, names: Names) -> Scatter:
    """The terms of one element come in no blocks, so where they may be many, a second array keeps what they lost.

    Targets that are loaded go without: that would double the traffic of every histogram and embedding gradient.
    """
    apart = Analysis(stage).independent
    meeting = product(extent for var, extent in stage.axes if var not in apart).constant
    is_short = meeting is not None and meeting <= MOST_ROUNDINGS
    if is_short or not float_sums(stage.reducer) or not all(isinstance(position, Index) for position in stage.at):
        return stage
    reducer = compensated(stage.reducer)
    arrays = stage.array, Array(names.fresh(f"{stage.name}_excess"), stage.array.shape, stage.array.dtype)
    fill = replace(stage.fill, arrays=arrays, epilogue=(*stage.fill.epilogue, reducer.init[1]))
    return replace(stage, arrays=arrays, reducer=reducer, fill=fill)
