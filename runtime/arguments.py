"""What a call's arguments must be, whatever the target."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.dsl.dlpack import from_dlpack
from tilewright.dsl.dtypes import DType
from tilewright.dsl.errors import Error, suggest
from tilewright.dsl.torch_tensors import announce_write, host_view, is_torch_tensor
from tilewright.runtime.artifact import Signature
from tilewright.runtime.memory import HostArray, overlap, overlaps_itself
from tilewright.runtime.sizes import GivenSizes, Solution, output_label, solve_sizes

_REMEMBERED_SHAPES = 256
_DLPACK_CUDA = 2


def _is_instance(value: Any, module: str, kind: str) -> bool:
    """Without importing `module`: if nobody has, nothing is an instance."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def is_device_array(value: Any) -> bool:
    return _is_instance(value, "pyopencl.array", "Array")


def cuda_card(value: Any) -> int | None:
    """The number of the CUDA card that an array is on; 0 if only its address would tell, and None if it is on none."""
    if isinstance(value, np.ndarray):
        return None
    if is_torch_tensor(value):
        return int(value.device.index) if value.is_cuda else None
    if hasattr(value, "__dlpack_device__"):
        with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):  # exporting it will say why
            kind, number = value.__dlpack_device__()
            return int(number) if kind == _DLPACK_CUDA else None
    return 0 if hasattr(value, "__cuda_array_interface__") else None


def is_cuda_array(value: Any) -> bool:
    return cuda_card(value) is not None


def _from_dlpack(tensor: Any, written: bool) -> HostArray:
    """Unless told not to, a producer may hand over a copy, and what was written to that would be lost."""
    if written:
        # DLPack before 1.0 has no such argument, and NumPy takes its tensors as read-only.
        with contextlib.suppress(TypeError):
            return from_dlpack(tensor, copy=False)
    return from_dlpack(tensor)


def as_host_array(value: Any, name: str, *, written: bool = False) -> HostArray:
    """A NumPy view of an array, a scalar, a DLPack tensor or a buffer. One that is `written` is never a copy."""
    if type(value) is np.ndarray:
        return value
    if is_device_array(value):
        raise Error(f"{name} is on an OpenCL device; fetch it with .get(), or compile with target='opencl'")
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise Error(f"{name} is a masked array, whose mask would be ignored; pass its .filled(...) or its .data")
    try:
        if isinstance(value, np.ndarray) or isinstance(value, np.generic) and not written:
            return np.asarray(value)
        if is_torch_tensor(value) and value.is_cpu:
            if written:
                announce_write(value)
            return host_view(value)  # quicker than DLPack, which moreover drops a pending negation
        if hasattr(value, "__dlpack__"):
            return _from_dlpack(value, written)
        if not hasattr(value, "__array_interface__"):
            value = memoryview(value)
        return np.asarray(value)
    except (BufferError, Error, RuntimeError, TypeError, ValueError) as error:
        if is_cuda_array(value):
            raise Error(f"{name} is on a card, not in host memory; copy it, or compile with target='cuda'") from None
        if hasattr(value, "__dlpack__"):
            raise Error(f"{name} cannot be used as an array in host memory: {error}") from None
        raise Error(
            f"{name} must be a NumPy array or a DLPack tensor, not {type(value).__name__}; convert it with np.asarray"
        ) from None


def _number_as_array(number: bool | int | float, name: str, dtype: DType) -> HostArray:
    try:
        if np.result_type(dtype, number) == dtype:
            return np.asarray(number, dtype)
    except OverflowError:
        pass
    raise Error(f"{name} must be {dtype}, which cannot hold {number!r}")


class Arguments:
    """Puts the arguments of calls in order, and checks them against a signature."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.output_labels = [output_label(signature, position) for position in range(len(signature.outputs))]
        self.labels = [*signature.input_names, *self.output_labels]
        self._dtypes = [described.dtype for described in signature.inputs + signature.outputs]
        self._solve = functools.lru_cache(_REMEMBERED_SHAPES)(functools.partial(solve_sizes, signature))

    def inputs(self, arrays: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        names = self.signature.input_names
        if len(arrays) == len(names) and not named:
            return arrays
        takes = f"takes the tensors ({', '.join(names)})"
        if len(arrays) > len(names):
            raise Error(f"{takes}, but got {len(arrays)}. Constants are not passed again, and outputs go in out=")
        for name in named:
            if name in self.signature.attributes:
                raise Error(f"{name} was fixed when the kernel was compiled; compile again to change it")
            if name not in names:
                raise Error(f"there is no input {name!r}. {suggest(name, names)}")
            if name in names[: len(arrays)]:
                raise Error(f"{name} was passed twice")
        if missing := [name for name in names[len(arrays) :] if name not in named]:
            raise Error(f"{takes}, but got nothing for {' and '.join(missing)}")
        return arrays + tuple(named[name] for name in names[len(arrays) :])

    def outputs(self, out: Any) -> tuple[Any, ...]:
        """One entry for each output: what was passed, or None."""
        count = len(self.output_labels)
        if out is None:
            return (None,) * count
        outputs = tuple(out) if isinstance(out, tuple | list) else (out,)
        if len(outputs) != count:
            wanted = "one array" if count == 1 else f"a tuple of {count} arrays"
            raise Error(f"out must be {wanted}, but it is {len(outputs)}")
        return outputs

    def result(self, outputs: Sequence[Any]) -> Any:
        return tuple(outputs) if self.signature.returns_tuple else outputs[0]

    def on_host(self, position: int, value: Any) -> HostArray:
        """The input or, counting on, the output at `position`, as a NumPy array."""
        label = self.labels[position]
        if position >= len(self.signature.inputs):
            array = as_host_array(value, label, written=True)
            if not array.flags.writeable:
                raise Error(f"{label} is read-only; pass a writable array, or leave it out")
            return array
        if type(value) in (bool, int, float):
            return _number_as_array(value, label, self._dtypes[position])
        return as_host_array(value, label)

    def check(self, arrays: Sequence[Any], given: GivenSizes) -> Solution:
        """Check the dtypes and shapes of the inputs, then the outputs or None, wherever their data is."""
        for label, dtype, array in zip(self.labels, self._dtypes, arrays, strict=True):
            if array is not None and array.dtype != dtype and array.dtype != dtype.newbyteorder():
                raise Error(
                    f"{label} is {array.dtype}, but must be {dtype}; "
                    f"convert it with .astype({dtype.name!r}), or compile for its dtype"
                )
        return self._solve(tuple([None if array is None else array.shape for array in arrays]), given)

    def refuse_overlap(self, outputs: Sequence[HostArray | None]) -> None:
        """No result is right for outputs that overlap themselves or each other."""
        passed = [(label, out) for label, out in zip(self.output_labels, outputs, strict=True) if out is not None]
        for label, out in passed:
            if overlaps_itself(out):
                raise Error(f"several elements of {label} share their memory, as in a broadcast view; pass a copy")
        for (first_label, first), (second_label, second) in itertools.combinations(passed, 2):
            if overlap(first, second):
                raise Error(f"{first_label} and {second_label} overlap; give each output memory of its own")
