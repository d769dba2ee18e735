"""Stages in normal form: what schedules are written against, and what lowering starts from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tilewright.dsl.cached import cached_property
from tilewright.dsl.conditions import TRUE
from tilewright.dsl.expr import Array, Axis, Read, Reduce, reads, walk
from tilewright.dsl.facts import Facts
from tilewright.dsl.index import Cond, Index, Var
from tilewright.dsl.nodes import Expr
from tilewright.dsl.tensors import Input


@dataclass(frozen=True, eq=False)
class Stage:
    """At each point of `axes` where `domain` holds, `array[at] = body`. Axis names are unique within a stage.

    In a gather the points cover the array exactly once. Each of `at` is one axis, or after a phase split
    `period * axis + phases`. `reduction` is the node of `body` whose axes are loops of the stage too; any other
    reduction in `body` runs as written.

    A scatter has `combine`: the array starts as `init`, and `body` is combined into it where `where` also holds.
    """

    array: Array
    axes: tuple[Axis, ...]
    at: tuple[Expr, ...]
    body: Expr
    domain: Cond = TRUE
    reduction: Reduce | None = None
    combine: Literal["sum", "max", "min", "last"] | None = None
    init: Expr = TRUE
    where: Expr = TRUE

    @property
    def name(self) -> str:
        return self.array.name

    @property
    def reduce_axes(self) -> tuple[Axis, ...]:
        return self.reduction.axes if self.reduction else ()

    @property
    def nested_axes(self) -> list[Axis]:
        """The axes of the reductions that run as written."""
        nodes = walk(self.body, self.where, *self.at)
        return [axis for node in nodes if isinstance(node, Reduce) and node is not self.reduction for axis in node.axes]

    def has_loops_for(self, read: Read) -> bool:
        """Whether `read` moves with the stage's own axes alone."""
        return read.variables.isdisjoint(dict(self.nested_axes))

    @cached_property
    def reads(self) -> list[Read]:
        return reads(self.body, self.where, *self.at)

    @cached_property
    def producers(self) -> list[Array]:
        return list(dict.fromkeys(read.array for read in self.reads))


@dataclass(frozen=True, eq=False)
class Graph:
    """An op's stages, producers first. Stages read inputs, constants and the arrays of other stages."""

    inputs: tuple[Input, ...]
    outputs: tuple[Array, ...]
    stages: tuple[Stage, ...]
    facts: Facts  # about sizes
    precision: Literal["exact", "tf32"] = "exact"
    absorbed: frozenset[str] = frozenset()  # stages that were fused into others, or computed when compiling
    typical: Mapping[str, int] = field(default_factory=dict)  # likely values of symbolic sizes, for speed alone
    pinned: frozenset[str] = frozenset()  # stages whose schedule is given, which no sketch may take over
    dense: bool = True  # if not, inputs and outputs have strides that are known only at run time
    innermost: Mapping[str, str] = field(default_factory=dict)  # for permuted stages, the dimension that moved last

    @cached_property
    def stage_of(self) -> dict[Array, Stage]:
        return {stage.array: stage for stage in self.stages}

    @cached_property
    def consumers(self) -> dict[Array, list[Stage]]:
        found: dict[Array, list[Stage]] = {stage.array: [] for stage in self.stages}
        for stage in self.stages:
            for array in stage.producers:
                found.setdefault(array, []).append(stage)
        return found


def disjoint_axes(stage: Stage) -> set[Var]:
    """The axes along which different points never write the same element."""
    if not stage.combine:
        return {axis.var for axis in stage.axes}
    found: set[Var] = set()
    for position in stage.at:
        moving = [var for var in position.variables if not var.is_size]
        if isinstance(position, Index) and len(moving) == 1 and position.stride(moving[0]):
            found.add(moving[0])
    return found
