"""Calling CPU code. Python checks a layout of arguments once and writes a plan, which replay.ll then repeats."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
import time
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilewright.dsl.cached import cached_property
from tilewright.dsl.dtypes import DType
from tilewright.dsl.errors import Error
from tilewright.dsl.index import evaluate_index
from tilewright.runtime.arguments import Arguments
from tilewright.runtime.artifact import ENTRY_POINT, TIMED_ENTRY_POINT, Artifact, CpuCode
from tilewright.runtime.cpus import why_not_runnable
from tilewright.runtime.llvm import load_object
from tilewright.runtime.memory import (
    ALIGNMENT,
    HostArray,
    address_of,
    aligned_copy,
    byte_span,
    coincide,
    empty_aligned,
    has_dense_rows,
    is_dense,
    overlap,
)
from tilewright.runtime.perf_map import announce_functions
from tilewright.runtime.sizes import GivenSizes, Shape, Solution
from tilewright.runtime.support import POINTER_BYTES, support, thread_count
from tilewright.runtime.timeline import Span, Timeline

_REMEMBERED_PLANS = 32
_NUMPY_WRITEABLE = 0x400
_NO_MEMORY = -1
_MAX_SCRATCH = 2**62  # more is refused just as surely, and this fits the table
_HEADER = struct.Struct("12q")
_LAYOUT = struct.Struct("3q2i2q")


class _Plan(NamedTuple):
    """See replay.ll."""

    table: int
    allocate: Callable[[], Any] | None  # None for calls with `out`
    fail: Callable[[int], NoReturn]
    keep_alive: object


def _layout(array: HostArray, *, written: bool, known_apart: bool) -> bytes:
    element = ctypes.c_int64.from_address(id(array.dtype) + object.__basicsize__ + POINTER_BYTES).value
    low_bits = array.itemsize - 1 if array.size else 0
    span = (0, 0) if known_apart else byte_span(array)
    fixed = _LAYOUT.pack(id(np.ndarray), element, low_bits, _NUMPY_WRITEABLE * written, array.ndim, *span)
    return fixed + struct.pack(f"{2 * array.ndim}q", *array.shape, *array.strides)


def _element_strides(array: HostArray) -> list[int]:
    """NumPy allows any stride where it cannot matter; generated code gets the dense one there."""
    strides, dense = [], 1
    for extent, stride in zip(reversed(array.shape), reversed(array.strides), strict=True):
        strides.append(stride // array.itemsize if extent > 1 and array.size else dense)
        dense *= extent
    return strides[::-1]


def _fail(artifact: Artifact, scratch_bytes: int, status: int, value: int) -> NoReturn:
    if status == _NO_MEMORY:
        raise Error(f"there is not enough memory for {scratch_bytes:,} bytes of scratch")
    raise artifact.failure(status, value)


def _allocate_all(outputs: Sequence[tuple[Shape, DType]]) -> tuple[HostArray, ...]:
    return tuple([empty_aligned(shape, dtype) for shape, dtype in outputs])


class _LoadedCode:
    def __init__(self, artifact: Artifact, timeline: Timeline | None) -> None:
        assert isinstance(artifact.code, CpuCode)
        self._artifact, self._code, self.in_place = artifact, artifact.code, artifact.in_place
        self._timeline, self._entry = timeline, TIMED_ENTRY_POINT if timeline else ENTRY_POINT
        if problem := why_not_runnable(self._code.target):
            raise Error(
                f"the code for {self._code.target.name} cannot run here: {problem}. "
                "Compile it for another target; `tilewright targets` lists them"
            )
        parts = self._code.parts
        try:
            self._library = load_object(self._code.object_code, [self._entry, *parts], parts.values())
        except RuntimeError as error:
            raise Error(f"the kernel's code cannot be loaded: {error}") from None
        for symbol, object_code in {self._entry: self._code.object_code, **parts}.items():
            announce_functions(artifact.signature.name, object_code, symbol, self._library[symbol])
        self._constants = [
            data if is_dense(data) and address_of(data) % ALIGNMENT == 0 else aligned_copy(data)
            for data in artifact.constants
        ]
        self._addresses = [address_of(data) for data in self._constants]
        if timeline:
            self._times = np.zeros((len(artifact.steps or ()) + 2, 2), np.int64)
            clock = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p)
            self._times[0] = clock.value or 0, time.CLOCK_MONOTONIC
            self._addresses.append(address_of(self._times))

    def _spans(self, left_out: Collection[int]) -> list[Span]:
        spans = itertools.pairwise(((self._times[1:] - self._times[1]) @ [1, 1e-9]).tolist())
        return [(0.0, 0.0) if number in left_out else span for number, span in enumerate(spans)]

    def plan(self, arrays: Sequence[HostArray], solution: Solution, threads: int, *, known_apart: bool) -> _Plan:
        signature = self._artifact.signature
        if self._timeline:
            left_out = [copy for x, y, copy in self.in_place if coincide(arrays[x], arrays[y])]
            self._timeline.note(
                self._artifact, tuple(solution.values.values()), functools.partial(self._spans, left_out)
            )
        shared, each = (
            max(0, evaluate_index(size, solution.values))
            for size in (self._code.shared_scratch, self._code.worker_scratch)
        )
        scratch_bytes = shared + threads * each
        strides = [stride for array in arrays for stride in _element_strides(array)] if self._code.strided else []
        pairs = [(x, y) for x, y, _ in self.in_place if _element_strides(arrays[x]) == _element_strides(arrays[y])]
        parts = [[*solution.values.values()], strides, self._addresses, [*itertools.chain(*pairs)]]
        lists = (ctypes.c_int64 * sum(map(len, parts)))(*itertools.chain(*parts))
        starts = [*itertools.accumulate((8 * len(part) for part in parts), initial=ctypes.addressof(lists))]
        header = _HEADER.pack(
            self._library[self._entry],
            len(signature.inputs),
            len(signature.outputs),
            signature.returns_tuple,
            min(scratch_bytes, _MAX_SCRATCH),
            threads,
            *starts[:3],
            len(self._addresses),
            starts[3],
            len(pairs),
        )
        layouts = (
            _layout(array, written=position >= len(signature.inputs), known_apart=known_apart)
            for position, array in enumerate(arrays)
        )
        table = np.frombuffer(b"".join([header, *layouts]), np.int64).copy()
        fail = functools.partial(_fail, self._artifact, scratch_bytes)
        return _Plan(address_of(table), None, fail, (table, lists, self))


class CpuRunner:
    def __init__(
        self, artifact: Artifact, strided: Callable[[], Artifact | None], timeline: Timeline | None = None
    ) -> None:
        self._arguments = Arguments(artifact.signature)
        self._dense, self._timeline = _LoadedCode(artifact, timeline), timeline
        self._compile_strided = strided
        self._threads = thread_count()
        self._replay = support().replay
        self._plans: list[_Plan] = []
        self._plans_by_sizes: dict[GivenSizes, list[_Plan]] = {}
        self.replay: Callable[[tuple[Any, ...], Any], Any] = types.MethodType(self._replay, self._plans)
        self._scratch_user = support().scratch_user()

    @cached_property
    def _strided(self) -> _LoadedCode | None:
        artifact = self._compile_strided()
        return _LoadedCode(artifact, self._timeline) if artifact else None

    def _plans_for(self, given: GivenSizes) -> list[_Plan]:
        if not given:
            return self._plans
        if given not in self._plans_by_sizes and len(self._plans_by_sizes) >= _REMEMBERED_PLANS:
            self._plans_by_sizes.clear()
        return self._plans_by_sizes.setdefault(given, [])

    def call(self, arrays: tuple[Any, ...], named: dict[str, Any], out: Any, given: GivenSizes) -> Any:
        arguments = self._arguments
        inputs = tuple([arguments.on_host(*item) for item in enumerate(arguments.inputs(arrays, named))])
        passed = arguments.outputs(out)
        outputs = [None if o is None else arguments.on_host(n, o) for n, o in enumerate(passed, len(inputs))]
        result = self._replay(self._plans_for(given), inputs, None if out is None else arguments.result(outputs))
        if result is None:
            result = self._check_and_run(inputs, outputs, given)
        if out is None:
            return result
        results = arguments.outputs(result)
        return arguments.result([new if old is None else old for old, new in zip(passed, results, strict=True)])

    def _check_and_run(self, inputs: tuple[HostArray, ...], passed: list[HostArray | None], given: GivenSizes) -> Any:
        arguments = self._arguments
        solution = arguments.check([*inputs, *passed], given)
        arguments.refuse_overlap(passed)
        wanted = [
            (shape, o.dtype) for shape, o in zip(solution.output_shapes, arguments.signature.outputs, strict=True)
        ]
        outputs = [empty_aligned(*kind) if out is None else out for kind, out in zip(wanted, passed, strict=True)]

        code, usable = self._dense, is_dense
        if any(has_dense_rows(array) and not is_dense(array) for array in (*inputs, *outputs)) and self._strided:
            code, usable = self._strided, has_dense_rows
        sources = tuple([array if usable(array) else aligned_copy(array) for array in inputs])
        every = [*sources, *outputs]
        updated = {(x, y) for x, y, _ in code.in_place if coincide(every[x], every[y])}

        def is_read(position: int, out: HostArray) -> bool:
            return any(overlap(out, source) for n, source in enumerate(sources) if (n, position) not in updated)

        sinks = [
            out if usable(out) and not is_read(position, out) else empty_aligned(*kind)
            for position, (kind, out) in enumerate(zip(wanted, outputs, strict=True), len(sources))
        ]
        used = [*sources, *sinks]
        # The native test compares only the ends of arrays, so it would turn down interleaved views.
        interleaved = any(
            np.may_share_memory(used[n], used[other]) and (other, n) not in updated
            for n in range(len(sources), len(used))
            for other in range(n)
        )
        plan = code.plan(used, solution, self._threads, known_apart=interleaved)
        if self._replay([plan], sources, arguments.result(sinks)) is None:
            raise Error("an argument was changed by another thread during the call")
        for out, sink in zip(outputs, sinks, strict=True):
            if sink is not out:
                np.copyto(out, sink)

        if not interleaved and all(new is old for new, old in zip(used, (*inputs, *outputs), strict=True)):
            if all(out is None for out in passed):
                single = functools.partial(empty_aligned, *wanted[0])
                several = functools.partial(_allocate_all, wanted)
                plan = plan._replace(allocate=several if arguments.signature.returns_tuple else single)
            plans = self._plans_for(given)
            plans[:] = [plan, *plans[: _REMEMBERED_PLANS - 1]]
        return arguments.result(outputs)
