"""Declare the stages of a graph, by running the translation of each node."""

from __future__ import annotations

import functools
import keyword
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.dsl.dtypes import FLOAT32, DType, is_narrow_float
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.dsl.recording import recording
from tilewright.dsl.spec import as_extents
from tilewright.dsl.tensors import Constant
from tilewright.dsl.trace import RESERVED_NAMES, Definition
from tilewright.interop.onnx.broadcasting import broadcast
from tilewright.interop.onnx.integers import Dequantised
from tilewright.interop.onnx.known import Evaluator, NotKnown
from tilewright.interop.onnx.reader import Graph, Node
from tilewright.interop.onnx.refusals import CUT_ADVICE, Refusals
from tilewright.interop.onnx.table import Translation


def identifier(name: str, taken: Collection[str] = ()) -> str:
    """`input.1` becomes `input_1`: a name that Python, the command line and schedule files all take."""
    plain = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    plain = plain if plain[:1].isalpha() else f"x{plain}"
    while keyword.iskeyword(plain) or plain in RESERVED_NAMES or plain in taken:
        plain += "_"
    return plain


def trace_graph(graph: Graph, given: Mapping[str, Any], evaluator: Evaluator) -> list[Tensor]:
    if graph.refusals:
        raise Error("; ".join(graph.refusals.lines()))
    values: dict[str, Any] = {"": None, **given}
    for name, data in graph.constants.items():
        values[name] = Tensor(Constant(identifier(name), as_extents(data.shape), data.dtype, data))
    refusals, cut_helps = Refusals(), False
    for node in graph.nodes:
        if not all(name in values for name in node.reads):
            continue  # it follows a node that failed
        try:
            results = _translate(node, values, evaluator)
            values.update({name: result for name, result in zip(node.outputs, results, strict=False) if name})
        except Error as error:
            refusals.add(node.operator, node.name, error.message)
            cut_helps |= isinstance(error, NotKnown)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            refusals.add(node.operator, node.name, f"its inputs and attributes do not fit together ({error})")
    if refusals:
        raise Error("\n  ".join(refusals.lines()) + (f"\n{CUT_ADVICE}" if cut_helps else ""))
    return [values[name] for name in graph.outputs]


def _translate(node: Node, values: Mapping[str, Any], evaluator: Evaluator) -> Sequence[Tensor]:
    tensors = [values[name] for name in node.inputs]
    inputs = [
        evaluator.elements(x, name) if x is not None and node.translation.is_known(position) else x
        for position, (name, x) in enumerate(zip(node.inputs, tensors, strict=True))
    ]
    attributes = dict(node.attributes)
    for key, value in node.attributes.items():
        if isinstance(value, Graph):
            attributes[key] = functools.partial(trace_graph, value, values, evaluator)
        elif key in ("dtype", "evaluator"):
            attributes[key] = tensors[0].dtype if key == "dtype" else evaluator

    def stages() -> Sequence[Tensor]:
        """Whatever a translation computes in, each result has the dtype that the operator's definition gives it."""
        typed = zip(_apply(node.translation, inputs, attributes), node.typed_as, strict=False)
        return [y if like is None else _as(y, tensors[like].dtype) for y, like in typed]

    with recording().placed_at(f"{node.name} ({node.operator})"):
        results: Sequence[Tensor] = Definition(stages, identifier(node.name)).nested((), {})
    return results


def _as(x: Tensor, dtype: DType) -> Any:
    return x if isinstance(x, Dequantised) and x.dtype == dtype else x.astype(dtype)


def _apply(translation: Translation, inputs: list[Any], attributes: dict[str, Any]) -> Sequence[Tensor]:
    first = inputs[0] if inputs else None
    if translation.moves and isinstance(first, Dequantised) and first.stored.axis is None:
        moved = _apply(translation, [first.stored.values, *inputs[1:]], attributes)
        return [replace(first.stored, values=each).real(first.dtype) for each in moved]
    if translation.widens:
        inputs = [x.astype(FLOAT32) if isinstance(x, Tensor) and is_narrow_float(x.dtype) else x for x in inputs]
    results = translation.function(*(broadcast(inputs) if translation.broadcasts else inputs), **attributes)
    return [results] if isinstance(results, Tensor) else results
