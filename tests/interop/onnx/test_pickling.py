import pickle

import numpy as np

import tilewright as tw
from tests.interop.onnx.models import needs_onnx, parsed  # noqa: F401


def test_a_model_and_its_gradient_can_be_pickled():
    text = "g (float[N] x) => (float[N] y) { p = Mul(x, w) y = Relu(p) }"
    model, x = tw.from_onnx(parsed(text, w=np.float32([3]))), np.float32([-1, 2])
    twin, gradient = pickle.loads(pickle.dumps((model, tw.grad(model))))
    assert twin.reference(x).tolist() == gradient.reference(x, x)[0].tolist() == [0, 6]
