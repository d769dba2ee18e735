"""Importing ONNX models: names, symbolic sizes, shape arithmetic, refusals, and faults that other runtimes shipped."""

import itertools
import re
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import tilewright as tw
from tests.interop.onnx.models import ints, needs_onnx, noise, one_node, onnx, onnx_runtime, parsed  # noqa: F401
from tests.running import Runner, assert_close, assert_same

NAN, INF = np.nan, np.inf
slow = pytest.mark.slow


def floats(values):
    return np.array(values, np.float32)


def row(*values):
    return floats(values).reshape(1, 1, -1)


def node(run, operator, x, *constants, **attributes):
    return run(tw.from_onnx(one_node(operator, x, *constants, **attributes)), x)


@pytest.mark.parametrize(
    ("attributes", "want"),
    [
        ({}, [1, 10, 102, 20, 203, 30, 300]),
        ({"auto_pad": "SAME_UPPER"}, [1, 10, 102, 20, 203, 30]),
        ({"auto_pad": "SAME_LOWER"}, [10, 102, 20, 203, 30, 300]),
        ({"auto_pad": "SAME_UPPER", "output_padding": [1]}, [10, 102, 20, 203, 30, 300]),
        ({"output_shape": [4]}, [102, 20, 203, 30]),
        ({"output_shape": [8]}, [1, 10, 102, 20, 203, 30, 300, 0]),
    ],
)
def test_transposed_convolution_crops_as_specified(run_cpu_first, attributes, want):
    assert_same(
        node(run_cpu_first, "ConvTranspose", row(1, 2, 3), row(1, 10, 100), strides=[2], **attributes), row(*want)
    )


def test_groups_and_dilation(run_cpu_first):
    x, w = floats([1, 2, 3, 4]).reshape(1, 4, 1), floats(range(1, 13)).reshape(4, 3, 1)
    assert node(run_cpu_first, "ConvTranspose", x, w, group=2).ravel().tolist() == [9, 12, 15, 61, 68, 75]
    spread = node(run_cpu_first, "ConvTranspose", row(1, 2, 3), row(1, 10), strides=[2], dilations=[2])
    assert_same(spread, row(1, 0, 12, 0, 23, 0, 30))


def test_max_pool_shape_nan_and_indices(run_cpu_first):
    def pool(x, **attributes):
        return node(run_cpu_first, "MaxPool", x, kernel_shape=[2], **attributes)

    assert_same(pool(row(-1, -2, -3), strides=[2], pads=[1, 1], ceil_mode=1), row(-1, -2))
    assert np.isnan(pool(np.tile(row(NAN, 1, 1, NAN), (1, 9, 1)), strides=[2])).all()
    assert [each.item() for each in pool(row(-INF, -INF), outputs=2)] == [-INF, 0]
    assert [each.item() for each in pool(row(1, 2), dilations=[3], pads=[1, 1], outputs=2)] == [-INF, -1]
    assert_same(pool(floats([[[1, 2], [4, 3]]]), outputs=2)[1], ints(1, 2).reshape(1, 2, 1))


def test_unpooling_assigns_by_position_in_the_whole_result(run_cpu_first):
    x, where = floats([5, 7]).reshape(1, 1, 2, 1), ints(1, 6).reshape(1, 1, 2, 1)
    got = node(run_cpu_first, "MaxUnpool", x, where, ints(1, 1, 5, 3), kernel_shape=[2, 2], strides=[2, 2])
    assert (got[0, 0, 0, 1], got[0, 0, 2, 0], np.count_nonzero(got)) == (5, 7, 2)
    assert_same(node(run_cpu_first, "MaxUnpool", row(9, 9), ints([[1, 1]]), kernel_shape=[2]), row(0, 9, 0))
    with pytest.raises(tw.Error, match="outside"):
        node(run_cpu_first, "MaxUnpool", row(9, 9), ints([[1, 3]]), kernel_shape=[2])


