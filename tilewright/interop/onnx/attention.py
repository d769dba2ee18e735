"""Attention and rotary embeddings."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import tilewright as tw
from tilewright import ops
from tilewright.dsl.dtypes import BOOL
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.interop.onnx.broadcasting import stretched
from tilewright.interop.onnx.table import translates
from tilewright.ops._attention import Attention
from tilewright.ops._attributes import proved, surely, whole
from tilewright.ops._layouts import alike


def _split_heads(x: Tensor, name: str, heads: Any) -> Any:
    """(batch, heads, length, features), from that or from (batch, length, heads * features)."""
    if x.ndim == 4:
        return x
    batch, length, width = x.shape
    tw.require(width % whole(name, heads, 1) == 0, f"{name}={heads} does not divide the {width} features")
    return ops.transpose(ops.reshape(x, shape=(batch, length, heads, width // heads)), axes=(0, 2, 1, 3))


def _joined_heads(x: Tensor) -> Any:
    batch, heads, length, features = x.shape
    return ops.reshape(ops.transpose(x, axes=(0, 2, 1, 3)), shape=(batch, length, heads * features))


def _whole_mask(mask: Tensor, shape: Any, opset: int) -> Tensor:
    """From opset 24 on, a mask that is shorter than the keys hides the rest."""
    keys = shape[-1]
    if opset >= 24 and mask.ndim and not proved(mask.shape[-1] == keys):
        tw.require(mask.shape[-1] <= keys, f"the mask has shape {mask.shape}, but there are {keys} keys")
        short, hidden = mask, False if mask.dtype == BOOL else -math.inf
        mask = alike(short, (*short.shape[:-1], keys), lambda *at: short.get(at, hidden))
    return stretched(mask, shape)


@translates("Attention", only={"qk_matmul_output_mode": range(4)}, widens=True, results=4)
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, past_k: Any = None, past_v: Any = None, lengths: Any = None, *,
    is_causal: int = 0, kv_num_heads: int | None = None, left_window_size: int = -1, q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0, right_window_size: int = -1, scale: float | None = None, softcap: float = 0.0,
    softmax_precision: int | None = None, opset: int,
) -> Any:  # fmt: skip
    """The softmax is taken in float32 or wider, whatever `softmax_precision` allows."""
    if (past_k is None) != (past_v is None) or past_k is not None and lengths is not None:
        raise Error("past_key and past_value go together, and not with nonpad_kv_seqlen")
    queries = _split_heads(q, "q_num_heads", q_num_heads)
    keys, values = (_split_heads(each, "kv_num_heads", kv_num_heads) for each in (k, v))
    if past_k is not None:
        keys, values = ops.concat(past_k, keys, axis=2), ops.concat(past_v, values, axis=2)
    if lengths is not None:
        tw.require(lengths.ndim == 1 and lengths.shape[0] == q.shape[0], "nonpad_kv_seqlen needs a length per sample")

    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        """The queries are the last of the keys."""
        own = i + (past_k.shape[2] if past_k is not None else 0 if lengths is None else lengths[b] - queries.shape[2])
        conditions = [True if lengths is None else j < lengths[b]]
        if is_causal or right_window_size >= 0:
            conditions.append(j <= own + (0 if is_causal else right_window_size))
        if left_window_size >= 0:
            conditions.append(j >= own - left_window_size)
        return functools.reduce(operator.and_, conditions)

    steps = Attention(queries, keys, values)
    scores = steps.scores(scale)
    capped = steps.stage("capped", lambda *at: tw.tanh(scores[at] / softcap) * softcap) if softcap > 0 else scores
    limited = is_causal or lengths is not None or max(left_window_size, right_window_size) >= 0
    masked = steps.masked(
        capped, None if mask is None else _whole_mask(mask, steps.shape, opset), visible if limited else None
    )
    powers, share = steps.weights(masked)
    y = steps.blend(powers, share)
    shown = scores, capped, masked, steps.stage("weights", lambda *at: powers[at] * share[at[:-1]])
    return y if q.ndim == 4 else _joined_heads(y), keys, values, shown[qk_matmul_output_mode]


@translates("RotaryEmbedding", widens=True)
def _rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Any = None, *, interleaved: int = 0, num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Any:  # fmt: skip
    heads = _split_heads(x, "num_heads", num_heads)
    batch, _, length, features = heads.shape
    turned = rotary_embedding_dim or features
    half = turned // 2
    tw.require((turned == 2 * half) & (turned <= features), f"{turned} of {features} features cannot turn in pairs")
    for cache in cos, sin:
        tw.require(cache.shape[-1] == half, f"a cache of shape {cache.shape} does not have {half} angles")

    def per_token(table: Tensor, b: Any, t: Any, *rest: Any) -> Any:
        for own, wanted in zip(table.shape, (batch, length), strict=False):
            tw.require(surely(own == 1) or own == wanted, f"shape {table.shape} does not fit {length} tokens")
        return table[*[0 if surely(own == 1) else i for i, own in zip((b, t), table.shape, strict=False)], *rest]

    def element(b: Any, h: Any, t: Any, e: Any) -> Any:
        first, pair = (e % 2 == 0, e // 2) if interleaved else (e < half, e % half)
        gap = 1 if interleaved else half
        partner = tw.where(first, -heads.get((b, h, t, e + gap)), heads.get((b, h, t, e - gap)))
        c, s = (
            per_token(cache, b, t, pair) if positions is None else cache[per_token(positions, b, t), pair]
            for cache in (cos, sin)
        )
        return tw.where(e < turned, heads[b, h, t, e] * c + partner * s, heads[b, h, t, e])

    y = tw.compute(heads.shape, element)
    return y if x.ndim == 4 else _joined_heads(y)
