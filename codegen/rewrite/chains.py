"""A product takes in the scores that it is made from, and the reductions along their rows: one pass over the keys.

    scores[i, j] = sum(q[i, c] * k[j, c])              for j:
    top[i] = max(scores[i, j])                             s = sum(q[i, c] * k[j, c])
    z[i] = sum(exp(scores[i, j] - top[i]))                 raise top to s, and rescale z and total to it
    out[i, e] = sum(exp(...) * v[j, e]) / z[i]             z += exp(s - top); total += exp(s - top) * v[j, e]

Without a maximum there is nothing to rescale, and the weights may be any function of the scores.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from tilewright.codegen.rewrite.masking import without_masked_terms
from tilewright.dsl.analysis import factors_in
from tilewright.dsl.chains import LOWEST, ZERO, chain_in, rescaling
from tilewright.dsl.conditions import TRUE
from tilewright.dsl.dtypes import FLOAT32, DType, is_float, is_narrow_float
from tilewright.dsl.editing import point_at, simplify_stage, substitute_reduction
from tilewright.dsl.expr import (
    Array,
    Call,
    Cast,
    Read,
    Reduce,
    Select,
    call,
    can_fail,
    cast,
    const,
    constant_value,
    reads,
    reductions,
    select,
    split_condition,
    substitute,
    walk,
)
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Var
from tilewright.dsl.names import Names
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import adding, greatest, reduce_with, side_by_side
from tilewright.dsl.simplify import simplify
from tilewright.dsl.stages import Gather, Graph, Stage, Total, totals_of
from tilewright.runtime.targets import OpenClTarget, Target
from tilewright.schedules.gpu.chains import is_worth_fusing

_ONE = const(1, FLOAT32)


class _Unfit(Exception):
    """The stages are not of a form that one pass can compute."""


def fuse_chains(graph: Graph, target: Target) -> Graph:
    """Where a schedule says so and, on a GPU, in the stages that none names."""
    asked, chosen = graph.rewrites, set()
    for name in [stage.name for stage in graph.stages]:
        is_free = isinstance(target, OpenClTarget) and name not in asked.settled
        host = next((stage for stage in graph.stages if stage.name == name), None)
        if not isinstance(host, Gather) or not (is_free or name in asked.chains):
            continue
        try:
            members = _members(host, graph)
            *searches, fused = _fused(host, members, graph)
        except _Unfit:
            continue
        if name in asked.chains or isinstance(target, OpenClTarget) and is_worth_fusing(fused, graph, target):
            chosen.add(name)
            kept = [stage for stage in graph.stages if stage not in members]
            graph = graph.with_stages(new for x in kept for new in ([*searches, fused] if x is host else [x]))
    return replace(graph, rewrites=asked._replace(chains=frozenset(chosen)))


def _scores(operand: Expr, var: Var, graph: Graph, seen: set[Stage]) -> Stage | None:
    """A sum of products that `operand` is made from element by element, along `var`."""
    for read in reads(operand):
        stage = graph.stage_of.get(read.array)
        if not isinstance(stage, Gather) or stage in seen or read.static is None or var not in read.variables:
            continue
        seen.add(stage)
        if factors_in(stage.reduction):
            return stage
        inner = substitute(stage.epilogue[0], point_at(stage, read.static))
        if stage.reduction is None and (found := _scores(inner, var, graph, seen)):
            return found
    return None


def _members(host: Gather, graph: Graph) -> list[Gather]:
    """The scores, and all that lies between them and `host`. Nothing else may need any of it."""
    factors = factors_in(host.reduction)
    if not factors or len(host.reduce_axes) != 1:
        raise _Unfit
    sources = [each for side in factors if (each := _scores(side, host.reduce_axes[0].var, graph, set()))]
    for source in sources:
        found = [source]
        for stage in graph.stages[graph.stages.index(source) + 1 : graph.stages.index(host)]:
            found += [stage] * any(graph.stage_of.get(array) in found for array in stage.producers)
        members = [x for x in found if isinstance(x, Gather) and len(x.arrays) == 1 and not graph.is_kept(x)]
        is_private = all(reader in found or reader is host for x in members for reader in graph.consumers[x.array])
        is_named = any(x.name in graph.rewrites.mentioned for x in members)
        if members == found and is_private and not is_named and not any(can_fail(*x.expressions) for x in members):
            return members
    raise _Unfit


class _Pass:
    """Expands the members into the terms of the host's own axis. Each reduction along a row becomes a `Total`."""

    def __init__(self, host: Gather, members: Mapping[Array, Gather], facts: Facts) -> None:
        (self.axis,), self._members = host.reduce_axes, members
        self.facts = facts.over([*host.axes, self.axis])
        self.rows: dict[Reduce, Expr] = {}
        self.expand = functools.cache(self._expand)

    def _expand(self, node: Expr) -> Expr:
        if isinstance(node, Read) and (stage := self._members.get(node.array)):
            if node.static is None:
                raise _Unfit
            return self.expand(substitute(stage.values[0], point_at(stage, node.static)))
        if isinstance(node, Reduce) and self.axis.var not in node.variables:
            if len(node.axes) > 1 or node.axes[0].extent is not self.axis.extent:
                raise _Unfit
            return self.along_row(substitute_reduction(node, [self.axis], {node.axes[0].var: self.axis.var.index}))
        operands = tuple(map(self.expand, node.operands))
        return node if operands == node.operands else node.rebuild(operands)

    def along_row(self, reduction: Reduce) -> Expr:
        is_plain = reduction.reducer in (adding(FLOAT32), greatest(reduction.dtype)) and is_float(reduction.dtype)
        if not is_plain or reduction.init != reduction.reducer.init or reduction.dtype.itemsize > FLOAT32.itemsize:
            raise _Unfit
        where = simplify(self.expand(reduction.where), self.facts)
        term = simplify(self.expand(reduction.terms[0]), self.facts.assume(split_condition(where)[0]))
        expanded = reduction.having(terms=(term,), where=where)
        return self.rows.setdefault(expanded, Total(-1 - len(self.rows), reduction.dtype))


