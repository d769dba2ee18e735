"""The ops and calls behind the files in 0.1.0/, which release 0.1.0 wrote. Neither these nor the files may change.

| File | Holds |
|---|---|
| `mixed_*.twk`, `upscale_*.twk` | Kernels: for x86-64-v2 and aarch64 together, and for OpenCL |
| `tuned.toml` | For each of `CASES` and each target, a candidate of the tuner with its digest and choices |
| `dumped_*.toml` | What `kernel.source("schedule")` gave for each of `DUMPED` |
| `derived.toml` | Schedules, written by hand, for the stages and axes that the compiler names |
| `values.npz` | The results of each of `CASES` |
| `trials-1.sqlite` | The trials of one run of `tw.tune` |
| `interface.json` | The public names with their parameters, and the commands with their options |
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from tilewright import ops

FOLDER = Path(__file__).parent / "0.1.0"


def data(*shape, dtype="float32"):
    """Eighths between -2 and 2, which do not depend on a random number generator."""
    steps = np.arange(math.prod(shape), dtype=np.int64)
    numbers = ((steps * steps + 7 * steps + len(steps)) % 31).reshape(shape)
    return (numbers / 8 - 2).astype(dtype) if dtype.startswith("float") else numbers.astype(dtype)


@tw.op
def mixed(x, index, table, *, step):
    """Has a constant, a requirement, a checked index, a reduction, and a result large enough for several threads."""
    h, w = x.shape
    tw.require(w >= step, "too narrow")
    scaled = tw.compute((h, w // step), lambda i, j: x[i, j * step] * table[index[i]], name="scaled")
    return scaled, tw.compute(h, lambda i: tw.sum(lambda r: x[i, r], w), name="totals")


@tw.op
def product(a, b):
    return tw.compute((a.shape[0], b.shape[1]), lambda i, j: tw.sum(lambda k: a[i, k] * b[k, j], a.shape[1]))


@tw.op
def winners(x):
    h, w = x.shape
    best = tw.compute(h, lambda i: tw.argmax(lambda r: x[i, r], w), name="best")
    return best, tw.compute(h, lambda i: tw.min(lambda r: x[i, r], w, where=lambda r: r >= i), name="least")


@tw.op
def histogram(labels, weights, *, bins):
    return tw.scatter(bins, labels.shape, at=lambda p: labels[p], value=lambda p: weights[p], outside="error")


@tw.op
def spread(x, w, *, stride):
    length = (x.shape[0] - 1) * stride + w.shape[0]
    return tw.scatter(length, x.shape + w.shape, at=lambda p, t: p * stride + t, value=lambda p, t: x[p] * w[t])


@tw.op
def variance(x):
    """Two reductions in one stage."""
    h, w = x.shape
    return tw.compute(h, lambda i: tw.sum(lambda r: x[i, r] * x[i, r], w) / w - (tw.sum(lambda s: x[i, s], w) / w) ** 2)


@tw.op
def centred(x):
    """A reduction that a whole row shares."""
    return tw.compute(x.shape, lambda i, j: x[i, j] - tw.sum(lambda r: x[i, r], x.shape[1]) / x.shape[1])


@tw.op
def total(x):
    return tw.compute(1, lambda i: tw.sum(lambda r: x[r], x.shape[0]))


@tw.op
def smooth(x):
    h, w = x.shape
    rows = tw.compute((h, w), lambda i, j: x.get((i, j - 1)) + 2 * x[i, j] + x.get((i, j + 1)), name="rows")
    return tw.compute((h - 2, w), lambda i, j: tw.maximum(rows[i, j] + rows[i + 1, j] + rows[i + 2, j], 0.5))


@tw.op
def block(x, w):
    """A user's op that calls the library's."""
    pooled = ops.max_pool2d(ops.gelu(ops.conv2d(x, w, padding=1)), kernel=2)
    return ops.softmax(pooled * 0.25, axis=1)


class Case(NamedTuple):
    op: Any
    arrays: tuple
    attributes: dict = {}
    constants: int = 0  # so many of the last arrays are built in
    shape: tuple | None = None  # of the first array, if it has symbolic sizes

    @property
    def inputs(self):
        return self.arrays[: len(self.arrays) - self.constants]

    @property
    def tensors(self):
        specs = [tw.spec(x.shape, x.dtype) for x in self.inputs]
        specs[0] = tw.spec(self.shape, specs[0].dtype) if self.shape else specs[0]
        return *specs, *map(tw.const, self.arrays[len(specs) :])

    def compile(self, **keywords):
        return tw.compile(self.op, *self.tensors, **self.attributes, **keywords)


IMAGE = data(1, 4, 8, 10)
CASES = {
    "product": Case(product, (data(12, 20), data(20, 24)), constants=1, shape=("rows", 20)),
    "winners": Case(winners, (data(6, 40),)),
    "histogram": Case(histogram, (data(50, dtype="int32"), data(50)), {"bins": 31}),
    "spread": Case(spread, (data(40), data(5)), {"stride": 2}),
    "variance": Case(variance, (data(6, 300),)),
    "centred": Case(centred, (data(5, 48),)),
    "total": Case(total, (data(300_000),)),
    "smooth": Case(smooth, (data(12, 37),), shape=("H", "W")),
    "product_grad": Case(tw.grad(product), (data(6, 20), data(20, 16), data(6, 16))),
    "block": Case(block, (IMAGE, data(6, 4, 3, 3)), constants=1),
    "conv2d": Case(ops.conv2d, (IMAGE, data(6, 4, 3, 3), data(6)), {"padding": 1, "activation": "relu"}, 2),
    "deconv2d": Case(ops.deconv2d, (IMAGE, data(4, 3, 3, 3)), {"stride": 2, "activation": "elu"}, 1),
    "max_pool2d": Case(ops.max_pool2d, (IMAGE,), {"kernel": 3, "stride": 2, "padding": 1, "return_indices": True}),
    "avg_pool2d": Case(ops.avg_pool2d, (IMAGE,), {"kernel": 3, "padding": 1, "count_include_pad": False}),
    "softmax": Case(ops.softmax, (data(5, 40),)),
    "layer_norm": Case(ops.layer_norm, (data(5, 40), data(40)), constants=1),
    "elu": Case(ops.elu, (data(7, 33),), {"alpha": 0.5}),
    "gelu": Case(ops.gelu, (data(7, 33),), shape=("N", 33)),
    "upsample2d": Case(ops.upsample2d, (IMAGE,), {"scale": 2, "mode": "bilinear"}),
}
DUMPED = ["product", "winners", "spread", "variance", "centred", "total", "product_grad", "deconv2d", "softmax"]
