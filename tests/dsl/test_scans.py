"""`tw.scan` against plain loops and PyTorch: values, dtypes, gradients, and what it refuses."""

import numpy as np
import pytest

import tilewright as tw

RANDOM = np.random.default_rng(0)


def values(*shape, dtype="float32"):
    return RANDOM.standard_normal(shape).astype(dtype)


@tw.op
def running_sum(x, *, axis, reverse=False):
    def step(prev, *at):
        return prev[at[:axis] + at[axis + 1 :]] + x[at]

    return tw.scan(x.shape, step, axis=axis, reverse=reverse)


@tw.op
def rnn(x, u, h0):
    def step(prev, t, b, h):
        return tw.tanh(x[t, b, h] + tw.sum(lambda k: prev[b, k] * u[k, h], u.shape[0]))

    return tw.scan(x.shape, step, axis=0, init=h0)


@tw.op
def resonator(x):
    def step(prev, c, t):
        return x[c, t] + 0.5 * prev[0][c] - 0.3 * prev[1][c], prev[0][c]

    return tw.scan(x.shape, step, init=(0, 0))[0]


@tw.op
def state_space(u, a, c):
    h = tw.scan((*u.shape, a.shape[1]), lambda prev, t, i, k: a[i, k] * prev[i, k] + u[t, i], axis=0, name="h")
    return tw.compute(u.shape, lambda t, i: tw.sum(lambda k: h[t, i, k] * c[t, k], a.shape[1]))


@tw.op
def seam(cost):
    def step(prev, i, j):
        return cost[i, j] + tw.minimum(prev[j], tw.minimum(prev.get((j - 1,), np.inf), prev.get((j + 1,), np.inf)))

    return tw.scan(cost.shape, step, axis=0)


@tw.op
def lstm(x, w, u, bias, h0, c0):
    n = u.shape[0]

    def step(prev, t, b, j):
        def gate(g):
            fed = tw.sum(lambda k: x[t, b, k] * w[k, g * n + j], w.shape[0])
            return fed + tw.sum(lambda k: prev[0][b, k] * u[k, g * n + j], n) + bias[g * n + j]

        i, f, o = (1 / (1 + tw.exp(-gate(g))) for g in (0, 1, 3))
        cell = f * prev[1][b, j] + i * tw.tanh(gate(2))
        return o * tw.tanh(cell), cell

    return tw.scan((*x.shape[:2], n), step, axis=0, init=(h0, c0))[0]


@pytest.mark.parametrize(("axis", "reverse"), [(0, False), (0, True), (1, False), (1, True)])
def test_a_running_sum_of_symbolic_size(axis, reverse, target):
    kernel = tw.compile(running_sum, tw.spec(("m", "n"), "int32"), axis=axis, reverse=reverse, target=target)
    for shape in (37, 70), (1, 1), (0, 3), (3, 0):
        x = RANDOM.integers(-9, 9, shape, "int32")
        want = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
        np.testing.assert_array_equal(kernel(x), want)
        np.testing.assert_array_equal(running_sum.reference(x, axis=axis, reverse=reverse), want)


def test_steps_along_the_dense_axis_are_transposed_in_blocks():
    x = values(40, 100)
    kernel = tw.compile(running_sum, x, axis=1)
    assert "x_turned" in kernel.source("loops") and "gather" not in kernel.source("llvm")
    np.testing.assert_array_equal(kernel(x), x.cumsum(1))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_scan_that_feeds_another_runs_strip_by_strip_inside_it(axis):
    @tw.op
    def there_and_back(x):
        return running_sum(running_sum(x, axis=axis), axis=axis, reverse=True)

    x = RANDOM.integers(-9, 9, (1001, 1203), dtype="int32")
    kernel = tw.compile(there_and_back, x)
    assert "compute_at" in kernel.source("schedule") and ("_turned" in kernel.source("loops")) == bool(axis)
    assert np.array_equal(kernel(x), np.flip(np.flip(x.cumsum(axis), axis).cumsum(axis), axis))


@pytest.mark.parametrize("reverse", [False, True])
def test_one_long_sum_is_cut_into_parts(reverse, target):
    x = RANDOM.integers(-9, 9, 100_003, "int32")
    schedule = None if target == "cpu" else tw.Schedule().split_reduction("i0", 64)
    kernel = tw.compile(running_sum, x, axis=0, reverse=reverse, target=target, schedule=schedule)
    assert "split_reduction" in kernel.source("schedule")
    np.testing.assert_array_equal(kernel(x), x[::-1].cumsum()[::-1] if reverse else x.cumsum())


def test_an_rnn(target):
    x, u, h = values(9, 3, 21), values(21, 21) / 4, values(21)
    got, want = rnn(x, u, h, target=target), []
    for row in x:
        want.append(h := np.tanh(row + h @ u))
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_a_tuple_state(target):
    x = values(5, 50)
    want = np.zeros((5, 52), "float32")
    for t in range(50):
        want[:, t + 2] = x[:, t] + 0.5 * want[:, t + 1] - 0.3 * want[:, t]
    np.testing.assert_allclose(resonator(x, target=target), want[:, 2:], atol=1e-5)


def test_a_consumer_of_one_step_at_a_time_keeps_no_more(target):
    u, a, c = values(300, 40), np.abs(values(40, 16)) / 4, values(300, 16)
    kernel = tw.compile(state_space, u, a, c, target=target)
    assert "stage h: in each iteration of out.t" in kernel.source("bounds")
    np.testing.assert_allclose(kernel(u, a, c), state_space.reference(u, a, c), atol=1e-4)


