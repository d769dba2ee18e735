"""What the compiler knows about the hardware it generates code for."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.runtime.capabilities import ARM_DOTPROD, DP4A, MMA_SYNC, PMADDWD, VNNI, WGMMA, Capabilities
from tilewright.runtime.costs import AVX2, CPU_DEVICE, NVIDIA, OTHER_GPU, CpuCosts, GpuCosts

CACHE_LINE = 64  # bytes
ACCESS_BYTES = 16  # the widest load or store of one work-item
IMAGE_WIDTH = 1024  # texels in a row of every image; the least that OpenCL guarantees is 2048
_DOTS = {"ssse3": PMADDWD, "dotprod": ARM_DOTPROD}  # by the feature that brings them
_cpu_costs = functools.cache(CpuCosts)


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

    @property
    def has_vnni(self) -> bool:
        return "avx512vnni" in self.features or "avxvnni" in self.features and self.vector_bytes < 64

    def has_masks(self, itemsize: int) -> bool:
        """Whether a masked load or store of such elements is one instruction, not a branch per lane."""
        return "avx512bw" in self.features or "avx" in self.features and itemsize >= 4

    @property
    def can(self) -> Capabilities:
        return Capabilities(
            access_bytes=self.vector_bytes,
            register_bytes=self.vector_bytes,
            wide_windows=True,
            gathers="avx512f" in self.features,
            gapped_stores=self.has_masks(1),
            dot_products=VNNI if self.has_vnni else next((_DOTS[x] for x in _DOTS if x in self.features), {}),
        )

    @property
    def costs(self) -> CpuCosts:
        return AVX2 if self.family == "x86-64-v3" else _cpu_costs(self.vector_bytes // 4)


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
    # What no driver reports, so that `probes` has to try it.
    large_local_bytes: int = 0
    has_async_copies: bool = False
    has_wgmma: bool = False

    @property
    def can(self) -> Capabilities:
        is_ampere = self.nvidia_capability >= 80  # or later
        return Capabilities(
            access_bytes=ACCESS_BYTES,
            narrow_indices=True,
            free_predicates=True,
            max_group_size=self.max_group_size,
            local_bytes=max(self.local_bytes, self.large_local_bytes),
            max_image_size=self.max_image_size,
            async_copies=self.has_async_copies,
            wide_atomics=self.nvidia_capability >= 60,
            peaks=is_ampere,
            quick_exp2=is_ampere,
            warp_size=32 * is_ampere,
            matrix_unit=MMA_SYNC if is_ampere else None,
            group_unit=WGMMA if self.has_wgmma else None,
            dot_products=DP4A if self.nvidia_capability >= 61 else {},
        )

    @property
    def costs(self) -> GpuCosts:
        return NVIDIA if self.nvidia_capability else OTHER_GPU if self.is_gpu else CPU_DEVICE


@dataclass(frozen=True)
class CudaTarget(OpenClTarget):
    """An NVIDIA card that gets the same code, and runs it through CUDA. Its name is "cuda:<index>"."""

    @property
    def index(self) -> int:
        return int(self.name.partition(":")[2])


Target: TypeAlias = CpuTarget | OpenClTarget
