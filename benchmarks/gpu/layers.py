"""Rows on a GPU: with the data on the device and, on an NVIDIA card, beside PyTorch's eager and compiled forms."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from benchmarks import report
from benchmarks.gpu import timing
from benchmarks.workloads import CONVOLUTIONS, Data, Row, call_of, data_of, torch_function, torch_tensors
from tilewright.runtime.kernel import artifact_of, prepare
from tilewright.runtime.roofline import copy_rate, describe_hardware, fma_rate
from tilewright.runtime.target_names import resolve_target
from tilewright.schedules.lookup import shipped_path

_COLUMNS = {"Row": -24, "Layout": -6, "Of limit": 8, "Ours": 6, "PyTorch": 7, "torch.compile": 13, "CUDA graph": 10}
_COLUMNS["Ratio"] = 6
_SAMPLES = 7  # distinct ones, repeated through the batch; a prime, so that no tile of samples repeats
_TOLERANCE = {"exact": 2e-5, "fast": 2e-5, "tf32": 2e-3}  # of the largest value
_PEER_TOLERANCE = {"exact": 1e-3, "fast": 1e-3, "tf32": 1e-2}  # cuDNN may choose a Winograd or Fourier transform


class Job(NamedTuple):
    row: Row
    precision: str

    @property
    def name(self) -> str:
        return self.row.name + f" {self.precision}" * (self.precision != "exact")


def at_gpu_batch(row: Row) -> Row:
    """A generated layer has no batch of its own, and gets one as large as those of the listed rows."""
    factor = max(int(min(256e6 / row.bytes, 16e9 / max(row.flops, 1))), 1)
    return dataclasses.replace(row, x=(row.gpu_batch or row.x[0] * factor, *row.x[1:]))


def _samples(row: Row) -> Data:
    return data_of(dataclasses.replace(row, x=(_SAMPLES, *row.x[1:])))


def compile_ours(job: Job, layout: str, compiler: Callable[..., Any] = tw.compile, **settings: Any) -> Any:
    call = call_of(job.row, _samples(job.row), layout)
    specs = [tw.spec((job.row.x[0], *array.shape[1:]), array.dtype) for array in call.inputs]
    settings.update(call.attributes, target=settings.get("target", "opencl"), precision=job.precision)
    return compiler(call.op, *specs, *map(tw.const, call.constants), **settings)


def _peers(job: Job, layout: str) -> dict[str, Callable[[], Any]]:
    import torch
    from torch._inductor import config

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = job.precision == "tf32"
    config.autotune_local_cache = False  # choices made while other processes compile would be noise
    data = _samples(job.row)
    tensors = torch_tensors(data, layout, "cuda")
    order = torch.arange(job.row.x[0], device="cuda") % _SAMPLES
    memory_format = torch.channels_last if layout == "NHWC" else torch.contiguous_format
    for position in range(len(data.inputs)):
        tensors[position] = tensors[position][order].contiguous(memory_format=memory_format)
    eager = torch_function(job.row)
    eager(*tensors)
    compiled = torch.compile(eager, dynamic=False)
    return {"PyTorch": lambda: eager(*tensors), "torch.compile": lambda: compiled(*tensors)}


def _warm_caches(job: Job, layout: str, with_peers: bool) -> None:
    prepare(compile_ours(job, layout, target="cuda" if with_peers else "opencl"))
    if with_peers:
        import torch

        torch._dynamo.reset()
        _peers(job, layout)["torch.compile"]()
        torch.cuda.empty_cache()


def _checker(job: Job) -> Callable[[Any, float], bool]:
    """Compares a whole result, in NCHW order, with PyTorch's in float64."""
    import torch

    row, device = job.row, "cuda" if torch.cuda.is_available() else "cpu"
    tensors = [t.double() if t.is_floating_point() else t for t in torch_tensors(_samples(row), "NCHW", device)]
    want = torch_function(dataclasses.replace(row, x=(_SAMPLES, *row.x[1:])))(*tensors).float()
    want = want[torch.arange(row.x[0], device=device) % _SAMPLES]

    def agrees(got: Any, tolerance: float) -> bool:
        got = torch.as_tensor(got).to(device)
        if got.ndim == 6:  # patches, which PyTorch has before the positions
            got = got.permute(0, 1, 4, 5, 2, 3).reshape(want.shape)
        return got.shape == want.shape and bool((got - want).abs().max() <= tolerance * want.abs().max())

    return agrees


def _ours(
    job: Job, layout: str, agrees: Callable[[Any, float], bool], on_cuda: bool
) -> tuple[dict[timing.Key, timing.Run], str]:
    import torch

    kernel, order = (
        compile_ours(job, layout, target="cuda" if on_cuda else "opencl"),
        np.arange(job.row.x[0]) % _SAMPLES,
    )
    samples = call_of(job.row, _samples(job.row), layout).inputs
    inputs = [torch.from_numpy(x).cuda()[order] if on_cuda else tw.to_device(x[order]) for x in samples]
    out = kernel(*inputs)
    (out.fill_ if on_cuda else out.fill)(np.nan if np.dtype(job.row.dtype).kind == "f" else 113)
    run = partial(kernel, *inputs, out=out)
    got = run() if on_cuda else torch.from_numpy(run().get())
    if not agrees(got.permute(0, 3, 1, 2) if layout == "NHWC" else got, _TOLERANCE[job.precision]):
        raise AssertionError(f"the {layout} kernel's result is wrong")
    runs = (
        timing.both_ways(timing.OURS, layout, run)
        if on_cuda
        else {(timing.OURS, layout): timing.batched(run, out.queue.finish)}
    )
    return runs, artifact_of(kernel).schedule_origin


