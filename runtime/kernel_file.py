"""Loading kernel files, and saving one kernel for several targets."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tilewright.dsl.errors import Error, user_line
from tilewright.runtime.artifact import CpuCode, CudaCode, Variant
from tilewright.runtime.container import pieces_of, read_variants
from tilewright.runtime.files import write_atomically
from tilewright.runtime.kernel import Kernel, artifact_of, from_bytes, kernel_of, prepare, variant_of

__all__ = ["from_bytes", "load"]  # pickles made by release 0.1.0 look for `from_bytes` here


def save_variants(path: str | os.PathLike[str], kernels: Sequence[Kernel]) -> None:
    """Write one file of `kernels`, which are the same op compiled for different targets."""
    signatures = [artifact_of(kernel).signature for kernel in kernels]
    if len({(each.name, each.input_names, each.inputs, each.outputs) for each in signatures}) != 1:
        listed = "; ".join(map(str, signatures)) or "none"
        raise Error(f"a kernel file holds one op with one signature, but got {listed}")
    write_atomically(path, pieces_of([variant_of(kernel) for kernel in kernels]))


def preference(variant: Variant) -> tuple[int, ...]:
    """Greater is better: CUDA code, OpenCL code for a GPU that is here, CPUs by their instructions, then the rest."""
    if isinstance(variant.dense.code, CpuCode):
        cpu = variant.dense.code.target
        return 1, cpu.vector_bytes, len(cpu.features)
    if isinstance(variant.dense.code, CudaCode):  # the newest that the card can run, if there is one
        return 3, variant.dense.code.target.nvidia_capability
    from tilewright.runtime.opencl.devices import describe_device, device_for

    wanted = variant.dense.code.target
    try:
        found = describe_device(device_for(wanted))
    except Error:
        return (-1,)
    return 2 * (found.is_gpu and wanted.is_gpu), found.device == wanted.device, found.family == wanted.family


def load(path: str | os.PathLike[str]) -> Kernel:
    """Load a kernel file, picking the best of its targets that this machine can run.

    The file holds native code: load only what you would trust as a shared library.
    """
    problems = []
    for variant in sorted(read_variants(path), key=preference, reverse=True):
        kernel = kernel_of(variant)
        try:
            prepare(kernel)
        except Error as error:
            problems.append(error.message)
        else:
            return kernel
    raise Error(f"cannot load {os.fsdecode(path)}: " + "\n  and ".join(dict.fromkeys(problems)), user_line())
