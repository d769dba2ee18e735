"""The image ops as plain loops over their formulas, in NCHW and float64, sharing nothing with the library."""

import itertools
import json
import math
from fractions import Fraction
from pathlib import Path

import numpy as np

LAYOUTS = ["NCHW", "NHWC", "NHWCD4"]
ACTIVATIONS = {
    None: lambda v, a: v,
    "relu": lambda v, a: np.maximum(v, 0),
    "relux": lambda v, a: np.clip(v, 0, a),
    "leaky_relu": lambda v, a: np.where(v < 0, a * v, v),
    "elu": lambda v, a: np.where(v < 0, a * np.expm1(np.minimum(v, 0)), v),
    "tanh": lambda v, a: np.tanh(v),
    "sigmoid": lambda v, a: 1 / (1 + np.exp(-v)),
    "hard_sigmoid": lambda v, a: np.clip(v / 6 + 0.5, 0, 1),
}


def upstream_cases(name):
    """The literal cases of an upstream test suite; each file credits its source."""
    return json.loads((Path(__file__).parent / "data" / f"{name}.json").read_text())["cases"]


def tensor(entry):
    return np.array(entry["data"], entry["dtype"]).reshape(entry["shape"])


def random_values(rng, shape, dtype="float32"):
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def to_layout(x, layout, spare=0):
    """Images, or patches, from NCHW. `spare` fills the lanes that NHWCD4 has left over."""
    if layout != "NHWCD4":
        return np.ascontiguousarray(x if layout == "NCHW" else np.moveaxis(x, 1, -1))
    filler = np.full((len(x), -x.shape[1] % 4, *x.shape[2:]), spare, x.dtype)
    blocks = np.concatenate([x, filler], axis=1).reshape(len(x), -1, 4, *x.shape[2:])
    return np.ascontiguousarray(np.moveaxis(blocks, 2, -1).swapaxes(1, 2))


def grid(*sizes):
    return itertools.product(*map(range, sizes))


def deconv(x, w, size, stride, crop, dilation=(1, 1), groups=1):
    """`w` is IOHW; `crop` is (top, left)."""
    (batch, _, height, width), inputs, outputs = x.shape, len(w) // groups, w.shape[1]
    y = np.zeros((batch, outputs * groups, *size))
    for g, ky, kx in grid(groups, *w.shape[2:]):
        own = slice(g * inputs, (g + 1) * inputs)
        copies = np.einsum("nihw,io->nohw", x[:, own].astype(float), w[own, :, ky, kx].astype(float))
        rows = np.arange(height) * stride[0] + ky * dilation[0] - crop[0]
        columns = np.arange(width) * stride[1] + kx * dilation[1] - crop[1]
        keep_rows, keep_columns = (rows >= 0) & (rows < size[0]), (columns >= 0) & (columns < size[1])
        kept = copies[:, :, keep_rows][..., keep_columns]
        y[:, g * outputs : (g + 1) * outputs, rows[keep_rows, None], columns[keep_columns]] += kept
    return y


class Windows:
    """`ceil` is None, "pytorch" or "singa". `pads` is (top, left, bottom, right)."""

    def __init__(self, plane, kernel, stride, pads, dilation=(1, 1), ceil=None):
        self.plane, self.kernel, self.stride, self.pads, self.dilation = plane, kernel, stride, pads, dilation
        self.counts = []
        for d in (0, 1):
            room = plane[d] + pads[d] + pads[d + 2] - (kernel[d] - 1) * dilation[d] - 1
            count = (math.ceil if ceil else math.floor)(room / stride[d]) + 1 if stride[d] else 1
            past_the_image = (count - 1) * stride[d] >= plane[d] + pads[d]
            self.counts.append(count - (ceil == "pytorch" and past_the_image and room % stride[d] != 0))

    def cells(self, oy, ox):
        """(ky, kx, row, column) of the taps inside the image, row by row."""
        for ky, kx in grid(*self.kernel):
            row = oy * self.stride[0] - self.pads[0] + ky * self.dilation[0]
            column = ox * self.stride[1] - self.pads[1] + kx * self.dilation[1]
            if 0 <= row < self.plane[0] and 0 <= column < self.plane[1]:
                yield ky, kx, row, column

    def divisor(self, oy, ox, count_padding):
        if not count_padding:
            return max(len(list(self.cells(oy, ox))), 1)
        starts = oy * self.stride[0] - self.pads[0], ox * self.stride[1] - self.pads[1]
        ends = [min(starts[d] + self.kernel[d], self.plane[d] + self.pads[d + 2]) for d in (0, 1)]
        return max(ends[0] - starts[0], 1) * max(ends[1] - starts[1], 1)