def test_resize_ties_scales_and_sizes(run_cpu_first):
    def resize(x, scale=None, size=None, **attributes):
        scales, sizes = scale and floats([1, 1, scale]), size and ints(1, 1, size)
        return node(run_cpu_first, "Resize", x, None, scales, sizes, **attributes)

    assert_same(resize(row(*range(14)), size=1, nearest_mode="round_prefer_ceil"), row(7))
    assert_same(resize(row(*range(14)), size=1, nearest_mode="round_prefer_floor"), row(6))
    assert_close(resize(row(0, 10, 20), scale=1.5, mode="linear"), row(0, 5, 35 / 3, 55 / 3))
    assert_close(resize(row(0, 10, 20), size=4, mode="linear"), row(0, 6.25, 13.75, 20))
    assert_close(resize(row(0, 10, 20), size=1, mode="linear", coordinate_transformation_mode="align_corners"), row(0))


def agrees_at(model, shapes, run):
    """One kernel, with the symbolic sizes of the file, gives what ONNX Runtime gives for each shape."""
    kernel = run.compiled(tw.from_onnx(model))
    for shape in shapes:
        assert_close(kernel(noise(*shape)), onnx_runtime(model, noise(*shape)))


COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil", "linear"])
def test_resize_in_each_mode_with_symbolic_sizes(coordinates, rounding):
    how = {"mode": "linear"} if rounding == "linear" else {"nearest_mode": rounding}
    for scales, sizes in (floats([1, 1, 2, 0.5]), None), (None, ints(1, 2, 8, 4)):
        model = one_node(
            "Resize", (1, 2, "H", "W"), None, scales, sizes, coordinate_transformation_mode=coordinates, **how
        )
        agrees_at(model, [(1, 2, 1, 2), (1, 2, 3, 5), (1, 2, 5, 10)], Runner("reference"))


SYMBOLIC = {
    "same lower": ("Conv", [noise(3, 2, 3, 2)], {"auto_pad": "SAME_LOWER", "strides": [2, 3]}),
    "same upper": ("ConvTranspose", [noise(2, 3, 3, 4)], {"auto_pad": "SAME_UPPER", "strides": [2, 3]}),
    "max": ("MaxPool", [], {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}),
    "mean": ("AveragePool", [], {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1], "ceil_mode": 1}),
    "same mean": ("AveragePool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    "global": ("GlobalAveragePool", [], {}),
    "linear": ("Resize", [None, floats([1, 1, 2, 1.5])], {"mode": "linear"}),
    "to size": ("Resize", [None, floats([1, 1, 3, 2])], {}),
    "slice": ("Slice", [ints(-3, 2**63 - 1), ints(2**63 - 1, -(2**63)), ints(2, 3), ints(2, -2)], {}),
    "reshape": ("Reshape", [ints(0, 2, -1)], {}),
    "flatten": ("Flatten", [], {}),
    "pad": ("Pad", [ints(0, 0, 1, 2, 0, 0, 2, 1)], {"mode": "edge"}),
    "instance": ("InstanceNormalization", [noise(2), noise(2, seed=1)], {}),
    "old softmax": ("Softmax", [], {"opset": 11}),
}


@pytest.mark.parametrize("name", SYMBOLIC)
@pytest.mark.parametrize(
    "run", ["reference", *[pytest.param(way, marks=slow) for way in ("cpu", "opencl")]], indirect=True
)
def test_named_dimensions_are_sizes_given_at_call_time(run, name):
    operator, constants, attributes = SYMBOLIC[name]
    model = one_node(operator, ("batch size", 2, "H", "W"), *constants, **attributes)
    agrees_at(model, [(1, 2, 2, 2), (2, 2, 5, 8), (3, 2, 6, 19)], run)


