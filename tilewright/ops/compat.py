"""Ops with the arguments and the behaviour of other engines, for porting from them. See docs/operators.md."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import tilewright as tw
from tilewright.declare import definition_of
from tilewright.dsl.dtypes import float_limits, is_float
from tilewright.dsl.errors import Error
from tilewright.dsl.handles import Tensor
from tilewright.ops._attributes import Size, flag, is_sequence, one_of, per_axis, real, size, whole, wholes
from tilewright.ops._backward import check_gradient
from tilewright.ops._convolution import deconv2d
from tilewright.ops._layouts import Layout
from tilewright.ops._pooling import window_argmax, window_max, window_mean, window_mean_backward
from tilewright.ops._resizing import upsample2d
from tilewright.ops._unpooling import route
from tilewright.ops._windows import Slide, Window

__all__ = ["acl_upsample", "mace_deconv2d", "singa_pool2d", "singa_pool2d_backward"]


def __dir__() -> list[str]:
    return list(__all__)


_MACE_ACTIVATIONS = {
    "NOOP": None, "RELU": "relu", "RELUX": "relux", "LEAKYRELU": "leaky_relu", "ELU": "elu", "TANH": "tanh",
    "SIGMOID": "sigmoid", "HARDSIGMOID": "hard_sigmoid",
}  # fmt: skip
_NCHW = Layout.named("NCHW")


def _sizes(name: str, value: Any, axes: str, least: int = 1) -> list[Size]:
    if not is_sequence(value) or len(value) != len(axes):
        raise Error(f"{name} must be ({', '.join(axes)}), not {value!r}")
    return [size(name, each, least) for each in value]


@tw.op
def mace_deconv2d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Any,
    framework: str = "tensorflow",
    padding: str = "SAME",
    padding_values: Any = (),
    output_shape: Any = None,
    data_layout: str = "NHWC",
    filter_layout: str = "OIHW",
    activation: str = "NOOP",
    max_limit: float = 0.0,
    activation_coefficient: float = 0.0,
) -> Any:
    """MACE's Deconv2D. Caffe crops `padding_values` in all from each axis; TensorFlow crops to `output_shape`."""
    image = Layout.named(data_layout, "data_layout")
    fused = _MACE_ACTIVATIONS[one_of("activation", activation, _MACE_ACTIVATIONS)]
    limit, coefficient = real("max_limit", max_limit), real("activation_coefficient", activation_coefficient)
    settings = {
        "stride": wholes("strides", strides), "activation": fused, "alpha": limit if fused == "relux" else coefficient,
        "layout": image.name, "weight_layout": filter_layout,
    }  # fmt: skip
    if one_of("framework", framework, ("tensorflow", "caffe")) == "caffe":
        rows, columns = wholes("padding_values", padding_values, least=0)
        crop = rows // 2, columns // 2, rows - rows // 2, columns - columns // 2
        return definition_of(deconv2d).function(x, w, bias, padding=crop, **settings)
    batch, height, width, channels = _sizes("output_shape", output_shape, "NHWC", 0)
    mode = one_of("padding", padding, ("SAME", "VALID"))
    try:
        y = definition_of(deconv2d).function(x, w, bias, padding=mode, output_size=(height, width), **settings)
    except Error as error:
        raise Error(error.message.replace("output_size", "output_shape").replace("weight_", "filter_")) from None
    for got, wanted in zip(y.shape, image.shape(batch, channels, height, width), strict=True):
        tw.require(got == wanted, f"output_shape={output_shape} does not have the batch of x and the channels of w")
    return y


def _singa_window(plane: Any, kernel: Any, pad: Any, stride: Any, ceil: Any) -> Window:
    slides = []
    for d, (suffix, what) in enumerate((("h", "height"), ("w", "width"))):
        step, margin = whole(f"stride_{suffix}", stride[d], least=d), whole(f"pad_{suffix}", pad[d], 0)
        slide = Slide(plane[d], whole(f"kernel_{suffix}", kernel[d], 1), step or 1, 1, margin, margin)
        slides.append(slide.counted(what, flag("ceil", ceil)) if step else replace(slide, count=1))
    return Window(slides)


