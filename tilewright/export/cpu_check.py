"""LLVM IR that asks the running CPU whether it has a target's instructions."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.runtime.cpus import CPUID_BITS, HWCAP_BITS, architecture
from tilewright.runtime.targets import CpuTarget

_OSXSAVE = 1 << 27
_SAVED_STATE = {"avx": 0b110, "avx512f": 0b1110_0110}  # the registers that the system must save, in XCR0

# Inline assembly would need an x86 assembler in LLVM, which it lacks on other hosts, so these are machine code.
#   cpuid:  push rbx; r8 = rdx; eax = edi; ecx = esi; cpuid; r8[0..3] = eax, ebx, ecx, edx; pop rbx; ret
#   xgetbv: ecx = 0; xgetbv; ret
_X86_HELPERS = r"""
define weak hidden void @tilewright1_cpuid(i32, i32, ptr) naked noinline #0 prologue [27 x i8]
    c"\53\49\89\d0\89\f8\89\f1\0f\a2\41\89\00\41\89\58\04\41\89\48\08\41\89\50\0c\5b\c3" {
  unreachable
}
define weak hidden i32 @tilewright1_xgetbv() naked noinline #0 prologue [6 x i8] c"\31\c9\0f\01\d0\c3" {
  unreachable
}

; One register of a leaf, or 0 if the CPU has no such leaf.
define internal i32 @export.cpuid(i32 %leaf, i32 %subleaf, i32 %register) #0 {
  %registers = alloca [4 x i32]
  %range = and i32 %leaf, -2147483648
  call void @tilewright1_cpuid(i32 %range, i32 0, ptr %registers)
  %highest = load i32, ptr %registers
  call void @tilewright1_cpuid(i32 %leaf, i32 %subleaf, ptr %registers)
  %at = getelementptr i32, ptr %registers, i32 %register
  %reported = load i32, ptr %at
  %exists = icmp ule i32 %leaf, %highest
  %bits = select i1 %exists, i32 %reported, i32 0
  ret i32 %bits
}
"""


def _mask(bits: Mapping[str, int], target: CpuTarget) -> int:
    return sum(1 << bit for name, bit in bits.items() if name in target.features)


def cpu_check_ir(target: CpuTarget) -> str:
    """Defines `i1 @export.cpu_fits()`."""
    if architecture(target.triple) == "aarch64":
        helpers = "declare i32 @getauxval(i64)\n"  # the features that we use are all in the lower half
        queries = [("@getauxval(i64 16)", _mask(HWCAP_BITS, target))]
    else:
        helpers = _X86_HELPERS
        queries = [
            (f"@export.cpuid(i32 {leaf}, i32 {subleaf}, i32 {register})", _mask(bits, target))
            for (leaf, subleaf, register), bits in CPUID_BITS.items()
        ]
        for feature, state in _SAVED_STATE.items():
            if feature in target.features:
                queries += [("@export.cpuid(i32 1, i32 0, i32 2)", _OSXSAVE), ("@tilewright1_xgetbv()", state)]
    lines = ["define internal i1 @export.cpu_fits() #0 {"]
    for n, (query, mask) in enumerate(dict.fromkeys(queries)):
        if mask:
            lines += [
                f"%bits{n} = call i32 {query}",
                f"%present{n} = and i32 %bits{n}, {mask}",
                f"%all{n} = icmp eq i32 %present{n}, {mask}",
                f"br i1 %all{n}, label %passed{n}, label %lacking",
                f"passed{n}:",
            ]
    return helpers + "\n".join([*lines, "ret i1 true", "lacking:", "ret i1 false", "}\n"])
