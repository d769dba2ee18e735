"""Dividing a graph between kernels and PyTorch.

A view is never the result of a kernel. A kernel that reads one computes it from its base, and for anyone else PyTorch
makes it from that base, so results share memory exactly as they do in eager mode.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tilewright.dsl.errors import Error
from tilewright.dsl.index import Index, Var, evaluate_index
from tilewright.interop.torch.backend.region import Region, Settings, stored_order
from tilewright.interop.torch.backend.sizes import example
from tilewright.interop.torch.backend.table import only_if
from tilewright.interop.torch.backend.translation import Translation, is_number, tensor_inputs, used_results, value_of
from tilewright.interop.torch.layouts import is_dense_in

_MOST_NODES = 400  # in one kernel, which keeps it within the language's limit on stages


def _is_view(node: Node) -> bool:
    return node.target is torch.ops.aten._unsafe_view.default or getattr(node.target, "is_view", False)


def _is_only_scattered(node: Node) -> bool:
    """As what is assigned to a slice is. It has the slice's strides, but nothing depends on those."""
    scatters = torch.ops.aten.slice_scatter.default, torch.ops.aten.select_scatter.default
    return all(user.target in scatters and user.args[0] is not node for user in node.users)


def _evaluator(formula: Index, variables: Sequence[Var]) -> Callable[[Sequence[int]], int]:
    def size(values: Sequence[int]) -> int:
        return evaluate_index(formula, dict(zip(variables, values, strict=True)))

    return size


class Partition:
    """`module` computes what `source` does. `left` holds the nodes that stayed with PyTorch, and why."""

    def __init__(self, source: GraphModule, settings: Settings) -> None:
        self._translation, self._settings = Translation(source.graph), settings
        self._places = {node: place for place, node in enumerate(source.graph.nodes)}
        self.left: dict[Node, str] = {}
        self.kernels = 0
        self._views: set[Node] = set()
        self._computed: set[Node] = set()
        self._formulas: dict[Node, Index] = {}  # of the numbers that follow from sizes
        for node in source.graph.nodes:
            if node.op == "call_function":
                self._classify(node)

        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._open: dict[Node, None] = {}  # in order, the nodes of the kernel that is being gathered
        for node in source.graph.find_nodes(op="placeholder"):
            self._copy(node)
        self._sizes = [
            self._copies[node] if axis is None else self._graph.call_method("size", (self._copies[node], axis))
            for node, axis in self._translation.sizes.sources.values()
        ]
        for node in source.graph.nodes:
            self._place(node)
        self.module = GraphModule(source, self._graph)

    def _check_layout(self, value: torch.Tensor) -> None:
        shape, strides = [example(size) for size in value.shape], [example(step) for step in value.stride()]
        is_dense = is_dense_in(shape, strides, stored_order(value)) and not example(value.storage_offset())
        only_if(is_dense, "its result is not dense")
        for step in value.stride():
            self._translation.sizes.index(step)

    def _classify(self, node: Node) -> None:
        if node.target is operator.getitem:
            for kind in self._views, self._computed:
                if node.args[0] in kind:
                    kind.add(node)
            return
        try:
            if isinstance(value_of(node), int | torch.SymInt) and node.users:
                self._formulas[node] = self._translation.sizes.index(value_of(node))
                return
            self._translation.try_out(node)
            for result in [] if _is_view(node) or _is_only_scattered(node) else used_results(node):
                self._check_layout(value_of(result))
        except Error as error:
            if not is_number(node):
                self.left[node] = error.message
        else:
            (self._views if _is_view(node) else self._computed).add(node)

    def _device(self, node: Node) -> Any:
        return value_of(used_results(node)[0]).device

    def _place(self, node: Node) -> None:
        if node in self._computed:
            if node.target is operator.getitem:
                return  # it went with the node that it picks from
            first = next(iter(self._open), node)
            if len(self._open) >= _MOST_NODES or self._device(node) != self._device(first):
                self._close()
            self._open.update(dict.fromkeys([node, *used_results(node)]))
        elif node not in self._views and node not in self._formulas:
            if any(self._base(each) in self._open for each in node.all_input_nodes):
                self._close()
            self._copy(node)

    def _base(self, node: Node) -> Node:
        while node in self._views:
            node = tensor_inputs(node)[0]
        return node

    def _copy(self, node: Node) -> Node:
        """Views and sizes are put into the new graph only when something there needs them."""
        if node not in self._copies:
            if node in self._formulas:
                size = _evaluator(self._formulas[node], list(self._translation.sizes.sources))
                self._copies[node] = self._graph.call_function(size, (self._sizes,))
            else:
                self._copies[node] = self._graph.node_copy(node, self._copy)
        return self._copies[node]

    def _is_needed_outside(self, node: Node, inside: dict[Node, None]) -> bool:
        users = [user for user in node.users if user not in inside and user not in self._formulas]
        return any(user not in self._views or self._is_needed_outside(user, inside) for user in users)

    def _in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._places.__getitem__)

    def _close(self) -> None:
        members, self._open = self._open, {}
        views, inputs = set(), set()
        for each in [each for node in members for each in tensor_inputs(node)]:
            while each in self._views:
                views.add(each)
                each = tensor_inputs(each)[0]
            if each not in members:
                inputs.add(each)
        outputs = [y for y in members if torch.is_tensor(value_of(y)) and self._is_needed_outside(y, members)]
        given, nodes = self._in_order(inputs), self._in_order([*members, *views])
        try:
            only_if(outputs, "nothing reads its result")
            region = Region(self._translation, given, nodes, outputs, self._settings)
        except Error as error:
            for node in self._in_order(members):
                self._copy(node)
                if node.target is not operator.getitem:
                    self.left[node] = error.message
            return
        self.kernels += 1
        results = self._graph.call_function(region, (self._sizes, *map(self._copy, given)))
        for position, node in enumerate(outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (results, position))
