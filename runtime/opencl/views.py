"""Where a device array lies in its memory, and copying between such a view and a dense buffer."""

from __future__ import annotations

import functools
import math
import threading
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array
from pyopencl.tools import PooledBuffer

from tilewright.dsl.dtypes import INT64, UINT8
from tilewright.dsl.errors import Error
from tilewright.dsl.limits import MAX_RANK
from tilewright.runtime.memory import HostArray, address_of, byte_span
from tilewright.runtime.opencl.devices import describe_device
from tilewright.runtime.opencl.programs import build_program

_ALIGNMENT = 16  # bytes, the widest access of a kernel; only memory that the user supplied can have less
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


def _flags(data: Any) -> int:
    return data.flags if isinstance(data, cl.MemoryObjectHolder) else 0


def is_whole(array: Array) -> bool:
    """Whether it is dense, from the start of its buffer."""
    if array.offset:
        return False
    dense = array.strides == dense_strides(array.shape, array.dtype.itemsize)
    return dense or not array.size or bool(array.flags.c_contiguous)


def is_direct(array: Array, *, written: bool) -> bool:
    """Whether kernels can use the buffer of a whole array as it is. They may read what they write."""
    data = memory_of(array)
    if type(data) is PooledBuffer:
        return True
    forbidding = cl.mem_flags.WRITE_ONLY | cl.mem_flags.READ_ONLY * written
    return not _flags(data) & forbidding and placement(array)[1] % _ALIGNMENT == 0


def placement(array: Array) -> tuple[int, int]:
    """What identifies the allocation that `array` is in, or 0 for host memory, and where in that its buffer starts."""
    data = memory_of(array)
    if type(data) is PooledBuffer:
        return data.int_ptr, 0
    if not isinstance(data, cl.MemoryObjectHolder):
        return 0, data.svm_ptr if array.size else 0
    if data.flags & cl.mem_flags.USE_HOST_PTR:
        return 0, address_of(data.get_host_array((1,), UINT8))
    parent: Any = data.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    return (data.int_ptr, 0) if parent is None else (parent.int_ptr, data.offset)


def footprint(array: Array) -> HostArray:
    """A NumPy array that is laid out as `array` is in its allocation, to reason about overlap. It has no memory."""
    address = 2**60 + placement(array)[1] + array.offset
    layout = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str, "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}))


def check_access(array: Array, name: str, *, written: bool) -> None:
    """Neither pyopencl nor the driver stops a kernel from leaving its buffer, or from defying the buffer's flags."""
    low, high = (0, array.nbytes) if is_whole(array) else byte_span(footprint(array))
    data = memory_of(array)
    if array.size and (array.offset + low < 0 or array.offset + high > data.size):
        raise Error(f"{name} reaches outside its buffer of {data.size:,} bytes")
    flag = "READ_ONLY" if written else "WRITE_ONLY"
    if array.size and _flags(data) & getattr(cl.mem_flags, flag):
        raise Error(f"{name} is in a buffer that is {flag} to kernels; make it with READ_WRITE")


@functools.lru_cache(16)
def _copy_kernel(context: cl.Context, device: cl.Device, unit: int) -> cl.Kernel:
    return cl.Kernel(build_program(context, device, _COPY_SOURCE.replace("UNIT", _UNITS[unit])), "copy_view")


def copy_view(queue: cl.CommandQueue, view: Array, dense: Array, after: list[cl.Event], *, to_view: bool) -> cl.Event:
    """Copy between a view that is not empty and a dense array of its shape."""
    unit = math.gcd(view.dtype.itemsize, placement(view)[1], view.offset, *view.strides)
    axes = np.zeros((2, MAX_RANK), INT64)  # a long16 each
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
