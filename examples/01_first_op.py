"""A first op: say what each element is, and call it."""

import numpy as np

import tilewright as tw


@tw.op
def moving_average(x, *, width):  # positional parameters are tensors; keyword-only ones are fixed when compiling
    rows, length = x.shape
    return tw.compute((rows, length - width + 1), lambda i, j: tw.sum(lambda r: x[i, j + r], over=width) / width)


@tw.op
def histogram(x, *, bins):  # a scatter says where each value goes instead
    return tw.scatter(bins, over=x.shape, at=lambda i, j: (x[i, j] * bins).astype("int32"), value=lambda i, j: 1)


signal = np.random.default_rng(0).random((8, 1000), dtype=np.float32)

smooth = moving_average(signal, width=5)  # compiled now, and cached on disk
np.testing.assert_allclose(smooth, moving_average.reference(signal, width=5), rtol=1e-5)  # NumPy's evaluation
print("smoothed to", smooth.shape)
print("histogram:", histogram(smooth, bins=8))


@tw.op
def difference(x):
    return tw.compute(x.shape, lambda i, j: x[i, j + 1] - x[i, j])


# Every read must be provably inside its tensor. `x.get((i, j + 1), default=0)` would be.
verdict = tw.validate(difference, signal)
assert not verdict
print(verdict.reason)
