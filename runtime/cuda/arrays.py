"""An array on a card, for callers who bring no library that could make one."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tilewright.dsl.dtypes import DType, as_dtype
from tilewright.runtime.cuda.driver import DEFAULT_STREAM, Card, Memory, card_at
from tilewright.runtime.cuda.views import DLPACK_CUDA, PROTOCOL_DEFAULT_STREAM, View, dense_strides, to_dlpack
from tilewright.runtime.memory import HostArray, empty_aligned
from tilewright.runtime.targets import CudaTarget


class Queue(NamedTuple):
    card: Card
    stream: int

    def finish(self) -> None:
        self.card.wait(self.stream)


class CudaArray:
    """A dense array on a card. Other libraries take it with no copy; `get`, `set` and `queue` are as pyopencl's."""

    def __init__(self, card: Card, shape: tuple[int, ...], dtype: DType, stream: int = DEFAULT_STREAM) -> None:
        self.shape, self.dtype = shape, dtype
        memory = Memory(card, math.prod(shape) * dtype.itemsize)
        strides = dense_strides(shape, dtype.itemsize)
        self.queue = Queue(card, stream)
        self._view = View(memory.address, shape, strides, dtype, card.index, stream, True, memory)

    def get(self) -> HostArray:
        host = empty_aligned(self.shape, self.dtype)
        self.queue.card.download(host, self._view.address, self.queue.stream)
        return host

    def set(self, host: HostArray) -> None:
        dense = np.ascontiguousarray(np.broadcast_to(host, self.shape), self.dtype)
        self.queue.card.upload(self._view.address, dense, self.queue.stream)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self._view.address, False),
            "strides": None,
            "stream": self.queue.stream or PROTOCOL_DEFAULT_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.queue.card.index

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array is exported only as it is; fetch a copy with .get()")
        self.queue.finish()
        return to_dlpack(self._view, max_version)

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on cuda:{self.queue.card.index}>"


def own_view(array: CudaArray) -> View:
    return array._view


def upload(host: HostArray, target: CudaTarget) -> CudaArray:
    array = CudaArray(card_at(target.index), host.shape, as_dtype(host.dtype))
    array.set(host)
    return array
