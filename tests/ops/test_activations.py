"""Activations keep their relative accuracy, in value and gradient, at zero and in the tails."""

import math

import numpy as np
import pytest

import tilewright as tw
from tests.ops.peer import ways
from tests.running import assert_same
from tilewright import ops

SIZES = [1e-30, 3e-9, 1e-4, 0.3, 2, 5, 11, 30, 80, 1e4, 1e30]
POINTS = np.float32([0, *SIZES, *np.negative(SIZES)])


def sigmoid(v):
    return np.exp(-np.logaddexp(0, -v))


def normal(v):
    return np.vectorize(math.erfc)(-v / math.sqrt(2)) / 2


def cubic(v):
    return math.sqrt(8 / math.pi) * (v + 0.044715 * v**3)


def cubic_slope(v):
    return math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * v**2)


# The value and the slope, in float64.
FUNCTIONS = [
    ("elu", {}, lambda v: np.where(v > 0, v, np.expm1(np.minimum(v, 0))), lambda v: np.exp(np.minimum(v, 0))),
    ("tanh", {}, np.tanh, lambda v: 4 * sigmoid(2 * v) * sigmoid(-2 * v)),
    ("sigmoid", {}, sigmoid, lambda v: sigmoid(v) * sigmoid(-v)),
    ("silu", {}, lambda v: v * sigmoid(v), lambda v: sigmoid(v) * (1 + v * sigmoid(-v))),
    ("softplus", {}, lambda v: np.logaddexp(0, v), sigmoid),
    ("softplus", {"beta": 0.5}, lambda v: 2 * np.logaddexp(0, v / 2), lambda v: sigmoid(v / 2)),
    ("gelu", {}, lambda v: v * normal(v), lambda v: normal(v) + v * np.exp(-v * v / 2) / math.sqrt(2 * math.pi)),
    (
        "gelu",
        {"approximate": "tanh"},
        lambda v: v * sigmoid(cubic(v)),
        lambda v: sigmoid(cubic(v)) * (1 + v * sigmoid(-cubic(v)) * cubic_slope(v)),
    ),
]


@ways
@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 3e-5), ("float64", 1e-12)])
@pytest.mark.parametrize(("name", "attributes", "value", "slope"), FUNCTIONS, ids=[each[0] for each in FUNCTIONS])
def test_against_float64(run, dtype, rtol, name, attributes, value, slope):
    op, x = getattr(ops, name), POINTS.astype(dtype)
    both = tw.op(lambda x, dy: (op(x, **attributes), *tw.grad(op)(x, dy=dy, **attributes)))
    for got, want in zip(run(both, x, np.ones_like(x)), (value, slope), strict=True):
        assert got.dtype == dtype
        np.testing.assert_allclose(got, want(x.astype(float)), rtol, 1e-37)


def test_a_fused_elu_does_not_cancel(run_cpu_first):
    x, w = np.full((1, 1, 1), -3e-9, "float32"), np.ones((1, 1, 1), "float32")
    assert_same(run_cpu_first(ops.conv1d, x, w, activation="elu"), x)


def test_wide_integers_are_quantised_exactly(run_cpu_first):
    odd, x = 2**24 + 1, np.float32([0, 2, -1, 3e9, -3e9, np.inf])
    got = run_cpu_first(ops.quantize, x, scale=1, zero_point=odd, dtype="int32")
    assert_same(got, np.int32([odd, odd + 2, odd - 1, 2**31 - 1, -(2**31), 2**31 - 1]))
    assert_same(ops.quantize.reference(np.int32([odd]), scale=1, dtype="int32"), np.int32([odd]))
