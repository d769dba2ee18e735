"""Results that may be given the very array that they start as, so that only their updates take time.

Such a result is a scatter whose fill copies an input. Its code does the same whether or not the two are one array,
except that it then leaves out the copy.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tilewright.dsl.conditions import less
from tilewright.dsl.expr import Array, Read, const, fresh_axes, reads, select, substitute
from tilewright.dsl.facts import Facts
from tilewright.dsl.handles import in_range
from tilewright.dsl.index import product
from tilewright.dsl.names import Names
from tilewright.dsl.stages import Graph, Scatter, Stage, plain_gather, positions
from tilewright.dsl.tensors import Input
from tilewright.dsl.work import estimate, points
from tilewright.runtime.artifact import InPlace


def copied_input(stage: Stage, outputs: Collection[Array]) -> Input | None:
    """The input that `stage` starts as, if it is a scatter and a result."""
    if not isinstance(stage, Scatter) or len(stage.arrays) > 1 or stage.array not in outputs:
        return None
    (start,) = stage.fill.epilogue
    if isinstance(start, Read) and isinstance(start.array, Input) and start.indices == stage.fill.at:
        return start.array
    return None


def may_leave_most(stage: Scatter, facts: Facts) -> bool:
    """Whether it can have fewer points than elements. If not, a pass over all of them costs no more than its points."""
    return not facts.proves(less(product(stage.array.shape), product(axis.extent for axis in stage.axes) + 1))


def reading_first(stage: Scatter, source: Input, names: Names) -> list[Stage]:
    """If its terms read `source`, a stage that computes them all before any is stored, and then the scatter."""
    (term,) = stage.terms
    if source not in [read.array for read in reads(term)] or points(stage.axes) > estimate(product(source.shape)):
        return [stage]
    lands = in_range(list(zip(stage.at, stage.array.shape, strict=True)))
    value = select(stage.where, select(lands, term, const(0, term.dtype)), const(0, term.dtype))
    axes, renamed = fresh_axes(stage.axes)
    updates = Array(names.fresh(f"{stage.name}_updates"), tuple(axis.extent for axis in axes), term.dtype)
    first = plain_gather([updates], axes, [substitute(value, renamed)])
    return [first, replace(stage, terms=(Read(updates, positions(stage.axes)),))]


def find_in_place(graph: Graph, steps: Sequence[Stage], used: Sequence[Collection[Array]]) -> tuple[InPlace, ...]:
    """`used` holds the arrays that each of `steps` touches. Once a scatter has begun, none may need the old values."""
    found = []
    for stage in graph.stages:
        if source := copied_input(stage, graph.outputs):
            fill, scatter = (number for number, step in enumerate(steps) if step.array is stage.array)
            if not any(source in arrays for arrays in used[scatter:]):
                output = len(graph.inputs) + graph.outputs.index(stage.array)
                found.append(InPlace(graph.inputs.index(source), output, fill))
    return tuple(found)
