"""Turn a scatter whose targets are affine into a gather, by solving for the point that reaches each element.

out[s * p + t] += x[p] * w[t]    becomes    out[y] = sum(x[(y - t) // s] * w[t] for t if (y - t) % s == 0)
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.dsl.conditions import FALSE, all_of, inside, is_zero, within
from tilewright.dsl.editing import point_at
from tilewright.dsl.expr import Axis, Fail, Reduce, call, select, substitute, substitute_cond, walk
from tilewright.dsl.facts import INF, Facts
from tilewright.dsl.index import ONE, ZERO, Cond, Index, Var, fresh_var, substitute_index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.phases import split_periodic
from tilewright.dsl.reducers import combine
from tilewright.dsl.simplify import simplify, simplify_index
from tilewright.dsl.stages import Gather, Scatter, plain_gather, positions


@dataclass
class _Solution:
    free: list[Axis]  # not solved for yet; what is left at the end is the reduction
    facts: Facts
    values: dict[Var, Index] = field(default_factory=dict)
    conditions: list[Cond] = field(default_factory=list)
    partners: dict[Var, list[tuple[Var, bool]]] = field(default_factory=dict)  # free axes; whether both rise together

    def solve(self, target: Index, position: Index) -> bool:
        """Make `target == position` hold."""
        target = substitute_index(target, self.values)
        unknown = [axis for axis in self.free if axis.var in target.variables]
        if not unknown:
            self.conditions.append(is_zero(target - position))
            return True
        steps = {axis: step for axis in unknown if (step := self._step(target, axis.var)) is not None}
        for axis, step in steps.items():  # a digit: the rest of the target never carries into it
            rest = target - step * axis.var.index
            start = substitute_index(rest, {other.var: ZERO for other in unknown})
            if rest is not start and self.facts.proves(within(rest - start, step)):
                self._settle(axis, (position - start) // step)
                return self.solve(rest - start, (position - start) % step)
        fixed = {axis: step.offset for axis, step in steps.items() if not step.terms}
        if not fixed:
            return False
        # Solving for the axis that spans most of the target leaves the fewest terms per element.
        axis = max(fixed, key=lambda axis: INF if axis.extent.terms else axis.extent.offset * abs(fixed[axis]))
        gap = position - (target - axis.var.index * fixed[axis])
        self.conditions.append(is_zero(gap % abs(fixed[axis])))
        self.partners[axis.var] = [
            (other.var, fixed[other] * fixed[axis] < 0) if other in fixed else (axis.var, False)
            for other in unknown
            if other is not axis
        ]
        self._settle(axis, gap // fixed[axis])
        return True

    def _step(self, target: Index, var: Var) -> Index | None:
        rest = substitute_index(target, {var: ZERO})
        step = substitute_index(target, {var: ONE}) - rest
        return step if rest + step * var.index is target and all(v.is_size for v in step.variables) else None

    def _settle(self, axis: Axis, value: Index) -> None:
        self.free.remove(axis)
        update = {axis.var: value}
        self.values = {var: substitute_index(known, update) for var, known in self.values.items()} | update
        self.conditions = [substitute_cond(cond, update) for cond in self.conditions] + [within(value, axis.extent)]

    def in_original_order(self, over: list[Axis]) -> dict[Axis, bool] | None:
        """The free axes, each with whether it must run upward, so that terms come in the order of `over`."""
        free = {axis.var: axis for axis in self.free}
        paired = [var for partners in self.partners.values() for var, _ in partners]
        if any(len(p) > 1 for p in self.partners.values()) or len(set(paired)) < len(paired) or set(paired) - set(free):
            return None
        order: dict[Axis, bool] = {}
        for axis in over:
            for var, upward in [(axis.var, True)] if axis.var in free else self.partners.get(axis.var, []):
                order.setdefault(free[var], upward)
        return order


def _failures(expr: Expr) -> set[Expr]:
    return {node for node in walk(expr) if isinstance(node, Fail)}


def invert(scatter: Scatter, facts: Facts) -> Gather | None:
    """None if the targets cannot be solved for."""
    shape, reducer = scatter.array.shape, scatter.reducer
    targets = [at for at in scatter.at if isinstance(at, Index)]
    if len(targets) < len(scatter.at):
        return None
    everywhere = facts.over(scatter.axes)
    lands = inside(targets, shape)
    checked = set() if lands is FALSE else _failures(simplify(scatter.where, everywhere.assume(lands)))
    if _failures(simplify(scatter.where, everywhere)) - checked:
        return None  # a gather never visits the points outside, which have to fail
    over, splits, guard = split_periodic(scatter.axes, targets, facts)
    # An axis of extent 1 that is a target by itself has been solved already.
    over = [axis for axis in over if axis.extent is not ONE or axis.var.index not in targets]
    splits |= {var: ZERO for var, extent in scatter.axes if extent is ONE and var.index in targets}
    solution = _Solution(list(over), facts.over(over), conditions=[guard])
    targets = [simplify_index(substitute_index(target, splits), solution.facts) for target in targets]
    axes: dict[int, Axis] = {}
    for dim in sorted(range(len(targets)), key=lambda dim: len(targets[dim].variables)):
        named = [axis.var.name for axis in scatter.axes if axis.var in scatter.at[dim].variables]
        axes[dim] = Axis(fresh_var(named[0] if named else f"i{dim}"), shape[dim])
        solution.facts = solution.facts.over([axes[dim]])
        if not solution.solve(targets[dim], axes[dim].var.index):
            return None
    order = solution.in_original_order(over) if reducer.is_ordered else dict.fromkeys(solution.free, True)
    if order is None:
        return None
    flips = {var: extent - 1 - var.index for (var, extent), upward in order.items() if not upward}

    def solved(expr: Expr) -> Expr:
        return substitute(substitute(substitute(expr, splits), solution.values), flips)

    reaches = substitute_cond(all_of(solution.conditions), flips)
    where, terms = solved(scatter.where), tuple(map(solved, scatter.terms))
    own = tuple(axes[dim] for dim in range(len(targets)))
    (init,) = (substitute(value, point_at(scatter.fill, positions(own))) for value in scatter.fill.epilogue)
    if order:
        body: Expr = Reduce(reducer, tuple(order), terms, call("and", reaches, where), (init,))
    else:
        body = select(reaches, select(where, combine(reducer.step, [init], terms)[0], init), init)
    return plain_gather(scatter.arrays, own, [body])
