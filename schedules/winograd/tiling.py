"""A sum of products with its sliding windows cut into tiles, and the part that each axis then plays.

Every window is first made dense. With a stride, the taps split into phases that are summed; with a dilation, the
outputs split into phases that are computed apart. A long window is summed in chunks of a few taps.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.dsl.analysis import main_read, motion
from tilewright.dsl.conditions import all_of, conjuncts, holds, less, non_negative, within
from tilewright.dsl.errors import ScheduleError
from tilewright.dsl.expr import Axis, substitute_cond
from tilewright.dsl.formulas import Filtering, minimal_filtering
from tilewright.dsl.index import ONE, ZERO, Cond, Index, Var, as_index, ceil_div, fresh_var
from tilewright.dsl.names import Names
from tilewright.dsl.nodes import Expr
from tilewright.dsl.sliding import Slide, Sliding
from tilewright.dsl.work import estimate
from tilewright.schedules.winograd.phases import every_point

LARGEST_TILE = 6
_MOST_TAPS = 5
# Times the rounding error of a direct sum. It admits 4x4 outputs of 5x5 taps, whose error in float32 measures 7e-6
# of the largest output. The next larger tiles measure over 1e-5, which is too near the promised 2e-5.
_MOST_GROWTH = 35.0
_FEW_CHANNELS = 8


def dense_taps(slide: Slide) -> tuple[int, Index]:
    """The taps of one chunk of the dense window, and the number of chunks."""
    count = ceil_div(slide.tap.extent, slide.step)
    if count.terms:
        return 4, ceil_div(count, 4)
    taps = count.offset if count.offset <= _MOST_TAPS else min((4, 3), key=lambda each: -count.offset % each)
    return taps, ceil_div(count, taps)


@functools.cache
def growth(tile: int, taps: int) -> float:
    """How much larger the products are than the sum that they give, for random data: rounding grows likewise."""
    matrices = minimal_filtering(tile, taps)
    sizes = [math.hypot(*x) * math.hypot(*w) for x, w in zip(matrices.input, matrices.weights, strict=True)]
    return max(
        math.hypot(*[k * size for k, size in zip(row, sizes, strict=True)]) for row in matrices.output
    ) / math.sqrt(taps)


class Cut(NamedTuple):
    """One window. `point` counts the outputs of a tile, the taps, or the products, as the stage at hand needs."""

    point: Var
    tile: int
    taps: int
    counted: Cond  # whether the tap numbered `point` exists

    @property
    def points(self) -> int:
        return self.tile + self.taps - 1

    @property
    def matrices(self) -> Filtering:
        return minimal_filtering(self.tile, self.taps)


class Tiling:
    """The `as_...` mappings give the stage's axes in terms of the new ones, for each meaning of the points."""

    def __init__(self, sliding: Sliding, tile: Sequence[int]) -> None:
        _check(sliding, tile)
        self.sliding, stage = sliding, sliding.stage
        self._names = Names(axis.var.name for axis in stage.axes + stage.reduce_axes)
        self.cuts: list[Cut] = []
        self.as_output: dict[Var, Index] = {}
        self.as_image: dict[Var, Index] = {}
        self.as_weights: dict[Var, Index] = {}
        self.on_image, self.on_weights, self.domain = sliding.on_image, sliding.on_weights, stage.domain
        self._parts = {axis: [axis] for axis in stage.axes + stage.reduce_axes}
        for slide, size in zip(sliding.slides, tile, strict=True):
            if size > 1:
                self._cut(slide, size)
        outputs = [part for axis in stage.axes for part in self._parts[axis]]
        summed = [part for axis in stage.reduce_axes for part in self._parts[axis]]
        in_image = sliding.image.variables | sliding.on_image.variables
        in_weights = sliding.weights.variables | sliding.on_weights.variables
        self.pixels = [axis for axis in outputs if axis.var not in in_weights]  # together they number the tiles
        self.shared = [axis for axis in outputs if axis.var in in_weights and axis.var in in_image]
        channels = [axis for axis in outputs if axis.var in in_weights and axis.var not in in_image]
        # Lanes run along `channel` in the products and the output, and along `depth` in the input.
        self.channel = max(reversed(channels), key=_length, default=None) or self.axis("channel", ONE)
        self.depth = max(reversed(summed), key=self._suits_lanes, default=None) or self.axis("depth", ONE)
        self.channels = [axis for axis in channels if axis != self.channel]
        self.depths = [axis for axis in summed if axis != self.depth]

    def axis(self, name: str, extent: Index) -> Axis:
        """Its name differs from those of the stage's axes, and is the same each time."""
        return Axis(fresh_var(Names(self._names).fresh(name)), extent)

    def _suits_lanes(self, axis: Axis) -> tuple[bool, int]:
        return is_dense(self.sliding.image, axis) and _length(axis) >= _FEW_CHANNELS, _length(axis)

    def _part(self, whole: Axis, suffix: str, extent: Index) -> Index:
        if extent is ONE:
            return ZERO
        self._parts[whole].append(self.axis(f"{whole.var}_{suffix}", extent))
        return self._parts[whole][-1].var.index

    def _cut(self, slide: Slide, tile: int) -> None:
        output, tap, step, gap = slide
        (taps, chunks), apart = dense_taps(slide), abs(gap)
        point = fresh_var(self._names.fresh(f"{output.var}_point"))
        self._parts[output], self._parts[tap] = [], []
        first = self._part(output, "tile", ceil_div(output.extent, apart * tile)) * tile
        y = (first + point.index) * apart + self._part(output, "offset", as_index(apart))
        dense = self._part(tap, "chunk", chunks) * taps + point.index
        k = (dense if gap > 0 else chunks * taps - 1 - dense) * step + self._part(tap, "offset", as_index(step))
        self.as_output[output.var] = self.as_image[output.var] = y
        self.as_weights[tap.var] = k
        self.as_image[tap.var] = k - point.index * k.coefficient(point)
        # A tile that overhangs must not take in elements that no output reads: they may hold anything.
        place, reach = output.var.index * step + tap.var.index * gap, (tap.extent - 1) * gap
        least, most = (ZERO, reach) if gap > 0 else (reach, ZERO)
        is_read = non_negative(place - least), non_negative((output.extent - 1) * step + most - place)
        self.on_image = all_of([self.on_image, *is_read])
        self.on_weights = all_of([self.on_weights, within(tap.var.index, tap.extent)])
        self.domain = all_of([self.domain, less(output.var.index, output.extent)])
        own = all_of(cond for cond in conjuncts(self.on_weights) if tap.var in cond.variables)
        self.cuts.append(Cut(point, tile, taps, substitute_cond(own, {tap.var: k})))

    def tap_tests(self, cut: Cut) -> Cond:
        """The part of `cut.counted` that the phases alone decide, which can be tested outside the products' loops."""
        phases = {axis.var for axis in self.shared + self.channels + self.depths if not axis.extent.terms}
        return all_of(cond for cond in conjuncts(cut.counted) if cond.variables <= {cut.point, *phases})

    def share_of_products(self) -> float:
        """Of a tile's products, those that are not skipped for want of a first or last tap, over all phases."""
        share = 1.0
        for cut in self.cuts:
            test = self.tap_tests(cut)
            phases = [axis for axis in self.shared + self.channels + self.depths if axis.var in test.variables]
            every = list(every_point(phases))
            absent = sum(not holds(test, {**at, cut.point: tap}) for at in every for tap in (0, cut.taps - 1))
            share *= 1 - absent / max(len(every), 1) / cut.points
        return share


def _length(axis: Axis) -> int:
    return estimate(axis.extent)


def is_dense(factor: Expr, axis: Axis) -> bool:
    """Whether lanes along `axis` load `factor` from neighbouring elements."""
    read = main_read(factor)
    return read is not None and motion(read, axis.var).step is ONE


def _check(sliding: Sliding, tile: Sequence[int]) -> None:
    names = ", ".join(slide.output.var.name for slide in sliding.slides)
    if len(tile) != len(sliding.slides):
        raise ScheduleError(f"winograd takes one size for each sliding window ({names}), but got {len(tile)}")
    if not all(1 <= size <= LARGEST_TILE for size in tile) or max(tile) == 1:
        raise ScheduleError(f"winograd takes sizes from 1 to {LARGEST_TILE}, not all 1, but got {list(tile)}")
    pairs = zip(sliding.slides, tile, strict=True)
    if math.prod(growth(size, dense_taps(slide)[0]) for slide, size in pairs if size > 1) > _MOST_GROWTH:
        raise ScheduleError(f'a tile of {list(tile)} would round more than precision="fast" allows: take a smaller one')
