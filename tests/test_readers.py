"""Each of our readers, given damaged input, gives a result or a tw.Error that says where the trouble is."""

import copy
import datetime
import hashlib
import json
import os
import re
import struct
import tomllib

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import tilewright as tw
from tests.fuzz.seeded import seeded
from tests.interop.onnx.models import needs_onnx, parsed  # noqa: F401
from tilewright.cli.array_files import load_array
from tilewright.cli.parsing import parse_tensor, parse_value
from tilewright.cli.workload_file import read_workloads
from tilewright.runtime.container import read_variants
from tilewright.schedules.file import format_entry, parse_schedules, read_schedules
from tilewright.schedules.toml_text import format_key, format_value
from tilewright.schedules.update import with_entry

EXAMPLES = int(os.environ.get("READER_EXAMPLES", "50"))
SCHEDULES = """\
version = 1
[[schedule]]  # mine
op = "blur"
match = { target = "cpu", inputs = ["x=8x8:float32"] }
tuned = { microseconds = 1.5, sketches.out = "stream", choices.out = { rows = 4 } }
stages.out = [
  { split = "i", by = 4, into = ["strip", "row"], tail = "shift" },
  { pack = "x", at = "strip", last = 0 },
]
stages."inner.rows" = [{ inline = false }]
"""
WORKLOADS = """\
version = 1
[[workload]]
op = "deconv2d"
name = "up"
calls = 4
arg = { x = "1x2xHx4" }
const = { w = [2, 3, 2, 2] }
set = { stride = 2, padding = "0,1", activation = "relu" }
size = { H = 5 }
"""
NETWORK = """net (float[N, 2, 4, 4] x) => (float[?, ?] y, int64[?, ?, ?, ?] at) <float[4] scales = {1, 1, 2, 2}> {
    a = Conv<pads = [0, 1, 0, 1], auto_pad = "NOTSET">(x, w)
    b = Resize<mode = "nearest", nearest_mode = "floor">(a, "", scales)
    c, at = MaxPool<kernel_shape = [2, 2]>(b)
    shape = Constant<value = int64[2] {0, -1}>()
    d = Reshape(c, shape)
    y = Cast<to = 10>(d)
}"""
SCALARS = st.sampled_from(
    [0, -1, 1, 3, 2**63, 10**400, 0.5, float("nan"), float("inf"), True, "", " ", "x", "1", "a.npy", "a.py:f", "\0"]
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["x", "by", "Op"]), inner)
)
ODD_TEXT = st.text("[]{}=,.#\"'\\\n\r 01x-_ö\ufeff\0", max_size=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("größe and space")


def outcome(read, path, content, *, with_line=False):
    """What `read` makes of a file, or None if it refuses it as it should."""
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    try:
        return read(path)
    except tw.Error as error:
        assert re.search(re.escape(str(path)) + r":\d+: \S" * with_line, str(error)), error
        return None


def places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


@st.composite
def altered(draw, document, values=VALUES):
    """With a value or two replaced or removed, so that the syntax stays right."""
    tree = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 2))):
        parent, key = draw(st.sampled_from(list(places(tree))))
        parent.pop(key) if draw(st.integers(0, 4)) == 4 else parent.__setitem__(key, draw(values))
    return tree


@st.composite
def spliced(draw, content, pieces):
    start, piece = draw(st.sampled_from(range(len(content)))), draw(pieces)
    return content[:start] + piece + content[start + draw(st.sampled_from([len(piece), 0, 1, 9, len(content)])) :]


def damaged_toml(text):
    def as_text(tree):
        return "".join(f"{format_key(key)} = {format_value(value)}\n" for key, value in tree.items())

    dates = st.just(datetime.date(2000, 1, 2))
    return spliced(text, ODD_TEXT) | altered(tomllib.loads(text), VALUES | dates).map(as_text)


@seeded(2 * EXAMPLES)
@given(damaged_toml(SCHEDULES))
@example(SCHEDULES.replace("1.5", "9" * 400))
@example(SCHEDULES.replace('"blur"', "0x" + "f" * 5000))
@example(SCHEDULES + "stages." + "a." * 3000 + "a = []")
def test_schedule_files(folder, text):
    for entry in outcome(read_schedules, folder / "s.toml", text, with_line=True) or ():
        assert format_entry(parse_schedules(with_entry("", entry, "new"))[0]) == format_entry(entry)


@seeded(EXAMPLES)
@given(
    st.tuples(st.just("w.toml"), damaged_toml(WORKLOADS))
    | st.tuples(st.just("w.json"), altered(tomllib.loads(WORKLOADS), VALUES | st.none()).map(json.dumps))
    | st.tuples(st.just("w.json"), spliced(json.dumps(tomllib.loads(WORKLOADS), indent=1), ODD_TEXT))
)
@example(("w.toml", WORKLOADS.replace("calls = 4", "calls = " + "9" * 400)))
@example(("w.json", json.dumps({"version": 1, "workload": [{"op": "\ud800.py"}]})))
def test_workload_files(folder, file):
    for workload in outcome(read_workloads, folder / file[0], file[1], with_line=True) or ():
        assert workload.calls > 0 and workload.program.name == "deconv2d"


