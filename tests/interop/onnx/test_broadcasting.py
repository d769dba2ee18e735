"""Symbolic sizes that turn out to be 1, and sizes that share a name but not a value."""

import pytest

import tilewright as tw
from tests.interop.onnx.models import agrees, ints, needs_onnx, noise, one_node, onnx_runtime, parsed  # noqa: F401
from tests.running import Runner, assert_close

CASES = {
    "Min": ("Min(a, b)", "n, 4", "3, 4", [((1, 4), (3, 4)), ((3, 4), (3, 4))]),
    "both symbolic": ("Sub(a, b)", "n, m", "k", [((2, 1), (3,)), ((2, 3), (1,)), ((2, 3), (3,)), ((2, 0), (0,))]),
    "MatMul": ("MatMul(a, b)", "n, 2, 4", "3, 4, 5", [((1, 2, 4), (3, 4, 5)), ((3, 2, 4), (3, 4, 5))]),
    "Gemm": ("Gemm(a, a, b)", "3, 3", "n, 3", [((3, 3), (1, 3)), ((3, 3), (3, 3))]),
    "Expand": ("Expand(a, shape)", "n, 4", "m, 4", [((1, 4), (3, 4)), ((3, 4), (1, 4)), ((2, 4), (2, 4))]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_size_of_one_broadcasts(run_cpu_first, name):
    node, first, second, calls = CASES[name]
    model = parsed(f"g (float[{first}] a, float[{second}] b) => (float[] y) {{ shape = Shape(b) y = {node} }}")
    kernel = run_cpu_first.compiled(tw.from_onnx(model))
    for a, b in calls:
        assert_close(kernel(noise(*a), noise(*b, seed=1)), onnx_runtime(model, noise(*a), noise(*b, seed=1)))


def test_other_sizes_do_not():
    model = parsed("g (float[n] a, float[m] b) => (float[?] y) { y = Add(a, b) }")
    with pytest.raises(tw.Error, match="cannot broadcast"):
        Runner("reference").compiled(tw.from_onnx(model))(noise(2), noise(3))


def test_one_name_for_unequal_sizes():
    model = parsed("g (float[batch, 4] a, float[batch] b) => (float[batch, 4] y) { y = Mul(a, b) }")
    agrees(model, noise(2, 4), noise(1))
    starred = one_node("Relu", ("*", "*"))
    assert Runner("reference").compiled(tw.from_onnx(starred))(noise(2, 3)).shape == (2, 3)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap", "constant"])
def test_padding_up_to_a_multiple(run_cpu_first, mode):
    model = parsed(
        f"""g (float[1, 2, H, W] x) => (float[1, 2, ?, ?] y) {{
            plane = Shape<start = 2>(x)
            over = Mod(plane, four)
            short = Sub(four, over)
            after = Mod(short, four)
            pads = Concat<axis = 0>(zeros, after)
            y = Pad<mode = "{mode}">(x, pads)
        }}""",
        19, four=ints(4), zeros=ints(0, 0, 0, 0, 0, 0),
    )  # fmt: skip
    kernel = run_cpu_first.compiled(tw.from_onnx(model))
    for x in noise(1, 2, 5, 8), noise(1, 2, 3, 18):
        assert_close(kernel(x), onnx_runtime(model, x))
