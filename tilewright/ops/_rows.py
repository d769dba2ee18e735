"""Ops that reduce along rows: matrix products and normalisations."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.dsl.dtypes import is_float, promote, working_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.ops._attributes import axis_number, real, surely
from tilewright.ops._layouts import Formula, with_axes
from tilewright.ops._numbers import float_result, unquantised
from tilewright.ops._reductions import Peak


@tw.op
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product, with NumPy's rules for vectors and batches. Narrow integers give int32."""
    message = f"cannot multiply a of shape {unquantised('a', a).shape} by b of shape {unquantised('b', b).shape}"
    tw.require(a.ndim > 0 and b.ndim > 0, message)
    depth = a.shape[-1]
    tw.require(depth == b.shape[-min(b.ndim, 2)], f"{message}: the inner sizes differ")
    rank = max(a.ndim, b.ndim, 2) - 2
    batch = []
    for left, right in zip(*[((1,) * rank + x.shape[:-2])[len(x.shape[:-2]) :] for x in (a, b)], strict=True):
        tw.require(surely(left == 1) or surely(right == 1) or left == right, f"{message}: the batch sizes differ")
        batch.append(right if surely(left == 1) else left)
    axes = {f"b{d}" if rank > 1 else "b": size for d, size in enumerate(batch)}
    axes.update({"i": a.shape[-2]} if a.ndim > 1 else {}, **({"j": b.shape[-1]} if b.ndim > 1 else {}))
    result = promote(a.dtype, b.dtype)
    dtype = working_dtype(result)

    def element(*position: Any) -> Any:
        def read(x: Tensor, *last: Any) -> Any:
            outer = zip(position[rank - len(x.shape[:-2]) : rank], x.shape[:-2], strict=True)
            return x[(*[0 if surely(size == 1) else at for at, size in outer], *last)].astype(dtype)

        row, column = position[rank : rank + (a.ndim > 1)], position[rank + (a.ndim > 1) :]
        total = tw.sum(lambda k: read(a, *row, k) * read(b, k, *column), over=depth)
        return total.astype(result) if is_float(result) else total

    return tw.compute(tuple(axes.values()), with_axes(list(axes), element))


@tw.op
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    """Exponentials that add up to 1 along `axis`."""
    along = axis_number("axis", axis, unquantised("x", x).ndim)
    dtype, length = working_dtype(float_result(x)), x.shape[along]
    tw.require(length >= 1, f"axis={axis} of x is empty")
    names = [f"i{d}" for d in range(x.ndim)]

    def row_of(position: Any) -> Any:
        return (*position[:along], *position[along + 1 :])

    def per_row(name: str, reduction: Formula, source: Tensor) -> Tensor:
        def element(*row: Any) -> Any:
            return reduction(lambda r: source[(*row[:along], r, *row[along:])].astype(dtype), over=length)

        return tw.compute(row_of(x.shape), with_axes(row_of(names), element), name=name)

    peak = per_row("max", tw.max, x)
    powers = tw.compute(x.shape, lambda *at: tw.exp(x[at].astype(dtype) - peak[row_of(at)]), name="exp")
    share = per_row("share", lambda term, over: 1 / tw.sum(term, over), powers)
    return tw.compute(x.shape, lambda *at: (powers[at] * share[row_of(at)]).astype(float_result(x)))


@tw.op
def log_softmax(x: Tensor, *, axis: int = -1) -> Any:
    """The logarithm of `softmax`, accurate also where that is close to 0 or 1."""
    along = axis_number("axis", axis, unquantised("x", x).ndim)
    tw.require(x.shape[along] >= 1, f"axis={axis} of x is empty")
    return Peak(x.astype(working_dtype(float_result(x))), [along]).log_shares().astype(float_result(x))


class _Normalised:
    """The rows that a normalisation treats one by one: the axes of `x` from `first` on."""

    def __init__(self, x: Tensor, weight: Any, bias: Any, axis: int | None) -> None:
        self._weight, self._bias = weight, bias
        given = {key: unquantised(key, each) for key, each in (("weight", weight), ("bias", bias)) if each is not None}
        trailing = max([each.ndim for each in given.values()], default=1)
        self.first = axis_number("axis", -trailing if axis is None else axis, unquantised("x", x).ndim)
        self._outer, self._inner = x.shape[: self.first], x.shape[self.first :]
        self._result, self.dtype = float_result(x), working_dtype(float_result(x))
        for name, each in given.items():
            message = f"{name} has shape {each.shape}, but the normalised axes of x have {self._inner}"
            tw.require(each.ndim == len(self._inner), message)
            for own, wanted in zip(each.shape, self._inner, strict=True):
                tw.require(own == wanted, message)

    def per_row(self, name: str, term: Formula, finish: Formula = lambda mean: mean) -> Tensor:
        """`finish` of the mean of `term(position)` over each row."""

        def element(*row: Any) -> Any:
            return finish(tw.sum(lambda *r: term(row + r), self._inner) / math.prod(self._inner))

        return tw.compute(self._outer, element, name=name)

    def scaled(self, term: Formula, eps: Any) -> Tensor:
        """`term(position)` over the root of its row's mean square, times the weight, plus the bias."""
        if real("eps", eps) < 0:
            raise Error(f"eps must be at least 0, not {eps}")
        gain = self.per_row("gain", lambda at: term(at) ** 2, lambda mean: 1 / tw.sqrt(mean + float(eps)))

        def element(*at: Any) -> Any:
            value = term(at) * gain[at[: self.first]]
            if self._weight is not None:
                value = value * self._weight[at[self.first :]].astype(self.dtype)
            if self._bias is not None:
                value = value + self._bias[at[self.first :]].astype(self.dtype)
            return value.astype(self._result)

        return tw.compute(self._outer + self._inner, element)


@tw.op
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, axis: int | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalise over the axes from `axis` on (by default those of `weight`, or the last), then scale and shift."""
    rows = _Normalised(x, weight, bias, axis)
    mean = rows.per_row("mean", lambda at: x[at].astype(rows.dtype))
    return rows.scaled(lambda at: x[at].astype(rows.dtype) - mean[at[: rows.first]], eps)


@tw.op
def rms_norm(x: Tensor, weight: Tensor | None = None, *, axis: int | None = None, eps: float | None = None) -> Tensor:
    """Divide by the root mean square over the axes of `layer_norm`, then scale. `eps` defaults to the machine's."""
    rows = _Normalised(x, weight, None, axis)
    return rows.scaled(lambda at: x[at].astype(rows.dtype), np.finfo(rows.dtype).eps if eps is None else eps)
