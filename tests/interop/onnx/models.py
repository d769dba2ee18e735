"""Small ONNX models, written in ONNX's text format or made of one node."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import need

try:
    import onnx
    import onnx.parser
    import onnx.reference
except ImportError:
    onnx = None


@pytest.fixture(autouse=True, scope="module")
def needs_onnx():
    need(onnx is not None, "onnx is not installed")


def parsed(text, opset=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def one_node(operator, x, *constants, outputs=1, opset=19, **attributes):
    """`x` is the input: an array, or the shape of a float32 one. A constant that is None is left out."""
    helper = onnx.helper
    names = ["" if array is None else f"c{d}" for d, array in enumerate(constants)]
    results = [f"y{d}" for d in range(outputs)]
    dtype, shape = (np.dtype("float32"), x) if isinstance(x, tuple) else (x.dtype, x.shape)
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *names], results, **attributes)],
        operator,
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(dtype), shape)],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in zip(names, constants, strict=True) if name],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def onnx_runtime(model, *inputs):
    try:
        import onnxruntime
    except ImportError:
        need(False, "onnxruntime is not installed")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    results = session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)})
    return results[0] if len(results) == 1 else tuple(results)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def agrees(model, *inputs, run=None, atol=2e-5):
    """With ONNX Runtime, in dtype, shape and value."""
    op = tw.from_onnx(model)
    got, want = run(op, *inputs) if run else op.reference(*inputs), onnx_runtime(model, *inputs)
    for own, theirs in zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]:
        np.testing.assert_allclose(own, theirs, 2e-5, atol, strict=True)
