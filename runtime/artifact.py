"""What the code generator hands to the runtime, and what a kernel file stores.

A CPU object exports the function `int32_t tw_entry(tw_frame *frame)`:

    typedef void (*tw_task)(void *closure, int64_t begin, int64_t end, int64_t worker);
    typedef struct {
        void *const *buffers;    // inputs, outputs, then constants (those aligned to 64 bytes)
        const int64_t *sizes;    // in the order of Signature.sizes
        const int64_t *strides;  // strided code only: in elements, every axis of every input, then of every output
        char *scratch;           // aligned to 64: shared_scratch bytes, then worker_scratch bytes for each worker
        void (*parallel_for)(void *pool, tw_task task, void *closure, int64_t count);
        void *pool;
        int32_t version;         // FRAME_VERSION
        int32_t size;            // of this struct, in bytes
        int64_t bad_value;       // since version 2: written by a failed check that has a value
    } tw_frame;

Saved machine code reads these at fixed offsets, so a field never moves: a new one goes at the end, with a new version.

`parallel_for` covers [0, count) with disjoint ranges and returns when all are done; tasks that run at once get
different `worker` numbers. The result is 0, or n if the check described by `Artifact.failures[n - 1]` failed.
The caller has checked shapes and requirements, that data is aligned to its element size, that last axes are dense,
and that no output overlaps another array, unless it is the very input that `Artifact.in_place` pairs it with.

`tw_timed` does the same, and takes one more buffer after the constants: the address of `clock_gettime`, the number of
a clock, then room for a `timespec` before each step and one after the last.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tilewright.dsl.errors import Error
from tilewright.dsl.index import Cond, Index, Var, evaluate_index
from tilewright.dsl.spec import Spec
from tilewright.dsl.tensors import Program
from tilewright.runtime.targets import CpuTarget, OpenClTarget

ENTRY_POINT, TIMED_ENTRY_POINT = "tw_entry", "tw_timed"
FRAME_VERSION = 2
OLDEST_FRAME = 1  # that generated code still works with
FLAG_BYTES = 16  # on a GPU: the number of a failed check as an int32, then at offset 8 its value
# NVIDIA's OpenCL compiler refuses Hopper's own instructions, so each stands in a comment that starts with the mark.
# To build such a source: define the macro, take the marks out of the PTX, set its target to sm_90a, and build that.
HOPPER_MARK, HOPPER_MACRO = "//sm_90a", "TW_UNCOVERS_HOPPER"
NARROW_LIMIT = 2**31 - 2**10  # leaves room for the lanes of an access


@dataclass(frozen=True)
class Signature:
    name: str
    input_names: tuple[str, ...]
    inputs: tuple[Spec, ...]
    output_names: tuple[str, ...]
    outputs: tuple[Spec, ...]
    returns_tuple: bool
    sizes: tuple[Var, ...]
    requirements: tuple[tuple[Cond, str], ...]  # what the sizes must satisfy, and the message if they do not
    attributes: Mapping[str, Any]

    def __str__(self) -> str:
        def spell(described: Spec) -> str:
            return f"{described.dtype}[{', '.join(map(str, described.shape))}]"

        inputs = (f"{name}: {spell(described)}" for name, described in zip(self.input_names, self.inputs, strict=True))
        return f"{self.name}({', '.join(inputs)}) -> {', '.join(map(spell, self.outputs))}"


def signature_of(program: Program) -> Signature:
    return Signature(
        program.name,
        tuple(array.name for array in program.inputs),
        program.input_specs,
        tuple(array.name for array in program.outputs),
        program.output_specs,
        program.returns_tuple,
        program.sizes,
        program.requirements,
        program.attributes,
    )


@dataclass(frozen=True)
class CpuCode:
    target: CpuTarget
    strided: bool  # whether it reads `frame->strides`; if not, every array is dense
    object_code: bytes
    shared_scratch: Index  # bytes, a multiple of 64
    worker_scratch: Index  # likewise
    llvm_ir: str | bytes  # what `object_code` was compiled from, for export: text, or bitcode once it has been saved
    parts: Mapping[str, bytes] = field(default_factory=dict)  # further objects, each by a function that it defines


@dataclass(frozen=True)
class Launch:
    """One enqueue of `groups * group_size` work-items, in one dimension. No groups means nothing to do.

    The kernel's arguments are `buffers`, then a `__global int *` to FLAG_BYTES for a failed check if `checks`,
    then each of Signature.sizes as a `long`.
    """

    kernel: str
    buffers: tuple[int, ...]  # positions in: inputs, outputs, constants, temporaries
    checks: bool
    groups: Index
    group_size: int


@dataclass(frozen=True)
class OpenClCode:
    """Every array is dense and starts at the beginning of its buffer."""

    target: OpenClTarget
    source: str
    launches: tuple[Launch, ...]
    temporaries: tuple[Index, ...]  # bytes
    images: frozenset[int] = frozenset()  # constants, by position, of shape (height, width, 4) passed as image2d_t
    narrow_kernels: tuple[str, ...] = ()  # for each launch, the same with 32-bit indices, if sizes are symbolic
    reach: tuple[Index, ...] = ()  # those serve the calls in which all of these are below NARROW_LIMIT

    @property
    def needs_hopper(self) -> bool:
        return HOPPER_MARK in self.source

    def kernels_for(self, sizes: Mapping[Var, int]) -> tuple[str, ...]:
        """The name of each launch's kernel."""
        if self.narrow_kernels and all(evaluate_index(bound, sizes) < NARROW_LIMIT for bound in self.reach):
            return self.narrow_kernels
        return tuple(launch.kernel for launch in self.launches)


@dataclass(frozen=True, kw_only=True)
class CudaCode(OpenClCode):
    ptx: str  # made from `source`, with the same kernels and arguments


class InPlace(NamedTuple):
    """An output that may be given the same array as an input. Both are positions among the inputs and outputs."""

    input: int
    output: int
    copy: int  # the step that is then left out: by CPU code itself, and on a GPU by whoever launches the steps


class StepNote(NamedTuple):
    """What the profiler says of a step: a function that CPU code calls, or a launch."""

    stage: str
    origin: str  # the stage of the op that it is, or that the compiler added it for
    fused: tuple[str, ...]  # the other stages of the op that it computes
    operations: Index | None  # None if they depend on the data
    traffic: Index  # bytes of whole arrays that it must read or write


@dataclass(frozen=True)
class Artifact:
    signature: Signature
    code: CpuCode | OpenClCode
    constants: tuple[npt.NDArray[Any], ...]
    failures: tuple[str, ...]
    schedule: str  # the directives that were used, as a schedule file
    schedule_origin: str  # where they came from, in words
    sources: Mapping[str, str]  # by kind, those that are cheap to keep: "axes", "loops"
    in_place: tuple[InPlace, ...] = ()
    steps: tuple[StepNote, ...] | None = None  # None in the files of release 0.1.0
    lines: Mapping[str, str] = field(default_factory=dict)  # see Program
    value_dtypes: tuple[str, ...] = ()  # by failure, that of the value which it reports, or ""

    def failure(self, code: int, bits: int) -> Error:
        """For a failed check. Its value is in the low bytes of `bits`."""
        message = self.failures[code - 1]
        if code <= len(self.value_dtypes) and self.value_dtypes[code - 1]:
            value = np.frombuffer(bits.to_bytes(8, "little", signed=True), self.value_dtypes[code - 1])[0]
            message += f"; the value was {value!s}"
        return Error(message)


class Variant(NamedTuple):
    """A kernel for one target: its code for dense arrays and, on a CPU, its code for views."""

    dense: Artifact
    strided: Artifact | None
