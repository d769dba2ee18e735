"""Rules for operators that reduce along axes: totals, products of matrices, normalisations and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tilewright as tw
from tilewright import ops
from tilewright.dsl.dtypes import BOOL, INT64, float_limits, is_float
from tilewright.dsl.handles import Tensor
from tilewright.interop.torch.backend.pointwise import add
from tilewright.interop.torch.backend.table import Expected, Rule, converted, only_if, rule, widened
from tilewright.ops._attributes import surely
from tilewright.ops._channels import batch_norm, in_groups, scaled_and_shifted
from tilewright.ops._reductions import reduced


def _axes(x: Tensor, dim: Any) -> list[int]:
    """No axes stand for all of them."""
    listed = [dim] if isinstance(dim, int) else dim
    return sorted(d % x.ndim for d in listed) if listed and x.ndim else list(range(x.ndim))


def _count(x: Tensor, axes: Sequence[int]) -> Any:
    return math.prod(x.shape[d] for d in axes)


@rule("sum")
def sum_(out: Expected, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return widened(converted(x, out.dtype)).sum(_axes(x, dim), keepdims=keepdim)


@rule("mean")
def mean(out: Expected, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return widened(converted(x, out.dtype)).mean(_axes(x, dim), keepdims=keepdim)


@rule("prod")
def prod(out: Expected, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return reduced(tw.prod, widened(converted(x, out.dtype)), _axes(x, dim)).reshape(out.shape)


@rule("cumsum")
def cumsum(out: Expected, x: Tensor, dim: int, *, dtype: Any = None) -> Any:
    return ops.cumsum(converted(x, out.dtype), axis=dim) if x.ndim else x


@rule("amax", "max.default")
def amax(out: Any, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    return x.max(_axes(x, dim), keepdims=keepdim)


@rule("amin", "min.default")
def amin(out: Any, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    return x.min(_axes(x, dim), keepdims=keepdim)


@rule("any")
def any_(out: Expected, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    return converted(x, BOOL) if dim == [] else amax(out, converted(x, BOOL), dim, keepdim)


def _position(find: Any) -> Rule:
    def apply(out: Expected, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        only_if(x.ndim, "the tensor has no axes")
        return reduced(find, x, _axes(x, dim), dtype=INT64).reshape(out.shape)

    return apply


argmax, argmin = rule("argmax")(_position(tw.argmax)), rule("argmin")(_position(tw.argmin))
rule("max.dim")(lambda out, *args: (amax(out[0], *args), argmax(out[1], *args)))
rule("min.dim")(lambda out, *args: (amin(out[0], *args), argmin(out[1], *args)))


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Any, Any]:
    """The mean and the biased variance, with the axes kept."""
    centre = x.mean(axes, keepdims=True)
    return centre, ((x - centre) ** 2).mean(axes, keepdims=True)


@rule("var.correction")
def var(out: Expected, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    count, spread = _count(x, _axes(x, dim)), _moments(widened(x), _axes(x, dim))[1]
    return (spread * count / tw.maximum(count - (1 if correction is None else correction), 0)).reshape(out.shape)


@rule("linalg_vector_norm")
def norm(out: Expected, x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    only_if(ord in (1, 2), f"the norm has order {ord}")
    wide = widened(converted(x, out.dtype))
    total = (abs(wide) if ord == 1 else wide**2).sum(_axes(x, dim), keepdims=keepdim)
    return total if ord == 1 else tw.sqrt(total)


rule("_softmax")(lambda out, x, dim, half_to_float: ops.softmax(converted(x, out.dtype), axis=dim))
rule("_log_softmax")(lambda out, x, dim, half_to_float: ops.log_softmax(converted(x, out.dtype), axis=dim))
rule("mm.default", "bmm.default", "mv", "dot")(lambda out, a, b: ops.matmul(a, b))


@rule("addmm.default", "baddbmm.default")
def addmm(out: Expected, start: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    only_if(is_float(out.dtype), "the matrices hold integers")
    product = ops.matmul(widened(a), widened(b))
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else add(out, product, start, beta)


@rule("native_layer_norm")
def layer_norm(out: Any, x: Tensor, shape: Sequence[Any], weight: Any, bias: Any, eps: float) -> Any:
    centre, spread = _moments(widened(x), range(x.ndim - len(shape), x.ndim))
    return ops.layer_norm(x, weight, bias, axis=-len(shape), eps=eps), centre, tw.rsqrt(spread + eps)


@rule("_fused_rms_norm")
def rms_norm(out: Any, x: Tensor, shape: Sequence[Any], weight: Any, eps: float | None) -> Any:
    squares = (widened(x) ** 2).mean(range(-len(shape), 0), keepdims=True)
    eps = float(float_limits(squares.dtype).eps) if eps is None else eps
    return ops.rms_norm(x, weight, axis=-len(shape), eps=eps), tw.rsqrt(squares + eps)


@rule("native_group_norm")
def group_norm(out: Any, x: Tensor, weight: Any, bias: Any, n: Any, c: Any, area: Any, groups: int, eps: float) -> Any:
    grouped = in_groups(widened(x), groups)
    centre, spread = _moments(grouped, range(2, grouped.ndim))
    y = scaled_and_shifted(ops.layer_norm(grouped, axis=2, eps=eps).reshape(x.shape), weight, bias)
    return y, centre.reshape(out[1].shape), tw.rsqrt(spread + eps).reshape(out[2].shape)


@rule("_native_batch_norm_legit_no_training")
def stored_batch_norm(out: Any, x: Tensor, weight: Any, bias: Any, means: Any, spreads: Any, _: Any, eps: float) -> Any:
    y = batch_norm(widened(x), means, spreads, weight, bias, eps)
    if surely(out[1].shape[0] == 0):  # on the CPU, PyTorch saves nothing for the backward pass
        return y, means[:0], means[:0]
    return y, means, tw.rsqrt(widened(spreads) + eps)


@rule("_native_batch_norm_legit_functional")
def updating_batch_norm(
    out: Any, x: Tensor, weight: Any, bias: Any, means: Any, spreads: Any, training: bool, momentum: float, eps: float
) -> Any:
    if not training:
        return *stored_batch_norm(out, x, weight, bias, means, spreads, momentum, eps), means, spreads
    wide, axes = widened(x), [0, *range(2, x.ndim)]
    centre, spread = (each.reshape(-1) for each in _moments(wide, axes))
    results = batch_norm(wide, centre, spread, weight, bias, eps), centre, tw.rsqrt(spread + eps)
    if means is None:
        return results
    unbiased = spread * _count(x, axes) / (_count(x, axes) - 1)
    updates = (means, centre), (spreads, unbiased)
    return *results, *[widened(old) * (1 - momentum) + new * momentum for old, new in updates]


@rule("_native_batch_norm_legit.no_stats")
def unstored_batch_norm(out: Any, x: Tensor, weight: Any, bias: Any, *settings: Any) -> Any:
    return updating_batch_norm(out, x, weight, bias, None, None, *settings)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    out: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Any = None,
    scale: float | None = None,
) -> Any:
    """The other results serve PyTorch's own backward kernel, so in training the forward one stays with it too."""
    only_if(dropout_p == 0, "it drops out")
    return ops.attention(q, k, v, attn_mask, causal=is_causal, scale=scale), *[None] * (len(out) - 1)


@rule("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def biased_attention(
    out: Any, q: Tensor, k: Tensor, v: Tensor, bias: Any, _: bool, *settings: Any, scale: float | None = None
) -> Any:
    return attention(out, q, k, v, *settings[:2], attn_mask=bias, scale=scale)


@rule("_scaled_dot_product_flash_attention")
def flash_attention(out: Any, q: Tensor, k: Tensor, v: Tensor, *settings: Any, scale: float | None = None) -> Any:
    is_causal = any(settings[1:2])
    only_if(not is_causal or surely(q.shape[-2] == k.shape[-2]), "its causal mask ends in the other corner")
    return attention(out, q, k, v, *settings[:2], scale=scale)
