"""From a traced op to a graph of stages. This depends on neither the target nor the schedule."""

from __future__ import annotations

from dataclasses import replace

from tilewright.codegen.in_place import copied_input, may_leave_most, reading_first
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
        parts = _as_it_runs(stage, program, facts, names) if isinstance(stage, Scatter) else [stage]
        stages += [simplify_stage(part, facts) for part in parts]
    return Graph(program.inputs, program.outputs, tuple(stages), facts, precision, declared)


def _as_it_runs(stage: Scatter, program: Program, facts: Facts, names: Names) -> list[Stage]:
    """A gather visits every element, which an update in place must not."""
    source = copied_input(stage, program.outputs)
    stays = source and may_leave_most(stage, facts)
    if not stays and (gather := invert(stage, facts)):
        return [gather]
    if source is None:
        return [_with_accurate_sums(stage, names)]
    if _has_long_sums(stage):
        return [invert(stage, facts) or _with_accurate_sums(stage, names)]
    return reading_first(stage, source, names)


def _has_long_sums(stage: Scatter) -> bool:
    """Loaded targets are exempt: a second array would double the traffic of every histogram and embedding gradient."""
    apart = Analysis(stage).independent
    meeting = product(extent for var, extent in stage.axes if var not in apart).constant
    is_short = meeting is not None and meeting <= MOST_ROUNDINGS
    return not is_short and bool(float_sums(stage.reducer)) and all(isinstance(each, Index) for each in stage.at)


def _with_accurate_sums(stage: Scatter, names: Names) -> Scatter:
    """The terms of one element come in no blocks, so where they may be many, a second array keeps what they lost."""
    if not _has_long_sums(stage):
        return stage
    reducer = compensated(stage.reducer)
    arrays = stage.array, Array(names.fresh(f"{stage.name}_excess"), stage.array.shape, stage.array.dtype)
    fill = replace(stage.fill, arrays=arrays, epilogue=(*stage.fill.epilogue, reducer.init[1]))
    return replace(stage, arrays=arrays, reducer=reducer, fill=fill)
