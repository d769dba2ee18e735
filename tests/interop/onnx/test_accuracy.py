"""Values and gradients at ties, at zero and in the tails; integers that stay exact; dtypes that stay put."""

import numpy as np
import pytest

import tilewright as tw
from tests.interop.onnx.models import ints, needs_onnx, noise, one_node, onnx  # noqa: F401
from tests.ops.peer import ways
from tests.running import assert_close, assert_same

SMALL = np.float32([1e-30, 3e-9, 1e-4, 0.3, 0.99999])
LARGE = np.float32([1.00001, 2, 11, 80, 88, 1e4, 1e30])


def either_sign(*sizes):
    return np.concatenate([[0], *sizes, *np.negative(np.concatenate(sizes))[None]], dtype="float32")


ALL = either_sign(SMALL, LARGE)


def sigmoid(v):
    return np.exp(-np.logaddexp(0, -v))


def softplus(v):
    return np.logaddexp(0, v)


def left(v):
    return np.minimum(v, 0)


# Attributes, points, and the value and slope in float64.
FUNCTIONS = {
    "Softplus": ({}, ALL, softplus, sigmoid),
    "Softsign": ({}, ALL, lambda v: v / (1 + abs(v)), lambda v: (1 + abs(v)) ** -2),
    "Mish": ({}, ALL, lambda v: v * np.tanh(softplus(v)),
             lambda v: np.tanh(softplus(v)) + v * sigmoid(v) / np.cosh(softplus(v)) ** 2),
    "Celu": ({"alpha": 2.0}, ALL, lambda v: v - left(v) + 2 * np.expm1(left(v) / 2), lambda v: np.exp(left(v) / 2)),
    "Selu": ({"alpha": 1.0, "gamma": 2.0}, ALL, lambda v: 2 * (v - left(v) + np.expm1(left(v))),
             lambda v: 2 * np.exp(left(v))),
    "Swish": ({}, ALL, lambda v: v * sigmoid(v), lambda v: sigmoid(v) * (1 + v * sigmoid(-v))),
    "Tan": ({}, either_sign(SMALL, LARGE[:4]), np.tan, lambda v: np.cos(v) ** -2),
    "Asin": ({}, either_sign(SMALL), np.arcsin, lambda v: (1 - v * v) ** -0.5),
    "Acos": ({}, either_sign(SMALL), np.arccos, lambda v: -((1 - v * v) ** -0.5)),
    "Atan": ({}, ALL, np.arctan, lambda v: 1 / (1 + v * v)),
    "Sinh": ({}, either_sign(SMALL, LARGE[:5]), np.sinh, np.cosh),
    "Cosh": ({}, either_sign(SMALL, LARGE[:5]), np.cosh, np.sinh),
    "Asinh": ({}, ALL, np.arcsinh, lambda v: (1 + v * v) ** -0.5),
    "Acosh": ({}, LARGE, np.arccosh, lambda v: (v * v - 1) ** -0.5),
    "Atanh": ({}, either_sign(SMALL), np.arctanh, lambda v: 1 / (1 - v * v)),
}  # fmt: skip


def with_gradient(run, op, x, dy):
    return run(tw.op(lambda x, dy: (op(x), *tw.grad(op)(x, dy=dy))), x, dy)


@ways
@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-5), ("float64", 1e-10)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_against_float64(run, name, dtype, rtol):
    attributes, points, *exact = FUNCTIONS[name]
    x = points.astype(dtype)
    op = tw.from_onnx(one_node(name, x, opset=24, **attributes))
    for got, want in zip(with_gradient(run, op, x, np.ones_like(x)), exact, strict=True):
        assert got.dtype == dtype
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(got, want(x.astype(float)), rtol, 1e-37)


TINY = np.exp(-40.0)
# The attributes, x and dy, then the value and the gradient.
ROWS = [
    ("LogSoftmax", {}, [0, 0, 0, 0], [0, -1, 0, 0], [-np.log(4)] * 4, [0.25, -0.75, 0.25, 0.25]),
    ("LogSoftmax", {"opset": 11, "axis": 0}, [[3, 3], [3, 3]], [[0, 0], [1, 0]], [[-np.log(4)] * 2] * 2,
     [[-0.25, -0.25], [0.75, -0.25]]),
    ("ReduceLogSumExp", {}, [0, -40], [1], [TINY], [1, TINY]),
    ("ReduceLogSumExp", {}, [500, 500], [1], [500 + np.log(2)], [0.5, 0.5]),
    ("ReduceL2", {}, [0, 0], [1], [0], [0, 0]),
    ("ReduceL2", {}, [3e-30, -4e-30], [1], [5e-30], [0.6, -0.8]),
    ("ReduceL2", {}, [3e30, 4e30], [1], [5e30], [0.6, 0.8]),
    ("GlobalLpPool", {"p": 3}, [[[0, 0], [0, 2e20]]], [[[1], [1]]], [[[0], [2e20]]], [[[0, 0], [0, 1]]]),
    ("LpNormalization", {}, [[0, 0], [3e-25, 4e-25]], [[1, 1], [1, 0]], [[0, 0], [0.6, 0.8]],
     [[0, 0], [1.28e24, -0.96e24]]),
]  # fmt: skip


