"""The table of PyTorch's operators that the language can express. The modules that import it fill it in.

A rule takes the shape and dtype that PyTorch expects of the result, and then the operator's own arguments. It raises
`Error` for a case that it leaves to PyTorch, and gives None for a result that it cannot compute. What it returns is
converted to the expected dtype, so a rule may return its working dtype.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.dsl.dtypes import BOOL, DType, is_float, value_range, working_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.dsl.scalars import Scalar
from tilewright.ops._attributes import surely


class Expected(NamedTuple):
    shape: tuple[Any, ...]
    dtype: DType


Rule: TypeAlias = Callable[..., Any]
RULES: dict[str, Rule] = {}  # by "operator.overload", or by "operator" for all of its overloads


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def only_if(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Error(otherwise)


def is_empty(x: Tensor) -> bool:
    return any(surely(size == 0) for size in x.shape)


def converted(value: Any, dtype: DType) -> Any:
    """A tensor, a size or a number as `dtype`."""
    if isinstance(value, Tensor) and value.dtype == dtype:
        return value
    if isinstance(value, Tensor | Scalar):
        return value.astype(dtype)
    if not is_float(dtype) and dtype != BOOL:
        least, greatest = value_range(dtype)
        only_if(least <= value <= greatest, f"{value} does not fit {dtype}")
    with np.errstate(over="ignore"):
        return np.array(value).astype(dtype)[()]


def widened(x: Any) -> Any:
    """As PyTorch does, 16-bit floats are computed with in float32."""
    return None if x is None else converted(x, working_dtype(x.dtype))
