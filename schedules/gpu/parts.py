"""A product with too few points to fill the device: groups take parts of its terms, and a second kernel joins them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tilewright.dsl.errors import ScheduleError
from tilewright.schedules import directives as d
from tilewright.schedules.gpu.points import point_sketches
from tilewright.schedules.gpu.profile import Profile
from tilewright.schedules.patterns import size_of
from tilewright.schedules.sketch import Choices, Sketch
from tilewright.schedules.splitting import split_reduction

_FEWEST_TERMS = 256  # in a part
_FULL_TILE = 128 * 128  # points that keep a compute unit busy


def in_parts(profile: Profile, whole: Sketch, sketches: Callable[[Profile], list[Sketch]]) -> Sketch | None:
    """`whole`, which is among the `sketches` of the stage, for the stage that computes the parts."""
    stage, graph, target = profile.stage, profile.graph, profile.target
    axis, terms = max(profile.reducing, key=lambda dim: dim.size), size_of(profile.reducing)
    most = min(terms / _FEWEST_TERMS, 2 * target.compute_units * _FULL_TILE / size_of(profile.spatial))
    counts = tuple(n for n in (2, 4, 8, 16, 32, 64) if n <= most and axis.fixed and axis.size % n == 0)

    @functools.cache
    def split(parts: int) -> tuple[Sketch, Sketch] | None:
        try:
            partial, joined = split_reduction(stage, d.SplitReduction(axis.var.name, parts), graph)
        except ScheduleError:
            return None
        found = next((each for each in sketches(Profile(partial, graph, target)) if each.name == whole.name), None)
        return (found, point_sketches(Profile(joined, graph, target))[0]) if found else None

    def estimate(choices: Choices) -> float:
        if (pair := split(int(choices["parts"]))) is None:
            return math.inf
        products, join = pair
        own = products.estimate(products.nearest(choices)) if products.estimate else products.cost
        return own + join.cost + profile.costs.next_launch_seconds

    def directives(choices: Choices) -> d.StageDirectives | None:
        if (pair := split(parts := int(choices["parts"]))) is None:
            return None
        products, join = pair[0].directives(pair[0].nearest(choices)), pair[1].directives(pair[1].default)
        return (
            products and join and {**products, stage.name: (d.SplitReduction(axis.var.name, parts), *join[stage.name])}
        )

    default: Choices | None = None
    for parts in counts:
        if (
            (pair := split(parts)) is None
            or default
            and estimate({**pair[0].default, "parts": parts}) > estimate(default)
        ):
            break
        default = {**pair[0].default, "parts": parts}
    space = {**whole.space, "parts": counts}
    return default and Sketch(f"{whole.name}_in_parts", space, default, estimate(default), directives, estimate) or None
