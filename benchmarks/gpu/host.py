"""What a repeated call on small CUDA tensors costs the host."""

from __future__ import annotations

import statistics
import time
from functools import partial

import torch
from torch.nn import functional

import tilewright as tw
from benchmarks.gpu.timing import Run

_CALLS, _BATCHES = 200, 25  # so few calls never fill the stream's queue


def _batch_seconds(run: Run) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        run()
    return (time.perf_counter() - start) / _CALLS


def measure() -> dict[str, float]:
    """Seconds a call, as the median of batches that take turns."""
    x, weights, bias = (torch.randn(shape, device="cuda") for shape in ((1, 8, 16, 16), (8, 8, 3, 3), (8,)))
    relu, conv2d, tracked = tw.to_torch(tw.ops.relu), tw.to_torch(tw.ops.conv2d), x.clone().requires_grad_()
    runs: dict[str, Run] = {
        "relu, PyTorch's own": partial(torch.relu, x),
        "relu, a kernel": partial(tw.compile(tw.ops.relu, x, target="cuda"), x),
        "relu, tw.to_torch": partial(relu, x),
        "relu, tw.to_torch with autograd": partial(relu, tracked),
        "conv2d, PyTorch's own": partial(functional.conv2d, x, weights, bias),
        "conv2d, tw.to_torch": partial(conv2d, x, weights, bias),
        "conv2d, tw.to_torch with autograd": partial(conv2d, tracked, weights, bias),
    }
    batches = [[_batch_seconds(run) for run in runs.values()] for _ in range(_BATCHES)]
    return dict(zip(runs, map(statistics.median, zip(*batches, strict=True)), strict=True))
