"""PyTorch's tensors as NumPy sees them. PyTorch is never imported from here: if nobody has, there are no tensors."""

from __future__ import annotations

import functools
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt

from tilewright.dsl.dtypes import as_dtype

dtype_of = functools.cache(as_dtype)


def is_torch_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def data_address(tensor: Any) -> int:
    address: int = tensor.data_ptr()
    if not address and tensor.numel():
        raise ValueError(f"this {type(tensor).__name__} has no memory of its own")
    return address


def host_view(tensor: Any) -> npt.NDArray[Any]:
    """The memory of a CPU tensor, for as long as nobody resizes it. `tensor.numpy()` would forbid that for ever."""
    tensor = tensor.resolve_neg()
    dtype = dtype_of(tensor.dtype)
    if not (address := data_address(tensor)):
        return np.empty(tensor.shape, dtype)
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": tuple(tensor.shape),
        "strides": None if tensor.is_contiguous() else tuple([dtype.itemsize * step for step in tensor.stride()]),
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor)).view(dtype)


def announce_write(tensor: Any) -> None:
    """Tell autograd that a kernel writes to `tensor`. Raises ValueError if that would make a derivative wrong."""
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError("it requires grad, and autograd cannot follow a kernel; use tw.to_torch")
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError("it has a tangent, and autograd cannot follow a kernel; use tw.to_torch")
    if tensor.is_neg():
        raise ValueError("it has the negative bit set; pass its .resolve_neg()")
    torch.autograd.graph.increment_version(tensor)