def test_shape_arithmetic_on_symbolic_sizes(run_cpu_first):
    model = parsed(
        """g (float[N, 4, H, W] x) => (float[N, 4, ?, ?] y) {
            shape = Shape(x)
            head = Slice(shape, zero, two)
            plane = Gather(shape, last)
            real = Cast<to = 1>(plane)
            scaled = Mul(real, factor)
            floored = Floor(scaled)
            wanted = Cast<to = 7>(floored)
            sizes = Concat<axis = 0>(head, wanted)
            big = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , , sizes)
            gap = Sub(wanted, plane)
            before = Div(gap, two)
            after = Sub(gap, before)
            pads = Concat<axis = 0>(before, after)
            padded = Pad(x, pads, , last)
            unset = Equal(sizes, minus)
            full = Where(unset, two, sizes)
            spread = Expand(factor, full)
            total = Sum(big, padded, spread)
            area = ReduceProd(wanted)
            flat = Concat<axis = 0>(head, area)
            rows = Reshape(total, flat)
            y = Reshape(rows, sizes)
        }""",
        zero=ints(0), two=ints(2), minus=ints(-1), last=ints(-2, -1), factor=floats(1.5),
    )  # fmt: skip
    agrees_at(model, [(1, 4, 1, 2), (2, 4, 4, 7)], run_cpu_first)


def test_slices_match_numpy():
    x = np.arange(5, dtype=np.int32)
    for start, end, step in itertools.product((-5, -1, 0, 3, 9), (-(2**63), -2, 0, 4, 2**63 - 1), (-2, -1, 1, 3)):
        got = node(Runner("reference"), "Slice", x, ints(start), ints(end), ints(0), ints(step))
        assert_same(got, x[start:end:step])


def test_inputs_may_have_any_names():
    model = parsed(
        "g (float[2] a, float[2] b, float[2] c, float[2] d) => (float[2] y) { y = Concat<axis=0>(a, b, c, d) }"
    )
    names = ["input.1", "input:1", "out", "0 é\n"]
    for position, name in enumerate(names):
        model.graph.input[position].name = model.graph.node[0].input[position] = name
    op, parts = tw.from_onnx(model), noise(4, 2)
    assert repr(op) == "<tilewright op g(input_1, input_1_, out_, x0)>"
    assert_same(op(*parts), parts.ravel())
    assert_same(op(**{"input:1": parts[1], "input.1": parts[0], "out_": parts[2], "x0": parts[3]}), parts.ravel())


def test_a_name_never_means_two_inputs():
    model = parsed("g (float[2] first, float[2] a_b) => (float[2] y) { y = Sub(first, a_b) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "a.b"
    op, arrays = tw.from_onnx(model), {"a_b_": np.float32([5, 7]), "a_b": np.float32([1, 2])}
    for result in op(**arrays), tw.compile(op)(**arrays), op(**{"a.b": arrays["a_b_"]}, a_b=arrays["a_b"]):
        assert_same(result, np.float32([4, 5]))


def test_an_initialiser_that_is_listed_as_an_input_is_a_constant():
    op = tw.from_onnx(parsed("g (float[2] w, float[2] x) => (float[2] y) { y = Sub(x, w) }", w=np.float32([1, 2])))
    assert_same(op.reference(np.float32([5, 7])), np.float32([4, 5]))
    with pytest.raises(tw.Error, match="no parameter 'w'"):
        op(np.float32([5, 7]), w=np.float32([0, 0]))


def test_an_integer_mean_does_not_overflow(run_cpu_first):
    for x in np.int32([2**30] * 4), np.uint32([2**32 - 1] * 3), np.int32([-(2**31)] * 2):
        assert_same(run_cpu_first(tw.from_onnx(one_node("ReduceMean", x)), x), x[:1])


def test_padding_no_axes_changes_nothing():
    x, empty = noise(2, 3), np.zeros(0, np.int64)
    assert_same(tw.from_onnx(one_node("Pad", x, empty, None, empty)).reference(x), x)


def test_slicing_an_empty_axis_backwards_gives_nothing():
    x = noise(0, 2)
    for start in -(2**63), -1, 2**63 - 1:
        op = tw.from_onnx(one_node("Slice", x, ints(start), ints(-(2**63)), ints(0), ints(-1)))
        assert tw.infer(op).shape == (0, 2)


def test_every_attribute_of_every_opset_has_the_default_of_its_schema():
    from tilewright.interop.onnx.reader import NEWEST_OPSET, OLDEST_OPSET
    from tilewright.interop.onnx.table import TRANSLATIONS

    different = set()
    for operator, translation in TRANSLATIONS.items():
        for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1):
            attributes = onnx.defs.get_schema(operator, opset).attributes if onnx.defs.has(operator, opset) else {}
            for name, described in attributes.items():
                ours = translation.signature.parameters.get(name)
                value = onnx.helper.get_attribute_value(described.default_value)
                value = value.decode() if isinstance(value, bytes) else value
                if ours is None or ours.default != (ours.empty if described.required else pytest.approx(value)):
                    different.add(f"{operator}.{name}")
    refused = {"Constant.sparse_value", "Constant.value_string", "Constant.value_strings"}
    assert different == refused | {"Dropout.ratio", "Dropout.seed"} | {
        "Softmax.axis",
        "LogSoftmax.axis",
        "GridSample.mode",
        "RNN.activations",
    }


