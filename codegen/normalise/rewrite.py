"""Changes to a whole stage that several passes make."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from tilewright.dsl.expr import Array, Axis, Read, Reduce, substitute, substitute_cond, transform
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Index, Var, fresh_var
from tilewright.dsl.names import Names
from tilewright.dsl.nodes import Expr
from tilewright.dsl.simplify import simplify, simplify_cond
from tilewright.dsl.stages import Stage

# Stands in a stage's body for its reduction while the two are rewritten apart.
_TOTAL = "total"


def map_expressions(stage: Stage, change: Callable[[Expr], Expr]) -> Stage:
    """Apply `change` to all that the stage evaluates. Of a gather's own position it knows nothing."""
    if stage.combine:
        return replace(stage, body=change(stage.body), where=change(stage.where), at=tuple(map(change, stage.at)))
    if stage.reduction is None:
        return replace(stage, body=change(stage.body))
    reduction = change(stage.reduction)
    assert isinstance(reduction, Reduce)
    return with_reduction(stage, reduction, change)


def with_reduction(stage: Stage, reduction: Reduce, change: Callable[[Expr], Expr] = lambda body: body) -> Stage:
    """The stage with another reduction in place of its own, and `change` applied to the rest of its body."""
    total = Read(Array(_TOTAL, (), reduction.dtype), ())
    assert stage.reduction is not None
    body = change(swap(stage.body, {stage.reduction: total}))
    return replace(stage, body=swap(body, {total: reduction}), reduction=reduction)


def swap_reads(stage: Stage, change: Callable[[Read], Expr]) -> Stage:
    return map_expressions(stage, lambda root: transform(root, lambda n: change(n) if isinstance(n, Read) else n))


def redirect(stage: Stage, arrays: Mapping[Array, Array]) -> Stage:
    """The stage reading other arrays, at the same indices."""
    return swap_reads(stage, lambda read: Read(arrays.get(read.array, read.array), read.indices))


def substitute_axes(stage: Stage, axes: Iterable[Axis], values: Mapping[Var, Index]) -> Stage:
    """The stage over other axes; `values` gives the old ones in terms of the new."""
    changed = map_expressions(stage, lambda expr: substitute(expr, values))
    at = tuple(substitute(position, values) for position in stage.at)
    return replace(changed, axes=tuple(axes), at=at, domain=substitute_cond(stage.domain, values))


def simplify_stage(stage: Stage, facts: Facts) -> Stage:
    inside = facts.over(stage.axes)
    simple = map_expressions(stage, lambda expr: simplify(expr, inside))
    return replace(simple, domain=simplify_cond(stage.domain, inside))


def value_at(stage: Stage, indices: Iterable[Index]) -> Expr:
    """The element of a gather at `indices`, as an expression."""
    values: dict[Var, Index] = {}
    for position, index in zip(stage.at, indices, strict=True):
        assert isinstance(position, Index)
        for var, period in sorted(position.terms, key=lambda term: -term[1]):
            assert isinstance(var, Var)
            values[var], index = index // period, index % period
    return substitute(stage.body, values)


def substitute_reduction(reduction: Reduce, axes: Iterable[Axis], values: Mapping[Var, Index]) -> Reduce:
    return Reduce(reduction.kind, tuple(axes), *[substitute(part, values) for part in reduction.operands])


def name_axes(stage: Stage) -> Stage:
    """Make axis names unique by numbering repeats: `i`, `i_2`."""
    names = Names()
    values: dict[Var, Index] = {}

    def renamed(axis: Axis) -> Axis:
        name = names.fresh(axis.var.name)
        if name == axis.var.name:
            return axis
        var = fresh_var(name)
        values[axis.var] = var.index
        return Axis(var, axis.extent)

    axes, reduce_axes = [renamed(axis) for axis in stage.axes], [renamed(axis) for axis in stage.reduce_axes]
    if values and stage.reduction:
        stage = with_reduction(stage, substitute_reduction(stage.reduction, reduce_axes, values))
    return substitute_axes(stage, axes, values) if values else stage
