"""Shape arithmetic: the elements of small tensors that follow from constants and sizes alone, found while tracing.

Operators have one translation each, into stages. Where a result decides a shape, its stages are evaluated here.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from tilewright.dsl.conditions import TRUE, choose_index
from tilewright.dsl.dtypes import BOOL, is_float
from tilewright.dsl.errors import Error
from tilewright.dsl.expr import (
    Array,
    Call,
    Cast,
    Fail,
    Read,
    Reduce,
    Select,
    call,
    const,
    constant_value,
    select,
    substitute,
)
from tilewright.dsl.handles import Tensor, array_of
from tilewright.dsl.index import ONE, ZERO, Cond, Index, as_index
from tilewright.dsl.nodes import Expr
from tilewright.dsl.reducers import combine
from tilewright.dsl.reference import evaluate_arrays
from tilewright.dsl.scalars import Scalar, binary
from tilewright.dsl.simplify import simplify_cond
from tilewright.dsl.tensors import Compute, Constant, Input, expressions, topological
from tilewright.ops._attributes import known_of_sizes, simple_fraction, simplest

_MOST_ELEMENTS = 4096


class _Ratio(NamedTuple):
    """A number that depends on sizes. Exporters compute some sizes in floats, as in floor(height * 1.5)."""

    top: Index
    bottom: int = 1


class NotKnown(Error):
    """A value that decides a shape depends on data, or on sizes in a way that cannot be followed."""


class _Unknown(Exception):
    pass


def fixed_number(tensor: Tensor) -> Any:
    """The value of a constant with one element, or None for any other tensor."""
    array = array_of(tensor)
    return array.data.item() if isinstance(array, Constant) and array.data.size == 1 else None


def _ratio(value: Any) -> _Ratio:
    if isinstance(value, _Ratio):
        return value
    if isinstance(value, Cond):
        return _Ratio(choose_index(value, ONE, ZERO))
    if not math.isfinite(value):
        raise _Unknown("on arithmetic with sizes and infinities")
    top, bottom = (simple_fraction(abs(value)) if value % 1 else abs(value)).as_integer_ratio()
    return _Ratio(as_index(top if value >= 0 else -top), bottom)


def _symbolic(op: str, left: _Ratio, right: _Ratio) -> Any:
    if op in ("floor", "ceil"):
        return _Ratio((left.top + (left.bottom - 1) * (op == "ceil")) // left.bottom)
    if op == "neg":
        return _Ratio(-left.top, left.bottom)
    if op == "mul":
        return _Ratio(left.top * right.top, left.bottom * right.bottom)
    if op == "div" and (right.top.constant or 0) > 0:
        return _Ratio(left.top * right.bottom, left.bottom * right.top.offset)
    if op not in ("add", "sub", "maximum", "minimum", "floordiv", "mod", "lt", "le", "eq", "ne"):
        raise _Unknown(f"on {op!r} of a symbolic size: compile with fixed sizes")
    result = binary(op, Scalar(left.top * right.bottom, True), Scalar(right.top * left.bottom, True)).node
    if isinstance(result, Index):
        return _Ratio(result, 1 if op == "floordiv" else left.bottom * right.bottom)
    return result


def _settled(value: Any) -> Any:
    if isinstance(value, Cond):
        value = simplify_cond(value, known_of_sizes())
        return value if value.variables else value is TRUE
    if isinstance(value, _Ratio) and not value.top.terms:
        return value.top.offset if value.bottom == 1 else value.top.offset / value.bottom
    return value


class Evaluator:
    """A value is a Python number, a `_Ratio` or a `Cond`."""

    def __init__(self) -> None:
        self._values: dict[Expr, Any] = {}
        self._arrays: dict[Array, Any] = {}

    def elements(self, tensor: Tensor, name: str) -> list[Any]:
        """In row-major order: numbers, and scalars for integers that depend on symbolic sizes."""
        array = array_of(tensor)
        try:
            if not all(isinstance(size, int) for size in tensor.shape) or math.prod(tensor.shape) > _MOST_ELEMENTS:
                raise _Unknown(f"on a tensor of shape {tensor.shape}")
            values = [self._element(array, at) for at in itertools.product(*map(range, tensor.shape))]
            if array.dtype.kind not in "iu" and any(isinstance(value, _Ratio | Cond) for value in values):
                raise _Unknown("on symbolic sizes: compile with fixed sizes")
        except _Unknown as cause:
            raise NotKnown(f"{name!r} must be known when compiling, but depends {cause}") from None
        return [simplest(Scalar(value.top, True)) if isinstance(value, _Ratio) else value for value in values]

    def _element(self, array: Array, at: tuple[Any, ...]) -> Any:
        if isinstance(array, Input):
            raise _Unknown(f"on the values of the input {array.name}: pass that as a tw.const")
        if not all(isinstance(position, int) for position in at):
            raise _Unknown("on a symbolic position")
        if isinstance(array, Constant):
            return array.data[at].item()
        if not isinstance(array, Compute):
            return self._whole(array)[at].item()
        return self._value(substitute(array.body, {a.var: as_index(i) for a, i in zip(array.axes, at, strict=True)}))

    def _whole(self, array: Array) -> Any:
        """A scatter or a scan has no formula for one element."""
        if array not in self._arrays:
            for each in topological([array]):
                if isinstance(each, Input):
                    raise _Unknown(f"on the values of the input {each.name}: pass that as a tw.const")
                if any(var.is_size for part in (*each.shape, *expressions(each)) for var in part.variables):
                    raise _Unknown("on a scatter or a scan of symbolic sizes: compile with fixed sizes")
            self._arrays[array] = evaluate_arrays([array])[0]
        return self._arrays[array]

    def _value(self, node: Expr) -> Any:
        if node not in self._values:
            known = constant_value(node)
            self._values[node] = _settled(self._evaluate(node)) if known is None else known
        return self._values[node]

    def _evaluate(self, node: Expr) -> Any:
        match node:
            case Index():
                return _Ratio(node)
            case Cond():
                return node
            case Fail(message):
                raise Error(message)
            case Read(array, indices):
                return self._element(array, tuple(map(self._value, indices)))
            case Select(cond, then, otherwise):
                test = self._value(cond)
                if not isinstance(test, Cond):
                    return self._value(then if test else otherwise)
                a, b = _ratio(self._value(then)), _ratio(self._value(otherwise))
                chosen = _Ratio(choose_index(test, a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)
                return _symbolic("ne", chosen, _ratio(0)) if node.dtype == BOOL else chosen
            case Reduce(reducer, axes, (term,), where, (total,)):
                if any(axis.extent.terms for axis in axes) or math.prod(a.extent.offset for a in axes) > 64:
                    raise _Unknown("on a long reduction")
                for point in itertools.product(*[range(axis.extent.offset) for axis in axes]):
                    at = {axis.var: as_index(i) for axis, i in zip(axes, point, strict=True)}
                    total = select(
                        substitute(where, at), combine(reducer.step, [total], [substitute(term, at)])[0], total
                    )
                return self._value(total)
        return self._operate(node, [self._value(operand) for operand in node.operands])

    def _operate(self, node: Expr, values: list[Any]) -> Any:
        if not isinstance(node, Call | Cast):
            raise _Unknown("on the position of an extreme")
        leaves = [
            v if isinstance(v, Cond | _Ratio) else const(v, x.dtype) for v, x in zip(values, node.operands, strict=True)
        ]
        plain = [leaf for leaf in leaves if not isinstance(leaf, _Ratio)]
        if not any(isinstance(value, _Ratio | Cond) for value in values):
            return evaluate_arrays([Compute("", (), node.dtype, (), node.rebuild(plain))])[0].item()
        if isinstance(node, Call) and node.dtype == BOOL and node.op in ("and", "or", "not"):
            return call(node.op, *plain)
        first = _ratio(values[0])
        if isinstance(node, Call):
            return _symbolic("ne" if node.op == "xor" else node.op, first, _ratio(values[-1]))
        if node.dtype == BOOL:
            return _symbolic("ne", first, _ratio(0))
        if node.dtype.itemsize < 4:
            raise _Unknown(f"on a symbolic size as {node.dtype}: compile with fixed sizes")
        if is_float(node.dtype) or first.bottom == 1:
            return first
        down, up = (_symbolic(op, first, first).top for op in ("floor", "ceil"))
        return _Ratio(choose_index(_symbolic("le", _ratio(0), first), down, up))