def test_only_what_an_elementwise_consumer_needs_is_stored(target):
    last = tw.op(lambda cost: 2 * seam(cost)[cost.shape[0] - 1, :])
    cost = values(30, 41)
    kernel = tw.compile(last, cost, target=target)
    assert kernel.source("bounds").count("region") == 1
    np.testing.assert_allclose(kernel(cost), 2 * seam.reference(cost)[-1], atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "step", "options", "wanted"),
    [
        ("uint8", lambda p, x: p + x, {}, "uint8"),
        ("uint8", lambda p, x: p + x, {"dtype": "int32"}, "int32"),
        ("uint8", lambda p, x: 0.5 * p + x, {}, "float32"),
        ("float16", lambda p, x: 0.9 * p + x, {}, "float16"),
        ("float64", lambda p, x: 0.9 * p + x, {"init": 0.1}, "float64"),
        ("float32", tw.maximum, {"init": -np.inf}, "float32"),
        ("float32", lambda p, x: p + 1, {}, "int64"),
        ("bool", lambda p, x: p | x, {"init": False}, "bool"),
    ],
)
def test_a_number_takes_the_dtype_that_the_step_gives(dtype, step, options, wanted):
    op = tw.op(lambda x: tw.scan(x.shape, lambda prev, i: step(prev[()], x[i]), **options))
    assert tw.infer(op, tw.spec(5, dtype)).dtype == wanted


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda x: tw.scan(x.shape, lambda i, j: x[i, j]), "takes `prev` and 2 axes"),
        (lambda x: tw.scan(x.shape, lambda prev, i, j: prev[i, j]), "has 1 axes"),
        (lambda x: tw.scan(x.shape, lambda prev, i, j: prev[i], axis=2), "`axis` cannot be 2"),
        (lambda x: tw.scan(x.shape, lambda prev, i, j: prev[i + 1]), "may read out of bounds"),
        (lambda x: tw.scan(x.shape, lambda prev, i, j: x[i, j], init=(0, 0)), "a tuple of 2, but `step` gives one"),
        (lambda x: tw.scan(x.shape, lambda prev, i, j: prev[i], init=x), "does not broadcast"),
        (lambda x: tw.scan(x.shape, lambda prev, i, j: (prev @ x)[j]), "one element at a time"),
    ],
)
def test_mistakes_are_named(declare, message):
    with pytest.raises(tw.Error, match=message):
        tw.infer(tw.op(declare), tw.spec((3, 4)))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (tw.Schedule().parallel("t"), "steps run in order"),
        (tw.Schedule().reorder("h", "t"), "each step needs all of 'h'"),
        (tw.Schedule().split("t", 2, tail="shift"), "counted twice"),
        (tw.Schedule().split("t", 2).reorder("t_inner", "t_outer"), "keep their order"),
        (tw.Schedule().fuse("b", "h"), "cannot fuse"),
        (tw.Schedule().split_reduction("t", 2), "only a running sum"),
    ],
)
def test_a_schedule_cannot_change_the_order_of_the_steps(schedule, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(rnn, tw.spec((4, 2, 3)), tw.spec((3, 3)), tw.spec(3), schedule=schedule)


def slopes(op, tensors, dy, **attributes):
    """By central differences."""
    found = []
    for x in tensors:
        slope = np.zeros_like(x)
        for at in np.ndindex(x.shape):
            sides, x_at = [], x[at]
            for x[at] in x_at + 1e-6, x_at - 1e-6:
                sides.append((op.reference(*tensors, **attributes) * dy).sum())
            x[at], slope[at] = x_at, (sides[0] - sides[1]) / 2e-6
        found.append(slope)
    return found


@tw.op
def shuffled(x):
    return tw.scan(x.shape, lambda prev, t, j: tw.sin(prev[(j * j + t) % 3]) * x[t, j], axis=0, init=1, reverse=True)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (rnn, [(3, 2, 3), (3, 3), (3,)]),
        (resonator, [(2, 5)]),
        (state_space, [(4, 2), (2, 3), (4, 3)]),
        (seam, [(4, 4)]),
        (shuffled, [(4, 3)]),
    ],
)
def test_gradients(op, shapes):
    tensors = [values(*shape, dtype="float64") for shape in shapes]
    dy = values(*tw.infer(op, *tensors).shape, dtype="float64")
    for got, want in zip(tw.grad(op)(*tensors, dy), slopes(op, tensors, dy), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6)


def test_an_lstm_matches_pytorch_in_value_and_gradient(target):
    torch = pytest.importorskip("torch")
    module = torch.nn.LSTM(5, 8)
    x, h0, c0 = (torch.randn(*shape, requires_grad=True) for shape in [(6, 3, 5), (1, 3, 8), (1, 3, 8)])
    y, _ = module(x, (h0, c0))
    dy = torch.randn_like(y)
    sources = x, module.weight_ih_l0, module.weight_hh_l0, module.bias_ih_l0, h0, c0

    def ours(x, w, u, bias, h0, c0):
        return [np.ascontiguousarray(each.detach().numpy()) for each in (x, w.T, u.T, bias, h0[0], c0[0])]

    tensors = ours(*sources[:3], module.bias_ih_l0 + module.bias_hh_l0, h0, c0)
    np.testing.assert_allclose(lstm(*tensors, target=target), y.detach(), atol=1e-5)
    gradients = tw.grad(lstm)(*tensors, dy.numpy(), target=target)
    for got, want in zip(gradients, ours(*torch.autograd.grad(y, sources, dy)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
