"""The sketch for copies, elementwise maths and small windows: one pass in the output's order, in full-width stores.

Choices: `vectors` in a step; `rows` of the next axis unrolled; whether short inner axes `interleave` at the store or
share the lanes; whether outer `phases` are unrolled; how many reduction axes are unrolled as `taps`; whether borders
get a `partition`; the `strip` of rows that producers are computed for; `tasks` for threads; bytes to `prefetch`.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.dsl.conditions import TRUE
from tilewright.dsl.expr import Read, Select, reads
from tilewright.dsl.limits import MAX_VECTOR_LANES
from tilewright.dsl.work import operations
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.cpu.common import (
    BYTES_PER_CYCLE,
    ENOUGH_TASKS,
    is_worth_threads,
    lane_count,
    load_cycles,
    memory_cycles,
    single_terms,
    sum_in_blocks,
    task_loops,
)
from tilewright.schedules.cpu.companions import Companions, find_companions
from tilewright.schedules.directives import ComputeAt, Pack, Prefetch, StageDirectives, Tail
from tilewright.schedules.patterns import Dim, Pattern, is_constant, size_of
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices, Sketch

_LARGEST_BODY = 600  # vector operations in one version of the unrolled body; bounds the time to compile
_MOST_TAPS = 64
_BUSY_BODY = 12  # operations on each vector, from which memory would sit idle
_TASK_STEPS = 256  # of a task that is cut from the innermost axis


@dataclass
class _Loop:
    name: str
    extent: int
    dim: Dim
    points: int = 1  # of the dim, that one step covers


@dataclass
class _Draft:
    """The loops around the unrolled body, as they are cut."""

    recipe: Recipe
    loops: list[_Loop] = field(default_factory=list)
    unrolled: list[str] = field(default_factory=list)
    borders: list[str] = field(default_factory=list)
    tasks: int = 0  # how many outer loops must be the threads' tasks; 0 leaves that open


class Stream:
    """With `alone`, only the stage's own loops are scheduled: no packs, and no producers inside them."""

    def __init__(self, pattern: Pattern, target: CpuTarget, alone: bool, threads: bool) -> None:
        self.pattern, self.target, self.stage = pattern, target, pattern.stage
        self.lanes, self.inside_another = lane_count(pattern, target), not threads
        terms = reads(self.stage.reduction) if self.stage.reduction and not alone else []
        self.weights = [read for read in terms if is_constant(read) and self.stage.has_loops_for(read)]
        self._divide(pattern.spatial)
        self.companions = Companions([], 0, 0) if alone else find_companions(pattern, self.plain)
        kept = pattern.spatial.index(self.plain[self.companions.depth - 1]) + 1 if self.companions.stages else 0
        self.host = pattern.spatial[kept - 1] if kept else None
        self._divide(pattern.merged(pattern.spatial[kept:]), pattern.spatial[:kept])
        shuffles = any(dim not in pattern.phases for dim in self.inner) and bool(pattern.reducing)
        borders = any(not dim.fixed and dim.var in pattern.tested for dim in pattern.spatial)
        self.largest = _LARGEST_BODY // (1 + shuffles) // (1 + borders)  # either makes each operation longer
        self.memory = memory_cycles(pattern) if threads else 0.0
        self.cycles = self._compute_cycles() + self.memory
        self.parallel = threads and is_worth_threads(pattern, self.cycles)

    def _divide(self, dims: list[Dim], outside: list[Dim] | None = None) -> None:
        """The lanes run along `major`; the `inner` dims after it are too short to fill vectors on their own."""
        count = len(dims)
        while count > 1 and dims[count - 1].fixed and size_of(dims[count - 1 :]) <= 4 * self.lanes:
            dim, is_last = dims[count - 1], count == len(dims)
            fills = dim.size > self.lanes // 2 if is_last else dim.size > 7 and size_of(dims[count - 1 :]) >= self.lanes
            # Shuffling windows out of short pixels is code enough without borders that are known only at run time.
            fills |= is_last and dim.size > 2 and bool(self.pattern.reducing) and not dims[count - 2].fixed
            if fills and dim not in self.pattern.phases:
                break
            count -= 1
        self.outer, self.inner = (outside or []) + dims[: max(count - 1, 0)], dims[count:]
        self.major = dims[count - 1] if count else None
        self.plain = [dim for dim in self.outer if dim not in self.pattern.phases]

    def _compute_cycles(self) -> float:
        pattern, major = self.pattern, self.major
        step = size_of([dim for dim in self.inner if dim not in pattern.phases])
        along = [pattern.stride(read, major) if major else 0 for read in self.stage.reads if read not in self.weights]
        loads = sum(load_cycles(stride and max(abs(stride) // step, 1), self.lanes) for stride in along)
        filled = min((major.size if major else 1) * step, self.lanes)
        inside = sum(Pattern(stage, pattern.graph).work for stage in self.companions.stages) / self.lanes
        return (pattern.work / 3 + size_of(pattern.spatial + pattern.reducing) * loads) / filled + inside

    def sketch(self) -> Sketch:
        pattern, body = self.pattern, self.stage.body
        is_copy = isinstance(body, Read) or isinstance(body, Select) and isinstance(body.then, Read)
        interleaves = any(dim in pattern.phases for dim in self.inner) and not is_copy
        written = pattern.elements(self.stage.array) * self.stage.array.dtype.itemsize
        # Hardware prefetchers keep up with reads, less so with writes.
        is_large = written > 2 * self.target.l2_bytes
        writes_most = is_large and written > 0.6 * self.memory * BYTES_PER_CYCLE
        offered = {
            "vectors": (self.major, (1, 2, 3, 4, 6, 8), 1),
            "interleave": (self.inner, (0, 1), int(interleaves)),
            "phases": (len(self.plain) < len(self.outer), (0, 1), 1),
            "rows": (self.plain, (1, 2, 3, 4, 5, 7, 8, 16), 1),
            "taps": (pattern.reducing, tuple(range(len(pattern.reducing) + 1)), len(pattern.reducing)),
            "partition": (pattern.tested, (0, 1), 1),
            "strip": (self.host, (1, 2, 4, 8, 16, 32, 64), self._strip()),
            "tasks": (self.parallel, (1, 4, ENOUGH_TASKS, 256), ENOUGH_TASKS),
            "prefetch": (
                self.parallel,
                (0, 512, 2048, 8192),
                2048 if writes_most else 512 if self.host and is_large else 0,
            ),
        }
        space = {key: values for key, (applies, values, _) in offered.items() if applies}
        plain = {key: offered[key][2] for key in space}
        attempts = (plain | {key: value for key, value in wish.items() if key in space} for wish in self._wishes())
        default = next(choices for choices in attempts if self.directives(choices))
        return Sketch("stream", space, default, self.cycles, self.directives)

    def _wishes(self) -> list[dict[str, int]]:
        """Departures from the plainest choices, best first. The last always fits."""
        pattern, major = self.pattern, self.major
        taps = size_of(pattern.reducing)
        wishes: list[dict[str, int]] = []
        if self.plain and taps > 1 and not pattern.phases and pattern.overlaps(self.plain[-1]):
            wishes.append({"rows": min((4, 5, 3), key=lambda rows: -self.plain[-1].size % rows)})
            wishes.append({"rows": 2})
        if self._transposes():
            wishes += [{"rows": rows} for rows in (16, 8, 4) if rows <= self.lanes]
        row = -(-major.size // self.lanes) if major and major.fixed else 0
        if major and 1 < row <= 8 and (major.var in pattern.tested or major.size % self.lanes):
            wishes.append({"vectors": next(count for count in (2, 3, 4, 6, 8) if count >= row)})
        elif major and (row >= 4 or not row and not pattern.tested) and not self.inner:
            wishes.append({"vectors": 4 if taps == 1 and not pattern.phases else 2})
        wishes += [{}, {"phases": 0}]
        for count in reversed(range(len(pattern.reducing))):  # rolled loops need several sums in flight
            wishes += [{"taps": count, "vectors": vectors} for vectors in (4, 2, 1) if not self.inner or vectors == 1]
        return [*wishes, {"phases": 0, "taps": 0}, {"phases": 0, "taps": 0, "interleave": 0}]

    def _transposes(self) -> bool:
        """Whether all that is read lies along the rows rather than the lanes."""
        if not self.major or not self.plain or self.inner or self.stage.reduction:
            return False
        steps = [
            [self.pattern.stride(read, dim) or 0 for dim in (self.plain[-1], self.major)] for read in self.stage.reads
        ]
        moving = [(row, lane) for row, lane in steps if row and lane]
        return bool(moving) and all(row == 1 and lane > 4 for row, lane in moving)

    def _strip(self) -> int:
        """Enough rows to amortise the halo, few enough to stay in cache."""
        if not self.host:
            return 1
        stages, depth, halo = self.companions
        rows = size_of(self.plain[:depth])
        row = max(sum(self.pattern.elements(stage.array) * stage.array.dtype.itemsize for stage in stages) // rows, 1)
        room = (self.target.l2_bytes // 4 if halo else self.target.l1_bytes // 8) // row
        most = min(max(room, 2 * halo), rows // 8 if self.host.fixed or not halo else 8 * halo, self.host.size)
        return max([count for count in (2, 4, 8, 16, 32) if count <= most], default=1)

    def _step(self, flat: int, vectors: int) -> int:
        """Points of the major dim in one step: enough to fill whole vectors, as far as the limit on lanes allows."""
        step = self.lanes
        while step > 1 and (step // 2 * flat % self.lanes == 0 or step * flat > MAX_VECTOR_LANES):
            step //= 2
        return min(step * vectors, self.major.size) if self.major and self.major.fixed else step * vectors

    def directives(self, choices: Choices) -> StageDirectives | None:
        pattern, stage = self.pattern, self.stage
        rows, vectors = int(choices.get("rows", 1)), int(choices.get("vectors", 1))
        interleaved, flat = (self.inner, []) if choices.get("interleave") else ([], self.inner)
        phases = [dim for dim in self.outer if dim not in self.plain and choices.get("phases")]
        rolled = pattern.reducing[: len(pattern.reducing) - int(choices.get("taps", 0))]
        taps = pattern.reducing[len(rolled) :]
        step = self._step(size_of(flat), vectors)
        if step * rows > MAX_VECTOR_LANES and rows >= 4 and self._transposes():
            return None
        copies = -(-step * size_of(flat) // self.lanes) * rows * size_of(phases + interleaved)
        body = operations(stage.body) + (size_of(taps) - 1) * _term_operations(pattern)
        if (vectors > 1 or rows > 1 or phases or taps or interleaved) and (
            copies * body > self.largest
            or step * size_of(flat) > MAX_VECTOR_LANES
            or size_of(taps) > _MOST_TAPS
            or not all(dim.fixed for dim in taps)
            or rolled and copies > self.target.vector_registers - 4
            or rows > 1 and self.plain[-1].fixed and rows > self.plain[-1].size
        ):  # fmt: skip
            return None

        draft = _Draft(Recipe(stage))
        recipe = draft.recipe
        for dim in self.outer:
            if dim not in phases:
                self._cut_outer(draft, dim, rows if dim in self.plain[-1:] else 1, int(choices.get("strip", 1)))
        lanes = self._cut_major(draft, step) + [recipe.fuse(dim.names) for dim in flat]
        tile = [*draft.unrolled, *[recipe.fuse(dim.names) for dim in phases + interleaved]]
        if rows >= 4 and self._transposes():  # load along the rows, and let the stores shuffle the block
            lanes, tile[0] = [tile[0]], lanes[0]
        tap_loops = [dim.var.name for dim in taps]
        terms = sum_in_blocks(recipe, pattern, [(dim.var.name, dim) for dim in rolled], 2048)
        reducing = [*single_terms(pattern), *terms, *tap_loops]
        # With every tap unrolled, each element is finished before the next starts, which keeps few values alive.
        recipe.reorder([loop.name for loop in draft.loops] + (reducing + tile if rolled else tile + reducing) + lanes)
        recipe.unroll([*tile, *tap_loops])
        recipe.vectorize(lanes)
        tasks: list[str] = []
        if self.parallel:
            open_loops = [(loop.name, loop.extent) for loop in draft.loops if loop.dim is not self.major]
            tasks = [loop.name for loop in draft.loops[: draft.tasks]] or task_loops(open_loops, int(choices["tasks"]))
            recipe.parallel(tasks)
        recipe.partition(draft.borders[-3:] if choices.get("partition", 1) else ())
        moving = [read for read in self.weights if self.major and pattern.stride(read, self.major)]
        recipe.add(*[Pack(name, layout=(*tap_loops, *lanes)) for name in dict.fromkeys(r.array.name for r in moving)])
        self._prefetch(draft, len(tasks), int(choices.get("prefetch", 0)))
        if self.inside_another and draft.loops and operations(stage.body) >= _BUSY_BODY:
            self._prefetch_next_strip(draft)
        place = (ComputeAt(f"{stage.name}.{draft.loops[draft.tasks - 1].name}"),) if self.host else ()
        return {stage.name: recipe.finish(), **{each.name: place for each in self.companions.stages}}

    def _cut_outer(self, draft: _Draft, dim: Dim, rows: int, strip: int) -> None:
        name, extent = draft.recipe.fuse(dim.names), dim.size
        if dim is self.host:
            strips, name = draft.recipe.split(name, strip, "guard", "strip", "row")
            draft.loops.append(_Loop(strips, -(-extent // strip), dim, strip))
            draft.tasks, extent = len(draft.loops), strip
        if rows > 1:
            tail: Tail = "shift" if dim is not self.host and dim.fixed else "peel"
            name, row = draft.recipe.split(name, rows, tail, "block", "unrolled")
            draft.unrolled.append(row)
        draft.loops.append(_Loop(name, -(-extent // rows), dim, rows))
        if dim.var in self.pattern.tested and dim in self.plain:
            draft.borders.append(name)

    def _cut_major(self, draft: _Draft, step: int) -> list[str]:
        """The loop of its lanes. If the other dims make too few tasks, this one is cut into tasks as well."""
        major, recipe = self.major, draft.recipe
        if major is None:
            return []
        name = recipe.fuse(major.names)
        if major.fixed and major.size <= step:
            return [name]
        steps = -(-major.size // step)
        if self.parallel and not self.host and size_of(self.outer) < 8 and (steps >= ENOUGH_TASKS or not major.fixed):
            steps = min(_TASK_STEPS, steps // ENOUGH_TASKS) if major.fixed else _TASK_STEPS
            blocks, name = recipe.split(name, steps * step, "guard", "block", "part")
            draft.loops.append(_Loop(blocks, -(-major.size // (steps * step)), major, steps * step))
            draft.tasks = len(draft.loops)
        is_blocked = draft.tasks and not self.host
        masks = self.target.has_masks(self.stage.array.dtype.itemsize)
        name, lane = recipe.split(name, step, "peel" if masks or major.fixed or is_blocked else "shift", "step", "lane")
        draft.loops.append(_Loop(name, steps, major, step))
        if major.var in self.pattern.tested or is_blocked:
            draft.borders.append(name)
        return [lane]

    def _prefetch(self, draft: _Draft, tasks: int, distance: int) -> None:
        """For each large tensor, along the innermost loop that runs far enough through it."""
        pattern = self.pattern
        if not distance or len(draft.loops) < max(tasks, 1):
            return
        nearby = {stage.array for stage in self.companions.stages}
        for access in {each.array: each for each in [*self.stage.reads, pattern.store]}.values():
            if (
                access.array in nearby
                or pattern.elements(access.array) * access.dtype.itemsize < self.target.l2_bytes // 2
            ):
                continue
            steps = [
                (loop, (pattern.stride(access, loop.dim) or 0) * loop.points * access.dtype.itemsize)
                for loop in draft.loops
            ]
            far = [(loop, step) for loop, step in steps if step > 0 and step * loop.extent >= 4 * distance]
            along = pattern.stride(access, self.major) if self.major else 0
            if far and along is not None and abs(along) <= 8 * size_of(self.inner):
                loop, step = far[-1]
                draft.recipe.add(Prefetch(access.array.name, draft.loops[-1].name, -(-distance // step), loop.name))

    def _prefetch_next_strip(self, draft: _Draft) -> None:
        """While a stage that runs strip by strip computes, memory can deliver the inputs of the next strip."""
        pattern, outermost = self.pattern, draft.loops[0]
        for read in {each.array: each for each in self.stage.reads}.values():
            large = pattern.elements(read.array) * read.dtype.itemsize >= self.target.l2_bytes
            dense = self.major and pattern.stride(read, self.major) == 1 and pattern.stride(read, outermost.dim)
            if read.array in pattern.graph.inputs and large and dense and outermost.dim.fixed:
                draft.recipe.add(Prefetch(read.array.name, draft.loops[-1].name, outermost.extent, outermost.name))


def _term_operations(pattern: Pattern) -> int:
    """Of a typical term. Its condition may hold tests that only a few terms keep."""
    reduction = pattern.stage.reduction
    if reduction is None:
        return 0
    update = 12 if reduction.kind in ("argmax", "argmin") else 1
    return operations(reduction.term) + min(operations(reduction.where), 5) + update + 2 * (reduction.where is not TRUE)
