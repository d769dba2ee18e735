"""Products of bytes."""

from __future__ import annotations

import torch

import tilewright as tw
from benchmarks.tasks.peers import in_onnx_runtime, integers
from benchmarks.tasks.task import Run, Task
from benchmarks.workloads import Array


def int8_matmul(threads: int) -> Task:
    a, b = integers(0, 128, (512, 1024), "uint8"), integers(-128, 128, (1024, 1024), "int8")
    peers = {"ONNX Runtime": in_onnx_runtime(threads, "MatMulInteger", [a], [b])}
    truth = a.astype("f8") @ b.astype("f8")
    return Task(tw.ops.matmul, [a, tw.const(b)], peers, tolerance=0, truth=lambda: truth, letters=["M."])


def _in_torch(engine: str, transposed: bool, x: Array, w: Array, stride: int, padding: int, groups: int) -> Run:
    image = torch._make_per_tensor_quantized_tensor(torch.from_numpy(x).permute(0, 3, 1, 2), 0.02, 0)
    weights = torch._make_per_tensor_quantized_tensor(torch.from_numpy(w), 0.01, 0)
    library, steps = torch.ops.quantized, ([stride] * 2, [padding] * 2)
    usual, torch.backends.quantized.engine = torch.backends.quantized.engine, engine  # packed weights keep theirs
    if transposed:
        packed = library.conv_transpose2d_prepack(weights, None, *steps, [0, 0], [1, 1], groups)
    else:
        packed = library.conv2d_prepack(weights, None, *steps, [1, 1], groups)
    torch.backends.quantized.engine = usual
    convolve = library.conv_transpose2d if transposed else library.conv2d

    def run():
        result = convolve(image, packed, 0.5, 128).permute(0, 2, 3, 1)
        # The bytes as they lie: int_repr() would add a copy to the peer's time.
        return torch.empty(0, dtype=torch.uint8).set_(result.untyped_storage(), 0, result.shape, result.stride())

    return run


def _layer(threads: int, op: tw.Op, x: Array, w: Array, stride: int = 1, padding: int = 1, groups: int = 1) -> Task:
    """Inputs stay below 128: without VNNI, larger ones saturate PyTorch's sums."""
    window, transposed = {"stride": stride, "padding": padding, "groups": groups}, op is tw.ops.deconv2d

    @tw.op
    def quantised_layer(x, w):
        return op(x.quantised(0.02, 0), w, **window, layout="NHWC", out_scale=0.5, out_zero_point=128)

    def truth():
        convolve = torch.conv_transpose2d if transposed else torch.conv2d
        sums = convolve(torch.from_numpy(x).permute(0, 3, 1, 2).double(), torch.from_numpy(w).double(), **window)
        return (sums * (0.02 * 0.01 / 0.5) + 128).round().clamp(0, 255).permute(0, 2, 3, 1).to(torch.uint8)

    torch.set_num_threads(threads)
    supported = torch.backends.quantized.supported_engines
    engines = [engine for engine in ("fbgemm", "onednn") if engine in supported] or supported
    peers = {f"PyTorch ({engine})": _in_torch(engine, transposed, x, w, **window) for engine in engines}
    tensors = [x, tw.const(w, scale=0.01, zero_point=0)]
    return Task(quantised_layer, tensors, peers, tolerance=1, truth=truth, letters=["NHW."])


def int8_conv(threads: int) -> Task:
    x, w = integers(0, 128, (1, 56, 56, 64), "uint8"), integers(-64, 64, (64, 64, 3, 3), "int8")
    return _layer(threads, tw.ops.conv2d, x, w)


def int8_depthwise(threads: int) -> Task:
    x, w = integers(0, 128, (1, 56, 56, 128), "uint8"), integers(-128, 128, (128, 1, 3, 3), "int8")
    return _layer(threads, tw.ops.conv2d, x, w, groups=128)


def int8_deconv(threads: int) -> Task:
    x, w = integers(0, 128, (1, 32, 32, 128), "uint8"), integers(-128, 128, (128, 64, 4, 4), "int8")
    return _layer(threads, tw.ops.deconv2d, x, w, stride=2)


TASKS = [int8_matmul, int8_conv, int8_depthwise, int8_deconv]
