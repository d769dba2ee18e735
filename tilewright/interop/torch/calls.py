"""Running a kernel on tensors of known shapes and strides, into new tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from tilewright.dsl.errors import Error
from tilewright.dsl.spec import spec
from tilewright.dsl.torch_tensors import host_view
from tilewright.interop.torch.layouts import Order, in_order, is_dense_in, strides_for
from tilewright.runtime.cuda.runner import CudaRunner
from tilewright.runtime.kernel import Kernel, artifact_of, prepare

Call: TypeAlias = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class Result(NamedTuple):
    shape: tuple[Any, ...]
    dtype: torch.dtype
    order: Order = None
    strides: tuple[int, ...] | None = None  # by default those that make it dense in that order


def _stored(tensor: torch.Tensor, order: Order) -> Any:
    return host_view(tensor) if order is None else host_view(tensor).transpose(order)


def _cuda_runner(kernel: Kernel, device: torch.device) -> CudaRunner:
    runner = prepare(kernel)
    if not isinstance(runner, CudaRunner):
        raise Error(f"{kernel.name} was compiled for {kernel.target}; for tensors on {device}, use target='cuda'")
    return runner


def _copied(tensor: torch.Tensor, strides: Sequence[int], device: torch.device) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device).copy_(tensor)


def _on_card(launch: Call, device: torch.device, tensors: Sequence[torch.Tensor], orders: Sequence[Order]) -> Call:
    """`launch` takes only tensors that are on the card, and dense in their orders."""
    copies = {
        position: strides_for(x.shape, order)
        for position, (x, order) in enumerate(zip(tensors, orders, strict=True))
        if x.device != device or not is_dense_in(x.shape, x.stride(), order)
    }
    if not copies:
        return launch
    return lambda xs: launch([_copied(x, copies[n], device) if n in copies else x for n, x in enumerate(xs)])


def plan_call(
    kernel: Kernel,
    device: torch.device,
    tensors: Sequence[torch.Tensor],
    orders: Sequence[Order],
    results: Sequence[Result],
    sizes: Mapping[str, int] | None = None,
) -> Call:
    """For tensors laid out as these are. `kernel` takes each with its axes in its order, and results likewise."""
    layouts = [(y.shape, y.strides or strides_for(y.shape, y.order), y.dtype) for y in results]
    wanted = [strides for _, strides, _ in layouts]
    if not all(is_dense_in(y.shape, strides, y.order) for y, strides in zip(results, wanted, strict=True)):
        dense = plan_call(kernel, device, tensors, orders, [y._replace(strides=None) for y in results], sizes)
        return lambda xs: [_copied(y, strides, device) for y, strides in zip(dense(xs), wanted, strict=True)]
    if device.type == "cuda":
        arrays: list[tuple[Any, Order]] = [*zip(tensors, orders, strict=True), *[(y, y.order) for y in results]]
        stored = [spec(in_order(x.shape, order), x.dtype) for x, order in arrays]
        launch = _cuda_runner(kernel, device).torch_call(stored, tuple((sizes or {}).items()), device, layouts)
        return _on_card(launch, device, tensors, orders)
    returns_tuple = artifact_of(kernel).signature.returns_tuple

    def call(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        outputs = [torch.empty_strided(shape, strides, dtype=dtype, device="cpu") for shape, strides, dtype in layouts]
        out = tuple([_stored(y, result.order) for y, result in zip(outputs, results, strict=True)])
        kernel(*map(_stored, tensors, orders), out=out if returns_tuple else out[0], sizes=sizes or None)
        return outputs

    return call
