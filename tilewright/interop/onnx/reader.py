"""Match each node of a model with its translation, or refuse the model with one message that counts what has none."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy.typing as npt
import onnx

from tilewright.dsl.dtypes import DTYPES, DType
from tilewright.dsl.errors import Error
from tilewright.dsl.spec import as_extents
from tilewright.interop.onnx import (  # noqa: F401  (they fill the table)
    attention,
    control,
    elementwise,
    indexing,
    quantised,
    recurrent,
    resize,
    rows,
    sampling,
    shapes,
    windows,
)
from tilewright.interop.onnx.files import Source, open_model
from tilewright.interop.onnx.folding import constant_nodes, evaluated
from tilewright.interop.onnx.outline import STANDARD_DOMAINS, converted, cut, opset_of, outline_of, reads
from tilewright.interop.onnx.refusals import CUT_ADVICE, Refusals
from tilewright.interop.onnx.table import TRANSLATIONS, Kind, Translation, dtype_of

OLDEST_OPSET, NEWEST_OPSET = 11, 29  # older ones are converted
_UNNAMED_SIZE = re.compile(r"|\?|\*|-1|None")


@dataclass(frozen=True)
class Node:
    operator: str
    name: str
    inputs: tuple[str, ...]  # "" for an optional one that is left out
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    reads: tuple[str, ...]  # the inputs, and what its branches take from outside
    typed_as: tuple[int | None, ...]  # for each output, the input whose dtype it must have

    @property
    def translation(self) -> Translation:
        return TRANSLATIONS[self.operator]


@dataclass(frozen=True)
class Graph:
    outputs: tuple[str, ...]
    constants: dict[str, npt.NDArray[Any]]
    nodes: tuple[Node, ...]
    refusals: Refusals  # those of a branch count only if it is taken


@dataclass(frozen=True)
class Declared:
    name: str
    dtype: DType | None  # None, here and in the shape, where the file does not say
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Network:
    name: str
    inputs: tuple[Declared, ...]
    graph: Graph


def read_network(given: Any, inputs: Any = None, outputs: Any = None) -> Network:
    source = open_model(given)
    weights = {tensor.name: tensor for tensor in source.model.graph.initializer}
    outline = outline_of(source.model)
    starts = cut(outline, weights, inputs, outputs)
    reader, refusals, declared = _Reader(source, outline), Refusals(), []
    own = {value.name: value for value in source.model.graph.input}
    for value in outline.graph.input[: len(starts)]:
        with refusals.noting("input", value.name):
            declared.append(_declared(own[value.name]) if value.name in own else _declared_at_cut(value))
    constants = {name: tensor for name, tensor in weights.items() if name not in starts}
    graph = reader.graph(reader.outline.graph, constants, starts, refusals)
    if refusals:
        advice = [CUT_ADVICE] if reader.lacks_nodes else []
        listed = "".join(f"\n  {line}" for line in refusals.lines())
        raise Error("\n".join([f"{source} cannot be imported, because of:{listed}", *advice]))
    return Network(source.name, tuple(declared), graph)


def _declared(value: onnx.ValueInfoProto) -> Declared:
    if not value.type.HasField("tensor_type"):
        raise Error("a value that is not a tensor")
    tensor = value.type.tensor_type
    sizes = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param.strip()
        for dim in tensor.shape.dim
    ]
    shape = tuple(None if isinstance(size, str) and _UNNAMED_SIZE.fullmatch(size) else size for size in sizes)
    as_extents([size or 1 for size in shape])
    return Declared(value.name, dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None)


def _declared_at_cut(value: onnx.ValueInfoProto) -> Declared:
    """Inference may have found nothing, and makes up names for the sizes that it does not know."""
    if value.type.WhichOneof("value") in (None, "tensor_type") and not value.type.tensor_type.elem_type:
        return Declared(value.name, None, None)
    found = _declared(value)
    shape = found.shape and tuple(None if str(size).startswith("unk__") else size for size in found.shape)
    return Declared(value.name, found.dtype, shape)


def _without_trailing_blanks(names: Any) -> tuple[str, ...]:
    return tuple(names[: max([position + 1 for position, name in enumerate(names) if name], default=0)])


def _full_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def _schema(operator: str, opset: int) -> onnx.defs.OpSchema | None:
    """An opset outside the range is fine for an operator that it defines as some opset inside does."""
    nearest = min(max(opset, OLDEST_OPSET), NEWEST_OPSET)
    if 0 < opset <= max(NEWEST_OPSET, onnx.defs.onnx_opset_version()):
        with contextlib.suppress(onnx.defs.SchemaError):
            schema = onnx.defs.get_schema(operator, opset)
            if schema.since_version == onnx.defs.get_schema(operator, nearest).since_version and not schema.deprecated:
                return schema
    return None


def _typed_as(schema: onnx.defs.OpSchema, inputs: tuple[str, ...], outputs: int) -> tuple[int | None, ...]:
    types = [each.type_str if name else None for each, name in zip(schema.inputs, inputs, strict=False)]
    wanted = [schema.outputs[min(d, len(schema.outputs) - 1)].type_str for d in range(outputs)]
    return tuple(types.index(each) if each in types else None for each in wanted)


class _Reader:
    def __init__(self, source: Source, outline: onnx.ModelProto) -> None:
        self.source, self.outline, self.lacks_nodes = source, outline, False
        self.original_opset = opset_of(outline)
        self.too_old = ""  # why the opset could not be converted
        if 0 < self.original_opset < OLDEST_OPSET and any(map(self._is_outdated, outline.graph.node)):
            try:
                self.outline = converted(outline, OLDEST_OPSET)
            except Error as error:
                self.too_old = error.message
        self.opset = opset_of(self.outline)
        self.types = {value.name: value for value in [*self.outline.graph.value_info, *self.outline.graph.input]}

    def _is_outdated(self, node: onnx.NodeProto) -> bool:
        is_standard = node.domain in STANDARD_DOMAINS and onnx.defs.has(node.op_type, self.original_opset)
        return is_standard and _schema(node.op_type, self.original_opset) is None

    def _kind(self, name: str) -> Kind:
        with contextlib.suppress(Error, KeyError):
            declared = _declared(self.types[name])
            return Kind(declared.dtype, None if declared.shape is None else len(declared.shape))
        return Kind()

    def _array(self, tensor: onnx.TensorProto) -> npt.NDArray[Any]:
        dtype_of(tensor.data_type)
        return self.source.array(tensor)

    def graph(
        self,
        graph: onnx.GraphProto,
        weights: Mapping[str, onnx.TensorProto],
        given: Collection[str],
        refusals: Refusals,
    ) -> Graph:
        """`given` names the values that come from outside."""
        initialisers = {**{tensor.name: tensor for tensor in graph.initializer}, **weights}
        defined = {"", *given, *initialisers}
        labels = [node.name or f"{node.op_type}_{position}" for position, node in enumerate(graph.node)]
        undefined = []
        for node in graph.node:
            undefined.append([name for name in reads(node) if name not in defined])
            defined.update(node.output)
        fixed = constant_nodes(graph.node, initialisers, self.opset)
        fixed_values = {name for node in fixed for name in node.output}

        needed = {value.name for value in graph.output}
        constants: dict[str, npt.NDArray[Any]] = {}
        nodes, refused = [], []
        for node, label, missing in reversed(list(zip(graph.node, labels, undefined, strict=True))):
            if needed.isdisjoint(node.output):
                continue
            is_fixed = fixed_values.issuperset(node.output)
            try:
                translated = self._node(node, label, defined)
                for name in missing:
                    raise Error(f"its input {name!r} is not a dense initialiser, an input or an earlier result")
                for name in node.input if is_fixed else ():
                    self._check_element_type(name, initialisers)
                nodes.append(translated)
            except Error as error:
                if is_fixed and (results := self._folded(node, fixed, initialisers)):
                    constants.update(results)
                    continue
                refused.append((_full_name(node), label, error.message))
            needed.update(reads(node))

        for name, tensor in initialisers.items():
            if name in needed:
                with refusals.noting("initialiser", name):
                    constants[name] = self._array(tensor)
        for each in reversed(refused):
            refusals.add(*each)
            self.lacks_nodes = True
        for value in graph.output:
            if not value.name or value.name not in defined:
                refusals.add("output", value.name, "no node computes it")
        return Graph(tuple(value.name for value in graph.output), constants, tuple(reversed(nodes)), refusals)

    def _check_element_type(self, name: str, initialisers: Mapping[str, onnx.TensorProto]) -> None:
        if name in initialisers:
            dtype_of(initialisers[name].data_type)
        elif name in self.types and self.types[name].type.WhichOneof("value"):
            _declared_at_cut(self.types[name])

    def _folded(self, node: onnx.NodeProto, fixed: Any, initialisers: Any) -> dict[str, npt.NDArray[Any]] | None:
        with contextlib.suppress(Error):  # data that cannot be read is reported with its initialiser
            results = evaluated(node, fixed, initialisers, self.source.array, self.opset)
            if results and all(array.dtype.name in DTYPES for array in results.values()):
                return results
        return None

    def _attribute(self, attribute: onnx.AttributeProto, schema: Any, outside: Collection[str]) -> Any:
        if schema is not None:
            described = schema.attributes.get(attribute.name)
            if described is None:
                version = f"{schema.name}-{schema.since_version}"
                raise Error(f"the attribute {attribute.name}, which {version} does not have")
            if attribute.ref_attr_name or attribute.type != int(described.type):
                raise Error(f"the attribute {attribute.name}, which must be of type {described.type.name}")
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self._array(value)
        if isinstance(value, onnx.GraphProto):
            return self.graph(value, {}, outside, Refusals())
        if attribute.name == "to" or attribute.name == "output_dtype" and value:
            return dtype_of(value)
        if attribute.type == attribute.STRINGS:
            return [each.decode(errors="replace") for each in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _node(self, node: onnx.NodeProto, label: str, outside: Collection[str]) -> Node:
        translation, schema = TRANSLATIONS.get(_full_name(node)), None
        if translation is None:
            raise Error("an unsupported operator")
        if node.domain in STANDARD_DOMAINS and (schema := _schema(node.op_type, self.opset)) is None:
            advice = f"export or convert to one from {OLDEST_OPSET} to {NEWEST_OPSET} that has it"
            raise Error(self.too_old or f"opset {self.original_opset}; {advice}")
        inputs, outputs = _without_trailing_blanks(node.input), _without_trailing_blanks(node.output)
        # ONNX leaves names that start with two underscores to tools, for their own notes.
        given = [each for each in node.attribute if not each.name.startswith("__")]
        attributes = {each.name: self._attribute(each, schema, outside) for each in given}
        parameters = translation.signature.parameters
        for key, value in attributes.items():
            if key not in parameters or key in translation.only and value not in translation.only[key]:
                raise Error(f"the attribute {key}" + (f"={value!r}" if isinstance(value, int | float | str) else ""))
        refusal = translation.refuses(self._kind(inputs[0] if inputs else ""))
        if refusal or len(outputs) > (translation.results or len(outputs)):
            raise Error(refusal or f"{len(outputs)} outputs")
        context = {"opset": self.original_opset, "outputs": len(outputs), "dtype": None, "evaluator": None}
        attributes = {key: value for key, value in context.items() if key in parameters} | attributes
        try:
            translation.signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise Error(f"the wrong inputs or attributes ({error})") from None
        typed_as = (None,) * len(outputs) if schema is None else _typed_as(schema, inputs, len(outputs))
        return Node(_full_name(node), label, inputs, outputs, attributes, tuple(reads(node)), typed_as)
