"""If."""

import numpy as np
import pytest

import tilewright as tw
from tests.interop.onnx.models import agrees, ints, needs_onnx, noise, onnx_runtime, parsed  # noqa: F401
from tests.running import assert_same


def on_size(shape, then, otherwise, opset=18):
    """`then` if the last axis has size 1."""
    return parsed(
        f"""g (float[{shape}] x) => (float[] y) {{
            shape = Shape(x)
            size = Gather(shape, last)
            narrow = Cast<to = 6>(size)
            single = Equal(narrow, one)
            y = If(single) <then_branch = a () => (float[] p) {{ p = {then} }},
                            else_branch = b () => (float[] q) {{ q = {otherwise} }}>
        }}""",
        opset,
        last=ints(-1),
        one=np.int32([1]),
    )


def test_the_sizes_select_a_branch():
    squeezed = on_size("N, C", "Squeeze(x, last)", "Identity(x)")
    for x in noise(3, 1), noise(3, 2):
        agrees(squeezed, x)
    op = tw.from_onnx(squeezed)
    assert tw.infer(op, tw.spec(("N", 1))).shape == ("N",)
    with pytest.raises(tw.Error, match="different shapes.*compile with fixed sizes"):
        tw.infer(op)


def test_an_old_model_with_branches():
    agrees(on_size("N, C", "Clip<min = 0.0>(x)", "Neg(x)", 10), noise(3, 1))


def test_branches_of_one_shape_are_chosen_in_each_call(run_cpu_first):
    model = on_size("N, C", "Neg(x)", "Relu(x)")
    kernel = run_cpu_first.compiled(tw.from_onnx(model))
    for x in noise(3, 1), noise(3, 2):
        assert_same(kernel(x), onnx_runtime(model, x))


def test_only_the_branch_taken_must_be_supported():
    op = tw.from_onnx(on_size("N, C", "Neg(x)", "Det(x)"))
    assert_same(op.reference(noise(3, 1)), -noise(3, 1))
    with pytest.raises(tw.Error, match="Det.*unsupported"):
        op.reference(noise(3, 3))


def test_a_switch_given_by_the_caller():
    model = parsed(
        """g (float[2] x, bool[1] twice) => (float[?] y) {
            y = If(twice) <then_branch = a () => (float[] p) { p = Concat<axis=0>(x, x) },
                           else_branch = b () => (float[] q) { q = Identity(x) }>
        }"""
    )
    for twice in True, False:
        agrees(model, noise(2), np.array([twice]))
