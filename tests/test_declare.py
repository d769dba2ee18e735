"""Declaring ops and constants, and asking about them."""

import inspect

import numpy as np
import pytest

import tilewright as tw
from tests.dsl.samples import blur, deconv1d, matmul

ROW = tw.spec((8,), "float32")


def test_infer_and_validate():
    specs = tw.spec((4, 5), "float16"), tw.spec((4, 6, 3), "float16")
    result = tw.infer(deconv1d, *specs, stride=2, padding=1)
    assert (result.shape, result.dtype) == ((6, 9), np.float16)
    assert tw.validate(deconv1d, *specs, out=result, stride=2, padding=1)
    assert "shape" in tw.validate(deconv1d, *specs, out=result, stride=3).reason
    assert not tw.validate(matmul, specs[0], specs[0])


@pytest.mark.parametrize("name", ["target", "schedule", "precision", "budget", "out", "sizes", "options"])
def test_reserved_parameter_names(name):
    for function in eval(f"lambda {name}: {name}"), eval(f"lambda x, *, {name}=1: x"):
        with pytest.raises(tw.Error, match=f"named '{name}'.*rename") as error:
            tw.op(function)
        assert error.value.where == f"{__file__}:{inspect.currentframe().f_lineno - 1}"


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: tw.compile(deconv1d, ROW, ROW, strides=2), "Did you mean 'stride'"),
        (lambda: tw.compile(matmul, ROW), "missing.*'b'"),
        (lambda: tw.compile(lambda x: x, ROW), "@tw.op"),
        (lambda: tw.compile(blur, "image.png"), "x must be an array"),
        (lambda: tw.compile(tw.op(lambda x: None), ROW), "returns a tensor"),
        (lambda: tw.compile(tw.op(lambda x: x), ROW, target="cuda"), "cuda"),
        (lambda: tw.compile(tw.op(lambda x: x), ROW, precision="half"), "exact, tf32, fast"),
        (lambda: blur(ROW), "pass it to tw.compile"),
        (lambda: tw.compute((2,), lambda i: i), "inside a function decorated with @tw.op"),
    ],
)
def test_mistakes_around_an_op(action, message):
    with pytest.raises(tw.Error, match=message):
        action()


def test_a_constant_does_not_lose_its_mask():
    with pytest.raises(tw.Error, match="masked array"):
        tw.const(np.ma.array([1.0, 2.0], mask=[1, 0]))
