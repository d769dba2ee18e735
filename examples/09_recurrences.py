"""A value that follows from the one before it is a scan. The other axes still get lanes and threads."""

import numpy as np

import tilewright as tw

rng = np.random.default_rng(0)


@tw.op
def moving_average(x, *, weight):
    return tw.scan(x.shape, lambda prev, row, t: prev[row] + weight * (x[row, t] - prev[row]), axis=1, init=0.0)


x = rng.random((64, 500), dtype=np.float32)
expected, state = np.empty_like(x), np.zeros(64, np.float32)
for t in range(500):
    expected[:, t] = state = state + 0.1 * (x[:, t] - state)
np.testing.assert_allclose(moving_average(x, weight=0.1), expected, rtol=1e-5)


# A step may read all of the previous one, as a recurrent layer does.
@tw.op
def recurrent(x, w):
    def step(prev, t, j):
        return tw.tanh(x[t, j] + tw.sum(lambda k: prev[k] * w[k, j], w.shape[0]))

    return tw.scan(x.shape, step, axis=0, init=0.0)


# Its gradient is a scan the other way, which `tw.grad` writes.
x, w = rng.normal(size=(20, 8)), rng.normal(size=(8, 8)) / 4
(slopes,) = tw.grad(recurrent, wrt="w")(x, w, np.ones_like(x))
nudge = np.zeros_like(w)
nudge[2, 5] = 1e-6
measured = (recurrent(x, w + nudge).sum() - recurrent(x, w - nudge).sum()) / 2e-6
np.testing.assert_allclose(slopes[2, 5], measured, rtol=1e-5)


# Where only the end matters, a reduction will do. Its length may come from data, and its reads are then checked.
@tw.op
def ragged_sums(values, starts):
    def total(i):
        return tw.sum(lambda r: values[starts[i] + r], starts[i + 1] - starts[i])

    return tw.compute((starts.shape[0] - 1,), total)


values = np.arange(10, dtype=np.float32)
assert ragged_sums(values, np.int32([0, 3, 3, 10])).tolist() == [3, 0, 42]
try:
    ragged_sums(values, np.int32([0, 3, 11]))
except tw.Error as error:
    print(error)
