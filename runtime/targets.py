"""What the compiler knows about the hardware it generates code for."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.dsl.errors import Error, suggest

CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class CpuTarget:
    name: str  # as a user would write it: "cpu", "x86-64-v3", "aarch64:cortex-a76"
    family: str  # names the shipped schedule file: "x86-64-v3", "aarch64"
    triple: str
    cpu: str  # LLVM's name for the core
    features: frozenset[str]  # every LLVM feature that generated code may use, without the "+"
    vector_bytes: int
    vector_registers: int
    l1_bytes: int
    l2_bytes: int

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or self.triple.startswith("aarch64")

    def has_masks(self, itemsize: int) -> bool:
        """Whether a masked load or store of such elements is one instruction, not a branch per lane."""
        return "avx512bw" in self.features or "avx" in self.features and itemsize >= 4


@dataclass(frozen=True)
class OpenClTarget:
    name: str  # "opencl:<device name>"
    family: str  # names the shipped schedule file: "sm_90" and the like for NVIDIA, else "opencl"
    device: str
    driver: str
    is_gpu: bool
    compute_units: int
    max_group_size: int
    local_bytes: int
    max_allocation_bytes: int
    has_fp64: bool
    max_image_size: tuple[int, int]  # width and height; zeros without image support
    nvidia_capability: int  # 90 for sm_90; 0 for other makers


Target: TypeAlias = CpuTarget | OpenClTarget


def resolve_target(name: str) -> Target:
    """The target that a user's `name` stands for. LLVM aborts on some unknown names, so none gets past here."""
    if not isinstance(name, str):
        raise Error(f'a target is a name such as "cpu" or "opencl", not {name!r}')
    return _resolve(name.strip().lower())


@functools.cache
def _resolve(name: str) -> Target:
    kind, _, detail = (part.strip() for part in name.partition(":"))
    if kind == "opencl":
        from tilewright.runtime.opencl.devices import describe_device, find_device, require_usable

        device = find_device(detail)
        require_usable(device)
        return describe_device(device)
    from tilewright.runtime.cpus import NAMED_CPUS, host_cpu

    if name == "cpu":
        return host_cpu()
    spelled = kind.replace("_", "-").replace("arm64", "aarch64") + (f":{detail}" if detail else "")
    if spelled not in NAMED_CPUS:
        raise Error(f"unknown target {name!r}. {suggest(name, ['cpu', 'opencl', *NAMED_CPUS])}")
    return NAMED_CPUS[spelled]


def list_targets() -> list[Target]:
    """This CPU, the OpenCL devices in the order that "opencl:<index>" counts them, then the named CPUs."""
    from tilewright.runtime.cpus import NAMED_CPUS, host_cpu

    devices: list[Target] = []
    with contextlib.suppress(Error):
        from tilewright.runtime.opencl.devices import all_devices, describe_device

        devices += map(describe_device, all_devices())
    return [host_cpu(), *devices, *NAMED_CPUS.values()]
