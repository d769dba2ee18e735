"""Ops that move the elements of tensors of any rank."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import tilewright as tw
from tilewright.dsl.dtypes import is_float, promote, value_range
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.dsl.index import Index
from tilewright.dsl.scalars import Scalar
from tilewright.dsl.spec import quantisation_of
from tilewright.ops._attributes import Size, axis_number, is_sequence, one_of, settled, size, surely, whole
from tilewright.ops._layouts import Formula, alike, need_tensor
from tilewright.ops._numbers import like, zero_of


def _one_scale(name: str, given: Any) -> Tensor:
    if need_tensor(name, given).axis is not None:
        raise Error(f"{name} has a scale per channel, which this op cannot keep: pass it through ops.dequantize")
    return need_tensor(name, given)


def _moved(x: Tensor, shape: Any, formula: Formula) -> Tensor:
    """A tensor with the axis names and the scale of `x`."""
    return like(x, alike(x, shape, formula))


@tw.op
def concat(*x: Tensor, axis: int = 0) -> Tensor:
    """Join tensors along `axis`."""
    parts = [
        _one_scale(f"x{d}", part)
        for d, part in enumerate(x[0] if len(x) == 1 and isinstance(x[0], list | tuple) else x)
    ]
    if not parts:
        raise Error("give at least one tensor")
    first = parts[0]
    along = axis_number("axis", axis, first.ndim)
    for part in parts[1:]:
        message = f"shapes {first.shape} and {part.shape} may differ only along axis={axis}"
        tw.require(part.ndim == first.ndim, message)
        tw.require(quantisation_of(part) == quantisation_of(first), "the tensors differ in scale or zero point")
        for d in set(range(first.ndim)) - {along}:
            tw.require(part.shape[d] == first.shape[d], message)
    dtype = functools.reduce(promote, [part.dtype for part in parts])
    starts = list(itertools.accumulate((part.shape[along] for part in parts), initial=0))

    def among(low: int, high: int, at: tuple[Any, ...]) -> Any:
        if high - low == 1:
            return parts[low][(*at[:along], at[along] - starts[low], *at[along + 1 :])].astype(dtype)
        middle = (low + high) // 2
        return tw.where(at[along] < starts[middle], among(low, middle, at), among(middle, high, at))

    shape = (*first.shape[:along], starts[-1], *first.shape[along + 1 :])
    return _moved(first, shape, lambda *at: among(0, len(parts), at))


def _pad_width(given: Any) -> Size:
    return settled(given) if isinstance(given, Scalar) and isinstance(given.node, Index) else whole("padding", given)


def _pad_widths(padding: Any, rank: int) -> list[tuple[Size, Size]]:
    per_axis = list(padding) if is_sequence(padding) else [padding] * rank
    pairs = [tuple(each) if is_sequence(each) else (each, each) for each in per_axis]
    if len(pairs) != rank or any(len(each) != 2 for each in pairs):
        raise Error(
            f"padding is one number, or a number or (before, after) for each of the {rank} axes, not {padding!r}"
        )
    return [(_pad_width(before), _pad_width(after)) for before, after in pairs]


def _source(mode: str, cell: Any, extent: Size, width: tuple[Size, Size]) -> Any:
    widest = settled(tw.maximum(*width))
    if surely(widest <= 0):
        return cell
    tw.require(extent >= 1, f"mode={mode!r} cannot pad an empty axis")
    if mode == "wrap":
        cell = cell % extent
    elif mode == "reflect":
        tw.require(extent > widest, f"mode='reflect' needs padding less than the size of the axis, {extent}")
        cell = extent - 1 - abs(extent - 1 - abs(cell))
    return tw.clip(cell, 0, extent - 1)


@tw.op
def pad(x: Tensor, *, padding: Any, mode: str = "constant", value: Any = None) -> Tensor:
    """Add a border, or crop one where `padding` is negative. `value` is a stored value, by default that of 0."""
    widths = _pad_widths(padding, _one_scale("x", x).ndim)
    how = one_of("mode", mode, ("constant", "edge", "reflect", "wrap"))
    shape = [extent + sum(width) for extent, width in zip(x.shape, widths, strict=True)]
    for extent in shape:
        tw.require(extent >= 0, f"padding={padding} crops more than x of shape {x.shape} has")
    least, greatest = value_range(x.dtype)
    if value is not None and (
        isinstance(value, str) or not is_float(x.dtype) and not (least <= value <= greatest and value % 1 == 0)
    ):
        raise Error(f"value={value!r} is not a {x.dtype}")

    def element(*at: Any) -> Any:
        cells = [cell - before for cell, (before, _) in zip(at, widths, strict=True)]
        if how == "constant":
            return x.get(cells, zero_of(x) if value is None else x.dtype.type(value))
        return x[[_source(how, *each) for each in zip(cells, x.shape, widths, strict=True)]]

    return _moved(x, shape, element)


@tw.op
def transpose(x: Tensor, *, axes: Any = None) -> Tensor:
    """Axis `d` of the result is axis `axes[d]` of `x`. By default the order is reversed."""
    rank = need_tensor("x", x).ndim
    given = range(rank)[::-1] if axes is None else axes if is_sequence(axes) else (axes,)
    order = [axis_number("axes", axis, rank) for axis in given]
    if sorted(order) != list(range(rank)):
        raise Error(f"axes={axes} must name each of the {rank} axes once")
    result = tw.compute([x.shape[d] for d in order], lambda *at: x[[at[order.index(d)] for d in range(rank)]])
    return result.quantised(x.scale, x.zero_point, axis=None if x.axis is None else order.index(x.axis))


def _without_common(old: list[Size], new: list[Size]) -> tuple[list[Size], list[Size]]:
    """Both lists without the symbolic sizes that they share, which cancel in a quotient."""
    old, kept = list(old), []
    for extent in new:
        twin = next((d for d, other in enumerate(old) if not isinstance(extent, int) and surely(other == extent)), None)
        kept.append(extent) if twin is None else old.pop(twin)
    return old, kept


def _runs(old: tuple[Size, ...], new: list[Size]) -> list[tuple[int, int]]:
    """The pairs of axes at which both shapes have covered the same number of elements."""
    cuts = [(0, 0)]
    for i, j in itertools.product(range(1, len(old)), range(1, len(new))):
        start_old, start_new = cuts[-1]
        if i > start_old and j > start_new and surely(math.prod(old[start_old:i]) == math.prod(new[start_new:j])):
            cuts.append((i, j))
    return [*cuts, (len(old), len(new))]


@tw.op
def reshape(x: Tensor, *, shape: Any) -> Tensor:
    """The same elements in row-major order, in another shape. One size may be -1, for whatever is left."""
    given = list(shape) if is_sequence(shape) else [shape]
    free = [d for d, extent in enumerate(given) if not isinstance(extent, str) and surely(extent == -1)]
    new = [size("shape", extent, 0) for d, extent in enumerate(given) if d not in free[:1]]
    message = f"x of shape {_one_scale('x', x).shape} cannot take shape={tuple(given)}"
    have, want = map(math.prod, _without_common(list(x.shape), new))
    tw.require((want >= 1) & (have % tw.maximum(want, 1) == 0) if free else have == want, message)
    if free:
        new.insert(free[0], have // want)

    def element(*at: Any) -> Any:
        source = []
        for (i, j), (i_end, j_end) in itertools.pairwise(_runs(x.shape, new)):
            flat = sum(at[d] * math.prod(new[d + 1 : j_end]) for d in range(j, j_end))
            for d in range(i, i_end):
                cell = flat // math.prod(x.shape[d + 1 : i_end])
                provable = all(isinstance(extent, int) for extent in (*x.shape[i:i_end], *new[j:j_end]))
                alone = i_end - i == j_end - j == 1 and surely(x.shape[i] == new[j])
                source.append(cell if d == i and (provable or alone) else cell % x.shape[d])
        return x.get(source, zero_of(x))

    empty = any(surely(extent == 0) for extent in x.shape)
    return like(x, tw.compute(new, (lambda *at: zero_of(x)) if empty else element))