def _has_totals(expr: Expr) -> bool:
    return any(isinstance(node, Total) for node in walk(expr))


def _unrounded(expr: Expr) -> Expr:
    while isinstance(expr, Cast) and is_float(expr.value.dtype) and expr.dtype.itemsize <= FLOAT32.itemsize:
        expr = expr.value
    return expr


def _factorised(term: Expr, run: _Pass) -> tuple[Expr, Expr, Expr, DType]:
    """`term` as the one factor that needs the peak, the rest of those along the row, and those that stand still.

    Last comes the narrowest dtype that the first is rounded to.
    """
    if isinstance(term, Cast) and is_float(term.value.dtype) and term.value.dtype.itemsize <= FLOAT32.itemsize:
        *factors, rounding = _factorised(term.value, run)
        return factors[0], factors[1], factors[2], term.dtype if is_narrow_float(term.dtype) else rounding
    if not isinstance(term, Call) or term.op not in ("mul", "div"):
        return term, _ONE, _ONE, term.dtype
    for inner, other in [term.args, term.args[::-1]][: 1 + (term.op == "mul")]:
        is_still = run.axis.var not in other.variables
        if run.axis.var in inner.variables and _has_totals(inner) and (is_still or not _has_totals(other)):
            power, moving, still, rounding = _factorised(inner, run)
            other = cast(other, FLOAT32)
            if is_still and (_has_totals(other) or all(x in power.variables or x.is_size for x in other.variables)):
                return power, moving, call(term.op, still, other), rounding
            return (
                power,
                other if moving is _ONE and term.op == "mul" else call(term.op, moving, other),
                still,
                rounding,
            )
    raise _Unfit


