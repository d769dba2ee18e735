"""Reductions, matrix products and normalisations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tilewright as tw
from tilewright import ops
from tilewright.dsl.dtypes import FLOAT64, INT64, is_float, promote
from tilewright.dsl.handles import Tensor, elementwise
from tilewright.interop.onnx.broadcasting import broadcast, stretched
from tilewright.interop.onnx.integers import integer_product
from tilewright.interop.onnx.shapes import squeeze, transpose
from tilewright.interop.onnx.table import translates
from tilewright.ops._attributes import axis_number, axis_numbers, whole
from tilewright.ops._channels import batch_norm, in_groups, scaled_and_shifted
from tilewright.ops._division import quotient
from tilewright.ops._layouts import Formula, alike, swapped
from tilewright.ops._reductions import Peak, reduced, scaled_norm

Reduction = Callable[[Tensor, Sequence[int]], Any]  # keeps the reduced axes, with size 1


def _sum(x: Tensor, axes: Sequence[int]) -> Any:
    return reduced(tw.sum, x, axes)


def _mean(x: Tensor, axes: Sequence[int]) -> Any:
    count = math.prod(x.shape[d] for d in axes)
    wide = x.astype(INT64) if not is_float(x.dtype) and x.dtype.itemsize < 8 else x  # the sum need not fit
    return elementwise(lambda total: quotient(total, count), _sum(wide, axes))


def _real(x: Tensor) -> Any:
    return x if is_float(x.dtype) else x.astype(FLOAT64)


def _norm(x: Tensor, axes: Sequence[int], p: int) -> Any:
    if whole("p", p, 1) == 1:
        return _sum(abs(x), axes)
    unit, norm = scaled_norm(_real(x), axes, p)
    return norm * unit


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": _sum,
    "Mean": _mean,
    "Max": lambda x, axes: reduced(tw.max, x, axes),
    "Min": lambda x, axes: reduced(tw.min, x, axes),
    "Prod": lambda x, axes: reduced(tw.prod, x, axes),
    "SumSquare": lambda x, axes: _sum(x * x, axes),
    "L1": lambda x, axes: _sum(abs(x), axes),
    "L2": lambda x, axes: _norm(x, axes, 2),
    "LogSum": lambda x, axes: tw.log(_sum(_real(x), axes)),
    "LogSumExp": lambda x, axes: Peak(_real(x), axes).log_sum() if axes else x,
}


def _reducing(reduction: Reduction) -> Formula:
    def translation(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        along = sorted(axis_numbers(axes or (() if noop_with_empty_axes else range(x.ndim)), x.ndim))
        result = reduction(x, along).astype(x.dtype)
        return result if keepdims else squeeze(result, along)

    return translation


def _locating(reduction: Formula) -> Formula:
    def translation(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        d = axis_number("axis", axis, x.ndim)

        def counted(position: Any) -> Any:
            return x.shape[d] - 1 - position if select_last_index else position

        def element(*at: Any) -> Any:
            return counted(reduction(lambda r: x[swapped(at, {d: counted(r)})], x.shape[d]).astype(INT64))

        result = alike(x, swapped(x.shape, {d: 1}), element)
        return result if keepdims else squeeze(result, [d])

    return translation


for _name, _reduction in _REDUCTIONS.items():
    translates(f"Reduce{_name}", known=("axes",), widens=True)(_reducing(_reduction))
translates("ArgMax")(_locating(tw.argmax))
translates("ArgMin")(_locating(tw.argmin))
translates("GlobalAveragePool", widens=True)(lambda x: _mean(x, range(2, x.ndim)))
translates("Einsum", widens=True)(lambda *operands, equation: tw.einsum(equation, *operands))
translates("GlobalMaxPool")(lambda x: reduced(tw.max, x, range(2, x.ndim)))


translates("GlobalLpPool", widens=True)(lambda x, *, p=2: _norm(x, range(2, x.ndim), p))


@translates("LpNormalization", widens=True)
def _lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Any:
    unit, norm = scaled_norm(x, axis_numbers([axis], x.ndim), whole("p", p, 1))
    return elementwise(lambda v, u, n: tw.where(n == 0, 0, v / u / n), x, unit, norm)


def _softmax_axes(x: Tensor, axis: int | None, opset: int) -> range:
    """Before opset 13, a row is all the axes from `axis` on."""
    first = axis_number("axis", (-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
    return range(first, first + 1 if opset >= 13 else x.ndim)


@translates("Softmax")
def _softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Any:
    first, *others = _softmax_axes(x, axis, opset)
    if not others:
        return ops.softmax(x, axis=first)
    rows = ops.reshape(x, shape=(*x.shape[:first], math.prod(x.shape[first:])))
    return ops.reshape(ops.softmax(rows), shape=x.shape)


@translates("LogSoftmax", widens=True)
def _log_softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Any:
    return Peak(x, _softmax_axes(x, axis, opset)).log_shares()


@translates("MatMul")
def _matmul(a: Tensor, b: Tensor) -> Any:
    def product(a: Tensor, b: Tensor) -> Any:
        return ops.matmul(*broadcast([a, b], kept=2))

    channels = b.ndim - 1 if b.ndim > 1 else None
    real = integer_product(product, a, b, a.shape[-1], (channels, -1)) if a.ndim else None
    return product(a, b) if real is None else real


@translates("Gemm", widens=True)
def _gemm(
    a: Tensor, b: Tensor, c: Any = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Any:
    tw.require(b.ndim == 2, f"B must be a matrix, but has shape {b.shape}")
    if transA and a.ndim > 1:
        a = transpose(a, perm=[*range(a.ndim - 2), -1, -2])

    def scaled(x: Tensor, factor: float) -> Any:
        if factor == 1:
            return x
        if not is_float(x.dtype) and factor % 1 == 0:
            return x * int(factor) if factor >= 0 else -(x * int(-factor))
        return _real(x) * factor

    product = scaled(_matmul(a, transpose(b) if transB else b), alpha)
    return product if c is None or beta == 0 else product + scaled(stretched(c, product.shape), beta)


@translates("BatchNormalization", only={"training_mode": (0,)}, widens=True)
def _batch_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5,
    momentum: float = 0.9, training_mode: int = 0,
) -> Any:  # fmt: skip
    x = x.astype(functools.reduce(promote, [each.dtype for each in (x, scale, bias, mean, variance)]))
    return batch_norm(x, mean, variance, scale, bias, epsilon)


@translates("InstanceNormalization", widens=True)
def _instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return scaled_and_shifted(ops.layer_norm(x, axis=2, eps=epsilon), scale, bias)


@translates("GroupNormalization", widens=True)
def _group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5, num_groups: int, stash_type: int = 1, opset: int
) -> Tensor:
    grouped = in_groups(x, num_groups)
    if opset < 21:  # which has one scale for each group
        return ops.reshape(_instance_normalization(grouped, scale, bias, epsilon=epsilon), shape=x.shape)  # type: ignore[no-any-return]
    normal = ops.reshape(ops.layer_norm(grouped, axis=2, eps=epsilon), shape=x.shape)
    return scaled_and_shifted(normal, scale, bias)


@translates("LayerNormalization", only={"stash_type": (1,)}, widens=True, results=3)
def _layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Any:
    scaled = ops.layer_norm(x, axis=axis, eps=epsilon) * stretched(scale, x.shape)
    result = scaled if bias is None else scaled + stretched(bias, x.shape)
    if outputs == 1:
        return result
    axes = range(axis % x.ndim, x.ndim)
    mean = _mean(x, axes)
    return result, mean.astype("float32"), (1 / tw.sqrt(_mean((x - mean) ** 2, axes) + epsilon)).astype("float32")


@translates("RMSNormalization", only={"stash_type": (1,)}, widens=True)
def _rms_normalization(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Any:
    return ops.rms_norm(x, axis=axis, eps=epsilon) * stretched(scale, x.shape)


@translates("LRN", widens=True)
def _local_response_normalization(
    x: Tensor, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int
) -> Tensor:
    def element(n: Any, c: Any, *at: Any) -> Any:
        squares = tw.sum(lambda k: x.get((n, c + k - (size - 1) // 2, *at)) ** 2, size)
        return x[(n, c, *at)] / (bias + alpha / size * squares) ** beta

    return alike(x, x.shape, element)
