"""Where a model and its weights come from."""

import pytest

import tilewright as tw
from tests.interop.onnx.models import needs_onnx, noise, onnx, parsed  # noqa: F401
from tests.running import assert_close

X, W = noise(2, 40), noise(40, 40)


def product():
    return parsed("g (float[2, 40] x) => (float[2, 40] y) { y = MatMul(x, w) }", w=W)


def test_the_bytes_of_a_model(tmp_path):
    content = product().SerializeToString()
    (tmp_path / "m.onnx").write_bytes(content)
    for given in content, bytearray(content), memoryview(content), bytes(tmp_path / "m.onnx"):
        assert_close(tw.from_onnx(given).reference(X), X @ W)
    with pytest.raises(tw.Error, match="is not an ONNX model, or is cut short"):
        tw.from_onnx(content[:200])


@pytest.mark.parametrize("location", ["m.data", "weights/m.data"])
def test_links_into_a_download_cache(tmp_path, location):
    for folder in "made/weights", "blobs", "snapshot/weights":
        (tmp_path / folder).mkdir(parents=True)
    onnx.save(product(), tmp_path / "made/m.onnx", save_as_external_data=True, location=location)
    for name, blob in ("m.onnx", "a1"), (location, "b2"):
        (tmp_path / "snapshot" / name).symlink_to((tmp_path / "made" / name).rename(tmp_path / "blobs" / blob))
    assert_close(tw.from_onnx(tmp_path / "snapshot/m.onnx").reference(X), X @ W)


@pytest.mark.parametrize("location", ["../other.data", "link.data", "{}/other.data"])
def test_external_data_cannot_be_any_file(tmp_path, location):
    (tmp_path / "model").mkdir()
    (tmp_path / "other.data").write_bytes(W.tobytes())
    (tmp_path / "model/link.data").symlink_to("../other.data")
    model = product()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location.format(tmp_path))
    model.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "model/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(tw.Error, match="must lie in the folder of the model"):
        tw.from_onnx(tmp_path / "model/m.onnx")


def test_external_data_of_constant_nodes_and_shapes(tmp_path):
    model = parsed(
        "g (float[2, 40] x) => (float[?] y) { w = Constant<value=float[1] {0}>() p = MatMul(x, w) y = Reshape(p, s) }",
        s=noise(1).astype("int64") * 0 - 1,
    )
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(W))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert_close(tw.from_onnx(tmp_path / "m.onnx").reference(X), (X @ W).ravel())
