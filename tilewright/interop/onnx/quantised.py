"""Quantised models: as QuantizeLinear and DequantizeLinear around float nodes, as operators, and dynamically."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import ops
from tilewright.dsl.dtypes import FLOAT32, INT32, UINT8, is_float, is_integer, working_dtype
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor, elementwise
from tilewright.interop.onnx.broadcasting import broadcast
from tilewright.interop.onnx.integers import Dequantised, Stored, along, centred, dequantised, is_single
from tilewright.interop.onnx.table import TRANSLATIONS, dtype_of, translates
from tilewright.interop.onnx.windows import AUTO_PAD, at_most_three_axes, conv
from tilewright.ops._attributes import axis_number
from tilewright.ops._layouts import alike, need_shape, swapped
from tilewright.ops._numbers import stored
from tilewright.ops._reductions import reduced


def _spread(x: Tensor, parameter: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point, so that it broadcasts to `x`."""
    if is_single(parameter) and not block_size:
        return along(parameter, None, x.ndim)
    d = axis_number("axis", axis, x.ndim)
    wanted = swapped(x.shape, {d: (x.shape[d] + block_size - 1) // block_size}) if block_size > 0 else [x.shape[d]]
    need_shape(f"a scale or zero point for axis {axis} of {x.shape}", parameter, wanted)
    if block_size > 0:
        return alike(x, x.shape, lambda *at: parameter[swapped(at, {d: at[d] // block_size})])
    return along(parameter, d, x.ndim)


@translates("com.microsoft.QuantizeLinear")
@translates("QuantizeLinear")
def _quantize(
    x: Tensor, scale: Tensor, zero: Any = None, *, axis: int = 1, block_size: int = 0, output_dtype: Any = 0,
    precision: int = 0, saturate: int = 1,
) -> Any:  # fmt: skip
    dtype = zero.dtype if zero is not None else UINT8 if isinstance(output_dtype, int) else output_dtype
    if not is_integer(dtype):
        raise Error(f"quantising to {dtype}")
    reversible = x.dtype == FLOAT32 and dtype.itemsize < 4
    if reversible and isinstance(x, Dequantised) and x.stored.values.dtype == dtype and x.stored.has(scale, zero):
        return x.stored.values
    divided = dtype_of(precision) if precision else scale.dtype if is_float(scale.dtype) else FLOAT32

    def element(v: Any, step: Any, origin: Any = 0) -> Any:
        return stored((v.astype(divided) / step.astype(divided)).astype(working_dtype(divided)), origin, dtype)

    return elementwise(element, x, *[_spread(x, each, axis, block_size) for each in (scale, zero) if each is not None])


@translates("com.microsoft.DequantizeLinear")
@translates("DequantizeLinear")
def _dequantize(
    x: Tensor, scale: Tensor, zero: Any = None, *, axis: int = 1, block_size: int = 0, output_dtype: Any = 0
) -> Any:
    dtype = scale.dtype if isinstance(output_dtype, int) else output_dtype
    real = dequantised(x, dtype, *[_spread(x, each, axis, block_size) for each in (scale, zero) if each is not None])
    if block_size:
        return real
    channels = None if is_single(scale) and is_single(zero) else axis_number("axis", axis, x.ndim)
    return Dequantised(real, Stored(x, scale, zero, channels))


@translates("DynamicQuantizeLinear", results=3)
def _dynamic_quantize(x: Tensor) -> Any:
    least, greatest = (ops.reshape(reduced(each, x, range(x.ndim)), shape=()) for each in (tw.min, tw.max))
    low = tw.minimum(least, 0)
    scale = elementwise(lambda span: tw.where(span == 0, 1, span / 255), tw.maximum(greatest, 0) - low)
    zero = elementwise(lambda start, step: stored(-start / step, 0, UINT8), low, scale)
    return _quantize(x, scale, zero), scale, zero


def _bytes_only(*tensors: Tensor) -> None:
    for x in tensors:
        if not is_integer(x.dtype) or x.dtype.itemsize > 1:
            raise Error(f"it takes int8 or uint8, not {x.dtype}")


@translates("MatMulInteger")
def _matmul_integer(a: Tensor, b: Tensor, a_zero: Any = None, b_zero: Any = None) -> Any:
    _bytes_only(a, b)
    return ops.matmul(*broadcast([centred(a, a_zero, -2), centred(b, b_zero, -1)], kept=2))


@translates("ConvInteger", only=AUTO_PAD, refuses=at_most_three_axes)
def _conv_integer(
    x: Tensor, w: Tensor, x_zero: Any = None, w_zero: Any = None, *, auto_pad: str = "NOTSET", dilations: Any = None,
    group: int = 1, kernel_shape: Any = None, pads: Any = None, strides: Any = None,
) -> Any:  # fmt: skip
    _bytes_only(x, w)
    window = {"auto_pad": auto_pad, "dilations": dilations, "group": group, "pads": pads, "strides": strides}
    return conv(centred(x, x_zero, None), centred(w, w_zero, 0), **window)


def _requantised(total: Tensor, first: Tensor, second: Tensor, scale: Tensor, zero: Tensor) -> Any:
    """A sum of products of integers whose scales are `first` and `second`, stored with `scale` and `zero`."""
    ratio = first.astype(FLOAT32) * second.astype(FLOAT32) / along(scale, None, 0).astype(FLOAT32)
    return elementwise(lambda v, r, z: stored(v.astype(FLOAT32) * r, z, zero.dtype), total, ratio, along(zero, None, 0))


@translates("QLinearMatMul")
def _quantised_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Any:
    total = _matmul_integer(a, b, a_zero, b_zero)
    scales = [each if each.ndim > 1 else along(each, axis, total.ndim) for each, axis in ((a_scale, -2), (b_scale, -1))]
    return _requantised(total, scales[0], scales[1], scale, zero)


@translates("QLinearConv", only=AUTO_PAD, refuses=at_most_three_axes)
def _quantised_conv(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, w_scale: Tensor, w_zero: Tensor, scale: Tensor, zero: Tensor,
    bias: Any = None, *, auto_pad: str = "NOTSET", dilations: Any = None, group: int = 1, kernel_shape: Any = None,
    pads: Any = None, strides: Any = None,
) -> Any:  # fmt: skip
    _bytes_only(x, w)
    window = {"auto_pad": auto_pad, "dilations": dilations, "group": group, "pads": pads, "strides": strides}
    total = conv(centred(x, x_zero, None), centred(w, w_zero, 0), bias, **window)
    return _requantised(total, along(x_scale, None, 0), along(w_scale, 1, x.ndim), scale, zero)


# What follows is ONNX Runtime's own domain, which its quantiser writes for a model in operator form.


@translates("com.microsoft.QGemm")
def _quantised_gemm(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, c: Any = None,
    scale: Any = None, zero: Any = None, *, alpha: float = 1.0, transA: int = 0, transB: int = 0,
) -> Any:  # fmt: skip
    total = _matmul_integer(ops.transpose(a) if transA else a, ops.transpose(b) if transB else b, a_zero, b_zero)
    total = total if c is None else total + c.astype(INT32)
    first, second = along(a_scale, None, 0) * alpha, along(b_scale, 1, 2)
    if scale is None:
        return total.astype(FLOAT32) * (first * second)
    return _requantised(total, first, second, scale, _zero_or_default(zero, a))


def _zero_or_default(zero: Any, like: Tensor) -> Any:
    return tw.const(np.zeros((), like.dtype)) if zero is None else zero


def _in_floats(function: Callable[..., Any], operands: Any, scale: Tensor, zero: Any) -> Any:
    """`function` of what `operands` stand for: the values, the scale and the zero point of each in turn."""
    reals = [_dequantize(*operands[d : d + 3]) for d in range(0, len(operands), 3)]
    return _quantize(function(*reals), scale, _zero_or_default(zero, operands[0]))


def _of_two(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def translation(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Any,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Any,
        scale: Tensor,
        zero: Any = None,
    ) -> Any:
        operands = a, a_scale, a_zero, b, b_scale, b_zero
        return _in_floats(lambda *reals: function(*broadcast(reals)), operands, scale, zero)

    return translation


def _of_one(name: str, operands: Any, scale: Tensor, zero: Any, channels_last: int = 0, **attributes: Any) -> Any:
    """The float operator `name`, between conversions."""

    def function(x: Tensor) -> Any:
        x = ops.transpose(x, axes=[0, -1, *range(1, x.ndim - 1)]) if channels_last else x
        y = TRANSLATIONS[name].function(x, **attributes)
        return ops.transpose(y, axes=[0, *range(2, y.ndim), 1]) if channels_last else y

    return _in_floats(function, operands, scale, zero)


translates("com.microsoft.QLinearAdd")(_of_two(operator.add))
translates("com.microsoft.QLinearMul")(_of_two(operator.mul))


@translates("com.microsoft.QLinearSigmoid")
def _quantised_sigmoid(x: Tensor, x_scale: Tensor, x_zero: Any, scale: Tensor, zero: Any = None) -> Any:
    return _of_one("Sigmoid", (x, x_scale, x_zero), scale, zero)


@translates("com.microsoft.QLinearLeakyRelu")
def _quantised_leaky_relu(
    x: Tensor, x_scale: Tensor, x_zero: Any, scale: Tensor, zero: Any = None, *, alpha: float = 0.01
) -> Any:
    return _of_one("LeakyRelu", (x, x_scale, x_zero), scale, zero, alpha=alpha)


@translates("com.microsoft.QLinearSoftmax")
def _quantised_softmax(
    x: Tensor, x_scale: Tensor, x_zero: Any, scale: Tensor, zero: Any, *, axis: int = -1, opset: int
) -> Any:
    return _of_one("Softmax", (x, x_scale, x_zero), scale, zero, axis=axis, opset=opset)


@translates("com.microsoft.QLinearGlobalAveragePool")
def _quantised_global_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Any, scale: Tensor, zero: Any, *, channels_last: int = 0
) -> Any:
    return _of_one("GlobalAveragePool", (x, x_scale, x_zero), scale, zero, channels_last)


@translates("com.microsoft.QLinearAveragePool", only=AUTO_PAD)
def _quantised_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Any, scale: Tensor, zero: Any = None, *, auto_pad: str = "NOTSET",
    ceil_mode: int = 0, channels_last: int = 0, count_include_pad: int = 0, kernel_shape: Any, pads: Any = None,
    strides: Any = None,
) -> Any:  # fmt: skip
    return _of_one(
        "AveragePool", (x, x_scale, x_zero), scale, zero, channels_last, auto_pad=auto_pad, ceil_mode=ceil_mode,
        count_include_pad=count_include_pad, kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip


@translates("com.microsoft.QLinearConcat")
def _quantised_concat(scale: Tensor, zero: Tensor, *operands: Any, axis: int) -> Any:
    return _in_floats(functools.partial(ops.concat, axis=axis), operands, scale, zero)
