"""Give each stage one reduction to schedule, with its conditions where they cost least."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilewright.codegen.normalise.rewrite import simplify_stage, with_reduction
from tilewright.dsl.conditions import TRUE, IsZero, NonNegative, all_of, conjuncts, inside
from tilewright.dsl.dtypes import is_float
from tilewright.dsl.expr import (
    Array,
    Call,
    Cast,
    Read,
    Reduce,
    Select,
    call,
    can_fail,
    const,
    constant_value,
    fresh_axes,
    identity,
    reached,
    reads,
    select,
    split_condition,
    substitute,
    walk,
)
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Cond
from tilewright.dsl.names import Names
from tilewright.dsl.nodes import Expr
from tilewright.dsl.simplify import simplify_cond
from tilewright.dsl.stages import Stage
from tilewright.dsl.tensors import Constant


def restrict(reduction: Reduce, cond: Expr, term: Expr | None = None) -> Reduce:
    """The reduction with only the terms where `cond` holds; its own condition is evaluated only there."""
    where = select(cond, reduction.where, const(False, cond.dtype)) if can_fail(reduction.where) else None
    where = where or call("and", cond, reduction.where)
    return Reduce(reduction.kind, reduction.axes, term or reduction.term, where, reduction.init, reduction.label)


def hoist_reductions(stage: Stage, names: Names) -> list[Stage]:
    """A reduction that several points of the stage would each repeat becomes a stage of its own, before it."""
    hoisted: list[Stage] = []
    spatial = {axis.var for axis in stage.axes}
    while not stage.combine:
        nodes = [node for node in walk(stage.body) if isinstance(node, Reduce)]
        nested = {inner for node in nodes for inner in walk(*node.operands)}
        for node in nodes:
            axes = [axis for axis in stage.axes if axis.var in node.variables]
            repeated = node in nested or any(axis not in axes and axis.extent.constant != 1 for axis in stage.axes)
            if repeated and all(var.is_size or var in spatial for var in node.variables) and not can_fail(node):
                break
        else:
            break
        own, values = fresh_axes(axes)
        name = names.fresh(f"{stage.name}_{node.kind}{len(hoisted) + 1}")
        array = Array(name, tuple(axis.extent for axis in axes), node.dtype)
        hoisted.append(Stage(array, own, tuple(axis.var.index for axis in own), substitute(node, values)))
        stage = replace(stage, body=swap(stage.body, {node: Read(array, tuple(axis.var.index for axis in axes))}))
    return [*hoisted, stage]


def _size(reduction: Reduce) -> float:
    return float(np.prod([axis.extent.offset if not axis.extent.terms else 1e3 for axis in reduction.axes]))


def choose_reduction(stage: Stage, facts: Facts) -> Stage:
    """Pick the longest outermost reduction, and move what selects its terms into its `where`."""
    nodes = [node for node in walk(stage.body) if isinstance(node, Reduce)]
    nested = {inner for node in nodes for inner in walk(*node.operands)}
    outermost = [node for node in nodes if node not in nested and node.axes]
    if stage.combine or not outermost:
        return stage
    reduction = max(outermost, key=_size)
    path = reached(stage.body, reduction)[reduction]
    needed = path if can_fail(reduction) else split_condition(path)[0]
    if any(isinstance(node, Reduce) for node in walk(needed)):
        return stage
    chosen = with_reduction(replace(stage, reduction=reduction), _hoist_conditions(restrict(reduction, needed)))
    return simplify_stage(chosen, facts)


def _is_finite(factor: Expr) -> bool:
    """Whether zero times `factor` is certainly zero."""
    if not is_float(factor.dtype):
        return not can_fail(factor)
    match factor:
        case Cast(value, dtype) if (
            dtype.itemsize > value.dtype.itemsize or dtype.itemsize >= 4 and (not is_float(value.dtype))
        ):
            return _is_finite(value)
        case Read(Constant(data=data)):
            return bool(np.isfinite(data).all())
        case Select(_, then, otherwise):
            return _is_finite(then) and _is_finite(otherwise)
    known = constant_value(factor)
    return known is not None and bool(np.isfinite(known))


def _factors(reduction: Reduce) -> list[tuple[Expr, Expr]]:
    term = reduction.term
    is_product = reduction.kind == "sum" and isinstance(term, Call) and term.op == "mul"
    return [(term.operands[0], term.operands[1]), (term.operands[1], term.operands[0])] if is_product else []


def _hoist_conditions(reduction: Reduce) -> Reduce:
    """Terms that a test of divisibility makes neutral are left out instead, so that the phase split sees the test."""
    term = reduction.term
    neutral = identity(reduction.kind, term.dtype) if reduction.kind in ("sum", "prod", "max", "min") else None
    if isinstance(term, Select) and term.otherwise is neutral and isinstance(term.cond, Cond):
        where = call("and", reduction.where, term.cond)
        return _hoist_conditions(Reduce(reduction.kind, reduction.axes, term.then, where, *reduction.operands[2:]))
    for factor, other in _factors(reduction):
        if isinstance(factor, Select) and isinstance(factor.cond, Cond) and constant_value(factor.otherwise) == 0:
            tests = [cond for cond in conjuncts(factor.cond) if isinstance(cond, IsZero)]
            if tests and _is_finite(other):
                rest = all_of(cond for cond in conjuncts(factor.cond) if cond not in tests)
                return restrict(
                    reduction, all_of(tests), call("mul", select(rest, factor.then, factor.otherwise), other)
                )
    return reduction


def pad_operands(stage: Stage, facts: Facts) -> Stage:
    """Terms that are left out because one factor lies outside its tensor read that factor as zero instead.

    This frees the inner loop of branches, but is right only if the other factor is finite: 0 * inf is NaN.
    """
    reduction = stage.reduction
    if reduction is None or reduction.where is TRUE or can_fail(reduction):
        return stage
    static, data = split_condition(reduction.where)
    everywhere = facts.over(stage.axes + reduction.axes)
    for factor, other in _factors(reduction):
        sources = reads(factor)
        if len(sources) != 1 or sources[0].static is None or isinstance(sources[0].array, Constant):
            continue
        edges = conjuncts(simplify_cond(inside(sources[0].static, sources[0].array.shape), everywhere))
        moved = [cond for cond in conjuncts(static) if cond in edges and isinstance(cond, NonNegative)]
        if moved and _is_finite(other):
            term = call("mul", select(all_of(moved), factor, const(0, factor.dtype)), other)
            where = call("and", all_of(cond for cond in conjuncts(static) if cond not in moved), data)
            padded = Reduce("sum", reduction.axes, term, where, reduction.init, reduction.label)
            return simplify_stage(with_reduction(stage, padded), facts)
    return stage
