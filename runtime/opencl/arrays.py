"""Arrays on a device: making them, and copying between their views and dense buffers."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array
from pyopencl.tools import ImmediateAllocator, MemoryPool, PooledBuffer

from tilewright.dsl.dtypes import INT64, DType, as_dtype
from tilewright.dsl.errors import Error, user_line
from tilewright.dsl.limits import MAX_RANK
from tilewright.runtime.arguments import as_host_array
from tilewright.runtime.memory import HostArray, aligned_copy, byte_span, is_dense
from tilewright.runtime.opencl.devices import default_queue, describe_device, device_for, is_default_queue
from tilewright.runtime.opencl.programs import build_program
from tilewright.runtime.targets import OpenClTarget, resolve_target

__all__ = ["to_device"]

_COPY_GROUP_SIZE = 64
_UNITS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong"}
# An element is `parts` units, which is one unless the view is unaligned.
_COPY_SOURCE = """
__kernel void copy_view(__global UNIT *view, __global UNIT *dense, long16 extents, long16 strides, long start,
                        long count, long rank, long parts, long to_view) {
    long element = get_global_id(0), rest = element, at = start, extent[16], stride[16];
    if (element >= count) return;
    vstore16(extents, 0, extent);
    vstore16(strides, 0, stride);
    for (long axis = rank - 1; axis >= 0; axis--) {
        at += rest % extent[axis] * stride[axis];
        rest /= extent[axis];
    }
    for (long part = 0; part < parts; part++) {
        if (to_view) view[at + part] = dense[element * parts + part];
        else dense[element * parts + part] = view[at + part];
    }
}
"""
_copy_lock = threading.Lock()  # a kernel object holds its arguments


@functools.lru_cache(1024)
def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(max(1, extent) for extent in shape[axis + 1 :]) for axis in range(len(shape)))


def memory_of(array: Array) -> Any:
    """A buffer, a block of a pool, a pointer to shared virtual memory, or None if the array is empty."""
    return array.base_data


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
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size) if self._pool is None else self._pool(size)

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


def is_whole(array: Array) -> bool:
    """Whether kernels can use its buffer as it is."""
    if array.offset:
        return False
    dense = array.strides == dense_strides(array.shape, array.dtype.itemsize)
    return dense or not array.size or bool(array.flags.c_contiguous)


def placement(array: Array) -> tuple[int, int]:
    """What identifies the allocation that `array` is in, and where in that its buffer starts."""
    data = memory_of(array)
    if type(data) is PooledBuffer:
        return data.int_ptr, 0
    if not isinstance(data, cl.MemoryObjectHolder):
        return 0, data.svm_ptr if array.size else 0
    parent: Any = data.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    return (data.int_ptr, 0) if parent is None else (parent.int_ptr, data.offset)


def footprint(array: Array) -> HostArray:
    """A NumPy array that is laid out as `array` is in its allocation, to reason about overlap. It has no memory."""
    address = 2**60 + placement(array)[1] + array.offset
    layout = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str, "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}))


def check_extent(array: Array, name: str) -> None:
    """pyopencl lets an array reach beyond its buffer."""
    low, high = (0, array.nbytes) if is_whole(array) else byte_span(footprint(array))
    data = memory_of(array)
    if array.size and (array.offset + low < 0 or array.offset + high > data.size):
        raise Error(f"{name} reaches outside its buffer of {data.size:,} bytes")


@functools.lru_cache(16)
def _copy_kernel(context: cl.Context, device: cl.Device, unit: int) -> cl.Kernel:
    return cl.Kernel(build_program(context, device, _COPY_SOURCE.replace("UNIT", _UNITS[unit])), "copy_view")


def copy_view(queue: cl.CommandQueue, view: Array, dense: Array, after: list[cl.Event], *, to_view: bool) -> cl.Event:
    """Copy between a view that is not empty and a dense array of its shape."""
    unit = math.gcd(view.dtype.itemsize, view.offset, *view.strides)
    axes = np.zeros((2, MAX_RANK), INT64)
    axes[:, : view.ndim] = view.shape, [stride // unit for stride in view.strides]
    scalars = np.array([view.offset // unit, view.size, view.ndim, view.dtype.itemsize // unit, to_view], INT64)
    group = min(_COPY_GROUP_SIZE, describe_device(queue.device).max_group_size)
    with _copy_lock:
        kernel = _copy_kernel(queue.context, queue.device, unit)
        for position, value in enumerate(
            [memory_of(view), memory_of(dense), *(v.tobytes() for v in (*axes, *scalars))]
        ):
            kernel.set_arg(position, value)
        return cl.enqueue_nd_range_kernel(queue, kernel, (view.size + -view.size % group,), (group,), None, after)


def to_device(array: Any, target: str = "opencl") -> Array:
    """Copy an array to an OpenCL device. Kernels called with such arrays return them too; `.get()` fetches one."""
    if isinstance(array, Array):
        return array
    try:
        resolved = resolve_target(target)
        if not isinstance(resolved, OpenClTarget):
            raise Error(f'{target!r} is not an OpenCL device; name one as "opencl" or "opencl:<index or name>"')
        host = as_host_array(array, "the array")
        as_dtype(host.dtype)
        return Allocator(default_queue(device_for(resolved))).upload(host)
    except (Error, cl.Error) as error:
        raise Error(f"to_device: {error}", user_line()) from None
