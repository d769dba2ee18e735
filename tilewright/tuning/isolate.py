"""Cutting one stage out of a large op, so that a trial compiles and times only that."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilewright.dsl.editing import redirect
from tilewright.dsl.expr import Array
from tilewright.dsl.spec import Spec
from tilewright.dsl.stages import Graph, Scatter, Stage
from tilewright.dsl.tensors import Input, Program


def isolate(graph: Graph, root: str, roots: Collection[str]) -> Graph:
    """`root` and the stages that it computes inside its loops, with the other `roots` as inputs.

    The cut is made after normalising, so that layouts and fusions are those of the whole op.
    """
    last = next(stage for stage in graph.stages if stage.name == root)
    needed = set(last.arrays)
    stages: list[Stage] = []
    for stage in reversed(graph.stages):
        if stage is last or not needed.isdisjoint(stage.arrays) and stage.name not in roots:
            needed.update(stage.producers)
            stages.insert(0, stage)
    outside = [array for array, stage in graph.stage_of.items() if array in needed and stage not in stages]
    fed: dict[Array, Input] = {array: Input(array.name, array.shape, array.dtype) for array in outside}
    inputs = *(array for array in graph.inputs if array in needed), *fed.values()
    outputs = (last.array,) if isinstance(last, Scatter) else last.arrays
    return replace(graph, inputs=inputs, outputs=outputs, stages=tuple(redirect(each, fed) for each in stages))


def interface_of(part: Graph, whole: Program) -> Program:
    """`whole` with the inputs and results of a part of it. What lies between those is for the part's stages to say."""
    return replace(
        whole,
        inputs=part.inputs,
        outputs=part.outputs,
        input_specs=tuple(Spec(array.shape, array.dtype) for array in part.inputs),
        output_specs=tuple(Spec(array.shape, array.dtype) for array in part.outputs),
        returns_tuple=len(part.outputs) > 1,
    )
