"""Finds a scan that a stage reads one step at a time, so that a sketch can compute it inside the stage's loops."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tilewright.dsl.analysis import Analysis, Role
from tilewright.dsl.stages import Gather, Graph, Scan, Stage
from tilewright.schedules.patterns import Dim, Pattern, size_of

_MUCH_REUSE = 16


class Stepwise(NamedTuple):
    scan: Scan
    step: Dim  # of the consumer, which walks the scan's steps
    blocked: list[Dim]  # of the consumer: each picks cells of the scan that need no others


def own_scans(stage: Stage, graph: Graph) -> Iterator[Scan]:
    """The scans that `stage` alone reads, and that a sketch is free to place."""
    for scan in [graph.stage_of.get(array) for array in stage.producers]:
        if not isinstance(scan, Scan) or graph.is_result(scan) or scan.name in graph.pinned:
            continue
        if all(graph.consumers[array] == [stage] for array in scan.arrays):
            yield scan


def stepwise_scan(pattern: Pattern) -> Stepwise | None:
    stage = pattern.stage
    for scan in own_scans(stage, pattern.graph) if isinstance(stage, Gather) else ():
        if scan.step not in scan.at:
            continue
        uses, roles = [read for read in stage.reads if read.array in scan.arrays], Analysis(scan).roles
        walkers = {
            position: dim
            for at, position in enumerate(scan.at)
            for dim in pattern.spatial
            if all(read.indices[at] is dim.var.index for read in uses)
        }
        step = walkers.get(scan.step)
        free = {var.index for var, role in roles.items() if role is Role.POINT}
        blocked = [dim for dim in pattern.spatial if any(walkers.get(position) is dim for position in free)]
        if step and step not in blocked:
            return Stepwise(scan, step, blocked)
    return None


def is_worth_storing(pattern: Pattern) -> bool:
    """Whether the stage uses each element of the scan so often that it needs a register tile across the steps."""
    scans = [array for array in pattern.stage.producers if isinstance(pattern.graph.stage_of.get(array), Scan)]
    return size_of(pattern.spatial + pattern.reducing) >= _MUCH_REUSE * sum(map(pattern.elements, scans))
