"""Derive the stages of a gradient from those of an op.

The gradient of a read is a scatter to where it read, and that of a scatter is a read of where it wrote. The results
are ordinary stages, so the compiler turns them into gathers and schedules them like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.dsl.conditions import TRUE, all_of, conjuncts, within
from tilewright.dsl.dtypes import INT32, INT64, working_dtype
from tilewright.dsl.expr import (
    Array,
    Axis,
    Cast,
    Read,
    Reduce,
    Reducer,
    Select,
    call,
    cast,
    const,
    fresh_axes,
    reads,
    replace,
    row_major,
    select,
    split_condition,
    substitute,
)
from tilewright.dsl.grad_rules import (
    add_all,
    condition,
    evaluated_when,
    gradients_of_reads,
    or_zero,
    then_also,
    varying,
)
from tilewright.dsl.handles import axis_names, in_range
from tilewright.dsl.index import ONE, ZERO, Cond, Index, Var, fresh_var, product
from tilewright.dsl.nodes import Expr
from tilewright.dsl.recording import recording
from tilewright.dsl.reducers import adding, first_extreme, greatest, least, reduce_with
from tilewright.dsl.tensors import Compute, Scattered, expressions, topological

Axes = tuple[Axis, ...]


class _Share(NamedTuple):
    """Part of the gradient of a tensor: `value`, at the position `variables` (None along an axis of size 1)."""

    variables: tuple[Var | None, ...]
    value: Expr


def _renamed(axes: Axes, *exprs: Expr) -> tuple[Axes, list[Expr]]:
    """Axes of their own for a new stage or reduction, and `exprs` in terms of them."""
    fresh, values = fresh_axes(axes)
    return fresh, [substitute(expr, values) for expr in exprs]


def _point(axes: Axes) -> tuple[Index, ...]:
    return tuple(axis.var.index for axis in axes)


def _added(stage: Array, name: str) -> Array:
    recording().add_stage(stage)
    stage.name = name  # set afterwards, so that a result is still called "out"
    return stage


def _compute(axes: Axes, body: Expr, name: str) -> Array:
    own, (body,) = _renamed(axes, body)
    return _added(Compute("", tuple(axis.extent for axis in axes), body.dtype, own, body), name)


def _stored(value: Expr, scope: Axes, guard: Expr, name: str) -> Read:
    """A read of a new stage that holds `value` wherever `guard` holds."""
    body = or_zero(guard, value)
    axes = tuple(axis for axis in scope if axis.var in body.variables)
    return Read(_compute(axes, body, name), _point(axes))


def _reduce(reducer: Reducer, axes: Axes, terms: Sequence[Expr], where: Expr) -> Reduce:
    """A reduction with axes of its own."""
    own, (where, *terms) = _renamed(axes, where, *terms)
    return reduce_with(reducer, own, terms, where)


def _position(axes: Axes) -> Expr:
    """The row-major number of a point."""
    count = product(axis.extent for axis in axes).constant
    return cast(row_major(axes), INT32 if count is not None and count < 2**31 else INT64)


def _own_axes(array: Array, names: Sequence[str]) -> Axes:
    return tuple(Axis(fresh_var(name), extent) for name, extent in zip(names, array.shape, strict=True))


def _start_at_targets(stage: Scattered) -> Expr:
    """`init` where each point lands. A target may be loaded, and so cannot take the place of an axis."""
    if not stage.cells:
        return stage.init
    return Read(_compute(stage.cells, stage.init, "start"), stage.at)


class _Backward:
    def __init__(self, sources: Sequence[Array]) -> None:
        self.varies = set(sources)
        self.shares: dict[Array, list[_Share]] = {}

    def add_whole(self, array: Array, gradient: Array) -> None:
        axes = _own_axes(array, axis_names(array))
        value = cast(Read(gradient, _point(axes)), working_dtype(array.dtype))
        self.shares.setdefault(array, []).append(_Share(tuple(axis.var for axis in axes), value))

    def total(self, array: Array) -> tuple[Axes, Expr]:
        """The sum of the shares of `array`."""
        shares = self.shares.get(array, [])
        names = axis_names(array)
        if shares and not isinstance(array, Compute):
            names = [var.name if var else name for var, name in zip(shares[0].variables, names, strict=True)]
        axes = _own_axes(array, names)
        terms = [
            substitute(value, {var: axis.var.index for var, axis in zip(variables, axes, strict=True) if var})
            for variables, value in shares
        ]
        return axes, add_all(terms or [const(0, working_dtype(array.dtype))])

    def _gradient(self, array: Array) -> Callable[[Sequence[Expr]], Expr]:
        """How to read the gradient of `array`, all of whose consumers are done."""
        axes, value = self.total(array)
        read = value.value if isinstance(value, Cast) else value
        whole = isinstance(read, Read) and read.indices == _point(axes)
        source = read.array if whole and isinstance(read, Read) else _compute(axes, value, f"d_{array.name or 'stage'}")
        return lambda at: cast(Read(source, tuple(at)), value.dtype)

    def stage(self, stage: Array) -> None:
        if stage not in self.shares:
            return
        gradient = self._gradient(stage)
        if isinstance(stage, Scattered):
            self._scatter(stage, gradient)
        elif isinstance(stage, Compute):
            body, here = stage.body, gradient(_point(stage.axes))
            match body:
                case Select(cond, Reduce() as reduction, otherwise) if not otherwise.operands and not reads(otherwise):
                    self._reduction(reduction, here, stage.axes, cond)
                case Reduce():
                    self._reduction(body, here, stage.axes, TRUE)
                case _:  # the op now shares the stored reductions with its gradient
                    stage.body = self._expression(body, here, stage.axes, TRUE)

    def _expression(self, root: Expr, gradient: Expr, scope: Axes, guard: Expr) -> Expr:
        """Pass `gradient` on to what `root` reads. Returns `root` with each reduction made a stage."""
        stored: dict[Expr, Read] = {}
        for node, paths in evaluated_when(root).items():
            if isinstance(node, Reduce):
                needed = then_also(guard, replace(condition(paths), stored))
                stored[node] = _stored(node, scope, needed, node.reducer.name)
                if node in varying(node, self.varies):
                    self.varies.add(stored[node].array)
        root = replace(root, stored)
        for read, when, value in gradients_of_reads(root, gradient, self.varies):
            self._read(read, value, scope, then_also(guard, when))
        for read in stored.values():
            self.stage(read.array)
        return root

    def _read(self, read: Read, value: Expr, scope: Axes, guard: Expr) -> None:
        array, extents = read.array, dict(scope)
        variables = [index.atom if isinstance(index, Index) else None for index in read.indices]
        direct = [
            var if isinstance(var, Var) and extents.get(var) is extent and variables.count(var) == 1 else None
            for var, extent in zip(variables, array.shape, strict=True)
        ]
        if all(var or (i, n) == (ZERO, ONE) for var, i, n in zip(direct, read.indices, array.shape, strict=True)):
            summed = tuple(axis for axis in scope if axis.var not in direct)
            total = _reduce(adding(value.dtype), summed, [value], guard) if summed else or_zero(guard, value)
            self.shares.setdefault(array, []).append(_Share(tuple(direct), total))
            return
        static, data = split_condition(guard)
        landed = all_of(within(i, n) for i, n in zip(read.indices, array.shape, strict=True) if isinstance(i, Index))
        if read.static is not None:  # a scatter drops targets outside without being told
            guard = call("and", all_of(part for part in conjuncts(static) if part not in conjuncts(landed)), data)
        over, (value, guard, *at) = _renamed(scope, value, guard, *read.indices)
        reducer = adding(value.dtype)
        spread = Scattered("", array.shape, value.dtype, over, tuple(at), value, guard, reducer, reducer.init[0])
        self.add_whole(array, _added(spread, f"d_{array.name or 'stage'}_part"))

    def _reduction(self, node: Reduce, gradient: Expr, scope: Axes, guard: Expr) -> None:
        term, where, operation = node.terms[0], node.where, node.reducer.operation()
        if operation in ("maximum", "minimum"):
            if isinstance(term, Select) and isinstance(term.cond, Cond) and term.otherwise is node.reducer.init[0]:
                where, term = call("and", where, term.cond), term.then  # padding must not win a tie
            position = _position(node.axes)
            extreme = (greatest if operation == "maximum" else least)(term.dtype)
            first = _reduce(first_extreme(extreme, position.dtype), node.axes, [position, term], where)
            where = call("and", where, call("eq", _stored(first, scope, guard, first.reducer.name), position))
        elif operation == "mul":
            gradient = call("mul", gradient, cast(self._other_factors(node, scope, guard), gradient.dtype))
        self._expression(term, gradient, scope + node.axes, then_also(guard, where))

    def _other_factors(self, node: Reduce, scope: Axes, guard: Expr) -> Expr:
        """The product of all terms but the current one, which may be 0."""
        is_zero = call("eq", node.terms[0], const(0, node.dtype))
        factor = select(is_zero, const(1, node.dtype), node.terms[0])
        nonzero = _stored(_reduce(node.reducer, node.axes, [factor], node.where), scope, guard, "nonzero_product")
        counted = _reduce(adding(INT64), node.axes, [cast(is_zero, INT64)], node.where)
        zeros = _stored(counted, scope, guard, "zeros")
        return or_zero(call("eq", zeros, cast(is_zero, INT64)), call("div", nonzero, factor))

    def _scatter(self, stage: Scattered, gradient_at: Callable[[Sequence[Expr]], Expr]) -> None:
        gradient, cell = gradient_at(stage.at), _point(stage.cells)
        init_varies = stage.init in varying(stage.init, self.varies)
        guard = then_also(stage.where, in_range(list(zip(stage.at, stage.shape, strict=True))))
        operation = stage.reducer.operation()
        if operation == "add":
            stage.value = self._expression(stage.value, gradient, stage.over, guard)
            if init_varies:
                self._expression(stage.init, gradient_at(cell), stage.cells, TRUE)
            return
        position, value, competes = _position(stage.over), stage.value, guard
        if operation:
            if not isinstance(value, Read):  # computed twice, it might round differently and match nothing
                stage.value = _stored(value, stage.over, guard, "candidates")
            start = _start_at_targets(stage)
            ordered = (start, stage.value) if operation == "maximum" else (stage.value, start)
            ties = call("and", call("eq", stage.value, Read(stage, stage.at)), call("lt", *ordered))
            is_nan = call("ne", stage.value, stage.value)
            if stage.cells:  # a NaN in `init` came first
                is_nan = call("and", is_nan, call("eq", start, start))
            competes = then_also(guard, call("or", ties, is_nan))
        over, (label, competes, *at) = _renamed(stage.over, position, competes, *stage.at)
        pick = (least if operation else greatest)(position.dtype)  # the first of equal extremes, but the last to be set
        winner = Scattered("", stage.shape, position.dtype, over, tuple(at), label, competes, pick, pick.init[0])
        won = call("eq", Read(_added(winner, "winner"), stage.at), position)
        self._expression(value, gradient, stage.over, then_also(guard, won))
        if init_varies:
            self._expression(stage.init, gradient_at(cell), stage.cells, call("eq", Read(winner, cell), pick.init[0]))


def pull_back(outputs: Sequence[Array], gradients: Sequence[Array], sources: Sequence[Array]) -> list[Array]:
    """Add to the current recording the gradient of each of `sources`, given that of each of `outputs`."""
    backward = _Backward(sources)
    stages = [array for array in topological(outputs) if array not in sources]
    for stage in stages:
        values = (stage.value, stage.init) if isinstance(stage, Scattered) else expressions(stage)[:1]
        if any(value in varying(value, backward.varies) for value in values):
            backward.varies.add(stage)
    for output, gradient in zip(outputs, gradients, strict=True):
        if output in backward.varies:
            backward.add_whole(output, gradient)
    for stage in reversed(stages):
        with recording().placed_at(recording().stage_lines.get(stage)):
            backward.stage(stage)
    totals = [(source, *backward.total(source)) for source in sources]
    return [_compute(axes, cast(value, source.dtype), f"d_{source.name}") for source, axes, value in totals]
