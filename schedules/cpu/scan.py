"""The sketches for scans: threads and lanes take the axes that owe nothing to each other, around and inside the steps.

vectors   of the lanes' axis that one step covers; a few stay in registers, and more stream through memory
chained   whether the scans that feed this one run strip by strip inside it, so that their results stay in cache
parts     that a long running total with nothing beside it is cut into
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.dsl.analysis import Analysis, Role
from tilewright.dsl.expr import can_fail, reads
from tilewright.dsl.index import Var
from tilewright.dsl.limits import MAX_VECTOR_LANES
from tilewright.dsl.stages import Graph, Scan
from tilewright.dsl.tensors import Previous
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules import directives as d
from tilewright.schedules.cpu.common import is_worth_threads, lane_count, load_cycles, memory_cycles, task_loops
from tilewright.schedules.patterns import Dim, Pattern, size_of
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices, Sketch
from tilewright.schedules.stepwise import own_scans, stepwise_scan

_IN_REGISTERS = 8  # vectors of state
_LONG = 2**15  # steps, from which two passes in lanes beat one along a single chain
_PARTS = (1, 64, 256)
_BYTES_AHEAD = 2048  # of each array, that are asked for when a strip skips from row to row


def _dims(pattern: Pattern, role: Role) -> list[Dim]:
    return [dim for dim in pattern.spatial if pattern.analysis.roles[dim.var] is role]


def scan_sketch(pattern: Pattern, target: CpuTarget, alone: bool, threads: bool) -> Sketch:
    stage, lanes = pattern.stage, lane_count(pattern, target)
    assert isinstance(stage, Scan)
    step, points, coupled = str(stage.step), _dims(pattern, Role.POINT), _dims(pattern, Role.COUPLED)
    steps = _dims(pattern, Role.STEP)
    accesses = [pattern.store, *stage.reads]
    across = min(
        reversed(coupled or points),
        key=lambda dim: sum(load_cycles(pattern.stride(x, dim), lanes) + 1 for x in accesses) / min(dim.size, lanes),
        default=None,
    )
    along_rows = bool(steps and across and not coupled and not stage.reduction) and all(
        pattern.stride(x, steps[0]) in (-1, 0, 1) for x in accesses[:1] + stage.reads[:1]
    )
    along_rows = along_rows and across is not None and any(pattern.stride(x, across) not in (0, 1) for x in accesses)
    cost = pattern.work / (min(across.size, lanes) if across else 1) + (memory_cycles(pattern) if threads else 0)
    count = -(-across.size // lanes) if across else 1
    space: dict[str, tuple[int | str, ...]] = {
        "vectors": (1,) if along_rows or not across else (1, 2, 4, 8, 16, 32, 64)
    }
    default = {
        "vectors": 1 if along_rows or not across else _strip(count, bool(coupled), size_of(points) // across.size)
    }
    feeders = [] if alone or not across or coupled else _feeders(stage, [dim.var for dim in points], pattern.graph)
    if feeders:
        held = lanes * size_of(steps) * sum(array.dtype.itemsize for scan in feeders for array in scan.arrays)
        fitting = [n for n in (1, 2, 4, 8, 16, 32, 64) if n <= default["vectors"] and n * held <= target.l2_bytes // 2]
        space["chained"] = 0, 1
        default["chained"] = int(bool(fitting) and pattern.bytes(stage.array) >= target.l2_bytes)
        default["vectors"] = fitting[-1] if default["chained"] else default["vectors"]
    is_divisible = pattern.analysis.running_total and not can_fail(*stage.expressions) and not alone
    if is_divisible and steps and size_of(points) < lanes // 2 and steps[0].size >= _LONG:
        space["parts"], default["parts"] = _PARTS, _PARTS[1]

    def directives(choices: Choices) -> d.StageDirectives:
        if int(choices.get("parts", 1)) > 1:
            return {stage.name: (d.SplitReduction(step, int(choices["parts"])),)}
        recipe, vectors = Recipe(stage, pattern.graph, target), int(choices["vectors"])
        outer = [(dim.var.name, dim.size) for dim in points if dim is not across]
        in_step = [dim.var.name for dim in coupled if dim is not across]
        terms = [axis.var.name for axis in stage.reduce_axes]
        if across is None:
            return {stage.name: ()}
        if along_rows:
            width = min(lanes, 16, 1 << (across.size - 1).bit_length())
            tile, lane = recipe.split(across.var.name, width, "pad", "tile", "lane")
            block, unrolled = recipe.split(step, min(lanes, 16), "pad", "block", "step")
            outer.append((tile, -(-across.size // width)))
            recipe.reorder([*dict(outer), block, unrolled, lane])
            recipe.unroll([unrolled])
            recipe.partition([tile, block])
        else:
            width = min(vectors * lanes, across.size) if across.fixed else vectors * lanes
            strip, lane = recipe.split(across.var.name, width, "peel", "strip", "lane")
            inner: list[str] = []
            if vectors > _IN_REGISTERS or width > MAX_VECTOR_LANES:
                vector, lane = recipe.split(lane, lanes, "guard", "vector", "lane", across.var.name)
                inner = [vector]
            if coupled:
                in_step.append(strip)
            else:
                outer.append((strip, -(-across.size // width)))
            recipe.reorder([*dict(outer), step, *in_step, *inner, *terms, lane])
            if steps and not coupled and not terms:
                recipe.add(*_next_rows(pattern, target, steps[0], across, width, [step, *inner][-1]))
        recipe.vectorize([lane])
        if threads and is_worth_threads(pattern, cost):
            recipe.parallel(task_loops(outer))
        inside = {scan.name: (d.ComputeAt(f"{stage.name}.{outer[-1][0]}"),) for scan in feeders}
        return {stage.name: recipe.finish(), **(inside if choices.get("chained") else {})}

    return Sketch("scan", space, default, cost, directives)


def _feeders(stage: Scan, points: Sequence[Var], graph: Graph) -> list[Scan]:
    """The chain of scans before `stage` in which each of its `points` needs one cell, and no other reader does."""
    for scan in own_scans(stage, graph):
        uses = [read for read in stage.reads if read.array in scan.arrays]
        free = {var.index: var for var in Analysis(scan).independent}
        own = [
            free[position]
            for var in points
            for at, position in enumerate(scan.at)
            if position in free and uses and all(read.indices[at] is var.index for read in uses)
        ]
        is_in_steps = not any(read.array in scan.arrays for state in stage.states for read in reads(state.start))
        if is_in_steps and len(own) == len(points) and not (stage.reduction or scan.reduction):
            return [scan, *_feeders(scan, own, graph)]
    return []


def _next_rows(pattern: Pattern, target: CpuTarget, step: Dim, across: Dim, width: int, at: str) -> list[d.Prefetch]:
    """No hardware prefetcher follows a strip from one row of a large array to the next."""
    return [
        d.Prefetch(array.name, at, -(-_BYTES_AHEAD // (width * array.dtype.itemsize)), step.var.name)
        for array, access in {each.array: each for each in [*pattern.stage.reads, pattern.store]}.items()
        if not isinstance(array, Previous)
        and pattern.bytes(array) >= target.l2_bytes
        and pattern.stride(access, across) == 1
        and abs(pattern.stride(access, step) or 0) > width
    ]


def _strip(count: int, coupled: bool, others: int) -> int:
    """Vectors in a strip: long runs suit the hardware's prefetchers, as long as threads get a strip each."""
    if coupled or count <= _IN_REGISTERS:
        return next(vectors for vectors in (1, 2, 4) if vectors >= min(count, 4))
    return next((vectors for vectors in (64, 32, 16) if -(-count // vectors) * others >= 4), 4)


def stepwise_sketch(pattern: Pattern, target: CpuTarget) -> Sketch | None:
    """For a stage that needs one step of a scan at a time: it walks the steps itself, and the scan is never stored."""
    found = stepwise_scan(pattern)
    if found is None:
        return None
    (scan, step, blocked), stage, lanes = found, pattern.stage, lane_count(pattern, target)
    read = next(read for read in stage.reads if read.array in scan.arrays)
    others = [dim for dim in pattern.spatial if dim is not step and dim not in blocked]
    dense = [dim for dim in pattern.spatial + pattern.reducing if pattern.stride(read, dim) == 1 and dim is not step]
    cost = (pattern.work + Pattern(scan, pattern.graph).work) / lanes

    def directives(choices: Choices) -> d.StageDirectives:
        recipe = Recipe(stage, pattern.graph, target)
        outer, inner = [(dim.var.name, dim.size) for dim in blocked[:-1]], []
        names = {dim: dim.var.name for dim in pattern.spatial + pattern.reducing}
        for dim in blocked[-1:]:
            block, names[dim] = recipe.split(dim.var.name, int(choices["block"]), "guard", "block", "point")
            outer.append((block, -(-dim.size // int(choices["block"]))))
            inner.append(names[dim])
        inner += [*[names[dim] for dim in others], *[axis.var.name for axis in stage.reduce_axes]]
        for dim in dense[:1] if not (dense and dense[0] in pattern.reducing and pattern.analysis.is_ordered) else ():
            vector, lane = recipe.split(names[dim], min(lanes, dim.size), "guard", "vector", "lane")
            inner[inner.index(names[dim])] = vector
            inner.append(lane)
            recipe.vectorize([lane])
        recipe.reorder([*dict(outer), step.var.name, *inner])
        if is_worth_threads(pattern, cost):
            recipe.parallel(task_loops(outer))
        return {stage.name: recipe.finish(), scan.name: (d.ComputeAt(f"{stage.name}.{step.var.name}"),)}

    return Sketch("stepwise", {"block": (4, 8, 16, 32, 64, 128)}, {"block": 32}, cost, directives)
