"""Simplification that needs ranges: of indices, of conditions, and of the expressions that hold them."""

from __future__ import annotations

import math

from tilewright.dsl import dtypes
from tilewright.dsl.conditions import (
    FALSE,
    TRUE,
    AllOf,
    Comparison,
    Junction,
    NonNegative,
    all_of,
    any_of,
    bound_on_dividend,
    map_indices,
    negate,
    non_negative,
)
from tilewright.dsl.expr import COMPARISONS, Call, Cast, Const, Reduce, Select, call, cast, constant_value, select
from tilewright.dsl.facts import INF, Facts
from tilewright.dsl.index import (
    ZERO,
    Atom,
    Choice,
    Cond,
    Div,
    Index,
    Max,
    Min,
    Mod,
    as_index,
    factors_of,
    linear,
    product,
    rebuild_atom,
)
from tilewright.dsl.nodes import Expr
from tilewright.dsl.ranges import range_whatever_is_read


def simplify_index(index: Index, facts: Facts) -> Index:
    result: Index | None = facts.simplified.get(index)
    if result is None:
        terms: list[tuple[Atom, int]] = []
        canonical = facts.canonical(index)
        offset = canonical.offset
        for atom, k in canonical.terms:
            simple = _simplify_atom(atom, facts)
            terms += [(inner, j * k) for inner, j in simple.terms]
            offset += simple.offset * k
        result = facts.simplified[index] = _recombine(linear(terms, offset), facts)
    return result


def _simplify_atom(atom: Atom, facts: Facts) -> Index:
    result: Index | None = facts.simplified.get(atom)
    if result is None:
        lo, hi = facts.interval(atom.index)
        if lo == hi:
            result = as_index(lo)
        elif atom in facts.units:
            result = atom.index
        else:
            result = rebuild_atom(atom, [simplify_index(part, facts) for part in atom.parts])
            result = _resolve(atom, facts) if result is atom.index else simplify_index(result, facts)
        facts.simplified[atom] = result
    return result


