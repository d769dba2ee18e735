"""Networks exported from PyTorch give what ONNX Runtime gives."""

import importlib.util

import numpy as np
import pytest

import tilewright as tw
from tests.interop.onnx.models import needs_onnx, noise, onnx_runtime  # noqa: F401
from tests.support import need

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def networks():
    need(importlib.util.find_spec("torch"), "PyTorch is not installed")
    from benchmarks.models import networks

    networks.torch.manual_seed(0)
    return networks


def assert_matches(kernel, path, x):
    want = onnx_runtime(path, x)
    np.testing.assert_allclose(kernel(x), want, rtol=0, atol=2e-5 * np.abs(want).max(), strict=True)


@pytest.mark.parametrize("name", ["unet", pytest.param("resnet", marks=slow), pytest.param("generator", marks=slow)])
def test_small_networks(networks, run_cpu_first, tmp_path, name):
    network, shape = {
        "unet": (networks.UNet(16, levels=1), (1, 3, 12, 20)),
        "resnet": (networks.resnet18(8), (2, 3, 40, 33)),
        "generator": (networks.generator(8, 10), (2, 10, 1, 1)),
    }[name]
    networks.export(networks.settled(network, shape), (networks.torch.zeros(shape),), path := tmp_path / "net.onnx")
    assert_matches(run_cpu_first.compiled(tw.from_onnx(path)), path, noise(*shape))


@slow
@pytest.mark.parametrize("opset", [11, 17])
def test_a_segmenter_of_any_size(networks, target, tmp_path, opset):
    torch, functional = networks.torch, networks.nn.functional

    class Segmenter(networks.UNet):
        def forward(self, x):
            skip = self.down[0](x)
            low = self.down[1](functional.max_pool2d(skip, 2))
            up = self.up[0](low)
            rows, columns = skip.shape[2] - up.shape[2], skip.shape[3] - up.shape[3]
            up = functional.pad(up, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
            context = functional.interpolate(low[:, :16], size=skip.shape[2:], mode="bilinear")
            scores = self.head(self.merge[0](torch.cat([skip, up + context], 1)))
            return scores.softmax(1).view(x.shape[0], 2, -1)

    sizes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "N", 2: "H", 3: "W"}}, "opset_version": opset}
    networks.export(Segmenter(16, levels=1), (torch.zeros(1, 3, 8, 8),), path := tmp_path / "net.onnx", **sizes)
    kernel = tw.compile(tw.from_onnx(path), target=target)
    for shape in (1, 3, 2, 2), (2, 3, 9, 20), (1, 3, 16, 7):
        assert_matches(kernel, path, noise(*shape))


@slow
def test_the_benchmark_checks_and_times_a_network(networks, tmp_path, capsys):
    from benchmarks.models.__main__ import main

    main(["--models", "dcgan", "--rounds", "1", "--folder", str(tmp_path)])
    name, _, error, *_ = capsys.readouterr().out.splitlines()[-1].replace("|", " ").split()
    assert name == "dcgan" and float(error) < 1e-4


@slow
def test_pretrained_resnet18_knows_a_cat(networks, tmp_path):
    from skimage import data, transform

    try:
        networks.export(*networks.named("resnet18"), path := tmp_path / "resnet18.onnx")
    except OSError as error:
        need(False, f"the weights cannot be downloaded: {error}")
    pixels = (transform.resize(data.chelsea(), (224, 224)) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x, kernel = pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C"), tw.compile(tw.from_onnx(path))
    assert_matches(kernel, path, x)
    assert 281 <= kernel(x).argmax() <= 285  # ImageNet's domestic cats
