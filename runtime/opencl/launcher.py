"""One kernel's program, constants and temporaries on one device, and the launches that use them."""

from __future__ import annotations

import functools
import struct
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from tilewright.dsl.dtypes import FLOAT16, FLOAT32, INT32, INT64
from tilewright.dsl.errors import Error
from tilewright.dsl.index import evaluate_index
from tilewright.runtime.artifact import FLAG_BYTES, Artifact, OpenClCode
from tilewright.runtime.memory import HostArray
from tilewright.runtime.opencl.arrays import check_allocation
from tilewright.runtime.opencl.devices import describe_device
from tilewright.runtime.opencl.programs import build_program
from tilewright.runtime.timeline import Span, Timeline

_CHANNEL_TYPES = {FLOAT32: cl.channel_type.FLOAT, FLOAT16: cl.channel_type.HALF_FLOAT}
_FILLED = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
_NULL = struct.pack("P", 0)  # for an empty array; pyopencl 2024.3 does not take None
_RECOMPILE = "compile the kernel again for this device"


class _Geometry(NamedTuple):
    work_items: tuple[int, ...]  # for each launch
    temporaries: tuple[int, ...]  # bytes
    kernels: tuple[str, ...]  # for each launch


def _geometry(artifact: Artifact, sizes: tuple[int, ...]) -> _Geometry:
    assert isinstance(artifact.code, OpenClCode)
    values = dict(zip(artifact.signature.sizes, sizes, strict=True))
    return _Geometry(
        tuple(evaluate_index(launch.groups, values) * launch.group_size for launch in artifact.code.launches),
        tuple(evaluate_index(size, values) for size in artifact.code.temporaries),
        artifact.code.kernels_for(values),
    )


def _spans(events: Mapping[int, cl.Event], count: int) -> list[Span]:
    first = min((event.profile.start for event in events.values()), default=0)
    ran = {n: ((event.profile.start - first) / 1e9, (event.profile.end - first) / 1e9) for n, event in events.items()}
    return [ran.get(number, (0.0, 0.0)) for number in range(count)]


