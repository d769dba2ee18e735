"""A model without its weights, which is cheap to copy: infer its types, cut a part out, and convert its opset."""

from __future__ import annotations

import contextlib
import difflib
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import onnx
import onnx.version_converter

from tilewright.dsl.errors import Error

STANDARD_DOMAINS = ("", "ai.onnx")
_MOST_ELEMENTS_KEPT = 256  # shapes, axes and scales, which inference and conversion read


def opset_of(model: onnx.ModelProto) -> int:
    return max([each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS], default=0)


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from outside."""
    names = list(node.input)
    for graph in [each.g for each in node.attribute if each.HasField("g")]:
        own = {each.name for each in [*graph.input, *graph.initializer]}.union(*[inner.output for inner in graph.node])
        used = [name for inner in graph.node for name in reads(inner)] + [value.name for value in graph.output]
        names += [name for name in used if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Collection[str] = ()
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that compute `outputs` from `given` and from what no node computes, and every value that they read."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if any(name in needed and name not in given for name in node.output):
            needed.update(reads(node))
            kept.append(node)
    return kept[::-1], needed


def outline_of(model: onnx.ModelProto) -> onnx.ModelProto:
    """Large initialisers have become inputs, every node has a name, and values have the types that can be inferred."""
    graph = model.graph
    outline = onnx.ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.opset_import)
    weights = {tensor.name for tensor in graph.initializer}
    outline.graph.name = "outline"
    outline.graph.node.extend(graph.node)
    outline.graph.input.extend(value for value in graph.input if value.name not in weights)  # old exporters list them
    outline.graph.output.extend(graph.output)
    outline.graph.value_info.extend(graph.value_info)
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= _MOST_ELEMENTS_KEPT and not onnx.external_data_helper.uses_external_data(tensor):
            outline.graph.initializer.append(tensor)
        else:
            outline.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    for position, node in enumerate(outline.graph.node):
        node.name = node.name or f"{node.op_type}_{position}"
    with contextlib.suppress(Exception):  # without types, less is refused early and a cut needs its specs
        outline = onnx.shape_inference.infer_shapes(outline)
    return outline


def _names(what: str, given: Any, known: Collection[str]) -> list[str]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise Error(f"{what} is a list of the names of values in the model, not {given!r}")
    for name in names:
        if name not in known:
            close = ", ".join(map(repr, difflib.get_close_matches(name, known)))
            raise Error(f"{what} names {name!r}, which is not a value of the model" + (close and f"; it has {close}"))
        if names.count(name) > 1:
            raise Error(f"{what} names {name!r} twice")
    return list(names)


def cut(outline: onnx.ModelProto, weights: Collection[str], inputs: Any, outputs: Any) -> list[str]:
    """Keep only what computes `outputs` from `inputs`, by default the model's own. Returns the names of the inputs."""
    graph = outline.graph
    own = [value.name for value in graph.input if value.name not in weights]
    known = {*own, *weights}.union(*[node.output for node in graph.node]) - {""}
    starts = own if inputs is None else _names("inputs", inputs, known)
    ends = [value.name for value in graph.output] if outputs is None else _names("outputs", outputs, known)
    if not ends:
        raise Error("outputs must name at least one value")
    nodes, needed = needed_nodes(graph.node, ends, starts)
    if missing := [name for name in own if name in needed and name not in starts]:
        raise Error(f"the part between inputs and outputs also reads {', '.join(map(repr, missing))}: add to inputs")
    if inputs is None and outputs is not None:
        starts = [name for name in own if name in needed]

    described = {t.name: onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer}
    described.update({value.name: value for value in [*graph.value_info, *graph.output, *graph.input]})
    large = [value.name for value in graph.input if value.name in weights and value.name not in starts]
    part = onnx.helper.make_graph(
        nodes,
        graph.name,
        [described.get(name, onnx.ValueInfoProto(name=name)) for name in [*starts, *large]],
        [described.get(name, onnx.ValueInfoProto(name=name)) for name in ends],
        [tensor for tensor in graph.initializer if tensor.name not in starts],
        value_info=graph.value_info,
    )
    for node in part.node:  # one that is kept for another result must not replace an input
        node.output[:] = [f"{name} (replaced)" if name in starts else name for name in node.output]
    graph.CopyFrom(part)
    return starts


def _with_aligned_operands(outline: onnx.ModelProto) -> onnx.ModelProto:
    """Before opset 7, a second operand could start at any axis of the first. onnx's converter takes that to be 0."""
    graph, nodes = outline.graph, []
    values = [value for value in [*graph.input, *graph.value_info] if value.type.tensor_type.HasField("shape")]
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in values}
    ranks.update({tensor.name: len(tensor.dims) for tensor in graph.initializer})
    for node in graph.node:
        given = {each.name: each.i for each in node.attribute}
        axis = 1 if node.op_type == "PRelu" else given.get("axis") if given.get("broadcast") else None
        if axis is None:
            nodes.append(node)
            continue
        first, second = node.input
        if not {first, second} <= ranks.keys():
            raise Error(f"the ranks of the inputs of {node.name} are not known")
        later = range(ranks[second], ranks[first] - axis % max(ranks[first], 1))
        if later:
            nodes.append(onnx.helper.make_node("Unsqueeze", [second], [f"{node.output[0]} (aligned)"], axes=later))
            second = nodes[-1].output[0]
        settings: dict[str, Any] = {} if node.op_type == "PRelu" else {"broadcast": 1}
        nodes.append(onnx.helper.make_node(node.op_type, [first, second], node.output, node.name, **settings))
    result = onnx.ModelProto()
    result.CopyFrom(outline)
    del result.graph.node[:]
    result.graph.node.extend(nodes)
    return result


def converted(outline: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    try:
        aligned = _with_aligned_operands(outline) if opset_of(outline) < 7 else outline
        return onnx.version_converter.convert_version(aligned, opset)
    except Exception as error:
        reason = str(error).strip().splitlines()[0].split("failed: ")[-1]
        raise Error(f"opset {opset_of(outline)}, which onnx cannot convert ({reason}): export a newer one") from None
