"""Nodes that run as one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

import tilewright as tw
from tilewright.declare import Op, program_of
from tilewright.dsl.handles import Tensor
from tilewright.dsl.index import Index, Var, evaluate_index
from tilewright.dsl.spec import Spec, extents
from tilewright.dsl.trace import Definition
from tilewright.interop.torch.backend.sizes import example
from tilewright.interop.torch.backend.translation import Translation, value_of
from tilewright.interop.torch.calls import Call, Result, plan_call
from tilewright.interop.torch.layouts import Order, from_stored, in_order, order_of
from tilewright.runtime.kernel import Kernel, artifact_of

_KEPT_CALLS = 256
_MOST_MODELS = 4  # PyTorch gives models of one class one graph, and each of them needs a kernel for its own weights


class Settings(NamedTuple):
    precision: str | None
    frozen: frozenset[int]  # the addresses of the inputs that may become constants


def stored_order(value: torch.Tensor) -> Order:
    return order_of([example(size) for size in value.shape], [example(step) for step in value.stride()])


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class _Variant(NamedTuple):
    """The kernel for one set of constants."""

    kernel: Kernel
    constants: dict[int, tuple[torch.Tensor, int]]  # by position, with their versions; held, so that addresses last
    calls: dict[Any, Call]


class Region:
    """Called with the values of the graph's sizes, then the tensors of `inputs`; gives those of `outputs`.

    Each has the strides that PyTorch would have given it, since the views that follow depend on them.
    """

    def __init__(
        self,
        translation: Translation,
        inputs: Sequence[Node],
        nodes: Sequence[Node],
        outputs: Sequence[Node],
        settings: Settings,
    ) -> None:
        self.__name__ = "kernel"  # what the graph's code calls it
        sizes, results = translation.sizes, [value_of(node) for node in outputs]
        self._settings, self._variables, self._device = settings, list(sizes.sources), results[0].device
        self._orders = [stored_order(value_of(node)) for node in inputs]
        self._specs = [
            tw.spec(in_order(sizes.shape(value_of(node)), order), value_of(node).dtype)
            for node, order in zip(inputs, self._orders, strict=True)
        ]
        self._results: list[tuple[Spec, list[Index], torch.dtype, Order]] = [
            (sizes.spec(y), [sizes.index(step) for step in y.stride()], y.dtype, stored_order(y)) for y in results
        ]
        self._may_freeze = [node.op == "placeholder" for node in inputs]
        self._frozen: list[int] | None = None  # positions
        self._variants: dict[tuple[int, ...], _Variant] = {}

        def graph(*x: Tensor) -> Any:
            translation.require_sizes()
            values = dict(zip(inputs, map(from_stored, x, self._orders), strict=True))
            for node in nodes:
                values[node] = translation.apply(node, values.__getitem__)
            orders = [order for *_, order in self._results]
            return [
                values[y].transpose(order) if order else values[y] for y, order in zip(outputs, orders, strict=True)
            ]

        self._op = Op(Definition(graph))
        program_of(self._op, *self._specs)  # raises now, while PyTorch can still be left to do it

    def _compile(self, tensors: Sequence[torch.Tensor], frozen: Sequence[int]) -> _Variant:
        arguments: list[Any] = list(self._specs)
        for position in frozen:
            tensor, order = tensors[position], self._orders[position]
            arguments[position] = tw.const(tensor.permute(order) if order else tensor)
        kernel = tw.compile(self._op, *arguments, target=str(self._device), precision=self._settings.precision)
        return _Variant(kernel, {position: (tensors[position], _version(tensors[position])) for position in frozen}, {})

    def _variant(self, tensors: Sequence[torch.Tensor]) -> _Variant:
        """A weight that turns out to change is no longer taken for a constant."""
        if self._frozen is None:
            self._frozen = [
                position
                for position, x in enumerate(tensors)
                if self._may_freeze[position]
                and x.data_ptr() in self._settings.frozen
                and all(isinstance(size, int) for size in self._specs[position].shape)
            ]
        frozen = self._frozen
        key = tuple([tensors[position].data_ptr() for position in frozen])
        variant = self._variants.get(key)
        if variant is None and len(self._variants) < _MOST_MODELS:
            variant = self._variants[key] = self._compile(tensors, frozen)
        if variant is None:
            kept = []
        else:
            kept = [p for p, (_, version) in variant.constants.items() if _version(tensors[p]) == version]
            if len(kept) == len(frozen):
                return variant
        self._frozen, self._variants = kept, {}
        return self._variant(tensors)

    def _plan(
        self, kernel: Kernel, values: dict[Var, int], tensors: Sequence[torch.Tensor], orders: list[Order]
    ) -> Call:
        def evaluated(formulas: Sequence[Index]) -> tuple[int, ...]:
            return tuple(evaluate_index(formula, values) for formula in formulas)

        results = [
            Result(evaluated(extents(described)), dtype, order, evaluated(strides))
            for described, strides, dtype, order in self._results
        ]
        given = {var.name: values[var] for var in artifact_of(kernel).signature.sizes}
        return plan_call(kernel, self._device, tensors, orders, results, given)

    def __call__(self, sizes: Sequence[int], *tensors: torch.Tensor) -> list[torch.Tensor]:
        kernel, constants, calls = self._variant(tensors)
        passed = [x for position, x in enumerate(tensors) if position not in constants]
        key = *sizes, *[(x.shape, x.stride(), x.dtype) for x in passed]
        call = calls.get(key)
        if call is None:
            if len(calls) >= _KEPT_CALLS:
                calls.clear()
            orders = [order for position, order in enumerate(self._orders) if position not in constants]
            call = calls[key] = self._plan(kernel, dict(zip(self._variables, sizes, strict=True)), passed, orders)
        return call(passed)
