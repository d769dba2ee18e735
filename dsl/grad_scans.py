"""The gradient of a scan is a scan the other way, and a reduction with a combiner of its own is a scan at heart.

All steps are differentiated at once, as a stage that reads the results one step earlier. That gives each earlier
result's gradient as stages that are linear in the gradients of the results. Written out as one expression, they are
the step of the backward scan.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.dsl.conditions import TRUE, is_zero, less, within
from tilewright.dsl.dtypes import is_float
from tilewright.dsl.expr import (
    Array,
    Axis,
    Read,
    Reduce,
    call,
    const,
    fresh_axes,
    reached,
    replace,
    select,
    substitute,
    transform,
    walk,
)
from tilewright.dsl.facts import Facts
from tilewright.dsl.grad_rules import or_zero, then_also
from tilewright.dsl.grad_stages import Axes, new_compute, new_reduction, require_bounded, stored_as
from tilewright.dsl.index import ZERO, Index, Var, fresh_var, product
from tilewright.dsl.inversion import invert
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import combine
from tilewright.dsl.scans import declare_scan
from tilewright.dsl.stages import Scatter, as_written, positions
from tilewright.dsl.tensors import Compute, Previous, Recurrence, Scanned, Scattered, State, producers
from tilewright.dsl.work import operations

_WORTH_STORING = 3  # operations, which the backward step would otherwise repeat for each cell that it reads


def first_step(recurrence: Recurrence) -> Index:
    return recurrence.axes[recurrence.along].extent - 1 if recurrence.reverse else ZERO


def with_step(recurrence: Recurrence, cells: Sequence[Expr], step: Index) -> tuple[Expr, ...]:
    return *cells[: recurrence.along], step, *cells[recurrence.along :]


def cells_of(recurrence: Recurrence) -> Axes:
    return recurrence.axes[: recurrence.along] + recurrence.axes[recurrence.along + 1 :]


def one_step_earlier(result: Scanned) -> Array:
    """What `prev` is at each position."""
    recurrence = result.recurrence
    step = recurrence.axes[recurrence.along].var.index
    before = Read(
        result, with_step(recurrence, positions(cells_of(recurrence)), step + (1 if recurrence.reverse else -1))
    )
    body = select(is_zero(step - first_step(recurrence)), recurrence.states[result.position].start, before)
    return new_compute(recurrence.axes, body, f"{result.name or 'scan'}_earlier")


def reading(recurrence: Recurrence, root: Expr, earlier: Sequence[Array]) -> Expr:
    """`root`, from a step of `recurrence`, with reads of `earlier` for those of `prev`."""
    arrays: dict[Array, Array] = dict(zip([state.previous for state in recurrence.states], earlier, strict=True))
    step = recurrence.axes[recurrence.along].var.index

    def change(node: Expr) -> Expr:
        if isinstance(node, Read) and node.array in arrays:
            return Read(arrays[node.array], with_step(recurrence, node.indices, step))
        return node

    return transform(root, change)


def backward_scan(
    forward: Recurrence, given: Sequence[Expr], passed: Sequence[Expr], totals: Sequence[Scanned]
) -> Recurrence:
    """The recurrence of `totals`: what is `given` for each position, and what the next step has `passed` back to it.

    Both are in terms of the forward axes, and `passed` reads `totals`, perhaps through other stages.
    """
    (step, count), along = forward.axes[forward.along], forward.along
    shape = tuple(extent for _, extent in cells_of(forward))
    previous = {total: Previous("prev", shape, total.dtype) for total in totals}
    later = step.index + (-1 if forward.reverse else 1)

    def from_previous(node: Expr) -> Expr:
        if isinstance(node, Read) and isinstance(node.array, Scanned) and node.array in previous:
            return Read(previous[node.array], node.indices[:along] + node.indices[along + 1 :])
        return node

    axes, own = fresh_axes(forward.axes)
    writer, states = _Writer(totals), []
    for total, direct, back in zip(totals, given, passed, strict=True):
        carried = substitute(transform(writer.written_out(back), from_previous), {step: later})
        value = call("add", direct, or_zero(within(later, count), carried))
        states.append(State(previous[total], const(0, total.dtype), substitute(value, own)))
    return Recurrence(axes, along, not forward.reverse, tuple(states))


class _Writer:
    """Writes out the stages that depend on `unknown`, whose own definitions are still missing."""

    def __init__(self, unknown: Sequence[Array]) -> None:
        self._depends: dict[Array, bool] = dict.fromkeys(unknown, True)
        self._unknown = set(unknown)
        self._definitions: dict[Array, tuple[Axes, Expr]] = {}

    def _is_dependent(self, array: Array) -> bool:
        if array not in self._depends:
            self._depends[array] = any(map(self._is_dependent, producers(array)))
        return self._depends[array]

    def written_out(self, root: Expr) -> Expr:
        def change(node: Expr) -> Expr:
            if not isinstance(node, Read) or node.array in self._unknown or not self._is_dependent(node.array):
                return node
            if node.array not in self._definitions:
                axes, body = self._as_formula(node.array)
                self._definitions[node.array] = axes, self.written_out(body)
            axes, body = self._definitions[node.array]
            return substitute(body, dict(zip(dict(axes), node.static or (), strict=True)))

        return transform(root, change)

    def _as_formula(self, array: Array) -> tuple[Axes, Expr]:
        if isinstance(array, Compute):
            return array.axes, self._with_stored_parts(array)
        assert isinstance(array, Scattered)
        scatter = as_written(array)
        assert isinstance(scatter, Scatter)
        gather = invert(scatter, Facts())
        return (gather.axes, gather.epilogue[0]) if gather else _by_search(array, scatter.fill.axes)

    def _with_stored_parts(self, array: Compute) -> Expr:
        """Its body, with the costly parts that are known beforehand in stages of their own."""
        known: dict[Expr, bool] = {}
        for node in walk(array.body):
            is_unknown = isinstance(node, Read) and self._is_dependent(node.array)
            known[node] = not is_unknown and all(known[operand] for operand in node.operands)
        paths = reached(array.body)
        parts = [x for user in paths if not known[user] for x in user.operands if known[x] and paths.get(x) is TRUE]
        costly = [part for part in parts if is_float(part.dtype) and operations(part) > _WORTH_STORING]
        return replace(array.body, {part: stored_as(part, array.axes, TRUE, "slope") for part in dict.fromkeys(costly)})


def _by_search(array: Scattered, cells: Axes) -> tuple[Axes, Expr]:
    """Each element as a sum over the points that may land in it."""
    solved: dict[Var, Index] = {}
    lands: Expr = TRUE
    for target, (cell, extent) in zip(array.at, cells, strict=True):
        var = target.atom if isinstance(target, Index) else None
        if isinstance(var, Var) and var not in solved and dict(array.over).get(var) is extent:
            solved[var] = cell.index
        else:
            lands = call(
                "and",
                lands,
                is_zero(target - cell.index) if isinstance(target, Index) else call("eq", target, cell.index),
            )
    value, where = (substitute(part, solved) for part in (array.value, then_also(array.where, lands)))
    return cells, new_reduction(array.reducer, tuple(x for x in array.over if x.var not in solved), [value], where)


def as_scan(node: Reduce, scope: Axes, needed: Expr) -> tuple[list[Scanned], list[Expr]]:
    """A scan through the terms of `node` wherever it is `needed`; and the totals, as reads of its last step."""
    around = tuple(axis for axis in scope if axis.var in node.variables | needed.variables)
    require_bounded(around + node.axes)
    own, values = fresh_axes(around)
    step = Axis(fresh_var("term"), product(extent for _, extent in node.axes))
    rest = step.var.index
    for var, extent in reversed(node.axes[1:]):
        values[var], rest = rest % extent, rest // extent
    values |= {var: rest for var, _ in node.axes[:1]}
    previous = [Previous("prev", tuple(dict(own).values()), start.dtype) for start in node.init]
    so_far = [Read(array, positions(own)) for array in previous]
    counts, *terms = (substitute(part, values) for part in (then_also(needed, node.where), *node.terms))
    following = [select(counts, *pair) for pair in zip(combine(node.reducer.step, so_far, terms), so_far, strict=True)]
    states = tuple(map(State, previous, node.init, following))
    results = declare_scan(Recurrence((*own, step), len(own), False, states))
    ends = [Read(result, (*positions(around), step.extent - 1)) for result in results]
    return results, [select(less(0, step.extent), *pair) for pair in zip(ends, node.init, strict=True)]
