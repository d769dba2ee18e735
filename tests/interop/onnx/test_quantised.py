"""Quantised models, as ONNX Runtime's quantiser writes them."""

import logging

import numpy as np
import pytest

import tilewright as tw
from tests.interop.onnx.models import agrees, ints, needs_onnx, noise, onnx, onnx_runtime, parsed  # noqa: F401
from tests.ops.peer import ways
from tests.running import assert_same
from tilewright.declare import program_of
from tilewright.dsl.expr import Reduce, walk
from tilewright.dsl.tensors import Scattered, expressions, topological

IMAGE = noise(2, 3, 8, 8)


def summed_dtypes(model):
    """Of each sum that has more than a few terms."""
    found = []
    for stage in topological(program_of(tw.from_onnx(model)).outputs):
        found += [stage.dtype.name] if isinstance(stage, Scattered) else []
        sums = [n for n in walk(*expressions(stage)) if isinstance(n, Reduce) and n.reducer.name == "sum"]
        found += [n.dtype.name for n in sums]
    return sorted(found)


def test_there_and_back(run_cpu_first):
    text = "g (float[4] x) => (float[4] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    op = tw.from_onnx(parsed(text, s=np.float32(0.25), z=np.uint8(3)))
    assert_same(run_cpu_first(op, np.float32([0.125, 0.375, 0.625, 99])), np.float32([0, 0.5, 0.5, 63]))


def network():
    return parsed(
        """g (float[N, 3, 8, 8] x) => (float[N, 5] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
            b = Relu(a)
            c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
            d = Conv<pads = [1, 1, 1, 1], group = 2>(c, w2)
            gate = Sigmoid(d)
            leak = LeakyRelu(d)
            e = Mul(leak, gate)
            f = Add(e, c)
            both = Concat<axis = 1>(f, c)
            half = AveragePool<kernel_shape = [2, 2]>(both)
            mean = GlobalAveragePool(half)
            flat = Flatten(mean)
            h = MatMul(flat, w3)
            logits = Gemm<transB = 1>(h, w4, b4)
            y = Softmax(logits)
        }""",
        w1=noise(4, 3, 3, 3) / 5, b1=noise(4), w2=noise(4, 2, 3, 3) / 4, w3=noise(8, 6) / 3,
        w4=noise(5, 6) / 2, b4=noise(5),
    )  # fmt: skip


def quantised(tmp_path, form, activations, per_channel):
    quantization = pytest.importorskip("onnxruntime.quantization")
    onnx.save(network(), tmp_path / "float.onnx")
    paths, settings = (tmp_path / "float.onnx", tmp_path / "int.onnx"), {"per_channel": per_channel}
    logging.disable(logging.WARNING)  # its advice to preprocess
    try:
        if form == "dynamic":
            quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType[activations], **settings)
        else:
            batches = iter([{"x": IMAGE}])
            samples = type("Samples", (), {"get_next": lambda self: next(batches, None)})()
            settings.update(activation_type=quantization.QuantType[activations], reduce_range=True)
            quantization.quantize_static(*paths, samples, quantization.QuantFormat[form], **settings)
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(paths[1])


@ways
@pytest.mark.parametrize(
    ("form", "activations", "per_channel"),
    [("QDQ", "QInt8", True), ("QDQ", "QUInt8", False), ("QOperator", "QUInt8", True), ("dynamic", "QUInt8", False)],
)
def test_each_form_runs_in_integers(run, tmp_path, form, activations, per_channel):
    model = quantised(tmp_path, form, activations, per_channel)
    agrees(model, IMAGE, run=run, atol=1e-4 if form == "dynamic" else 1.01 / 255)
    assert summed_dtypes(model) == ["float32"] * 3 + ["int32"] * 4  # two averages and the softmax; four layers


def dequantised(node, x_shape, w, axis, opset=21):
    """`node` of an input and of weights with a scale and zero point for each position along `axis`."""
    count = w.shape[axis]
    return parsed(
        f"""g (uint8[{x_shape}] q) => (float[] y) {{
            x = DequantizeLinear(q, s, z)
            w = DequantizeLinear<axis = {axis}>(stored, scales, zeros)
            {node}
        }}""",
        opset, s=np.float32(0.5), z=np.uint8(100), stored=w, scales=2 ** -np.arange(count, dtype="float32"),
        zeros=np.arange(count).astype(w.dtype),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("node", "x_shape", "w_shape", "axis", "dtype", "summed"),
    [
        ("y = ConvTranspose<strides = [2]>(x, w)", (1, 4, 5), (4, 3, 3), 1, "int8", "int32"),
        ("y = Conv<pads = [2, 1]>(x, w)", (1, 4, 5), (3, 4, 3), 0, "uint8", "int32"),
        ("t = Transpose(w) y = MatMul(x, t)", (2, 5, 4), (3, 4), 0, "int8", "int32"),
        ("y = MatMul(x, w)", (5, 4), (4, 3), 1, "int16", "int64"),
        ("y = MatMul(x, w)", (5, 4), (4, 4), 0, "int8", "float32"),  # scales along the sum cannot leave it
    ],
)
def test_scales_per_channel(node, x_shape, w_shape, axis, dtype, summed):
    rng = np.random.default_rng(0)
    model = dequantised(node, str(x_shape)[1:-1], rng.integers(0, 100, w_shape).astype(dtype), axis)
    x = rng.integers(0, 256, x_shape).astype("uint8")
    want = onnx.reference.ReferenceEvaluator(model).run(None, {"q": x})[0]
    assert_same(tw.from_onnx(model).reference(x), want)
    assert summed_dtypes(model) == [summed]


def test_a_long_sum_does_not_wrap():
    model = dequantised("y = MatMul(x, w)", "1, 60000", np.full((60000, 1), 255, "uint8"), 1)
    assert tw.from_onnx(model).reference(np.full((1, 60000), 255, "uint8")) == np.float32(60000 * 255 * 155 / 2)


def test_dynamic_quantisation_of_zeros():
    agrees(
        parsed("g (float[3] x) => (uint8[3] q, float s, uint8 z) { q, s, z = DynamicQuantizeLinear(x) }"), 0 * noise(3)
    )
