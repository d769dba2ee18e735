"""Derive the stages of a gradient from those of an op.

The gradient of a read is a scatter to where it read, and that of a scatter is a read of where it wrote. The results
are ordinary stages, so the compiler turns them into gathers and schedules them like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.dsl.conditions import TRUE, all_of, conjuncts, less, within
from tilewright.dsl.dtypes import INT64, is_float, working_dtype
from tilewright.dsl.expr import (
    Array,
    Cast,
    Read,
    Reduce,
    Select,
    call,
    cast,
    const,
    outermost_reductions,
    reads,
    replace,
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
from tilewright.dsl.grad_scans import as_scan, backward_scan, cells_of, first_step, one_step_earlier, reading, with_step
from tilewright.dsl.grad_stages import (
    Axes,
    declared,
    new_compute,
    new_reduction,
    own_axes,
    point_number,
    renamed,
    stored_as,
)
from tilewright.dsl.handles import axis_names, in_range
from tilewright.dsl.index import ONE, ZERO, Cond, Index, Var
from tilewright.dsl.nodes import Expr
from tilewright.dsl.recording import recording
from tilewright.dsl.reducers import adding, extreme_of, first_extreme, greatest, least, taken_apart
from tilewright.dsl.scans import declare_scan
from tilewright.dsl.stages import positions
from tilewright.dsl.tensors import Compute, Recurrence, Scanned, Scattered, expressions, topological


class _Share(NamedTuple):
    """Part of the gradient of a tensor: `value`, at the position `variables` (None along an axis of size 1)."""

    variables: tuple[Var | None, ...]
    value: Expr


def _start_at_targets(stage: Scattered) -> Expr:
    """`init` where each point lands. A target may be loaded, and so cannot take the place of an axis."""
    if not stage.cells:
        return stage.init
    return Read(new_compute(stage.cells, stage.init, "start"), stage.at)


def _has_rule(reduction: Reduce) -> bool:
    return len(reduction.terms) == 1 and reduction.reducer.operation() in ("add", "mul", "maximum", "minimum")


def _is_number(value: Expr) -> bool:
    return not value.operands and not reads(value)


def _with_totals_apart(root: Expr) -> Expr:
    """Totals that owe nothing to each other are differentiated one by one."""
    swaps: dict[Expr, Expr] = {}
    for node in outermost_reductions(root):
        if len(node.init) > 1 and (parts := taken_apart(node)):
            swaps.update(zip(node.totals, parts, strict=True))
    return replace(root, swaps)


class _Backward:
    def __init__(self, sources: Sequence[Array]) -> None:
        self.varies = set(sources)
        self.shares: dict[Array, list[_Share]] = {}

    def add_whole(self, array: Array, gradient: Array) -> None:
        axes = own_axes(array, axis_names(array))
        value = cast(Read(gradient, positions(axes)), working_dtype(array.dtype))
        self.shares.setdefault(array, []).append(_Share(tuple(axis.var for axis in axes), value))

    def total(self, array: Array) -> tuple[Axes, Expr]:
        """The sum of the shares of `array`."""
        shares = self.shares.get(array, [])
        names = axis_names(array)
        if shares and not isinstance(array, Compute):
            names = [var.name if var else name for var, name in zip(shares[0].variables, names, strict=True)]
        axes = own_axes(array, names)
        terms = [
            substitute(value, {var: axis.var.index for var, axis in zip(variables, axes, strict=True) if var})
            for variables, value in shares
        ]
        return axes, add_all(terms or [const(0, working_dtype(array.dtype))])

    def _gradient(self, array: Array) -> Callable[[Sequence[Expr]], Expr]:
        """How to read the gradient of `array`, all of whose consumers are done."""
        axes, value = self.total(array)
        read = value.value if isinstance(value, Cast) else value
        whole = isinstance(read, Read) and read.indices == positions(axes)
        source = (
            read.array if whole and isinstance(read, Read) else new_compute(axes, value, f"d_{array.name or 'stage'}")
        )
        return lambda at: cast(Read(source, tuple(at)), value.dtype)

    def stages(self, stages: Sequence[Array]) -> None:
        """`stages` are in the order in which they are computed. The states of a scan are done together."""
        scans: dict[Recurrence, list[Scanned]] = {}
        for stage in stages:
            if isinstance(stage, Scanned):
                scans.setdefault(stage.recurrence, []).append(stage)
        for stage in reversed(stages):
            with recording().placed_at(recording().stage_lines.get(stage)):
                if not isinstance(stage, Scanned):
                    self._stage(stage)
                elif stage is scans[stage.recurrence][0] and any(x in self.shares for x in scans[stage.recurrence]):
                    self._scan(stage.recurrence, scans[stage.recurrence])

    def _scan(self, recurrence: Recurrence, used: Sequence[Scanned]) -> None:
        axes, known = recurrence.axes, {result.position: result for result in used}
        results = [known.get(each.position, each) for each in declare_scan(recurrence)]
        earlier = list(map(one_step_earlier, results))
        floats = [result.position for result in results if is_float(result.dtype)]
        self.varies.update(earlier[at] for at in floats)
        totals = [
            Scanned("", results[at].shape, working_dtype(results[at].dtype), recurrence, n)
            for n, at in enumerate(floats)
        ]
        for at, total in zip(floats, totals, strict=True):
            step = reading(recurrence, recurrence.states[at].next, earlier)
            self._expression(
                step, Read(declared(total, f"d_{results[at].name or 'scan'}"), positions(axes)), axes, TRUE
            )
        given = [self._gradient(results[at])(positions(axes)) for at in floats]
        passed = [self._gradient(earlier[at]) for at in floats]
        backward = backward_scan(recurrence, given, [each(positions(axes)) for each in passed], totals)
        for total in totals:
            total.recurrence = backward
        cells, has_steps = cells_of(recurrence), less(0, axes[recurrence.along].extent)
        for at, each in zip(floats, passed, strict=True):
            at_first = each(with_step(recurrence, positions(cells), first_step(recurrence)))
            self._expression(recurrence.states[at].start, at_first, cells, has_steps)

    def _stage(self, stage: Array) -> None:
        if stage not in self.shares:
            return
        gradient = self._gradient(stage)
        if isinstance(stage, Scattered):
            self._scatter(stage, gradient)
        elif isinstance(stage, Compute):
            body, here = stage.body, gradient(positions(stage.axes))
            match body:
                case Select(cond, Reduce() as reduction, otherwise) if _has_rule(reduction) and _is_number(otherwise):
                    self._reduction(reduction, here, stage.axes, cond)
                case Reduce() if _has_rule(body):
                    self._reduction(body, here, stage.axes, TRUE)
                case _:  # the op now shares the stored reductions with its gradient
                    stage.body = self._expression(body, here, stage.axes, TRUE)

    def _expression(self, root: Expr, gradient: Expr, scope: Axes, guard: Expr) -> Expr:
        """Pass `gradient` on to what `root` reads. Returns `root` with each reduction made a stage."""
        root = _with_totals_apart(root)
        stored: dict[Expr, Expr] = {}
        stages: list[Array] = []
        for node, paths in evaluated_when(root).items():
            if isinstance(node, Reduce):
                needed = then_also(guard, replace(condition(paths), stored))
                if _has_rule(node) or extreme_of(node.reducer):
                    stored[node] = read = stored_as(node, scope, needed, node.reducer.name)
                    made: Sequence[Array] = [read.array]
                else:
                    made, totals = as_scan(node, scope, needed)
                    stored.update(zip(node.totals, totals, strict=True))
                stages += made
                if any(total in varying(total, self.varies) for total in node.totals):
                    self.varies.update(array for array in made if is_float(array.dtype))
        root = replace(root, stored)
        for read, when, value in gradients_of_reads(root, gradient, self.varies):
            self._read(read, value, scope, then_also(guard, when))
        self.stages(stages)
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
            total = new_reduction(adding(value.dtype), summed, [value], guard) if summed else or_zero(guard, value)
            self.shares.setdefault(array, []).append(_Share(tuple(direct), total))
            return
        static, data = split_condition(guard)
        landed = all_of(within(i, n) for i, n in zip(read.indices, array.shape, strict=True) if isinstance(i, Index))
        if read.static is not None:  # a scatter drops targets outside without being told
            guard = call("and", all_of(part for part in conjuncts(static) if part not in conjuncts(landed)), data)
        over, (value, guard, *at) = renamed(scope, value, guard, *read.indices)
        reducer = adding(value.dtype)
        spread = Scattered("", array.shape, value.dtype, over, tuple(at), value, guard, reducer, reducer.init[0])
        self.add_whole(array, declared(spread, f"d_{array.name or 'stage'}_part"))

    def _reduction(self, node: Reduce, gradient: Expr, scope: Axes, guard: Expr) -> None:
        term, where, operation = node.terms[0], node.where, node.reducer.operation()
        if operation in ("maximum", "minimum"):
            if isinstance(term, Select) and isinstance(term.cond, Cond) and term.otherwise is node.reducer.init[0]:
                where, term = call("and", where, term.cond), term.then  # padding must not win a tie
            position = point_number(node.axes)
            extreme = (greatest if operation == "maximum" else least)(term.dtype)
            first = new_reduction(first_extreme(extreme, position.dtype), node.axes, [position, term], where)
            where = call("and", where, call("eq", stored_as(first, scope, guard, first.reducer.name), position))
        elif operation == "mul":
            gradient = call("mul", gradient, cast(self._other_factors(node, scope, guard), gradient.dtype))
        self._expression(term, gradient, scope + node.axes, then_also(guard, where))

    def _other_factors(self, node: Reduce, scope: Axes, guard: Expr) -> Expr:
        """The product of all terms but the current one, which may be 0."""
        is_zero = call("eq", node.terms[0], const(0, node.dtype))
        factor = select(is_zero, const(1, node.dtype), node.terms[0])
        nonzero = stored_as(
            new_reduction(node.reducer, node.axes, [factor], node.where), scope, guard, "nonzero_product"
        )
        counted = new_reduction(adding(INT64), node.axes, [cast(is_zero, INT64)], node.where)
        zeros = stored_as(counted, scope, guard, "zeros")
        return or_zero(call("eq", zeros, cast(is_zero, INT64)), call("div", nonzero, factor))

    def _scatter(self, stage: Scattered, gradient_at: Callable[[Sequence[Expr]], Expr]) -> None:
        gradient, cell = gradient_at(stage.at), positions(stage.cells)
        init_varies = stage.init in varying(stage.init, self.varies)
        guard = then_also(stage.where, in_range(list(zip(stage.at, stage.shape, strict=True))))
        operation = stage.reducer.operation()
        if operation == "add":
            stage.value = self._expression(stage.value, gradient, stage.over, guard)
            if init_varies:
                self._expression(stage.init, gradient_at(cell), stage.cells, TRUE)
            return
        position, value, competes = point_number(stage.over), stage.value, guard
        if operation:
            if not isinstance(value, Read):  # computed twice, it might round differently and match nothing
                stage.value = stored_as(value, stage.over, guard, "candidates")
            start = _start_at_targets(stage)
            ordered = (start, stage.value) if operation == "maximum" else (stage.value, start)
            ties = call("and", call("eq", stage.value, Read(stage, stage.at)), call("lt", *ordered))
            is_nan = call("ne", stage.value, stage.value)
            if stage.cells:  # a NaN in `init` came first
                is_nan = call("and", is_nan, call("eq", start, start))
            competes = then_also(guard, call("or", ties, is_nan))
        over, (label, competes, *at) = renamed(stage.over, position, competes, *stage.at)
        pick = (least if operation else greatest)(position.dtype)  # the first of equal extremes, but the last to be set
        winner = Scattered("", stage.shape, position.dtype, over, tuple(at), label, competes, pick, pick.init[0])
        won = call("eq", Read(declared(winner, "winner"), stage.at), position)
        self._expression(value, gradient, stage.over, then_also(guard, won))
        if init_varies:
            self._expression(stage.init, gradient_at(cell), stage.cells, call("eq", Read(winner, cell), pick.init[0]))


def pull_back(outputs: Sequence[Array], gradients: Sequence[Array], sources: Sequence[Array]) -> list[Array]:
    """Add to the current recording the gradient of each of `sources`, given that of each of `outputs`."""
    backward = _Backward(sources)
    stages = [array for array in topological(outputs) if array not in sources]
    for stage in stages:
        values = (stage.value, stage.init) if isinstance(stage, Scattered) else expressions(stage)
        is_counter = isinstance(stage, Scanned) and not is_float(stage.dtype)  # it shares a step with other states
        if not is_counter and any(value in varying(value, backward.varies) for value in values):
            backward.varies.add(stage)
    for output, gradient in zip(outputs, gradients, strict=True):
        if output in backward.varies:
            backward.add_whole(output, gradient)
    backward.stages(stages)
    totals = [(source, *backward.total(source)) for source in sources]
    return [new_compute(axes, cast(value, source.dtype), f"d_{source.name}") for source, axes, value in totals]
