"""Scaled dot-product attention, in steps that importers can also take one by one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tilewright as tw
from tilewright.dsl.dtypes import BOOL, is_float, working_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.dsl.scalars import as_scalar
from tilewright.ops._attributes import Size, flag, real, surely
from tilewright.ops._layouts import Formula, with_axes
from tilewright.ops._numbers import unquantised


def _broadcast_read(x: Tensor, at: Sequence[Any]) -> Any:
    return x[[0 if surely(size == 1) else i for i, size in zip(at[len(at) - x.ndim :], x.shape, strict=True)]]


class Attention:
    """A position in the scores is (*batch, i, j), for query i and key j. The last axis of the batch is the head."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        self._q, self._k, self._v = q, k, v
        for name, x in ("q", q), ("k", k), ("v", v):
            if unquantised(name, x).ndim < 2:
                raise Error(f"{name} has shape {x.shape}, but needs the axes (..., heads, length, features)")
            if not is_float(x.dtype) or x.dtype != q.dtype:
                raise Error(f"q, k and v must hold floats of one dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
        message = f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}"
        tw.require(q.shape[-1] == k.shape[-1], f"{message}, but q and k need equally many features")
        tw.require(k.shape[-2] == v.shape[-2], f"{message}, but k and v need the same length")
        self.dtype, self._batch = working_dtype(q.dtype), self._common_batch(message)
        self.shape = (*self._batch, q.shape[-2], k.shape[-2])
        rank = len(self._batch)
        self._names = [*(["b"] if rank == 2 else [f"b{d}" for d in range(rank - 1)]), "h"][:rank]

    def _common_batch(self, message: str) -> list[Size]:
        tensors, batch = (self._q, self._k, self._v), []
        for d in range(-max(x.ndim for x in tensors), -2):
            sizes = [x.shape[d] for x in tensors if x.ndim >= -d and not surely(x.shape[d] == 1)] or [1]
            grouped = d == -3 and self._q.ndim > 2 and not surely(self._q.shape[d] == 1)
            for size in sizes[1:]:
                if grouped and not surely(size == sizes[0]):
                    divides = (size >= 1) & (sizes[0] >= size) & (sizes[0] % tw.maximum(size, 1) == 0)
                    tw.require(divides, f"{message}, but the heads of k and v must divide those of q")
                else:
                    tw.require(size == sizes[0], f"{message}, whose batch sizes differ")
            batch.append(sizes[0])
        return batch

    def _read(self, x: Tensor, batch: Sequence[Any], *last: Any) -> Any:
        if x.ndim > 2 and not surely(x.shape[-3] == self._batch[-1]):  # neighbouring heads of q share one of x
            head = batch[-1] // (self._batch[-1] // x.shape[-3])
            fixed = isinstance(self._batch[-1] + x.shape[-3], int)
            batch = [*batch[:-1], head if fixed else tw.clip(head, 0, x.shape[-3] - 1)]
        return _broadcast_read(x, [*batch, *last]).astype(self.dtype)

    def stage(self, name: str, formula: Formula) -> Tensor:
        """`formula(*batch, i, j)`."""
        return tw.compute(self.shape, with_axes([*self._names, "i", "j"], formula), name=name)

    def scores(self, scale: Any) -> Tensor:
        features = self._q.shape[-1]
        if scale is not None:
            factor = real("scale", scale)
        elif isinstance(features, int):
            factor = 1 / math.sqrt(max(features, 1))
        else:
            factor = 1 / tw.sqrt(as_scalar(tw.maximum(features, 1)).astype(self.dtype))

        def score(*at: Any) -> Any:
            *batch, i, j = at
            products = tw.sum(lambda e: self._read(self._q, batch, i, e) * self._read(self._k, batch, j, e), features)
            return products * factor

        return self.stage("scores", score)

    def masked(self, scores: Tensor, mask: Tensor | None, visible: Formula | None) -> Tensor:
        """Minus infinity where a bool `mask` or `visible(*position)` is false. A mask of floats is added."""
        if mask is None and visible is None:
            return scores
        if mask is not None:
            if unquantised("mask", mask).dtype != BOOL and not is_float(mask.dtype):
                raise Error(f"mask must be bool, true for the keys that count, or floats to add, not {mask.dtype}")
            message = f"mask has shape {mask.shape}, which does not broadcast to that of the scores, {self.shape}"
            tw.require(mask.ndim <= len(self.shape), message)
            for own, wanted in zip(mask.shape[::-1], self.shape[::-1], strict=False):
                tw.require(surely(own == 1) or own == wanted, message)

        def element(*at: Any) -> Any:
            score = scores[at]
            if mask is not None and mask.dtype == BOOL:
                score = tw.where(_broadcast_read(mask, at), score, -math.inf)
            elif mask is not None:
                score = score + _broadcast_read(mask, at).astype(self.dtype)
            return score if visible is None else tw.where(visible(*at), score, -math.inf)

        return self.stage("masked", element)

    def _per_query(self, name: str, reduction: Formula, x: Tensor, finish: Formula) -> Tensor:
        def element(*row: Any) -> Any:
            return finish(reduction(lambda j: x[*row, j], self.shape[-1], where=lambda j: True))

        return tw.compute(self.shape[:-1], with_axes([*self._names, "i"], element), name=name)

    def weights(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The softmax of `scores`, as exponentials and a factor for each query: 0 for one that sees no key."""
        peak = self._per_query("max", tw.max, scores, lambda top: tw.where(top == -math.inf, 0, top))
        powers = self.stage("exp", lambda *at: tw.exp(scores[at] - peak[at[:-1]]))
        return powers, self._per_query("share", tw.sum, powers, lambda total: tw.where(total == 0, 0, 1 / total))

    def blend(self, powers: Tensor, share: Tensor) -> Tensor:
        def element(*at: Any) -> Any:
            *batch, i, e = at

            def term(j: Any) -> Any:  # weights in the dtype of v, as tensor cores need them
                return powers[*batch, i, j].astype(self._v.dtype).astype(self.dtype) * self._read(self._v, batch, j, e)

            total = tw.sum(term, self.shape[-1])
            return (total * share[at[:-1]]).astype(self._q.dtype)

        return tw.compute((*self.shape[:-1], self._v.shape[-1]), with_axes([*self._names, "i", "e"], element))


@tw.op
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, causal: bool = False, scale: float | None = None
) -> Tensor:
    """`softmax(q @ k.T * scale + mask) @ v` over the last two axes. `k` and `v` may have fewer heads than `q`."""
    steps = Attention(q, k, v)
    visible = (lambda *at: at[-1] <= at[-2]) if flag("causal", causal) else None
    return steps.blend(*steps.weights(steps.masked(steps.scores(scale), mask, visible)))
