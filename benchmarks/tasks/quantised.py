"""Products of bytes."""

from __future__ import annotations

import torch

import tilewright as tw
from benchmarks.tasks.peers import in_onnx_runtime, integers
from benchmarks.tasks.task import Task
from benchmarks.workloads import Array


def int8_matmul(threads: int) -> Task:
    a, b = integers(0, 128, (512, 1024), "uint8"), integers(-128, 128, (1024, 1024), "int8")
    peers = {"ONNX Runtime": in_onnx_runtime(threads, "MatMulInteger", [a], [b])}
    return Task(tw.ops.matmul, [a, tw.const(b)], peers, tolerance=0, truth=lambda: a.astype("f8") @ b.astype("f8"))


def _layer(threads: int, op: tw.Op, x: Array, w: Array, stride: int = 1, padding: int = 0, groups: int = 1) -> Task:
    """Inputs stay below 128: without VNNI, larger ones saturate PyTorch's sums."""

    @tw.op
    def quantised_layer(x, w):
        window = {"stride": stride, "padding": padding, "groups": groups}
        return op(x.quantised(0.02, 0), w, **window, layout="NHWC", out_scale=0.5, out_zero_point=128)

    torch.set_num_threads(threads)
    image = torch._make_per_tensor_quantized_tensor(torch.from_numpy(x).permute(0, 3, 1, 2), 0.02, 0)
    weights = torch._make_per_tensor_quantized_tensor(torch.from_numpy(w), 0.01, 0)
    library, steps = torch.ops.quantized, ([stride] * 2, [padding] * 2)
    if op is tw.ops.deconv2d:
        run, packed = (
            library.conv_transpose2d,
            library.conv_transpose2d_prepack(weights, None, *steps, [0, 0], [1, 1], groups),
        )
    else:
        run, packed = library.conv2d, library.conv2d_prepack(weights, None, *steps, [1, 1], groups)

    def peer():
        result = run(image, packed, 0.5, 128).permute(0, 2, 3, 1)
        # The bytes as they lie: int_repr() would add a copy to the peer's time.
        return torch.empty(0, dtype=torch.uint8).set_(result.untyped_storage(), 0, result.shape, result.stride())

    return Task(quantised_layer, [x, tw.const(w, scale=0.01, zero_point=0)], {"PyTorch": peer}, tolerance=1)


def int8_conv(threads: int) -> Task:
    x, w = integers(0, 128, (1, 56, 56, 64), "uint8"), integers(-64, 64, (64, 64, 3, 3), "int8")
    return _layer(threads, tw.ops.conv2d, x, w, padding=1)


def int8_depthwise(threads: int) -> Task:
    x, w = integers(0, 128, (1, 56, 56, 128), "uint8"), integers(-128, 128, (128, 1, 3, 3), "int8")
    return _layer(threads, tw.ops.conv2d, x, w, padding=1, groups=128)


def int8_deconv(threads: int) -> Task:
    x, w = integers(0, 128, (1, 32, 32, 128), "uint8"), integers(-128, 128, (128, 64, 4, 4), "int8")
    return _layer(threads, tw.ops.deconv2d, x, w, stride=2, padding=1)


TASKS = [int8_matmul, int8_conv, int8_depthwise, int8_deconv]