def test_a_model_is_an_ordinary_op():
    w = noise(3, 2)
    layer = tw.from_onnx(parsed("g (float[N, 3] x) => (float[N, 2] y) { p = MatMul(x, w) y = Relu(p) }", w=w))
    doubled, x = tw.op(lambda x: layer(x) * 2), noise(5, 3)
    assert tw.infer(layer).shape == ("N", 2)
    assert_close(doubled(x), 2 * np.maximum(x @ w, 0))
    assert_close(tw.grad(layer)(x, np.ones((5, 2), np.float32))[0], (x @ w > 0) @ w.T)


def test_arguments_are_checked_against_the_file():
    op = tw.from_onnx(parsed("g (float[N, 3] a, float[N, 3] b) => (float[N, 3] y) { y = Add(a, b) }"))
    for a, message in (
        (noise(2, 4), "takes"),
        (noise(3), "takes"),
        (noise(3, 3), "cannot broadcast"),
        (np.ones((2, 3)), "float32"),
    ):
        with pytest.raises(tw.Error, match=message):
            op(a, noise(2, 3))


def test_an_input_that_decides_a_shape_must_be_a_constant():
    op = tw.from_onnx(parsed("g (float[6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }"))
    assert op(noise(6), ints(2, 3)).shape == (2, 3)
    assert tw.compile(op, shape=tw.const(ints(3, -1))).outputs[0].shape == (3, 2)
    with pytest.raises(tw.Error, match="values of the input shape: pass that as a tw.const"):
        tw.compile(op)


def test_one_message_counts_the_unsupported_nodes():
    model = parsed(
        """g (float[1, 1, 4, 4, 4] x) => (float[?] y) {
            [first] a = NonZero(x)
            [volume] b = Conv(x, x)
            [narrow] c = Cast<to = 17>(b)
            [odd] d = Relu<leak = 1>(c)
            [border] e = Pad<mode = "mirror">(d, a)
            [theirs] f = com.example.Relu(e)
            [unused] g = Det(f)
            [second] y = NonZero(f)
        }"""
    )
    with pytest.raises(tw.Error) as caught:
        tw.from_onnx(model)
    assert str(caught.value).splitlines()[1:] == [
        "  NonZero (2, from 'first' on), com.example.Relu 'theirs': an unsupported operator",
        "  Cast 'narrow': the element type float8e4m3fn",
        "  Relu 'odd': the attribute leak, which Relu-14 does not have",
        "  Pad 'border': the attribute mode='mirror'",
        "To run a part of the model without these nodes, cut it out: tw.from_onnx(model, inputs=[...], outputs=[...])",
    ]


