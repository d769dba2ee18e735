"""Give each stage one reduction to schedule, with its conditions where they cost least."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tilewright.dsl.analysis import Walk, factors_in, is_plain, motion
from tilewright.dsl.conditions import TRUE, IsZero, NonNegative, all_of, conjuncts, inside, less
from tilewright.dsl.dtypes import is_float
from tilewright.dsl.editing import simplify_stage, with_reduction
from tilewright.dsl.expr import (
    Cast,
    Fail,
    Read,
    Reduce,
    Select,
    call,
    can_fail,
    const,
    constant_value,
    outermost_reductions,
    path_to,
    reads,
    reductions,
    select,
    split_condition,
    walk,
)
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Cond
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import extreme_of, lowest_extreme, restrict
from tilewright.dsl.simplify import simplify_cond
from tilewright.dsl.stages import Covering, Gather, Graph, Scan, Scatter
from tilewright.dsl.tensors import Constant

_LONG_ROW = 16  # terms; no window of a pooling is as wide


def terms_of(reduction: Reduce) -> float:
    """A guess, which only ranks reductions."""
    return math.prod(1e3 if axis.extent.terms else axis.extent.offset for axis in reduction.axes)


def choose_reductions(graph: Graph) -> Graph:
    facts = graph.facts
    return graph.with_stages(x if isinstance(x, Scatter) else _choose_reduction(x, facts) for x in graph.stages)


def _choose_reduction(stage: Covering, facts: Facts) -> Covering:
    """Pick the longest outermost reduction, and move what selects its terms into its `where`."""
    outermost = [node for node in outermost_reductions(*stage.expressions) if node.axes]
    if isinstance(stage, Scan):  # its start is evaluated outside the loops that the reduction would get
        outermost = [node for node in outermost if node not in reductions(*[state.start for state in stage.states])]
    if not outermost:
        return stage
    reduction = max(outermost, key=terms_of)
    path = path_to(reduction, *stage.expressions)
    needed = path if can_fail(reduction) else split_condition(path)[0]
    if reductions(needed):
        return stage
    chosen = replace(
        with_reduction(stage, reduction), reduction=_in_any_order(_hoist_conditions(restrict(reduction, needed)))
    )
    chosen = simplify_stage(chosen, facts)
    return chosen if isinstance(chosen, Scan) else simplify_stage(_check_once(chosen), facts)


def _in_any_order(reduction: Reduce) -> Reduce:
    """An argmax along a dense row breaks ties by position, so that lanes can share its terms. That costs a test."""
    extreme, (var, extent) = extreme_of(reduction.reducer), reduction.axes[-1]
    is_row = any(motion(read, var).walk is Walk.DENSE for read in reads(*reduction.terms))
    if extreme and is_row and (extent.terms or extent.offset >= _LONG_ROW):
        return reduction.having(reducer=lowest_extreme(extreme, reduction.dtype))
    return reduction


def _check_once(stage: Covering) -> Covering:
    """A loaded index that every term of a sum of products shares is checked by the epilogue instead."""
    reduction = stage.reduction
    if reduction is None or reduction.where is not TRUE or not factors_in(reduction) or not can_fail(reduction):
        return stage
    (term,), checks = reduction.terms, []
    while check := next((node for node in walk(term) if _is_shared_check(node, term, reduction)), None):
        assert isinstance(check, Select) and isinstance(check.otherwise, Fail)
        checks.append((check.cond, check.otherwise.message))
        term = swap(term, {check: check.then})
    first = checked = stage.epilogue[0]
    for valid, message in reversed(checks):
        checked = select(valid, checked, Fail(message, first.dtype))
    has_terms = all_of(less(0, extent) for _, extent in reduction.axes)
    epilogue = select(has_terms, checked, first), *stage.epilogue[1:]
    return replace(stage, reduction=reduction.having(terms=(term,)), epilogue=epilogue)


def _is_shared_check(node: Expr, term: Expr, reduction: Reduce) -> bool:
    match node:
        case Select(valid, Read() as read, Fail()) if is_plain(read) and not can_fail(valid) and not reductions(valid):
            is_nested = any(node in walk(inner) for inner in reductions(term))
            return valid.variables.isdisjoint(dict(reduction.axes)) and path_to(node, term) is TRUE and not is_nested
    return False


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
    factors = factors_in(reduction)
    return factors.both_ways() if factors else []


def _hoist_conditions(reduction: Reduce) -> Reduce:
    """Terms that a test of divisibility makes neutral are left out instead, so that the phase split sees the test."""
    reducer, (term, *others) = reduction.reducer, reduction.terms
    is_plain = reducer.operation() and not others
    if is_plain and isinstance(term, Select) and term.otherwise is reducer.init[0] and isinstance(term.cond, Cond):
        return _hoist_conditions(reduction.having(terms=(term.then,), where=call("and", reduction.where, term.cond)))
    for factor, other in _factors(reduction):
        if isinstance(factor, Select) and isinstance(factor.cond, Cond) and constant_value(factor.otherwise) == 0:
            tests = [cond for cond in conjuncts(factor.cond) if isinstance(cond, IsZero)]
            if tests and _is_finite(other):
                rest = all_of(cond for cond in conjuncts(factor.cond) if cond not in tests)
                term = call("mul", select(rest, factor.then, factor.otherwise), other)
                return restrict(reduction, all_of(tests)).having(terms=(term,))
    return reduction


def pad_operands(graph: Graph) -> Graph:
    return graph.with_gathers(_pad_operands)


def _pad_operands(stage: Gather, facts: Facts) -> Gather:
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
            return simplify_stage(replace(stage, reduction=reduction.having(terms=(term,), where=where)), facts)
    return stage
