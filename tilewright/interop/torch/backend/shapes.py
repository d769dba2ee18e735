"""Rules for operators that move elements without changing them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import tilewright as tw
from tilewright import ops
from tilewright.dsl.dtypes import is_integer
from tilewright.dsl.handles import Tensor
from tilewright.interop.torch.backend.table import Expected, converted, is_empty, only_if, rule
from tilewright.ops._attributes import surely
from tilewright.ops._layouts import swapped
from tilewright.ops._taking import element_named, from_either_end, take


def _along(x: Tensor, dim: int, part: Any) -> Any:
    return x[(*[slice(None)] * (dim % x.ndim), part, ...)]


def _broadcast_read(x: Tensor, at: Sequence[Any]) -> Any:
    return x[tuple(0 if surely(size == 1) else i for i, size in zip(at[len(at) - x.ndim :], x.shape, strict=True))]


@rule("alias", "detach")
def alias(out: Expected, x: Tensor) -> Any:
    return x


@rule("view.default", "_unsafe_view", "squeeze", "unsqueeze")
def view(out: Expected, x: Tensor, *_: Any) -> Any:
    return x.reshape(out.shape)


@rule("permute")
def permute(out: Expected, x: Tensor, dims: Sequence[int]) -> Any:
    return x.transpose(dims) if x.ndim else x


@rule("transpose.int", "t")
def transpose(out: Expected, x: Tensor, first: int = 0, second: int = -1) -> Any:
    if x.ndim < 2:
        return x
    return x.transpose(swapped(range(x.ndim), {first % x.ndim: second, second % x.ndim: first}))


@rule("expand")
def expand(out: Expected, x: Tensor, *_: Any, implicit: bool = False) -> Any:
    for own, wanted in zip(x.shape[::-1], out.shape[::-1], strict=False):
        tw.require(surely(own == 1) or own == wanted, "the tensor does not broadcast")
    return tw.compute(out.shape, lambda *at: _broadcast_read(x, at))


@rule("slice.Tensor")
def slice_(out: Expected, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return _along(x, dim, slice(start, end, step))


@rule("select.int")
def select(out: Expected, x: Tensor, dim: int, index: Any) -> Any:
    return _along(x, dim, index)


@rule("split_with_sizes")
def split(out: Any, x: Tensor, sizes: Sequence[Any], dim: int = 0) -> Any:
    return [_along(x, dim, slice(*ends)) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


@rule("slice_scatter")
def slice_scatter(
    out: Expected, x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    dim, first = dim % x.ndim, 0 if start is None else start
    first = tw.maximum(tw.where(first < 0, first + x.shape[dim], first), 0)

    def element(*at: Any) -> Any:
        place, between = divmod(at[dim] - first, step)
        inside = (place >= 0) & (place < part.shape[dim]) & (between == 0)
        return tw.where(inside, part.get(swapped(at, {dim: place}), 0).astype(x.dtype), x[at])

    return tw.compute(x.shape, element)


@rule("select_scatter")
def select_scatter(out: Expected, x: Tensor, part: Tensor, dim: int, index: Any) -> Any:
    return slice_scatter(out, x, part.reshape(swapped(x.shape, {dim % x.ndim: 1})), dim, index)


@rule("cat")
def cat(out: Expected, parts: Sequence[Tensor], dim: int = 0) -> Any:
    return ops.concat(*[converted(part, out.dtype) for part in parts if not is_empty(part)], axis=dim)


@rule("flip")
def flip(out: Expected, x: Tensor, dims: Sequence[int]) -> Any:
    return x[(*[slice(None, None, -1 if d in dims or d - x.ndim in dims else 1) for d in range(x.ndim)], ...)]


@rule("repeat")
def repeat(out: Expected, x: Tensor, _: Any) -> Any:
    new = len(out.shape) - x.ndim
    return tw.compute(out.shape, lambda *at: x[tuple(i % size for i, size in zip(at[new:], x.shape, strict=True))])


def _padded(x: Tensor, widths: Sequence[Any], **how: Any) -> Any:
    """PyTorch lists both sides of the last axis first."""
    pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * (x.ndim - len(widths) // 2)]
    return ops.pad(x, padding=pairs[::-1], **how)


rule("constant_pad_nd")(lambda out, x, widths, value=0: _padded(x, widths, value=converted(value, x.dtype).item()))
for _rank in 1, 2, 3:
    rule(f"reflection_pad{_rank}d")(lambda out, x, widths: _padded(x, widths, mode="reflect"))
    rule(f"replication_pad{_rank}d")(lambda out, x, widths: _padded(x, widths, mode="edge"))


@rule("embedding")
def embedding(out: Expected, table: Tensor, indices: Tensor, *_for_the_gradient: Any) -> Any:
    return take(table, indices, 0)


@rule("index_select")
def index_select(out: Expected, x: Tensor, dim: int, index: Tensor) -> Any:
    return take(x, index.reshape(-1), dim)


@rule("gather")
def gather(out: Expected, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    position = element_named(x, index, dim)
    return tw.compute(out.shape, lambda *at: x[position(*at)])


def _indexed(x: Tensor, indices: Sequence[Tensor | None], at: Sequence[Any]) -> list[Any]:
    """The position that NumPy's advanced indexing reads. Its axes come first, unless the indexed ones are adjacent."""
    given = {d: index for d, index in enumerate(indices) if index is not None}
    only_if(all(is_integer(index.dtype) and index.dtype.itemsize > 1 for index in given.values()), "a mask indexes")
    first = min(given) if max(given) - min(given) < len(given) else 0
    last = first + max(index.ndim for index in given.values())
    plain = iter([*at[:first], *at[last:]])

    def loaded(d: int) -> Any:
        return from_either_end(_broadcast_read(given[d], at[first:last]), x.shape[d])

    return [loaded(d) if d in given else next(plain) for d in range(x.ndim)]


@rule("index.Tensor")
def index(out: Expected, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return tw.compute(out.shape, lambda *at: x[_indexed(x, indices, at)])


@rule("_unsafe_index.Tensor")
def unchecked_index(out: Expected, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """PyTorch's own indices, as in `interpolate`. A check would make each call wait for the card."""
    return tw.compute(out.shape, lambda *at: x.get(_indexed(x, indices, at), 0))
