"""One kernel's code and constants on one card, and the launches that use them."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import struct
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.dsl.cached import cached_property
from tilewright.dsl.dtypes import INT32, INT64, UINT8
from tilewright.dsl.errors import Error
from tilewright.dsl.index import evaluate_index
from tilewright.dsl.limits import MAX_RANK
from tilewright.runtime.artifact import FLAG_BYTES, Artifact, CudaCode, InPlace
from tilewright.runtime.cuda.driver import DEFAULT_STREAM, Card, Memory, Module, checked, describe_card, is_capturing
from tilewright.runtime.cuda.views import View
from tilewright.runtime.files import fill_template
from tilewright.runtime.memory import HostArray
from tilewright.runtime.timeline import Span, Timeline

ALIGNMENT = 16  # bytes, the widest access of a kernel
_SPACING = 256  # between the starts of arrays that share an allocation, as between CUDA's own allocations
_MAX_GROUPS = 2**31 - 1
_COPY_GROUP_SIZE = 256
_in_graphs: set[Launcher] = set()  # nothing tells when a graph is gone, and it runs code and reads constants till then


def _offsets(sizes: Sequence[int]) -> list[int]:
    """Where each array starts in one allocation, and then its whole size."""
    return list(itertools.accumulate((size + -size % _SPACING for size in sizes), initial=0))


def _pointers(values: ctypes.Array[ctypes.c_int64], slots: Sequence[int]) -> ctypes.Array[ctypes.c_void_p]:
    """The driver takes the address of each argument."""
    return (ctypes.c_void_p * len(slots))(*[ctypes.addressof(values) + 8 * slot for slot in slots])


@functools.cache
def _helpers(card: Card, unit: int) -> Module:
    return Module(card, fill_template(Path(__file__).with_name("helpers.ptx"), bits=8 * unit))


def _configuration(card: Card, groups: int, items: int, stream: int) -> Any:
    config = card.api.CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.hStream = groups, items, stream
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    return config


def _launch_once(card: Card, function: Any, groups: int, items: int, stream: int, arguments: Sequence[int]) -> None:
    values = (ctypes.c_int64 * len(arguments))(*arguments)
    pointers = _pointers(values, range(len(arguments)))
    with card.current():
        checked(
            card.api.cuLaunchKernelEx(
                _configuration(card, groups, items, stream), function, ctypes.addressof(pointers), 0
            )
        )


def copy_view(card: Card, view: View, dense: int, stream: int, *, to_view: bool) -> None:
    """Copy between a view that is not empty and a dense array of its shape."""
    unit = math.gcd(view.dtype.itemsize, view.address, *view.strides)
    axes = [*zip(view.shape, view.strides, strict=True), (view.dtype.itemsize // unit, unit)][::-1]
    count = view.nbytes // unit
    table = [number for axis in axes for number in axis] + [0, 0] * (MAX_RANK + 1 - len(axes))
    function, groups = _helpers(card, unit).function("copy_view"), -(-count // _COPY_GROUP_SIZE)
    arguments = [view.address, dense, count, to_view, len(axes), *table]
    _launch_once(card, function, groups, _COPY_GROUP_SIZE, stream, arguments)


class Launcher:
    def __init__(self, artifact: Artifact, card: Card, timeline: Timeline | None = None) -> None:
        assert isinstance(artifact.code, CudaCode)
        self.artifact, self.code, self.card, self.timeline = artifact, artifact.code, card, timeline
        found = describe_card(card.index)
        newer_by = found.nvidia_capability - self.code.target.nvidia_capability
        if newer_by < 0 or newer_by and self.code.needs_hopper:
            raise Error(
                f"the code for {self.code.target.family} cannot run on {found.device}, which is {found.family}; "
                "compile the kernel again for this card"
            )
        self._module = Module(card, self.code.ptx) if self.code.launches else None
        names = {*[launch.kernel for launch in self.code.launches], *self.code.narrow_kernels}
        self.functions = {name: self._module.function(name) for name in names if self._module}
        self._memory: list[Memory] = []
        self.constants = self._store([np.ascontiguousarray(data) for data in artifact.constants])

    def _store(self, arrays: Sequence[HostArray]) -> list[int]:
        """Their addresses on the card."""
        *starts, size = _offsets([array.nbytes for array in arrays])
        self._memory.append(memory := Memory(self.card, size))
        with self.card.beside_captures():
            for start, array in zip(starts, arrays, strict=True):
                self.card.upload(memory.address + start, array, DEFAULT_STREAM)
        return [memory.address + start for start in starts]

    @cached_property
    def _messages(self) -> int:
        """See assert_passed in helpers.ptx."""
        texts = [self.artifact.signature.name, *self.artifact.failures]
        addresses = self._store([np.frombuffer(text.encode(errors="replace") + b"\0", UINT8) for text in texts])
        return self._store([np.array(addresses, INT64)])[0]

    def raise_failure(self, flag: int, stream: int) -> None:
        """Waits for the stream, unless that is being captured."""
        if is_capturing(stream):
            function = _helpers(self.card, 1).function("assert_passed")
            _launch_once(self.card, function, 1, 1, stream, [flag, self._messages])
            return
        status = np.zeros(FLAG_BYTES // 4, INT32)
        self.card.download(status, flag, stream)
        if status[0]:
            raise self.artifact.failure(int(status[0]), int(status.view(INT64)[1]))


class _Marks:
    """Events in a stream, one before each launch, by which the card times them."""

    def __init__(self, card: Card) -> None:
        self._api = card.api
        self._events: dict[int, Any] = {}

    def record(self, number: int, stream: int) -> None:
        self._events[number] = checked(self._api.cuEventCreate(0))
        checked(self._api.cuEventRecord(self._events[number], stream))

    def finish(self, count: int, stream: int) -> list[Span]:
        self.record(count, stream)
        events, self._events = self._events, {}
        checked(self._api.cuEventSynchronize(events[count]))
        times = [checked(self._api.cuEventElapsedTime(events[min(events)], event)) / 1e3 for event in events.values()]
        for event in events.values():
            checked(self._api.cuEventDestroy(event))
        ran = dict(zip(events, itertools.pairwise(times), strict=False))
        return [ran.get(number, (0.0, 0.0)) for number in range(count)]


class Plan:
    """The launches for one set of sizes, with every argument in place but the addresses that each call brings."""

    def __init__(self, launcher: Launcher, sizes: Sequence[int]) -> None:
        signature, code = launcher.artifact.signature, launcher.code
        self._launcher, self._card, self._sizes = launcher, launcher.card, tuple(sizes)
        self._marks = _Marks(launcher.card) if launcher.timeline else None
        self._checks = any(launch.checks for launch in code.launches)
        values = dict(zip(signature.sizes, sizes, strict=True))
        temporaries = [max(0, evaluate_index(size, values)) for size in code.temporaries]
        *self._starts, self.scratch_bytes = _offsets([*temporaries, FLAG_BYTES if self._checks else 0])

        # One slot each for inputs, outputs, constants, temporaries, the number of a failed check, and sizes.
        arrays = len(signature.inputs) + len(signature.outputs)
        self._first_temporary = arrays + len(launcher.constants)
        flag = self._first_temporary + len(temporaries)
        initial = [*[0] * arrays, *launcher.constants, *self._starts, *sizes]
        self._slots = (ctypes.c_int64 * len(initial))(*initial)
        self._write_addresses = struct.Struct(f"{arrays}q").pack_into
        self._lock = threading.Lock()
        self.in_place = launcher.artifact.in_place
        copies = {pair.copy: pair for pair in self.in_place}
        self._launches: list[tuple[Any, Any, int, InPlace | None, int, object]] = []
        self._stream = DEFAULT_STREAM  # in each launch's configuration
        self._launch_kernel, self._current_context = self._card.api.cuLaunchKernelEx, self._card.api.cuCtxGetCurrent
        functions = [launcher.functions[name] for name in code.kernels_for(values)]
        for number, (launch, function) in enumerate(zip(code.launches, functions, strict=True)):
            groups = evaluate_index(launch.groups, values)
            if groups > _MAX_GROUPS:
                raise Error(f"{groups:,} work-groups are more than the {_MAX_GROUPS:,} that CUDA launches at once")
            if groups > 0:
                first = flag if launch.checks else flag + 1
                pointers = _pointers(self._slots, [*launch.buffers, *range(first, len(initial))])
                config = _configuration(launcher.card, groups, launch.group_size, self._stream)
                address = ctypes.addressof(pointers)
                self._launches.append((config, function, address, copies.get(number), number, pointers))

    def launch(self, addresses: Sequence[int], scratch: int, stream: int) -> None:
        """`addresses` are those of the inputs and outputs, dense and aligned; `scratch` that of `scratch_bytes`."""
        card, marks = self._card, self._marks
        status, context = self._current_context()
        if status or int(context) != card.handle:
            with card.current():
                return self.launch(addresses, scratch, stream)
        if stream and is_capturing(stream):
            _in_graphs.add(self._launcher)
        if self._checks:
            checked(card.api.cuMemsetD32Async(scratch + self._starts[-1], 0, 1, stream))
        with self._lock:
            self._write_addresses(self._slots, 0, *addresses)
            if scratch:
                first = self._first_temporary
                self._slots[first : first + len(self._starts)] = [scratch + start for start in self._starts]
            if stream != self._stream:
                for config, *_ in self._launches:
                    config.hStream = stream
                self._stream = stream
            for config, function, pointers, copy, number, _ in self._launches:
                if copy and addresses[copy.input] == addresses[copy.output]:
                    continue
                if marks:
                    marks.record(number, stream)
                reply = self._launch_kernel(config, function, pointers, 0)
                if reply[0]:
                    checked(reply)
        if marks and self._launcher.timeline:
            spans = marks.finish(len(self._launcher.code.launches), stream)
            self._launcher.timeline.note(self._launcher.artifact, self._sizes, lambda: spans)
        if self._checks:
            self._launcher.raise_failure(scratch + self._starts[-1], stream)
        return None
