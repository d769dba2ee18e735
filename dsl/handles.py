"""The tensors that users hold inside an op, and the stages that whole-tensor arithmetic makes of them."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tilewright.dsl import scalars, totals, views
from tilewright.dsl.conditions import TRUE, non_negative, within
from tilewright.dsl.contractions import Step, common_extent, einstein_sum, matrix_product
from tilewright.dsl.dlpack import as_array
from tilewright.dsl.dtypes import INT64, DType, as_dtype, is_integer
from tilewright.dsl.errors import Error, user_line
from tilewright.dsl.expr import Array, Axis, Fail, Read, call, cast, fresh_axes, select, substitute
from tilewright.dsl.index import ONE, ZERO, Index, fresh_var
from tilewright.dsl.nodes import Expr
from tilewright.dsl.recording import add_requirement, recording
from tilewright.dsl.scalars import Operand, Scalar, as_scalar
from tilewright.dsl.spec import Quantisation, Quantised, Spec, as_extents, as_quantisation
from tilewright.dsl.tensors import Compute, Constant, Scanned, axes_of_definition
from tilewright.dsl.torch_tensors import host_view, is_torch_tensor


def size_value(extent: Index) -> Any:
    """An extent as users see it: an int, or a scalar if it is given at call time."""
    return Scalar(extent, True) if extent.terms else extent.offset


class _SharedConstant(Constant):
    """What `tw.const` gives. Several ops may read it, so each names a `Constant` of its own for the same data."""

    def in_this_op(self) -> Array:
        return recording().constants.setdefault(self, Constant(self.name, self.shape, self.dtype, self.data))


class Tensor(Operand, Quantised):
    """An input, a constant or a stage. Operators work on it whole, with NumPy's broadcasting."""

    def __init__(self, array: Array, quantisation: Quantisation | None = None, weak: Array | None = None) -> None:
        self._array = array
        self._quantisation = quantisation or Quantisation()
        self._weak = weak  # what is read instead, if the elements are weak floats, as those of where(mask, 0.1, 0.2)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(size_value, self._array.shape))

    @property
    def ndim(self) -> int:
        return len(self._array.shape)

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    def quantised(self, scale: Any, zero_point: Any = None, *, axis: int | None = None) -> Tensor:
        """The same integers, marked as standing for `scale * (stored - zero_point)`. A scale of None unmarks them."""
        return Tensor(self._array, as_quantisation(self._array.shape, self.dtype, scale, zero_point, axis))

    def __getitem__(self, key: Any) -> Any:
        """One element if each axis gets one index; otherwise a stage, as NumPy's basic indexing describes it."""
        parts = key if isinstance(key, tuple) else (key,)
        if isinstance(key, list) or len(parts) >= self.ndim and not any(map(_spans_axes, parts)):
            return self._element(key)
        if any(isinstance(part, Tensor | list | tuple) or isinstance(part, np.ndarray) and part.ndim for part in parts):
            raise Error(f"{self!r} cannot be indexed by an array: write tw.compute(shape, lambda i: x[index[i]])")
        bounds = [(part.start, part.stop, part.step) if isinstance(part, slice) else (part,) for part in parts]
        if any(map(_has_axes, itertools.chain(*bounds))):
            raise Error(f"inside a lambda, {self!r} is read one element at a time, with {self.ndim} indices")
        return self._view(views.sliced(self._source, parts))

    def _element(self, key: Any) -> Scalar:
        read = self._read(key)
        line = user_line()
        recording().read_lines.setdefault(read, line)
        if read.static is not None:
            return Scalar(read, self._weak is not None)
        loaded = [(i, n) for i, n in zip(read.indices, self._array.shape, strict=True) if not isinstance(i, Index)]
        message = f"an index loaded from a tensor lies outside {self!r}" + (
            f" ({os.path.basename(line)})" if line else ""
        )
        return Scalar(select(in_range(loaded), read, Fail(message, read.dtype)), self._weak is not None)

    def get(self, key: Any, default: Any = 0) -> Scalar:
        """The element at `key`, or `default` where that lies outside."""
        read = self._read(key)
        inside = in_range(list(zip(read.indices, self._array.shape, strict=True)))
        return scalars.where(Scalar(inside), Scalar(read, self._weak is not None), default)

    def _read(self, key: Any) -> Read:
        parts = tuple(key) if isinstance(key, tuple | list) else (key,)
        if any(map(_spans_axes, parts)):
            raise Error(f"{self!r} is read one element at a time by .get, and with a list of indices")
        if len(parts) != self.ndim:
            raise Error(f"{self!r} has {self.ndim} axes, but is read with {len(parts)} indices")
        array = self._array.in_this_op() if isinstance(self._array, _SharedConstant) else self._array
        return Read(self._weak or array, tuple(map(as_position, parts)))

    @property
    def _source(self) -> views.Source:
        return views.Source(self._array.shape, axis_names(self._array), repr(self))

    def _at(self, position: Sequence[Index | Scalar]) -> Scalar:
        return self._element([Scalar(index, True) if isinstance(index, Index) else index for index in position])

    def _view(self, view: views.View) -> Tensor:
        value = self._at(view.position)
        result = shorthand_stage(view.axes, views.guarded(value, view, self._source))
        if self.axis is None:
            return Tensor(result._array, self._quantisation, result._weak)
        channel, channels = view.position[self.axis], self._array.shape[self.axis]
        for d, (var, extent) in enumerate(view.axes):
            if var.index is channel and extent is channels:
                return result.quantised(self.scale, self.zero_point, axis=d)
        raise Error(f"{self!r} has a scale per channel, so axis {self.axis} must stay whole; .quantised(None) drops it")

    def transpose(self, *axes: Any) -> Tensor:
        """Axis `d` of the result is axis `axes[d]` of this tensor. By default the order is reversed."""
        return self._view(views.transposed(self._source, axes))

    @property
    def T(self) -> Tensor:
        """With the axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """With the last two axes swapped."""
        if self.ndim < 2:
            raise Error(f".mT swaps the last two axes, which {self!r} lacks")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def reshape(self, *shape: Any) -> Tensor:
        """The same elements in row-major order. One size may be -1, for whatever is left."""
        return self._view(views.reshaped(self._source, shape))

    def _total(self, total: totals.Total, axis: Any, keepdims: Any) -> Tensor:
        view, over = views.collapsed(self._source, axis, keepdims)
        return shorthand_stage(view.axes, total(self._at(view.position), over))

    def sum(self, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        """The sum along `axis`: one, several, or by default all. Integers add up in 64 bits."""
        return self._total(functools.partial(totals.total, dtype=dtype), axis, keepdims)

    def mean(self, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        """The mean along `axis`: one, several, or by default all. Integers give float32."""
        return self._total(functools.partial(totals.mean, dtype=dtype), axis, keepdims)

    def max(self, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        """The greatest element (NaN if any is) along `axis`: one, several, or by default all."""
        return self._total(functools.partial(totals.extreme, is_max=True), axis, keepdims)

    def min(self, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        """The least element (NaN if any is) along `axis`: one, several, or by default all."""
        return self._total(functools.partial(totals.extreme, is_max=False), axis, keepdims)

    def __matmul__(self, other: Any) -> Tensor:
        return _contract(lambda sources: matrix_product(*sources), self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return _contract(lambda sources: matrix_product(*sources), other, self)

    def astype(self, dtype: Any) -> Any:
        return Tensor(self._array) if as_dtype(dtype) == self.dtype and self.scale is None else super().astype(dtype)

    def _apply(self, function: Callable[..., Scalar], *operands: Any) -> Any:
        return elementwise(function, *operands)

    def __bool__(self) -> NoReturn:
        raise Error(f"Python cannot branch on {self!r}: use tw.where, or `is None` for an optional tensor")

    def __iter__(self) -> NoReturn:
        raise Error(f"Python cannot loop over {self!r}: use tw.compute or tw.sum")

    def __repr__(self) -> str:
        return f"{self._array.name or 'the tensor'} of shape ({', '.join(map(str, self._array.shape))})"


def _spans_axes(part: Any) -> bool:
    return isinstance(part, slice) or part is None or part is Ellipsis


def _has_axes(value: Any) -> bool:
    """Whether it varies inside the lambda that is being traced."""
    return isinstance(value, Scalar) and not all(var.is_size for var in value.node.variables)


def array_of(tensor: Tensor) -> Array:
    return tensor._array


def spec_of(tensor: Tensor) -> Spec:
    return Spec(tensor._array.shape, tensor.dtype, tensor._quantisation)


def as_position(given: Any) -> Expr:
    value = as_scalar(given)
    if not is_integer(value.dtype):
        raise Error(f"an index must be an integer, not {value.dtype}: divide with //, or convert with .astype('int32')")
    index = scalars.as_index(value)
    return cast(value.node, INT64) if index is None else index


def in_range(positions: Sequence[tuple[Expr, Index]]) -> Expr:
    """Whether each position lies below its extent and is not negative."""
    inside: Expr = TRUE
    for position, extent in sorted(positions, key=lambda pair: not isinstance(pair[0], Index)):
        if isinstance(position, Index):
            inside = call("and", inside, within(position, extent))
        else:
            inside = call("and", inside, call("and", call("le", ZERO, position), call("lt", position, extent)))
    return inside


def const(array: Any, *, scale: Any = None, zero_point: Any = None, axis: int | None = None) -> Tensor:
    """A tensor whose values are known when compiling, such as weights. The data is copied now."""
    if isinstance(array, Operand | Spec):
        raise Error(f"tw.const needs an array of values, not {array!r}")
    if isinstance(array, np.ma.MaskedArray):
        raise Error("tw.const would lose the mask of a masked array: pass array.filled(value)", user_line())
    try:
        source = array.detach() if hasattr(array, "detach") else array
        source = host_view(source.cpu()) if is_torch_tensor(source) else source
        data = as_array(source)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise Error(f"tw.const cannot read this {type(array).__name__} as an array: {error}", user_line()) from None
    unasked_float64 = data.dtype == np.float64 and not hasattr(array, "dtype")
    data = np.array(data, as_dtype("float32" if unasked_float64 else data.dtype), order="C")
    data.flags.writeable = False
    shape = as_extents(data.shape)
    quantisation = as_quantisation(shape, data.dtype, scale, zero_point, axis)
    return Tensor(_SharedConstant("const", shape, data.dtype, data), quantisation)


def make_axes(names: Sequence[str], extents: Sequence[Index]) -> tuple[Axis, ...]:
    for extent in extents:
        add_requirement(non_negative(extent), f"the size {extent} would be negative")
    axes = tuple(Axis(fresh_var(name), extent) for name, extent in zip(names, extents, strict=True))
    recording().extents.update(axes)
    return axes


def axis_values(axes: Sequence[Axis]) -> list[Scalar]:
    return [Scalar(axis.var.index, True) for axis in axes]


def compute_stage(axes: tuple[Axis, ...], value: Any, name: str = "") -> Tensor:
    result = as_scalar(value)
    body = scalars.convert(result, result.dtype)
    stage = Compute(name, tuple(axis.extent for axis in axes), body.dtype, axes, body)
    recording().add_stage(stage)
    return Tensor(stage)


def shorthand_stage(axes: tuple[Axis, ...], value: Any) -> Tensor:
    """The stage of an operation on whole tensors. Unlike one that the user declares, it leaves weak floats weak."""
    result = as_scalar(value)
    as_extents([Scalar(axis.extent) for axis in axes])  # within the limits
    stage = compute_stage(axes, result)
    if not scalars.is_weak_float(result):
        return stage
    body = scalars.as_term(result)
    if body.dtype == stage.dtype:
        return Tensor(stage._array, weak=stage._array)
    own, values = fresh_axes(axes)
    return Tensor(stage._array, weak=compute_stage(own, Scalar(substitute(body, values)))._array)


def axis_names(array: Array) -> list[str]:
    if isinstance(array, Compute | Scanned):
        return [axis.var.name for axis in axes_of_definition(array)]
    return [f"i{d}" for d in range(len(array.shape))]


def elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of scalars, or a stage that applies it throughout if any operand is a tensor."""
    given = [const(x) if isinstance(x, np.ndarray) and x.ndim else x for x in operands]
    tensors = [x for x in given if isinstance(x, Tensor)]
    if not tensors:
        return function(*given)
    if any(map(_has_axes, given)):
        tensors = [x for x in tensors if x.ndim]  # inside a lambda, only a tensor without axes can stand for a value
        return function(*[x[()] if isinstance(x, Tensor) and not tensors else x for x in given])
    widest = max(tensors, key=lambda x: (x.ndim, isinstance(x._array, Compute)))
    shape, message = [ONE] * widest.ndim, f"cannot broadcast {' with '.join(map(repr, tensors))}"
    for x in tensors:
        for d, extent in enumerate(x._array.shape, len(shape) - x.ndim):
            shape[d] = common_extent(shape[d], extent, message)
    axes = make_axes(axis_names(widest._array), shape)
    at = axis_values(axes)

    def element(x: Tensor) -> Scalar:
        return x._element([0 if n is ONE else i for i, n in zip(at[len(at) - x.ndim :], x._array.shape, strict=True)])

    return shorthand_stage(axes, function(*[element(x) if isinstance(x, Tensor) else x for x in given]))


def einsum(subscripts: str, *operands: Any) -> Tensor:
    """NumPy's `einsum`. Several operands are contracted in pairs, the cheapest first."""
    return _contract(functools.partial(einstein_sum, subscripts), *operands)


def _contract(plan: Callable[[list[views.Source]], list[Step]], *operands: Any) -> Tensor:
    given = [const(x) if isinstance(x, np.ndarray) else x for x in operands]
    tensors = [x if isinstance(x, Tensor) else shorthand_stage((), x) for x in given]
    steps = plan([x._source for x in tensors])
    dtype = totals.product_dtype([x._at([ZERO] * x.ndim) for x in tensors])
    for step in steps:
        factors = [tensors[number]._at(position) for number, position in step.factors]
        tensors.append(shorthand_stage(step.axes, totals.sum_of_products(factors, step.over, dtype, step is steps[-1])))
    return tensors[-1]


def copy_of(tensor: Tensor) -> Tensor:
    """The same values, in a stage of their own."""
    return Tensor(array_of(elementwise(lambda value: value, Tensor(tensor._array))), tensor._quantisation)
