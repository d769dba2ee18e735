"""The sliding windows of a sum of products.

A window is an output axis `y` and a reduction axis `k` that one factor, the image, sees only as `step * y + gap * k`,
while the other, the weights, does not move with `y`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.dsl.analysis import factors_in
from tilewright.dsl.conditions import TRUE, all_of, conjuncts
from tilewright.dsl.expr import Axis, Reduce, can_fail, reads, reductions, split_condition, substitute
from tilewright.dsl.index import Cond, Index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.stages import Gather, Stage


class Slide(NamedTuple):
    output: Axis
    tap: Axis
    step: int  # positive, and with no factor in common with `gap`
    gap: int  # negative where the taps run backwards

    def keeps(self, expr: Expr) -> bool:
        """Whether `expr` stays as it is when the output moves one way and the tap the other."""
        y, k = self.output.var, self.tap.var
        return substitute(expr, {y: y.index + self.gap, k: k.index - self.step}) is expr


class Sliding(NamedTuple):
    """The reduction of `stage` adds up `image * weights` where all three conditions hold."""

    stage: Gather
    slides: tuple[Slide, ...]  # in the order of the stage's axes
    image: Expr
    weights: Expr
    on_image: Cond  # slides as the image does
    on_weights: Cond  # moves with no window's output
    on_output: Cond  # moves with no reduction axis


def sliding_windows(stage: Stage) -> Sliding | None:
    """Of the two ways to read the product, the one with more windows."""
    reduction = stage.reduction
    factors = factors_in(reduction)
    if not isinstance(stage, Gather) or not reduction or not factors or not _is_plain(reduction):
        return None
    found = [each for image, weights in factors.both_ways() if (each := _read_as(stage, reduction, image, weights))]
    return max(found, key=lambda each: len(each.slides), default=None)


def _is_plain(reduction: Reduce) -> bool:
    """Whether its terms may be evaluated in any order and any number of times, and no data decides which count."""
    return (
        split_condition(reduction.where)[1] is TRUE
        and not can_fail(reduction)
        and not reductions(*reduction.operands)
        and all(read.static is not None for read in reads(*reduction.terms))
        and all(var.is_size for axis in reduction.axes for var in axis.extent.variables)
    )


def _overlapping(stage: Gather, index: Index) -> Iterator[Slide]:
    for output in stage.axes:
        for tap in stage.reduce_axes:
            step, gap = index.stride(output.var), index.stride(tap.var)
            if step and gap:
                common = math.gcd(step, gap) * (1 if step > 0 else -1)
                slide = Slide(output, tap, step // common, gap // common)
                lengths = (output.extent, abs(slide.gap)), (tap.extent, slide.step)
                if all(extent.terms or extent.offset > least for extent, least in lengths):
                    yield slide


def _read_as(stage: Gather, reduction: Reduce, image: Expr, weights: Expr) -> Sliding | None:
    summed = {axis.var for axis in reduction.axes}
    conds = conjuncts(split_condition(reduction.where)[0])
    on_terms = [cond for cond in conds if cond.variables & summed]
    slides: list[Slide] = []
    for slide in (each for read in reads(image) for index in read.static or () for each in _overlapping(stage, index)):
        moving = [image, *[cond for cond in on_terms if slide.output.var in cond.variables]]
        is_free = all(slide.output != other.output and slide.tap != other.tap for other in slides)
        if is_free and slide.output.var not in weights.variables and all(map(slide.keeps, moving)):
            slides.append(slide)
    outputs = {slide.output.var for slide in slides}
    on_image = [cond for cond in on_terms if cond.variables & outputs]
    if not slides or not all(slide.keeps(cond) for slide in slides for cond in on_image):
        return None
    slides.sort(key=lambda slide: stage.axes.index(slide.output))
    on_weights = all_of(cond for cond in on_terms if cond not in on_image)
    on_output = all_of(cond for cond in conds if cond not in on_terms)
    return Sliding(stage, tuple(slides), image, weights, all_of(on_image), on_weights, on_output)
