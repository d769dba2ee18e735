"""OpenVINO in float32, on the models that ONNX Runtime is given, with its input and output bound beforehand."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import openvino

from benchmarks.peers import Contender
from benchmarks.peers.onnx_runtime import model_of, operator_of
from benchmarks.workloads import Data, Row, agrees, from_layout, to_layout


def settings_for(threads: int) -> dict[str, object]:
    return {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}


def _contender(row: Row, data: Data, layout: str, threads: int) -> Contender:
    x, out = to_layout(data.inputs[0], layout), to_layout(np.zeros(row.out_shape, row.dtype), layout)
    core = openvino.Core()
    model = core.read_model(model_of(row, data, layout, {"x": x}, out))
    compiled = core.compile_model(model, "CPU", settings_for(threads))
    request = compiled.create_infer_request()
    request.set_input_tensor(openvino.Tensor(x, shared_memory=True))
    request.set_output_tensor(openvino.Tensor(out, shared_memory=True))

    def run(_kept: object = x) -> object:
        return request.infer(share_outputs=True)

    return Contender("OpenVINO", layout, run, lambda want: agrees(from_layout(out, layout), want))


def contenders(row: Row, data: Data, threads: int) -> Iterator[Contender]:
    if operator_of(row) and row.op != "max_unpool2d":
        for layout in row.layouts:
            yield _contender(row, data, layout, threads)
