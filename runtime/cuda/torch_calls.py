"""The short way from PyTorch's tensors to a launch, for calls whose like has been checked."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

from tilewright.dsl.torch_tensors import announce_write, data_address
from tilewright.runtime.cuda.launcher import ALIGNMENT, Plan


@functools.cache
def _streams(card: int) -> dict[int, int]:
    """The driver's handles by PyTorch's numbers, which are three times as quick to ask for."""
    return {}


class TorchCall:
    """Takes dense tensors on one card. `layouts` holds the shape, strides and dtype of each result."""

    def __init__(self, plan: Plan, device: Any, layouts: Sequence[tuple[Any, Any, Any]]) -> None:
        self._plan, self._device, self._layouts = plan, device, layouts
        self._torch, self._index, self._streams = sys.modules["torch"], device.index, _streams(device.index)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """Into new tensors. Plain loops, since each comprehension would cost a fiftieth of the call."""
        addresses, outputs, copies = [], [], []
        for tensor in inputs:
            address = tensor.data_ptr()
            if address % ALIGNMENT:
                copies.append(tensor.clone())
                address = copies[-1].data_ptr()
            addresses.append(address or data_address(tensor))
        for shape, strides, dtype in self._layouts:
            tensor = self._torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            outputs.append(tensor)
            addresses.append(tensor.data_ptr() or data_address(tensor))
        self._launch(addresses)
        return outputs

    def write(self, tensors: Sequence[Any]) -> bool:
        """On the inputs and then the outputs. Does nothing, and says so, if any of them would need a copy."""
        spans = [(data_address(tensor), tensor.nbytes) for tensor in tensors]
        if any(start % ALIGNMENT for start, _ in spans):
            return False
        for source, result, _ in self._plan.in_place:
            if spans[source] == spans[result]:
                spans[source] = spans[source][0], 0  # the output stands for both
        for position in range(len(tensors) - len(self._layouts), len(tensors)):
            start, size = spans[position]
            if any(max(start, other) < min(start + size, other + length) for other, length in spans[:position]):
                return False
            announce_write(tensors[position])
        self._launch([start for start, _ in spans])
        return True

    def _launch(self, addresses: list[int]) -> None:
        torch, plan = self._torch, self._plan
        number = torch.accelerator.current_stream(self._index).stream_id
        stream = self._streams.get(number)
        if stream is None:
            stream = self._streams[number] = torch.cuda.current_stream(self._index).cuda_stream
        if plan.scratch_bytes:
            scratch = torch.empty_strided((plan.scratch_bytes,), (1,), dtype=torch.uint8, device=self._device)
            plan.launch(addresses, scratch.data_ptr(), stream)
        else:
            plan.launch(addresses, 0, stream)
