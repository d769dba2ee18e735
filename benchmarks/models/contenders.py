"""Each way to run a model, as a function that gives its first result. Ours comes first."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tilewright as tw
from benchmarks import peers
from benchmarks.cpu import OURS
from benchmarks.models import files, networks
from benchmarks.workloads import Array, aligned
from tilewright.runtime.support import thread_count

Run = Callable[[], Any]


class Contenders(NamedTuple):
    runs: dict[str, Run]  # the second one's result is taken as right
    compile_seconds: float


def _in_onnx_runtime(path: Path, inputs: Sequence[Array]) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count(), 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feeds = {declared.name: x for declared, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feeds)[0]


def _in_open_vino(path: Path, inputs: Sequence[Array]) -> Run:
    import openvino

    from benchmarks.peers.open_vino import settings_for

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({number: list(x.shape) for number, x in enumerate(inputs)})
    request = core.compile_model(model, "CPU", settings_for(thread_count())).create_infer_request()
    return lambda: request.infer(list(inputs), share_inputs=True, share_outputs=True)[0]


def from_onnx(name: str, folder: Path, precision: str, budget: float | None) -> Contenders:
    """With a `budget`, ours is tuned first."""
    path, inputs = files.prepared(name, folder)
    start = time.perf_counter()
    op = tw.from_onnx(path)
    kernel = tw.compile(op, *inputs, precision=precision)
    seconds = time.perf_counter() - start
    if budget:
        kernel = tw.tune(op, *inputs, precision=precision, budget=budget, options={"output": path.with_suffix(".toml")})
    runs = {
        OURS: partial(kernel, *inputs, out=aligned(kernel(*inputs))),
        "ONNX Runtime": _in_onnx_runtime(path, inputs),
    }
    if "open_vino" in peers.installed():
        runs["OpenVINO"] = _in_open_vino(path, inputs)
    return Contenders(runs, seconds)


def through_torch(name: str, precision: str) -> Contenders:
    """Both compilers take the parameters for constants."""
    import torch

    torch.set_num_threads(thread_count())
    torch.compiler.reset()
    network, inputs = networks.named(name)

    def call(function: Callable[..., Any]) -> Any:
        with torch.no_grad():
            return function(*inputs)

    ours = torch.compile(network, backend="tilewright", options={"freeze": True, "precision": precision})
    start = time.perf_counter()
    call(ours)
    seconds = time.perf_counter() - start
    inductor = torch.compile(network)
    with torch._inductor.config.patch(freezing=True):
        call(inductor)
    functions = {OURS: ours, "Eager": network, "Inductor": inductor}
    return Contenders({name: partial(call, function) for name, function in functions.items()}, seconds)
