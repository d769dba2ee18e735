"""PyTorch's symbolic integers as our own sizes, and the nodes of a graph that give them their values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.dsl.dtypes import FLOAT64
from tilewright.dsl.errors import Error
from tilewright.dsl.index import Index, Var, as_index, maximum, minimum, size_var
from tilewright.dsl.scalars import Scalar, as_scalar
from tilewright.dsl.spec import Spec, spec

_OPERATIONS: dict[str, Callable[[Index, Index], Index]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": maximum,
    "Min": minimum,
}
_REAL_OPERATIONS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
}


def example(size: Any) -> int:
    """Its value in the call that is being compiled."""
    value = size.node.hint if isinstance(size, torch.SymInt) else size
    if value is None:
        raise Error("a size depends on data")
    return int(value)


class Sizes:
    def __init__(self, graph: Graph) -> None:
        self.sources: dict[Var, tuple[Node, int | None]] = {}  # an input of the graph and, if a tensor, its axis
        for node in graph.find_nodes(op="placeholder"):
            value = node.meta.get("val")
            is_dense = isinstance(value, torch.Tensor) and not value.is_nested
            for axis, size in enumerate(value.shape) if is_dense else [(None, value)]:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and statically_known_true(size >= 1):
                    self.sources.setdefault(size_var(str(size.node.expr)), (node, axis))

    def _converted(self, formula: Any) -> Index:
        kind = type(formula).__name__
        if formula.is_Integer:
            return as_index(int(formula))
        if formula.is_Symbol and size_var(str(formula)) in self.sources:
            return size_var(str(formula)).index
        if kind in _OPERATIONS:
            return functools.reduce(_OPERATIONS[kind], map(self._converted, formula.args))
        if kind in ("Pow", "PowByNatural") and formula.args[1].is_Integer and formula.args[1] > 0:
            return functools.reduce(operator.mul, [self._converted(formula.args[0])] * int(formula.args[1]))
        raise Error(f"{formula} is not whole-number arithmetic on the sizes of the inputs")

    def real(self, formula: Any) -> Any:
        """A symbolic float, in the precision that Python gives it."""
        kind = type(formula).__name__
        if formula.is_Number:
            return as_scalar(np.float64(formula))
        if kind in _REAL_OPERATIONS:
            return functools.reduce(_REAL_OPERATIONS[kind], map(self.real, formula.args))
        return Scalar(self._converted(formula.args[0] if kind == "ToFloat" else formula), True).astype(FLOAT64)

    def index(self, number: Any) -> Index:
        return self._converted(number.node.expr) if isinstance(number, torch.SymInt) else as_index(number)

    def value(self, number: Any) -> Any:
        """As an op computes with it."""
        index = self.index(number)
        return Scalar(index, True) if index.terms else index.offset

    def shape(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        """Only a fixed 1 broadcasts. Comparing a size with 1 makes PyTorch compile again when it is no longer that."""
        return tuple(1 if example(size) == 1 and size == 1 else self.value(size) for size in tensor.shape)

    def spec(self, tensor: torch.Tensor) -> Spec:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            raise Error("a tensor is sparse, nested or lazily negated")
        return spec(self.shape(tensor), tensor.dtype)