def measure(job: Job, rates: tuple[float, float], rounds: int, with_peers: bool) -> dict[str, Any]:
    import torch

    torch.backends.cudnn.benchmark = True
    torch._dynamo.reset()
    row, agrees = job.row, _checker(job)
    runs, origins, wrong = {}, {}, []
    for layout in row.layouts:
        ours, origins[layout] = _ours(job, layout, agrees, with_peers)
        runs |= ours
        for name, run in _peers(job, layout).items() if with_peers else ():
            if agrees(run(), _PEER_TOLERANCE[job.precision]):
                runs |= timing.both_ways(name, layout, run)
            else:
                wrong.append(f"{name} {layout}")
    result = timing.compare(runs, rounds)
    share = max(row.flops / rates[0], row.bytes / rates[1]) / result["ours"]["seconds"]
    described = {"name": job.name, "row": vars(row), "precision": job.precision, "origins": origins}
    return {**described, **result, "share_of_limit": share if job.precision == "exact" else None, "wrong_peers": wrong}


def table_line(result: dict[str, Any]) -> str:
    layout = result["ours"]["variant"].split()[0] if len(result["row"]["x"]) == 4 else ""
    share = f"{result['share_of_limit']:.0%}" if result["share_of_limit"] else ""
    return report.line([result["name"], layout, share, *timing.time_cells(result)], _COLUMNS)


def _summary(results: list[dict[str, Any]]) -> Iterator[str]:
    for precision in _TOLERANCE:
        for name, each in report.summary([r for r in results if r["precision"] == precision]).items():
            if precision != "tf32" or name != "core":
                worst = f"worst {each['worst']:.2f}x ({each['worst_row']})"
                mean = f"geometric mean {each['geometric_mean']:.2f}x over {each['rows']} rows"
                yield f"{name}, {precision}: {mean}, {worst}"


def jobs_of(rows: list[Row], tensor_cores: bool, precision: str = "exact") -> list[Job]:
    contractions = [row for row in rows if row.op in (*CONVOLUTIONS, "matmul") and row.groups == 1]
    rounded = [row for row in contractions if tensor_cores and precision == "exact" and row.set != "generated"]
    return [Job(at_gpu_batch(row), precision) for row in rows] + [Job(at_gpu_batch(row), "tf32") for row in rounded]


def _tune(jobs: list[Job], arguments: argparse.Namespace) -> int:
    options = {"output": shipped_path(resolve_target("opencl")), "progress": True}
    for job in jobs:
        if job.row.set == "generated":
            raise tw.Error("the generated layers measure the default scheduler, so they get no entry")
        for layout in [arguments.layout] if arguments.layout in job.row.layouts else job.row.layouts:
            print(f"{job.name}, {layout}", flush=True)
            compile_ours(job, layout, tw.tune, budget=arguments.tune, options=options)
    return 0


def main(rows: list[Row], arguments: argparse.Namespace) -> int:
    target = resolve_target("opencl")
    jobs = jobs_of(rows, getattr(target, "nvidia_capability", 0) >= 80, arguments.precision)
    if arguments.tune:
        return _tune(jobs, arguments)
    with_peers = timing.has_cuda() and not arguments.no_peers
    import torch

    machine = describe_hardware(target)
    print(f"{machine}; " + (f"PyTorch {torch.__version__}" if with_peers else "no CUDA peers"), flush=True)
    timing.side_by_side(_warm_caches, [(job, layout, with_peers) for job in jobs for layout in job.row.layouts])
    rates = fma_rate(target, 1), copy_rate(target, 1, 2**28)
    print(f"Limits: {rates[0] / 1e12:.1f} TFLOP/s, {rates[1] / 1e12:.2f} TB/s. Times are in microseconds.\n")
    print(report.header(_COLUMNS))
    results: dict[str, Any] = {"version": 1, "machine": machine, "peer": torch.__version__, "rates": rates}
    results.update(rows=[], failed=[])
    for job in jobs:
        with report.going_on(job.name, results["failed"]):
            results["rows"].append(measure(job, rates, 3 if arguments.quick else 5, with_peers))
            print(table_line(results["rows"][-1]), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    wrong = [
        f"{r['name']}: {peer} gave other values and was not timed" for r in results["rows"] for peer in r["wrong_peers"]
    ]
    print("", *wrong, *_summary(results["rows"]), sep="\n")
    if results["failed"]:
        print(f"FAILED, and missing from the means: {', '.join(results['failed'])}")
    if arguments.chart and with_peers:
        report.write_chart(results["rows"], machine, arguments.chart)
    return 1 if results["failed"] else 0
