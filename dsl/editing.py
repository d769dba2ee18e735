"""Changes to a whole stage that several passes make. Each gives a new stage."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from tilewright.dsl.expr import Array, Axis, Read, Reduce, substitute, substitute_cond, transform
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Index, Var, substitute_index
from tilewright.dsl.names import Names
from tilewright.dsl.nodes import Expr
from tilewright.dsl.simplify import simplify, simplify_cond
from tilewright.dsl.stages import Covering, Gather, Scan, Scatter, Stage, totals_of
from tilewright.dsl.tensors import State

AnyStage = TypeVar("AnyStage", bound=Stage)


def map_expressions(stage: AnyStage, change: Callable[[Expr], Expr]) -> AnyStage:
    """Apply `change` to all that the stage evaluates at a point. Of a gather's own position it knows nothing."""
    if isinstance(stage, Scatter):
        terms, at = tuple(map(change, stage.terms)), tuple(map(change, stage.at))
        return replace(stage, terms=terms, where=change(stage.where), at=at)
    reduction = None if stage.reduction is None else change(stage.reduction)
    assert reduction is None or isinstance(reduction, Reduce)
    changed = replace(stage, epilogue=tuple(map(change, stage.epilogue)), reduction=reduction)
    if isinstance(changed, Scan):
        return replace(
            changed, states=tuple(State(x.previous, change(x.start), change(x.next)) for x in changed.states)
        )
    return changed


def with_reduction(stage: Covering, reduction: Reduce) -> Covering:
    """The stage, which has none yet, with loops for `reduction`."""
    totals = dict(zip(reduction.totals, totals_of(reduction), strict=True))
    return replace(swap_nodes(stage, totals), reduction=reduction)


def swap_nodes(stage: AnyStage, swaps: Mapping[Expr, Expr]) -> AnyStage:
    return map_expressions(stage, lambda root: swap(root, swaps))


def swap_reads(stage: AnyStage, change: Callable[[Read], Expr]) -> AnyStage:
    changed = map_expressions(stage, lambda root: transform(root, lambda n: change(n) if isinstance(n, Read) else n))
    return replace(changed, fill=swap_reads(changed.fill, change)) if isinstance(changed, Scatter) else changed


def redirect(stage: AnyStage, arrays: Mapping[Array, Array]) -> AnyStage:
    """The stage reading other arrays, at the same indices."""
    if arrays.keys().isdisjoint(stage.producers):
        return stage
    return swap_reads(stage, lambda read: Read(arrays.get(read.array, read.array), read.indices))


def inline(producer: Gather, consumer: AnyStage) -> AnyStage:
    """The consumer computing the producer's elements, wherever it reads one at indices that were not loaded."""

    def change(read: Read) -> Expr:
        if read.array not in producer.arrays or read.static is None:
            return read
        return substitute(producer.values[producer.arrays.index(read.array)], point_at(producer, read.static))

    return swap_reads(consumer, change)


def point_at(stage: Gather, indices: Iterable[Index]) -> dict[Var, Index]:
    """The point that computes the element at `indices`."""
    values: dict[Var, Index] = {}
    for position, index in zip(stage.at, indices, strict=True):
        assert isinstance(position, Index)
        for var, period in sorted(position.terms, key=lambda term: -term[1]):
            assert isinstance(var, Var)
            values[var], index = index // period, index % period
    return values


def substitute_axes(stage: AnyStage, axes: Iterable[Axis], values: Mapping[Var, Index]) -> AnyStage:
    """The stage over other axes; `values` gives the old ones in terms of the new."""
    changed = replace(map_expressions(stage, lambda expr: substitute(expr, values)), axes=tuple(axes))
    if isinstance(changed, Scatter):
        return changed
    if isinstance(changed, Scan):
        step, *cells = (substitute_index(index, values) for index in (changed.step, *changed.cells))
        changed = replace(changed, step=step, cells=tuple(cells), stored=substitute_cond(changed.stored, values))
    at = tuple(substitute(position, values) for position in stage.at)
    return replace(changed, at=at, domain=substitute_cond(stage.domain, values))


def simplify_stage(stage: AnyStage, facts: Facts) -> AnyStage:
    inside = facts.over(stage.axes)
    simple = map_expressions(stage, lambda expr: simplify(expr, inside))
    return simple if isinstance(simple, Scatter) else replace(simple, domain=simplify_cond(stage.domain, inside))


def substitute_reduction(reduction: Reduce, axes: Iterable[Axis], values: Mapping[Var, Index]) -> Reduce:
    return reduction.rebuild([substitute(part, values) for part in reduction.operands]).having(axes=tuple(axes))


def name_axes(stage: AnyStage) -> AnyStage:
    """Make axis names unique by numbering repeats: `i`, `i_2`."""
    names = Names()
    values: dict[Var, Index] = {}

    def renamed(axis: Axis) -> Axis:
        name = names.fresh(axis.var.name)
        if name == axis.var.name:
            return axis
        var = axis.var.fresh(name)
        values[axis.var] = var.index
        return Axis(var, axis.extent)

    axes, reduce_axes = [renamed(axis) for axis in stage.axes], [renamed(axis) for axis in stage.reduce_axes]
    if values and not isinstance(stage, Scatter) and stage.reduction:
        stage = replace(stage, reduction=substitute_reduction(stage.reduction, reduce_axes, values))
    return substitute_axes(stage, axes, values) if values else stage
