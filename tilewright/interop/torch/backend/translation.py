"""The nodes of PyTorch's graphs as stages of an op."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

import tilewright as tw
from tilewright.declare import program_of
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.interop.torch.backend import pointwise, reductions, shapes, windows  # noqa: F401  they fill the table
from tilewright.interop.torch.backend.decompositions import decomposed
from tilewright.interop.torch.backend.sizes import Sizes
from tilewright.interop.torch.backend.table import RULES, Expected, converted, is_empty, only_if
from tilewright.ops._attributes import surely

_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)


def value_of(node: Node) -> Any:
    """What PyTorch knows of its value: a tensor without data, a number, several of those, or None."""
    return node.meta.get("val")


def is_number(node: Node) -> bool:
    return isinstance(value_of(node), _NUMBERS)


def tensor_inputs(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if not is_number(each)]


def used_results(node: Node) -> list[Node]:
    """The nodes that stand for its tensors: itself or, if it has several, those that pick one."""
    return [node] if isinstance(value_of(node), torch.Tensor) else [user for user in node.users if user.users]


class Translation:
    def __init__(self, graph: Graph) -> None:
        self.sizes = Sizes(graph)
        self._parts: dict[Node, Graph] = {}

    def _expected(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._expected(each) for each in value]
        return Expected(self.sizes.shape(value), self.sizes.spec(value).dtype) if torch.is_tensor(value) else None

    def _conformed(self, result: Any, value: Any) -> Any:
        """With PyTorch's dtype and formulas for sizes, so that a node meets in a kernel what it met in its trial."""
        if isinstance(value, list | tuple):
            return [self._conformed(*pair) for pair in zip(result, value, strict=True)]
        if result is None or not torch.is_tensor(value):
            return None
        shape, dtype = self._expected(value)
        y = converted(result if isinstance(result, Tensor) else tw.compute((), lambda: result), dtype)
        only_if(y.ndim == len(shape), f"PyTorch expects {len(shape)} axes, not {y.ndim}")
        differing = [own == wanted for own, wanted in zip(y.shape, shape, strict=True) if not surely(own == wanted)]
        for same in differing:
            tw.require(same, f"PyTorch expects the shape {shape}, not {y.shape}")
        return tw.compute(shape, lambda *at: y.get(at, 0)) if differing else y

    def _argument(self, node: Node, tensor: Callable[[Node], Any]) -> Any:
        if not is_number(node):
            return tensor(node)
        value = value_of(node)
        only_if(not isinstance(value, torch.SymBool), "an argument is a condition on sizes")
        if isinstance(value, torch.SymFloat):
            return self.sizes.real(value.node.expr)
        return self.sizes.value(value) if isinstance(value, torch.SymInt) else value

    def _apply_parts(self, node: Node, tensor: Callable[[Node], Any]) -> Any:
        if node not in self._parts:
            self._parts[node] = decomposed(node)
        graph = self._parts[node]
        inputs = zip(graph.find_nodes(op="placeholder"), node.all_input_nodes, strict=True)
        values = {inner: tensor(outer) for inner, outer in inputs if not is_number(outer)}
        for part in graph.nodes:
            if part.op not in ("placeholder", "output") and not is_number(part):
                try:
                    values[part] = self.apply(part, values.__getitem__)
                except Error as error:
                    raise Error(f"it needs {part.target}, and {error.message}") from None
        return map_arg(graph.output_node().args[0], values.__getitem__)

    def apply(self, node: Node, tensor: Callable[[Node], Any]) -> Any:
        """Inside an op, the result of `node`. `tensor` gives those of its inputs."""
        if node.target is operator.getitem:
            several, position = node.args
            assert isinstance(several, Node)
            result = tensor(several)[position]
            only_if(result is not None or not node.users, f"its result {position} is needed too")
            return result
        only_if(getattr(node.target, "namespace", None) in ("aten", "prims"), "it is not one of PyTorch's operators")
        name = str(node.target).removeprefix("aten.")
        rule = RULES.get(name) or RULES.get(name.rpartition(".")[0])
        if rule is None:
            return self._conformed(self._apply_parts(node, tensor), value_of(node))
        if rule is not shapes.cat:  # a cache of keys and values starts out empty
            only_if(not any(is_empty(tensor(each)) for each in tensor_inputs(node)), "a tensor is empty")
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: self._argument(each, tensor))
        return self._conformed(rule(self._expected(value_of(node)), *args, **kwargs), value_of(node))

    def require_sizes(self) -> None:
        """Tell the op that is being traced what PyTorch guarantees."""
        for var in self.sizes.sources:
            tw.require(tw.size(var.name) >= 1, f"PyTorch compiled for {var.name} of at least 1")

    def try_out(self, node: Node) -> None:
        """Raises Error, with the reason, if `node` has to stay with PyTorch."""
        inputs, results = tensor_inputs(node), used_results(node)
        values = [value_of(each) for each in inputs + results]
        only_if(results and all(map(torch.is_tensor, values)), "it does not compute tensors from tensors")
        devices = {value.device for value in values}
        only_if(len(devices) == 1 and devices.pop().type in ("cpu", "cuda"), "it is not all on the CPU or on one card")

        def trial(*tensors: Tensor) -> Any:
            self.require_sizes()
            result = self.apply(node, dict(zip(inputs, tensors, strict=True)).__getitem__)
            return [result if each is node else self.apply(each, lambda _: result) for each in results]

        try:
            program_of(tw.op(trial), *[self.sizes.spec(value_of(each)) for each in inputs])
        except Error as error:
            raise Error(error.message.removeprefix("trial").lstrip(": ")) from None
