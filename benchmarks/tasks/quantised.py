"""Products of bytes."""

from __future__ import annotations

import torch

import tilewright as tw
from benchmarks.tasks.peers import in_onnx_runtime, integers
from benchmarks.tasks.task import Task


def int8_matmul(threads: int) -> Task:
    a, b = integers(0, 128, (512, 1024), "uint8"), integers(-128, 128, (1024, 1024), "int8")
    peers = {"ONNX Runtime": in_onnx_runtime(threads, "MatMulInteger", [a], [b])}
    return Task(tw.ops.matmul, [a, tw.const(b)], peers, tolerance=0, truth=lambda: a.astype("f8") @ b.astype("f8"))


def int8_conv(threads: int) -> Task:
    @tw.op
    def quantised_conv(x, w):
        return tw.ops.conv2d(x.quantised(0.02, 0), w, padding=1, layout="NHWC", out_scale=0.5, out_zero_point=128)

    x, w = integers(0, 128, (1, 56, 56, 64), "uint8"), integers(-64, 64, (64, 64, 3, 3), "int8")
    torch.set_num_threads(threads)
    image = torch._make_per_tensor_quantized_tensor(torch.from_numpy(x).permute(0, 3, 1, 2), 0.02, 0)
    weights = torch._make_per_tensor_quantized_tensor(torch.from_numpy(w), 0.01, 0)
    packed = torch.ops.quantized.conv2d_prepack(weights, None, [1, 1], [1, 1], [1, 1], 1)

    def peer():
        result = torch.ops.quantized.conv2d(image, packed, 0.5, 128).permute(0, 2, 3, 1)
        # The bytes as they lie: int_repr() would add a copy to the peer's time.
        return torch.empty(0, dtype=torch.uint8).set_(result.untyped_storage(), 0, result.shape, result.stride())

    return Task(quantised_conv, [x, tw.const(w, scale=0.01, zero_point=0)], {"PyTorch": peer}, tolerance=1)


TASKS = [int8_matmul, int8_conv]
