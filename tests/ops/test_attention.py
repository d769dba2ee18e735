"""Attention, against PyTorch's."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.peer import agrees, functional, noise, ways
from tests.running import Runner, assert_close
from tilewright import ops

SEEN = noise(2, 1, 5, 7) > 0
SEEN[1, 0, 3] = False  # a query that sees no key
CASES = {
    "matrices": ((5, 8), (7, 8), None, {}),
    "grouped and causal": ((2, 6, 5, 8), (2, 2, 7, 8), None, {"causal": True}),
    "one head of keys": ((2, 3, 5, 8), (2, 1, 7, 8), noise(5, 7), {"scale": 0.7}),
    "shared by the batch": ((2, 3, 5, 8), (1, 3, 7, 8), SEEN, {}),
    "infinite mask": ((2, 3, 5, 8), (2, 3, 7, 8), np.where(SEEN, 0, -np.inf).astype("float32"), {}),
}


@ways
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(run, name):
    queries, keys, mask, attributes = CASES[name]
    arrays = [noise(*queries), noise(*keys, seed=1), noise(*keys[:-1], 4), *([] if mask is None else [mask])]

    def peer(*tensors):
        causal, scale = attributes.get("causal", False), attributes.get("scale")
        return functional().scaled_dot_product_attention(
            *tensors, is_causal=causal, scale=scale, enable_gqa=len(keys) > 2
        )

    agrees(run, ops.attention, peer, *arrays, **attributes)


def test_symbolic_sizes(run_cpu_first):
    q, k = noise(2, 4, 3, 8), noise(2, 2, 19, 8)
    keys = tw.spec(("B", 2, "S", 8))
    kernel = run_cpu_first.compiled(ops.attention, tw.spec(("B", 4, "L", 8)), keys, keys, causal=True)
    assert_close(kernel(q, k, k), ops.attention.reference(q, k, k, causal=True))


def test_symbolic_heads_and_features_in_float64():
    q, k = noise(6, 3, 7, dtype="float64"), noise(2, 5, 7, dtype="float64")
    keys = tw.spec(("G", 5, "E"), "float64")
    kernel = Runner("reference").compiled(ops.attention, tw.spec(("H", 3, "E"), "float64"), keys, keys)
    assert_close(kernel(q, k, k), ops.attention.reference(q, k, k), "float64")


def test_float16_scores_do_not_overflow():
    q = np.full((2, 64), 200, "float16")
    assert_close(ops.attention.reference(q, q, q), q, "float16")


@pytest.mark.parametrize(
    ("keys", "mask", "message"),
    [
        ((2, 3, 7, 8), None, "heads of k and v must divide"),
        ((3, 2, 7, 8), None, "batch sizes differ"),
        ((2, 2, 7, 9), None, "equally many features"),
        ((2, 2, 7, 8), tw.spec((5, 6)), "does not broadcast"),
        ((2, 2, 7, 8), tw.spec((5, 7), "int32"), "mask must be bool"),
    ],
)
def test_refusals(keys, mask, message):
    with pytest.raises(tw.Error, match=message):
        tw.infer(ops.attention, tw.spec((2, 4, 5, 8)), tw.spec(keys), tw.spec(keys), mask)
