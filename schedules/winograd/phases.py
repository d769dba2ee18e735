"""Lets the phases of a transposed convolution share one transform of the image.

Their windows start at different places. Widened to one window that holds them all, they differ in their weights
alone. A phase then lacks a first or last tap, which saves it the product that the wider window adds.

    x[y + phase - k] * w[2 * k + 1 - phase], k < 2      becomes      x[y + 1 - k] * w[2 * k + phase - 1], k < 3
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.dsl.conditions import all_of, conjuncts, holds, within
from tilewright.dsl.editing import substitute_reduction
from tilewright.dsl.expr import Axis, reads
from tilewright.dsl.index import Phase, Var, as_index, evaluate_index, linear
from tilewright.dsl.reducers import restrict
from tilewright.dsl.sliding import Slide, Sliding, sliding_windows
from tilewright.dsl.stages import Stage

_MOST_POINTS = 1024  # of phases and taps, each of which is looked at


def every_point(axes: Sequence[Axis]) -> Iterator[dict[Var, int]]:
    """Of axes with fixed extents; none if there are very many."""
    extents = [axis.extent.offset for axis in axes]
    if math.prod(extents) <= _MOST_POINTS:
        for values in itertools.product(*map(range, extents)):
            yield dict(zip(dict(axes), values, strict=True))


def share_of_taps(stage: Stage) -> float:
    """Of the terms that the stage's loops visit, those whose tap exists."""
    sliding, share = sliding_windows(stage), 1.0
    for cond in conjuncts(sliding.on_weights) if sliding else ():
        axes = [axis for axis in stage.axes + stage.reduce_axes if axis.var in cond.variables and not axis.extent.terms]
        if len(axes) == len(cond.variables) and (exists := [holds(cond, at) for at in every_point(axes)]):
            share *= sum(exists) / len(exists)
    return share


def with_common_windows(sliding: Sliding) -> Sliding:
    for number in range(len(sliding.slides)):
        widened = _widened(sliding, sliding.slides[number])
        if widened and len(widened.slides) == len(sliding.slides):
            sliding = widened
    return sliding


def _widened(sliding: Sliding, slide: Slide) -> Sliding | None:
    stage, (tap, taps) = sliding.stage, slide.tap
    index = next(each for read in reads(sliding.image) for each in read.static or () if tap in each.variables)
    phases = [axis for axis in stage.axes if isinstance(axis.var, Phase) and axis.var in index.variables]
    own, direction = {axis.var for axis in phases}, index.stride(tap)
    if not phases or slide.output in phases or taps.terms or direction not in (1, -1):
        return None
    assert direction and stage.reduction
    shift = linear((atom, k * direction) for atom, k in index.terms if atom.variables <= own)
    exists = all_of(cond for cond in conjuncts(sliding.on_weights) if cond.variables <= {tap, *own})
    places = [at[tap] + evaluate_index(shift, at) for at in every_point([*phases, slide.tap]) if holds(exists, at)]
    if not places or max(places) - min(places) > taps.offset:
        return None
    common = Axis(tap.fresh(), as_index(max(places) - min(places) + 1))
    axes = [common if axis == slide.tap else axis for axis in stage.reduce_axes]
    counted = restrict(stage.reduction, within(tap.index, taps))
    moved = substitute_reduction(counted, axes, {tap: common.var.index + min(places) - shift})
    return sliding_windows(replace(stage, reduction=moved))
