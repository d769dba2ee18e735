"""Rules for convolution and pooling, and their gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tilewright as tw
from tilewright import ops
from tilewright.dsl.dtypes import is_float
from tilewright.dsl.handles import Tensor
from tilewright.interop.torch.backend.table import Expected, Rule, only_if, rule, widened
from tilewright.ops._attributes import surely


def _per_axis(values: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(values) * (rank if len(values) == 1 else 1)


def _gradient(function: Callable[[Tensor], Tensor], x: Tensor, dy: Tensor) -> Any:
    return tw.grad(tw.op(function))(x, dy)[0]


def _convolved(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    rank = w.ndim - 2
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    if transposed:
        window["output_padding"] = output_padding
    op = getattr(ops, f"deconv{rank}d" if transposed else f"conv{rank}d")
    return op(x, w, bias, groups=groups, **{name: _per_axis(values, rank) for name, values in window.items()})


rule("convolution")(lambda out, *args: _convolved(*args))


@rule("convolution_backward")
def convolution_backward(out: Any, dy: Tensor, x: Tensor, w: Tensor, _: Any, *rest: Any) -> Any:
    settings = rest[:-1]  # the last says which gradients are needed, and the others are never computed
    return *tw.grad(tw.op(lambda x, w: _convolved(x, w, None, *settings)))(x, w, dy), dy.sum([0, *range(2, dy.ndim)])


def _window(rank: int, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> dict[str, Any]:
    window = {"kernel": kernel, "stride": stride or kernel, "padding": padding}
    return {name: _per_axis(values, rank) for name, values in window.items()}


def _max_pool(
    rank: int, x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil: bool = False
) -> Any:
    window = _window(rank, kernel, stride, padding)
    pool = getattr(ops, f"max_pool{rank}d")
    return pool(x, dilation=_per_axis(dilation, rank), ceil_mode=ceil, return_indices=True, **window)


def _avg_pool(
    rank: int,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    only_if(divisor is None and is_float(x.dtype), "it has a divisor of its own, or averages integers")
    pool = getattr(ops, f"avg_pool{rank}d")
    return pool(x, ceil_mode=ceil, count_include_pad=count_padding, **_window(rank, kernel, stride, padding))


def _adaptive_avg_pool(rank: int, x: Tensor, counts: Sequence[Any]) -> Any:
    plane = x.shape[-rank:]
    is_even = all(surely(size % count == 0) for size, count in zip(plane, counts, strict=True))
    only_if(is_even, "its windows may differ in size")
    return _avg_pool(rank, x, [size // count for size, count in zip(plane, counts, strict=True)])


def _forward(pool: Callable[..., Any]) -> Rule:
    return lambda out, x, *settings: pool(x, *settings)


def _backward(pool: Callable[..., Any]) -> Rule:
    return lambda out, dy, x, *settings: _gradient(lambda x: pool(x, *settings), widened(x), widened(dy))


for _rank in 2, 3:
    rule(f"max_pool{_rank}d_with_indices")(_forward(functools.partial(_max_pool, _rank)))
    rule(f"avg_pool{_rank}d")(_forward(functools.partial(_avg_pool, _rank)))
    rule(f"avg_pool{_rank}d_backward")(_backward(functools.partial(_avg_pool, _rank)))
    rule(f"_adaptive_avg_pool{_rank}d")(_forward(functools.partial(_adaptive_avg_pool, _rank)))


@rule("_adaptive_avg_pool2d_backward")
def adaptive_avg_pool_backward(out: Expected, dy: Tensor, x: Tensor) -> Any:
    return _gradient(lambda x: _adaptive_avg_pool(2, x, dy.shape[-2:]), widened(x), widened(dy))


@rule("max_pool2d_with_indices_backward")
def max_pool_backward(
    out: Expected, dy: Tensor, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool, at: Tensor
) -> Any:
    window = _window(2, kernel, stride, padding)
    return ops.max_pool2d_backward(
        dy, at, input_size=x.shape, dilation=_per_axis(dilation, 2), ceil_mode=ceil, **window
    )


@rule("grid_sampler_2d")
def grid_sample(out: Expected, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    only_if(mode != 1, "rounding could pick another nearest cell")
    how = {"mode": "bicubic" if mode else "bilinear", "padding_mode": ("zeros", "border", "reflection")[padding]}
    return ops.grid_sample(x, grid, align_corners=align_corners, **how)
