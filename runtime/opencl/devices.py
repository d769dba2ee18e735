"""Finding OpenCL devices, and the queue that each is given."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import threading
from dataclasses import replace

import pyopencl as cl

from tilewright.dsl.errors import Error
from tilewright.runtime.targets import OpenClTarget

_INSTALL = (
    "Install your GPU's OpenCL driver or, to run OpenCL on the CPU, PoCL: "
    "`pip install 'tilewright[pocl]'` or your system's package (pocl-opencl-icd on Debian and Ubuntu). "
    "PoCL also needs a writable home folder, or POCL_CACHE_DIR"
)
_queues: dict[cl.Device, cl.CommandQueue] = {}
_queues_lock = threading.Lock()
_forked_after_use = False


def _note_fork() -> None:
    global _forked_after_use
    _forked_after_use = True


def refuse_after_fork() -> None:
    """Drivers lose their threads in a fork, and the child would wait for them for ever."""
    if _forked_after_use:
        raise Error(
            "OpenCL cannot be used in a process that was forked after its parent used it; "
            'start workers with multiprocessing.get_context("spawn")'
        )


@functools.cache
def all_devices() -> tuple[cl.Device, ...]:
    os.register_at_fork(after_in_child=_note_fork)
    devices: list[cl.Device] = []
    with contextlib.suppress(cl.Error):  # having no platform, or a platform without devices, is an error to OpenCL
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                devices += [device for device in platform.get_devices() if device.available]
    if not devices:
        raise Error(f"there is no OpenCL device. {_INSTALL}")
    return tuple(devices)


def _is_gpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.GPU)


def flaw_of(device: cl.Device) -> str | None:
    """What would make results wrong, or kernels fail to build."""
    needed = cl.device_fp_config.INF_NAN | cl.device_fp_config.ROUND_TO_NEAREST
    if device.single_fp_config & needed != needed:
        return "lacks NaN, infinity or rounding to nearest"
    if device.profile == "EMBEDDED_PROFILE" and "cles_khr_int64" not in device.extensions.split():
        return "lacks the 64-bit integers that sizes and positions need"
    if is_pocl(device) and "x86_64" in device.version and device.version.endswith("-generic"):
        return "is a PoCL that is older than this CPU, and compiles nothing for it (a system's own package may do)"
    return None if device.endian_little else "is big-endian"


def _strength(device: cl.Device) -> tuple[bool, bool, bool, int]:
    discrete = _is_gpu(device) and not device.host_unified_memory
    return not flaw_of(device), _is_gpu(device), discrete, device.max_compute_units


def find_device(wanted: str = "") -> cl.Device:
    """The device with that index, or the best of those with `wanted` in their own or their platform's name."""
    refuse_after_fork()
    devices = all_devices()
    if wanted.isdecimal() and int(wanted) < len(devices):
        matching = [devices[int(wanted)]]
    elif wanted.isdecimal() and len(wanted) < 3:  # a longer number is a model, as in "opencl:4090"
        matching = []
    else:
        matching = [device for device in devices if wanted.lower() == device.name.strip().lower()] or [
            device for device in devices if wanted.lower() in f"{device.name} {device.platform.name}".lower()
        ]
    if not matching:
        listed = "; ".join(f"opencl:{number} is {device.name.strip()}" for number, device in enumerate(devices))
        raise Error(f"no OpenCL device matches {wanted!r}: {listed}")
    return max(matching, key=_strength)


def is_pocl(device: cl.Device) -> bool:
    return "Portable Computing Language" in device.platform.name


def require_usable(device: cl.Device) -> None:
    if flaw := flaw_of(device):
        raise Error(f"{device.name.strip()} {flaw}; choose another target from `tilewright targets`")
    # Without a linker PoCL builds a program, then aborts the process at its first launch.
    if is_pocl(device) and not _is_gpu(device) and not shutil.which("ld"):
        raise Error(
            "PoCL needs the linker `ld` on PATH, with the C development files; "
            "on Debian and Ubuntu: apt install binutils gcc libc6-dev"
        )


@functools.cache
def describe_device(device: cl.Device) -> OpenClTarget:
    capability = 0
    if "cl_nv_device_attribute_query" in device.extensions:
        capability = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
    return OpenClTarget(
        name=f"opencl:{device.name.strip()}",
        family=f"sm_{capability}" if capability else "opencl",
        device=device.name.strip(),
        driver=device.driver_version,
        is_gpu=_is_gpu(device),
        compute_units=device.max_compute_units,
        max_group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        max_allocation_bytes=device.max_mem_alloc_size,
        has_fp64="cl_khr_fp64" in device.extensions,
        max_image_size=(device.image2d_max_width, device.image2d_max_height) if device.image_support else (0, 0),
        nvidia_capability=capability,
    )


def device_for(target: OpenClTarget) -> cl.Device:
    """The device that a kernel was compiled for or, on a machine without it, the best there is."""
    refuse_after_fork()
    reported = replace(target, large_local_bytes=0, has_async_copies=False, has_wgmma=False)

    def likeness(device: cl.Device) -> tuple[object, ...]:
        found = describe_device(device)
        return found is target, found == reported, found.device == target.device, *_strength(device)

    return max(all_devices(), key=likeness)


def default_queue(device: cl.Device) -> cl.CommandQueue:
    """The in-order queue that copies and kernels share, unless the caller's arrays bring their own."""
    with _queues_lock:
        if device not in _queues:
            _queues[device] = cl.CommandQueue(cl.Context([device]))
        return _queues[device]


def is_default_queue(queue: cl.CommandQueue) -> bool:
    return queue == _queues.get(queue.device)
