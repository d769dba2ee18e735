"""Resize, one axis at a time."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import tilewright as tw
from tilewright.dsl.dtypes import FLOAT32, FLOAT64, is_float, working_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.interop.onnx.table import translates
from tilewright.ops._attributes import Size, axis_numbers, simple_fraction, surely
from tilewright.ops._resampling import LINES, ROUNDINGS, Filter, Stretch, cropped, resampled, to_size


def _fraction(value: float) -> Fraction:
    return simple_fraction(abs(value)) * (1 if value > 0 else -1) if value else Fraction(0)


def _stretches(old: list[Size], scales: Any, sizes: Any, policy: str, spans: list[Fraction]) -> list[Stretch]:
    if bool(scales) == bool(sizes):
        raise Error("it needs either scales or sizes")
    if scales:
        if not all(0 < scale < math.inf for scale in scales):
            raise Error(f"scales must be positive and finite, not {scales}")
        ratios = [(n, _fraction(scale), span) for n, scale, span in zip(old, scales, spans, strict=True)]
        return [Stretch(n, n * (r * s).numerator // (r * s).denominator, *r.as_integer_ratio()) for n, r, s in ratios]
    if policy == "stretch":
        return [to_size(size, result) for size, result in zip(old, sizes, strict=True)]
    if not all(isinstance(size, int) for size in [*old, *sizes]):
        raise Error("keep_aspect_ratio_policy needs fixed sizes")
    up, down = (min if policy == "not_larger" else max)(map(Fraction, sizes, old)).as_integer_ratio()
    return [Stretch(size, (2 * size * up + down) // (2 * down), up, down) for size in old]


@translates(
    "Resize",
    known=("roi", "scales", "sizes"),
    only={
        "mode": ("nearest", "linear", "cubic"),
        "nearest_mode": ROUNDINGS,
        "coordinate_transformation_mode": (*LINES, "tf_crop_and_resize"),
        "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    },
)
def _resize(
    x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None, *, antialias: int = 0, axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel", cubic_coeff_a: float = -0.75, exclude_outside: int = 0,
    extrapolation_value: float = 0.0, keep_aspect_ratio_policy: str = "stretch", mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor", opset: int,
) -> Any:  # fmt: skip
    if opset < 11:  # what Upsample and the first Resize meant, which onnx's converter does not spell out
        coordinate_transformation_mode = "asymmetric"
    along, crops = axis_numbers(axes or range(x.ndim), x.ndim), coordinate_transformation_mode == "tf_crop_and_resize"
    ends = list(map(_fraction, roi if crops and roi else [0] * len(along) + [1] * len(along)))
    regions = list(zip(ends[: len(along)], ends[len(along) :], strict=True))
    spans = [high - low for low, high in regions]
    stretches = _stretches([x.shape[d] for d in along], scales, sizes, keep_aspect_ratio_policy, spans)
    blended = working_dtype(x.dtype) if is_float(x.dtype) else FLOAT32 if x.dtype.itemsize < 4 else FLOAT64
    result = x if mode == "nearest" else x.astype(blended)
    for d, stretch, region in sorted(zip(along, stretches, regions, strict=True), key=lambda each: -each[0]):
        if not (surely(stretch.up == stretch.down) and region == (Fraction(0), Fraction(1))):
            line = cropped(stretch, *region) if crops else LINES[coordinate_transformation_mode](stretch)
            rounding = nearest_mode if opset >= 11 else "ceil" if surely(stretch.up < stretch.down) else "floor"
            how = Filter(mode, rounding, cubic_coeff_a, antialias, exclude_outside)
            result = resampled(result, d, stretch, line, how, extrapolation_value if crops else None)
    return (result if result.dtype == x.dtype or is_float(x.dtype) else tw.rint(result)).astype(x.dtype)
