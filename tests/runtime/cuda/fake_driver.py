"""A stand-in for cuda.bindings.driver with two cards, whose memory is the host's and whose kernels run on OpenCL.

Its "PTX" is the OpenCL C itself. It lets everything above the driver be tested without a card.
"""

import collections
import ctypes
import enum
import re
import string
from types import SimpleNamespace

import numpy as np
import pyopencl as cl

from tilewright.runtime.opencl.devices import default_queue, find_device
from tilewright.runtime.opencl.programs import build_program

Status = enum.IntEnum("Status", {"CUDA_SUCCESS": 0, "CUDA_ERROR_INVALID_CONTEXT": 201})
OK = Status.CUDA_SUCCESS
ATTRIBUTES = {"MULTIPROCESSOR_COUNT": 4, "MAX_THREADS_PER_BLOCK": 256, "MAX_SHARED_MEMORY_PER_BLOCK": 32768}
NAMES = [*ATTRIBUTES, "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR"]


def numbers(address, count):
    return list((ctypes.c_int64 * count).from_address(address))


class FakeDriver:
    CUdevice_attribute = SimpleNamespace(**{f"CU_DEVICE_ATTRIBUTE_{name}": name for name in NAMES})
    CUlaunchConfig = SimpleNamespace
    CUstreamCaptureMode = enum.Enum("Mode", "CU_STREAM_CAPTURE_MODE_RELAXED")
    CUpointer_attribute = enum.Enum("Attribute", "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL")

    def __init__(self):
        self.contexts, self.blocks = [0], {}  # a card's context is its number plus one
        self.launches, self.waits = [], collections.Counter()

    def _block(self, address):
        """Its card, and its bytes from `address` on."""
        return next((card, b[address - at :]) for at, (card, b) in self.blocks.items() if at <= address < at + b.size)

    def cuInit(self, flags):
        return (OK,)

    def cuDriverGetVersion(self):
        return OK, 13000

    def cuDeviceGetCount(self):
        return OK, 2

    def cuDeviceGet(self, index):
        return OK, index

    def cuDeviceGetName(self, length, device):
        return OK, b"Fake\0  "

    def cuDeviceTotalMem(self, device):
        return OK, 2**30

    def cuDeviceGetAttribute(self, name, device):
        return OK, ATTRIBUTES.get(name, 0)

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, device + 1

    def cuCtxGetCurrent(self):
        return OK, self.contexts[-1]

    def cuCtxPushCurrent(self, context):
        return OK, self.contexts.append(context)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return OK, mode

    def cuStreamIsCapturing(self, stream):
        return OK, 0

    def cuStreamSynchronize(self, stream):
        self.waits[stream] += 1
        return (OK,)

    def cuMemAlloc(self, size):
        raw = np.full(size + 256, 0xA5, np.uint8)
        block = raw[-raw.ctypes.data % 256 :][:size]
        self.blocks = {**self.blocks, block.ctypes.data: (self.contexts[-1] - 1, block)}
        return OK, block.ctypes.data

    def cuMemFree(self, address):
        self.blocks = {at: block for at, block in self.blocks.items() if at != address}

    def cuPointerGetAttribute(self, attribute, address):
        return OK, self._block(address)[0]

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        return OK, ctypes.memmove(to, source, size)

    cuMemcpyDtoHAsync = cuMemcpyHtoDAsync

    def cuMemsetD32Async(self, address, value, count, stream):
        self._block(address)[1][: 4 * count].view(np.uint32)[:] = value
        return (OK,)

    def cuModuleLoadData(self, text):
        return OK, (self.contexts[-1], text[:-1].decode())

    def cuModuleUnload(self, module):
        pass

    def cuModuleGetFunction(self, module, name):
        return OK, (*module, name.decode())

    def cuLaunchKernelEx(self, config, function, pointers, extra):
        groups, items, stream = config.gridDimX, config.blockDimX, config.hStream
        context, source, name = function
        if context != self.contexts[-1]:
            return (Status.CUDA_ERROR_INVALID_CONTEXT,)
        self.launches.append((name.rstrip(string.digits), context - 1, stream))
        if name == "copy_view":
            self._copy_view(int(re.search(r"st\.global\.u(\d+)", source)[1]) // 8, numbers(pointers, 6))
            return (OK,)
        queue = default_queue(find_device())
        kernel = cl.Kernel(build_program(queue.context, queue.device, source), name)
        parameters = re.search(rf"void {name}\((.*)\)", source)[1].split(", ")
        arguments, flags = [], cl.mem_flags.USE_HOST_PTR
        for parameter, pointer in zip(parameters, numbers(pointers, len(parameters)), strict=True):
            (value,) = numbers(pointer, 1)
            is_array = "*" in parameter
            assert not is_array or value % 16 == 0 and self._block(value)[0] == context - 1
            arguments.append(
                cl.Buffer(queue.context, flags, hostbuf=self._block(value)[1]) if is_array else np.int64(value)
            )
        kernel(queue, (groups * items,), (items,), *arguments).wait()
        return (OK,)

    def _copy_view(self, unit, pointers):
        view, dense, count, to_view, rank = (numbers(pointer, 1)[0] for pointer in pointers[:5])
        axes = np.reshape(numbers(pointers[5], 2 * rank), (rank, 2))[::-1]
        for n in range(count):
            strided = view + int(np.dot(np.unravel_index(n, axes[:, 0]), axes[:, 1]))
            ctypes.memmove(*((strided, dense + n * unit) if to_view else (dense + n * unit, strided)), unit)
