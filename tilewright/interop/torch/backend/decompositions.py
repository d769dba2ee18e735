"""Operators that have no rule, as graphs of simpler ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.nn import functional

from tilewright.dsl.errors import Error


def _heads(q: Any, k: Any, v: Any, heads: int, weight: Any, bias: Any, mask: Any) -> tuple[Any, Any]:
    """The joined results of all heads, and their weights."""
    if mask is not None:
        raise Error("its mask differs in meaning between devices")
    parts = zip((q, k, v), weight.chunk(3), bias.chunk(3), strict=True)
    q, k, v = (torch.unflatten(functional.linear(*part), -1, (heads, -1)).transpose(1, 2) for part in parts)
    weights = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
    return (weights @ v).transpose(1, 2).flatten(2), weights


def _multi_head_attention(
    q: Any,
    k: Any,
    v: Any,
    features: int,
    heads: int,
    in_weight: Any,
    in_bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: Any = None,
) -> Any:
    joined, weights = _heads(q, k, v, heads, in_weight, in_bias, mask)
    return functional.linear(joined, out_weight, out_bias), weights.mean(1) if average else weights


def _encoder_layer(x: Any, features: int, heads: int, *settings: Any) -> Any:
    attention, (use_gelu, norm_first, eps), norms, dense = settings[:4], settings[4:7], settings[7:11], settings[11:15]

    def attend(x: Any) -> Any:
        return _multi_head_attention(x, x, x, features, heads, *attention, *settings[15:16])[0]

    def feed_forward(x: Any) -> Any:
        hidden = functional.linear(x, *dense[:2])
        approximate = "tanh" if x.is_cuda else "none"  # as the fused layer has it
        return functional.linear(
            functional.gelu(hidden, approximate=approximate) if use_gelu else hidden.relu(), *dense[2:]
        )

    for step, (weight, bias) in (attend, norms[:2]), (feed_forward, norms[2:]):
        norm = functools.partial(functional.layer_norm, normalized_shape=[features], weight=weight, bias=bias, eps=eps)
        x = x + step(norm(x)) if norm_first else norm(x + step(x))
    return x


# What nn.MultiheadAttention and nn.TransformerEncoderLayer become for inference. PyTorch decomposes neither.
_OWN: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._native_multi_head_attention.default: _multi_head_attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
_pytorchs = functools.cache(torch.export.default_decompositions)


def decomposed(node: Node) -> Graph:
    """Its inputs are `node.all_input_nodes`."""
    target: Any = node.target
    if target not in _OWN and target not in _pytorchs():
        raise Error("no rule covers it")
    function = _OWN.get(target) or _pytorchs()[target]

    def call(*values: Any) -> Any:
        args, kwargs = map_arg(
            (node.args, node.kwargs), dict(zip(node.all_input_nodes, values, strict=True)).__getitem__
        )
        result = function(*args, **kwargs)
        if result is NotImplemented:
            raise Error("no rule covers it")
        return tuple(result) if isinstance(result, tuple) else result  # a named one would be a node

    try:
        with torch.no_grad():
            module = make_fx(call, tracing_mode="symbolic")(*[each.meta["val"] for each in node.all_input_nodes])
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"PyTorch cannot decompose it: {error}") from None
    graph: Graph = module.graph
    graph.eliminate_dead_code()
    return graph
