"""Terms that `tw.where(j <= i, x, -inf)` masks before a softmax are left out, so that loops can end at the diagonal.

A masked term is not quite nothing: `exp(-inf - peak)` is NaN if the peak is, or is -inf, and so is 0 times a value that
is not finite. But it is the same for every `j`, so the epilogue adds it once, and NaN is where it would have been.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from tilewright.dsl.analysis import factors_in
from tilewright.dsl.conditions import FALSE, TRUE, NonNegative, all_of, conjuncts, less, negate
from tilewright.dsl.dtypes import INT32, INT64, is_float
from tilewright.dsl.editing import point_at, simplify_stage, with_reduction
from tilewright.dsl.expr import (
    Array,
    Axis,
    Call,
    Cast,
    Read,
    Select,
    call,
    can_fail,
    cast,
    const,
    constant_value,
    fresh_axes,
    reductions,
    select,
    substitute,
    substitute_cond,
)
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.index import ONE, ZERO, Cond, Var
from tilewright.dsl.names import Names
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import greatest, reduce_with
from tilewright.dsl.stages import Gather, Graph, Stage, plain_gather, positions, totals_of
from tilewright.schedules.plan.trimming import is_diagonal

_DEEPEST = 12  # operations and stages between a mask and the reduction


class _Masked(NamedTuple):
    """Wherever `visible` is false, an expression has `value`, which does not move with the reduction."""

    visible: Cond
    value: Expr
    is_zero: bool  # `value` is 0 or NaN; if not, it is -inf or NaN


def skip_masked_terms(graph: Graph, unasked: bool) -> Graph:
    """With `unasked`, also in the stages that no schedule names."""
    asked, names = graph.rewrites, Names(array.name for array in [*graph.declared, *graph.stage_of])
    stages: list[Stage] = []
    chosen: set[str] = set()
    for stage in graph.stages:
        is_recorded = stage.name in asked.skipping_masked
        is_free = unasked and stage.name not in asked.settled
        rewritten = without_masked_terms(stage, graph, names) if is_recorded or is_free else None
        # It now reads what its terms did, which a schedule may have put out of its reach.
        if rewritten and (is_recorded or all(x.name not in asked.placed for each in rewritten for x in each.producers)):
            chosen.add(stage.name)
            stages += rewritten
        else:
            stages.append(stage)
    return replace(graph, stages=tuple(stages), rewrites=asked._replace(skipping_masked=frozenset(chosen)))


def _masked(node: Expr, var: Var, graph: Graph, depth: int = _DEEPEST) -> _Masked | None:
    if not depth or var not in node.variables or not is_float(node.dtype):
        return None
    match node:
        case Select(Cond() as cond, _, otherwise) if constant_value(otherwise) == -math.inf:
            return _Masked(cond, otherwise, False)
        case Select(Cond() as cond, then, _) if constant_value(then) == -math.inf:
            return _Masked(negate(cond), then, False)
        case Read(array) if isinstance(stage := graph.stage_of.get(array), Gather) and node.static is not None:
            value = substitute(stage.values[stage.arrays.index(array)], point_at(stage, node.static))
            return _masked(value, var, graph, depth - 1)
        case Cast(value, dtype) if inner := _masked(value, var, graph, depth - 1):
            return inner._replace(value=cast(inner.value, dtype))
        case Call(op, args):
            moving = [arg for arg in args if var in arg.variables]
            others = [arg for arg in args if arg not in moving]
            inner = _masked(moving[0], var, graph, depth - 1) if len(moving) == 1 else None
            is_first = args[0] in moving or op in ("add", "mul")
            if inner and is_first and not reductions(*others) and not can_fail(*others) and _keeps(op, inner, others):
                value = call(op, *[inner.value if arg in moving else arg for arg in args])
                return _Masked(inner.visible, value, inner.is_zero or op == "exp")
    return None


def _keeps(op: str, masked: _Masked, others: list[Expr]) -> bool:
    """Whether the operation gives 0, -inf or NaN, whatever its other operand is."""
    if masked.is_zero:
        return op in ("mul", "div")
    is_scale = op in ("mul", "div") and 0 < (constant_value(others[0]) or 0) < math.inf
    return is_scale or op in ("add", "sub", "exp")


def without_masked_terms(stage: Stage, graph: Graph, names: Names) -> list[Gather] | None:
    """The stage without its masked terms, after any stages that it needs for that."""
    reduction = stage.reduction
    if not isinstance(stage, Gather) or reduction is None or len(reduction.axes) > 1 or len(reduction.terms) > 1:
        return None
    (axis,), (term,), operation = reduction.axes, reduction.terms, reduction.reducer.operation()
    if reduction.where is not TRUE or can_fail(reduction) or reductions(term) or operation not in ("add", "maximum"):
        return None
    factors = factors_in(reduction)
    ways: list[tuple[Expr, Expr | None]] = [(term, None), *(factors.both_ways() if factors else [])]
    found = [(masked, other) for part, other in ways if (masked := _masked(part, axis.var, graph))]
    if not found:
        return None
    (visible, value, is_zero), other = found[0]
    limits = [cond for cond in conjuncts(visible) if isinstance(cond, NonNegative)]
    is_range = len(limits) == len(conjuncts(visible)) and all(x.index.stride(axis.var) is not None for x in limits)
    facts = graph.facts.over([*stage.axes, axis])
    if not is_range or is_zero != (operation == "add") or not any(is_diagonal(cond, facts) for cond in limits):
        return None
    if other is not None and all(var in other.variables or extent is ONE for var, extent in stage.axes):
        return None  # a search for what is not finite would cost as much as the terms

    (total,) = totals_of(reduction)
    at_ends = all_of(substitute_cond(visible, {axis.var: end}) for end in (ZERO, axis.extent - 1))
    has_masked = all_of([less(0, axis.extent), negate(at_ends)])
    whole = total if constant_value(value) == -math.inf else select(has_masked, call(operation, total, value), total)
    searches: list[Gather] = []
    if other is not None:
        spoilt = _meets_non_finite(stage, axis, other, limits, graph, names, searches)
        whole = select(spoilt, const(math.nan, total.dtype), whole)
    epilogue = tuple(swap(each, {total: whole}) for each in stage.epilogue)
    trimmed = replace(stage, reduction=reduction.having(where=visible), epilogue=epilogue)
    return [simplify_stage(each, graph.facts) for each in [*searches, trimmed]]


def _meets_non_finite(
    stage: Gather,
    axis: Axis,
    factor: Expr,
    limits: list[NonNegative],
    graph: Graph,
    names: Names,
    searches: list[Gather],
) -> Expr:
    """Whether a masked `factor` is not finite. Then the first or the last such one is masked: `searches` find them."""
    axes = [each for each in stage.axes if each.var in factor.variables]
    dtype = INT32 if graph.facts.interval(axis.extent)[1] < 2**31 else INT64
    is_bad = call("ne", call("sub", factor, factor), const(0, factor.dtype))
    spoilt: Expr = FALSE
    for is_last in dict.fromkeys(cond.index.coefficient(axis.var) <= 0 for cond in limits):
        # Counted from 1 and from the far end, so that the greatest is wanted and 0 means none.
        count = axis.var.index + 1 if is_last else axis.extent - axis.var.index
        array = Array(names.fresh(f"{stage.name}_{'last' if is_last else 'first'}"), tuple(dict(axes).values()), dtype)
        own, values = fresh_axes([*axes, axis])
        term = substitute(select(is_bad, cast(count, dtype), const(0, dtype)), values)
        search = reduce_with(greatest(dtype), own[-1:], [term])
        searches.append(with_reduction(plain_gather([array], own[:-1], [search]), search))
        found = cast(Read(array, positions(axes)), INT64)
        position = call("sub", found, ONE) if is_last else call("sub", axis.extent, found)
        for cond in limits:
            step = cond.index.coefficient(axis.var)
            if (step <= 0) == is_last:
                slack = call("add", cond.index - axis.var.index * step, call("mul", position, ONE * step))
                spoilt = call("or", spoilt, call("and", call("lt", ZERO, found), call("lt", slack, ZERO)))
    return spoilt
