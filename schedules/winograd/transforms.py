"""What every target does alike: a transform keeps one tile in registers, with all of its points unrolled."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilewright.dsl.expr import Axis
from tilewright.dsl.stages import Gather
from tilewright.schedules import directives as d
from tilewright.schedules.recipe import Recipe
from tilewright.schedules.winograd.tiling import Tiling


def names(axes: Iterable[Axis]) -> list[str]:
    return [axis.var.name for axis in axes]


def point_names(tiling: Tiling) -> list[str]:
    return [cut.point.name for cut in tiling.cuts]


def in_registers(
    chain: Sequence[Gather], recipe: Recipe, place: str, tiling: Tiling, lanes: bool
) -> dict[str, tuple[d.Directive, ...]]:
    """The last stage follows `recipe`, and the others are computed in its loop `place`.

    With `lanes`, they are vectorised along their last axis.
    """
    points = point_names(tiling)
    recipe.unroll(points)
    found = {}
    for stage in chain[:-1]:
        *outer, last = [name for name in names(stage.axes) if name not in points]
        order = (*outer, *points, last) if lanes else (*outer, last, *points)
        loops = d.Reorder(order), *map(d.Unroll, points), *([d.Vectorize(last)] if lanes else [])
        found[stage.name] = d.ComputeAt(f"{chain[-1].name}.{place}"), *loops
    return found | {chain[-1].name: recipe.finish()}


def transform_operations(tiling: Tiling, matrix: str) -> float:
    """Multiply-adds to take one tile of one channel through the `input`, `weights` or `output` matrices."""
    total, done, left = 0.0, 1, 1
    matrices = [getattr(cut.matrices, matrix) for cut in tiling.cuts]
    for each in matrices:
        left *= len(each[0])
    for each in matrices:
        left //= len(each[0])
        total += done * left * sum(max(sum(map(bool, row)) - 1, 1) for row in each)
        done *= len(each)
    return total
