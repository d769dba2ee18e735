"""Operators without a translation, on constants alone."""

import numpy as np
import pytest

import tilewright as tw
from tests.interop.onnx.models import agrees, ints, needs_onnx, noise, onnx, parsed  # noqa: F401
from tests.running import assert_same


def test_they_are_evaluated_on_import():
    text = "g (float[2] x) => (float[2] y) { square = Mul(w, w) d = Det(square) y = Add(x, d) }"
    agrees(parsed(text, w=noise(3, 3)), noise(2))


def test_the_result_may_decide_a_shape():
    text = "g (float[4] x) => (float[?, ?] y) { found = NonZero(w) y = Gather(x, found) }"
    agrees(parsed(text, w=ints(0, 5, 0, 7)), noise(4))


def test_weights_of_four_bits():
    model = parsed("g (float[3] x) => (float[3] y) { v = DequantizeLinear(w, s) y = Add(x, v) }", 21, s=np.float32(0.5))
    model.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [3], [-8, 1, 7]))
    assert_same(tw.from_onnx(model).reference(np.zeros(3, "float32")), np.float32([-4, 0.5, 3.5]))


@pytest.mark.parametrize("node", ["RandomNormalLike(w)", "Det<sign = 1>(w)"])
def test_random_and_malformed_nodes_stay_refused(node):
    with pytest.raises(tw.Error, match="unsupported operator"):
        tw.from_onnx(parsed(f"g (float[2] x) => (float[2] y) {{ r = {node} y = Add(x, r) }}", w=noise(2, 2)))
