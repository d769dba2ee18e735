"""The operator library, written in the same language as any user's op. See docs/operators.md."""

from tilewright.ops import compat
from tilewright.ops._attention import attention
from tilewright.ops._convolution import conv1d, conv2d, conv3d, deconv1d, deconv2d, deconv3d
from tilewright.ops._elementwise import (
    add,
    dequantize,
    divide,
    elu,
    gelu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    multiply,
    quantize,
    relu,
    relux,
    sigmoid,
    silu,
    softplus,
    subtract,
    tanh,
)
from tilewright.ops._patches import images2neibs, images2neibs_backward
from tilewright.ops._pooling import (
    avg_pool1d,
    avg_pool2d,
    avg_pool2d_backward,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool2d_backward,
    max_pool3d,
)
from tilewright.ops._resizing import pixel_shuffle, upsample2d
from tilewright.ops._rows import layer_norm, log_softmax, matmul, rms_norm, softmax
from tilewright.ops._running import cumsum
from tilewright.ops._sampling import grid_sample
from tilewright.ops._shapes import concat, pad, reshape, transpose
from tilewright.ops._unpooling import argmax_pool2d, max_unpool2d, unpool2d

__all__ = [
    "add", "argmax_pool2d", "attention", "avg_pool1d", "avg_pool2d", "avg_pool2d_backward", "avg_pool3d", "compat",
    "concat", "conv1d", "conv2d", "conv3d", "cumsum", "deconv1d", "deconv2d", "deconv3d", "dequantize", "divide", "elu",
    "gelu", "grid_sample", "hard_sigmoid", "hard_swish", "images2neibs", "images2neibs_backward", "layer_norm",
    "leaky_relu", "log_softmax", "matmul", "max_pool1d", "max_pool2d", "max_pool2d_backward", "max_pool3d",
    "max_unpool2d", "multiply", "pad", "pixel_shuffle", "quantize", "relu", "relux", "reshape", "rms_norm", "sigmoid",
    "silu", "softmax", "softplus", "subtract", "tanh", "transpose", "unpool2d", "upsample2d",
]  # fmt: skip
