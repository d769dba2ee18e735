"""DLPack tensors in host memory as NumPy arrays, bfloat16 included, which NumPy itself refuses before 2.5."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import numpy.typing as npt

from tilewright.dsl.dtypes import DTYPES

_UINT, _BFLOAT = 1, 4  # type codes
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


class _Versioned(ctypes.Structure):
    _fields_ = [
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    ]


def opened(capsule: Any) -> tuple[DLTensor, int | None]:
    """Its tensor and, from DLPack 1.0 on, its flags. The capsule is not consumed, and must outlive the tensor."""
    if _capsule_name(capsule) == b"dltensor_versioned":
        versioned = _Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
        return versioned.tensor, versioned.flags
    return DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")), None


class _Relabelled:
    """Hands on a producer's tensor, with bfloat16 described as its bits."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.is_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        tensor = opened(capsule)[0]
        if (tensor.code, tensor.bits) == (_BFLOAT, 16):
            tensor.code, self.is_bfloat16 = _UINT, True
        return capsule


def from_dlpack(producer: Any, *, copy: bool | None = None) -> npt.NDArray[Any]:
    source = _Relabelled(producer)
    array: npt.NDArray[Any] = np.from_dlpack(source, copy=copy)
    return array.view(DTYPES["bfloat16"]) if source.is_bfloat16 else array


def as_array(value: Any) -> npt.NDArray[Any]:
    """`np.asarray`, which also takes what speaks only DLPack."""
    return from_dlpack(value) if hasattr(value, "__dlpack__") and not hasattr(value, "__array__") else np.asarray(value)
