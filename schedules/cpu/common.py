"""Decisions that the CPU sketches share. Costs are in cycles of one core."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.dsl.work import widest_itemsize
from tilewright.runtime.targets import CpuTarget
from tilewright.schedules.patterns import Pattern

ENOUGH_TASKS = 32  # to keep threads evenly loaded; a kernel does not know how many it will get
BYTES_PER_CYCLE = 6  # that one core streams from beyond its own caches
_THREAD_CYCLES = 12_000  # below this, handing out tasks costs more than it saves


def lane_count(pattern: Pattern, target: CpuTarget) -> int:
    return target.vector_bytes // widest_itemsize(*pattern.stage.expressions)


def is_worth_threads(pattern: Pattern, cycles: float) -> bool:
    return cycles >= _THREAD_CYCLES or not all(dim.fixed for dim in pattern.spatial) and cycles >= _THREAD_CYCLES / 8


def task_loops(loops: Sequence[tuple[str, int]], wanted: int = ENOUGH_TASKS) -> list[str]:
    """The fewest outer loops, each given with its extent, that make enough tasks."""
    chosen, tasks = [], 1
    for name, extent in loops:
        if tasks < wanted:
            chosen.append(name)
            tasks *= extent
    return chosen


def load_cycles(stride: int | None, lanes: int) -> float:
    """To fill one vector from elements that lie `stride` apart."""
    if stride is None:
        return lanes
    return 0.5 if abs(stride) <= 1 else min(1.0 * abs(stride), lanes)


def memory_cycles(pattern: Pattern) -> float:
    """To move each tensor once."""
    arrays = {access.array for access in [pattern.store, *pattern.stage.reads]}
    return sum(map(pattern.bytes, arrays)) / BYTES_PER_CYCLE


def single_terms(pattern: Pattern) -> list[str]:
    """Reduction axes of extent 1, which no dim stands for; they must still lie inside the output's loops."""
    return [axis.var.name for axis in pattern.stage.reduce_axes if axis.extent.constant == 1]
