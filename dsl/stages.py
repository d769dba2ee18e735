"""Stages: the units that are evaluated, rewritten, scheduled and lowered. `analysis` says what one is like."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

from tilewright.dsl.cached import cached_property
from tilewright.dsl.conditions import TRUE
from tilewright.dsl.dtypes import DType
from tilewright.dsl.expr import Array, Axis, Read, Reduce, Reducer, reads, reductions, replace, substitute
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import ONE, Cond, Index, fresh_var
from tilewright.dsl.nodes import Expr
from tilewright.dsl.tensors import (
    Compute,
    Constant,
    Input,
    Previous,
    Recurrence,
    Scanned,
    Scattered,
    State,
    topological,
)

Precision: TypeAlias = Literal["exact", "tf32", "fast"]


@dataclass(eq=False)
class Total(Expr):
    """In a stage's epilogue, total `position` of the stage's reduction."""

    position: int
    dtype: DType

    lanes = 1


def totals_of(reduction: Reduce) -> tuple[Expr, ...]:
    return tuple(Total(position, value.dtype) for position, value in enumerate(reduction.init))


@dataclass(frozen=True, eq=False)
class _Stage:
    """Something happens to `arrays[k][at]` at each point of `axes`. Axis names are unique within a stage."""

    arrays: tuple[Array, ...]  # of one shape; the first gives the stage its name
    axes: tuple[Axis, ...]
    at: tuple[Expr, ...]

    @property
    def array(self) -> Array:
        return self.arrays[0]

    @property
    def name(self) -> str:
        return self.array.name

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """Everything that it evaluates at a point."""
        raise NotImplementedError

    @property
    def reduce_axes(self) -> tuple[Axis, ...]:
        return ()

    @cached_property
    def nested_axes(self) -> list[Axis]:
        """The axes of the reductions that run as written."""
        return [axis for node in reductions(*self.expressions) for axis in node.axes if axis not in self.reduce_axes]

    def has_loops_for(self, read: Read) -> bool:
        """Whether `read` moves with the stage's own axes alone."""
        return read.variables.isdisjoint(dict(self.nested_axes))

    @cached_property
    def reads(self) -> list[Read]:
        return reads(*self.expressions)

    @cached_property
    def producers(self) -> list[Array]:
        return list(dict.fromkeys(read.array for read in self.reads))


@dataclass(frozen=True, eq=False)
class _Covering(_Stage):
    """`arrays[k][at] = epilogue[k]` wherever `domain` holds. Those points cover the arrays exactly once.

    The axes of `reduction` are loops of the stage too, and the epilogue has its results as `Total`s. Any other
    reduction runs as written.
    """

    epilogue: tuple[Expr, ...]
    domain: Cond = TRUE
    reduction: Reduce | None = None

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.reduction, *self.epilogue) if self.reduction else self.epilogue

    @property
    def reduce_axes(self) -> tuple[Axis, ...]:
        return self.reduction.axes if self.reduction else ()


@dataclass(frozen=True, eq=False)
class Gather(_Covering):
    """Its points are independent. Each of `at` is one axis or, after a phase split, `period * axis + phases`.

    Only the result of Winograd's rewrite, which is always computed whole, has other indices.
    """

    @cached_property
    def values(self) -> tuple[Expr, ...]:
        """The epilogue with the reduction in place of its totals."""
        if self.reduction is None:
            return self.epilogue
        totals = dict(zip(totals_of(self.reduction), self.reduction.totals, strict=True))
        return tuple(replace(value, totals) for value in self.epilogue)


