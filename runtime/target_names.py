"""From the names that users give to targets. pyopencl is imported only for those that need it."""

from __future__ import annotations

import contextlib
import functools

from tilewright.dsl.errors import Error, suggest
from tilewright.runtime.cpus import NAMED_CPUS, host_cpu
from tilewright.runtime.probes import probed
from tilewright.runtime.targets import Target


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
        return probed(describe_device(device))
    if kind == "cuda":
        from tilewright.runtime.cuda.driver import find_card

        return probed(find_card(detail))
    if name == "cpu":
        return host_cpu()
    spelled = kind.replace("_", "-").replace("arm64", "aarch64") + (f":{detail}" if detail else "")
    if spelled not in NAMED_CPUS:
        raise Error(f"unknown target {name!r}. {suggest(name, ['cpu', 'opencl', 'cuda', *NAMED_CPUS])}")
    return NAMED_CPUS[spelled]


def list_targets() -> list[Target]:
    """This CPU, the OpenCL devices in the order that "opencl:<index>" counts them, CUDA's cards, the named CPUs."""
    devices: list[Target] = []
    with contextlib.suppress(Error):
        from tilewright.runtime.opencl.devices import all_devices, describe_device

        devices += map(describe_device, all_devices())
    with contextlib.suppress(Error):
        from tilewright.runtime.cuda.driver import card_count, describe_card

        devices += map(describe_card, range(card_count()))
    return [host_cpu(), *devices, *NAMED_CPUS.values()]
