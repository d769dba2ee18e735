"""A sum of products of narrow integers takes two or four terms at a time, with the target's dot products.

Each factor is stored in words, shifted into the range that the instruction takes. What that shift and a zero point add
to the sum is taken off afterwards, with the bias. All of it wraps alike, so the result keeps every bit.

    sum((x[k] - 3) * w[k, c]) + b[c]    becomes    sum(dot(x_words[k], w_words[k, c])) + (b[c] - 3 * sum(w[k, c]))
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.codegen.rewrite.constants import fold_constants
from tilewright.codegen.rewrite.words import words_stage
from tilewright.dsl.analysis import factors_in, is_constant, main_read
from tilewright.dsl.conditions import less
from tilewright.dsl.dots import DOTS, WIDENINGS, Field
from tilewright.dsl.dtypes import INT32
from tilewright.dsl.editing import name_axes, simplify_stage, substitute_reduction
from tilewright.dsl.errors import ScheduleError, blame, suggest
from tilewright.dsl.expr import (
    OPEN,
    Array,
    Axis,
    Call,
    Const,
    Read,
    Reduce,
    Select,
    call,
    can_fail,
    const,
    fresh_axes,
    reads,
    reductions,
    select,
    substitute,
    walk,
)
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.index import ZERO, Var, ceil_div
from tilewright.dsl.names import Names
from tilewright.dsl.nodes import Expr
from tilewright.dsl.ranges import range_of
from tilewright.dsl.stages import Gather, Graph, Stage, positions, totals_of
from tilewright.dsl.work import estimate, points
from tilewright.runtime.targets import Target
from tilewright.schedules.plan.packing import guarded_reads

_NOTHING = const(0, INT32)
# In vector instructions: a term as it is written, one part of a word, and a term of a factor's own sum.
_PLAIN_TERM, _PART, _SUMMED_TERM = 3, 2, 3
_SUBTRACTION = 0.1  # more for a part that takes arithmetic: enough to leave a zero point to the bias
_SPELLED_OUT = {"dot_u8s8": 20, "dot_s16s16": 12}  # for a schedule that asks where the target has none that fits


class _Operand(NamedTuple):
    """`factor` is `stored - zero`, and `zero` is the same for all terms."""

    factor: Expr
    stored: Expr
    zero: Expr


class _Form(NamedTuple):
    op: str
    axis: Axis  # whose neighbouring terms share a word
    left: _Operand
    right: _Operand


def use_dot_products(graph: Graph, target: Target) -> Graph:
    names = Names(array.name for array in [*graph.declared, *graph.stage_of])
    stages: list[Stage] = []
    chosen: dict[str, str] = {}
    for stage in graph.stages:
        form = _choose(stage, graph, target.can.dot_products)
        if form and isinstance(stage, Gather):
            chosen[stage.name] = form.axis.var.name
            stages += _Rewriter(stage, graph, names).stages(form)
        else:
            stages.append(stage)
    graph = replace(graph, rewrites=graph.rewrites._replace(dot_products=chosen))
    return fold_constants(graph.with_stages(stages)) if chosen else graph


def _choose(stage: Stage, graph: Graph, offered: Mapping[str, int]) -> _Form | None:
    asked = graph.rewrites.dot_products.get(stage.name)
    if asked is None:
        free = stage.name not in graph.rewrites.settled
        ranked = [(_cost(stage, form, offered), form) for form in _forms(stage, offered)] if free else []
        cost, form = min(ranked, key=lambda each: each[0], default=(_PLAIN_TERM, None))
        return form if cost < _PLAIN_TERM else None
    with blame(stage.name):
        axes = [axis.var.name for axis in stage.reduce_axes]
        if asked not in axes:
            raise ScheduleError(f"there is no reduction axis {asked!r}. {suggest(asked, axes)}")
        offered = {**_SPELLED_OUT, **offered}
        forms = [form for form in _forms(stage, offered) if form.axis.var.name == asked]
        if not forms:
            raise ScheduleError(
                "dot_product needs an int32 sum of products whose factors fit in 16 bits and both move with "
                f"{asked!r}, with no checks and no `where` on that axis"
            )
    return min(forms, key=lambda form: _cost(stage, form, offered))


def _forms(stage: Stage, ops: Collection[str]) -> Iterator[_Form]:
    reduction, factors = stage.reduction, factors_in(stage.reduction)
    if not isinstance(stage, Gather) or not reduction or not factors or reduction.dtype != INT32:
        return
    if can_fail(reduction) or reductions(*reduction.operands) or OPEN in dict(reduction.axes).values():
        return
    terms = dict(reduction.axes).keys()
    walked = factors.left.variables & factors.right.variables - reduction.where.variables
    for op in ops:
        dot = DOTS[op]
        for first, second in factors.both_ways():
            for left, right in itertools.product(_fitted(first, dot.left, terms), _fitted(second, dot.right, terms)):
                yield from (_Form(op, axis, left, right) for axis in reduction.axes if axis.var in walked)


def _is_known(value: Expr) -> bool:
    return all(map(is_constant, reads(value)))


def _fitted(factor: Expr, field: Field, terms: Collection[Var]) -> list[_Operand]:
    """The ways to store it in `field`: as it is, or without its zero point and shifted as need be."""
    found = [_Operand(factor, factor, _NOTHING)] if range_of(factor).within(field.least, field.greatest) else []
    stored, zero = _without_zero(factor, terms)
    least, greatest = range_of(stored)
    if greatest - least <= field.greatest - field.least:
        shift = const(max(field.least - least, 0) + min(field.greatest - greatest, 0), INT32)
        found.append(_Operand(factor, _sum(stored, shift), _sum(zero, shift)))
    return list(dict.fromkeys(found))


def _without_zero(factor: Expr, terms: Collection[Var]) -> tuple[Expr, Expr]:
    """The factor as a difference, of which the second side is the same for all terms."""
    match factor:
        case Call("sub", (value, zero)) if zero.variables.isdisjoint(terms):
            return value, zero
        case Call("add", (value, offset)) if offset.variables.isdisjoint(terms):
            return value, call("neg", offset)
        case Select(cond, then, otherwise):
            value, zero = _without_zero(then, terms)
            return select(cond, value, _sum(otherwise, zero)), zero
    return factor, _NOTHING


def _sum(a: Expr, b: Expr) -> Expr:
    if isinstance(a, Const) and isinstance(b, Const):
        return const(a.value + b.value, INT32)
    return b if a is _NOTHING else a if b is _NOTHING else call("add", a, b)


def _corrections(form: _Form) -> list[tuple[Expr, Expr]]:
    """Zero points, each with the term whose sum it multiplies: (A - a)(B - b) = AB - a(B - b) - bA."""
    pairs = (form.left.zero, form.right.factor), (form.right.zero, form.left.stored)
    return [(zero, term) for zero, term in pairs if zero is not _NOTHING]


def _cost(stage: Stage, form: _Form, offered: Mapping[str, int]) -> float:
    """Instructions for each term as it is written, with its share of what has to be prepared in every call."""
    assert stage.reduction is not None
    axes, where = stage.axes + stage.reduce_axes, stage.reduction.where
    every, depth, count = max(points(axes), 1), max(estimate(form.axis.extent), 1), DOTS[form.op].terms

    def share(*values: Expr) -> float:
        return points(axis for axis in axes if any(axis.var in value.variables for value in values)) / every

    cost = offered[form.op] * -(-depth // count) / depth
    for operand in form.left, form.right:
        if not _is_known(operand.stored):
            source = main_read(operand.stored)
            size = points(Axis(form.axis.var, extent) for extent in source.array.shape) if source else every
            repeats = count if _slides(operand.stored, form.axis.var) else 1
            each = _PART + _SUBTRACTION * sum(isinstance(node, Call) for node in walk(operand.stored))
            cost += each * min(share(operand.stored), size * repeats / every) * (1 + 1 / count)
    for _, term in _corrections(form):
        if not _is_known(term) or not where.variables <= term.variables:
            cost += _SUMMED_TERM * share(term, where)
    return cost


def _slides(value: Expr, var: Var) -> bool:
    """Whether `var` shares an index with another axis."""
    indices = [index for read in reads(value) for index in read.indices if var in index.variables]
    return any(other is not var and not other.is_size for index in indices for other in index.variables)


class _Rewriter:
    def __init__(self, stage: Gather, graph: Graph, names: Names) -> None:
        assert stage.reduction is not None
        self.stage, self.reduction, self.facts, self.names = stage, stage.reduction, graph.facts, names
        self.before: list[Stage] = []

    def stages(self, form: _Form) -> list[Stage]:
        """The stage itself comes last."""
        stage, reduction, dot = self.stage, self.reduction, DOTS[form.op]
        var, extent = form.axis
        word = Axis(var.fresh(), ceil_div(extent, dot.terms))
        axes = tuple(word if axis.var is var else axis for axis in reduction.axes)
        start = ZERO if word.extent.constant == 1 else word.var.index * dot.terms
        # Terms beyond the end are zero in one factor. In one that slides, that would keep windows from sharing words.
        stored = [form.left.stored, form.right.stored]
        ends = min((1, 0), key=lambda side: _slides(stored[side], var))
        if (extent % dot.terms).constant != 0:
            stored[ends] = select(less(var.index, extent), stored[ends], _NOTHING)
        words = [
            self._words([substitute(value, {var: start + n}) for n in range(dot.terms)], field, stage.axes + axes)
            for value, field in zip(stored, (dot.left, dot.right), strict=True)
        ]
        summed = reduction.having(axes=axes, terms=(call(form.op, *words),))
        changed = replace(stage, reduction=summed, epilogue=self._corrected(form))
        return [*map(name_axes, self.before), simplify_stage(changed, self.facts)]

    def _words(self, parts: Sequence[Expr], field: Field, axes: Sequence[Axis]) -> Expr:
        source = main_read(parts[0])
        name = self.names.fresh(f"{source.array.name if source else self.stage.name}_words")
        fits = [
            op for op, byte in WIDENINGS.items() if all(range_of(x).within(byte.least, byte.greatest) for x in parts)
        ]
        stays_bytes = bool(fits) and field.bits > 8 and _is_known(parts[0])
        stage, read = words_stage(name, parts, 8 if stays_bytes else field.bits, axes, self.facts)
        self.before.append(stage)
        return call(fits[0], read) if stays_bytes else read

    def _corrected(self, form: _Form) -> tuple[Expr, ...]:
        epilogue, (total,) = self.stage.epilogue, totals_of(self.reduction)
        top, shift = total, _NOTHING
        users = [node for node in walk(*epilogue) if total in node.operands]
        if len(users) == 1 and isinstance(user := users[0], Call) and user.op == "add" and total not in epilogue:
            bias = user.args[1] if user.args[0] is total else user.args[0]
            if isinstance(bias, Read) and is_constant(bias):
                top, shift = user, bias
        result = total
        for zero, term in _corrections(form):
            summed = self.reduction.having(terms=(term,), init=(_NOTHING,))
            if _is_known(call("mul", zero, summed)) and (zero.variables | shift.variables) <= summed.variables:
                result = call("add", result, self._kept("bias", summed, zero, shift))
                shift = _NOTHING
            else:
                result = call("sub", result, call("mul", guarded_reads(zero), self._kept("sum", summed)))
        return tuple(swap(value, {top: _sum(result, shift)}) for value in epilogue)

    def _kept(self, kind: str, summed: Reduce, zero: Expr | None = None, bias: Expr = _NOTHING) -> Read:
        """A stage for `summed` or, given `zero`, for `bias - zero * summed`."""
        axes = [axis for axis in self.stage.axes if axis.var in summed.variables]
        (own, values), (terms, moved) = fresh_axes(axes), fresh_axes(summed.axes)
        reduction = substitute_reduction(summed, terms, values | moved)
        reduction = reduction.rebuild([guarded_reads(part) for part in reduction.operands])
        (value,) = totals_of(reduction)
        if zero is not None:
            value = guarded_reads(substitute(call("sub", bias, call("mul", zero, value)), values))
        array = Array(self.names.fresh(f"{self.stage.name}_{kind}"), tuple(axis.extent for axis in own), INT32)
        self.before.append(
            simplify_stage(Gather((array,), own, positions(own), (value,), reduction=reduction), self.facts)
        )
        return Read(array, positions(axes))