@pytest.mark.parametrize("node", ["NonZero(x)", "Relu<leak{} = 1>(x)", "Reshape(x, n)", "Split<axis = 1{}>(x)"])
def test_the_message_is_short_however_many_nodes_fail(node):
    nodes = " ".join(f"y{d} = {node.format(d)}" for d in range(200))
    names = ", ".join(f"y{d}" for d in range(200))
    with pytest.raises(tw.Error) as caught:
        tw.infer(tw.from_onnx(parsed(f"g (float[2] x, int64[1] n) => (float[?] y) {{ {nodes} y = Sum({names}) }}")))
    assert len(caught.value.message) < 800 and re.search(r"\((200|194)\b", caught.value.message)


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("y = Gelu(x)", 9, "opset 9"),
        ("y = Tile(x, x, x)", 1, "opset 1, which onnx cannot convert"),
        ("y = Relu(x)", 99, "opset 99"),
        ("y = Add(x, z)", 18, "its input 'z'"),
        ("y = Squeeze<axes = [0]>(x)", 13, "axes, which Squeeze-13 does not have"),
        ('y = LeakyRelu<alpha = "0.1">(x)', 18, "alpha, which must be of type FLOAT"),
        ("y = Add(x)", 18, "wrong inputs"),
        ("z = Relu(x)", 18, "output 'y': no node computes it"),
        ("y = Transpose<perm = [1, 0]>(x)", 18, "Transpose 'Transpose_0'.*axes"),
        ("y = DepthToSpace<blocksize = 2>(x)", 18, "DepthToSpace 'DepthToSpace_0'"),
    ],
)
def test_broken_models_are_refused(text, opset, message):
    with pytest.raises(tw.Error, match=message):
        tw.infer(tw.from_onnx(parsed(f"g (float[2] x) => (float[2] y) {{ {text} }}", opset)))


def test_files_and_external_data(tmp_path):
    w, x, path = noise(40, 40), noise(2, 40), tmp_path / "my model.onnx"
    model = parsed("g (float[2, 40] x) => (float[2, 40] y) { y = MatMul(x, w) }", w=w)
    whole = model.SerializeToString()
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    assert_close(tw.from_onnx(path)(x), x @ w)
    with pytest.raises(tw.Error, match="pass the path"):
        tw.from_onnx(onnx.load(path, load_external_data=False))
    (tmp_path / "weights.bin").write_bytes(b"short")
    with pytest.raises(tw.Error, match="external data"):
        tw.from_onnx(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(tw.Error, match="external data.*weights.bin"):
        tw.from_onnx(path)
    for content in b"", whole[:200], b"version https://git-lfs", bytes(range(256)):
        path.write_bytes(content)
        with pytest.raises(tw.Error, match="is not an ONNX model"):
            tw.from_onnx(path)
    for missing in tmp_path / "other.onnx", tmp_path:
        with pytest.raises(tw.Error, match="cannot read"):
            tw.from_onnx(missing)


def test_commands_take_a_model(tmp_path, monkeypatch):
    from tilewright.cli import app

    monkeypatch.chdir(tmp_path)
    onnx.save(parsed("g (float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }"), "net.onnx")
    np.save("x.npy", noise(4, 3))
    for line in "build net.onnx --output net.twk", "run net.twk --arg x=x.npy --output a.npy", "show net.onnx":
        assert CliRunner().invoke(app, line, catch_exceptions=False).exit_code == 0
    assert_same(np.load("a.npy"), -noise(4, 3))


def test_onnx_is_imported_only_to_read_a_model():
    script = "import sys, tilewright as tw; f = tw.from_onnx; assert 'onnx' not in sys.modules\n"
    script += "sys.modules['onnx'] = None; f('net.onnx')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "tilewright[onnx]" in done.stderr.splitlines()[-1]
