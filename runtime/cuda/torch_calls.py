"""The short way from PyTorch's tensors to a launch, for calls whose like has been checked.

A launch takes about 4 us and a new tensor 3, so every Python call and lookup here counts: hence the plain loops.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

from tilewright.dsl.torch_tensors import announce_write, data_address
from tilewright.runtime.cuda.launcher import ALIGNMENT, Plan

_REMEMBERED_CALLS = 256


class TorchCall:
    """Takes dense tensors on one card. `layouts` holds the shape, strides and dtype of each result."""

    def __init__(self, plan: Plan, device: Any, layouts: Sequence[tuple[Any, Any, Any]]) -> None:
        torch = sys.modules["torch"]
        # What PyTorch's own generated code calls. The public ways make an object first.
        self.plan, self._stream = plan, functools.partial(torch._C._cuda_getCurrentRawStream, device.index)

        def allocator(dtype: Any) -> Any:
            return torch.empty(0, dtype=dtype, device=device).new_empty_strided  # needs no keywords, which are slow

        self._empty_scratch = functools.partial(allocator(torch.uint8), (plan.scratch_bytes,), (1,))
        self._empty_results = [functools.partial(allocator(dtype), shape, strides) for shape, strides, dtype in layouts]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        aligned = [x.clone() if x.data_ptr() % ALIGNMENT else x for x in inputs]
        return self.launch(list(map(data_address, aligned)))

    def launch(self, addresses: list[int], allocate: bool = True) -> list[Any]:
        """`addresses` are those of the inputs and, unless it is to `allocate` and return them, of the results."""
        plan, outputs = self.plan, []
        for empty in self._empty_results if allocate else ():
            tensor = empty()
            outputs.append(tensor)
            addresses.append(tensor.data_ptr() or data_address(tensor))
        if plan.scratch_bytes:
            scratch = self._empty_scratch()
            plan.launch(addresses, scratch.data_ptr(), self._stream())
        else:
            plan.launch(addresses, 0, self._stream())
        return outputs


class Repeats:
    """Calls by the layouts of their tensors. None stands for an optional tensor that is left out."""

    def __init__(self) -> None:
        self._calls: dict[tuple[Any, ...], TorchCall] = {}
        self._plain: tuple[type, ...] = ()

    def _read(self, tensors: Sequence[Any], refuse_grad: bool) -> tuple[tuple[Any, ...], list[int]]:
        """Their layouts and addresses, or nothing if a kernel cannot take them as they are."""
        layouts: list[Any] = []
        addresses = []
        for x in tensors:
            if x is None:
                layouts.append(None)
                continue
            if type(x) not in self._plain or refuse_grad and x.requires_grad or x.is_neg():
                return (), []
            address = x.data_ptr()
            if address % ALIGNMENT or not address:
                return (), []
            addresses.append(address)
            layouts += x.shape, x.dtype, x.get_device(), x.is_contiguous() or x.stride()
        while layouts and layouts[-1] is None:
            layouts.pop()
        return tuple(layouts), addresses

    def remember(self, tensors: Sequence[Any], call: TorchCall) -> None:
        torch = sys.modules["torch"]
        self._plain = torch.Tensor, torch.nn.Parameter
        if len(self._calls) >= _REMEMBERED_CALLS:
            self._calls = {}
        if key := self._read(tensors, False)[0]:
            self._calls[key] = call

    def run(self, inputs: Sequence[Any], refuse_grad: bool = False) -> list[Any] | None:
        """New results, or None if this is no repeat."""
        try:
            key, addresses = self._read(inputs, refuse_grad)
            call = self._calls.get(key)
            return None if call is None else call.launch(addresses)
        except (RuntimeError, ValueError):  # a tensor without memory of its own, as under torch.func
            return None

    def write(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
        """Whether this is a repeat, and its outputs lie apart from all else. Only then is it run."""
        tensors = [*inputs, *outputs]
        try:
            key, addresses = self._read(tensors, False)
            call = self._calls.get(key)
            if call is None or len(addresses) < len(tensors):
                return False
            spans = [(start, start + x.nbytes) for start, x in zip(addresses, tensors, strict=True)]
            for source, result, _ in call.plan.in_place:
                if spans[source] == spans[result]:
                    spans[source] = 0, 0  # the output stands for both
            for position, y in enumerate(outputs, len(inputs)):
                start, end = spans[position]
                for other_start, other_end in spans[:position]:
                    if other_start < end and start < other_end:
                        return False
                announce_write(y)
        except (RuntimeError, ValueError):
            return False
        call.launch(addresses, allocate=False)
        return True
