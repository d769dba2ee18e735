"""Building OpenCL programs, and keeping what was built."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import warnings
from typing import Any

import pyopencl as cl

from tilewright.dsl.errors import Error
from tilewright.runtime import cache
from tilewright.runtime.artifact import HOPPER_MACRO, HOPPER_MARK
from tilewright.runtime.opencl.devices import is_pocl, require_usable


def _options(device: cl.Device) -> list[str]:
    """Without the second, float32 division may be 2.5 units in the last place out, and sqrt 3."""
    exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]


def binary_of(program: cl.Program) -> bytes:
    """On NVIDIA's cards, PTX."""
    binaries: Any = program.get_info(cl.program_info.BINARIES)
    return bytes(binaries[0])


def _build(program: cl.Program, device: cl.Device, *options: str) -> cl.Program:
    # pyopencl's own cache is off: it has no checksums, and a truncated binary crashes some drivers.
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # NVIDIA's log is never empty
        program.build([*_options(device), *options], [device], cache_dir=False)  # type: ignore[arg-type]
    return program


def _uncovered(ptx: bytes) -> bytes:
    """With the instructions that were hidden in comments, for the target that has them."""
    ptx, targets = re.subn(rb"(?m)^\.target sm_90\b", b".target sm_90a", ptx)
    if targets != 1 or HOPPER_MARK.encode() not in ptx:
        raise Error("it needs one of NVIDIA's Hopper cards")
    return ptx.replace(HOPPER_MARK.encode(), b"")


def build_from_source(context: cl.Context, device: cl.Device, source: str) -> cl.Program:
    try:
        if HOPPER_MARK not in source:
            return _build(cl.Program(context, source), device)
        alone = context if context.num_devices == 1 else cl.Context([device])  # so that there is one binary
        covered = _build(cl.Program(alone, source), device, f"-D{HOPPER_MACRO}")
        return _build(cl.Program(context, [device], [_uncovered(binary_of(covered))]), device)
    except (cl.Error, Error) as error:
        raise Error(
            f"{device.name.strip()} cannot build this kernel; if it was made for another device, compile it again "
            f"for this one. The driver says: {str(error)[:2000]}"
        ) from None


@functools.lru_cache(64)
def build_program(context: cl.Context, device: cl.Device, source: str) -> cl.Program:
    require_usable(device)
    # PoCL has a disk cache of its own, and asking it for a binary costs a second compile.
    cached = context.num_devices == 1 and not is_pocl(device)
    options = [*_options(device), os.environ.get("PYOPENCL_BUILD_OPTIONS", "")]  # pyopencl appends these itself
    key = f"opencl {device.platform.version} {device.name} {device.driver_version} {options} {source}"
    if cached and (binary := cache.fetch_bytes(key)):
        with contextlib.suppress(cl.Error):
            return _build(cl.Program(context, [device], [binary]), device)
    program = build_from_source(context, device, source)
    if cached:
        with contextlib.suppress(cl.Error):
            cache.store_bytes(key, binary_of(program))
    return program
