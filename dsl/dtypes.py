"""The element types, and how they combine."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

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

DTYPES = {
    dtype.name: dtype
    for dtype in (BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, FLOAT32, FLOAT64)
}


def as_dtype(given: Any) -> DType:
    """The supported dtype that `given` names, in native byte order."""
    try:
        name = np.dtype(given).name if given is not None else "None"
    except (TypeError, ValueError, SyntaxError):
        name = str(given).strip().lower().removeprefix("torch.")
    if name not in DTYPES:
        raise Error(f"unsupported dtype {name!r}. {suggest(name, DTYPES)}")
    return DTYPES[name]


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f"


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def promote(left: DType, right: DType) -> DType:
    """NumPy 2's promotion, except that float64 appears only when an operand has it."""
    result = as_dtype(np.promote_types(left, right))
    return FLOAT32 if result == FLOAT64 and FLOAT64 not in (left, right) else result


def working_dtype(dtype: DType) -> DType:
    """What sums of `dtype` are gathered in: float32 for float16, and int32 for narrower integers."""
    return dtype if dtype.itemsize >= 4 else FLOAT32 if is_float(dtype) else INT32


def exact_integers(dtype: DType) -> int:
    """A float dtype holds every integer up to this one."""
    return 2 << int(np.finfo(dtype).nmant)


def value_range(dtype: DType) -> tuple[int, int] | tuple[float, float]:
    """The least and greatest values, which for floats are the infinities."""
    if is_float(dtype):
        return -np.inf, np.inf
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
