"""Equal nests are lowered once, and each step still works on its own arrays."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.codegen.lower.vectorise import Vectoriser


@tw.op
def layers(x, *, scales):
    rng = np.random.default_rng(0)
    for scale in scales:
        w = tw.const(rng.normal(size=(24, 24)).astype("float32"))
        x = tw.tanh(x @ w) * scale
    return x


@pytest.mark.parametrize(("scales", "lowered"), [((2,) * 6, 3), ((2, 2, 3, 2, 5, 2), 5)])
def test_the_middle_layers_share_their_code(scales, lowered, target, monkeypatch):
    names, step = [], Vectoriser.step
    monkeypatch.setattr(Vectoriser, "step", lambda self, name, *rest: names.append(name) or step(self, name, *rest))
    monkeypatch.setenv("TILEWRIGHT_PASSES", "verify")
    x = np.random.default_rng(1).normal(size=(8, 24)).astype("float32") / 50
    kernel = tw.compile(layers, x, scales=tuple(scale / 10 for scale in scales), target=target)
    assert len(names) == lowered
    expected = layers.reference(x, scales=tuple(scale / 10 for scale in scales))
    np.testing.assert_allclose(kernel(x), expected, atol=1e-5)
