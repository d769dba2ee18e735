"""Folding scales and shifts into weights."""

import numpy as np
import pytest

import tilewright as tw
from tests.codegen.networks import noise, stages_of
from tests.running import assert_close
from tilewright import ops
from tilewright.dsl.expr import Call, walk


def products_in(op, x):
    (stage,) = stages_of(op, x)
    return sum(isinstance(node, Call) and node.op in ("mul", "div") for node in walk(*stage.expressions))


def normalised(layer, gain, dtype="float32"):
    gain, mean = np.array(gain, dtype).reshape(4, 1, 1), noise(4, 1, 1).astype(dtype)
    return tw.op(lambda x: tw.maximum(1 - (layer(x) - mean) * gain / 3, -5))


LAYERS = {
    "conv": lambda x: ops.conv2d(x, noise(4, 4, 3, 3), noise(4), padding=1),
    "depthwise": lambda x: ops.conv2d(x, noise(4, 1, 3, 3), groups=4),
    "deconv": lambda x: ops.deconv2d(x, noise(4, 4, 3, 3), stride=2, padding=1),
    "tiles": lambda x: ops.deconv2d(x, noise(4, 4, 2, 2), stride=2),
    "grouped deconv": lambda x: ops.deconv2d(x, noise(4, 2, 3, 3), stride=2, groups=2),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_scales_and_shifts_go_into_the_weights(layer):
    op, x = normalised(LAYERS[layer], [2, -0.5, 1e-3, 7]), noise(1, 4, 5, 6)
    x[0, 0, 0, 0], x[0, 3, 4, 5] = np.inf, np.nan
    assert products_in(op, x) == 1
    np.testing.assert_allclose(op(x), op.reference(x), atol=1e-4)


@pytest.mark.parametrize("gain", [0, 1e-44, np.inf, np.nan])
def test_no_folding_where_it_could_move_a_nan(gain):
    op, x = normalised(LAYERS["conv"], [1, 2, 3, gain]), noise(1, 4, 5, 6)
    x[0, 0, 0, 0] = np.inf
    assert products_in(op, x) == 3
    np.testing.assert_allclose(op(x), op.reference(x), atol=1e-4)


def test_no_folding_into_float16_weights_or_of_a_sum_that_is_used_twice():
    half = normalised(lambda x: ops.conv2d(x, noise(4, 4, 1, 1).astype("float16")), [1, 2, 3, 4], "float16")
    assert products_in(half, tw.spec((1, 4, 5, 6), "float16")) == 3

    @tw.op
    def twice(x):
        def element(i):
            total = tw.sum(lambda k: x[k] * tw.const(noise(3, 5))[i, k], over=5)
            return tw.maximum(total * 2, total)

        return tw.compute(3, element)

    assert products_in(twice, noise(5)) == 2
    assert_close(twice(noise(5)), twice.reference(noise(5)))
