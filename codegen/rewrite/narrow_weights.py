"""Weights that a float product unpacks from narrow integers stay narrow in memory.

The stages that unpack them move into the product, where nothing computes them whole, and the product is marked so that
its copies hold the integers.

    d[j, k] = q[j, k] * s[j, k // 32];  sum(x[k] * d[j, k])    becomes    sum(x[k] * (q[j, k] * s[j, k // 32]))
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.dsl.analysis import codes_in, factors_in, is_constant
from tilewright.dsl.dtypes import is_float
from tilewright.dsl.editing import point_at, simplify_stage, swap_nodes
from tilewright.dsl.expr import Call, Read, Reduce, can_fail, reads, reductions, substitute, walk
from tilewright.dsl.expr import replace as swap
from tilewright.dsl.index import product
from tilewright.dsl.nodes import Expr
from tilewright.dsl.simplify import simplify
from tilewright.dsl.stages import Gather, Graph, Stage
from tilewright.dsl.work import estimate, operations, points

_LONGEST = 24  # operations that unpack one weight
_FEW_USES, _MANY_WEIGHTS = 8, 2**16  # with these, a product waits for memory rather than for its arithmetic


def keep_weights_narrow(graph: Graph) -> Graph:
    asked = graph.rewrites
    stages: list[Stage] = []
    chosen: set[str] = set()
    for stage in graph.stages:
        is_free = stage.name not in asked.settled or stage.name in asked.narrow_weights
        if is_free and isinstance(stage, Gather) and (swaps := _unpacking(stage, graph)):
            stage = simplify_stage(swap_nodes(stage, swaps), graph.facts)
            chosen.add(stage.name)
        stages.append(stage)
    return replace(graph, stages=tuple(stages), rewrites=asked._replace(narrow_weights=frozenset(chosen)))


def _unpacking(stage: Gather, graph: Graph) -> dict[Expr, Expr]:
    """The factors that unpack weights, each in terms of the integers."""
    found: dict[Expr, Expr] = {}
    for reduction in reductions(*stage.expressions):
        factors = factors_in(reduction)
        for factor, other in factors.both_ways() if factors and is_float(reduction.dtype) else ():
            whole = _inlined(factor, graph)
            inside = graph.facts.over(stage.axes + reduction.axes)
            if _unpacks_weights(simplify(whole, inside), other, stage, reduction):
                found[factor] = whole
    return found


def _inlined(factor: Expr, graph: Graph) -> Expr:
    """With the stages that are about as large as the weights. Smaller ones, such as those of scales, stay."""

    def size(read: Read) -> int:
        return estimate(product(read.array.shape))

    least = max(map(size, reads(factor)), default=0) / 4
    while operations(factor) <= _LONGEST:
        values: dict[Expr, Expr] = {}
        for read in reads(factor):
            producer = graph.stage_of.get(read.array)
            if not isinstance(producer, Gather) or graph.is_kept(producer) or read.static is None or size(read) < least:
                continue
            value = producer.values[producer.arrays.index(read.array)]
            if not reductions(value) and not can_fail(value):
                values[read] = substitute(value, point_at(producer, read.static))
        if not values:
            break
        factor = swap(factor, values)
    return factor


def _unpacks_weights(factor: Expr, other: Expr, stage: Gather, reduction: Reduce) -> bool:
    codes = codes_in(factor)
    if codes is None or operations(factor) > _LONGEST or all(map(is_constant, reads(other))):
        return False
    calls = [node for node in walk(factor) if isinstance(node, Call) and node.dtype.kind in "iu"]
    if any(node.op in ("shr", "floordiv") and codes in walk(node) for node in calls):  # several share an element
        return True
    terms = dict(reduction.axes)
    slides = any(
        index.variables & terms.keys() and index.variables & dict(stage.axes).keys() for index in codes.indices
    )
    if codes.dtype.itemsize > 1 or slides:
        return False
    if any(read.array is not codes.array and not read.variables.isdisjoint(terms) for read in reads(factor)):  # groups
        return True
    uses = points(axis for axis in stage.axes if axis.var not in factor.variables)
    return is_constant(codes) and uses <= _FEW_USES and estimate(product(codes.array.shape)) >= _MANY_WEIGHTS
