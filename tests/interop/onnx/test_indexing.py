"""Gathers, scatters, TopK and RoiAlign with what onnx's node tests leave out."""

import numpy as np
import pytest

import tilewright as tw
from tests.interop.onnx.models import agrees, ints, needs_onnx, noise, one_node, onnx_runtime, parsed  # noqa: F401
from tests.ops.peer import ways
from tests.running import assert_close, assert_same


@ways
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters_with_repeated_and_negative_indices(run, reduction):
    x, columns, rows = noise(3, 4, 2), ints([[0], [-1], [3]], [[1], [1], [2]]), ints([[0, -1], [2, 1], [0, 3]])
    agrees(one_node("ScatterElements", x, columns, noise(2, 3, 1), axis=1, reduction=reduction), x, run=run)
    agrees(one_node("ScatterND", x, rows, noise(1, 3, 2), reduction=reduction), x, run=run)


@pytest.mark.parametrize(
    ("name", "constants", "attributes"),
    [
        ("GatherElements", [ints(3)], {}),
        ("GatherND", [ints([-4])], {}),
        ("ScatterElements", [ints(3), noise(1)], {}),
        ("ScatterND", [ints([-4]), noise(1)], {"reduction": "mul"}),
    ],
)
def test_an_index_outside_is_an_error(name, constants, attributes):
    with pytest.raises(tw.Error, match="outside"):
        tw.from_onnx(one_node(name, noise(3), *constants, **attributes)).reference(noise(3))


def test_a_scattered_mean_does_not_overflow():
    x = ints(2**63 - 1, -7)
    model = one_node("ScatterElements", x, ints(0, 0, 1), ints(2**63 - 2, 2**63 - 4, 0), opset=29, reduction="mean")
    assert_same(tw.from_onnx(model).reference(x), ints(2**63 - 3, -4))


def test_the_order_of_top_k(run_cpu_first):
    x = np.float32([0, np.nan, -np.inf, -0.0, 2, -3, 2, np.inf])
    for largest, order in (1, ints(1, 7, 4, 6, 0, 3, 5, 2)), (0, ints(2, 5, 0, 3, 4, 6, 7, 1)):
        values, positions = run_cpu_first(tw.from_onnx(one_node("TopK", x, ints(8), outputs=2, largest=largest)), x)
        assert_same(positions, order)
        assert_same(values, x[order])


def test_top_k_of_a_symbolic_axis(run_cpu_first):
    model = one_node("TopK", ("n", 3), ints(2), outputs=2, axis=0)
    kernel = run_cpu_first.compiled(tw.from_onnx(model))
    for got, want in zip(kernel(noise(20, 3)), onnx_runtime(model, noise(20, 3)), strict=True):
        assert_same(got, want)
    with pytest.raises(tw.Error, match="has no top 2"):
        kernel(noise(1, 3))


def test_a_running_sum_of_constants_may_decide_a_shape():
    text = "g (float[6] x) => (float[?, ?] y) { shape = CumSum(steps, axis) y = Reshape(x, shape) }"
    agrees(parsed(text, steps=ints(2, 1), axis=np.array(0)), noise(6))


@ways
@pytest.mark.parametrize("opset", [10, 16])
def test_boxes_choose_their_number_of_samples(run, opset):
    x, boxes = noise(2, 3, 9, 8), np.float32([[0, 0, 15, 17], [3.3, 2, 4, 2.5], [-6, 5, 30, 12], [4, 4, 4, 4]])
    model = one_node(
        "RoiAlign", x, boxes, ints(1, 0, 1, 0), opset=opset, output_height=2, output_width=3, spatial_scale=0.5
    )
    assert_close(run(tw.from_onnx(model), x), onnx_runtime(model, x))
