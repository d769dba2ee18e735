"""Declaring the stages that gradients are made of."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.dsl.dtypes import INT32, INT64
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import OPEN, Array, Axis, Read, Reduce, Reducer, cast, fresh_axes, row_major, substitute
from tilewright.dsl.grad_rules import or_zero
from tilewright.dsl.index import fresh_var, product
from tilewright.dsl.nodes import Expr
from tilewright.dsl.recording import recording
from tilewright.dsl.reducers import reduce_with
from tilewright.dsl.stages import positions
from tilewright.dsl.tensors import Compute

Axes = tuple[Axis, ...]


def renamed(axes: Axes, *exprs: Expr) -> tuple[Axes, list[Expr]]:
    """Axes of their own for a new stage or reduction, and `exprs` in terms of them."""
    fresh, values = fresh_axes(axes)
    return fresh, [substitute(expr, values) for expr in exprs]


def declared(stage: Array, name: str) -> Array:
    recording().add_stage(stage)
    stage.name = name  # set afterwards, so that a result is still called "out"
    return stage


def new_compute(axes: Axes, body: Expr, name: str) -> Array:
    own, (body,) = renamed(axes, body)
    return declared(Compute("", tuple(axis.extent for axis in axes), body.dtype, own, body), name)


def stored_as(value: Expr, scope: Axes, guard: Expr, name: str) -> Read:
    """A read of a new stage that holds `value` wherever `guard` holds."""
    body = or_zero(guard, value)
    axes = tuple(axis for axis in scope if axis.var in body.variables)
    require_bounded(axes)
    return Read(new_compute(axes, body, name), positions(axes))


def require_bounded(axes: Axes) -> None:
    for var in [var for var, extent in axes if extent is OPEN]:
        raise Error(
            f"this gradient needs a value stored for each {var}, whose extent depends on data: "
            "give the reduction its greatest extent, and leave terms out with where="
        )


def new_reduction(reducer: Reducer, axes: Axes, terms: Sequence[Expr], where: Expr) -> Reduce:
    """A reduction with axes of its own."""
    own, (where, *terms) = renamed(axes, where, *terms)
    return reduce_with(reducer, own, terms, where)


def point_number(axes: Axes) -> Expr:
    """The row-major number of a point."""
    count = product(axis.extent for axis in axes).constant
    return cast(row_major(axes), INT32 if count is not None and count < 2**31 else INT64)


def own_axes(array: Array, names: Sequence[str]) -> Axes:
    return tuple(Axis(fresh_var(name), extent) for name, extent in zip(names, array.shape, strict=True))
