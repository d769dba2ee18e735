"""Where a stage has several reductions, or repeats one: they share its loops, or become stages of their own.

sum(x[r] * x[r]) - sum(x[r]) ** 2    becomes    a, b = sum((x[r] * x[r], x[r]));  a - b ** 2
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tilewright.codegen.rewrite.reductions import terms_of
from tilewright.dsl.analysis import factors_in
from tilewright.dsl.conditions import TRUE
from tilewright.dsl.editing import substitute_reduction, swap_nodes
from tilewright.dsl.expr import (
    Array,
    Axis,
    Read,
    Reduce,
    can_fail,
    fresh_axes,
    outermost_reductions,
    path_to,
    reads,
    reductions,
    substitute,
)
from tilewright.dsl.index import ONE, Index
from tilewright.dsl.names import Names
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import extreme_of, side_by_side
from tilewright.dsl.stages import Covering, Gather, Graph, Scan, Scatter, Stage, plain_gather, positions
from tilewright.dsl.tensors import Previous

_SHORT = 32  # terms; a shorter reduction costs less as written than in a stage of its own


def hoist_repeated_reductions(graph: Graph) -> Graph:
    """A reduction that several points of a stage, or several stages, would each repeat becomes a stage before them."""
    hoister = _Hoister(graph)
    users = Counter(node for stage in graph.stages for node in reductions(*stage.expressions))

    def is_repeated(stage: Gather | Scan, node: Reduce) -> bool:
        spatial = dict(stage.axes)
        if can_fail(node) or not all(var.is_size or var in spatial for var in node.variables):
            return False
        if isinstance(stage, Scan):  # what needs no state need not wait for its step
            return not any(isinstance(read.array, Previous) for read in reads(node))
        in_several_stages = users[node] > 1 and _has_parts(node)
        at_several_points = any(var not in node.variables and extent is not ONE for var, extent in stage.axes)
        return in_several_stages or at_several_points or node not in outermost_reductions(*stage.expressions)

    for stage in graph.stages:
        while not isinstance(stage, Scatter):
            node = next((node for node in reductions(*stage.expressions) if is_repeated(stage, node)), None)
            if node is None:
                break
            stage = hoister.hoist(stage, node)
        hoister.stages.append(stage)
    return graph.with_stages(hoister.stages)


def arrange_reductions(graph: Graph) -> Graph:
    """Leave each stage one long reduction, since only one has loops that a schedule can shape."""
    asked, hoister = graph.rewrites, _Hoister(graph)
    fused: set[str] = set()
    hoisted: set[str] = set()
    for stage in graph.stages:
        is_free = stage.name not in asked.settled
        if not isinstance(stage, Scatter) and len(reductions(*stage.expressions)) > 1:
            if is_free or stage.name in asked.fused_reductions:
                before, stage = stage, _fuse(stage)
                if stage is not before:
                    fused.add(stage.name)
            if isinstance(stage, Gather) and (is_free or stage.name in asked.hoisted_reductions):
                for node in sorted(_movable(stage), key=terms_of, reverse=True):
                    if terms_of(node) >= _SHORT and node is not _longest(stage):
                        stage = hoister.hoist(stage, node)
                        hoisted.add(stage.name)
        hoister.stages.append(stage)
    chosen = asked._replace(fused_reductions=frozenset(fused), hoisted_reductions=frozenset(hoisted))
    return replace(graph, stages=tuple(hoister.stages), rewrites=chosen)


def _has_parts(reduction: Reduce) -> bool:
    """Whether an op can use more than its first total."""
    return len(reduction.init) > 1 and not extreme_of(reduction.reducer)


def _longest(stage: Gather) -> Reduce:
    return max(outermost_reductions(*stage.expressions), key=terms_of)


def _movable(stage: Gather | Scan) -> list[Reduce]:
    """The reductions that every point evaluates, and that cannot fail."""
    roots = stage.expressions
    if isinstance(stage, Scan):
        roots = tuple(state.next for state in stage.states)
    return [node for node in outermost_reductions(*roots) if not can_fail(node) and path_to(node, *roots) is TRUE]


def _reuses_operands(stage: Gather, reduction: Reduce) -> bool:
    """Such a sum of products needs a register tile to itself."""
    moving = {var for var, extent in stage.axes if extent is not ONE}
    factors = factors_in(reduction)
    return factors is not None and all(moving - factor.variables for factor in factors)


def _fuse(stage: Covering) -> Covering:
    """Reductions over the same extents, with the same condition, become one over a tuple."""
    groups: dict[tuple[tuple[Index, ...], Expr], dict[Reduce, Reduce]] = {}
    shared: dict[tuple[Index, ...], tuple[Axis, ...]] = {}
    for node in _movable(stage):
        if node.reducer.is_ordered or node.parameters or isinstance(stage, Gather) and _reuses_operands(stage, node):
            continue
        extents = tuple(extent for _, extent in node.axes)
        axes = shared.setdefault(extents, node.axes)
        moved = substitute_reduction(node, axes, dict(zip(dict(node.axes), positions(axes), strict=True)))
        groups.setdefault((extents, moved.where), {})[node] = moved
    swaps: dict[Expr, Expr] = {}
    for (extents, where), members in groups.items():
        if len(members) > 1:
            reducer = side_by_side([node.reducer for node in members])
            terms = tuple(term for node in members.values() for term in node.terms)
            init = tuple(value for node in members for value in node.init)
            together = Reduce(reducer, shared[extents], terms, where, init)
            swaps.update(zip([total for node in members for total in node.totals], together.totals, strict=True))
    return swap_nodes(stage, swaps) if swaps else stage


class _Hoister:
    def __init__(self, graph: Graph) -> None:
        self.stages: list[Stage] = []
        self._names = Names(array.name for array in [*graph.declared, *graph.stage_of])
        self._counts: Counter[str] = Counter()
        self._stored: dict[Reduce, list[Read]] = {}

    def hoist(self, stage: Covering, node: Reduce) -> Covering:
        """The stage reading the totals of `node` from a stage before it."""
        axes = [axis for axis in stage.axes if axis.var in node.variables]
        totals = node.totals if _has_parts(node) else (node,)
        if node not in self._stored or not _has_parts(node):
            self._counts[stage.name] += 1
            name = f"{stage.name}_{node.reducer.name}{self._counts[stage.name]}"
            arrays = [Array(self._names.fresh(name), tuple(dict(axes).values()), total.dtype) for total in totals]
            own, values = fresh_axes(axes)
            self.stages.append(plain_gather(arrays, own, [substitute(total, values) for total in totals]))
            self._stored[node] = [Read(array, positions(axes)) for array in arrays]
        return swap_nodes(stage, dict(zip(totals, self._stored[node], strict=True)))
