"""Running a kernel on tensors of known shapes and strides, into new tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from tilewright.dsl.errors import Error
from tilewright.dsl.spec import spec
from tilewright.dsl.torch_tensors import host_view
from tilewright.interop.torch.layouts import Order, in_order, strides_for
from tilewright.runtime.cuda.runner import CudaRunner
from tilewright.runtime.kernel import Kernel, artifact_of, prepare

Call: TypeAlias = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class Result(NamedTuple):
    shape: tuple[Any, ...]
    dtype: torch.dtype
    order: Order = None


def _stored(tensor: torch.Tensor, order: Order) -> Any:
    return host_view(tensor) if order is None else host_view(tensor).transpose(order)


def _cuda_runner(kernel: Kernel, device: torch.device) -> CudaRunner:
    runner = prepare(kernel)
    if not isinstance(runner, CudaRunner):
        raise Error(f"{kernel.name} was compiled for {kernel.target}; for tensors on {device}, use target='cuda'")
    return runner


def plan_call(
    kernel: Kernel,
    device: torch.device,
    tensors: Sequence[torch.Tensor],
    orders: Sequence[Order],
    results: Sequence[Result],
) -> Call:
    """For tensors laid out as these are. `kernel` takes each with its axes in its order, and results likewise."""
    layouts = [(y.shape, strides_for(y.shape, y.order), y.dtype) for y in results]
    if device.type == "cuda":
        arrays: list[tuple[Any, Order]] = [*zip(tensors, orders, strict=True), *[(y, y.order) for y in results]]
        stored = [spec(in_order(x.shape, order), x.dtype) for x, order in arrays]
        launch = _cuda_runner(kernel, device).torch_call(stored, device, layouts)
        ready = [x.device == device and (order or x.is_contiguous()) for x, order in zip(tensors, orders, strict=True)]
        if all(ready):
            return launch
        return lambda xs: launch([x if ok else x.to(device).contiguous() for x, ok in zip(xs, ready, strict=True)])
    returns_tuple = artifact_of(kernel).signature.returns_tuple

    def call(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        outputs = [torch.empty_strided(shape, strides, dtype=dtype, device="cpu") for shape, strides, dtype in layouts]
        out = tuple([_stored(y, result.order) for y, result in zip(outputs, results, strict=True)])
        kernel(*map(_stored, tensors, orders), out=out if returns_tuple else out[0])
        return outputs

    return call