@ways
@pytest.mark.parametrize(("name", "attributes", "x", "dy", "value", "gradient"), ROWS, ids=[each[0] for each in ROWS])
def test_rows_at_ties_and_in_the_tails(run, name, attributes, x, dy, value, gradient):
    x, dy = np.float32(x), np.float32(dy)
    got = with_gradient(run, tw.from_onnx(one_node(name, x, **attributes)), x, dy)
    for own, want in zip(got, (value, gradient), strict=True):
        np.testing.assert_allclose(own, np.float32(want), 2e-6, strict=True)


def test_norms_and_sums_of_values_that_are_not_finite():
    x = np.float32([[np.inf, 1], [-np.inf, -np.inf], [np.nan, np.inf]])
    for name, want in ("ReduceL2", [np.inf, np.inf, np.nan]), ("ReduceLogSumExp", [np.inf, -np.inf, np.nan]):
        assert_same(tw.from_onnx(one_node(name, x, ints(1), keepdims=0)).reference(x), np.float32(want))


ODD = 2**53 + 1
EXACT = [
    ("Pow", ints(7, -1, 2, 1), [ints(21, 2**62 + 1, -1, -5)], {}, ints(7**21, -1, 0, 1)),
    ("Pow", ints(7, 9), [np.float32([21, 0.5])], {}, ints(7**21, 3)),
    ("Pow", np.int32([-1, 3]), [np.uint64([2**63 + 1, 19])], {}, np.int32([-1, 3**19])),
    ("Pow", np.float32([-1, -1]), [ints(2**24 + 1, 2**24)], {}, np.float32([-1, 1])),
    ("Pow", np.float32([-1]), [np.float64([2**24 + 1])], {}, np.float32([-1])),
    ("Shrink", ints(ODD, -ODD, 1), [], {"bias": 2.0, "lambd": 1.5}, ints(ODD - 2, 2 - ODD, 0)),
    ("Shrink", np.int32([2**24 + 3, -5]), [], {"bias": 1.5}, np.int32([2**24 + 1, -3])),
    ("Gemm", np.uint64([[ODD]]), [np.uint64([[1]])], {"alpha": 3.0}, np.uint64([[3 * ODD]])),
    ("Resize", np.int32([2**24 + 1] * 2), [None, np.float32([2])], {"mode": "linear"}, np.int32([2**24 + 1] * 4)),
    ("ReduceL1", ints(ODD, -2), [], {}, ints(ODD + 2)),
    ("Mod", ints(-ODD), [ints(2)], {"fmod": 1}, ints(-1)),
    ("Erf", np.int32([0, 1, -9]), [], {"opset": 11}, np.int32([0, 0, -1])),
]


@ways
@pytest.mark.parametrize(("name", "x", "constants", "attributes", "want"), EXACT, ids=[each[0] for each in EXACT])
def test_integers_are_exact(run, name, x, constants, attributes, want):
    assert_same(run(tw.from_onnx(one_node(name, x, *constants, **attributes)), x), want)


@pytest.mark.parametrize("shape", [(3,), (2, 1, 3)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_wider_parameters_do_not_widen_the_result(shape, dtype):
    x, one = noise(*shape).astype(dtype), np.ones(1)
    op = tw.from_onnx(one_node("BatchNormalization", x, 2 * one, one, one, 4 * one, epsilon=0.0))
    assert_close(op.reference(x), x, dtype)


def test_every_operator_of_one_input_gives_the_dtype_that_onnx_infers():
    from tilewright.interop.onnx.reader import TRANSLATIONS

    tried = 0
    for name in filter(onnx.defs.has, TRANSLATIONS):
        for opset in {12, onnx.defs.get_schema(name).since_version}:
            if opset < 11 or not onnx.defs.has(name, opset):
                continue
            schema = onnx.defs.get_schema(name, opset)
            required = any(each.required for each in schema.attributes.values())
            if schema.min_input != 1 or required or name in ("ConstantOfShape", "Split", "Resize"):
                continue
            for dtype, text in ("int8", "int8"), ("uint64", "uint64"), ("float16", "float16"), ("float64", "double"):
                if f"tensor({text})" in schema.inputs[0].types:
                    model = one_node(name, np.ones((2, 2, 2), dtype), opset=opset)
                    inferred = onnx.shape_inference.infer_shapes(model).graph.output[0].type.tensor_type.elem_type
                    got = tw.infer(tw.from_onnx(model)).dtype
                    assert not inferred or got == onnx.helper.tensor_dtype_to_np_dtype(inferred), (name, dtype)
                    tried += 1
    assert tried > 200
