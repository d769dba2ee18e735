"""What every target does alike: a transform keeps one tile in registers, with all of its points unrolled."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tilewright.dsl.expr import Axis
from tilewright.dsl.formulas import Matrix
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


def transform_operations(matrices: Sequence[Matrix]) -> int:
    """Additions and multiplications to take one tile of one channel through a matrix for each window."""
    total, done, left = 0, 1, math.prod(len(matrix[0]) for matrix in matrices)
    for matrix in matrices:
        left //= len(matrix[0])
        entries = [abs(k) for row in matrix for k in row if k]
        total += done * left * (len(entries) - len(matrix) + sum(k != 1 for k in entries))
        done *= len(matrix)
    return total
