"""Building OpenCL programs, and keeping what was built."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from typing import Any

import pyopencl as cl

from tilewright.dsl.errors import Error
from tilewright.runtime import cache
from tilewright.runtime.opencl.devices import is_pocl, require_usable


def _options(device: cl.Device) -> list[str]:
    """Without the second, float32 division may be 2.5 units in the last place out, and sqrt 3."""
    exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]


def _build(program: cl.Program, device: cl.Device) -> cl.Program:
    # pyopencl's own cache is off: it has no checksums, and a truncated binary crashes some drivers.
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # NVIDIA's log is never empty
        program.build(_options(device), [device], cache_dir=False)  # type: ignore[arg-type]
    return program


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
    try:
        program = _build(cl.Program(context, source), device)
    except cl.Error as error:
        raise Error(
            f"{device.name.strip()} cannot build this kernel; if it was made for another device, compile it again "
            f"for this one. The driver says: {str(error)[:2000]}"
        ) from None
    if cached:
        with contextlib.suppress(cl.Error):
            binaries: Any = program.get_info(cl.program_info.BINARIES)
            cache.store_bytes(key, bytes(binaries[0]))
    return program
