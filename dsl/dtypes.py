"""The element types, and how they combine."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from tilewright.dsl.errors import Error, suggest

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype("bool")
INT8: DType = np.dtype("int8")
INT16: DType = np.dtype("int16")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
UINT8: DType = np.dtype("uint8")
UINT16: DType = np.dtype("uint16")
UINT32: DType = np.dtype("uint32")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

_NUMPYS = {
    dtype.name: dtype
    for dtype in (BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, FLOAT32, FLOAT64)
}


class _ByName(Mapping[str, DType]):
    """bfloat16 comes from ml_dtypes, which takes a second to import. So it has no constant: see `is_bfloat16`."""

    def __getitem__(self, name: str) -> DType:
        dtype: DType = np.dtype(importlib.import_module("ml_dtypes").bfloat16) if name == "bfloat16" else _NUMPYS[name]
        return dtype

    def __iter__(self) -> Iterator[str]:
        return iter([*_NUMPYS, "bfloat16"])

    def __len__(self) -> int:
        return len(_NUMPYS) + 1


DTYPES = _ByName()


def as_dtype(given: Any) -> DType:
    """The supported dtype that `given` names, in native byte order."""
    try:
        name = np.dtype(given).name if given is not None else "None"
    except (TypeError, ValueError, SyntaxError):
        name = str(given).strip().lower().removeprefix("torch.")
    if name not in DTYPES:
        raise Error(f"unsupported dtype {name!r}. {suggest(name, DTYPES)}")
    return DTYPES[name]


def is_bfloat16(dtype: DType) -> bool:
    return dtype.kind == "V" and dtype.type.__name__ == "bfloat16"


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_narrow_float(dtype: DType) -> bool:
    """float16 and bfloat16, which are stored as such but computed with in float32."""
    return dtype.itemsize == 2 and is_float(dtype)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def promote(left: DType, right: DType) -> DType:
    """NumPy 2's promotion, except that float64 appears only when an operand has it."""
    result = as_dtype(np.promote_types(left, right))
    return FLOAT32 if result == FLOAT64 and FLOAT64 not in (left, right) else result


def float_for(dtype: DType) -> DType:
    """What a function such as `sqrt` gives for `dtype`."""
    return dtype if is_float(dtype) else promote(dtype, FLOAT16)


def working_dtype(dtype: DType) -> DType:
    """What sums of `dtype` are gathered in: float32 for narrower floats, and int32 for narrower integers."""
    return dtype if dtype.itemsize >= 4 else FLOAT32 if is_float(dtype) else INT32


class FloatLimits(NamedTuple):
    eps: float
    max: float
    smallest_normal: float
    smallest_subnormal: float


@functools.cache
def float_limits(dtype: DType) -> FloatLimits:
    """In place of `np.finfo`, which knows bfloat16 only in recent versions."""
    limits = importlib.import_module("ml_dtypes").finfo(dtype) if is_bfloat16(dtype) else np.finfo(dtype)
    return FloatLimits(*[float(getattr(limits, name)) for name in FloatLimits._fields])


def exact_integers(dtype: DType) -> int:
    """A float dtype holds every integer up to this one."""
    return int(2 / float_limits(dtype).eps)


def restore_bfloat16(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """An array from a .npy file, where NumPy writes bfloat16 as two raw bytes."""
    return array.view(DTYPES["bfloat16"]) if array.dtype == np.dtype("V2") else array


def value_range(dtype: DType) -> tuple[int, int] | tuple[float, float]:
    """The least and greatest values, which for floats are the infinities."""
    if is_float(dtype):
        return -np.inf, np.inf
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
