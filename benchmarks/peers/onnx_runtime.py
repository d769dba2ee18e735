"""ONNX Runtime, with every graph optimisation on and its input and output bound beforehand."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.peers import Contender
from benchmarks.workloads import LEAKY_SLOPE, Array, Data, Row, agrees, from_layout, to_layout


def operator_of(row: Row) -> tuple[str, dict[str, Any]] | None:
    window = {"kernel_shape": [row.kernel] * 2, "strides": [row.stride] * 2, "pads": [row.pad] * 4}
    convolution = {**window, "group": row.groups, "dilations": [row.dilation] * 2}
    nearest = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    operators: dict[str, tuple[str, dict[str, Any]]] = {
        "deconv2d": ("ConvTranspose", {**convolution, "output_padding": [row.output_padding] * 2}),
        "conv2d": ("Conv", convolution),
        "max_pool2d": ("MaxPool", window),
        "avg_pool2d": ("AveragePool", {**window, "count_include_pad": 1}),
        "max_unpool2d": ("MaxUnpool", window),
        "upsample2d": ("Resize", nearest if row.mode == "nearest" else {"mode": "linear"}),
        "matmul": ("MatMul", {}),
        "softmax": ("Softmax", {}),
    }
    return operators.get(row.op)


def model_of(row: Row, data: Data, layout: str, feeds: dict[str, Array], out: Array) -> bytes:
    """ONNX has no NHWC operators; between two transposes, the runtime is free to use its own."""
    operator = operator_of(row)
    assert operator
    constants = {f"constant{position}": array for position, array in enumerate(data.constants)}
    if row.op == "upsample2d":
        constants = {"roi": np.zeros(0, np.float32), "scales": np.array([1, 1, row.scale, row.scale], np.float32)}
    steps = [(operator[0], [*list(feeds)[1:], *constants], operator[1])]
    if row.activation:
        steps.append(("Relu", [], {}) if row.activation == "relu" else ("LeakyRelu", [], {"alpha": LEAKY_SLOPE}))
    if layout == "NHWC":
        steps = [("Transpose", [], {"perm": [0, 3, 1, 2]}), *steps, ("Transpose", [], {"perm": [0, 2, 3, 1]})]
    names = ["x", *(f"step{position}" for position in range(1, len(steps))), "y"]
    nodes = [
        helper.make_node(kind, [names[position], *others], [names[position + 1]], **attributes)
        for position, (kind, others, attributes) in enumerate(steps)
    ]
    *inputs, output = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in {**feeds, "y": out}.items()
    )
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, row.name, inputs, [output], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def bound_session(model: str | bytes, inputs: list[Array], out: Array, threads: int) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for declared, array in zip(session.get_inputs(), inputs, strict=True):
        binding.bind_ortvalue_input(declared.name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
    binding.bind_ortvalue_output(session.get_outputs()[0].name, onnxruntime.OrtValue.ortvalue_from_numpy(out))
    binding.arrays = inputs, out  # the binding holds only their addresses
    return functools.partial(session.run_with_iobinding, binding)


def _contender(row: Row, data: Data, layout: str, threads: int) -> Contender:
    feeds = {"x": to_layout(data.inputs[0], layout)}
    if row.op == "max_unpool2d":  # ONNX counts indices over the whole tensor
        planes = np.arange(math.prod(row.x[:2]), dtype=np.int64).reshape(*row.x[:2], 1, 1)
        feeds["indices"] = data.inputs[1] + planes * math.prod(row.out_shape[2:])
    out = to_layout(np.zeros(row.out_shape, row.dtype), layout)
    run = bound_session(model_of(row, data, layout, feeds, out), list(feeds.values()), out, threads)
    return Contender("ONNX Runtime", layout, run, lambda want: agrees(from_layout(out, layout), want))


def contenders(row: Row, data: Data, threads: int) -> Iterator[Contender]:
    if operator_of(row):
        for layout in ("NCHW",) if row.op == "max_unpool2d" else row.layouts:
            yield _contender(row, data, layout, threads)
