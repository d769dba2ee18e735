"""Read an ONNX file, and refuse it with one message that lists all that cannot be translated."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnx.inliner

from tilewright.dsl.dtypes import DType
from tilewright.dsl.errors import Error
from tilewright.dsl.spec import as_extents
from tilewright.interop.onnx import elementwise, resize, rows, shapes, windows  # noqa: F401  (they fill the table)
from tilewright.interop.onnx.table import TRANSLATIONS, Kind, Translation, dtype_of
from tilewright.runtime.files import as_path

OLDEST_OPSET, NEWEST_OPSET = 11, 29
_STANDARD_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class Node:
    operator: str
    name: str
    translation: Translation
    inputs: tuple[str, ...]  # "" for an optional one that is left out
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Declared:
    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None  # None where the file does not say


@dataclass(frozen=True)
class Network:
    name: str
    inputs: tuple[Declared, ...]
    outputs: tuple[str, ...]
    constants: dict[str, npt.NDArray[Any]]
    nodes: tuple[Node, ...]


def read_network(source: Any) -> Network:
    if isinstance(source, onnx.ModelProto):
        model, shown, name = source, "the model", source.graph.name
    else:
        path = as_path(source)
        model, shown, name = _load(str(path)), str(path), path.stem
    if not _is_text(model):
        raise Error(f"{shown} is damaged: a name in it is not UTF-8 text")
    if not model.graph.output:
        raise Error(f"{shown} is not an ONNX model, or has no outputs")
    try:
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
    except Exception as error:
        raise Error(f"the functions of {shown} cannot be expanded: {error}") from None
    reader = _Reader(model)
    network = reader.network(name)
    if reader.problems:
        raise Error(f"{shown} cannot be imported, because of:" + "".join(f"\n  {line}" for line in reader.report()))
    return network


def _load(path: str) -> onnx.ModelProto:
    try:
        model = onnx.load_model(path, "protobuf", load_external_data=False)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except Exception:  # protobuf's errors differ between its implementations
        raise Error(f"{path} is not an ONNX model, or is cut short: export or download it again") from None
    try:
        onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(path)))
    except Exception as error:
        raise Error(f"cannot read the external data of {path}, which must lie in its folder: {error}") from None
    return model


def _is_text(message: Any) -> bool:
    """Protobuf gives bytes for a string that it cannot decode."""
    for field in message.DESCRIPTOR.fields:
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            value = getattr(message, field.name)
            is_single = isinstance(value, str | bytes) or hasattr(value, "DESCRIPTOR")
            items = [value] * message.HasField(field.name) if is_single else value
            if not all(isinstance(item, str) or not isinstance(item, bytes) and _is_text(item) for item in items):
                return False
    return True


def _array(tensor: onnx.TensorProto) -> npt.NDArray[Any]:
    dtype = dtype_of(tensor.data_type)
    if onnx.external_data_helper.uses_external_data(tensor):
        raise Error("external data that is not loaded: pass the path of the file")
    try:
        data = np.array(onnx.numpy_helper.to_array(tensor), dtype, order="C")
    except (TypeError, ValueError):
        data = None
    if data is None or data.shape != tuple(tensor.dims):
        raise Error(f"data that does not fill the shape {tuple(tensor.dims)}")
    as_extents(data.shape)
    data.flags.writeable = False
    return data


def _attribute(attribute: onnx.AttributeProto, schema: onnx.defs.OpSchema) -> Any:
    described: Any = schema.attributes.get(attribute.name)
    if described is None:
        raise Error(f"the attribute {attribute.name}, which {schema.name}-{schema.since_version} does not have")
    if attribute.ref_attr_name or attribute.type != int(described.type):
        raise Error(f"the attribute {attribute.name}, which must be of type {described.type.name}")
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _array(value)
    if attribute.name == "to":
        return dtype_of(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _declared(value: onnx.ValueInfoProto) -> Declared:
    if not value.type.HasField("tensor_type"):
        raise Error("a value that is not a tensor")
    tensor = value.type.tensor_type
    sizes = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param.strip()
        for dim in tensor.shape.dim
    ]
    shape = tuple(None if size in ("", "?", "-1", "None") else size for size in sizes)
    as_extents([size or 1 for size in shape])
    return Declared(value.name, dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None)


def _kinds(model: onnx.ModelProto) -> dict[str, Kind]:
    with contextlib.suppress(Exception):  # it only lets more be refused early
        model = onnx.shape_inference.infer_shapes(model)
    kinds = {}
    for value in [*model.graph.value_info, *model.graph.input]:
        with contextlib.suppress(Error):
            declared = _declared(value)
            kinds[value.name] = Kind(declared.dtype, None if declared.shape is None else len(declared.shape))
    return kinds


def _without_trailing_blanks(names: Any) -> tuple[str, ...]:
    return tuple(names[: max([position + 1 for position, name in enumerate(names) if name], default=0)])


class _Reader:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph, self.kinds = model.graph, _kinds(model)
        self.opset = max([each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS], default=0)
        self.problems: dict[tuple[str, str], list[str]] = {}  # the names that share each

    @contextlib.contextmanager
    def _noting(self, what: str, name: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.problems.setdefault((what, error.message), []).append(name)

    def report(self) -> list[str]:
        return [f"{what} {', '.join(map(repr, names))}: {cause}" for (what, cause), names in self.problems.items()]

    def network(self, name: str) -> Network:
        graph, constants, inputs, nodes = self.graph, {}, [], []
        needed = {value.name for value in graph.output}
        used = []
        for position, node in reversed(list(enumerate(graph.node))):
            if needed.intersection(node.output):
                needed.update(filter(None, node.input))
                used.append((node.name or f"{node.op_type}_{position}", node))
        for tensor in graph.initializer:
            if tensor.name in needed:
                with self._noting("initialiser", tensor.name):
                    constants[tensor.name] = _array(tensor)
        defined = {"", *[tensor.name for tensor in graph.initializer]}
        for value in graph.input:
            if value.name not in defined:  # old exporters list the weights among the inputs
                with self._noting("input", value.name):
                    inputs.append(_declared(value))
            defined.add(value.name)
        for label, node in reversed(used):
            with self._noting(".".join(filter(None, (node.domain, node.op_type))), label):
                nodes.append(self._node(node, label))
                for missing in set(node.input) - defined:
                    raise Error(f"its input {missing!r} is not a dense initialiser, an input or an earlier result")
            defined.update(node.output)
        for value in graph.output:
            with self._noting("output", value.name):
                if not value.name or value.name not in defined:
                    raise Error("no node computes it")
        return Network(name, tuple(inputs), tuple(value.name for value in graph.output), constants, tuple(nodes))

    def _schema(self, operator: str) -> onnx.defs.OpSchema:
        """An opset outside the range is fine for an operator that it defines as some opset inside does."""
        nearest = min(max(self.opset, OLDEST_OPSET), NEWEST_OPSET)
        if 0 < self.opset <= max(NEWEST_OPSET, onnx.defs.onnx_opset_version()):
            with contextlib.suppress(onnx.defs.SchemaError):
                schema = onnx.defs.get_schema(operator, self.opset)
                if schema.since_version == onnx.defs.get_schema(operator, nearest).since_version:
                    return schema
        raise Error(f"opset {self.opset}; export or convert to one from {OLDEST_OPSET} to {NEWEST_OPSET} that has it")

    def _node(self, node: onnx.NodeProto, label: str) -> Node:
        translation = TRANSLATIONS.get(node.op_type) if node.domain in _STANDARD_DOMAINS else None
        if translation is None:
            raise Error("an unsupported operator")
        schema = self._schema(node.op_type)
        inputs, outputs = _without_trailing_blanks(node.input), _without_trailing_blanks(node.output)
        # ONNX leaves names that start with two underscores to tools, for their own notes.
        attributes = {each.name: _attribute(each, schema) for each in node.attribute if not each.name.startswith("__")}
        parameters = translation.signature.parameters
        for key, value in attributes.items():
            if key not in parameters or key in translation.only and value not in translation.only[key]:
                raise Error(f"the attribute {key}" + (f"={value!r}" if isinstance(value, int | float | str) else ""))
        refusal = translation.refuses(self.kinds.get(inputs[0] if inputs else "", Kind()))
        if refusal or len(outputs) > (translation.results or len(outputs)):
            raise Error(refusal or f"{len(outputs)} outputs")
        context = {"opset": self.opset, "outputs": len(outputs), "dtype": None}
        attributes.update({key: value for key, value in context.items() if key in parameters})
        try:
            translation.signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise Error(f"the wrong inputs or attributes ({error})") from None
        return Node(node.op_type, label, translation, inputs, outputs, attributes)
