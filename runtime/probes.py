"""What an NVIDIA card can do beyond what its driver reports. Small kernels find out, once for each driver."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tilewright.dsl.errors import Error
from tilewright.runtime import cache
from tilewright.runtime.targets import OpenClTarget

_Target = TypeVar("_Target", bound=OpenClTarget)
_LOCAL_KILOBYTES = (226, 162, 98)  # of Hopper, the A100 and later consumer cards, less one for the driver
_ITEMS = 128


def _works(device: Any, source: str) -> bool:
    """In a context of its own, which a failure may leave unusable."""
    import pyopencl as cl

    from tilewright.runtime.opencl.programs import build_from_source

    try:
        queue = cl.CommandQueue(cl.Context([device]))
    except cl.Error as error:
        raise Error(str(error)) from None
    try:
        right = np.full(_ITEMS, 7, np.int32)
        buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=right)
        cl.Kernel(build_from_source(queue.context, device, source), "probe")(queue, (_ITEMS,), (_ITEMS,), buffer)
        cl.enqueue_copy(queue, right, buffer)
    except (cl.Error, Error):
        return False
    return bool((right == 1).all())


def _probe(target: OpenClTarget, source: str) -> dict[str, int]:
    from tilewright.runtime.opencl.devices import describe_device, device_for

    device = device_for(target)
    if describe_device(device).nvidia_capability != target.nvidia_capability:
        raise Error(f"OpenCL does not list {target.device}")

    def works(name: str, value: int = 1) -> bool:
        section = source.partition(f"#ifdef {name}\n")[2].partition("#endif")[0]
        return _works(device, f"#define {name} {value}\n{section}")

    return {
        "large_local_bytes": next((size << 10 for size in _LOCAL_KILOBYTES if works("LOCAL_BYTES", size << 10)), 0),
        "has_async_copies": works("ASYNC_COPIES"),
        "has_wgmma": target.nvidia_capability == 90 and works("WGMMA"),
    }


def probed(target: _Target) -> _Target:
    """The target with what was found. Where nothing can be tried, nothing can be compiled either."""
    if target.nvidia_capability < 80:
        return target
    source = Path(__file__).with_name("probes.cl").read_text("utf-8")
    key = f"probes {target.device} {target.driver} {source}"
    if (found := cache.fetch_bytes(key)) is None:
        try:
            found = json.dumps(_probe(target, source)).encode()
        except (Error, ImportError):
            return target
        cache.store_bytes(key, found)
    return replace(target, **json.loads(found))
