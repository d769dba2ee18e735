"""The sketch that offers Winograd's rewrite. Its choices are a tile size for each window, and those of the target."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

from tilewright.dsl.errors import ScheduleError, blame
from tilewright.dsl.expr import reads
from tilewright.dsl.sliding import Sliding
from tilewright.dsl.stages import Graph, Stage
from tilewright.runtime.targets import CpuTarget, Target
from tilewright.schedules import directives as d
from tilewright.schedules.patterns import Pattern
from tilewright.schedules.rewrites import SETTLING
from tilewright.schedules.sketch import Choices, Sketch
from tilewright.schedules.winograd.cpu import CpuBlocks
from tilewright.schedules.winograd.directive import directive_in, windows_of
from tilewright.schedules.winograd.gpu import GpuLaunches
from tilewright.schedules.winograd.phases import share_of_taps
from tilewright.schedules.winograd.tiling import LARGEST_TILE, Tiling

_HOPELESS = 3  # times the cost of the direct sum
_MODEST_GROWTH = 2.3  # of the weights, in tiles of 2x2
_SMALL_WEIGHTS = 1 << 20  # bytes


class _Scheduler(Protocol):
    @property
    def space(self) -> Mapping[str, tuple[int | str, ...]]: ...
    def best(self) -> Choices: ...
    def cost(self, choices: Choices) -> float: ...
    def directives(self, choices: Choices, tile: tuple[int, ...]) -> d.StageDirectives | None: ...


def _scheduler(sliding: Sliding, tile: tuple[int, ...], graph: Graph, target: Target) -> _Scheduler:
    tiling, pattern = Tiling(sliding, tile), Pattern(sliding.stage, graph)
    return CpuBlocks(tiling, pattern, target) if isinstance(target, CpuTarget) else GpuLaunches(tiling, pattern, target)


def _suits_any_size(tiling: Tiling, graph: Graph) -> bool:
    """An image of unknown size may be tiny, and then reading the weights takes all of the time."""
    pattern = Pattern(tiling.sliding.stage, graph)
    if all(var.name in pattern.typical for axis in tiling.pixels for var in axis.extent.variables):
        return True
    growth = tiling.share_of_products() * math.prod(cut.points / cut.taps for cut in tiling.cuts)
    growth /= share_of_taps(pattern.stage) or 1
    size = sum(pattern.bytes(read.array) for read in reads(tiling.sliding.weights))
    return growth <= _MODEST_GROWTH or growth * size <= _SMALL_WEIGHTS


def with_winograd(direct: list[Sketch], stage: Stage, graph: Graph, target: Target) -> list[Sketch]:
    """The sketches of a stage, best first. Winograd's leads only if it wins by more than the estimates can be off."""
    sketch = winograd_sketch(stage, graph, target)
    if sketch is None or sketch.cost > _HOPELESS * direct[0].cost:
        return direct
    # The direct sum skips the taps that a phase lacks, which its estimate may not know.
    to_beat = direct[0].cost * share_of_taps(stage)
    return [sketch, *direct] if sketch.cost * target.costs.winograd_margin < to_beat else [*direct, sketch]


def winograd_sketch(stage: Stage, graph: Graph, target: Target) -> Sketch | None:
    try:
        sliding = windows_of(stage, graph)
    except ScheduleError:
        return None
    keys = [f"tile_{number}" for number in range(len(sliding.slides))]
    longest = [min(slide.output.extent.constant or LARGEST_TILE, LARGEST_TILE) for slide in sliding.slides]

    @functools.cache
    def scheduler(tile: tuple[int, ...]) -> _Scheduler | None:
        try:
            return _scheduler(sliding, tile, graph, target)
        except ScheduleError:
            return None

    def tile_of(choices: Choices) -> tuple[int, ...]:
        return tuple(int(choices[key]) for key in keys)

    def estimate(choices: Choices) -> float:
        found = scheduler(tile_of(choices))
        return found.cost(choices) if found else math.inf

    def directives(choices: Choices) -> d.StageDirectives | None:
        found = scheduler(tile_of(choices))
        return found.directives(choices, tile_of(choices)) if found else None

    # The default is about square; the tuner tries the rest.
    tiles = dict.fromkeys(tuple(min(size, most) for most in longest) for size in range(2, LARGEST_TILE + 1))
    usable = [(tile, found) for tile in tiles if (found := scheduler(tile))]
    if not usable:
        return None
    safe = [(tile, found) for tile, found in usable if _suits_any_size(Tiling(sliding, tile), graph)] or usable[:1]
    default = min(({**dict(zip(keys, tile, strict=True)), **found.best()} for tile, found in safe), key=estimate)
    sizes = {key: tuple(range(1, most + 1)) for key, most in zip(keys, longest, strict=True)}
    space = {**sizes, **usable[0][1].space}
    return Sketch("winograd", space, default, estimate(default), directives, estimate, is_approximate=True)


def with_default_loops(graph: Graph, target: Target, given: d.StageDirectives) -> d.StageDirectives:
    """`given`, where a stage that names only its tile gets the sketch's loops, for it and for its new stages."""
    completed = dict(given)
    for stage in graph.stages:
        listed = given.get(stage.name, ())
        directive = directive_in(stage.name, listed)
        if directive and directive == d.Winograd(directive.tile) and all(isinstance(x, SETTLING) for x in listed):
            with blame(stage.name, directive.where):
                scheduler = _scheduler(windows_of(stage, graph), directive.tile, graph, target)
                found = dict(scheduler.directives(scheduler.best(), directive.tile) or {stage.name: (directive,)})
            first, *loops = found.pop(stage.name)
            if given.keys().isdisjoint(found):
                completed |= {**found, stage.name: (replace(first, where=directive.where), *listed[1:], *loops)}
    return completed
