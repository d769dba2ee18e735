"""A network as an op: tracing it runs the translation of each node."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tilewright as tw
from tilewright.declare import Op
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.dsl.recording import is_recording
from tilewright.dsl.trace import RESERVED_NAMES, Definition
from tilewright.interop.onnx.known import Evaluator
from tilewright.interop.onnx.reader import Declared, Graph, Network
from tilewright.interop.onnx.tracing import identifier, trace_graph
from tilewright.runtime.arguments import as_host_array


def _default_spec(declared: Declared, name: str) -> Any:
    if declared.shape is None or declared.dtype is None:
        return None
    return tw.spec([f"{name}_{d}" if size is None else size for d, size in enumerate(declared.shape)], declared.dtype)


class _Definition(Definition):
    """Inputs answer to their names in the file as well as to the identifiers made of them."""

    def __init__(self, network: Network) -> None:
        self.names = {declared.name: "" for declared in network.inputs}
        # One that needs no change keeps its name, which would otherwise mean two inputs.
        for name in sorted(self.names, key=lambda name: identifier(name) != name):
            self.names[name] = identifier(name, self.names.values())

        def model(*tensors: Any) -> Any:
            return _run(network, tensors)

        parameters = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=_default_spec(declared, name))
            for declared, name in zip(network.inputs, self.names.values(), strict=True)
        ]
        model.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        graph = network.graph
        model.__doc__ = f"An ONNX model of {len(graph.nodes)} nodes that computes {', '.join(graph.outputs)}."
        super().__init__(model, identifier(network.name or "model"))

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        return super().bind(args, {self.names.get(key, key): value for key, value in keywords.items()})


class Model(Op):
    """In a direct call, an array that decides a shape is taken as a constant."""

    def __init__(self, network: Network) -> None:
        definition = _Definition(network)
        super().__init__(definition)
        self._network = network
        deciding = _deciding(network.graph, set(), definition.names)
        self._deciding = {
            key
            for position, (name, alias) in enumerate(definition.names.items())
            if name in deciding
            for key in (position, alias, *([] if name in RESERVED_NAMES else [name]))
        }

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Model, (self._network,)

    def _fixed(self, key: int | str, given: Any) -> Any:
        is_data = key in self._deciding and not isinstance(given, Tensor | tw.Spec) and not is_recording()
        return tw.const(as_host_array(given, f"input {key}")) if is_data else given

    def _with_constants(self, method: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return method(*map(self._fixed, range(len(args)), args), **{k: self._fixed(k, v) for k, v in keywords.items()})

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self._with_constants(super().__call__, args, keywords)

    def reference(self, /, *args: Any, **keywords: Any) -> Any:
        return self._with_constants(super().reference, args, keywords)

    def stages(self, /, *args: Any, **keywords: Any) -> Any:
        return self._with_constants(super().stages, args, keywords)


def _deciding(graph: Graph, deciding: set[str], inputs: Collection[str]) -> set[str]:
    """Add to `deciding` the values that shapes depend on."""
    for node in reversed(graph.nodes):
        whole = not deciding.isdisjoint(node.outputs) and node.operator not in ("Shape", "Size")
        deciding.update(name for d, name in enumerate(node.inputs) if whole or node.translation.is_known(d))
        for branch in node.attributes.values():
            if isinstance(branch, Graph):
                deciding.update(name for name in node.inputs if name in inputs)  # a switch, given by the caller
                deciding.update(branch.outputs if whole else ())
                _deciding(branch, deciding, inputs)
    return deciding


def _check_input(declared: Declared, given: Any) -> None:
    """Sizes of one name may differ: exporters reuse names, and a node that needs them equal says so."""
    if not isinstance(given, Tensor):
        of_dtype = "" if declared.dtype is None else f" of {declared.dtype}"
        raise Error(f"the input {declared.name!r} needs an array or a tw.spec{of_dtype}, not {given!r}")
    if declared.dtype is not None and given.dtype != declared.dtype:
        raise Error(f"the input {declared.name!r} must be {declared.dtype}, not {given.dtype}")
    if declared.shape is not None:
        message = f"the input {declared.name!r} has shape {given.shape}, but the model takes {declared.shape}"
        tw.require(given.ndim == len(declared.shape), message)
        for size, wanted in zip(given.shape, declared.shape, strict=True):
            if isinstance(wanted, int):
                tw.require(size == wanted, message)


def _run(network: Network, tensors: Sequence[Any]) -> Any:
    given = {}
    for declared, tensor in zip(network.inputs, tensors, strict=True):
        _check_input(declared, tensor)
        given[declared.name] = tensor
    outputs = tuple(trace_graph(network.graph, given, Evaluator()))
    return outputs if len(outputs) > 1 else outputs[0]
