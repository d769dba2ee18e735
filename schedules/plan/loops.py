"""The loops of one stage, and the directives that reshape them. Each directive checks first and explains a refusal."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from tilewright.dsl.analysis import Analysis, Role
from tilewright.dsl.conditions import TRUE, conjuncts, less
from tilewright.dsl.dtypes import is_integer
from tilewright.dsl.errors import ScheduleError, suggest
from tilewright.dsl.expr import OPEN, Axis, substitute_cond
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import (
    Cond,
    Index,
    Var,
    as_index,
    ceil_div,
    fresh_var,
    maximum,
    minimum,
    product,
    substitute_index,
)
from tilewright.dsl.limits import MAX_EXTENT, MAX_UNROLLED_STATEMENTS, MAX_VECTOR_LANES
from tilewright.dsl.nodes import Expr
from tilewright.dsl.simplify import simplify_cond, simplify_index
from tilewright.dsl.stages import Gather, Scan, Scatter, Stage
from tilewright.runtime.targets import Target
from tilewright.schedules import directives as d

LoopKind: TypeAlias = Literal["serial", "unroll", "vector", "parallel", "group", "item"]


@dataclass(frozen=True)
class Loop:
    var: Var
    extent: Index
    role: Role
    rank: tuple[int, ...]  # sorts loops into the order of the definition
    kind: LoopKind = "serial"
    partition: bool = False
    accumulate: bool = False
    open: bool = False  # data decides where it ends, somewhere below `extent`
    block: tuple[Index, int] | None = None  # for now it runs only from this start, for up to this many iterations

    @property
    def name(self) -> str:
        return self.var.name

    @property
    def reduces(self) -> bool:
        return self.role is Role.TERM

    @property
    def axis(self) -> Axis:
        return Axis(self.var, self.extent)


@dataclass(frozen=True)
class Guard:
    """Keeps points that the loops overshoot from counting."""

    cond: Cond
    padded: bool = False  # those points may be computed, as long as they are not stored
    peel: Var | None = None  # the loop whose iterations get a version without the guard where it always holds
    of_terms: bool = False  # it leaves out terms of the reduction, rather than points of the stage


def why_not_atomic(stage: Stage, target: Target) -> str | None:
    if not target.can.work_groups or not isinstance(stage, Scatter):
        return "atomic is for a scatter on OpenCL. After split_reduction, that is the stage whose name ends in _partial"
    operation, dtype = stage.reducer.operation(), stage.array.dtype
    if len(stage.arrays) > 1 or operation not in ("add", "maximum", "minimum"):
        return "only a scatter that adds, or keeps the greatest or the least, can be atomic"
    is_wide = target.can.wide_atomics and dtype.itemsize == 8 and (operation == "add" or is_integer(dtype))
    return None if dtype.itemsize == 4 or is_wide else f"{target.name} has no such atomic update for {dtype}"


@dataclass
class Loops:
    """Outermost first. `values` gives each axis of the stage in terms of the loops."""

    stage: Stage
    facts: Facts  # about sizes and the loops around the stage
    order: list[Loop] = field(default_factory=list)
    values: dict[Var, Index] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    across: Loop | None = None  # the work-item loop whose iterations each add up a part of the terms
    atomic: bool = False
    fused_extents: tuple[Index, ...] = ()  # symbolic ones; if any is zero, the stage has no points

    @classmethod
    def of(cls, stage: Stage, facts: Facts, window: dict[Var, tuple[Index, Index]]) -> Loops:
        """One loop per axis; an axis in `window` runs only from the given start, for the given extent."""
        loops = cls(stage, facts)
        roles = Analysis(stage).roles
        for rank, axis in enumerate(stage.axes + stage.reduce_axes):
            start, extent = window.get(axis.var, (as_index(0), axis.extent))
            role = Role.POINT if roles[axis.var] is Role.PHASE else roles[axis.var]
            loops.order.append(Loop(axis.var.fresh(), extent, role, (rank,), open=extent is OPEN))
            loops.values[axis.var] = start + loops.order[-1].var.index
        if isinstance(stage, Scan):  # each step needs all that is coupled
            loops.order.sort(key=lambda loop: loop.role in (Role.COUPLED, Role.TERM))
        loops.guards += [Guard(substitute_cond(cond, loops.values), padded=True) for cond in conjuncts(stage.domain)]
        return loops

    @property
    def scatters(self) -> bool:
        return isinstance(self.stage, Scatter)

    @property
    def inside(self) -> Facts:
        return self.facts.over(loop.axis for loop in self.order)

    def facts_for(self, expr: Expr) -> Facts:
        """What holds where `expr` is used. A point is stored even if its reduction has no terms."""
        points = [loop for loop in self.order if not loop.reduces or self.scatters]
        in_terms = any(loop.var in expr.variables for loop in self.order if loop not in points)
        return self.inside if in_terms else self.facts.over(loop.axis for loop in points)

    def find(self, name: str) -> Loop:
        for loop in self.order:
            if loop.name == name:
                return loop
        raise ScheduleError(f"there is no loop {name!r}. {suggest(name, [loop.name for loop in self.order])}")

    def _untouched(self, name: str, action: str) -> Loop:
        loop = self.find(name)
        if loop.kind != "serial":
            raise ScheduleError(f"cannot {action} {name!r}, which is already a {loop.kind} loop")
        return loop

    def _update(self, old: Loop, new: Loop) -> None:
        self.order[self.order.index(old)] = new

    def _exchange(self, old: list[Loop], new: list[Loop], values: dict[Var, Index]) -> None:
        names = [loop.name for loop in self.order if loop not in old] + [loop.name for loop in new]
        for name in names:
            if names.count(name) > 1 or not name:
                raise ScheduleError(
                    f"each loop needs a name of its own, and {name!r} is not one: choose it with `into`"
                )
        at = self.order.index(old[0])
        self.order = [loop for loop in self.order[:at] + new + self.order[at:] if loop not in old]
        self.values = {axis: substitute_index(value, values) for axis, value in self.values.items()}
        self.guards = [
            replace(g, cond=substitute_cond(g.cond, values), peel=new[-1].var if g.peel in values else g.peel)
            for g in self.guards
        ]

    def apply(self, directive: d.Directive, target: Target) -> None:
        """Carry out a directive that reshapes or marks loops. The planner sees to the others."""
        match directive:
            case d.Split():
                self.split(directive)
            case d.Fuse():
                self.fuse(directive)
            case d.Reorder():
                self.reorder(directive)
            case d.Unroll(name):
                self.mark(name, "unroll", target)
            case d.Vectorize(name):
                self.mark(name, "vector", target)
            case d.Parallel(name):
                self.mark(name, "parallel", target)
            case d.Bind(name, to):
                self.mark(name, to, target)
            case d.Partition(name):
                self.partition(name)
            case d.Accumulate(name):
                self.accumulate(name)
            case d.Atomic(True):
                self.make_atomic(target)

    def split(self, split: d.Split) -> None:
        loop = self._untouched(split.loop, "split")
        if not 1 <= split.by <= MAX_EXTENT:
            raise ScheduleError(f"cannot split {loop.name!r} by {split.by}: the factor must be a positive size")
        if len(split.into) not in (0, 2):
            raise ScheduleError(f"a split gives two loops, but `into` names {len(split.into)}")
        if split.tail == "shift" and (loop.role in (Role.TERM, Role.STEP) or self.scatters):
            raise ScheduleError(
                f"cannot shift the tail of {loop.name!r}: the iterations that it repeats would be counted twice. "
                'Use tail = "guard", "peel" or "pad".'
            )
        outer, inner = map(fresh_var, split.into or (f"{loop.name}_outer", f"{loop.name}_inner"))
        start = outer.index * split.by
        if split.tail == "shift" and (loop.extent % split.by).constant != 0:
            start = maximum(minimum(start, loop.extent - split.by), 0)
        count = simplify_index(ceil_div(loop.extent, split.by), self.facts)
        peel = outer if split.tail in ("peel", "shift") else None
        halves = [
            replace(loop, var=outer, extent=count, rank=(*loop.rank, 0)),
            Loop(inner, as_index(split.by), loop.role, (*loop.rank, 1)),
        ]
        self._exchange([loop], halves, {loop.var: start + inner.index})
        self.guards.append(Guard(less(start + inner.index, loop.extent), split.tail == "pad", peel, loop.reduces))

    def fuse(self, fuse: d.Fuse) -> None:
        parts = [self._untouched(name, "fuse") for name in fuse.loops]
        if len(parts) < 2 or len(set(parts)) < len(parts):
            raise ScheduleError("fuse takes two or more different loops")
        if len({loop.reduces for loop in parts}) > 1:
            raise ScheduleError(f"cannot fuse {' and '.join(fuse.loops)}: only some of them are reduction loops")
        if len({loop.role for loop in parts}) > 1 or parts[0].role is Role.STEP:
            raise ScheduleError(f"cannot fuse {' and '.join(fuse.loops)}: in a scan, fuse alike loops within a step")
        if any(loop.open for loop in parts):
            raise ScheduleError(f"cannot fuse {' and '.join(fuse.loops)}: an extent depends on data")
        if parts[0].reduces:
            self._check_order([loop for loop in self.order if loop.reduces and loop not in parts[1:]], parts)
        else:
            self.fused_extents += tuple(loop.extent for loop in parts if loop.extent.terms)
        var = fresh_var(fuse.into or "_".join(fuse.loops))
        values: dict[Var, Index] = {}
        remaining = var.index
        for loop in reversed(parts[1:]):
            values[loop.var], remaining = remaining % loop.extent, remaining // loop.extent
        values[parts[0].var] = remaining
        first = next((loop for loop in parts if loop.extent.constant != 1), parts[0])
        self._exchange(parts, [replace(first, var=var, extent=product(loop.extent for loop in parts))], values)

    def reorder(self, reorder: d.Reorder) -> None:
        moved = [self.find(name) for name in reorder.loops]
        if len(set(moved)) < len(moved):
            raise ScheduleError("reorder names a loop twice")
        queue = iter(moved)
        self.order = [next(queue) if loop in moved else loop for loop in self.order]
        self._check_order([loop for loop in self.order if loop.reduces])

    @property
    def ordered(self) -> bool:
        """Whether the result depends on the order of the terms, beyond rounding."""
        return Analysis(self.stage).is_ordered

    def _check_order(self, reducing: list[Loop], fused: list[Loop] | None = None) -> None:
        ranks = [
            part.rank
            for loop in reducing
            for part in (fused if fused and loop is fused[0] else [loop])
            if part.extent.constant != 1
        ]
        if self.ordered and ranks != sorted(ranks):
            raise ScheduleError(
                "the result of this reduction depends on the order of its terms, so its loops must keep it"
            )

    def mark(self, name: str, kind: LoopKind, target: Target) -> None:
        action = {"vector": "vectorize", "parallel": "run in parallel", "unroll": "unroll"}.get(kind, "bind")
        loop = self._untouched(name, action)
        if kind in ("group", "item") and not target.can.work_groups:
            raise ScheduleError(f'bind is for OpenCL; on a CPU use {{ parallel = "{name}" }}')
        if loop.role is Role.STEP and kind != "unroll":
            raise ScheduleError(f"cannot {action} {name!r}: a scan's steps run in order. Pick another axis.")
        if loop.role is Role.COUPLED and kind in ("group", "parallel") and target.can.work_groups:
            raise ScheduleError(f"work-groups cannot share {name!r}, whose points read each other: bind it to items")
        if loop.open:
            raise ScheduleError(f"cannot {action} {name!r}, whose extent depends on data: split it, and take the inner")
        summed_in_lanes = kind == "vector" and not self.scatters
        if loop.reduces and kind != "unroll" and self.stage.reduction and self.ordered:
            raise ScheduleError(f"cannot {action} {name!r}: the result depends on the order of its terms")
        if loop.reduces and kind != "unroll" and not summed_in_lanes:
            way_out = "Pick an axis that alone decides one index of the target" if self.scatters else None
            if way_out and not why_not_atomic(self.stage, target):
                way_out += ", or use atomic first"
            raise ScheduleError(
                f"cannot {action.replace('run', f'run {name!r}') if kind == 'parallel' else f'{action} {name!r}'}: "
                "its iterations update the same element, and would race. "
                f"{way_out or 'Pick an output axis, or use split_reduction first'}."
            )
        if kind in ("unroll", "vector", "item") and loop.extent.terms:
            raise ScheduleError(
                f"cannot {action} {name!r}, whose extent is {loop.extent}: split it, and take the inner"
            )
        kind = "group" if kind == "parallel" and target.can.work_groups else kind
        self._update(loop, replace(loop, kind=kind))
        most_items = target.can.max_group_size
        for limited, limit in (("vector", MAX_VECTOR_LANES), ("unroll", MAX_UNROLLED_STATEMENTS), ("item", most_items)):
            count = math.prod(each.extent.offset for each in self.order if each.kind == limited)
            if kind == limited and count > limit:
                raise ScheduleError(f"cannot {action} {name!r}: that makes {count} at once, over the limit of {limit}")

    def reduce_across(self, name: str, around: list[Loop] | None, target: Target) -> None:
        """Inside another stage, whose loops are `around`, the last work-item loop of that one takes over the terms."""
        loop = self._untouched(name, "reduce across")
        if not target.can.work_groups:
            raise ScheduleError("reduce_across is for OpenCL; on a CPU use vectorize or split_reduction")
        if not loop.reduces or not isinstance(self.stage, Gather) or self.ordered or self.across or loop.open:
            raise ScheduleError(
                f"reduce_across takes one loop of a sum, max, min or integer product, and {name!r} is not one"
            )
        if loop.extent.constant == 0:
            raise ScheduleError(f"cannot reduce across {name!r}, which is empty: no item would store the result")
        single = replace(loop, var=fresh_var(name), extent=as_index(1))
        if around is None:
            self._update(loop, replace(single, var=fresh_var(f"{name} term")))
            self.order.append(replace(loop, role=Role.POINT))
            self.mark(name, "item", target)
            self.across = self.order[-1]
            return
        lane = next((each for each in reversed(around) if each.kind == "item"), None)
        used = [*self.values.values(), *[guard.cond for guard in self.guards]]
        if lane is None or lane.extent is not loop.extent or any(lane.var in each.variables for each in used):
            raise ScheduleError(
                f"cannot reduce across {name!r}: compute the stage inside a work-item loop of the same extent, "
                "whose items all need the same part of it"
            )
        self._exchange([loop], [single], {loop.var: lane.var.index})
        self.across = lane

    def make_atomic(self, target: Target) -> None:
        if reason := why_not_atomic(self.stage, target):
            raise ScheduleError(reason)
        self.order = [loop if loop.open else replace(loop, role=Role.POINT) for loop in self.order]
        self.atomic = True

    def partition(self, name: str) -> None:
        loop = self.find(name)
        self._update(loop, replace(loop, partition=True))

    def accumulate(self, name: str) -> None:
        loop = self.find(name)
        if not loop.reduces or self.scatters or self.ordered:
            raise ScheduleError(
                f"accumulate takes a loop of a sum, max, min or integer product, and {name!r} is not one"
            )
        self._update(loop, replace(loop, accumulate=True))

    def _check_steps(self) -> None:
        steps = [loop for loop in self.order if loop.role is Role.STEP]
        for chain in steps, [loop for loop in self.order if loop.open]:
            if chain != sorted(chain, key=lambda loop: loop.rank):
                raise ScheduleError(f"the loops {', '.join(loop.name for loop in chain)} must keep their order")
        for loop in self.order[: self.order.index(steps[-1])] if steps else ():
            if loop.reduces or loop.role is Role.COUPLED and loop.kind != "item":
                raise ScheduleError(f"each step needs all of {loop.name!r}, so that must lie inside {steps[-1].name!r}")

    def finish(self) -> None:
        """Lanes are always innermost and work-groups outermost, wherever their loops were written."""
        place = {"group": 0, "item": 1, "vector": 3}
        self.order.sort(key=lambda loop: place.get(loop.kind, 2))
        last = max((position for position, loop in enumerate(self.order) if loop.kind == "parallel"), default=0)
        # A reduction loop that does not repeat can stand anywhere, so it makes way for the threads.
        self.order[: last + 1] = sorted(self.order[: last + 1], key=lambda x: x.reduces and x.extent.constant in (0, 1))
        parallel = [position for position, loop in enumerate(self.order) if loop.kind == "parallel"]
        if parallel and parallel[-1] - parallel[0] >= len(parallel):
            raise ScheduleError("parallel loops share one set of tasks, so they must be adjacent: reorder them")
        if parallel and self.stage.reduction and any(loop.reduces for loop in self.order[: parallel[0]]):
            raise ScheduleError("a parallel loop cannot lie inside a reduction loop: reorder it outward")
        self._check_steps()
        self.values = {axis: simplify_index(value, self.facts_for(value)) for axis, value in self.values.items()}
        simple = [(guard, simplify_cond(guard.cond, self.facts_for(guard.cond))) for guard in self.guards]
        self.guards = [replace(g, cond=part) for g, cond in simple if cond is not TRUE for part in conjuncts(cond)]
