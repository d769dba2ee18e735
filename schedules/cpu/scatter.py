"""The sketch for scatters: threads and lanes take the axes along which targets never meet, so no term changes its turn.

Choices: the `vectors` in one step along a dense row, and how many `parts` that row is cut into for the threads.
Without such a row, several `chains` of updates take turns, since one that meets the last has to wait for its store.
"""

from __future__ import annotations

from tilewright.dsl.limits import MAX_VECTOR_LANES
from tilewright.runtime.targets import CACHE_LINE, CpuTarget
from tilewright.schedules.cpu.common import is_worth_threads, lane_count, memory_cycles, task_loops
from tilewright.schedules.cpu.far_rows import rows_ahead
from tilewright.schedules.directives import StageDirectives
from tilewright.schedules.patterns import Dim, Pattern, size_of
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices, Sketch

_CYCLES_PER_OPERATION = 4  # each update waits for memory, and may wait for the one before
_CHAINS = 8
_ENOUGH_PARTS = 8  # every part walks through all the terms again
_SHORTEST_PART = 2 * CACHE_LINE  # bytes; memory delivers lines in pairs


def scatter_sketch(pattern: Pattern, target: CpuTarget) -> Sketch:
    stage, lanes = pattern.stage, lane_count(pattern, target)
    apart = [dim for dim in pattern.spatial if dim.var in pattern.analysis.independent]
    row = next((dim for dim in reversed(apart) if _is_row(pattern, dim)), None)
    others = [dim for dim in apart if dim is not row]
    long = [dim for dim in others if dim.size >= 2 * _CHAINS]
    filled = min(row.size, lanes) if row else 1
    cost = _CYCLES_PER_OPERATION * pattern.work / filled + memory_cycles(pattern)
    parallel = is_worth_threads(pattern, cost)

    def directives(choices: Choices) -> StageDirectives:
        recipe = Recipe(stage, pattern.graph, target)
        tasks = task_loops([(dim.var.name, dim.size) for dim in others]) if parallel else []
        inner: list[str] = []
        if row:
            name, size, parts = row.var.name, row.size, int(choices.get("parts", 1))
            if parts > 1:
                size = -(-size // (parts * lanes)) * lanes
                part, name = recipe.split(name, size, "guard", "part", "within")
                tasks.append(part)
            width = int(choices["vectors"]) * lanes
            is_short = size <= width and (row.fixed or parts > 1)
            inner = [name] if is_short else list(recipe.split(name, width, "peel", "step", "lane"))
        recipe.reorder([name for name in recipe.order if name not in tasks + inner] + inner)
        recipe.vectorize(inner[-1:])
        if not row:  # the few updates of one point share their loads and their target's index
            short = [dim.var.name for dim in pattern.spatial[-1:] if dim.fixed and dim.size <= 4]
            short = [name for name in short if name not in tasks]
            if (chains := int(choices.get("chains", 1))) > 1:
                name = long[-1].var.name
                blocks, chain = recipe.split(name, chains, "guard", "block", "chain")
                tasks = [blocks if each == name else each for each in tasks]
                recipe.reorder([chain, *short])
            recipe.unroll(short)
        recipe.parallel(tasks)
        if row:
            terms = [dim for dim in pattern.spatial if dim not in apart]
            recipe.add(*rows_ahead(pattern, target, [pattern.store], terms, row, recipe.order))
        return {stage.name: recipe.finish()}

    if row is None:
        space = {"chains": (1, 2, 4, 8, 16)} if long else {}
        return Sketch("scatter", space, dict.fromkeys(space, _CHAINS), cost, directives)
    vectors = tuple(count for count in (1, 2, 4) if count * lanes <= MAX_VECTOR_LANES)
    most = max(row.size * stage.array.dtype.itemsize // _SHORTEST_PART, 1) if parallel else 1
    parts = tuple(count for count in (1, 2, 4, 8, 16, 32) if count <= most)
    wanted = max(count for count in parts if count == 1 or count * size_of(others) <= _ENOUGH_PARTS)
    default = {"vectors": vectors[-1] if row.fixed else 1, "parts": wanted}
    return Sketch("scatter", {"vectors": vectors, "parts": parts}, default, cost, directives)


def _is_row(pattern: Pattern, dim: Dim) -> bool:
    """Whether the targets along `dim` are neighbours, and enough of them to be worth lanes."""
    return pattern.stride(pattern.store, dim) in (1, -1) and (dim.size >= 4 or not dim.fixed)
