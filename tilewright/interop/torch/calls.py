"""Running a kernel on tensors of known shapes and strides, into new tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from tilewright.dsl.torch_tensors import host_view
from tilewright.interop.torch.layouts import Order, strides_for
from tilewright.runtime.kernel import Kernel, artifact_of

Call: TypeAlias = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class Result(NamedTuple):
    shape: tuple[Any, ...]
    dtype: torch.dtype
    order: Order = None


def _stored(tensor: torch.Tensor, order: Order) -> Any:
    return host_view(tensor) if order is None else host_view(tensor).transpose(order)


def plan_call(
    kernel: Kernel, tensors: Sequence[torch.Tensor], orders: Sequence[Order], results: Sequence[Result]
) -> Call:
    """For tensors laid out as these are. `kernel` takes each with its axes in its order, and results likewise."""
    layouts = [(y.shape, strides_for(y.shape, y.order), y.dtype) for y in results]
    returns_tuple = artifact_of(kernel).signature.returns_tuple

    def call(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        outputs = [torch.empty_strided(shape, strides, dtype=dtype, device="cpu") for shape, strides, dtype in layouts]
        out = tuple([_stored(y, result.order) for y, result in zip(outputs, results, strict=True)])
        kernel(*map(_stored, tensors, orders), out=out if returns_tuple else out[0])
        return outputs

    return call