@seeded(2 * EXAMPLES)
@given(
    st.lists(
        st.sampled_from([*"0123xX,:()[]{} .-+'\"H²٣\0\udce9", "u8", "f32", "e9", "j", "None", ".npy", "9" * 400]),
        max_size=10,
    ).map("".join)
)
@example("[" * 3000 + "H" + "]" * 3000)
@example("9" * 400 + "+1j")
def test_tensors_and_values(text):
    for parse in parse_value, parse_tensor:
        try:
            assert repr(parse(text)) == repr(parse(f" {text} "))
        except tw.Error as error:
            assert error.message


@seeded(EXAMPLES)
@given(st.data())
def test_array_files(folder, data):
    np.save(folder / "x.npy", np.arange(6, dtype=np.float32).reshape(2, 3))
    content = data.draw(spliced((folder / "x.npy").read_bytes(), st.text("09(,)'<fO-", max_size=2).map(str.encode)))
    array = outcome(lambda path: load_array(str(path)), folder / "x.npy", content)
    assert array is None or array.nbytes <= len(content)


@pytest.fixture(scope="module")
def kernel_file(folder):
    halve = tw.op(lambda x, *, by: tw.compute((x.shape[0] // by,), lambda i: x[i] * tw.const([1.0, 2.0])[i % 2]))
    tw.compile(halve, tw.spec(("N",)), by=2).save(folder / "whole.twk")
    return (folder / "whole.twk").read_bytes()


@seeded(2 * EXAMPLES)
@given(st.data())
def test_kernel_files_with_a_right_checksum(folder, kernel_file, data):
    """As a faulty writer would leave them. Damage on the way is caught by the checksum."""
    end = 56 + struct.unpack_from("<I", kernel_file, 12)[0]
    manifest = json.dumps(data.draw(altered(json.loads(kernel_file[56:end]), VALUES | st.none()))).encode()
    body = manifest + bytes(-(56 + len(manifest)) % 64) + kernel_file[end + -end % 64 :]
    header = kernel_file[:12] + struct.pack("<IQ", len(manifest), 56 + len(body))
    variants = outcome(read_variants, folder / "k.twk", header + hashlib.sha256(header + body).digest() + body)
    assert variants is None or len(variants) == 1


def check_model(path, content):
    if op := outcome(tw.from_onnx, path, content):
        verdict = tw.validate(op)
        assert verdict or " raised " not in verdict.reason


def network():
    return parsed(NETWORK, w=np.ones((2, 2, 1, 3), np.float32))


@seeded(2 * EXAMPLES)
@given(st.data())
def test_onnx_files_with_changed_bytes(folder, data):
    content = data.draw(spliced(network().SerializeToString(), st.binary(min_size=1, max_size=2)))
    check_model(folder / "net.onnx", content)


def fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from fields(part)


@seeded(2 * EXAMPLES)
@given(st.data())
def test_onnx_files_with_changed_fields(folder, data):
    model = network()
    found = list(fields(model))
    message, field = found[data.draw(st.sampled_from(range(len(found))))]
    old = getattr(message, field.name)
    is_list = hasattr(old, "append")
    choices = {
        int: [0, -1, 1, 2, 3, 7, 8, 14] + [2**31, 2**63 - 1] * (field.type == field.TYPE_INT64),
        float: [0.0, -1.0, 1e-30, float("nan")],
        str: ["", "x", "w", "a", "y", "to", "Relu", "Split", "Gather"],
        bytes: [b"", b"\xff", b"linear"],
    }
    listed = field.enum_type and field.enum_type.values_by_number
    new = data.draw(st.sampled_from([None, *(listed or choices.get(type(old[0] if is_list else old), []))]))
    if new is None:
        old.append(old[0]) if is_list and data.draw(st.booleans()) else message.ClearField(field.name)
    elif is_list:
        old[data.draw(st.sampled_from(range(len(old))))] = new
    else:
        setattr(message, field.name, new)
    check_model(folder / "net.onnx", model.SerializeToString())


def test_the_undamaged_samples_are_read(folder):
    assert outcome(read_schedules, folder / "s.toml", SCHEDULES)[0].stages["out"][0].by == 4
    assert outcome(read_workloads, folder / "w.toml", WORKLOADS)[0].sizes == {"H": 5}
    assert tw.validate(outcome(tw.from_onnx, folder / "net.onnx", network().SerializeToString()))
    content = network().SerializeToString().replace(b"Cast", b"Ca\xfft")
    assert outcome(tw.from_onnx, folder / "net.onnx", content) is None
