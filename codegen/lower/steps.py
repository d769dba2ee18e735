"""From the nests of a graph to one module. Equal nests are lowered once, and their steps share the code."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.codegen import ir
from tilewright.codegen.gpu.together import meets
from tilewright.codegen.gpu.widen import widen_accesses
from tilewright.codegen.in_place import find_in_place
from tilewright.codegen.lower.checks import Failure
from tilewright.codegen.lower.indices import Speller
from tilewright.codegen.lower.reach import Reach
from tilewright.codegen.lower.storage import Memory
from tilewright.codegen.lower.vectorise import Vectoriser
from tilewright.codegen.nest import Nest, arrays_in, guarded
from tilewright.dsl.conditions import all_of, non_negative
from tilewright.dsl.errors import blame
from tilewright.dsl.expr import Array
from tilewright.dsl.index import ZERO, Atom, Index, Var, product
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Graph, Scatter
from tilewright.dsl.tensors import Constant, Input
from tilewright.runtime.artifact import Signature
from tilewright.runtime.capabilities import Capabilities
from tilewright.schedules.plan.arrays import Local, Packed, Swizzled
from tilewright.schedules.plan.plans import Plan


@dataclass(frozen=True)
class Lowered:
    module: ir.Module
    constants: tuple[Constant, ...]
    failures: tuple[Failure, ...]


def lower_nests(
    graph: Graph, signature: Signature, plans: Sequence[Plan], nests: Sequence[Nest], can: Capabilities
) -> Lowered:
    arrays = [arrays_in(nest) for nest in nests]
    last_use = {array: position for position, used in enumerate(arrays) for array in used}
    memory, speller = Memory(graph, can), Speller(can.narrow_indices)
    sizes = tuple((var, speller.define(var)) for var in signature.sizes)
    strides = tuple(map(speller.define, memory.stride_vars))
    vectoriser = Vectoriser(memory, speller, can)
    whole = {array for plan in plans for array in plan.stage.arrays}
    reach = Reach() if can.narrow_indices and sizes else None

    def lower(plan: Plan, nest: Nest) -> ir.Step:
        with blame(plan.stage.name):
            step = vectoriser.step(plan.stage.name, nest, graph.facts, _launch(plan) if can.work_groups else None)
        return widen_accesses(step, isinstance(plan.stage, Scatter)) if can.work_groups else step

    def versions(plan: Plan, nest: Nest) -> list[ir.Step]:
        """The step for any sizes and, with `reach`, the one for sizes that allow 32-bit indices."""
        wide = lower(plan, nest)
        if reach is None:
            return [wide]
        speller.reach, before = reach, reach.admitted
        narrow = lower(plan, nest)
        speller.reach = None
        return [wide, narrow if reach.admitted > before else wide]

    models: dict[object, tuple[list[ir.Step], list[Array]]] = {}
    steps: list[list[ir.Step]] = []
    for position, (plan, nest, used) in enumerate(zip(plans, nests, arrays, strict=True)):
        nest = _unless_empty(plan, nest) if can.work_groups else nest
        key = shape_of((used, nest, _launch(plan) if can.work_groups else None), graph)
        if key not in models:
            models[key] = versions(plan, nest), used
        lowered, theirs = models[key]
        pairs = [memory.like(array, model) for array, model in zip(used, theirs, strict=True)]
        places = {(a.memory, a.position): b.position for a, b in filter(None, pairs)}
        steps.append([replace(step, name=plan.stage.name, positions=places) for step in lowered])
        memory.end_step({array for array in whole if last_use.get(array, 0) > position})
    settled, slots = memory.finish()

    def placed(version: int) -> tuple[ir.Step, ...]:
        chosen = [each[version] for each in steps]
        return tuple(replace(x, positions={k: settled.get(at, at) for k, at in x.positions.items()}) for x in chosen)

    module = ir.Module(
        signature.name,
        placed(0),
        sizes,
        strides,
        ZERO if can.work_groups else sum(slots, ZERO),
        memory.worker_bytes,
        slots if can.work_groups else (),
        len(graph.inputs) + len(graph.outputs),
        len(memory.constants),
        find_in_place(graph, [plan.stage for plan in plans], arrays),
        *((placed(1), reach.bounds) if reach and reach.admitted else ((), ())),
    )
    return Lowered(module, tuple(memory.constants), tuple(vectoriser.failures))


def _unless_empty(plan: Plan, nest: Nest) -> Nest:
    """Each work-item divides by symbolic extents to find its point. That takes less once they are known positive."""
    return nest if meets(nest) else guarded(all_of(non_negative(x - 1) for x in plan.loops.fused_extents), nest)


def _launch(plan: Plan) -> tuple[Index, int]:
    groups, items = (product(x.extent for x in plan.loops.order if x.kind == kind) for kind in ("group", "item"))
    return groups, max(items.offset, 1)


def shape_of(thing: Any, graph: Graph) -> object:
    """A key that is equal for nests that differ only in their names, and in which arrays of each kind they use."""
    return _Shape(graph).of(thing)


class _Shape:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._numbers: dict[object, int] = {}

    def of(self, thing: Any) -> object:
        if isinstance(thing, tuple | list):
            return tuple(map(self.of, thing))
        if isinstance(thing, Array | Expr | Atom):
            if thing in self._numbers:
                return "again", self._numbers[thing]
            self._numbers[thing] = len(self._numbers)
        if isinstance(thing, Array):
            return self._array(thing)
        if isinstance(thing, Var):
            return ("size", thing.name) if thing.is_size else "counter"
        if dataclasses.is_dataclass(thing):
            return type(thing), *[self.of(getattr(thing, each.name)) for each in dataclasses.fields(thing)]
        return thing

    def _array(self, array: Array) -> object:
        is_result = array in self._graph.outputs
        if not self._graph.dense and (is_result or isinstance(array, Input)):
            return array  # its strides are its own
        layout = (array.data.shape, self.of(array.strides)) if isinstance(array, Packed) else None
        kind = type(array) if isinstance(array, Input | Constant | Local) else None
        covers = isinstance(array, Local) and array.covers_loops
        return (
            kind,
            is_result,
            self.of(array.shape),
            array.dtype,
            layout,
            covers,
            isinstance(array, Swizzled) and array.row_bytes,
        )
