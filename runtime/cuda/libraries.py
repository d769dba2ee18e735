"""What differs between the libraries whose arrays a call brings: their current stream, and how they allocate."""

from __future__ import annotations

import collections
import sys
import weakref
from typing import Any

from tilewright.dsl.dtypes import UINT8, DType
from tilewright.dsl.errors import Error
from tilewright.dsl.torch_tensors import announce_write, data_address, dtype_of, is_torch_tensor
from tilewright.runtime.cuda.arrays import CudaArray, own_view
from tilewright.runtime.cuda.driver import DEFAULT_STREAM, Card, Memory
from tilewright.runtime.cuda.views import View, from_dlpack, from_interface, stream_of

_spare_scratch: collections.deque[tuple[Card, int, Memory]] = collections.deque(maxlen=2)


def _is_cupy(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _torch_view(tensor: Any, written: bool) -> View:
    if written:
        announce_write(tensor)
    tensor, dtype = tensor.resolve_neg(), dtype_of(tensor.dtype)
    strides = tuple(dtype.itemsize * step for step in tensor.stride())
    stream = sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream
    return View(data_address(tensor), tuple(tensor.shape), strides, dtype, tensor.device.index, stream, True, tensor)


def view_of(array: Any, label: str, stream: int, *, written: bool = False) -> View:
    try:
        if isinstance(array, CudaArray):
            return own_view(array)
        if is_torch_tensor(array):
            return _torch_view(array, written)
        if hasattr(array, "__dlpack__") and not _is_cupy(array):
            view = from_dlpack(array, stream)
        else:
            view = from_interface(array)
    except (BufferError, Error, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{label} cannot be used as an array on a card: {error}") from None
    if written and not view.writable:
        raise Error(f"{label} is read-only; pass a writable array, or leave it out")
    return view


def current_stream(array: Any) -> int:
    """Where the array's library would queue work on it now."""
    if is_torch_tensor(array):
        return int(sys.modules["torch"].cuda.current_stream(array.device).cuda_stream)
    if isinstance(array, CudaArray) or _is_cupy(array) or not hasattr(array, "__dlpack__"):
        return stream_of(array.__cuda_array_interface__) or DEFAULT_STREAM
    return DEFAULT_STREAM


class _Loan:
    """Scratch that the next call on the stream may reuse as soon as this is dropped, since a stream is in order."""

    def __init__(self, card: Card, stream: int, size: int) -> None:
        try:
            spare = _spare_scratch.pop()
        except IndexError:
            spare = None
        if spare is None or spare[:2] != (card, stream) or spare[2].size < size:
            spare = card, stream, Memory(card, size)
        self.address = spare[2].address
        weakref.finalize(self, _spare_scratch.append, spare).atexit = False


class Library:
    """Makes arrays for one call, of the library that `example` is from. PyTorch and CuPy allocate them themselves."""

    def __init__(self, example: Any, card: Card, stream: int) -> None:
        self._example, self.card, self.stream = example, card, stream
        self.allocates = is_torch_tensor(example) or _is_cupy(example)
        self._held: list[object] = []

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        """An array and its address."""
        if is_torch_tensor(self._example):
            torch = sys.modules["torch"]
            tensor = torch.empty(shape, dtype=getattr(torch, dtype.name), device=self._example.device)
            return tensor, data_address(tensor)
        if _is_cupy(self._example):
            with self._example.device:
                array = sys.modules["cupy"].empty(shape, dtype)
            return array, array.data.ptr
        array = CudaArray(self.card, shape, dtype, self.stream)
        return array, own_view(array).address

    def scratch(self, size: int) -> int:
        """The address of memory that lasts as long as this object does."""
        if not size:
            return 0
        if self.allocates:
            holder, address = self.empty((size,), UINT8)
        else:
            holder = _Loan(self.card, self.stream, size)
            address = holder.address
        self._held.append(holder)
        return address

    def adopt(self, array: Any) -> Any:
        """An array from `empty` as one of the library's own, with no copy."""
        if self.allocates:
            return array
        if hasattr(self._example, "__array_namespace__"):
            return self._example.__array_namespace__().from_dlpack(array)
        if isinstance(self._example, getattr(sys.modules.get("numba.cuda.cudadrv.devicearray"), "DeviceNDArray", ())):
            return sys.modules["numba.cuda"].as_cuda_array(array)
        return array
