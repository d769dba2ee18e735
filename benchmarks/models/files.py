"""The ONNX files of the model benchmark: exported from PyTorch, downloaded, quantised or cut out of another."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from benchmarks.models import networks
from benchmarks.workloads import Array, aligned

_FRAMES = 200  # of speech, a little over two seconds
_TOKENS = 128


def _exported(name: str, path: Path) -> list[Array]:
    network, inputs = networks.named(name)
    # The tracing exporter cannot follow how the text models make their masks.
    newer = {} if inputs[0].is_floating_point() else {"dynamo": True, "opset_version": 20, "verbose": False}
    networks.export(network, inputs, path, **newer)
    return [tensor.numpy() for tensor in inputs]


def _minilm(file: str, path: Path) -> list[Array]:
    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), path)
    words = np.random.default_rng(0).integers(1000, 20000, (1, _TOKENS))
    return [words, np.ones_like(words), np.zeros_like(words)]


def _piper_decoder(path: Path) -> list[Array]:
    """The peers cannot cut a model themselves."""
    voice = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    model = onnx.load(voice)
    first = next(node for node in model.graph.node if node.name == "/dec/conv_pre/Conv")
    shape = 1, 192, _FRAMES
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(first.input[0], onnx.TensorProto.FLOAT, shape))
    onnx.save(onnx.utils.Extractor(model).extract_model(first.input[:1], ["output"]), path)
    return [np.random.default_rng(0).standard_normal(shape, np.float32)]


def _with_qdq(name: str, path: Path) -> list[Array]:
    """Weights have seven bits, without which the peers' sums saturate on CPUs that lack VNNI."""
    from onnxruntime import quantization

    source, inputs = prepared(name, path.parent)
    feeds = iter([{each.name: x for each, x in zip(onnx.load(source).graph.input, inputs, strict=True)}])

    class Samples(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Array] | None:
            return next(feeds, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(source, path, Samples(), per_channel=True, reduce_range=True, activation_type=unsigned)
    return inputs


# Each writes the model to a path, and returns inputs for it.
_MAKERS: dict[str, Callable[[Path], list[Array]]] = {
    **{name: partial(_exported, name) for name in networks.NAMES},
    "minilm": partial(_minilm, "model"),
    "piper_decoder": _piper_decoder,
    "minilm_int8": partial(_minilm, "model_quantized"),
    "resnet50_int8": partial(_with_qdq, "resnet50"),
}
NAMES = tuple(_MAKERS)


def prepared(name: str, folder: Path) -> tuple[Path, list[Array]]:
    """The model's file and its inputs, which are made unless `folder` has them."""
    path, samples = folder / f"{name}.onnx", folder / f"{name}.npz"
    if not samples.exists():
        np.savez(samples, *_MAKERS[name](path))
    with np.load(samples) as inputs:
        return path, [aligned(each) for each in inputs.values()]
