"""Old opsets, and cutting a part out of a model."""

import numpy as np
import pytest

import tilewright as tw
from tests.interop.onnx.models import agrees, ints, needs_onnx, noise, one_node, parsed  # noqa: F401
from tests.running import assert_close, assert_same

IMAGE = noise(1, 2, 5, 7)
UP, DOWN = np.float32([1, 1, 2, 1.5]), np.float32([1, 1, 0.6, 0.75])
OLD = [
    (8, "Conv", [noise(30, 2, 3, 3)], {"pads": [1, 1, 1, 1]}),
    (9, "MaxPool", [], {"kernel_shape": [2, 2], "strides": [2, 2]}),
    (7, "AveragePool", [], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
    (7, "Upsample", [], {"scales": [1.0, 1.0, 2.0, 3.0]}),
    (9, "Upsample", [UP], {}),
    (9, "Upsample", [UP], {"mode": "linear"}),
    (10, "Resize", [UP], {}),
    (10, "Resize", [DOWN], {}),
    (10, "Resize", [DOWN], {"mode": "linear"}),
    (10, "Concat", [noise(1, 1, 5, 7)], {"axis": 1}),
    (9, "Clip", [], {"min": -0.5}),
    (9, "Slice", [], {"starts": [1], "ends": [-1], "axes": [3]}),
    (10, "Pad", [], {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "value": 3.0}),
    (7, "BatchNormalization", [noise(2), noise(2), noise(2), abs(noise(2))], {}),
    (9, "Softmax", [], {}),
    (7, "Dropout", [], {"ratio": 0.3}),
    (9, "ReduceSum", [], {"axes": [1]}),
    (9, "Unsqueeze", [], {"axes": [0]}),
]


@pytest.mark.parametrize(("opset", "operator", "constants", "attributes"), OLD, ids=[f"{o[1]}-{o[0]}" for o in OLD])
def test_old_opsets_mean_what_they_do_in_onnx_runtime(opset, operator, constants, attributes):
    agrees(one_node(operator, ("N", 2, "H", "W"), *constants, opset=opset, **attributes), IMAGE)


def test_broadcasting_from_a_given_axis():
    x, b = noise(2, 2, 2, 2), noise(2)
    text = "g (float[2,2,2,2] x) => (float[2,2,2,2] y) { s = Add<broadcast=1, axis=1>(x, b) y = PRelu(s, b) }"
    total = x + b[:, None, None]
    assert_close(tw.from_onnx(parsed(text, 6, b=b)).reference(x), np.where(total > 0, total, total * b[:, None, None]))


def chain():
    return parsed(
        """g (float[N, 3] x, float[3] shift) => (float[?, 3] y) {
            a = Neg(x)
            found = NonZero(a)
            rows = Gather(found, first)
            b = Gather(a, rows)
            c = Mul(b, w)
            y = Add(c, shift)
        }""",
        first=np.array(0),
        w=noise(3),
    )


def test_a_part_between_values():
    x, shift = noise(4, 3), noise(3, seed=1)
    assert_same(tw.from_onnx(chain(), outputs=["a"]).reference(x), -x)
    tail = tw.from_onnx(chain(), inputs=["shift", "b"], outputs=["y", "c"])
    for got, want in zip(tw.compile(tail)(shift, x), (x * noise(3) + shift, x * noise(3)), strict=True):
        assert_close(got, want)
    assert_close(tw.from_onnx(chain(), inputs=["b", "w"], outputs="c").reference(x, shift), x * shift)


def test_a_cut_at_one_of_several_results():
    model = parsed("g (float[4] x) => (float[2] y) { a, b = Split(x) y = Sub(a, b) }", 13)
    part = tw.from_onnx(model, inputs=["x", "a"])
    assert_same(part.reference(np.float32([1, 2, 3, 4]), np.float32([10, 20])), np.float32([7, 16]))


def test_a_cut_after_an_operator_of_unknown_type():
    model = parsed("g (float[2] x) => (float[2] y) { a = com.example.Thing(x) y = Neg(a) }")
    part = tw.from_onnx(model, inputs=["a"])
    assert_same(part.reference(noise(2)), -noise(2))
    with pytest.raises(tw.Error, match="'a' needs an array or a tw.spec"):
        tw.compile(part)


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ({}, "NonZero.*\n.*inputs=.*outputs="),
        ({"inputs": ["b"]}, "also reads 'shift'"),
        ({"outputs": ["row"]}, "'row', which is not a value of the model; it has 'rows'"),
        ({"inputs": ["b", "b"]}, "twice"),
        ({"outputs": []}, "at least one"),
        ({"inputs": [3]}, "list of the names"),
    ],
)
def test_bad_cuts(ends, message):
    with pytest.raises(tw.Error, match=message):
        tw.from_onnx(chain(), **ends)
