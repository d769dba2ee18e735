"""NVIDIA's driver: its cards, and memory and code on them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.dsl.errors import Error
from tilewright.runtime.memory import HostArray, address_of
from tilewright.runtime.targets import CudaTarget

DEFAULT_STREAM = 0
_NEWER_DRIVER = "Install a newer NVIDIA driver, or compile the kernel again on this machine"
_ADVICE = {
    "CUDA_ERROR_NOT_INITIALIZED": 'After a fork CUDA is unusable; start workers with get_context("spawn")',
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": _NEWER_DRIVER,
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND": "Install the driver's libnvidia-ptxjitcompiler",
    "CUDA_ERROR_INVALID_PTX": "If the kernel was made for another card, compile it again for this one",
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "The kernel was made for another card; compile it again for this one",
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "A schedule with smaller work-groups or tiles may fit",
}


def checked(reply: tuple[Any, ...]) -> Any:
    """The value, if any, in what a function of the driver returned."""
    if status := reply[0]:
        raise Error(f"the CUDA device reported {status.name}. {_ADVICE.get(status.name, '')}".rstrip(". "))
    return reply[1] if len(reply) > 1 else None


@functools.cache
def driver() -> Any:
    try:
        api = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise Error("the target cuda needs NVIDIA's cuda-bindings: pip install 'tilewright[cuda]'") from None
    try:
        (status,) = api.cuInit(0)
    except (RuntimeError, OSError):
        raise Error(
            "the target cuda needs NVIDIA's driver, and libcuda was not found: install the driver or, "
            "in a container, pass the card in (docker run --gpus all)"
        ) from None
    if status.name == "CUDA_ERROR_NO_DEVICE":
        raise Error("NVIDIA's driver finds no card; see what nvidia-smi lists, and CUDA_VISIBLE_DEVICES")
    checked((status,))
    return api


def card_count() -> int:
    return int(checked(driver().cuDeviceGetCount()))


@functools.cache
def describe_card(index: int) -> CudaTarget:
    api = driver()
    device = checked(api.cuDeviceGet(index))

    def attribute(name: str) -> int:
        key = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(api.cuDeviceGetAttribute(key, device)))

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    version = checked(api.cuDriverGetVersion())
    return CudaTarget(
        name=f"cuda:{index}",
        family=f"sm_{capability}",
        device=checked(api.cuDeviceGetName(256, device)).partition(b"\0")[0].decode().strip(),
        driver=f"CUDA {version // 1000}.{version % 1000 // 10}",
        is_gpu=True,
        compute_units=attribute("MULTIPROCESSOR_COUNT"),
        max_group_size=attribute("MAX_THREADS_PER_BLOCK"),
        local_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK"),
        max_allocation_bytes=checked(api.cuDeviceTotalMem(device)),
        has_fp64=True,
        max_image_size=(0, 0),  # OpenCL's images are not CUDA's textures
        nvidia_capability=capability,
    )


def find_card(wanted: str) -> CudaTarget:
    """The card that "cuda:<wanted>" names, counted as PyTorch counts them."""
    count = card_count()
    if not (wanted or "0").isdecimal() or int(wanted or "0") >= count:
        listed = "; ".join(f"cuda:{index} is {describe_card(index).device}" for index in range(count))
        raise Error(f"there is no card cuda:{wanted}: {listed}")
    return describe_card(int(wanted or "0"))


def is_capturing(stream: int) -> bool:
    """Whether work on the stream is being recorded into a CUDA graph, rather than run."""
    return stream != DEFAULT_STREAM and bool(checked(driver().cuStreamIsCapturing(stream)))


class Card:
    """A card's primary context, which PyTorch, CuPy and JAX use too."""

    def __init__(self, index: int) -> None:
        self.index, self.api = index, driver()
        self._context = checked(self.api.cuDevicePrimaryCtxRetain(checked(self.api.cuDeviceGet(index))))
        self.handle = int(self._context)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        checked(self.api.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            self.api.cuCtxPopCurrent()

    @contextlib.contextmanager
    def beside_captures(self) -> Iterator[None]:
        """For loading, allocating and freeing, which would otherwise spoil a graph that is being captured."""
        exchange = self.api.cuThreadExchangeStreamCaptureMode
        with self.current():
            before = checked(exchange(self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                yield
            finally:
                exchange(before)

    def release_with(self, owner: object, release: Callable[[Any], Any], handle: Any) -> None:
        def finalise() -> None:
            with contextlib.suppress(Error), self.beside_captures():  # a failed context has released everything
                release(handle)

        weakref.finalize(owner, finalise).atexit = False

    def wait(self, stream: int) -> None:
        with self.current():
            checked(self.api.cuStreamSynchronize(stream))

    def upload(self, address: int, dense: HostArray, stream: int) -> None:
        """The copy is complete on return."""
        if dense.size:
            with self.current():
                checked(self.api.cuMemcpyHtoDAsync(address, address_of(dense), dense.nbytes, stream))
            self.wait(stream)

    def download(self, dense: HostArray, address: int, stream: int) -> None:
        if dense.size:
            with self.current():
                checked(self.api.cuMemcpyDtoHAsync(address_of(dense), address, dense.nbytes, stream))
            self.wait(stream)


card_at = functools.cache(Card)


class Memory:
    def __init__(self, card: Card, size: int) -> None:
        self.size, self.address = size, 0
        if size:
            with card.beside_captures():
                self.address = int(checked(card.api.cuMemAlloc(size)))
            card.release_with(self, card.api.cuMemFree, self.address)


class Module:
    """Loaded PTX. Its functions last as long as it does."""

    def __init__(self, card: Card, ptx: str) -> None:
        self._card = card
        with card.beside_captures():
            self._handle = checked(card.api.cuModuleLoadData(ptx.encode() + b"\0"))
        card.release_with(self, card.api.cuModuleUnload, self._handle)

    def function(self, name: str) -> Any:
        with self._card.beside_captures():
            return checked(self._card.api.cuModuleGetFunction(self._handle, name.encode()))
