"""Making arrays on a device, and moving their data to and from the host."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array
from pyopencl.tools import ImmediateAllocator, MemoryPool, PooledBuffer

from tilewright.dsl.dtypes import DType, as_dtype
from tilewright.dsl.errors import Error, user_line
from tilewright.runtime.arguments import as_host_array, is_cuda_array
from tilewright.runtime.cuda.arrays import upload
from tilewright.runtime.memory import HostArray, aligned_copy, is_dense
from tilewright.runtime.opencl.devices import default_queue, describe_device, device_for, is_default_queue
from tilewright.runtime.opencl.views import dense_strides, memory_of
from tilewright.runtime.target_names import resolve_target
from tilewright.runtime.targets import CudaTarget, OpenClTarget

__all__ = ["to_device"]


def check_allocation(device: cl.Device, size: int) -> None:
    limit = describe_device(device).max_allocation_bytes
    if size > limit:
        raise Error(f"{size:,} bytes are more than the {limit:,} that {device.name.strip()} can allocate at once")


@functools.cache
def _pool(queue: cl.CommandQueue) -> Callable[[int], PooledBuffer]:
    """A new block is placed by a command. NVIDIA's driver crashes if other threads use its queue meanwhile."""
    placing, lock = cl.CommandQueue(queue.context, queue.device), threading.Lock()
    pool = MemoryPool(ImmediateAllocator(placing))

    def allocate(size: int) -> PooledBuffer:
        with lock:
            block = pool(size)
            placing.finish()
        return block

    return allocate


class Allocator:
    """Makes arrays on one queue.

    Drivers are slow to allocate and may wait when freeing, so our own queue recycles memory. That is safe because the
    queue is in order: whatever uses a recycled block runs after whatever used it before.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue, self.context, self.device = queue, queue.context, queue.device
        self._limit = describe_device(self.device).max_allocation_bytes
        self._pool = _pool(queue) if is_default_queue(queue) else None

    def buffer(self, size: int) -> Any:
        if size > self._limit:
            check_allocation(self.device, size)
        if not size:
            return None
        if self._pool is None or size > self._limit // 2:  # a pool rounds sizes up, perhaps past the limit
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)
        return self._pool(size)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        count = math.prod(shape)
        return Array(  # the checking constructor takes longer than a launch
            None,
            shape,
            dtype,
            data=self.buffer(count * dtype.itemsize),
            strides=dense_strides(shape, dtype.itemsize),
            _fast=True,
            _size=count,
            _context=self.context,
            _queue=self.queue,
        )

    def upload(self, host: HostArray) -> Array:
        """The copy is complete on return, so `host` may change."""
        check_allocation(self.device, host.nbytes)
        source = host if is_dense(host) else aligned_copy(host)
        array = self.empty(source.shape, source.dtype)
        if source.size:
            array.events.append(cl.enqueue_copy(self.queue, memory_of(array), source, is_blocking=True))
        return array

    def download(self, array: Array, host: HostArray, after: Sequence[cl.Event]) -> None:
        if array.size:
            sink = host if is_dense(host) else np.empty(array.shape, array.dtype)
            cl.enqueue_copy(self.queue, sink, memory_of(array), wait_for=after, is_blocking=True)
            if sink is not host:
                np.copyto(host, sink)
        elif after:  # a call that gives host arrays leaves nothing running, which a later fork or exit could meet
            cl.wait_for_events(after)


def to_device(array: Any, target: str = "opencl") -> Any:
    """Copy an array to the target's device. Kernels called with such arrays return them too; `.get()` fetches one."""
    if isinstance(array, Array):
        return array
    try:
        resolved = resolve_target(target)
        if isinstance(resolved, CudaTarget):
            return array if is_cuda_array(array) else upload(as_host_array(array, "the array"), resolved)
        if not isinstance(resolved, OpenClTarget):
            raise Error(f'{target!r} is not an OpenCL device; name one as "opencl" or "opencl:<index or name>"')
        host = as_host_array(array, "the array")
        as_dtype(host.dtype)
        return Allocator(default_queue(device_for(resolved))).upload(host)
    except (Error, cl.Error) as error:
        raise Error(f"to_device: {error}", user_line()) from None
