"""The CPUs that can be named as targets, and the one this process runs on."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from dataclasses import replace
from pathlib import Path

from tilewright.dsl.errors import Error
from tilewright.runtime.exclusive import exclusive
from tilewright.runtime.targets import CpuTarget

KIB = 1024
# Early Cortex-A53s, which any ARMv8.0 code may meet, can miscompute a 64-bit multiply-add that follows a load.
A53_FIX = "+fix-cortex-a53-835769"


def _features(names: str) -> frozenset[str]:
    return frozenset(names.split())


_V2 = _features("cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3")
_V3 = _V2 | _features("avx avx2 bmi bmi2 f16c fma lzcnt movbe")
_V4 = _V3 | _features("avx512bw avx512cd avx512dq avx512f avx512vl")
_X86_LEVELS = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}
_ARMV8 = _features("fp-armv8 neon")
_ARMV8_2 = _ARMV8 | _features("dotprod fullfp16 lse rcpc rdm")

# Where CPUID reports each feature: by leaf, subleaf and register (0 is eax, 3 is edx), its bit.
CPUID_BITS = {
    (1, 0, 2): {
        "sse3": 0, "pclmul": 1, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22,
        "popcnt": 23, "avx": 28, "f16c": 29,
    },
    (7, 0, 1): {
        "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "adx": 19, "avx512ifma": 21, "avx512cd": 28,
        "avx512bw": 30, "avx512vl": 31,
    },
    (7, 0, 2): {
        "avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "vpclmulqdq": 10, "avx512vnni": 11, "avx512bitalg": 12,
        "avx512vpopcntdq": 14,
    },
    (7, 0, 3): {"avx512fp16": 23},
    (7, 1, 0): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (7, 1, 3): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10},
    (0x80000001, 0, 2): {"sahf": 0, "lzcnt": 5, "prfchw": 8},
}  # fmt: skip
_X86_USABLE = frozenset(name for bits in CPUID_BITS.values() for name in bits)

# Every optional feature that LLVM may use without being asked through an intrinsic. Those that a target does not list
# are switched off, so that its list is all that has to be checked before its code runs.
_OPTIONAL = {
    "x86_64": _X86_USABLE | _features("avx10.1 avx10.2 ccmp cf egpr fma4 ndd nf ppx push2pop2 sse4a tbm xop zu"),
    "aarch64": _ARMV8_2
    | _features("aes bf16 complxnum cssc fp16fml fptoint i8mm lse2 mops pauth rcpc-immo sha3 sme sve sve2"),
}

# Bits of Linux's AT_HWCAP on aarch64.
HWCAP_BITS = {"fp-armv8": 0, "neon": 1, "lse": 8, "fullfp16": 10, "rdm": 12, "rcpc": 15, "dotprod": 20}

# Features, then typical sizes in KiB of the first-level data cache and of one core's share of the second level.
_ARM_CORES = {
    "cortex-a53": (_ARMV8, 32, 128),
    "cortex-a55": (_ARMV8_2, 32, 128),
    "cortex-a57": (_ARMV8, 32, 512),
    "cortex-a72": (_ARMV8, 32, 256),
    "cortex-a73": (_ARMV8, 64, 256),
    "cortex-a75": (_ARMV8_2, 64, 256),
    "cortex-a76": (_ARMV8_2, 64, 256),
    "cortex-a77": (_ARMV8_2, 64, 256),
    "cortex-a78": (_ARMV8_2, 32, 256),
    "cortex-a510": (_ARMV8_2, 32, 128),
    "cortex-a710": (_ARMV8_2, 32, 256),
    "cortex-x1": (_ARMV8_2, 64, 1024),
    "neoverse-n1": (_ARMV8_2, 64, 1024),
    "neoverse-n2": (_ARMV8_2, 64, 1024),
    "neoverse-v1": (_ARMV8_2, 64, 1024),
    "neoverse-v2": (_ARMV8_2, 64, 1024),
}


def _x86(name: str, triple: str, cpu: str, features: frozenset[str], l1: int, l2: int) -> CpuTarget:
    family = max((level for level, needed in _X86_LEVELS.items() if needed <= features), default="x86-64")
    vector_bytes, registers = {"x86-64-v4": (64, 32), "x86-64-v3": (32, 16)}.get(family, (16, 16))
    return CpuTarget(name, family, triple, cpu, features, vector_bytes, registers, l1, l2)


def _arm(name: str, triple: str, cpu: str, features: frozenset[str], l1: int, l2: int) -> CpuTarget:
    return CpuTarget(name, "aarch64", triple, cpu, features, 16, 32, l1, l2)


def _named_cpus() -> dict[str, CpuTarget]:
    targets = [
        _x86(level, "x86_64-unknown-linux-gnu", level, features, 32 * KIB, l2 * KIB)
        for (level, features), l2 in zip(_X86_LEVELS.items(), (256, 512, 1024), strict=True)
    ]
    for level, feature in ("x86-64-v3", "avxvnni"), ("x86-64-v4", "avx512vnni"):
        plain = next(target for target in targets if target.name == level)
        targets.append(replace(plain, name=f"{level}:vnni", features=plain.features | {feature}))
    for system, triple in (
        ("aarch64", "aarch64-unknown-linux-gnu"),
        ("aarch64-android", "aarch64-unknown-linux-android"),
    ):
        targets.append(_arm(system, triple, "generic", _ARMV8, 32 * KIB, 256 * KIB))
        targets.append(_arm(f"{system}:dotprod", triple, "generic", _ARMV8 | {"dotprod"}, 32 * KIB, 256 * KIB))
        for core, (features, l1, l2) in _ARM_CORES.items():
            targets.append(_arm(f"{system}:{core}", triple, core, features, l1 * KIB, l2 * KIB))
    return {target.name: target for target in targets}


NAMED_CPUS = _named_cpus()


def architecture(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")


def platform_of(triple: str) -> str:
    """The architecture and system, in words. Code runs only where both are the same."""
    systems = {"android": "Android", "linux": "Linux", "apple": "macOS", "windows": "Windows"}
    return f"{architecture(triple)} {next((name for key, name in systems.items() if key in triple), triple)}"


def llvm_features(target: CpuTarget) -> str:
    absent = _OPTIONAL[architecture(target.triple)] - target.features
    switches = [f"-{name}" for name in sorted(absent)] + [f"+{name}" for name in sorted(target.features)]
    if target.vector_bytes == 64:
        switches.append("-prefer-256-bit")  # Intel's tuning would otherwise halve some of our vectors
    if architecture(target.triple) == "aarch64" and "lse" not in target.features:
        switches.append(A53_FIX)
    return ",".join(switches)


def _cache_bytes(level: int, default: int) -> int:
    with contextlib.suppress(OSError, ValueError):
        for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
            if int((folder / "level").read_text()) == level and "Instruction" not in (folder / "type").read_text():
                return int((folder / "size").read_text().strip().removesuffix("K")) * KIB or default
    return default


def _arm_host_features() -> frozenset[str]:
    if sys.platform == "darwin":
        return _ARMV8_2
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    capabilities = getauxval(ctypes.c_ulong(16))
    return frozenset(name for name, bit in HWCAP_BITS.items() if capabilities >> bit & 1)


@functools.cache
@exclusive()
def host_cpu() -> CpuTarget:
    from llvmlite import binding

    triple, cpu = binding.get_process_triple(), binding.get_host_cpu_name()
    if architecture(triple) not in _OPTIONAL or "windows" in triple:
        raise Error(f"CPU kernels run on x86-64 and aarch64, under Linux or macOS; this is {platform_of(triple)}")
    l1, l2 = _cache_bytes(1, 32 * KIB), _cache_bytes(2, 512 * KIB)
    if architecture(triple) == "aarch64":
        return _arm("cpu", triple, cpu, _arm_host_features(), l1, l2)
    present = frozenset(name for name, has in binding.get_host_cpu_features().items() if has)
    # Virtual machines can report the model number of a 32-bit core, which LLVM refuses by aborting.
    return _x86("cpu", triple, cpu if "sse4.2" in present else "x86-64", present & _X86_USABLE, l1, l2)


def why_not_runnable(target: CpuTarget) -> str | None:
    """What keeps code for `target` from running in this process, if anything does."""
    host = host_cpu()
    if platform_of(target.triple) != platform_of(host.triple):
        return f"it is for {platform_of(target.triple)}, and this machine is {platform_of(host.triple)}"
    missing = sorted(target.features - host.features)
    return f"this CPU lacks the instructions {', '.join(missing)}" if missing else None
