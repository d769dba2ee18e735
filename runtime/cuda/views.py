"""Where an array lies on a card, as DLPack or `__cuda_array_interface__` tells it."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tilewright.dsl.dlpack import opened
from tilewright.dsl.dtypes import DType, as_dtype
from tilewright.dsl.errors import Error
from tilewright.runtime.cuda.driver import DEFAULT_STREAM, checked, driver
from tilewright.runtime.memory import HostArray

DLPACK_CUDA = 2
PROTOCOL_DEFAULT_STREAM = 1  # both protocols forbid 0, and the driver takes either
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY, _COPIED = 1, 2


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(max(1, extent) for extent in shape[axis + 1 :]) for axis in range(len(shape)))


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    dtype: DType
    card: int | None  # None if it is empty and does not say
    stream: int | None  # where its library queues its work, if that is known
    writable: bool
    owner: object

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def footprint(self) -> HostArray:
        """A NumPy array with its layout, to reason about overlap. Its elements must not be touched."""
        layout = {"shape": self.shape, "strides": self.strides, "typestr": f"u{self.dtype.itemsize}", "version": 3}
        data = self.address or 1, False  # NumPy takes no null pointer
        return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": data}, owner=self.owner))


def stream_of(interface: dict[str, Any]) -> int | None:
    stream: int | None = interface.get("stream")
    return DEFAULT_STREAM if stream == PROTOCOL_DEFAULT_STREAM else stream


def from_interface(array: Any) -> View:
    interface = array.__cuda_array_interface__
    stored = np.dtype(interface["typestr"])
    if interface.get("mask") is not None:
        raise Error("its mask would be ignored")
    if not stored.isnative:
        raise Error("it is byte-swapped")
    dtype = as_dtype(getattr(array, "dtype", stored) if stored.kind == "V" else stored)  # as bfloat16 is spelled
    shape, (address, read_only) = tuple(interface["shape"]), interface["data"]
    strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
    card = None
    if math.prod(shape):
        ordinal = driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        card = int(checked(driver().cuPointerGetAttribute(ordinal, address)))
    return View(address, shape, strides, dtype, card, stream_of(interface), not read_only, array)


def from_dlpack(array: Any, stream: int) -> View:
    """The array's library makes `stream` wait for its own work."""
    try:
        capsule = array.__dlpack__(stream=stream or PROTOCOL_DEFAULT_STREAM, max_version=(1, 0))
    except TypeError:  # DLPack before 1.0
        capsule = array.__dlpack__(stream=stream or PROTOCOL_DEFAULT_STREAM)
    tensor, flags = opened(capsule)
    kind = _DLPACK_KINDS.get(tensor.code, f"DLPack type {tensor.code} of ")
    name = kind if kind == "bool" else f"{kind}{tensor.bits}"
    dtype = as_dtype(name if tensor.lanes == 1 else f"{name}x{tensor.lanes}")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = dense_strides(shape, dtype.itemsize)
    if tensor.strides:
        strides = tuple(dtype.itemsize * tensor.strides[axis] for axis in range(tensor.ndim))
    address = (tensor.data or 0) + tensor.byte_offset
    writable = flags is not None and not flags & (_READ_ONLY | _COPIED)  # DLPack before 1.0 cannot say
    return View(address, shape, strides, dtype, tensor.device_id, None, writable, capsule)


def to_dlpack(view: View, max_version: tuple[int, int] | None) -> Any:
    """NumPy makes the capsule, with a deleter that is safe on any thread; then it is told where the data really is."""
    capsule = view.footprint().__dlpack__(max_version=max_version)
    tensor = opened(capsule)[0]
    tensor.data, tensor.device_type, tensor.device_id = view.address, DLPACK_CUDA, view.card
    tensor.code = next(code for code, kind in _DLPACK_KINDS.items() if view.dtype.name.startswith(kind))
    return capsule
