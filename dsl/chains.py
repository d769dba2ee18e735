"""Chains: a sum of products, one of whose factors is made from another sum of products, as in attention.

Sums of `exp(score - peak) * term` need not wait for the peak. They can be kept relative to the greatest score so far,
and be rescaled whenever that rises.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

from tilewright.dsl.analysis import factors_in, narrowed, narrowest_float, summed_factors
from tilewright.dsl.conditions import TRUE
from tilewright.dsl.dtypes import FLOAT32, DType, is_narrow_float
from tilewright.dsl.expr import (
    OPEN,
    Call,
    Cast,
    Reduce,
    Reducer,
    call,
    can_fail,
    cast,
    const,
    constant_value,
    reads,
    reductions,
    select,
    walk,
)
from tilewright.dsl.limits import MOST_ROUNDINGS
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import slots

ZERO, LOWEST = const(0, FLOAT32), const(-math.inf, FLOAT32)
_MOST_FEATURES = 256
_LEAST_SCALE = 2.0**-20  # so that a difference which overflows has a weight of 0 either way


def shift_for(peak: Expr) -> Expr:
    """What scores are taken relative to. While all are -inf, any number will do."""
    return select(call("eq", peak, LOWEST), ZERO, peak)


@cache
def rescaling(sums: int, rounding: DType) -> Reducer:
    """Its totals are `sums` sums, the peak, and 1 if there was any term. Weights in the first sum get `rounding`."""
    (*own, peak, seen), (*offered, score, counted) = (slots(x, [FLOAT32] * (sums + 2)) for x in (False, True))
    top = call("maximum", peak, score)
    kept, weight = (call("exp", call("sub", each, shift_for(top))) for each in (peak, score))

    def joined(first_weight: Expr) -> tuple[Expr, ...]:
        pairs = zip(own, offered, [first_weight, *[weight] * (sums - 1)], strict=True)
        totals = [call("add", call("mul", total, kept), call("mul", by, term)) for total, term, by in pairs]
        return *totals, top, call("maximum", seen, counted)

    step = joined(cast(cast(weight, rounding), FLOAT32))
    return Reducer("softmax_sum", (*[ZERO] * sums, LOWEST, ZERO), step, joined(weight))


class Chain(NamedTuple):
    """The first total sums `weight * value`, and the next ones `others`. With `rounding`, they are rescaled, and
    `weight` is the score. Only `weight` and `others` hold `inner`, the sum of `query * key`."""

    inner: Reduce
    query: Expr
    key: Expr
    weight: Expr
    value: Expr
    others: tuple[Expr, ...]
    rounding: DType | None

    @property
    def scaled(self) -> tuple[Expr, float]:
        """`weight` as a product. A score's constant factor can wait until the peak has been subtracted."""
        score = self.weight.operands[0] if isinstance(self.weight, Cast) else self.weight
        if self.rounding and isinstance(score, Call) and score.op == "mul":
            for rest, factor in score.args, score.args[::-1]:
                scale = float(constant_value(factor) or 0)
                # The peak is scaled in float32, and has to come out as the stages' own.
                is_alike = score.dtype == FLOAT32 or is_narrow_float(score.dtype) and math.frexp(scale)[0] == 0.5
                if is_alike and _LEAST_SCALE <= scale <= 1:
                    return cast(rest, FLOAT32), scale
        return self.weight, 1

    @property
    def operand_dtype(self) -> DType:
        """The narrowest float that holds the factors of both products."""
        dtype = narrowest_float(self.query, self.key, self.value)
        return dtype if dtype == self.rounding or not self.rounding and narrowed(self.weight, dtype) else FLOAT32


def _rounding_of(reducer: Reducer) -> DType | None:
    dtype = next((node.dtype for node in walk(reducer.step[0]) if is_narrow_float(node.dtype)), FLOAT32)
    return dtype if len(reducer.init) > 2 and reducer is rescaling(len(reducer.init) - 2, dtype) else None


def chain_in(reduction: Reduce | None) -> Chain | None:
    if reduction is None or reduction.dtype != FLOAT32 or reduction.init != reduction.reducer.init:
        return None
    nested, reducer = reductions(*reduction.operands), reduction.reducer
    if len(nested) != 1 or can_fail(reduction) or any(extent is OPEN for _, extent in reduction.axes):
        return None
    if rounding := _rounding_of(reducer):
        value, *others, weight, _ = reduction.terms
    elif (factors := summed_factors(reducer, reduction.terms[0])) and not reduction.parameters:
        (value, weight), others = sorted(factors, key=lambda side: bool(reductions(side))), list(reduction.terms[1:])
        if any(reducer.operation(at) != "add" or term.dtype != FLOAT32 for at, term in enumerate(reduction.terms)):
            return None
    else:
        return None
    (inner,), terms = nested, dict(reduction.axes).keys()
    sides = factors_in(inner)
    if not sides or len(inner.axes) != 1 or inner.where is not TRUE or inner.init != (ZERO,):
        return None
    query, key = sorted(sides, key=lambda side: not side.variables.isdisjoint(terms))
    most = MOST_ROUNDINGS if narrowest_float(query, key) == FLOAT32 else _MOST_FEATURES
    is_plain = all(reads(x) and all(read.static is not None for read in reads(x)) for x in (query, key, value))
    is_apart = query.variables.isdisjoint(terms) and not reductions(value, reduction.where)
    if is_plain and is_apart and 0 < (inner.axes[0].extent.constant or 0) <= most:
        return Chain(inner, query, key, weight, value, tuple(others), rounding)
    return None
