"""What people run on NVIDIA's cards: products in 16 bits, attention and a whole network, all with default schedules."""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import tilewright as tw
from benchmarks import report
from benchmarks.gpu import host, timing
from benchmarks.models import networks
from benchmarks.tasks.tensor import attention as plain_attention

_COLUMNS = {"Row": -36, "Ours": 7, "PyTorch": 7, "torch.compile": 13, "CUDA graph": 10, "Ratio": 6, "Error": 7}
_TOLERANCE = {"float32": 2e-5, "tf32": 5e-3, "float16": 1e-2, "bfloat16": 2e-2}  # of the largest value


class Case(NamedTuple):
    kernel: tw.Kernel
    inputs: list[torch.Tensor]
    peer: Callable[..., torch.Tensor]
    peer_inputs: list[torch.Tensor]
    want: torch.Tensor


def _normal(kind: str, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return [torch.randn(shape, device="cuda").to(getattr(torch, kind.replace("tf32", "float32"))) for shape in shapes]


def _compiled(op: tw.Op, kind: str, *tensors: Any, **attributes: Any) -> tw.Kernel:
    return tw.compile(op, *tensors, target="cuda", precision="tf32" if kind == "tf32" else "exact", **attributes)


def _product(rows: int, is_constant: bool, kind: str) -> Case:
    a, b = _normal(kind, (rows, 4096), (4096, 4096))
    kernel = _compiled(tw.ops.matmul, kind, a, tw.const(b.cpu()) if is_constant else b)
    return Case(kernel, [a] if is_constant else [a, b], torch.matmul, [a, b], a.double() @ b.double())


def _attention(is_plain: bool, causal: bool, kind: str) -> Case:
    """The plain one is the task's: five stages, as a user writes them."""
    tensors = _normal(kind, *[(4, 16, 2048, 64)] * 3)
    peer = partial(functional.scaled_dot_product_attention, is_causal=causal)
    inputs = [each.flatten(0, 1) for each in tensors] if is_plain else tensors
    kernel = _compiled(plain_attention if is_plain else tw.ops.attention, kind, *inputs, causal=causal)
    return Case(kernel, inputs, peer, tensors, peer(*[each.double() for each in tensors]))


def _resnet18(kind: str) -> Case:
    """The peers get channels-last tensors, which are their faster ones; ours takes the model's own NCHW input."""
    (image,) = _normal(kind, (32, 3, 224, 224))
    network = networks.settled(networks.resnet18(), (1, 3, 64, 64)).eval().to(image.dtype).cuda().requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        networks.export(network, (image,), path := Path(folder, "resnet18.onnx"))
        kernel = _compiled(tw.from_onnx(path), kind, image)
    want = network.double()(image.double())
    network = network.to(image.dtype).to(memory_format=torch.channels_last)
    return Case(kernel, [image], network, [image.contiguous(memory_format=torch.channels_last)], want)


# By name, whose last word is the dtype.
CASES: dict[str, Callable[[str], Case]] = {
    "resnet18 batch 32 tf32": _resnet18,
    "resnet18 batch 32 float16": _resnet18,
    **{f"matmul 4096 {kind}": partial(_product, 4096, False) for kind in ("float16", "bfloat16")},
    **{f"matmul {rows} x 4096 float16": partial(_product, rows, False) for rows in (1, 32)},
    **{f"matmul {rows} x 4096 constant float16": partial(_product, rows, True) for rows in (1, 4)},
    **{f"attention {kind}": partial(_attention, False, False) for kind in ("float16", "bfloat16", "float32", "tf32")},
    **{f"attention causal {kind}": partial(_attention, False, True) for kind in ("float16", "float32")},
    "attention plain float16": partial(_attention, True, False),
    "attention plain causal float16": partial(_attention, True, True),
}


def _contenders(name: str) -> tuple[Case, dict[str, timing.Run]]:
    """The peer's compiler may fold the network's weights, as ours does."""
    kind = name.rpartition(" ")[2]
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()
    case = CASES[name](kind)
    out, compiled = case.kernel(*case.inputs), torch.compile(case.peer, dynamic=False)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True, autotune_local_cache=False):
        compiled(*case.peer_inputs)
    peers = {"PyTorch": case.peer, "torch.compile": compiled}
    runs: dict[str, timing.Run] = {
        key: torch.no_grad()(partial(peer, *case.peer_inputs)) for key, peer in peers.items()
    }
    return case, {timing.OURS: partial(case.kernel, *case.inputs, out=out), **runs}


def _warm_caches(name: str) -> None:
    _contenders(name)
    torch.cuda.empty_cache()


def measure(name: str, rounds: int) -> dict[str, Any]:
    case, runs = _contenders(name)
    error = float((runs[timing.OURS]().view(case.want.shape) - case.want).abs().max() / case.want.abs().max())
    if not error <= _TOLERANCE[name.rpartition(" ")[2]]:
        raise AssertionError(f"the kernel's result is off by {error:.1e} of the largest value")
    timed = {key: each for library, run in runs.items() for key, each in timing.both_ways(library, "", run).items()}
    return {"name": name, "error": error, **timing.compare(timed, rounds)}


def main(arguments: argparse.Namespace) -> int:
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}. Times are in microseconds.\n")
    timing.side_by_side(_warm_caches, [(name,) for name in CASES])
    print(report.header(_COLUMNS))
    results: dict[str, Any] = {"version": 1, "rows": [], "failed": []}
    for name in CASES:
        with report.going_on(name, results["failed"]):
            results["rows"].append(result := measure(name, 3 if arguments.quick else 5))
            print(report.line([name, *timing.time_cells(result), f"{result['error']:.0e}"], _COLUMNS), flush=True)
    results["host"] = host.measure()
    print(
        "\nHost time of a call:", *[f"{name:36}{each * 1e6:6.1f}" for name, each in results["host"].items()], sep="\n"
    )
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    return 1 if results["failed"] else 0
