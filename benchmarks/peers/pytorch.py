"""PyTorch: eager calls in both memory formats, and the packed, fused operators that its compiler would use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.peers import Contender
from benchmarks.workloads import CONVOLUTIONS, LEAKY_SLOPE, Data, Row, agrees, from_torch, torch_function, torch_tensors


def _packed_convolution(row: Row, x: Any, w: Any, bias: Any) -> Callable[[], Any]:
    pad, extra, stride, dilation = ([n, n] for n in (row.pad, row.output_padding, row.stride, row.dilation))
    fused = row.activation or "none", [LEAKY_SLOPE] * (row.activation == "leaky_relu"), ""
    onednn = torch.ops.mkldnn
    if row.op == "conv2d":
        pack, convolve = onednn._reorder_convolution_weight, onednn._convolution_pointwise
        window = [pad, stride, dilation, row.groups]
    else:
        pack, convolve = onednn._reorder_convolution_transpose_weight, onednn._convolution_transpose_pointwise
        window = [pad, extra, stride, dilation, row.groups]
    return functools.partial(convolve.default, x, pack(w, *window, list(x.shape)), bias, *window, *fused)


def _patches_by_views(row: Row, x: Any) -> Callable[[], Any]:
    span, out = row.dilation * (row.kernel - 1) + 1, torch.empty(row.out_shape)

    def run() -> Any:
        windows = torch.nn.functional.pad(x, [row.pad] * 4).unfold(2, span, row.stride).unfold(3, span, row.stride)
        return out.copy_(windows[..., :: row.dilation, :: row.dilation])

    return run


def _variants(row: Row, data: Data) -> Iterator[tuple[str, Callable[[], Any]]]:
    for layout in row.layouts:
        tensors = torch_tensors(data, layout)
        yield layout, functools.partial(torch_function(row), *tensors)
    if row.op in CONVOLUTIONS and torch.backends.mkldnn.is_available():
        yield "NHWC packed", _packed_convolution(row, *tensors)
    if row.op == "matmul" and torch.backends.mkl.is_available():
        x, w = tensors[0], tensors[1].T.contiguous()
        packed = torch.ops.mkl._mkl_reorder_linear_weight(w, len(x))
        yield "packed", functools.partial(torch.ops.mkl._mkl_linear.default, x, packed, w, None, len(x))
    if row.op == "images2neibs":
        yield "views", _patches_by_views(row, *tensors)


def contenders(row: Row, data: Data, threads: int) -> Iterator[Contender]:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    for variant, run in _variants(row, data):
        yield Contender("PyTorch", variant, run, lambda want, run=run: agrees(from_torch(row, run()), want))
