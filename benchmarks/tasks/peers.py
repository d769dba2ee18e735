"""Inputs, and the ways in which tasks call PyTorch and ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import helper, numpy_helper

from benchmarks.tasks.task import Run
from benchmarks.workloads import Array, aligned


def normal(*shape: int, scale: float = 1.0, seed: int = 0) -> Array:
    return aligned(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) * np.float32(scale))


def integers(low: int, high: int, shape: tuple[int, ...], dtype: str) -> Array:
    return aligned(np.random.default_rng(shape).integers(low, high, shape, dtype))


def in_torch(threads: int, function: Callable[..., Any], *arrays: Array) -> Run:
    torch.set_num_threads(threads)
    tensors = [torch.from_numpy(array) for array in arrays]
    return lambda: function(*tensors)


def in_onnx_runtime(threads: int, operator: str, inputs: list[Array], weights: list[Array], **attributes: Any) -> Run:
    feeds = {f"input{position}": array for position, array in enumerate(inputs)}
    constants = [numpy_helper.from_array(array, f"weight{position}") for position, array in enumerate(weights)]
    node = helper.make_node(operator, [*feeds, *(constant.name for constant in constants)], ["y"], **attributes)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    graph = helper.make_graph([node], operator, declared, [helper.make_empty_tensor_value_info("y")], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)[0]
