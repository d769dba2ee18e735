"""Differentiate one expression in reverse: the rule for each operation, and the branches around each node."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeAlias

from tilewright.dsl import scalars
from tilewright.dsl.conditions import FALSE, TRUE
from tilewright.dsl.dtypes import BOOL, exact_integers, is_float, working_dtype
from tilewright.dsl.expr import (
    COMPARISONS,
    Array,
    Call,
    Cast,
    Fail,
    Part,
    Read,
    Reduce,
    Select,
    call,
    cast,
    const,
    constant_value,
    select,
    split_condition,
    walk,
)
from tilewright.dsl.index import Cond
from tilewright.dsl.nodes import Expr
from tilewright.dsl.scalars import Scalar, unary, where

Path: TypeAlias = tuple[tuple[Expr, bool], ...]  # conditions from the outside in, each with the branch taken
_FLAT = COMPARISONS | {"floor", "ceil", "rint", "floordiv"}


def _second_wins(beats: Callable[[Any, Any], Any]) -> Callable[..., tuple[Any, ...]]:
    def rule(g: Any, _: Any, a: Any, b: Any) -> tuple[Any, ...]:
        second = beats(b, a) | (b != b) & (a == a)
        return where(second, 0, g), where(second, g, 0)

    return rule


def _power(g: Any, r: Any, a: Any, b: Any) -> tuple[Any, ...]:
    slope, limit, known = g * b * a ** (b - 1), exact_integers(b.dtype), constant_value(b.node)
    if known is None or abs(known) >= limit:  # there, b is even and b - 1 rounds to an even number
        slope = where((a < 0) & ((b > limit) | (b <= -limit)), -slope, slope)
    return where(b == 0, 0, slope), where((a == 0) & (b >= 0), 0, g * r * unary("log", a))


def _tanh(g: Any, r: Any, a: Any) -> tuple[Any, ...]:
    """`1 - r * r` cancels in the tails. The other form does so in its own slope, near 0."""
    small = unary("exp", -2 * abs(a))
    return (g * where(abs(a) < 1, 1 - r * r, 4 * small / (1 + small) ** 2),)


def _erf_slope(g: Any, a: Any) -> Any:
    return g * (2 / math.sqrt(math.pi)) * unary("exp", -a * a)


def _atan2(g: Any, _: Any, y: Any, x: Any) -> tuple[Any, ...]:
    """(x, -y) / (x * x + y * y), without squares that could overflow or vanish. The origin gets 0."""
    steep = abs(y) > abs(x)
    larger = where(steep, y, x)
    ratio = where(steep, x, y) / larger
    share = g / (1 + ratio * ratio)
    parts = where(steep, share * ratio, share), -where(steep, share, share * ratio)
    return tuple(where((x == 0) & (y == 0), 0, part / larger) for part in parts)


# From the gradient g of the result r, and the operands: the gradients of the operands.
_RULES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda g, r, a, b: (g, g),
    "sub": lambda g, r, a, b: (g, -g),
    "mul": lambda g, r, a, b: (g * b, g * a),
    "div": lambda g, r, a, b: (g / b, -g * (r / b)),
    "mod": lambda g, r, a, b: (g, -g * (a // b)),
    "pow": _power,
    "atan2": _atan2,
    "maximum": _second_wins(lambda b, a: b > a),
    "minimum": _second_wins(lambda b, a: b < a),
    "neg": lambda g, r, a: (-g,),
    "abs": lambda g, r, a: (where(a == 0, 0, where(a < 0, -g, g)),),
    "sqrt": lambda g, r, a: (g / (2 * r),),
    "rsqrt": lambda g, r, a: (g * (-0.5 * r / a),),
    "exp": lambda g, r, a: (g * r,),
    "expm1": lambda g, r, a: (g * unary("exp", a),),
    "log": lambda g, r, a: (g / a,),
    "log1p": lambda g, r, a: (g / (1 + a),),
    "tanh": _tanh,
    "erf": lambda g, r, a: (_erf_slope(g, a),),
    "erfc": lambda g, r, a: (-_erf_slope(g, a),),
    "sin": lambda g, r, a: (g * unary("cos", a),),
    "cos": lambda g, r, a: (-g * unary("sin", a),),
}


def add_all(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(lambda a, b: call("add", a, b), terms)


def or_zero(cond: Expr, value: Expr) -> Expr:
    return select(cond, value, const(0, value.dtype))


def then_also(first: Expr, second: Expr) -> Expr:
    """Both conditions, where `second` may read what only `first` makes safe to read."""
    if first is TRUE or isinstance(second, Cond):
        return call("and", first, second)
    return call("and", split_condition(first)[0], select(first, second, FALSE))


def condition(paths: Iterable[Path]) -> Expr:
    """Whether any of `paths` is taken."""
    always: Expr = TRUE
    each = [
        functools.reduce(then_also, [cond if taken else call("not", cond) for cond, taken in path], always)
        for path in paths
    ]
    return functools.reduce(lambda a, b: call("or", a, b), each)


def _merged(paths: Iterable[Path]) -> tuple[Path, ...]:
    """The same condition in fewer paths: both sides of a branch are the way to it."""
    kept = dict.fromkeys(paths)
    while True:
        joined = [path[:-1] for path in kept if path and (*path[:-1], (path[-1][0], not path[-1][1])) in kept]
        wider = [*kept, *joined]
        kept = {path: None for path in wider if not any(path[:n] in wider for n in range(len(path)))}
        if not joined:
            return tuple(kept)


def _ways_down(node: Expr, paths: tuple[Path, ...]) -> list[tuple[Path, ...]]:
    """The paths to each operand of `node`."""
    if not isinstance(node, Select):
        return [paths] * len(node.operands)
    cond = node.cond
    if isinstance(node.otherwise, Fail) and not isinstance(cond, Cond):  # the gradient refuses what the op refuses
        cond = Select(cond, TRUE, Fail(node.otherwise.message, BOOL))
    return [paths, *[tuple((*path, (cond, taken)) for path in paths) for taken in (True, False)]]


def evaluated_when(root: Expr) -> dict[Expr, tuple[Path, ...]]:
    """The paths to each node outside reductions, operands first."""
    found: dict[Expr, tuple[Path, ...]] = {root: ((),)}
    order = list(walk(root))
    for node in reversed(order):
        if node in found and not isinstance(node, Reduce):
            for operand, paths in zip(node.operands, _ways_down(node, found[node]), strict=True):
                found[operand] = _merged((*found.get(operand, ()), *paths))
    return {node: found[node] for node in order if node in found}


def varying(root: Expr, arrays: Collection[Array]) -> set[Expr]:
    """The nodes whose value has a slope in the elements of `arrays`."""
    found: set[Expr] = set()
    for node in walk(root):
        match node:
            case Read():
                varies = node.array in arrays
            case Call():
                varies = node.op not in _FLAT and not found.isdisjoint(node.args)
            case Cast():
                varies = node.value in found and is_float(node.dtype)
            case Select():
                varies = node.then in found or node.otherwise in found
            case Reduce():
                varies = is_float(node.dtype) and not found.isdisjoint(node.terms)
            case Part():
                varies = is_float(node.dtype) and not found.isdisjoint(node.reduction.terms)
            case _:
                varies = False
        if varies:
            found.add(node)
    return found


def _to_operands(node: Expr, gradient: Expr) -> list[Expr]:
    if not isinstance(node, Call):
        return [cast(gradient, working_dtype(operand.dtype)) for operand in node.operands]
    values = [Scalar(cast(value, gradient.dtype)) for value in (gradient, node, *node.args)]
    return [scalars.convert(part, gradient.dtype) for part in _RULES[node.op](*values)]


def gradients_of_reads(root: Expr, gradient: Expr, arrays: Collection[Array]) -> list[tuple[Read, Expr, Expr]]:
    """Each read of `arrays` in `root`, the condition under which it happens, and its gradient there.

    `root` holds no reductions. A branch that is not taken gives exactly 0, even where its slope is infinite or NaN.
    """
    varies, evaluated = varying(root, arrays), evaluated_when(root)
    incoming: dict[Expr, list[tuple[tuple[Path, ...], Expr]]] = {root: [(((),), gradient)]}
    results = []
    for node in reversed(evaluated):
        if node not in incoming or node not in varies:
            continue
        paths = evaluated[node] if isinstance(node, Read) else _merged(p for own, _ in incoming[node] for p in own)
        total = add_all(part if own == paths else or_zero(condition(own), part) for own, part in incoming[node])
        if isinstance(node, Read):
            results.append((node, condition(paths), total))
            continue
        flows = list(zip(node.operands, _ways_down(node, paths), _to_operands(node, total), strict=True))
        for operand, own, part in flows[isinstance(node, Select) :]:
            incoming.setdefault(operand, []).append((own, part))
    return results[::-1]
