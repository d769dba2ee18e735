"""Nodes that have no translation, but read only constants: onnx's reference evaluator computes them on import."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx

from tilewright.interop.onnx.outline import STANDARD_DOMAINS, needed_nodes


def constant_nodes(nodes: Sequence[onnx.NodeProto], constants: Iterable[str], opset: int) -> list[onnx.NodeProto]:
    """Those whose results are the same in every run."""
    fixed, found = {"", *constants}, []
    for node in nodes:
        known = node.domain in STANDARD_DOMAINS and onnx.defs.has(node.op_type, opset)
        schema: Any = onnx.defs.get_schema(node.op_type, opset) if known else None
        if known and fixed.issuperset(node.input) and not schema.non_deterministic:
            fixed.update(node.output)
            found.append(node)
    return found


def evaluated(
    node: onnx.NodeProto,
    nodes: Sequence[onnx.NodeProto],
    initialisers: Mapping[str, onnx.TensorProto],
    read: Callable[[onnx.TensorProto], npt.NDArray[Any]],
    opset: int,
) -> dict[str, npt.NDArray[Any]] | None:
    """The results of one of the constant `nodes`, or None if it is malformed or onnx cannot compute it either."""
    import onnx.reference

    outputs = [name for name in node.output if name]
    steps, needed = needed_nodes(nodes, outputs)
    feeds = {name: read(initialisers[name]) for name in needed if name in initialisers}
    starts, ends = [[onnx.ValueInfoProto(name=name) for name in names] for names in (feeds, outputs)]
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    try:
        onnx.checker.check_node(node, context)
        with warnings.catch_warnings(action="ignore"):
            evaluator = onnx.reference.ReferenceEvaluator(
                onnx.helper.make_graph(steps, "fold", starts, ends), {"": opset}
            )
            results = list(evaluator.run(None, feeds))
    except Exception:  # the evaluator raises whatever NumPy does
        return None
    if not all(isinstance(result, np.ndarray | np.generic) for result in results):
        return None
    return {name: np.array(result, order="C") for name, result in zip(outputs, results, strict=True)}
