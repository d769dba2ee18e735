"""Host arrays as memory: aligned allocation, spans and overlap."""

from __future__ import annotations

import ctypes
import math
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tilewright.dsl.dtypes import UINT8, DType
from tilewright.dsl.errors import Error

HostArray: TypeAlias = npt.NDArray[Any]
ALIGNMENT = 64
_OVERLAP_EFFORT = 100_000  # deciding overlap exactly is NP-hard; real views take a few steps


def empty_aligned(shape: tuple[int, ...], dtype: DType) -> HostArray:
    """A dense array that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    try:
        raw = np.empty(size + ALIGNMENT, UINT8)
        return np.ndarray(shape, dtype, raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % ALIGNMENT)
    except (MemoryError, ValueError, OverflowError):
        raise Error(f"there is not enough memory for a {dtype} array of shape {shape} ({size:,} bytes)") from None


def aligned_copy(array: HostArray) -> HostArray:
    """A dense copy, in native byte order, that starts on a cache line."""
    copy = empty_aligned(array.shape, array.dtype.newbyteorder("="))
    np.copyto(copy, array)
    return copy


def address_of(array: HostArray) -> int:
    return int(array.__array_interface__["data"][0])


def is_dense(array: HostArray) -> bool:
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def has_dense_rows(array: HostArray) -> bool:
    if not array.flags.aligned or not array.dtype.isnative:
        return False
    return array.flags.c_contiguous or array.shape[-1] == 1 or array.strides[-1] == array.itemsize


def byte_span(array: HostArray) -> tuple[int, int]:
    """The offsets, from the first element, of the lowest byte and of the one after the highest."""
    if not array.size:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0) + array.itemsize


def overlap(first: HostArray, second: HostArray) -> bool:
    """Whether they share a byte, or it is too hard to tell."""
    try:
        return bool(np.shares_memory(first, second, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def coincide(first: HostArray, second: HostArray) -> bool:
    """Whether two arrays of one shape have each element in the same place."""
    axes = zip(first.shape, first.strides, second.strides, strict=True)
    return address_of(first) == address_of(second) and all(a == b for extent, a, b in axes if extent > 1)


def overlaps_itself(array: HostArray) -> bool:
    if array.flags.c_contiguous:
        return False
    # Two elements differ first in some axis; shifting both, one of them is at position 0 of that axis.
    for axis in range(array.ndim):
        rest = array[(0,) * axis]
        if overlap(rest[:1], rest[1:]):
            return True
    return False
