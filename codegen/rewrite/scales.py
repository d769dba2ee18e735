"""Fold the constant scales and shifts that follow a sum of products into its weights and one bias.

(sum(x[i] * w[c, i]) + b[c] - mean[c]) * gain[c]    becomes    sum(x[i] * w'[c, i]) + b'[c]
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.dsl.analysis import Analysis, has_fixed_sizes
from tilewright.dsl.conditions import inside
from tilewright.dsl.dtypes import FLOAT32, FLOAT64
from tilewright.dsl.expr import Axis, Call, Const, Read, call, cast, const, constant_value, walk
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Index, fresh_var, product
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reference import evaluate_arrays
from tilewright.dsl.spec import as_extents
from tilewright.dsl.stages import Gather, Graph, as_written, totals_of
from tilewright.dsl.tensors import Compute, Constant

_ONE, _NOTHING = const(1, FLOAT64), const(0, FLOAT64)


def fold_scales(graph: Graph) -> Graph:
    return graph.with_gathers(_fold_scales)


def _fold_scales(stage: Gather, facts: Facts) -> Gather:
    """Only where all stays finite and no weight turns to zero, so that NaN and infinities spread as they did."""
    reduction, factors = stage.reduction, Analysis(stage).factors
    if not reduction or not factors or reduction.dtype not in (FLOAT32, FLOAT64) or len(stage.expressions) > 2:
        return stage
    if constant_value(reduction.init[0]) != 0:
        return stage
    (total,), (epilogue,) = totals_of(reduction), stage.epilogue
    facts = facts.over(stage.axes + reduction.axes)
    weights = next(
        (each for each in factors[::-1] if isinstance(each, Read) and isinstance(each.array, Constant)), None
    )
    if weights is None or weights.static is None:
        return stage
    top, scale, shift = _affine_chain(epilogue, total, weights, facts)
    # A dimension of the weights along which the scale varies is opened into the axes that index it; the rest stay.
    spanned: dict[Axis, Index] = {}
    source = list(weights.static)
    for dim, (index, extent) in enumerate(zip(weights.static, weights.array.shape, strict=True)):
        if index.variables & scale.variables:
            spanned |= {axis: axis.var.index for axis in stage.axes + reduction.axes if axis.var in index.variables}
        else:
            whole = Axis(fresh_var("i"), extent)
            spanned[whole], source[dim] = index, whole.var.index
    every, axes = Read(weights.array, tuple(source)), tuple(spanned)
    grows = product(axis.extent for axis in axes).offset > product(weights.array.shape).offset
    if scale is _ONE or grows or not _is_fixed(every, facts.over(axes)):
        return stage
    own = tuple(axis for axis in stage.axes if axis.var in shift.variables)
    old, factor, offset = _values(every, axes), _values(scale, axes), _values(shift, own)
    if old is None or factor is None or offset is None:
        return stage
    with np.errstate(all="ignore"):
        new, bias = (old * factor).astype(total.dtype), offset.astype(total.dtype)
    vanishes = (np.abs(new) < np.finfo(total.dtype).tiny) & (old != 0)
    if not (np.isfinite(new).all() and np.isfinite(bias).all() and factor.all()) or vanishes.any():
        return stage
    other = factors[0] if factors[1] is weights else factors[1]
    term = call("mul", other, _stored(weights.array.name, new, spanned.values()))
    result: Expr = total
    if shift is not _NOTHING:
        result = call("add", total, _stored(f"{weights.array.name}_shift", bias, [axis.var.index for axis in own]))
    return replace(stage, epilogue=(swap(epilogue, {top: result}),), reduction=reduction.having(terms=(term,)))


def _is_fixed(expr: Expr, facts: Facts) -> bool:
    """Whether it is arithmetic on constants that can be evaluated at every point."""
    return all(
        isinstance(node.array, Constant)
        and node.static is not None
        and facts.proves(inside(node.static, node.array.shape))
        if isinstance(node, Read)
        else isinstance(node, Const | Call | Index)
        for node in walk(expr)
    )


def _affine_chain(body: Expr, total: Expr, weights: Read, facts: Facts) -> tuple[Expr, Expr, Expr]:
    """The highest node that is `total * scale + shift` and is the only way to `total`; with those two, in float64."""
    edges = [(operand, node) for node in walk(body) for operand in node.operands]
    uses, users = Counter(operand for operand, _ in edges), dict(edges)
    top: Expr = total
    scale, shift = _ONE, _NOTHING
    while uses[top] == 1 and isinstance(user := users[top], Call) and user.op in ("add", "sub", "mul", "div"):
        is_first = user.args[0] is top
        other = user.args[is_first]
        if not _is_fixed(other, facts) or not other.variables <= weights.variables or user.op == "div" and not is_first:
            break
        other = cast(other, FLOAT64)
        if user.op in ("mul", "div"):
            scale, shift = call(user.op, scale, other), shift if shift is _NOTHING else call(user.op, shift, other)
        elif is_first or user.op == "add":
            shift = call(user.op, shift, other)
        else:
            scale, shift = call("neg", scale), call("sub", other, shift)
        top = user
    return top, scale, shift


def _values(expr: Expr, axes: tuple[Axis, ...]) -> Any:
    """With a dimension for each of `axes`, of length 1 where `expr` does not move; None if a size is symbolic."""
    used = tuple(axis for axis in axes if axis.var in expr.variables)
    array = Compute("", tuple(axis.extent for axis in used), expr.dtype, used, expr)
    if not has_fixed_sizes(as_written(array)):
        return None
    return evaluate_arrays([array])[0].reshape([axis.extent.offset if axis in used else 1 for axis in axes])


def _stored(name: str, data: Any, indices: Iterable[Index]) -> Read:
    array = Constant(name, as_extents(data.shape), data.dtype, np.array(data, order="C"))
    array.data.flags.writeable = False
    return Read(array, tuple(indices))
