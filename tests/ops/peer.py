"""Compare an op, in value and gradient, with PyTorch in float64."""

import importlib.util

import numpy as np
import pytest

import tilewright as tw
from tests.support import need

# Every case through NumPy; compiled in the full suite.
ways = pytest.mark.parametrize(
    "run", ["reference", *[pytest.param(way, marks=pytest.mark.slow) for way in ("cpu", "opencl")]], indirect=True
)


def pytorch():
    need(importlib.util.find_spec("torch"), "PyTorch is not installed")
    import torch

    return torch


def functional():
    return pytorch().nn.functional


def noise(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def agrees(run, op, peer, *arrays, dy=None, rtol=2e-5, atol=2e-5, **attributes):
    torch = pytorch()
    leaves = [
        torch.tensor(x.astype(float), requires_grad=True) if x.dtype.kind == "f" else torch.tensor(x) for x in arrays
    ]
    want, got = peer(*leaves), run(op, *arrays, **attributes)
    assert (got.shape, got.dtype) == (want.shape, arrays[0].dtype)
    np.testing.assert_allclose(got, want.detach(), rtol, atol)
    dy = noise(*got.shape, seed=9, dtype=got.dtype) if dy is None else dy
    varied = [leaf for leaf in leaves if leaf.requires_grad]
    slopes = torch.autograd.grad(want, varied, torch.tensor(dy.astype(float)), materialize_grads=True)
    for own, theirs in zip(run(tw.grad(op), *arrays, dy=dy, **attributes), slopes, strict=True):
        np.testing.assert_allclose(own, theirs, rtol, atol)
