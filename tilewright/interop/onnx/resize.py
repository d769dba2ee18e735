"""Resize, one axis at a time. Source positions are exact fractions, so no rounding error picks a neighbour."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.dsl.dtypes import FLOAT32, is_float, working_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.dsl.spec import as_extent
from tilewright.interop.onnx.known import simplest
from tilewright.interop.onnx.shapes import alike, axes_of, swapped
from tilewright.interop.onnx.table import translates
from tilewright.ops._attributes import Size, simple_fraction, surely


class _Line(NamedTuple):
    """Cell `y` of the result lies at `(y * step + start) / unit` in the source."""

    step: Size
    start: Size
    unit: Size


class _Stretch(NamedTuple):
    """`size` cells become `result`, at a scale of `up / down`."""

    size: Size
    result: Size
    up: Size
    down: Size


def _cropped(s: _Stretch, low: Fraction, high: Fraction) -> _Line:
    unit, last = math.lcm(low.denominator, high.denominator), s.size - 1
    first, end, steps = int(low * unit) * last, int(high * unit) * last, simplest(tw.maximum(s.result - 1, 1))
    return _Line(2 * (end - first), simplest(tw.where(s.result > 1, 2 * first * steps, first + end)), 2 * unit * steps)


_LINES: dict[str, Callable[[_Stretch], _Line]] = {
    "asymmetric": lambda s: _Line(s.down, 0, s.up),
    "half_pixel": lambda s: _Line(2 * s.down, s.down - s.up, 2 * s.up),
    "pytorch_half_pixel": lambda s: _Line(2 * s.down, simplest(tw.where(s.result > 1, s.down - s.up, 0)), 2 * s.up),
    "half_pixel_symmetric": lambda s: _Line(2 * s.down, (s.size - 1) * s.up - (s.result - 1) * s.down, 2 * s.up),
    "tf_half_pixel_for_nn": lambda s: _Line(2 * s.down, s.down, 2 * s.up),
    "align_corners": lambda s: _Line(s.size - 1, 0, simplest(tw.maximum(s.result - 1, 1))),
}
_ROUNDINGS: dict[str, Callable[[Any, Size], Any]] = {
    "floor": lambda top, unit: top // unit,
    "ceil": lambda top, unit: (top + unit - 1) // unit,
    "round_prefer_floor": lambda top, unit: (2 * top + unit - 1) // (2 * unit),
    "round_prefer_ceil": lambda top, unit: (2 * top + unit) // (2 * unit),
}


def _fraction(value: float) -> Fraction:
    return simple_fraction(abs(value)) * (1 if value > 0 else -1) if value else Fraction(0)


def _to_size(size: Size, result: Size) -> _Stretch:
    """In lowest terms, so that 2 * H from H is known to be a doubling."""
    old, new = as_extent(size), as_extent(result)
    down, up = (extent.terms[0][1] if extent.terms else extent.offset for extent in (old, new))
    if down > 0 and up > 0 and old * up is new * down:
        return _Stretch(size, result, *Fraction(up, down).as_integer_ratio())
    return _Stretch(size, result, result, size)


def _stretches(old: list[Size], scales: Any, sizes: Any, policy: str, spans: list[Fraction]) -> list[_Stretch]:
    if bool(scales) == bool(sizes):
        raise Error("it needs either scales or sizes")
    if scales:
        if not all(0 < scale < math.inf for scale in scales):
            raise Error(f"scales must be positive and finite, not {scales}")
        ratios = [(n, _fraction(scale), span) for n, scale, span in zip(old, scales, spans, strict=True)]
        return [_Stretch(n, n * (r * s).numerator // (r * s).denominator, *r.as_integer_ratio()) for n, r, s in ratios]
    if policy == "stretch":
        return [_to_size(size, result) for size, result in zip(old, sizes, strict=True)]
    if not all(isinstance(size, int) for size in [*old, *sizes]):
        raise Error("keep_aspect_ratio_policy needs fixed sizes")
    up, down = (min if policy == "not_larger" else max)(map(Fraction, sizes, old)).as_integer_ratio()
    return [_Stretch(size, (2 * size * up + down) // (2 * down), up, down) for size in old]


def _cubic(distance: Any, a: float) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return tw.where(
        distance <= 1, near, tw.where(distance < 2, (((distance - 5) * distance + 8) * distance - 4) * a, 0)
    )


class _Filter(NamedTuple):
    mode: str
    rounding: str
    coefficient: float
    antialias: int
    exclude_outside: int

    def sample(self, read: Callable[[Any], Any], stretch: _Stretch, top: Any, unit: Size, dtype: Any) -> Any:
        """The value at `top / unit`."""
        if self.mode == "nearest":
            return read(_ROUNDINGS[self.rounding](top, unit))
        if self.antialias and not isinstance(stretch.up + stretch.down, int):
            raise Error("antialias needs a fixed scale")
        squeeze = min(stretch.up / stretch.down, 1) if self.antialias else 1
        reach = math.ceil((1 if self.mode == "linear" else 2) / squeeze)
        cell, past = divmod(top, unit)

        def weight(tap: Any) -> Any:
            distance = tw.where(tap > 0, tap * unit - past, past - tap * unit).astype(dtype) / unit
            distance = distance if squeeze == 1 else distance * squeeze
            linear = 1 - distance if squeeze == 1 else tw.maximum(1 - distance, 0)
            value = linear if self.mode == "linear" else _cubic(distance, self.coefficient)
            return (
                tw.where((cell + tap >= 0) & (cell + tap < stretch.size), value, 0) if self.exclude_outside else value
            )

        def total(term: Callable[[Any], Any]) -> Any:
            if reach > 2:
                return tw.sum(lambda k: term(k + 1 - reach), over=2 * reach)
            return sum(map(term, range(2 - reach, reach + 1)), term(1 - reach))

        blend = total(lambda tap: read(cell + tap) * weight(tap))
        return blend / total(weight) if squeeze < 1 or self.exclude_outside else blend


def _along(x: Tensor, d: int, stretch: _Stretch, line: _Line, how: _Filter, outside: float | None) -> Tensor:
    tw.require(stretch.size >= 1, f"axis {d} of the input is empty")

    def element(*at: Any) -> Any:
        def read(cell: Any) -> Any:
            return x[swapped(at, {d: tw.clip(cell, 0, stretch.size - 1)})]

        top = at[d] * line.step + line.start
        value = how.sample(read, stretch, top, line.unit, x.dtype)
        if outside is None:
            return value
        return tw.where((top >= 0) & (top <= (stretch.size - 1) * line.unit), value, x.dtype.type(outside))

    return alike(x, swapped(x.shape, {d: stretch.result}), element)


@translates(
    "Resize",
    known=("roi", "scales", "sizes"),
    only={
        "mode": ("nearest", "linear", "cubic"),
        "nearest_mode": _ROUNDINGS,
        "coordinate_transformation_mode": (*_LINES, "tf_crop_and_resize"),
        "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    },
)
def _resize(
    x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None, *, antialias: int = 0, axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel", cubic_coeff_a: float = -0.75, exclude_outside: int = 0,
    extrapolation_value: float = 0.0, keep_aspect_ratio_policy: str = "stretch", mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Any:  # fmt: skip
    along, crops = axes_of(axes or range(x.ndim), x.ndim), coordinate_transformation_mode == "tf_crop_and_resize"
    ends = list(map(_fraction, roi if crops and roi else [0] * len(along) + [1] * len(along)))
    regions = list(zip(ends[: len(along)], ends[len(along) :], strict=True))
    spans = [high - low for low, high in regions]
    stretches = _stretches([x.shape[d] for d in along], scales, sizes, keep_aspect_ratio_policy, spans)
    how = _Filter(mode, nearest_mode, cubic_coeff_a, antialias, exclude_outside)
    result = x if mode == "nearest" else x.astype(working_dtype(x.dtype) if is_float(x.dtype) else FLOAT32)
    for d, stretch, region in sorted(zip(along, stretches, regions, strict=True), key=lambda each: -each[0]):
        if not (surely(stretch.up == stretch.down) and region == (Fraction(0), Fraction(1))):
            line = _cropped(stretch, *region) if crops else _LINES[coordinate_transformation_mode](stretch)
            result = _along(result, d, stretch, line, how, extrapolation_value if crops else None)
    return (result if result.dtype == x.dtype or is_float(x.dtype) else tw.rint(result)).astype(x.dtype)