def patches(x, windows, padding=0):
    y = np.full((*x.shape[:2], *windows.counts, *windows.kernel), padding, x.dtype)
    for oy, ox in grid(*windows.counts):
        for ky, kx, row, column in windows.cells(oy, ox):
            y[:, :, oy, ox, ky, kx] = x[:, :, row, column]
    return y


def patches_backward(dy, windows):
    dx = np.zeros((*dy.shape[:2], *windows.plane))
    for oy, ox in grid(*windows.counts):
        for ky, kx, row, column in windows.cells(oy, ox):
            dx[:, :, row, column] += dy[:, :, oy, ox, ky, kx]
    return dx


def conv(x, w, windows, groups=1):
    """`w` is OIHW."""
    parts = zip(np.split(patches(x.astype(float), windows), groups, 1), np.split(w.astype(float), groups), strict=True)
    return np.concatenate([np.einsum("nihwab,oiab->nohw", seen, own) for seen, own in parts], axis=1)


def max_pool(x, windows, singa=False):
    least = np.finfo(x.dtype).min if singa else -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    y = np.full((*x.shape[:2], *windows.counts), least, x.dtype)
    index = np.full(y.shape, -1, np.int32)
    for at in grid(*y.shape):
        for _, _, row, column in windows.cells(*at[2:]):
            value = x[at[0], at[1], row, column]
            if value > y[at] or not singa and (index[at] < 0 or np.isnan(value) and not np.isnan(y[at])):
                y[at], index[at] = value, row * windows.plane[1] + column
    return y, index


def place(values, index, plane, add):
    y = np.zeros((*values.shape[:2], plane[0] * plane[1]), float if add else values.dtype)
    for at in grid(*values.shape):
        if index[at] >= 0:
            y[at[0], at[1], index[at]] = values[at] + (y[at[0], at[1], index[at]] if add else 0)
    return y.reshape(*values.shape[:2], *plane)


def divisors(windows, count_padding):
    return np.reshape([windows.divisor(*at, count_padding) for at in grid(*windows.counts)], windows.counts)


def avg_pool(x, windows, count_padding=True):
    return patches(x.astype(float), windows).sum(axis=(4, 5)) / divisors(windows, count_padding)


def avg_pool_backward(dy, windows, count_padding=True):
    shares = (dy / divisors(windows, count_padding))[..., None, None]
    return patches_backward(np.broadcast_to(shares, (*dy.shape, *windows.kernel)), windows)


def window_unpool(x, index, kernel, pads):
    """XNNPACK's unpooling."""
    size = [x.shape[2 + d] * kernel[d] - pads[d] - pads[d + 2] for d in (0, 1)]
    y = np.zeros((*x.shape[:2], *size), x.dtype)
    batch, channel = np.indices(x.shape[:2])
    for iy, ix in grid(*x.shape[2:]):
        kx, ky = np.divmod(index[:, :, iy, ix].astype(int), kernel[0])
        row = np.clip(iy * kernel[0] + ky - pads[0], 0, size[0] - 1)
        column = np.clip(ix * kernel[1] + kx - pads[1], 0, size[1] - 1)
        y[batch, channel, row, column] = x[:, :, iy, ix]
    return y


def window_argmax_pool(x, kernel, pads):
    """XNNPACK's argmax pooling."""
    padded = np.pad(x, [(0, 0), (0, 0), pads[0::2], pads[1::2]], "edge")
    tiles = patches(padded, Windows(padded.shape[2:], kernel, kernel, (0,) * 4)).swapaxes(4, 5)
    tiles = tiles.reshape(*tiles.shape[:4], -1)
    return tiles.max(axis=-1), tiles.argmax(axis=-1).astype(np.int32)


def resize(x, size, mode, align_corners=False, scale=None):
    """In exact fractions, so the result holds Fractions where `x` holds integers."""
    y = x.astype(object) if x.dtype.kind != "f" and mode == "bilinear" else x
    for d in (0, 1):
        old, new = x.shape[2 + d], size[d]
        step = Fraction(old, new) if scale is None else 1 / Fraction(scale[d])
        lines = []
        for o in range(new):
            if mode == "nearest":
                lines.append(y.take(math.floor(o * step), 2 + d))
                continue
            source = (
                Fraction(o * (old - 1), max(new - 1, 1))
                if align_corners
                else (o + Fraction(1, 2)) * step - Fraction(1, 2)
            )
            cell, past = divmod(max(source, 0), 1)
            past = past if y.dtype == object else np.float64(past)
            lines.append(y.take(cell, 2 + d) * (1 - past) + y.take(min(cell + 1, old - 1), 2 + d) * past)
        y = np.stack(lines, 2 + d)
    return y
