"""The sketch for copies, elementwise maths and small windows: one pass in the output's order, in full-width stores."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.dsl.expr import Read, Select, reads
from tilewright.dsl.limits import MAX_VECTOR_LANES
from tilewright.dsl.tensors import Constant
from tilewright.dsl.work import operations
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.cpu.common import (
    ENOUGH_TASKS,
    is_worth_threads,
    lane_count,
    load_cycles,
    memory_cycles,
    sum_in_blocks,
    task_loops,
)
from tilewright.schedules.cpu.companions import Companions, find_companions
from tilewright.schedules.directives import ComputeAt, Directive, Pack, StageDirectives, Tail
from tilewright.schedules.patterns import Dim, Pattern, size_of
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.sketch import Choices, Sketch

_LARGEST_BODY = 600  # vector operations in one version of the unrolled body; bounds the time to compile
_BLOCK = 2048  # vectors in a task that is cut from the innermost axis


def stream_sketch(pattern: Pattern, target: CpuTarget, alone: bool, threads: bool) -> Sketch:
    """With `alone`, only the stage's own loops are scheduled: no packs, and no producers inside them."""
    return _Stream(pattern, target, alone, threads).sketch()


@dataclass
class _Stream:
    pattern: Pattern
    target: CpuTarget
    alone: bool
    threads: bool

    def __post_init__(self) -> None:
        pattern = self.pattern
        self.stage, self.lanes = pattern.stage, lane_count(pattern, self.target)
        term_reads = reads(self.stage.reduction) if self.stage.reduction and not self.alone else []
        self.weights = [read for read in term_reads if isinstance(read.array, Constant) and read.static is not None]
        self._divide(pattern.spatial)
        plain = [dim for dim in self.outer if dim not in pattern.phases]
        self.companions = Companions([], 0, 0) if self.alone else find_companions(pattern, plain)
        kept = pattern.spatial.index(plain[self.companions.depth - 1]) + 1 if self.companions.stages else 0
        self._divide(pattern.spatial[:kept] + pattern.merged(pattern.spatial[kept:]))
        self.plain = [dim for dim in self.outer if dim not in pattern.phases]

    def _divide(self, dims: list[Dim]) -> None:
        """The lanes run along `major`; the dims after it are too short to fill vectors."""
        count = len(dims)
        while count > 1 and dims[count - 1].fixed and size_of(dims[count - 1 :]) <= 4 * self.lanes:
            dim, inner = dims[count - 1], size_of(dims[count - 1 :])
            is_phase = dim in self.pattern.phases
            if (
                not is_phase
                and (inner >= self.lanes or inner > self.lanes // 2 and count == len(dims))
                and not (dim.size <= 7 and count < len(dims))
            ):
                break
            count -= 1
        self.outer, self.inner = dims[: max(count - 1, 0)], dims[count:]
        self.major = dims[count - 1] if count else None

    def sketch(self) -> Sketch:
        pattern, major = self.pattern, self.major
        taps = size_of(pattern.reducing)
        body = self.stage.body
        is_copy = isinstance(body, Read) or isinstance(body, Select) and isinstance(body.then, Read)
        has_phases = any(dim in pattern.phases for dim in self.inner)
        space: dict[str, tuple[int | str, ...]] = {"vectors": (1, 2, 3, 4, 6, 8)}
        default: dict[str, int | str] = {"vectors": 1}
        if self.inner:
            space["interleave"], default["interleave"] = (0, 1), int(has_phases and not is_copy)
        if len(self.plain) < len(self.outer):
            space["phases"], default["phases"] = (0, 1), 1
        if self.plain:
            space["rows"], default["rows"] = (1, 2, 3, 4, 5, 7, 8, 16), 1
        if pattern.reducing:
            space["taps"], default["taps"] = tuple(range(len(pattern.reducing) + 1)), len(pattern.reducing)
        if pattern.tested:
            space["partition"], default["partition"] = (0, 1), 1
        if self.companions.stages:
            space["strip"], default["strip"] = (1, 2, 4, 8, 16, 32, 64), self._strip()
        cycles = self._cycles()
        self.parallel = self.threads and is_worth_threads(pattern, cycles)
        if self.parallel:
            space["tasks"], default["tasks"] = (1, 4, ENOUGH_TASKS, 256), ENOUGH_TASKS
        whole_row = -(-major.size // self.lanes) if major and major.fixed else 0
        wishes: list[dict[str, int | str]] = [{}]
        if major and 1 < whole_row <= 8 and (major.var in pattern.tested or major.size % self.lanes):
            wishes.append({"vectors": next(count for count in (2, 3, 4, 6, 8) if count >= whole_row)})
        elif major and (whole_row >= 4 or not whole_row and not pattern.tested) and not self.inner:
            wishes.append({"vectors": 4 if taps == 1 and not pattern.phases or taps > 32 else 2})
        if self.plain and 1 < taps <= 32 and self._overlaps(self.plain[-1]):
            wishes.append({"rows": min((4, 5, 3), key=lambda rows: -self.plain[-1].size % rows), "vectors": 1})
        fallbacks = [{"taps": count} for count in reversed(space.get("taps", ()))] + [{"phases": 0, "taps": 0}]
        fallbacks += [{"phases": 0, "taps": 0, "interleave": 0}]
        for wish in [*reversed(wishes), *fallbacks]:
            choices = default | {key: value for key, value in wish.items() if key in space}
            if self.directives(choices):
                break
        return Sketch("stream", space, choices, cycles, self.directives)

    def _overlaps(self, dim: Dim) -> bool:
        """Whether neighbours along `dim` read some of the same elements."""
        indices = [index for read in self.stage.reads for index in read.static or () if dim.var in index.variables]
        return any(
            tap.size > abs(i.coefficient(dim.var))
            for i in indices
            for tap in self.pattern.taps
            if tap.var in i.variables
        )

    def _strip(self) -> int:
        """Enough rows to amortise the halo, few enough to stay in cache."""
        dim = self.plain[self.companions.depth - 1]
        row = sum(self.pattern.elements(s.array) * s.array.dtype.itemsize for s in self.companions.stages)
        row = max(row // size_of(self.plain[: self.companions.depth]), 1)
        room = (self.target.l2_bytes // 4 if self.companions.halo else self.target.l1_bytes // 4) // row
        most = min(max(room, 2 * self.companions.halo), size_of(self.plain[: self.companions.depth]) // 8, dim.size)
        return max([rows for rows in (2, 4, 8, 16, 32) if rows <= most], default=1)

    def _cycles(self) -> float:
        pattern, major = self.pattern, self.major
        along = [pattern.stride(read, major) if major else 0 for read in self.stage.reads if read not in self.weights]
        step = size_of([dim for dim in self.inner if dim not in pattern.phases])
        loads = sum(load_cycles(s and max(abs(s) // step, 1), self.lanes) for s in along)
        filled = min((major.size if major else 1) * step / self.lanes, 1)
        compute = (pattern.work * 0.75 + size_of(pattern.spatial + pattern.reducing) * loads) / self.lanes / filled
        return (
            max(compute, memory_cycles(pattern))
            + sum(Pattern(s, pattern.graph).work for s in self.companions.stages) / self.lanes
        )

    def directives(self, choices: Choices) -> StageDirectives | None:
        pattern, major, recipe = self.pattern, self.major, Recipe(self.stage)
        rows, strip = int(choices.get("rows", 1)), int(choices.get("strip", 1))
        interleaved = self.inner if choices.get("interleave") else []
        flat = [dim for dim in self.inner if dim not in interleaved]
        phases = [dim for dim in self.outer if dim not in self.plain and choices.get("phases")]
        rolled = pattern.reducing[: len(pattern.reducing) - int(choices.get("taps", 0))]
        taps = pattern.reducing[len(rolled) :]
        step = self._lanes_along_major(size_of(flat)) * int(choices["vectors"])
        step = min(step, major.size) if major and major.fixed else step
        vectors = -(-step * size_of(flat) // self.lanes)
        copies = vectors * rows * size_of(phases + interleaved)
        minimal = int(choices["vectors"]) == rows == 1 and not (phases or taps or interleaved)
        body = operations(self.stage.body) + (size_of(taps) - 1) * (operations(self.stage.reduction) if taps else 0)  # type: ignore[arg-type]
        if not minimal and (copies * body > _LARGEST_BODY or not all(dim.fixed for dim in taps)):
            return None
        if rolled and copies > self.target.vector_registers - 4 and not minimal:
            return None
        if rows > 1 and (self.plain[-1].fixed and rows > self.plain[-1].size):
            return None

        host = self.plain[self.companions.depth - 1] if self.companions.stages else None
        outer: list[tuple[str, int]] = []
        borders: list[str] = []
        unrolled = [dim.var.name for dim in phases]
        place = 0
        for dim in [dim for dim in self.outer if dim not in phases]:
            name, extent = recipe.fuse(dim.names), dim.size
            if dim is host:
                strips, name = recipe.split(name, strip, "guard", "strip", "row")
                outer.append((strips, -(-extent // strip)))
                place, extent = len(outer), strip
            if rows > 1 and dim is self.plain[-1]:
                shifts = dim is not host and extent >= rows
                name, row = recipe.split(name, rows, "shift" if shifts else "peel", "block", "unrolled")
                unrolled.insert(0, row)
                extent = -(-extent // rows)
            outer.append((name, extent))
            borders += [name] if dim.var in pattern.tested and dim in self.plain else []
        lanes: list[str] = []
        if major:
            name = recipe.fuse(major.names)
            if major.fixed and major.size <= step:
                lanes = [name]
            else:
                if (
                    self.parallel
                    and not host
                    and size_of(self.outer) < 8
                    and (major.size > step * _BLOCK // vectors // 8 or not major.fixed)
                ):
                    block = step * max(
                        min(_BLOCK // vectors, major.size // step // ENOUGH_TASKS),
                        1 if major.fixed else _BLOCK // vectors // 4,
                    )
                    blocks, name = recipe.split(name, block, "guard", "block", "part")
                    outer.append((blocks, ENOUGH_TASKS))
                    place = len(outer)
                    name, lane = recipe.split(name, step, "guard", "step", "lane")
                    borders.append(name)
                else:
                    name, lane = recipe.split(name, step, self._tail(major, step), "step", "lane")
                    borders += [name] if major.var in pattern.tested else []
                lanes = [lane]
                outer.append((name, 0))
        wide = step * size_of(flat) > MAX_VECTOR_LANES
        if wide:
            return None if not minimal else self._scalar()
        reduction = sum_in_blocks(recipe, pattern, [(dim.var.name, dim) for dim in rolled], 2048)
        tap_loops = [dim.var.name for dim in taps]
        late = [recipe.fuse(dim.names) for dim in interleaved]
        lanes += [recipe.fuse(dim.names) for dim in flat]
        single = [axis.var.name for axis in self.stage.reduce_axes if axis.extent.constant == 1]
        reducing = [*reduction, *tap_loops]
        if single:
            reducing = self._in_order([*single, *reducing])
        tile = [*unrolled, *late]
        # With every tap unrolled, each element is finished before the next starts, which keeps few values alive.
        recipe.reorder([name for name, _ in outer] + (reducing + tile if rolled else tile + reducing) + lanes)
        recipe.unroll([*tile, *tap_loops])
        recipe.vectorize(lanes)
        if self.parallel:
            recipe.parallel(self._tasks(outer, place, int(choices["tasks"])))
        recipe.partition(borders[-3:] if choices.get("partition", 1) else borders[-1:] * (place == len(outer) - 1))
        for array in dict.fromkeys(read.array for read in self.weights if major and pattern.stride(read, major)):
            recipe.add(Pack(array.name, layout=(*tap_loops, *lanes)))
        placed: dict[str, tuple[Directive, ...]] = {
            each.name: (ComputeAt(f"{self.stage.name}.{outer[place - 1][0]}"),) for each in self.companions.stages
        }
        return {self.stage.name: recipe.finish(), **placed}

    def _in_order(self, loops: list[str]) -> list[str]:
        """Reduction loops in the order of the definition, which some reductions must keep."""
        names = [axis.var.name for axis in self.stage.reduce_axes]
        return sorted(loops, key=names.index) if set(loops) <= set(names) else loops

    def _scalar(self) -> StageDirectives:
        return {self.stage.name: ()}

    def _lanes_along_major(self, inner: int) -> int:
        """Points of the major dim that fill whole vectors, as far as the limit on lanes allows."""
        step = self.lanes
        while step > 1 and (step // 2 * inner % self.lanes == 0 or step * inner > MAX_VECTOR_LANES):
            step //= 2
        return step

    def _tail(self, major: Dim, step: int) -> Tail:
        masked = self.target.has_masks(self.stage.array.dtype.itemsize)
        return "peel" if masked or major.fixed else "shift"

    def _tasks(self, outer: list[tuple[str, int]], place: int, wanted: int) -> list[str]:
        if place:
            return [name for name, _ in outer[:place]]
        return task_loops([loop for loop in outer if loop[1]], wanted)
