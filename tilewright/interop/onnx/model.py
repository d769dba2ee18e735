"""A network as an op: tracing it runs the translation of each node."""

from __future__ import annotations

import inspect
import keyword
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tilewright as tw
from tilewright.declare import Op
from tilewright.dsl.dtypes import FLOAT32, is_narrow_float
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.dsl.recording import is_recording
from tilewright.dsl.spec import as_extents
from tilewright.dsl.tensors import Constant
from tilewright.dsl.trace import RESERVED_NAMES, Definition
from tilewright.interop.onnx.known import Evaluator
from tilewright.interop.onnx.reader import Declared, Network, Node
from tilewright.runtime.arguments import as_host_array


def identifier(name: str, taken: Collection[str] = ()) -> str:
    """`input.1` becomes `input_1`: a name that Python, the command line and schedule files all take."""
    plain = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    plain = plain if plain[:1].isalpha() else f"x{plain}"
    while keyword.iskeyword(plain) or plain in RESERVED_NAMES or plain in taken:
        plain += "_"
    return plain


def _default_spec(declared: Declared, name: str) -> Any:
    if declared.shape is None:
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
        model.__doc__ = f"An ONNX model of {len(network.nodes)} nodes that computes {', '.join(network.outputs)}."
        super().__init__(model, identifier(network.name or "model"))

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        return super().bind(args, {self.names.get(key, key): value for key, value in keywords.items()})


class Model(Op):
    """In a direct call, an array that decides a shape is taken as a constant."""

    def __init__(self, network: Network) -> None:
        definition = _Definition(network)
        super().__init__(definition)
        self._network = network
        deciding: set[str] = set()
        for node in reversed(network.nodes):
            whole = not deciding.isdisjoint(node.outputs) and node.operator not in ("Shape", "Size")
            deciding.update(name for d, name in enumerate(node.inputs) if whole or node.translation.is_known(d))
        self._deciding = {
            key
            for position, (name, alias) in enumerate(definition.names.items())
            if name in deciding
            for key in (position, alias, *([] if name in RESERVED_NAMES else [name]))
        }

    def __reduce__(self) -> tuple[Any, ...]:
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


def _check_input(declared: Declared, given: Any, named: dict[str, Any]) -> None:
    if not isinstance(given, Tensor):
        raise Error(f"the input {declared.name!r} needs an array or a tw.spec of {declared.dtype}, not {given!r}")
    if given.dtype != declared.dtype:
        raise Error(f"the input {declared.name!r} must be {declared.dtype}, not {given.dtype}")
    if declared.shape is not None:
        message = f"the input {declared.name!r} has shape {given.shape}, but the model takes {declared.shape}"
        tw.require(given.ndim == len(declared.shape), message)
        for size, wanted in zip(given.shape, declared.shape, strict=True):
            if isinstance(wanted, str):
                tw.require(size == named.setdefault(wanted, size), f"{message} with {wanted} = {named[wanted]}")
            elif wanted is not None:
                tw.require(size == wanted, message)


def _run(network: Network, tensors: Sequence[Any]) -> Any:
    values: dict[str, Any] = {"": None}
    for name, data in network.constants.items():
        values[name] = Tensor(Constant(identifier(name), as_extents(data.shape), data.dtype, data))
    named: dict[str, Any] = {}
    for declared, given in zip(network.inputs, tensors, strict=True):
        _check_input(declared, given, named)
        values[declared.name] = given
    evaluator = Evaluator()
    failures = []
    for node in network.nodes:
        if all(name in values for name in node.inputs):  # else it follows a node that failed
            try:
                results = _translate(node, [values[name] for name in node.inputs], evaluator)
                values.update({name: result for name, result in zip(node.outputs, results, strict=False) if name})
            except Error as error:
                failures.append(f"{node.operator} {node.name!r}: {error.message}")
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                failures.append(
                    f"{node.operator} {node.name!r}: its inputs and attributes do not fit together ({error})"
                )
    if failures:
        raise Error("\n  ".join(failures))
    outputs = tuple(values[name] for name in network.outputs)
    return outputs if len(outputs) > 1 else outputs[0]


def _translate(node: Node, inputs: list[Any], evaluator: Evaluator) -> Sequence[Tensor]:
    translation, attributes = node.translation, node.attributes
    attributes = {**attributes, "dtype": inputs[0].dtype} if "dtype" in attributes else attributes
    for position, (name, given) in enumerate(zip(node.inputs, inputs, strict=True)):
        if given is not None and translation.is_known(position):
            inputs[position] = evaluator.elements(given, name)

    def stages() -> Sequence[Tensor]:
        narrow = translation.widens and is_narrow_float(inputs[0].dtype)
        wide = [x.astype(FLOAT32) if narrow and isinstance(x, Tensor) else x for x in inputs]
        results = translation.function(*wide, **attributes)
        first, *others = [results] if isinstance(results, Tensor) else results
        return [first.astype(inputs[0].dtype) if narrow else first, *others]

    results: Sequence[Tensor] = Definition(stages, identifier(node.name)).nested((), {})
    return results
