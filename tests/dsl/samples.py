"""Ops that the tests of several modules use."""

import numpy as np

import tilewright as tw


@tw.op
def blur(x):
    x = x.astype("float32")
    h, w = x.shape
    rows = tw.compute((h, w - 2), lambda i, j: (x[i, j] + x[i, j + 1] + x[i, j + 2]) / 3, name="rows")
    return tw.compute((h - 2, w - 2), lambda i, j: (rows[i, j] + rows[i + 1, j] + rows[i + 2, j]) / 3)


@tw.op
def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    tw.require(b.shape[0] == k, "inner sizes differ")
    return tw.compute((m, n), lambda i, j: tw.sum(lambda r: a[i, r] * b[r, j], over=k))


@tw.op
def deconv1d(x, w, *, stride, padding=0):
    (ci, length), (_, co, k) = x.shape, w.shape
    return tw.scatter(
        (co, (length - 1) * stride + k - 2 * padding),
        over=(ci, length, co, k),
        at=lambda i, p, o, t: (o, p * stride + t - padding),
        value=lambda i, p, o, t: x[i, p] * w[i, o, t],
    )


def box_mean(image):
    return np.lib.stride_tricks.sliding_window_view(image, (3, 3)).mean(axis=(2, 3))


@tw.op
def place(x, index, *, combine, outside="drop"):
    return tw.scatter((3,), x.shape, lambda r: index[r], lambda r: x[r], combine=combine, init=4, outside=outside)


@tw.op
def chain(x, *, length, kind="pointwise"):
    for step in range(length):
        if kind == "pointwise":
            x = (x ^ step) + 1
        elif kind == "shuffle":
            x = tw.compute(x.shape, lambda i, x=x: x[i % 8 * 5 + i // 8])
        else:
            x = tw.compute(x.shape, lambda i, x=x: x[i] ^ x.get((i + 1,), 1) + x.get((i - 1,), 2))
    return x