def _rises_with(shift: Expr, peak: Expr) -> bool:
    """Whether it is the peak wherever that is +inf: as it is, with a stand-in for -inf, or with a floor."""
    match _unrounded(shift):
        case Select(Call("eq", (tested, lowest)), _, otherwise) if constant_value(lowest) == constant_value(LOWEST):
            return _rises_with(tested, peak) and _rises_with(otherwise, peak)
        case Call("maximum", sides):
            return any(_rises_with(side, peak) for side in sides)
    return _unrounded(shift) is peak


def _rescaled(run: _Pass, sums: list[Reduce], highest: Reduce) -> tuple[Reduce, dict[Expr, Expr]]:
    """The one reduction, and what each `Total` of the pass is in terms of its totals."""
    where, score = sums[0].where, highest.terms[0]
    if highest.where is not where:
        if where is not TRUE:
            raise _Unfit
        score = simplify(select(highest.where, score, cast(LOWEST, score.dtype)), run.facts)
    parts = [_factorised(each.terms[0], run) for each in sums]
    terms = *[moving for _, moving, _, _ in parts], cast(score, FLOAT32), _ONE
    reduction = reduce_with(rescaling(len(sums), parts[0][3]), [run.axis], terms, where)
    *totals, peak, seen = totals_of(reduction)
    values = {run.rows[highest]: cast(peak, highest.dtype)}
    for each, total, (power, _, still, _) in zip(sums, totals, parts, strict=True):
        match power:
            case Call("exp", (Call("sub", (own, shift)),)) if own is score and run.axis.var not in shift.variables:
                if not _rises_with(shift, run.rows[highest]):
                    raise _Unfit
            case _:
                raise _Unfit
        value = call("mul", total, call("exp", call("sub", peak, cast(shift, FLOAT32))))
        value = value if still is _ONE else call("mul", value, still)
        values[run.rows[each]] = select(call("lt", ZERO, seen), value, ZERO)
    return reduction, values


def _fused(host: Gather, members: list[Gather], graph: Graph) -> list[Gather]:
    """The host with all of it inside, after any stages that leaving out masked terms needs."""
    names, searches, trimmed = Names(array.name for array in [*graph.declared, *graph.stage_of]), [], {}
    for stage in [*members, host]:
        *before, trimmed[stage.array] = without_masked_terms(stage, graph, names) or [stage]
        searches += before
    host = trimmed.pop(host.array)
    assert host.reduction is not None
    run = _Pass(host, trimmed, graph.facts)
    main = run.along_row(host.reduction)
    epilogue = [run.expand(swap(each, {totals_of(host.reduction)[0]: main})) for each in host.epilogue]
    sums = sorted((x for x in run.rows if x.reducer is adding(FLOAT32)), key=lambda x: run.rows[x] is not main)
    highest = [each for each in run.rows if each not in sums]
    if len(highest) > 1 or not sums or any(each.where is not sums[0].where for each in sums):
        raise _Unfit
    if highest:
        reduction, values = _rescaled(run, sums, highest[0])
    else:
        reducer = side_by_side([each.reducer for each in sums]) if len(sums) > 1 else sums[0].reducer
        reduction = reduce_with(reducer, [run.axis], [each.terms[0] for each in sums], sums[0].where)
        values = {run.rows[each]: total for each, total in zip(sums, totals_of(reduction), strict=True)}
    for total in run.rows.values():  # each needs only those that were found before it
        values[total] = swap(values[total], {known: value for known, value in values.items() if known is not total})
    fused = simplify_stage(
        replace(host, reduction=reduction, epilogue=tuple(swap(x, values) for x in epilogue)), graph.facts
    )
    is_left = any(array in trimmed for stage in [*searches, fused] for array in stage.producers)
    if _has_totals(reduction) or is_left or reductions(*fused.epilogue) or not chain_in(fused.reduction):
        raise _Unfit
    return [*searches, fused]