def _is_max(pool: Any) -> bool:
    return one_of("pool", pool, ("MAX", "AVE")) == "MAX"


@tw.op
def singa_pool2d(
    x: Tensor,
    *,
    kernel_h: int,
    kernel_w: int,
    pool: str = "MAX",
    pad_h: int = 0,
    pad_w: int = 0,
    stride_h: int = 1,
    stride_w: int = 1,
    ceil: bool = False,
    sample_shape: Any = None,
    return_mask: bool = False,
) -> Any:
    """SINGA's pooling layer, in NCHW. MAX never takes NaN or -inf; without a winner it gives -FLT_MAX and mask -1."""
    sample = _NCHW.sizes("x", x)[1:]
    if not is_float(x.dtype):
        raise Error(f"x must hold floats, not {x.dtype}")
    for got, wanted in zip(
        sample, sample if sample_shape is None else _sizes("sample_shape", sample_shape, "CHW"), strict=True
    ):
        tw.require(got == wanted, f"x has shape {x.shape}, but sample_shape={sample_shape}")
    window = _singa_window(sample[1:], (kernel_h, kernel_w), (pad_h, pad_w), (stride_h, stride_w), ceil)
    if not _is_max(pool):
        tw.require(not flag("return_mask", return_mask), "return_mask needs pool='MAX'")
        return window_mean(x, _NCHW, window, count_padding=True, overhangs=ceil or not stride_h)
    floor = x.dtype.type(-float_limits(x.dtype).max)
    y = window_max(x, _NCHW, window, lambda v: tw.where(v > floor, v, floor))
    return (y, window_argmax(x, _NCHW, window, lambda v: v > floor)) if flag("return_mask", return_mask) else y


@tw.op
def singa_pool2d_backward(
    dy: Tensor,
    mask: Tensor | None = None,
    *,
    sample_shape: Any,
    kernel_h: int,
    kernel_w: int,
    pool: str = "MAX",
    pad_h: int = 0,
    pad_w: int = 0,
    stride_h: int = 1,
    stride_w: int = 1,
    ceil: bool = False,
) -> Tensor:
    """The gradient of `singa_pool2d`. MAX needs its mask, as integers or, as SINGA stores it, floats."""
    channels, *plane = _sizes("sample_shape", sample_shape, "CHW")
    tw.require(_NCHW.sizes("dy", dy)[1] == channels, f"dy has shape {dy.shape}, but sample_shape={sample_shape}")
    window = _singa_window(plane, (kernel_h, kernel_w), (pad_h, pad_w), (stride_h, stride_w), ceil)
    if not _is_max(pool):
        return window_mean_backward(dy, _NCHW, window, count_padding=True, overhangs=ceil or not stride_h)
    if mask is None:
        raise Error("pool='MAX' needs the mask of the forward pass: get it with return_mask=True")
    check_gradient(dy, _NCHW, window)
    return route(dy, mask.astype("int32") if is_float(mask.dtype) else mask, _NCHW, window, "add", skip=-1)


@tw.op
def acl_upsample(
    x: Tensor, *, factor_xy: Any = (2, 2), policy: str = "NEAREST_NEIGHBOR", data_layout: str = "NCHW"
) -> Any:
    """Arm Compute Library's CLUpsampleLayer, which only doubles. `tw.validate` on it gives that library's verdicts."""
    tw.require(
        per_axis("factor_xy", factor_xy) == (2, 2), f"factor_xy must be (2, 2), not {factor_xy}: use ops.upsample2d"
    )
    tw.require(str(policy).upper() == "NEAREST_NEIGHBOR", f"policy must be 'NEAREST_NEIGHBOR', not {policy!r}")
    return definition_of(upsample2d).function(x, scale=2, layout=one_of("data_layout", data_layout, ("NCHW", "NHWC")))
