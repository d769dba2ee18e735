"""The benchmark's layers: their data, their cost, and how Tilewright and PyTorch are asked to compute them."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

import tilewright as tw

Array = npt.NDArray[Any]
CONVOLUTIONS = ("conv2d", "deconv2d")
LEAKY_SLOPE = 0.1


class Data(NamedTuple):
    """Inputs are NCHW and weights are in PyTorch's order, whatever layout a contender then runs in."""

    inputs: tuple[Array, ...]
    constants: tuple[Array, ...]


class Call(NamedTuple):
    """`tw.compile(op, *tensors, **attributes)` gives the kernel, and `kernel(*inputs)` the result."""

    op: tw.Op
    inputs: tuple[Array, ...]
    constants: tuple[Array, ...]
    attributes: dict[str, Any]

    @property
    def tensors(self) -> tuple[Any, ...]:
        return *self.inputs, *map(tw.const, self.constants)

    def compile(self, **settings: Any) -> Any:
        return tw.compile(self.op, *self.tensors, **self.attributes, **settings)


@dataclass(frozen=True)
class Row:
    """`x` is the shape of the input; for a backward op, that of the forward op's input. Convolutions have a bias."""

    name: str
    set: str
    op: str
    x: tuple[int, ...]
    out_channels: int = 0
    kernel: int = 1
    stride: int = 1
    pad: int = 0
    output_padding: int = 0
    dilation: int = 1
    groups: int = 1
    scale: int = 1
    mode: str = "nearest"
    activation: str | None = None
    dtype: str = "float32"
    gpu_batch: int = 0

    @property
    def layouts(self) -> tuple[str, ...]:
        return ("NCHW", "NHWC") if len(self.x) == 4 and self.op != "images2neibs" else ("NCHW",)

    def windows(self, size: int) -> int:
        return (size + 2 * self.pad - self.dilation * (self.kernel - 1) - 1) // self.stride + 1

    def canvas(self, size: int) -> int:
        return (size - 1) * self.stride + self.kernel - 2 * self.pad + self.output_padding

    @property
    def out_shape(self) -> tuple[int, ...]:
        if len(self.x) == 2:
            return self.x[0], self.out_channels or self.x[1]
        resize = {
            "deconv2d": self.canvas,
            "max_unpool2d": self.canvas,
            "max_pool2d_backward": int,
            "upsample2d": lambda size: size * self.scale,
        }.get(self.op, self.windows)
        taps = (self.kernel, self.kernel) if self.op == "images2neibs" else ()
        return self.x[0], self.out_channels or self.x[1], *map(resize, self.x[2:]), *taps

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        if self.op == "max_pool2d_backward":
            return [(*self.x[:2], *map(self.windows, self.x[2:]))] * 2
        return [self.x] * (2 if self.op == "max_unpool2d" else 1)

    @property
    def constant_shapes(self) -> list[tuple[int, ...]]:
        if self.op not in CONVOLUTIONS:
            return [(self.x[1], self.out_channels)] if self.op == "matmul" else []
        first, second = (self.x[1], self.out_channels)[:: 1 if self.op == "deconv2d" else -1]
        return [(first, second // self.groups, self.kernel, self.kernel), (self.out_channels,)]

    @property
    def flops(self) -> int:
        """Of the products that the result needs: none with padding, and none that is cropped away."""
        if self.op not in CONVOLUTIONS:
            return 2 * math.prod(self.x) * self.out_channels
        count = 2 * self.x[0] * self.x[1] * self.out_channels // self.groups
        for sizes in zip(self.x[2:], self.out_shape[2:], strict=True):
            coarse, fine = sizes if self.op == "deconv2d" else sizes[::-1]
            reached = np.add.outer(np.arange(coarse) * self.stride, np.arange(self.kernel) * self.dilation) - self.pad
            count *= int(np.count_nonzero((reached >= 0) & (reached < fine)))
        return count

    @property
    def bytes(self) -> int:
        """Of every tensor once."""
        shapes = [*self.input_shapes, *self.constant_shapes, self.out_shape]
        return sum(map(math.prod, shapes)) * np.dtype(self.dtype).itemsize


def listed_rows() -> list[Row]:
    rows = json.loads(Path(__file__).with_name("workloads.json").read_text("utf-8"))["workloads"]
    return [Row(**{**row, "x": tuple(row["x"])}) for row in rows]


def _window_indices(row: Row, random: np.random.Generator) -> Array:
    """For each window, a cell inside it, counted within its plane."""
    shape, (height, width) = row.input_shapes[1], row.out_shape[2:]
    y, x = (
        (start * row.stride - row.pad + random.integers(0, row.kernel, shape, np.int32)).clip(0, size - 1)
        for start, size in zip(np.indices(shape[2:], np.int32), (height, width), strict=True)
    )
    return y * np.int32(width) + x


def data_of(row: Row) -> Data:
    random = np.random.default_rng(zlib.crc32(row.name.encode()))
    first, *indices = row.input_shapes
    if row.dtype == "uint8":
        x: Array = random.integers(0, 256, first, np.uint8)
    else:
        x = random.standard_normal(first, np.float32).astype(row.dtype, copy=False)
    constants = [(random.standard_normal(shape, np.float32) / 16).astype(row.dtype) for shape in row.constant_shapes]
    return Data((x, *[_window_indices(row, random) for _ in indices]), tuple(constants))


def aligned(array: Array) -> Array:
    """A dense copy that starts on a cache line, as the tensors of every framework do."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy: Array = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def to_layout(array: Array, layout: str) -> Array:
    return aligned(array.transpose(0, 2, 3, 1) if layout == "NHWC" else array)


def from_layout(array: Array, layout: str) -> Array:
    return array.transpose(0, 3, 1, 2) if layout == "NHWC" else array


def call_of(row: Row, data: Data, layout: str = "NCHW") -> Call:
    attributes: dict[str, Any] = {"layout": layout} if len(row.x) == 4 else {}
    if row.op == "upsample2d":
        attributes.update(scale=row.scale, mode=row.mode)
    elif len(row.x) == 4:
        attributes.update(stride=row.stride, padding=row.pad)
        attributes.update({"groups": row.groups} if row.op in CONVOLUTIONS else {"kernel": row.kernel})
    optional = {
        "dilation": row.dilation > 1 and row.dilation,
        "output_padding": row.output_padding,
        "activation": row.activation,
        "alpha": row.activation == "leaky_relu" and LEAKY_SLOPE,
        "input_size": row.op == "max_pool2d_backward" and row.x[2:],
    }
    attributes.update({key: value for key, value in optional.items() if value})
    inputs = tuple(to_layout(array, layout) for array in data.inputs)
    return Call(getattr(tw.ops, row.op), inputs, data.constants, attributes)


def torch_tensors(data: Data, layout: str, device: str = "cpu") -> list[Any]:
    """Inputs, then constants, in the memory format that stands for `layout`."""
    import torch

    memory_format = torch.channels_last if layout == "NHWC" else torch.contiguous_format
    tensors = [torch.from_numpy(array).to(device) for array in (*data.inputs, *data.constants)]
    tensors = [tensor.long() if tensor.dtype == torch.int32 else tensor for tensor in tensors]
    return [tensor.clone(memory_format=memory_format) if tensor.ndim == 4 else tensor.clone() for tensor in tensors]


def torch_function(row: Row) -> Callable[..., Any]:
    """What a PyTorch user would write. It takes `torch_tensors`; `from_torch` puts its result in Tilewright's order."""
    import torch
    from torch.nn import functional as f

    k, s, p, d = row.kernel, row.stride, row.pad, row.dilation
    activate = {None: lambda y: y, "relu": f.relu_, "leaky_relu": lambda y: f.leaky_relu_(y, LEAKY_SLOPE)}[
        row.activation
    ]
    shaped_like_x: dict[Any, Any] = {}

    def pool_backward(dy: Any, indices: Any) -> Any:
        # Only the shape and memory format of the forward input matter.
        key = dy.device, dy.dtype, dy.is_contiguous()
        if key not in shaped_like_x:
            memory_format = torch.contiguous_format if dy.is_contiguous() else torch.channels_last
            shaped_like_x[key] = torch.empty(row.x, dtype=dy.dtype, device=dy.device, memory_format=memory_format)
        backward = torch.ops.aten.max_pool2d_with_indices_backward.default
        return backward(dy, shaped_like_x[key], [k, k], [s, s], [p, p], [d, d], False, indices)

    functions: dict[str, Callable[..., Any]] = {
        "deconv2d": lambda x, w, b: activate(f.conv_transpose2d(x, w, b, s, p, row.output_padding, row.groups, d)),
        "conv2d": lambda x, w, b: activate(f.conv2d(x, w, b, s, p, d, row.groups)),
        "max_pool2d": lambda x: f.max_pool2d(x, k, s, p, d),
        "avg_pool2d": lambda x: f.avg_pool2d(x, k, s, p),
        "max_pool2d_backward": pool_backward,
        "max_unpool2d": lambda x, indices: f.max_unpool2d(x, indices, k, s, p),
        "images2neibs": lambda x: f.unfold(x, k, d, p, s),
        "upsample2d": lambda x: f.interpolate(x, scale_factor=row.scale, mode=row.mode),
        "matmul": torch.matmul,
        "softmax": lambda x: torch.softmax(x, -1),
    }
    return functions[row.op]


def from_torch(row: Row, result: Any) -> Array:
    array: Array = result.cpu().numpy()
    if row.op != "images2neibs" or array.shape == row.out_shape:
        return array
    n, c, height, width, *taps = row.out_shape
    return array.reshape(n, c, *taps, height, width).transpose(0, 1, 4, 5, 2, 3)


def agrees(got: Array, want: Array, tolerance: float = 2e-5) -> bool:
    """Floats may differ by `tolerance` of the largest value, which allows for sums taken in another order."""
    if got.shape != want.shape:
        return False
    if want.dtype.kind != "f":
        return bool(np.array_equal(got, want))
    return bool(np.abs(got - want).max() <= tolerance * np.abs(want).max())
