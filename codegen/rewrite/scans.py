"""Fold an elementwise consumer into the scan before it, which then stores only what that makes of its states.

h = scan(...);  out[t, i] = h[t, i] * gate[t, i]    never stores h;    out[i] = h[-1, i]    stores one step
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.dsl.conditions import TRUE, all_of, is_zero
from tilewright.dsl.editing import simplify_stage
from tilewright.dsl.expr import Array, can_fail, path_to, reductions, substitute
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.index import ONE, Index, Var
from tilewright.dsl.stages import Gather, Graph, Scan, Stage


def fold_into_scans(graph: Graph) -> Graph:
    stages: dict[Array, Stage] = {}
    for stage in graph.stages:
        scans = [scan for array in stage.producers if isinstance(scan := stages.get(array), Scan)]
        for scan in scans:
            is_free = len(scan.arrays) == len(graph.consumers[scan.array]) == 1 and not graph.is_kept(scan)
            if is_free and isinstance(stage, Gather) and (folded := _folded(scan, stage)):
                del stages[scan.array]
                stage = simplify_stage(folded, graph.facts)
        stages[stage.array] = stage
    return graph.with_stages(stages.values())


def _folded(scan: Scan, consumer: Gather) -> Scan | None:
    """None unless each point of the consumer reads one element, in the scan's own order or at one of its steps."""
    (read, *others), point = [x for x in consumer.reads if x.array is scan.array], list(consumer.axes)
    if others or read.static is None or reductions(*consumer.expressions) or can_fail(*scan.epilogue):
        return None
    values: dict[Var, Index] = {}
    stored = scan.stored
    for index, position, extent in zip(read.static, scan.at, scan.array.shape, strict=True):
        assert isinstance(position, Index)
        if point and point[0].extent is extent and (index is point[0].var.index or extent is ONE):
            values[point.pop(0).var] = position
        elif all(var.is_size for var in index.variables) and scan.step.variables <= position.variables:
            if path_to(read, *consumer.expressions) is not TRUE:  # there may be no such step
                return None
            stored = all_of([stored, is_zero(position - index)])
        elif extent is not ONE:
            return None
    if point:
        return None
    element = substitute(read, values)
    epilogue = [swap(substitute(value, values), {element: scan.epilogue[0]}) for value in consumer.epilogue]
    at = tuple(substitute(position, values) for position in consumer.at)
    return replace(scan, arrays=consumer.arrays, at=at, epilogue=tuple(epilogue), stored=stored)
