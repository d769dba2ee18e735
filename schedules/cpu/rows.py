"""The sketch for reductions along dense rows: the lanes share the terms, and are combined at the end."""

from __future__ import annotations

from tilewright.dsl.expr import reads
from tilewright.dsl.limits import MAX_VECTOR_LANES
from tilewright.dsl.work import operations
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.cpu.common import (
    ENOUGH_TASKS,
    is_worth_threads,
    lane_count,
    load_cycles,
    memory_cycles,
    single_terms,
    task_loops,
)
from tilewright.schedules.directives import SplitReduction, StageDirectives
from tilewright.schedules.patterns import Pattern, size_of
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices, Sketch

_FOLD_CYCLES = 12
_SPLIT_TERMS = 2**17  # with fewer, threads would not pay for a second stage


def rows_sketch(pattern: Pattern, target: CpuTarget, alone: bool, threads: bool) -> Sketch | None:
    stage, lanes = pattern.stage, lane_count(pattern, target)
    if not stage.reduction or stage.reduction.reducer.is_ordered or not pattern.reducing:
        return None
    dims, sources = pattern.merged(pattern.reducing), reads(stage.reduction)
    loads = {dim: sum(load_cycles(pattern.stride(read, dim), lanes) for read in sources) for dim in dims}
    row = min(reversed(dims), key=lambda dim: (loads[dim] + 1) / min(dim.size, lanes))
    others = [dim for dim in dims if dim is not row]
    vector_count = -(-row.size // lanes)
    each = size_of(others) * vector_count * (loads[row] + operations(stage.reduction) / 3) + _FOLD_CYCLES
    cost = size_of(pattern.spatial) * (each + operations(*stage.expressions) / 3) + (
        memory_cycles(pattern) if threads else 0
    )

    def directives(choices: Choices) -> StageDirectives:
        recipe = Recipe(stage, pattern.graph, target)
        longest = max(pattern.reducing, key=lambda dim: dim.size)
        few = size_of(pattern.spatial) < 4 and all(dim.fixed for dim in pattern.spatial)
        if few and not alone and size_of(dims) >= _SPLIT_TERMS and longest.size >= ENOUGH_TASKS:
            return {stage.name: (SplitReduction(longest.var.name, ENOUGH_TASKS),)}
        width = int(choices["vectors"]) * lanes
        terms = [recipe.fuse(dim.names) for dim in others]
        vector = recipe.fuse(row.names)
        if not row.fixed or row.size > width:
            steps, vector = recipe.split(vector, width, "peel", "step", "lane")
            terms.append(steps)
        outer = [(dim.var.name, dim.size) for dim in pattern.spatial]
        together: list[str] = []
        if (count := int(choices.get("rows", 1))) > 1:
            blocks, unrolled = recipe.split(outer[-1][0], count, "peel", "block", "unrolled")
            outer[-1], together = (blocks, -(-outer[-1][1] // count)), [unrolled]
        recipe.reorder([*[name for name, _ in outer], *single_terms(pattern), *terms, *together, vector])
        recipe.unroll(together)
        recipe.vectorize([vector])
        if threads and is_worth_threads(pattern, cost):
            recipe.parallel(task_loops(outer))
        return {stage.name: recipe.finish()}

    vectors = 4 if vector_count >= 8 and row.fixed else 2 if vector_count >= 2 else 1
    space = tuple(count for count in (1, 2, 4) if count * lanes <= MAX_VECTOR_LANES)
    last = pattern.spatial[-1] if pattern.spatial else None
    if last and last.size >= 16 and pattern.factors and any(last.var not in x.variables for x in pattern.factors):
        # Rows that run together share the loads of one factor, and memory serves several streams faster than one.
        offers = {"vectors": space, "rows": (1, 2, 4, 8)}
        return Sketch("rows", offers, {"vectors": min(vectors, 2, space[-1]), "rows": 4}, cost, directives)
    return Sketch("rows", {"vectors": space}, {"vectors": min(vectors, space[-1])}, cost, directives)
