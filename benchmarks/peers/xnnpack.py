"""XNNPACK, through LiteRT models of one layer. A model that the delegate does not take whole is left out.

LiteRT knows only SAME and VALID padding. So inputs are padded beforehand, outside the timing, and a transposed
convolution computes the legal crop whose size is nearest to the row's, and is checked where the two overlap.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from benchmarks.peers import Contender
from benchmarks.workloads import LEAKY_SLOPE, Array, Data, Row, agrees, from_layout, to_layout


def _made(kind: str, **fields: Any) -> Any:
    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


class _Model:
    def __init__(self) -> None:
        self._buffers = [_made("Buffer")]
        self._codes: list[Any] = []
        self._graph = _made("SubGraph", tensors=[], operators=[], inputs=[0])

    def tensor(self, shape: tuple[int, ...]) -> int:
        name = f"t{len(self._graph.tensors)}"
        self._graph.tensors.append(_made("Tensor", shape=list(shape), type=schema.TensorType.FLOAT32, name=name))
        return len(self._graph.tensors) - 1

    def constant(self, array: Array) -> int:
        number = self.tensor(array.shape)
        self._graph.tensors[number].type = getattr(schema.TensorType, array.dtype.name.upper())
        self._graph.tensors[number].buffer = len(self._buffers)
        self._buffers.append(_made("Buffer", data=np.frombuffer(array.tobytes(), np.uint8)))
        return number

    def apply(self, operator: str, inputs: list[int], shape: tuple[int, ...], options: str, **fields: Any) -> int:
        code = getattr(schema.BuiltinOperator, operator)
        version = 4 if operator == "TRANSPOSE_CONV" else 1  # the first to have a bias and an activation
        self._codes.append(_made("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code, version=version))
        self._graph.outputs = [self.tensor(shape)]
        node = _made("Operator", opcodeIndex=len(self._codes) - 1, inputs=inputs, outputs=self._graph.outputs)
        node.builtinOptionsType, node.builtinOptions = getattr(schema.BuiltinOptions, options), _made(options, **fields)
        self._graph.operators.append(node)
        return len(self._graph.tensors) - 1

    def serialise(self) -> bytes:
        model = _made("Model", version=3, operatorCodes=self._codes, subgraphs=[self._graph], buffers=self._buffers)
        builder = flatbuffers.Builder(0)
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def _legal_crop(row: Row) -> tuple[int, list[int], list[int]]:
    """The padding mode, the output's height and width, and how many rows and columns are cropped at the start."""
    full = [(size - 1) * row.stride + row.kernel for size in row.x[2:]]
    same = [min(row.canvas(size), size * row.stride) for size in row.x[2:]]
    if abs(full[0] - row.out_shape[2]) < abs(same[0] - row.out_shape[2]) or same[0] <= full[0] - row.kernel:
        return schema.Padding.VALID, full, [0, 0]
    return schema.Padding.SAME, same, [max(whole - kept, 0) // 2 for whole, kept in zip(full, same, strict=True)]


def _build(row: Row, data: Data, model: _Model, x: int) -> None:
    shape = (row.x[0], *row.out_shape[2:], row.out_shape[1])
    window = {"padding": schema.Padding.VALID, "strideH": row.stride, "strideW": row.stride}
    if row.activation == "relu":
        window["fusedActivationFunction"] = schema.ActivationFunctionType.RELU
    if row.op == "deconv2d":
        window["padding"], size, _ = _legal_crop(row)
        shape = (shape[0], *size, shape[3])
        w, bias = model.constant(data.constants[0].transpose(1, 2, 3, 0)), model.constant(data.constants[1])
        inputs = [model.constant(np.array(shape, np.int32)), w, x, bias]
        y = model.apply("TRANSPOSE_CONV", inputs, shape, "TransposeConvOptions", **window)
    elif row.op == "conv2d":
        order = (1, 2, 3, 0) if row.groups > 1 else (0, 2, 3, 1)
        inputs = [x, model.constant(data.constants[0].transpose(order)), model.constant(data.constants[1])]
        if row.groups > 1:
            y = model.apply("DEPTHWISE_CONV_2D", inputs, shape, "DepthwiseConv2DOptions", depthMultiplier=1, **window)
        else:
            y = model.apply("CONV_2D", inputs, shape, "Conv2DOptions", **window)
    elif row.op in ("max_pool2d", "avg_pool2d"):
        operator = "MAX_POOL_2D" if row.op == "max_pool2d" else "AVERAGE_POOL_2D"
        y = model.apply(
            operator, [x], shape, "Pool2DOptions", filterHeight=row.kernel, filterWidth=row.kernel, **window
        )
    elif row.op == "upsample2d":
        inputs = [x, model.constant(np.array(shape[1:3], np.int32))]
        y = model.apply("RESIZE_BILINEAR", inputs, shape, "ResizeBilinearOptions", halfPixelCenters=True)
    elif row.op == "matmul":
        y = model.apply("FULLY_CONNECTED", [x, model.constant(data.constants[0].T), -1], shape, "FullyConnectedOptions")
    else:
        y = model.apply("SOFTMAX", [x], shape, "SoftmaxOptions", beta=1.0)
    if row.activation == "leaky_relu":
        model.apply("LEAKY_RELU", [y], shape, "LeakyReluOptions", alpha=LEAKY_SLOPE)


def _has(row: Row) -> bool:
    if row.op in ("deconv2d", "upsample2d"):
        return row.groups == 1 if row.op == "deconv2d" else row.mode == "bilinear"
    return row.op in ("conv2d", "max_pool2d", "avg_pool2d", "matmul", "softmax")


def contenders(row: Row, data: Data, threads: int) -> Iterator[Contender]:
    if not _has(row):
        return
    x, layout = data.inputs[0], row.layouts[-1]
    if row.pad and row.op != "deconv2d":
        border = -np.inf if row.op == "max_pool2d" else 0
        x = np.pad(x, [(0, 0), (0, 0), (row.pad, row.pad), (row.pad, row.pad)], constant_values=border)
    x, model = to_layout(x, layout), _Model()
    _build(row, data, model, model.tensor(x.shape))
    interpreter = Interpreter(model_content=model.serialise(), num_threads=threads)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)

    def is_right(want: Array) -> bool:
        got = from_layout(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]), layout)
        if row.op == "deconv2d":
            top, left = (row.pad - cropped for cropped in _legal_crop(row)[2])
            got, want = got[..., max(top, 0) :, max(left, 0) :], want[..., max(-top, 0) :, max(-left, 0) :]
            common = tuple(map(slice, np.minimum(got.shape, want.shape)))
            got, want = got[common], want[common]
        return agrees(got, want)

    last, output = interpreter._get_ops_details()[-1], interpreter.get_output_details()[0]["index"]
    if last["op_name"] == "DELEGATE" and 0 in last["inputs"] and output in last["outputs"]:
        yield Contender("XNNPACK", layout, interpreter.invoke, is_right)
