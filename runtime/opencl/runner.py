"""Calling OpenCL code, on host arrays or on device arrays."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyopencl as cl
from pyopencl.array import Array

from tilewright.dsl.dtypes import DType
from tilewright.dsl.errors import Error
from tilewright.runtime.arguments import Arguments
from tilewright.runtime.artifact import Artifact, OpenClCode
from tilewright.runtime.memory import empty_aligned, overlap
from tilewright.runtime.opencl.arrays import Allocator
from tilewright.runtime.opencl.devices import default_queue, device_for, refuse_after_fork
from tilewright.runtime.opencl.launcher import Launcher
from tilewright.runtime.opencl.views import check_access, copy_view, footprint, is_direct, is_whole, placement
from tilewright.runtime.sizes import GivenSizes, Shape, Solution
from tilewright.runtime.timeline import Timeline

_REMEMBERED_QUEUES = 8
_REMEMBERED_PLANS = 256
_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
# A kernel that needs many registers may get smaller work-groups than its device's limit.
_TOO_LARGE = (cl.status_code.INVALID_WORK_GROUP_SIZE, cl.status_code.OUT_OF_RESOURCES)


def _explained(error: cl.Error) -> Error:
    cause = "ran out of memory" if error.code in _OUT_OF_MEMORY else "reported an error"
    advice = ". A schedule with smaller work-groups or tiles may fit" * (error.code in _TOO_LARGE)
    return Error(f"the OpenCL device {cause}: {error}{advice}")


class _Plan(NamedTuple):
    """A checked call whose arrays were all dense, not empty, and on one queue that runs in order."""

    queue: cl.CommandQueue  # held, so that no other queue gets its id
    allocator: Allocator
    launcher: Launcher
    sizes: tuple[int, ...]
    to_allocate: tuple[tuple[Shape, DType], ...]


def _layouts(inputs: int, arrays: Sequence[Array]) -> tuple[Any, ...]:
    return inputs, *[(id(array.queue), array.shape, array.dtype, array.strides, array.offset) for array in arrays]


def _is_unordered(queue: cl.CommandQueue) -> bool:
    return bool(queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)


@contextlib.contextmanager
def _in_order(queue: cl.CommandQueue) -> Iterator[None]:
    """An array's events stand only for writes to it. What keeps a write behind an earlier read is the queue's order."""
    if _is_unordered(queue):
        cl.enqueue_barrier(queue)
    try:
        yield
    finally:
        if _is_unordered(queue):
            cl.enqueue_barrier(queue)


def _needs_no_copy(array: Array, *, written: bool) -> bool:
    return not array.size or is_whole(array) and is_direct(array, written=written)


class OpenClRunner:
    def __init__(self, artifact: Artifact, timeline: Timeline | None = None) -> None:
        assert isinstance(artifact.code, OpenClCode)
        self._arguments = Arguments(artifact.signature)
        self._input_count = len(artifact.signature.inputs)
        self._in_place = artifact.in_place
        self._launcher = functools.lru_cache(_REMEMBERED_QUEUES)(
            functools.partial(Launcher, artifact, timeline=timeline)
        )
        self._allocator = functools.lru_cache(_REMEMBERED_QUEUES)(Allocator)
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        try:
            self._queue = default_queue(device_for(artifact.code.target))
            self._launcher(self._queue.context, self._queue.device)
        except cl.Error as error:
            raise _explained(error) from None

    def replay(self, arrays: tuple[Any, ...], out: Any) -> Any:
        values = arrays if out is None else arrays + out if type(out) is tuple and out else (*arrays, out)
        try:
            plan = self._plans[_layouts(len(arrays), values)]
        except (AttributeError, KeyError):  # host arrays, or a new layout
            return None
        buffers = [
            array.base_data
            for position, array in enumerate(values)
            if array.base_data.size >= array.nbytes and is_direct(array, written=position >= len(arrays))
        ]
        if len(buffers) < len(values):
            return None
        if not plan.to_allocate:
            allocations = [placement(array)[0] for array in values]
            for source, result, _ in self._in_place:
                if buffers[source] is buffers[result]:
                    allocations[source] = -1
            if any(allocations.count(written) > 1 for written in allocations[len(arrays) :]):
                return None
        refuse_after_fork()
        try:
            outputs = [plan.allocator.empty(*kind) for kind in plan.to_allocate] or values[len(arrays) :]
            buffers[len(arrays) :] = [array.base_data for array in outputs]
            after = plan.launcher.launch(plan.queue, buffers, plan.sizes, [e for array in values for e in array.events])
        except cl.Error as error:
            raise _explained(error) from None
        for array in outputs:
            array.events[:] = after
        return self._arguments.result(outputs)

    def _remember(self, values: Sequence[Any], solution: Solution) -> None:
        passed = [value for value in values if value is not None]
        if not passed or len(passed) not in (self._input_count, len(values)):
            return
        if not all(isinstance(a, Array) and a.size and is_whole(a) and a.queue is passed[0].queue for a in passed):
            return
        if (queue := passed[0].queue) is None or _is_unordered(queue):
            return
        dtypes = [described.dtype for described in self._arguments.signature.outputs]
        to_allocate = tuple(zip(solution.output_shapes, dtypes, strict=True)) if len(passed) < len(values) else ()
        allocator = self._allocator(queue)
        launcher = self._launcher(allocator.context, allocator.device)
        if len(self._plans) >= _REMEMBERED_PLANS or all(plan.queue is not queue for plan in [*self._plans.values()]):
            self._plans = {}  # plans keep their queue and its context alive, so only the latest queue has any
        sizes = tuple(solution.values.values())
        self._plans[_layouts(self._input_count, passed)] = _Plan(queue, allocator, launcher, sizes, to_allocate)

    def call(self, arrays: tuple[Any, ...], named: dict[str, Any], out: Any, given: GivenSizes) -> Any:
        refuse_after_fork()
        arguments = self._arguments
        passed = arguments.outputs(out)
        values = [
            value
            if isinstance(value, Array) or value is None and n >= self._input_count
            else arguments.on_host(n, value)
            for n, value in enumerate(arguments.inputs(arrays, named) + passed)
        ]
        solution = arguments.check(values, given)
        resident = [(position, value) for position, value in enumerate(values) if isinstance(value, Array)]
        try:
            queue = self._check_resident(resident)
            with _in_order(queue):
                results = self._run(queue, values, resident, solution)
        except cl.Error as error:
            raise _explained(error) from None
        if not given:
            self._remember(values, solution)
        return arguments.result([new if old is None else old for old, new in zip(passed, results, strict=True)])

    def _check_resident(self, resident: Sequence[tuple[int, Array]]) -> cl.CommandQueue:
        """Returns the queue to run on: the first that a device array has."""
        queue = next((array.queue for _, array in resident if array.queue is not None), self._queue)
        for position, array in resident:
            label = self._arguments.labels[position]
            if array.queue is not queue and array.context != queue.context:
                raise Error(f"{label} is in another OpenCL context than the queue to run on; give all arrays one queue")
            if not array.dtype.isnative:
                raise Error(f"{label} is byte-swapped; copy it with tw.to_device, which converts it")
            check_access(array, label, written=position >= self._input_count)
        return queue

    def _aliased(self, values: Sequence[Any], resident: Sequence[tuple[int, Array]]) -> set[int]:
        """The positions of outputs that overlap an input. Outputs that overlap each other are refused."""
        outputs = values[self._input_count :]
        if any(out is not None and not isinstance(out, Array) for out in outputs):
            self._arguments.refuse_overlap([None if isinstance(out, Array) else out for out in outputs])
        if not resident or resident[-1][0] < self._input_count:
            return set()
        allocations: dict[int, dict[int, Array]] = {}
        for position, array in resident:
            allocations.setdefault(placement(array)[0], {})[position] = array
        aliased: set[int] = set()
        for sharing in allocations.values():
            if len(sharing) == 1 and is_whole(*sharing.values()):
                continue
            prints = {position: footprint(array) for position, array in sharing.items()}
            self._arguments.refuse_overlap([prints.get(n) for n in range(self._input_count, len(values))])
            updated = {(x, y) for x, y, _ in self._in_place if x in sharing and y in sharing}
            updated = {(x, y) for x, y in updated if sharing[x].base_data is sharing[y].base_data}
            pairs = {(x, y) for x in prints for y in prints if x < self._input_count <= y} - updated
            aliased |= {y for x, y in pairs if overlap(prints[x], prints[y])}
        return aliased

    def _run(
        self, queue: cl.CommandQueue, values: Sequence[Any], resident: Sequence[tuple[int, Array]], solution: Solution
    ) -> list[Any]:
        aliased = self._aliased(values, resident)
        allocator = self._allocator(queue)
        launcher = self._launcher(allocator.context, allocator.device)
        after = [event for _, array in resident for event in array.events]
        others = {a.queue for _, a in resident if a.queue is not queue and a.queue is not None} - {queue}
        for other in others:
            after.append(cl.enqueue_marker(other))
            other.flush()

        dense = []  # what the kernels see
        for value in values[: self._input_count]:
            if not isinstance(value, Array):
                dense.append(allocator.upload(value))
                after += dense[-1].events
            elif _needs_no_copy(value, written=False):
                dense.append(value)
            else:
                dense.append(allocator.empty(value.shape, value.dtype))
                after = [copy_view(queue, value, dense[-1], after, to_view=False)]
        results = list(values[self._input_count :])
        for out, shape, described in zip(
            results, solution.output_shapes, self._arguments.signature.outputs, strict=True
        ):
            direct = isinstance(out, Array) and len(dense) not in aliased and _needs_no_copy(out, written=True)
            dense.append(out if direct else allocator.empty(shape, described.dtype))

        after = launcher.launch(queue, [array.base_data for array in dense], tuple(solution.values.values()), after)

        for number, (out, written) in enumerate(zip(results, dense[self._input_count :], strict=True)):
            if out is None:
                out = results[number] = written if resident else empty_aligned(written.shape, written.dtype)
            if not isinstance(out, Array):
                allocator.download(written, out, after)
                continue
            if out is not written and out.size:
                after = [copy_view(queue, out, written, after, to_view=True)]
            out.events[:] = after  # these follow the earlier ones; add_event would wait once there are a dozen
        for _, array in resident:
            if array.queue is None:  # no queue keeps a later write to it behind this call
                queue.flush()
                array.events[:] = after
        for other in others:
            queue.flush()
            cl.enqueue_barrier(other, after)  # its later work must neither miss our writes nor overtake our reads
        return results
