"""Evaluate, once and when compiling, the stages that depend on constants alone."""

from __future__ import annotations

from tilewright.dsl.analysis import has_fixed_sizes
from tilewright.dsl.editing import redirect
from tilewright.dsl.expr import Array
from tilewright.dsl.index import product
from tilewright.dsl.reference import evaluate_stages
from tilewright.dsl.stages import Graph, Stage
from tilewright.dsl.tensors import Constant

# A constant that is broadcast or padded far beyond its sources is cheaper to recompute than to store.
_GROWTH, _ALWAYS_SMALL = 8, 4096


def fold_constants(graph: Graph) -> Graph:
    known: list[Stage] = []
    arrays: set[Array] = set()
    for stage in graph.stages:
        sources = stage.producers
        if graph.is_kept(stage) or not all(isinstance(source, Constant) or source in arrays for source in sources):
            continue
        room = max([_ALWAYS_SMALL, *[_GROWTH * product(source.shape).offset for source in sources]])
        if has_fixed_sizes(stage) and product(stage.array.shape).offset <= room:
            known.append(stage)
            arrays.update(stage.arrays)
    left = [stage for stage in graph.stages if stage.array not in arrays]
    needed = list(dict.fromkeys(array for stage in left for array in stage.producers if array in arrays))
    values = evaluate_stages(known, needed) if needed else []
    folded: dict[Array, Array] = {
        array: Constant(array.name, array.shape, array.dtype, data) for array, data in zip(needed, values, strict=True)
    }
    return graph.with_stages(redirect(stage, folded) for stage in left)
