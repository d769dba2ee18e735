"""ncnn's convolutions in float32, which may use Winograd's method. Images stay in its own packed layout."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

from benchmarks.peers import Contender
from benchmarks.workloads import CONVOLUTIONS, LEAKY_SLOPE, Array, Data, Row, agrees
from tilewright.runtime.target_names import resolve_target

_ACTIVATIONS = {None: "", "relu": "9=1", "leaky_relu": f"9=2 -23310=1,{LEAKY_SLOPE}"}
_AS_PACKED = 1  # how `extract` returns a result


def _network(row: Row, data: Data, threads: int) -> Any:
    w, bias = data.constants
    kind = "Convolution" if row.op == "conv2d" else "Deconvolution"
    settings = f"0={row.out_channels} 1={row.kernel} 2={row.dilation} 3={row.stride} 4={row.pad} 5=1 6={w.size}"
    if row.op == "deconv2d":
        w = w.reshape(row.groups, -1, *w.shape[1:]).swapaxes(1, 2)  # it wants the output channels first
        settings += f" 18={row.output_padding}"
    if row.groups > 1:
        kind, settings = f"{kind}DepthWise", f"{settings} 7={row.groups}"
    net = ncnn.Net()
    net.opt.num_threads = threads
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = net.opt.use_bf16_storage = False
    with tempfile.TemporaryDirectory() as folder:
        layers, weights = Path(folder, "layer.param"), Path(folder, "layer.bin")
        layers.write_text(f"7767517\n2 2\nInput x 0 1 x\n{kind} y 1 1 x y {settings} {_ACTIVATIONS[row.activation]}\n")
        weights.write_bytes(bytes(4) + w.tobytes() + bias.tobytes())  # a tag of zero means float32
        if net.load_param(str(layers)) or net.load_model(str(weights)):
            raise RuntimeError(f"ncnn refuses the layer {row.name}")
    return net


def contenders(row: Row, data: Data, threads: int) -> Iterator[Contender]:
    """It has no batches, so it takes one image at a time."""
    if row.op not in CONVOLUTIONS or row.dtype != "float32":
        return
    net = _network(row, data, threads)
    plain = [ncnn.Mat(image).clone() for image in data.inputs[0]]
    widest = resolve_target("cpu").can.register_bytes // 4
    lanes = next(count for count in (16, 8, 4, 1) if count <= widest and row.x[1] % count == 0)
    images = [ncnn.convert_packing(image, lanes) for image in plain]

    def run() -> list[Any]:
        results = []
        for image in images:
            extractor = net.create_extractor()
            extractor.input("x", image)
            results.append(extractor.extract("y", _AS_PACKED)[1])
        return results

    def is_right(want: Array) -> bool:
        return agrees(np.stack([np.array(ncnn.convert_packing(result, 1)) for result in run()]), want)

    yield Contender("ncnn", "packed", run, is_right)
