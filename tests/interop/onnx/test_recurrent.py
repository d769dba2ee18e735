"""RNN, GRU and LSTM with what onnx's node tests leave out, against ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
from tests.interop.onnx.models import needs_onnx, noise, one_node, onnx_runtime  # noqa: F401
from tests.ops.peer import ways
from tests.running import assert_close

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BOTH = {"direction": "bidirectional"}
CASES = [
    ("RNN", {**BOTH, "activations": ["LeakyRelu", "HardSigmoid"], "activation_alpha": [0.3, 0.1],
             "activation_beta": [0.4]}),
    ("GRU", BOTH),
    ("GRU", {"direction": "reverse", "linear_before_reset": 1, "clip": 0.8}),
    ("LSTM", {**BOTH, "clip": 0.9}),
    ("LSTM", {"input_forget": 1, "activations": ["Sigmoid", "Softsign", "Relu"]}),
]  # fmt: skip


def layer(name, lengths, **attributes):
    count, rows = 2 if attributes.get("direction") == "bidirectional" else 1, GATES[name] * 5
    weights = [
        noise(count, rows, 2) / 2,
        noise(count, rows, 5) / 2,
        noise(count, 2 * rows),
        lengths,
        noise(count, 3, 5),
    ]
    if name == "LSTM":
        weights += [noise(count, 3, 5, seed=1), noise(count, 15)]
    return one_node(name, ("T", 3, 2), *weights, outputs=3 if name == "LSTM" else 2, hidden_size=5, **attributes)


@ways
@pytest.mark.parametrize("lengths", [None, np.int32([4, 0, 2])], ids=["whole", "ragged"])
@pytest.mark.parametrize(("name", "attributes"), CASES, ids=[name for name, _ in CASES])
def test_with_a_symbolic_length(run, name, attributes, lengths):
    model, x = layer(name, lengths, **attributes), noise(4, 3, 2)
    for got, want in zip(run.compiled(tw.from_onnx(model))(x), onnx_runtime(model, x), strict=True):
        assert_close(got, want)


def test_a_length_past_the_end_is_an_error():
    with pytest.raises(tw.Error, match="sequence_lens is out of range"):
        tw.from_onnx(layer("RNN", np.int32([5, 1, 1]))).reference(noise(4, 3, 2))
