"""What the profiler needs to know of each step: which stages it computes, and how much work that is."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from tilewright.codegen.nest import Nest, arrays_in
from tilewright.dsl.expr import OPEN, Array, Axis, Cast, Read, Select, outermost_reductions, reductions, walk
from tilewright.dsl.index import ONE, ZERO, Index, minimum, product
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Graph, Scatter, Stage
from tilewright.dsl.tensors import Constant, Input, producers
from tilewright.dsl.work import operations
from tilewright.runtime.artifact import StepNote
from tilewright.schedules.plan.arrays import Local
from tilewright.schedules.plan.plans import Plan


def describe_steps(graph: Graph, plans: Sequence[Plan], nests: Sequence[Nest]) -> tuple[StepNote, ...]:
    declared = {array.name: array for array in graph.declared if not isinstance(array, Input | Constant)}
    whole = {array for plan in plans for array in plan.stage.arrays}
    stored = {array.name for array in whole}
    stored |= {array.name for array in graph.consumers if isinstance(array, Constant)}  # some were stages
    notes: list[StepNote] = []
    for plan, nest in zip(plans[::-1], nests[::-1], strict=True):
        name, inside = plan.stage.name, list(_plans_in(plan))
        # The compiler mostly names a stage after the one that it is made from; if not, it serves the next.
        named = (name[:length] for length in range(len(name), 0, -1) if name[:length] in declared)
        origin = next(named, notes[-1].origin if notes else name)
        fused = _fused([array.name for each in inside for array in each.stage.arrays], declared, stored)
        stages = [stage for each in inside if (stage := _before_planning(each, graph))]
        arrays = [array for array in arrays_in(nest) if array in whole or not isinstance(array, Local)]
        notes.append(StepNote(name, origin, fused, _operations(stages), _traffic(arrays, stages)))
    return tuple(notes[::-1])


def _plans_in(plan: Plan) -> Iterator[Plan]:
    yield plan
    for each in plan.attached:
        yield from _plans_in(each)


def _before_planning(plan: Plan, graph: Graph) -> Stage | None:
    """So that padding, and what a schedule computes twice, do not count as work. None for the copy of an operand."""
    stage = graph.stage_of.get(plan.stage.array)
    return stage.fill if isinstance(stage, Scatter) and not isinstance(plan.stage, Scatter) else stage


def _fused(names: Sequence[str], declared: Mapping[str, Array], stored: Collection[str]) -> tuple[str, ...]:
    """The stages of the op among `names`, and those that they need but that no step stores; not the first itself."""
    found = list(dict.fromkeys(name for name in names if name in declared))
    seen = set(found)
    for name in found:
        for array in producers(declared[name]):
            if array.name in declared and array.name not in stored and array.name not in seen:
                seen.add(array.name)
                found.append(array.name)
    return tuple(name for name in reversed(found) if name != names[0])


def _is_countable(stage: Stage) -> bool:
    axes = [*stage.axes, *stage.reduce_axes, *stage.nested_axes]
    return all(extent is not OPEN and all(var.is_size for var in extent.variables) for _, extent in axes)


def _points(axes: Iterable[Axis]) -> Index:
    return product(axis.extent for axis in axes)


def _arithmetic(*roots: Expr) -> int:
    return operations(*roots) - sum(isinstance(node, Cast | Select | Read) for node in walk(*roots))


def _at_a_point(*roots: Expr) -> Index:
    count = ZERO + _arithmetic(*roots)
    for node in outermost_reductions(*roots):
        count += _points(node.axes) * (_at_a_point(*node.terms) + len(node.terms)) - _arithmetic(*node.terms)
    return count


def _operations(stages: Sequence[Stage]) -> Index | None:
    if not all(map(_is_countable, stages)):
        return None
    return sum((_points(stage.axes) * _at_a_point(*stage.expressions) for stage in stages), ZERO)


def _traffic(arrays: Sequence[Array], stages: Sequence[Stage]) -> Index:
    """Each array once; but of one that is accessed at loaded indices or by a scatter, no more than is accessed."""
    total = ZERO
    for array in arrays:
        size = product(array.shape)
        users = [stage for stage in stages if array in stage.arrays or array in stage.producers]
        if len(users) == 1 and _is_countable(users[0]) and (accesses := _sparse_accesses(array, users[0])) is not None:
            size = minimum(size, _points(users[0].axes) * accesses)
        total += size * array.dtype.itemsize
    return total


def _sparse_accesses(array: Array, stage: Stage) -> Index | None:
    """At each point of `stage`."""
    if array in stage.arrays:
        return ONE if isinstance(stage, Scatter) else None
    found = [read for read in stage.reads if read.array is array]
    if not found or any(read.static is not None for read in found):
        return None
    return _points(axis for node in reductions(*stage.expressions) for axis in node.axes) * len(found)