class Launcher:
    def __init__(
        self, artifact: Artifact, context: cl.Context, device: cl.Device, timeline: Timeline | None = None
    ) -> None:
        assert isinstance(artifact.code, OpenClCode)
        self._code = artifact.code
        self._context, self._device, self._in_place = context, device, artifact.in_place
        self._artifact, self._timeline = artifact, timeline
        self._limits = describe_device(device)
        program = build_program(context, device, self._code.source)
        wide = tuple(launch.kernel for launch in self._code.launches)
        variants = {wide, self._code.narrow_kernels or wide}
        self._variants = {names: [cl.Kernel(program, name) for name in names] for names in variants}
        self._kernels = self._variants[wide]
        self._check_limits()
        self._constants = [
            self._image(data) if position in self._code.images else self._constant(data)
            for position, data in enumerate(artifact.constants)
        ]
        self._temporaries: list[cl.Buffer | None] = [None] * len(self._code.temporaries)
        self._argument_count = len(artifact.signature.inputs) + len(artifact.signature.outputs)
        # For each launch, the slots that take the call's own arrays, and which.
        self._slots = [
            [(slot, buffer) for slot, buffer in enumerate(launch.buffers) if buffer < self._argument_count]
            for launch in self._code.launches
        ]
        self._checks = any(launch.checks for launch in self._code.launches)
        self._clear_flags: list[cl.Buffer] = []  # reused, since NVIDIA takes 0.1 to 40 ms to make and free one
        self._geometry_for = functools.lru_cache(256)(functools.partial(_geometry, artifact))
        self._lock = threading.Lock()  # kernel objects hold their arguments
        self._sizes: tuple[int, ...] | None = None
        self._work_items: tuple[int, ...] = ()
        self._last_use: list[cl.Event] = []  # of the temporaries
        self._last_queue: cl.CommandQueue | None = None

    def _check_limits(self) -> None:
        limits, wanted = self._limits, self._code.target
        most_local = max(limits.local_bytes, wanted.large_local_bytes * (limits.family == wanted.family))
        for launch, kernel in zip(self._code.launches, self._kernels, strict=True):
            if launch.group_size > limits.max_group_size:
                raise Error(
                    f"work-groups of {launch.group_size} are more than the {limits.max_group_size} "
                    f"of {limits.device}; {_RECOMPILE}"
                )
            local = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, self._device)
            if local > most_local + 16:  # NVIDIA counts a few bytes of its own
                raise Error(
                    f"{local:,} bytes of local memory are more than the {most_local:,} of {limits.device}; {_RECOMPILE}"
                )

    def _constant(self, data: HostArray) -> cl.Buffer | None:
        check_allocation(self._device, data.nbytes)
        return cl.Buffer(self._context, _FILLED, hostbuf=np.ascontiguousarray(data)) if data.size else None

    def _image(self, data: HostArray) -> cl.Image:
        height, width, _ = data.shape
        widest, tallest = self._limits.max_image_size
        if width > widest or height > tallest:
            raise Error(f"{self._limits.device} cannot hold an image of {width} x {height}; {_RECOMPILE}")
        layout = cl.ImageFormat(cl.channel_order.RGBA, _CHANNEL_TYPES[data.dtype])
        return cl.create_image(self._context, _FILLED, layout, (width, height), hostbuf=np.ascontiguousarray(data))

    def _resize(self, sizes: tuple[int, ...]) -> None:
        """Set every argument that stays the same while the sizes do. Temporaries only grow."""
        self._sizes = None
        self._work_items, needed, names = self._geometry_for(sizes)
        self._kernels = self._variants[names]
        for position, (size, held) in enumerate(zip(needed, self._temporaries, strict=True)):
            if size > (0 if held is None else held.size):
                check_allocation(self._device, size)
                self._temporaries[position] = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
        kept: list[Any] = [_NULL if each is None else each for each in (*self._constants, *self._temporaries)]
        for launch, kernel in zip(self._code.launches, self._kernels, strict=True):
            for slot, buffer in enumerate(launch.buffers):
                if buffer >= self._argument_count:
                    kernel.set_arg(slot, kept[buffer - self._argument_count])
            for slot, size in enumerate(sizes, len(launch.buffers) + launch.checks):
                kernel.set_arg(slot, struct.pack("q", size))
        self._sizes = sizes

    def launch(
        self, queue: cl.CommandQueue, buffers: Sequence[Any], sizes: tuple[int, ...], after: list[cl.Event]
    ) -> list[cl.Event]:
        """Enqueue the kernels on the inputs and outputs in `buffers`; returns the events that follow the last."""
        if self._timeline is None:
            return self._launch(queue, buffers, sizes, after, {})
        # Only a queue that was made for it keeps times.
        queue.finish()
        own = cl.CommandQueue(self._context, self._device, cl.command_queue_properties.PROFILING_ENABLE)
        events: dict[int, cl.Event] = {}
        after = self._launch(own, buffers, sizes, after, events)
        own.finish()
        self._timeline.note(self._artifact, sizes, functools.partial(_spans, events, len(self._kernels)))
        return after

    def _launch(
        self,
        queue: cl.CommandQueue,
        buffers: Sequence[Any],
        sizes: tuple[int, ...],
        after: list[cl.Event],
        events: dict[int, cl.Event],
    ) -> list[cl.Event]:
        """`events` gains that of each launch, by its number."""
        flag = None
        if self._checks:
            status = np.zeros(FLAG_BYTES // 4, INT32)
            try:
                flag = self._clear_flags.pop()
            except IndexError:
                flag = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=status)
        with self._lock:
            if sizes != self._sizes:
                self._resize(sizes)
            if self._temporaries:
                if self._last_queue is not None and self._last_queue is not queue:
                    self._last_queue.flush()
                after = after + self._last_use
            work_items = list(self._work_items)
            for source, result, copy in self._in_place:
                if buffers[source] is buffers[result]:
                    work_items[copy] = 0
            launches = zip(self._code.launches, self._kernels, self._slots, work_items, strict=True)
            for number, (launch, kernel, slots, items) in enumerate(launches):
                if items <= 0:
                    continue
                for slot, buffer in slots:
                    kernel.set_arg(slot, _NULL if buffers[buffer] is None else buffers[buffer])
                if launch.checks:
                    kernel.set_arg(len(launch.buffers), flag)
                after = [cl.enqueue_nd_range_kernel(queue, kernel, (items,), (launch.group_size,), None, after)]
                events[number] = after[0]
            if self._temporaries:
                self._last_use, self._last_queue = after, queue
        if flag is not None:
            cl.enqueue_copy(queue, status, flag, wait_for=after, is_blocking=True)
            if status[0]:
                raise self._artifact.failure(int(status[0]), int(status.view(INT64)[1]))
            self._clear_flags.append(flag)
        return after
