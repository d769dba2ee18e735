"""Cutting one stage out of a large op, so that a trial compiles and times only that."""

from __future__ import annotations

import dataclasses

from tilewright.codegen.normalise.layouts import choose_layouts
from tilewright.compiler import graph_of
from tilewright.dsl.expr import Array, Read, transform
from tilewright.dsl.nodes import Expr
from tilewright.dsl.spec import Spec
from tilewright.dsl.tensors import Compute, Input, Program, Scatter, topological
from tilewright.tuning.problem import Problem


def _declared(program: Program, stage: str) -> Array:
    """The tensor called `stage` or, if the compiler derived that stage, the one that it helps to compute."""
    arrays = {array.name: array for array in topological(program.outputs)}
    if stage not in arrays:
        graph = graph_of(program, {})
        derived = next(each for each in graph.stages if each.name == stage)
        while derived.name not in arrays:
            derived = graph.consumers[derived.array][0]
        stage = derived.name
    return arrays[stage]


def isolate(problem: Problem, stage: str) -> Program:
    """An op that computes `stage` and takes the other root stages as inputs. Every name stays as it is."""
    result = _declared(choose_layouts(problem.program, {})[0], stage)
    copies: dict[Array, Array] = {}

    def redirect(node: Expr) -> Expr:
        return Read(copies[node.array], node.indices) if isinstance(node, Read) else node

    def copied(expression: Expr) -> Expr:
        return transform(expression, redirect)

    for array in topological([result]):
        if array is not result and array.name in problem.roots:
            copies[array] = Input(array.name, array.shape, array.dtype)
        elif isinstance(array, Compute):
            copies[array] = dataclasses.replace(array, body=copied(array.body))
        elif isinstance(array, Scatter):
            value, where, init, *at = map(copied, (array.value, array.where, array.init, *array.at))
            copies[array] = dataclasses.replace(array, value=value, where=where, init=init, at=tuple(at))
        else:
            copies[array] = array
    inputs = tuple(array for array in topological([copies[result]]) if isinstance(array, Input))
    return dataclasses.replace(
        problem.program,
        inputs=inputs,
        outputs=(copies[result],),
        input_specs=tuple(Spec(array.shape, array.dtype) for array in inputs),
        output_specs=(Spec(result.shape, result.dtype),),
        returns_tuple=False,
    )
