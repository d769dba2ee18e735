"""The C interface of a kernel: its names, parameters and status codes, for the header and the code behind it."""

from __future__ import annotations

import enum
from typing import NamedTuple

from tilewright.dsl.dtypes import DType, is_narrow_float
from tilewright.dsl.spec import Spec
from tilewright.export.names import function_name, identifier
from tilewright.runtime.artifact import Artifact, Variant


class Status(enum.IntEnum):
    """Programs are compiled against these numbers, so they never change."""

    OK = 0
    BAD_POINTER = 1
    BAD_SIZE = 2
    BAD_STRIDES = 3
    OVERLAP = 4
    NO_MEMORY = 5
    BAD_CONTEXT = 6
    UNSUPPORTED_CPU = 7
    SMALL_BUFFER = 8


MEANINGS = {
    Status.OK: "success",
    Status.BAD_POINTER: "an argument is null or misaligned, or the flags of an OpenCL buffer forbid its use",
    Status.BAD_SIZE: "a size, or an extent that follows from it, is negative or too large",
    Status.BAD_STRIDES: "a last axis is not dense, an output has a stride of 0, or this kernel takes no strides",
    Status.OVERLAP: "an output overlaps another array",
    Status.NO_MEMORY: "there is not enough memory",
    Status.BAD_CONTEXT: "the context has too little scratch memory, or an invalid number of workers",
    Status.UNSUPPORTED_CPU: "this CPU lacks instructions that the kernel was compiled for",
    Status.SMALL_BUFFER: "an OpenCL buffer is smaller than its array",
}
UNKNOWN_STATUS = "unknown status"
FIRST_OWN_STATUS = 100


def c_type(dtype: DType) -> str:
    if is_narrow_float(dtype):
        return f"tilewright_{dtype.name}"
    special = {"float32": "float", "float64": "double", "bool": "bool"}
    return special.get(dtype.name, f"{dtype.name}_t")


class Tensor(NamedTuple):
    name: str  # the user's
    spec: Spec
    written: bool
    data: str  # this and the rest are names of parameters
    strides: str
    shape: str


def shape_parameter(name: str, output: Tensor) -> str:
    return f"int64_t {name}[{output.spec.ndim}]" if output.spec.ndim else f"int64_t *{name}"


class Interface:
    def __init__(self, variant: Variant, name: str | None) -> None:
        self.artifact = variant.dense
        signature = self.artifact.signature
        self.name = function_name(signature.name, name)
        taken = {"context", "workers", "bytes", "program", "queue", f"{self.name}_program"}

        def claim(wanted: str) -> str:
            chosen = identifier(wanted, taken)
            taken.add(chosen)
            return chosen

        names = signature.input_names + signature.output_names
        data = [claim(each) for each in names]
        self.sizes = [claim(var.name) for var in signature.sizes]
        self.tensors = [
            Tensor(
                each, described, n >= len(signature.inputs), data[n], claim(f"{each}_strides"), claim(f"{each}_shape")
            )
            for n, (each, described) in enumerate(zip(names, signature.inputs + signature.outputs, strict=True))
        ]
        self.outputs = self.tensors[len(signature.inputs) :]
        # The kernel's own statuses: one for each requirement on its sizes, then one for each check that it runs.
        self.own_meanings = [f"{message} (requires {cond})" for cond, message in signature.requirements]
        self.own_meanings += dict.fromkeys(text for artifact in variant if artifact for text in artifact.failures)

    def statuses(self, artifact: Artifact) -> list[int]:
        """The status for each result of generated code. Dense and strided code may number checks differently."""
        return [0, *(FIRST_OWN_STATUS + self.own_meanings.index(text) for text in artifact.failures)]

    @property
    def meanings(self) -> dict[int, str]:
        return {int(code): text for code, text in MEANINGS.items()} | dict(
            enumerate(self.own_meanings, FIRST_OWN_STATUS)
        )
