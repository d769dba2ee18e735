"""Softmaxes and normalisations: at ties and in the tails."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.peer import agrees, functional, noise, ways
from tests.running import assert_close, assert_same
from tilewright import ops

TIES = np.float32([[0, 0, 0, 0], [2, -1, 2, 0], [-1e4, -1e4, -1e4 - 1, -np.inf], [80, 100, 100, 99]])


@ways
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_ties(run, name):
    for x, axis in (TIES, 1), (TIES.T.copy(), 0):
        agrees(run, getattr(ops, name), lambda t, axis=axis: getattr(functional(), name)(t, axis), x, axis=axis)


def test_a_share_close_to_one(run_cpu_first):
    x, dy, small = np.float32([-40, 0]), np.float32([0, 1]), np.exp(-40.0)
    np.testing.assert_allclose(run_cpu_first(ops.log_softmax, x), [-40, -small], 1e-6)
    for op in ops.log_softmax, ops.softmax:
        np.testing.assert_allclose(run_cpu_first(tw.grad(op), x, dy)[0], [-small, small], 1e-6)


def test_the_second_derivative_at_a_tie():
    x, dy = np.zeros(2, "float32"), np.float32([1, 0])
    assert_close(tw.grad(tw.grad(ops.log_softmax), wrt="x").reference(x, dy, dy)[0], [-0.25, 0.25])


def test_a_row_without_a_finite_maximum_has_no_log_softmax():
    x = np.float32([[np.nan], [np.inf], [-np.inf], [3]])
    assert_same(ops.log_softmax.reference(x).ravel(), np.float32([np.nan, np.nan, np.nan, 0]))


@ways
def test_rms_norm(run):
    x, weight = noise(3, 2, 20), noise(2, 20)
    x[1] = 0
    agrees(run, ops.rms_norm, lambda t, w: functional().rms_norm(t, (2, 20), w, 1e-3), x, weight, eps=1e-3)
    agrees(run, ops.rms_norm, lambda t: functional().rms_norm(t, (20,)), noise(3, 20, dtype="float64") * 1e-8)


def test_squares_of_float16_do_not_overflow():
    assert_close(ops.rms_norm.reference(np.float16([1000, -1000])), [1, -1], "float16")