def _resolve(atom: Atom, facts: Facts) -> Index:
    match atom:
        case Div(value, divisor) | Mod(value, divisor):
            divided = _divide_by_size(value, divisor, facts) if divisor.terms else _divide(value, divisor.offset, facts)
            if divided:
                return simplify_index(divided[isinstance(atom, Mod)], facts)
            for inner, k in value.terms if isinstance(atom, Div) and not divisor.terms else ():
                if isinstance(inner, Mod) and not inner.right.terms:  # (a - a % d) // d == a // d
                    opened = (
                        value + (inner.left - inner.left // inner.right * inner.right - inner.index) * k
                    ) // divisor
                    if _divisions(opened) < _divisions(atom.index):
                        return simplify_index(opened, facts)
        case Min(left, right) | Max(left, right):
            for small, large in ((left, right), (right, left)):
                if facts.non_negative(large - small):
                    return small if isinstance(atom, Min) else large
        case Choice(test, then, otherwise):
            if facts.non_negative(test):
                return then
            if facts.non_negative(-test - 1):
                return otherwise
    return atom.index


def _divide(value: Index, divisor: int, facts: Facts) -> tuple[Index, Index] | None:
    """Quotient and remainder by (g * a + b) // (g * d) == a // d, where 0 <= b < g."""
    for step in sorted({divisor} | {math.gcd(divisor, k) for _, k in value.terms} - {1}, reverse=True):
        small = Index(tuple(term for term in value.terms if term[1] % step), value.offset)
        lo, hi = facts.interval(small)
        if lo > -INF and hi < INF and lo // step == hi // step:
            large = (value - small) // step + lo // step
            return large // (divisor // step), large % (divisor // step) * step + small - lo // step * step
    return None


def _divide_by_size(value: Index, divisor: Index, facts: Facts) -> tuple[Index, Index] | None:
    """Quotient and remainder by (d * a + b) // d == a + b // d, where d > 0."""
    if not facts.non_negative(divisor - 1):
        return None
    leading, scale = max(divisor.terms, key=lambda term: len(factors_of(term[0])))
    whole = ZERO
    for atom, k in value.terms:
        others = list(factors_of(atom))
        if k % scale == 0 and all(others.count(f) >= factors_of(leading).count(f) for f in factors_of(leading)):
            for factor in factors_of(leading):
                others.remove(factor)
            whole += product(other.index for other in others) * (k // scale)
    for quotient in (whole, ZERO):
        rest = value - quotient * divisor
        if facts.non_negative(rest) and facts.non_negative(divisor - 1 - rest):
            return quotient, rest
    return None


def _recombine(index: Index, facts: Facts) -> Index:
    """d * (a // d) + a % d == a, where d > 0: this undoes the fusing of loops in a flat offset."""
    for atom, k in index.terms if len(index.terms) > 1 else ():
        factors = factors_of(atom)
        for mod in factors:
            if isinstance(mod, Mod) and facts.non_negative(mod.right - 1):
                scale = product(factor.index for factor in factors if factor is not mod) * k
                quotient = simplify_index(mod.left // mod.right, facts)
                joined = index + (mod.left - quotient * mod.right - mod.index) * scale
                if _divisions(joined) < _divisions(index) - 1 and factors.count(mod) == 1:
                    return _recombine(joined, facts)
    return index


def _divisions(index: Index) -> int:
    return sum(isinstance(atom, Div | Mod) for atom in index.atoms())


def simplify_cond(cond: Cond, facts: Facts) -> Cond:
    result: Cond | None = facts.simplified.get(cond)
    if result is None:
        if facts.proves(cond):
            result = TRUE
        elif isinstance(cond, Junction):
            parts = _tightest([simplify_cond(part, facts) for part in cond.parts], isinstance(cond, AllOf))
            result = all_of(parts) if isinstance(cond, AllOf) else any_of(parts)
        else:
            result = _without_quotient(map_indices(cond, lambda index: simplify_index(index, facts)), facts)
            if isinstance(result, Comparison):
                result = TRUE if facts.proves(result) else FALSE if facts.proves(negate(result)) else result
        facts.simplified[cond] = result
    return result


def _tightest(parts: list[Cond], conjunction: bool) -> list[Cond]:
    """Of limits that differ only in their constant, keep the one that decides."""
    kept: dict[object, Cond] = {}
    for part in parts:
        key = part.index.terms if isinstance(part, NonNegative) else part
        rival = kept.setdefault(key, part)
        if isinstance(part, NonNegative) and isinstance(rival, NonNegative):
            kept[key] = part if (part.index.offset < rival.index.offset) == conjunction else rival
    return list(kept.values())


def _without_quotient(cond: Cond, facts: Facts) -> Cond:
    """Make a bound on a lone quotient one on its dividend. a - a % d counts as d * (a // d)."""
    if isinstance(cond, NonNegative):
        for atom, k in cond.index.terms:
            rest = cond.index - atom.index * k
            if isinstance(atom, Mod) and not atom.right.terms:
                opened = rest + (atom.left - atom.left // atom.right * atom.right) * k
                if len(opened.terms) < len(cond.index.terms):
                    return _without_quotient(non_negative(opened), facts)
            alone = abs(k) == 1 and all(var.is_size for var in rest.variables)
            if isinstance(atom, Div) and alone and atom not in facts.units and facts.non_negative(atom.right - 1):
                return non_negative(bound_on_dividend(atom, k, rest))
    return cond


def simplify(expr: Expr, facts: Facts) -> Expr:
    """An expression with the same value wherever `facts` hold."""
    if isinstance(expr, Index):
        return simplify_index(expr, facts)
    if isinstance(expr, Cond):
        return simplify_cond(expr, facts)
    result: Expr | None = facts.simplified.get(expr)
    if result is None:
        result = facts.simplified[expr] = _simplify_node(expr, facts)
    return result


def _simplify_node(expr: Expr, facts: Facts) -> Expr:
    if isinstance(expr, Select):
        cond = simplify(expr.cond, facts)
        if cond in (TRUE, FALSE):
            return simplify(expr.then if cond is TRUE else expr.otherwise, facts)
    if isinstance(expr, Reduce):
        inner = facts.over(expr.axes)
        count = len(expr.terms) + 1  # `init` counts even where there is no term
        inside = [simplify(part, inner) for part in expr.operands[:count]]
        return expr.rebuild([*inside, *[simplify(part, facts) for part in expr.init]])
    node = expr.rebuild([simplify(operand, facts) for operand in expr.operands])
    match node:
        case Select(outer, Select(inner_cond, then, inner_otherwise), otherwise) if inner_otherwise is otherwise:
            if isinstance(outer, Cond) and isinstance(inner_cond, Cond):
                return select(simplify_cond(all_of([outer, inner_cond]), facts), then, otherwise)
        case Cast(Select(cond, then, otherwise), dtype) if isinstance(otherwise, Const | Index):
            return select(cond, cast(then, dtype), cast(otherwise, dtype))
        case Call(op, (left, right)) if op in COMPARISONS and left.dtype == dtypes.INT64:
            if op in ("lt", "le"):  # an index that was clipped, or is a byte, needs no check
                low, high = (range_whatever_is_read(side, facts) for side in (left, right))
                if low.greatest + (op == "lt") <= high.least:
                    return TRUE
            for dtype in (dtypes.INT32, dtypes.UINT32):  # twice the lanes of int64
                if _fits(left, dtype, facts) and _fits(right, dtype, facts):
                    return call(op, *[cast(a.value if isinstance(a, Cast) else a, dtype) for a in (left, right)])
    return node


def _fits(value: Expr, dtype: dtypes.DType, facts: Facts) -> bool:
    if isinstance(value, Index):
        lo, hi = facts.interval(value)
    elif isinstance(value, Cast) and not dtypes.is_float(value.value.dtype):
        lo, hi = dtypes.value_range(value.value.dtype)
    elif (lo := constant_value(value)) is not None:
        hi = lo
    else:
        return False
    least, greatest = dtypes.value_range(dtype)
    return bool(least <= lo and hi <= greatest)
