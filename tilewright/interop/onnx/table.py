"""The table of translations. Each is a function whose parameters are named as its operator's inputs and attributes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import onnx

from tilewright.dsl.cached import cached_property
from tilewright.dsl.dtypes import DTYPES, DType
from tilewright.dsl.errors import Error

Function = TypeVar("Function", bound=Callable[..., Any])
_DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in DTYPES.values()}


class Kind(NamedTuple):
    """What a file says about a value, as far as it does."""

    dtype: DType | None = None
    rank: int | None = None


@dataclass(frozen=True)
class Translation:
    """Four parameters are filled in, where the function has them.

    `opset` is that of the file, `outputs` the number of results, `dtype` that of the first input, and `evaluator` finds
    the elements of tensors that are known when compiling.
    """

    function: Callable[..., Any]
    known: Collection[str] = ()  # inputs that decide shapes, which arrive as flat lists of numbers and sizes
    only: Mapping[str, Collection[Any]] = field(default_factory=dict)  # the values of attributes that are supported
    refuses: Callable[[Kind], str | None] = lambda first: None  # why a first input of this kind is not supported
    widens: bool = False  # 16-bit floats are computed with in float32, and rounded once
    broadcasts: bool = False  # all its inputs, with each other
    moves: bool = False  # its results are elements of the first input, which may therefore stay quantised
    results: int | None = 1  # the most that a node may have

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def is_known(self, position: int) -> bool:
        return any(name in self.known for name in list(self.signature.parameters)[position : position + 1])


TRANSLATIONS: dict[str, Translation] = {}


def translates(operator: str, **settings: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        TRANSLATIONS[operator] = Translation(function, **settings)
        return function

    return register


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        named = code in onnx.TensorProto.DataType.values()
        raise Error(f"the element type {onnx.TensorProto.DataType.Name(code).lower() if named else code}")
    return _DTYPES[code]
