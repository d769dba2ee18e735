"""Layers of the same kinds as the listed rows, in other sizes, for which no schedule is shipped."""

from __future__ import annotations

import dataclasses
import random
from typing import Any

from benchmarks.workloads import Row

_KINDS = (
    "deconv2d", "conv2d", "max_pool2d", "deconv2d", "images2neibs", "upsample2d", "depthwise_conv2d", "avg_pool2d",
    "deconv2d", "max_pool2d_backward", "max_unpool2d", "conv2d", "depthwise_deconv2d", "upsample2d", "matmul",
    "deconv2d", "softmax", "max_pool2d", "images2neibs", "deconv2d",
)  # fmt: skip
_CHANNELS = (1, 2, 3, 5, 8, 12, 16, 19, 24, 32, 40, 48, 64, 96, 100, 128, 192, 256, 384, 512)
# Large enough that no contender is timed for its call overhead, and small enough to keep the run short.
_BYTES = range(200_000, 24_000_000)
_MOST_FLOPS = 1_200_000_000


def _window(kind: str, draw: random.Random) -> dict[str, Any]:
    op = kind.removeprefix("depthwise_")
    if op == "upsample2d":
        mode, dtype = draw.choice([("nearest", "float32"), ("nearest", "uint8"), ("bilinear", "float32")])
        return {"scale": draw.choice((2, 2, 3, 4, 8)), "mode": mode, "dtype": dtype}
    if op == "deconv2d":
        stride = draw.choice((1, 2, 2, 2, 3, 4, 8))
        kernel = draw.choice((3, 5) if stride == 1 else (stride, stride + 1, 2 * stride, 2 * stride + 1))
        pad = (kernel - stride + 1) // 2
        return {"kernel": kernel, "stride": stride, "pad": pad, "output_padding": stride + 2 * pad - kernel}
    if op == "max_unpool2d":
        return dict.fromkeys(("kernel", "stride"), draw.choice((2, 2, 3, 4)))
    shapes = [(3, 1), (3, 2), (3, 2), (5, 1), (5, 2), (2, 2), (4, 4), (8, 8)]
    kernel, stride = draw.choice(shapes + [(1, 1), (3, 1), (7, 2)] * (kind == "conv2d"))
    dilation = draw.choice((1, 1, 2)) if op == "images2neibs" else 1
    return {"kernel": kernel, "stride": stride, "pad": kernel // 2 if kernel % 2 else 0, "dilation": dilation}


def _draw_row(kind: str, draw: random.Random) -> Row:
    op = kind.removeprefix("depthwise_")
    if op in ("matmul", "softmax"):
        columns = draw.randint(16, 1024) if op == "matmul" else 0
        return Row("", "generated", op, (draw.randint(16, 2048), draw.randint(16, 1024)), columns)
    channels, height = draw.choice(_CHANNELS), round(8 * 20 ** draw.random())
    shape = draw.choice((1, 1, 1, 2, 4)), channels, height, draw.choice((height, round(height * draw.uniform(1, 1.8))))
    row = Row("", "generated", op, shape, **_window(kind, draw))
    if "conv" not in op:
        return row
    outputs, groups = (draw.choice(_CHANNELS), 1) if kind == op else (channels, channels)
    activation = draw.choice((None, "relu", "leaky_relu"))
    return dataclasses.replace(row, out_channels=outputs, groups=groups, activation=activation)


def generated_rows(seed: int = 0, count: int = 40) -> list[Row]:
    draw = random.Random(seed)
    rows: list[Row] = []
    while len(rows) < count:
        kind = _KINDS[len(rows) % len(_KINDS)]
        row = _draw_row(kind, draw)
        if min(row.out_shape) > 0 and row.bytes in _BYTES and row.flops <= _MOST_FLOPS:
            rows.append(dataclasses.replace(row, name=f"g{len(rows):02}_{kind.replace('2d', '')}"))
    return rows
