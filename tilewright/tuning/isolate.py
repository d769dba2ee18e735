"""Cutting one stage out of a large op, so that a trial compiles and times only that."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilewright.codegen.normalise.rewrite import redirect
from tilewright.dsl.conditions import FALSE, TRUE
from tilewright.dsl.expr import Array, const, select
from tilewright.dsl.spec import Spec
from tilewright.dsl.stages import Graph, Stage
from tilewright.dsl.tensors import Compute, Input, Program, Scatter


def isolate(graph: Graph, root: str, roots: Collection[str]) -> Graph:
    """`root` and the stages that it computes inside its loops, with the other `roots` as inputs.

    The cut is made after normalising, so that layouts and fusions are those of the whole op.
    """
    last = next(stage for stage in graph.stages if stage.name == root)
    needed = {last.array}
    stages: list[Stage] = []
    for stage in reversed(graph.stages):
        if stage is last or stage.array in needed and stage.name not in roots:
            needed.update(stage.producers)
            stages.insert(0, stage)
    outside = [stage.array for stage in graph.stages if stage.array in needed and stage not in stages]
    fed: dict[Array, Input] = {array: Input(array.name, array.shape, array.dtype) for array in outside}
    inputs = *(array for array in graph.inputs if array in needed), *fed.values()
    return replace(graph, inputs=inputs, outputs=(last.array,), stages=tuple(redirect(each, fed) for each in stages))


def _definition(stage: Stage) -> Array:
    name, shape, dtype = stage.name, stage.array.shape, stage.array.dtype
    if not stage.combine and stage.domain is TRUE and stage.at == tuple(axis.var.index for axis in stage.axes):
        return Compute(name, shape, dtype, stage.axes, stage.body)
    where, init = select(stage.domain, stage.where, FALSE), stage.init if stage.combine else const(0, dtype)
    return Scatter(name, shape, dtype, stage.axes, stage.at, stage.body, where, stage.combine or "last", init)


def as_program(part: Graph, whole: Program) -> Program:
    """What the reference evaluates for a part of `whole`."""
    defined: dict[Array, Array] = {}
    for stage in part.stages:
        defined[stage.array] = _definition(redirect(stage, defined))
    return replace(
        whole,
        inputs=part.inputs,
        outputs=tuple(defined[array] for array in part.outputs),
        input_specs=tuple(Spec(array.shape, array.dtype) for array in part.inputs),
        output_specs=tuple(Spec(array.shape, array.dtype) for array in part.outputs),
        returns_tuple=False,
    )