@dataclass(frozen=True, eq=False)
class Scatter(_Stage):
    """After `fill`, `reducer` combines `terms` into the arrays at `at`, if that lies inside and `where` holds."""

    terms: tuple[Expr, ...]
    where: Expr
    reducer: Reducer
    fill: Gather

    domain: ClassVar[Cond] = TRUE
    reduction: ClassVar[None] = None

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return *self.terms, self.where, *self.at

    @cached_property
    def producers(self) -> list[Array]:
        return list(dict.fromkeys([*[read.array for read in self.reads], *self.fill.producers]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(_Covering):
    """Its points run in the order of `step`. Each sets `previous[cells]` of every state, for the next step to read.

    A dimension of `cells` is `coupled` if some point reads another's cell along it. Results are written only where
    `stored` holds.
    """

    step: Index
    cells: tuple[Index, ...]
    coupled: tuple[bool, ...]
    states: tuple[State, ...]
    stored: Cond = TRUE

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return *super().expressions, *[x.next for x in self.states], *[x.start for x in self.states]

    @cached_property
    def reads(self) -> list[Read]:
        return [read for read in reads(*self.expressions) if not isinstance(read.array, Previous)]


Stage: TypeAlias = Gather | Scatter | Scan
Covering = TypeVar("Covering", bound=Gather | Scan)


def positions(axes: Iterable[Axis]) -> tuple[Index, ...]:
    return tuple(axis.var.index for axis in axes)


def plain_gather(arrays: Iterable[Array], axes: Iterable[Axis], values: Iterable[Expr]) -> Gather:
    """One point for each element, and no reduction of its own yet."""
    axes = tuple(axes)
    return Gather(tuple(arrays), axes, positions(axes), tuple(values))


def as_written(array: Compute | Scattered) -> Stage:
    if isinstance(array, Compute):
        return plain_gather([array], array.axes, [array.body])
    cells = array.cells or [Axis(fresh_var(f"i{dim}"), extent) for dim, extent in enumerate(array.shape)]
    fill = plain_gather([array], cells, [array.init])
    return Scatter((array,), array.over, array.at, (array.value,), array.where, array.reducer, fill)


def scan_as_written(results: Sequence[Scanned]) -> Scan:
    """One that stores these states of a recurrence. Its steps count upward, whichever way it runs."""
    recurrence = results[0].recurrence
    axes, along = recurrence.axes, recurrence.along
    step, count = axes[along]
    turned = {step: count - 1 - step.index} if recurrence.reverse else {}
    states = tuple(state._replace(next=substitute(state.next, turned)) for state in recurrence.states)
    others = axes[:along] + axes[along + 1 :]
    earlier = [read for read in reads(*[state.next for state in states]) if isinstance(read.array, Previous)]
    coupled = [
        n is not ONE and any(x.indices[d] is not var.index for x in earlier) for d, (var, n) in enumerate(others)
    ]
    at = tuple(substitute(position, turned) for position in positions(axes))
    values = tuple(states[result.position].next for result in results)
    return Scan(
        tuple(results),
        axes,
        at,
        values,
        step=step.index,
        cells=positions(others),
        coupled=tuple(coupled),
        states=states,
    )


def stages_as_written(outputs: Iterable[Array]) -> list[Stage]:
    """Those that `outputs` need, producers first."""
    arrays = topological(outputs)
    siblings: dict[Recurrence, list[Scanned]] = {}
    for array in arrays:
        if isinstance(array, Scanned):
            siblings.setdefault(array.recurrence, []).append(array)
    stages: list[Stage] = []
    for array in arrays:
        if isinstance(array, Compute | Scattered):
            stages.append(as_written(array))
        elif isinstance(array, Scanned) and array is siblings[array.recurrence][0]:
            stages.append(scan_as_written(siblings[array.recurrence]))
    return stages


class Rewrites(NamedTuple):
    """The choices among graph rewrites, by stage. A schedule records them."""

    settled: frozenset[str] = frozenset()  # these stay stages, and are rewritten only as the other fields say
    innermost: Mapping[str, str] = {}  # the dimension that is stored last
    fused_reductions: frozenset[str] = frozenset()
    hoisted_reductions: frozenset[str] = frozenset()
    lines: Mapping[str, str | None] = {}  # where each `innermost` was asked for
    narrow_weights: frozenset[str] = frozenset()  # products that unpack their weights as they go
    dot_products: Mapping[str, str] = {}  # the axis whose neighbouring terms share a word
    skipping_masked: frozenset[str] = frozenset()
    chains: frozenset[str] = frozenset()  # products that have taken in their scores
    looked_up: frozenset[str] = frozenset()  # these stay stages, though some consumers compute what they look up
    placed: frozenset[str] = frozenset()  # these are computed inside the loops of another
    mentioned: frozenset[str] = frozenset()  # tensors that some stage is expected to read


@dataclass(frozen=True, eq=False)
class Graph:
    """An op's stages, producers first. Stages read inputs, constants and the arrays of other stages."""

    inputs: tuple[Input, ...]
    outputs: tuple[Array, ...]
    stages: tuple[Stage, ...]
    facts: Facts  # about sizes
    precision: Precision = "exact"
    declared: tuple[Array, ...] = ()  # every tensor of the op, as traced
    rewrites: Rewrites = Rewrites()  # those asked for and, as each rewrite has run, those that it chose
    typical: Mapping[str, int] = field(default_factory=dict)  # likely values of symbolic sizes, for speed alone
    pinned: frozenset[str] = frozenset()  # stages whose schedule is given, which no sketch may take over
    dense: bool = True  # if not, inputs and outputs have strides that are known only at run time

    @cached_property
    def stage_of(self) -> dict[Array, Stage]:
        return {array: stage for stage in self.stages for array in stage.arrays}

    @cached_property
    def consumers(self) -> dict[Array, list[Stage]]:
        found: dict[Array, list[Stage]] = {array: [] for array in self.stage_of}
        for stage in self.stages:
            for array in stage.producers:
                found.setdefault(array, []).append(stage)
        return found

    @property
    def absorbed(self) -> set[str]:
        """The stages that were fused into others, or computed when compiling."""
        traced = {array.name for array in self.declared if not isinstance(array, Input | Constant)}
        return traced - {array.name for array in self.stage_of}

    def with_stages(self, stages: Iterable[Stage]) -> Graph:
        return dataclasses.replace(self, stages=tuple(stages))

    def with_gathers(self, change: Callable[[Gather, Facts], Gather]) -> Graph:
        return self.with_stages(change(each, self.facts) if isinstance(each, Gather) else each for each in self.stages)

    def is_result(self, stage: Stage) -> bool:
        return any(array in self.outputs for array in stage.arrays)

    def is_kept(self, stage: Stage) -> bool:
        """Whether it has to stay a stage of its own."""
        return self.is_result(stage) or stage.name in self.rewrites.settled
