"""The gradient of an op is another op. Here it recovers a filter from what the filter did."""

import numpy as np

import tilewright as tw


@tw.op
def stretch(x, w, *, stride):
    """A transposed convolution: each sample adds a copy of the filter."""
    length = (x.shape[0] - 1) * stride + w.shape[0]
    return tw.scatter(length, over=x.shape + w.shape, at=lambda p, t: p * stride + t, value=lambda p, t: x[p] * w[t])


@tw.op
def loss(x, w, wanted):
    error = stretch(x, w, stride=2) - wanted  # ops call ops, and the whole becomes one kernel
    return tw.sum(lambda i: error[i] ** 2, over=error.shape) / error.shape[0]


x = np.random.default_rng(0).standard_normal(500, dtype=np.float32)
secret = np.float32([0.25, 0.75, 0.75, 0.25])
wanted = stretch(x, secret, stride=2)

w, one = np.zeros(4, np.float32), np.ones((), np.float32)
slope = tw.compile(tw.grad(loss, wrt="w"), x, w, wanted, one)  # last comes the gradient of the result
for _ in range(30):
    (dw,) = slope(x, w, wanted, one)
    w -= 0.5 * dw

print("recovered", w.round(4))
np.testing.assert_allclose(w, secret, atol=1e-4)
