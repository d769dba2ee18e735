"""Where the cells of a resized axis lie in their source, as exact fractions, so that no rounding picks a neighbour."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.dsl.spec import as_extent
from tilewright.ops._attributes import Size, settled, simplest
from tilewright.ops._layouts import alike, swapped


class Line(NamedTuple):
    """Cell `y` of the result lies at `(y * step + start) / unit` in the source."""

    step: Size
    start: Size
    unit: Size

    def top(self, y: Any) -> Any:
        return y * self.step + self.start


class Stretch(NamedTuple):
    """`size` cells become `result`, at a scale of `up / down`."""

    size: Size
    result: Size
    up: Size
    down: Size

    def clamp(self, cell: Any) -> Any:
        return tw.clip(cell, 0, self.size - 1)


def cropped(s: Stretch, low: Fraction, high: Fraction) -> Line:
    unit, last = math.lcm(low.denominator, high.denominator), s.size - 1
    first, end, steps = int(low * unit) * last, int(high * unit) * last, simplest(tw.maximum(s.result - 1, 1))
    return Line(2 * (end - first), simplest(tw.where(s.result > 1, 2 * first * steps, first + end)), 2 * unit * steps)


LINES: dict[str, Callable[[Stretch], Line]] = {
    "asymmetric": lambda s: Line(s.down, 0, s.up),
    "half_pixel": lambda s: Line(2 * s.down, s.down - s.up, 2 * s.up),
    "pytorch_half_pixel": lambda s: Line(2 * s.down, simplest(tw.where(s.result > 1, s.down - s.up, 0)), 2 * s.up),
    "half_pixel_symmetric": lambda s: Line(2 * s.down, (s.size - 1) * s.up - (s.result - 1) * s.down, 2 * s.up),
    "tf_half_pixel_for_nn": lambda s: Line(2 * s.down, s.down, 2 * s.up),
    "align_corners": lambda s: Line(s.size - 1, 0, settled(tw.maximum(s.result - 1, 1))),
}
ROUNDINGS: dict[str, Callable[[Any, Size], Any]] = {
    "floor": lambda top, unit: top // unit,
    "ceil": lambda top, unit: (top + unit - 1) // unit,
    "round_prefer_floor": lambda top, unit: (2 * top + unit - 1) // (2 * unit),
    "round_prefer_ceil": lambda top, unit: (2 * top + unit) // (2 * unit),
}


def to_size(size: Size, result: Size) -> Stretch:
    """In lowest terms, so that 2 * H from H is known to be a doubling."""
    old, new = as_extent(size), as_extent(result)
    down, up = (extent.terms[0][1] if extent.terms else extent.offset for extent in (old, new))
    if down > 0 and up > 0 and old * up is new * down:
        return Stretch(size, result, *Fraction(up, down).as_integer_ratio())
    return Stretch(size, result, result, size)


def cubic(distance: Any, a: float) -> Any:
    """Keys's weight for a cell at `distance`."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return tw.where(
        distance <= 1, near, tw.where(distance < 2, (((distance - 5) * distance + 8) * distance - 4) * a, 0)
    )


class Filter(NamedTuple):
    mode: str
    rounding: str
    coefficient: float
    antialias: int
    exclude_outside: int

    def sample(self, read: Callable[[Any], Any], stretch: Stretch, top: Any, unit: Size, dtype: Any) -> Any:
        """The value at `top / unit`."""
        if self.mode == "nearest":
            return read(ROUNDINGS[self.rounding](top, unit))
        if self.antialias and not isinstance(stretch.up + stretch.down, int):
            raise Error("antialias needs a fixed scale")
        squeeze = min(stretch.up / stretch.down, 1) if self.antialias else 1
        reach = math.ceil((1 if self.mode == "linear" else 2) / squeeze)
        cell, past = divmod(top, unit)

        def weight(tap: Any) -> Any:
            distance = tw.where(tap > 0, tap * unit - past, past - tap * unit).astype(dtype) / unit
            distance = distance if squeeze == 1 else distance * squeeze
            linear = 1 - distance if squeeze == 1 else tw.maximum(1 - distance, 0)
            value = linear if self.mode == "linear" else cubic(distance, self.coefficient)
            return (
                tw.where((cell + tap >= 0) & (cell + tap < stretch.size), value, 0) if self.exclude_outside else value
            )

        def total(term: Callable[[Any], Any]) -> Any:
            if reach > 2:
                return tw.sum(lambda k: term(k + 1 - reach), over=2 * reach)
            return sum(map(term, range(2 - reach, reach + 1)), term(1 - reach))

        blend = total(lambda tap: read(cell + tap) * weight(tap))
        return blend / total(weight) if squeeze < 1 or self.exclude_outside else blend


def resampled(x: Tensor, d: int, stretch: Stretch, line: Line, how: Filter, outside: float | None) -> Tensor:
    """`x` resized along axis `d`. Positions beyond its ends give `outside`, or by default the nearest cell."""
    line = line._replace(unit=simplest(line.unit))
    tw.require(stretch.size >= 1, f"axis {d} of the input is empty")

    def element(*at: Any) -> Any:
        def read(cell: Any) -> Any:
            return x[swapped(at, {d: stretch.clamp(cell)})]

        top = line.top(at[d])
        value = how.sample(read, stretch, top, line.unit, x.dtype)
        if outside is None:
            return value
        return tw.where((top >= 0) & (top <= (stretch.size - 1) * line.unit), value, x.dtype.type(outside))

    return alike(x, swapped(x.shape, {d: stretch.result}), element)
