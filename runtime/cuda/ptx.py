"""From OpenCL C to PTX that CUDA can launch. Only this needs OpenCL, and only when compiling."""

from __future__ import annotations

import re
from dataclasses import replace

from tilewright.dsl.errors import Error
from tilewright.runtime.artifact import Artifact, CudaCode, OpenClCode
from tilewright.runtime.targets import OpenClTarget

# OpenCL's driver passes the first group and the global offset in three registers each, which CUDA's leaves unset.
# All are 0, but the offset is what hides values from the optimiser, so it becomes a zero that only the launch reveals.
_ENVIRONMENT = {f"%envreg{number}": "0" if number < 3 else "%ctaid.y" for number in range(6)}
_NO_COMPILER = (
    "compiling for CUDA needs NVIDIA's OpenCL compiler, which lists no {device}. It is the file "
    "libnvidia-opencl.so.1 of the driver (nvidia-opencl-icd on Debian, libnvidia-compute on Ubuntu). If that is "
    "installed, as in most containers, name it: echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd. "
    "A saved kernel runs without it"
)


def for_cuda(binary: bytes) -> str:
    """The binary of an OpenCL program, which on NVIDIA's cards is PTX, without what only OpenCL provides."""
    ptx, targets = re.subn(r"(?m)^(\.target \w+).*$", r"\1", binary.rstrip(b"\0").decode(errors="replace"))
    if targets != 1:
        raise Error("NVIDIA's OpenCL compiler gave no PTX; use target='opencl'")

    def value(register: re.Match[str]) -> str:
        if register[0] not in _ENVIRONMENT:
            raise Error(f"this driver's PTX reads {register[0]}, which CUDA does not set; use target='opencl'")
        return _ENVIRONMENT[register[0]]

    return re.sub(r"%envreg\d+", value, ptx)


def _binary(source: str, target: OpenClTarget) -> bytes:
    import pyopencl as cl

    from tilewright.runtime.opencl.devices import default_queue, describe_device, device_for
    from tilewright.runtime.opencl.programs import binary_of, build_program

    try:
        device = device_for(target)
    except Error as error:
        raise Error(f"{_NO_COMPILER.format(device=target.device)} ({error.message.partition('. ')[0]})") from None
    if describe_device(device).nvidia_capability != target.nvidia_capability:
        raise Error(_NO_COMPILER.format(device=target.device))
    try:
        return binary_of(build_program(default_queue(device).context, device, source))
    except cl.Error as error:
        raise Error(f"NVIDIA's OpenCL compiler cannot start on {target.device}: {error}") from None


def with_ptx(artifact: Artifact) -> Artifact:
    code = artifact.code
    assert isinstance(code, OpenClCode)
    ptx = for_cuda(_binary(code.source, code.target)) if code.launches else ""
    return replace(artifact, code=CudaCode(**vars(code), ptx=ptx))
