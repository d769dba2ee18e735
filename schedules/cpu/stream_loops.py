"""The directives of the `stream` sketch: an unrolled body, the loops around it, and their prefetches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.dsl.conditions import TRUE
from tilewright.dsl.limits import MAX_VECTOR_LANES
from tilewright.dsl.work import operations
from tilewright.schedules.cpu.common import ENOUGH_TASKS, single_terms, task_loops
from tilewright.schedules.cpu.far_rows import rows_ahead
from tilewright.schedules.cpu.placing import placing_directives
from tilewright.schedules.cpu.sweep import Sweep
from tilewright.schedules.directives import Pack, Prefetch, StageDirectives, Tail
from tilewright.schedules.patterns import Dim, Pattern, size_of
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices

_LARGEST_BODY = 600  # vector operations in one version of the unrolled body; bounds the time to compile
_MOST_TAPS = 64
_BUSY_BODY = 12  # operations on each vector, from which memory would sit idle
_TASK_STEPS = 256  # of a task that is cut from the innermost axis


@dataclass(frozen=True)
class _Body:
    """What one iteration of the innermost loop covers."""

    rows: int
    alike: int
    vectors: int
    step: int  # points of the major dim
    flat: list[Dim]  # inner dims that share the lanes
    unrolled: list[Dim]  # planes, outer phases, and inner dims that are interleaved at the store
    taps: list[Dim]  # reduction dims that are unrolled
    rolled: list[Dim]  # and those that stay loops
    transposed: bool  # loads run along the rows, and the stores shuffle the block


class _Loop(NamedTuple):
    name: str
    extent: int
    dim: Dim
    points: int  # of the dim, that one step covers


def stream_directives(sweep: Sweep, choices: Choices) -> StageDirectives | None:
    body = _body(sweep, choices)
    return _Nest(sweep, body).directives(choices) if _fits(sweep, body) else None


def _body(sweep: Sweep, choices: Choices) -> _Body:
    rows, vectors = int(choices.get("rows", 1)), int(choices.get("vectors", 1))
    interleaved, flat = (sweep.inner, []) if choices.get("interleave") else ([], sweep.inner)
    phases = [dim for dim in sweep.outer if dim not in sweep.plain and choices.get("phases")]
    planes = [sweep.planes] if sweep.planes and choices.get("planes") else []
    reducing = sweep.pattern.reducing
    cut = len(reducing) - int(choices.get("taps", 0))
    step, transposed = sweep.step(size_of(flat), vectors), rows >= 4 and sweep.transposes
    unrolled, alike = planes + phases + interleaved, int(choices.get("alike", 1))
    return _Body(rows, alike, vectors, step, flat, unrolled, reducing[cut:], reducing[:cut], transposed)


def _fits(sweep: Sweep, body: _Body) -> bool:
    if body.vectors == body.rows == body.alike == 1 and not body.unrolled and not body.taps:
        return True
    lanes = body.step * size_of(body.flat)
    copies = -(-lanes // sweep.lanes) * body.rows * body.alike * size_of(body.unrolled)
    each = operations(*sweep.stage.expressions) + (size_of(body.taps) - 1) * _term_operations(sweep.pattern)
    each += size_of(body.taps) * _shuffles(sweep)
    return (
        copies * each <= _largest_body(sweep)
        and lanes * (body.rows if body.transposed else 1) <= MAX_VECTOR_LANES
        and size_of(body.taps) <= _MOST_TAPS
        and all(dim.fixed for dim in body.taps)
        and (not body.rolled or copies <= sweep.target.vector_registers - 4)
        and (body.rows == 1 or not sweep.plain[-1].fixed or body.rows <= sweep.plain[-1].size)
    )


def _shuffles(sweep: Sweep) -> int:
    """Beyond the usual few, to pick the lanes of one term out of the vectors that they are spread over."""
    pattern, major = sweep.pattern, sweep.major
    if not major or not pattern.reducing:
        return 0
    # No machine gathers narrow elements, and most take several instructions to shuffle them across a vector.
    narrow = [read for read in sweep.stage.reads if read not in sweep.weights and read.dtype.itemsize < 4]
    spreads = [abs(pattern.stride(read, major) or 0) // size_of(sweep.inner) for read in narrow]
    return sum(4 * min(spread, sweep.lanes) for spread in spreads if spread > 3)


def _largest_body(sweep: Sweep) -> int:
    pattern = sweep.pattern
    shuffles = any(dim not in pattern.phases for dim in sweep.inner) and bool(pattern.reducing)
    borders = any(not dim.fixed and dim.var in pattern.analysis.tested for dim in pattern.spatial)
    return _LARGEST_BODY // (1 + shuffles) // (1 + borders)  # either makes each operation longer


def _term_operations(pattern: Pattern) -> int:
    """Of a typical term. Its condition may hold tests that only a few terms keep."""
    reduction = pattern.stage.reduction
    if reduction is None:
        return 0
    update = max(operations(*reduction.reducer.step), 1)
    return (
        operations(*reduction.terms) + min(operations(reduction.where), 5) + update + 2 * (reduction.where is not TRUE)
    )


class _Nest:
    """The loops around the body, as they are cut."""

    def __init__(self, sweep: Sweep, body: _Body) -> None:
        self.sweep, self.pattern, self.body = sweep, sweep.pattern, body
        self.recipe = Recipe(sweep.stage, sweep.pattern.graph, sweep.target)
        self.loops: list[_Loop] = []
        self.rows: list[str] = []  # the loops of unrolled planes and rows
        self.borders: list[str] = []
        self.tiled = ""  # the loop over the columns of one tile, if the major dim is cut into tiles
        self.tasks = 0  # how many outer loops must be the threads' tasks; 0 leaves that open

    def directives(self, choices: Choices) -> StageDirectives:
        sweep, stage = self.sweep, self.sweep.stage
        for dim in [*sweep.outer, *([sweep.planes] if sweep.planes else [])]:
            if dim not in self.body.unrolled:
                count = self.body.rows if dim in sweep.plain[-1:] else 1
                self._cut_outer(dim, count * (self.body.alike if dim is sweep.alike else 1), choices)
        layout = self._place_body(self._cut_major())
        tasks = self._task_loops(int(choices["tasks"])) if sweep.parallel else []
        self.recipe.parallel(tasks)
        self.recipe.partition(self.borders[-3:] if choices.get("partition", 1) else ())
        moving = [read.array.name for read in sweep.weights if sweep.major and self.pattern.stride(read, sweep.major)]
        self.recipe.add(*[Pack(name, layout=layout) for name in dict.fromkeys(moving)])
        if choices.get("prefetch") and len(self.loops) >= max(len(tasks), 1):
            self._prefetch(int(choices["prefetch"]))
        if sweep.major and self.body.rolled:
            around, loops = sweep.outer + self.body.rolled, self.recipe.order
            found = rows_ahead(self.pattern, sweep.target, stage.reads, around, sweep.major, loops)
            self.recipe.add(*[each for each in found if each.at in [dim.var.name for dim in self.body.rolled]])
        if sweep.inside_another and self.loops and operations(*stage.expressions) >= _BUSY_BODY:
            self._prefetch_next_strip()
        if not sweep.host:
            return {stage.name: self.recipe.finish()}
        strips, rows = (loop.name for loop in self.loops[self.tasks - 1 : self.tasks + 1])
        placed = placing_directives(self.pattern, sweep.placement.members, choices, strips, rows)
        return {stage.name: self.recipe.finish(), **placed}

    def _cut_outer(self, dim: Dim, rows: int, choices: Choices) -> None:
        name, extent = self.recipe.fuse(dim.names), dim.size
        if dim is self.sweep.host:
            strip = int(choices["strip"])
            strips, name = self.recipe.split(name, strip, "guard", "strip", "row")
            self.loops.append(_Loop(strips, -(-extent // strip), dim, strip))
            self._cut_tiles(int(choices.get("columns", 0)))
            self.tasks, extent = len(self.loops), strip
        if rows > 1:
            tail: Tail = "shift" if dim is not self.sweep.host and dim.fixed else "peel"
            name, row = self.recipe.split(name, rows, tail, "block", "unrolled")
            self.rows.append(row)
        self.loops.append(_Loop(name, -(-extent // rows), dim, rows))
        if dim.var in self.pattern.analysis.tested and dim in self.sweep.plain:
            self.borders.append(name)

    def _cut_tiles(self, columns: int) -> None:
        major, step = self.sweep.major, self.body.step
        if major and columns and (not major.fixed or columns < major.size):
            columns = -(-columns // step) * step
            tiles, self.tiled = self.recipe.split(major.var.name, columns, "guard", "tile", "column")
            self.loops.append(_Loop(tiles, -(-major.size // columns), major, columns))

    def _cut_major(self) -> list[str]:
        """The loop of its lanes. If the other dims make too few tasks, this one is cut into tasks as well."""
        sweep, major, step = self.sweep, self.sweep.major, self.body.step
        if major is None:
            return []
        name = self.tiled or self.recipe.fuse(major.names)
        if major.fixed and major.size <= step and not self.tiled:
            return [name]
        steps = -(-major.size // step)
        lacks_tasks = sweep.parallel and not sweep.host and size_of(sweep.outer) < 8
        is_blocked = lacks_tasks and (steps >= ENOUGH_TASKS or not major.fixed)
        if is_blocked:
            steps = min(_TASK_STEPS, steps // ENOUGH_TASKS) if major.fixed else _TASK_STEPS
            blocks, name = self.recipe.split(name, steps * step, "guard", "block", "part")
            self.loops.append(_Loop(blocks, -(-major.size // (steps * step)), major, steps * step))
            self.tasks = len(self.loops)
        peels = sweep.target.has_masks(sweep.stage.array.dtype.itemsize) or major.fixed or is_blocked
        is_huge = operations(*sweep.stage.expressions) > _LARGEST_BODY  # one version of it is all that can be afforded
        tail: Tail = "peel" if peels and not is_huge else "shift"
        name, lane = self.recipe.split(name, step, tail, "step", "lane")
        self.loops.append(_Loop(name, steps, major, step))
        if (
            major.var in self.pattern.analysis.tested
            or is_blocked
            or self.tiled
            or sweep.inside_another
            and not is_huge
        ):
            self.borders.append(name)
        return [lane]

    def _place_body(self, major_lanes: list[str]) -> tuple[str, ...]:
        """Put the body innermost. Returns the loops in whose order it reads weights."""
        recipe, body = self.recipe, self.body
        lanes = major_lanes + [recipe.fuse(dim.names) for dim in body.flat]
        tile = self.rows + [recipe.fuse(dim.names) for dim in body.unrolled]
        if body.transposed:
            lanes, tile[len(self.rows) - 1] = [self.rows[-1]], lanes[0]
        taps = [dim.var.name for dim in body.taps]
        terms = [dim.var.name for dim in body.rolled]
        reducing = [*single_terms(self.pattern), *terms, *taps]
        # With every tap unrolled, each element is finished before the next starts, which keeps few values alive.
        inside = reducing + tile if body.rolled else tile + reducing
        recipe.reorder([loop.name for loop in self.loops] + inside + lanes)
        recipe.unroll(tile + taps)
        recipe.vectorize(lanes)
        return (*taps, *lanes)

    def _task_loops(self, wanted: int) -> list[str]:
        if self.tasks:
            return [loop.name for loop in self.loops[: self.tasks]]
        return task_loops([(loop.name, loop.extent) for loop in self.loops if loop.dim is not self.sweep.major], wanted)

    def _prefetch(self, distance: int) -> None:
        """For each large tensor, along the innermost loop that runs far enough through it."""
        sweep, pattern = self.sweep, self.sweep.likely
        nearby = {stage.array for stage, *_ in sweep.placement.members}
        for array, access in {each.array: each for each in [*sweep.stage.reads, pattern.store]}.items():
            if array in nearby or pattern.bytes(array) < sweep.target.l2_bytes // 2:
                continue
            size = array.dtype.itemsize
            steps = [(loop, (pattern.stride(access, loop.dim) or 0) * loop.points * size) for loop in self.loops]
            far = [
                (loop, step)
                for loop, step in steps
                if step * loop.extent >= 4 * distance
                or step
                and loop is self.loops[-1]
                and pattern is not self.pattern
                and not loop.dim.fixed
            ]
            along = pattern.stride(access, sweep.major) if sweep.major else 0
            if far and along is not None and abs(along) <= 8 * size_of(sweep.inner):
                loop, step = far[-1]
                self.recipe.add(Prefetch(array.name, self.loops[-1].name, -(-distance // step), loop.name))

    def _prefetch_next_strip(self) -> None:
        """While a stage that runs strip by strip computes, memory can deliver the inputs of the next strip."""
        sweep, pattern, outermost = self.sweep, self.pattern, self.loops[0]
        for array, read in {each.array: each for each in sweep.stage.reads}.items():
            large = pattern.bytes(array) >= sweep.target.l2_bytes
            dense = sweep.major and pattern.stride(read, sweep.major) == 1 and pattern.stride(read, outermost.dim)
            if array in pattern.graph.inputs and large and dense and outermost.dim.fixed:
                self.recipe.add(Prefetch(array.name, self.loops[-1].name, outermost.extent, outermost.name))
